"""The entry point of `nnet X`, `python -m nnet X`, every `nnet-X` and the `nnet3-X` that `nnet link` makes."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

import click

from nnet.cli.arguments import suggestion
from nnet.cli.kaldi_names import KALDI_PREFIX, adapt_to_scripts
from nnet.cli.logs import kaldi_logging
from nnet.errors import NnetError

logger = logging.getLogger(__name__)

PROGRAMS = {
    "xconfig": "Expand an xconfig file into a config file.",
    "init": "Make a model from a config file.",
    "info": "Describe a model.",
    "copy": "Copy a model, changing its form or its settings.",
    "am-init": "Join a transition model and a network into a .mdl.",
    "am-info": "Describe a .mdl, with its dimensions and priors.",
    "am-copy": "Copy a .mdl, changing or replacing its network.",
    "am-adjust-priors": "Set a .mdl's priors from counts.",
    "train": "Train a model on examples.",
    "average": "Average the parameters of models.",
    "combine": "Average as many of the last models as does best on examples.",
    "show-progress": "Report how a model changed between two iterations.",
    "acc-lda-stats": "Accumulate LDA statistics of a model's output on examples.",
    "compute": "Run a model on features.",
    "xvector-compute": "Compute one embedding for each utterance.",
    "compute-from-egs": "Run a model on examples.",
    "compute-prob": "Measure a model's objective on examples.",
    "compute-feats": "Compute filterbank or MFCC features from audio.",
    "get-egs": "Cut features and labels into examples.",
    "get-egs-dense-targets": "Cut features and target matrices into examples.",
    "get-egs-simple": "Make one example of each utterance, from named tables.",
    "copy-egs": "Copy, split, subsample or trim examples.",
    "subset-egs": "Take a random subset of examples.",
    "shuffle-egs": "Put examples in a random order.",
    "merge-egs": "Merge examples into minibatches.",
    "chain-train": "Train a model with the chain (lattice-free MMI) objective.",
    "chain-compute-prob": "Measure a model's chain objective on examples.",
    "chain-combine": "The same as combine, for chain examples.",
    "chain-acc-lda-stats": "The same as acc-lda-stats, for chain examples.",
    "chain-copy-egs": "Copy, split, shift or trim chain examples.",
    "chain-subset-egs": "Take a random subset of chain examples.",
    "chain-shuffle-egs": "Put chain examples in a random order.",
    "chain-merge-egs": "Merge chain examples into minibatches.",
    "get-image-egs": "Make examples from a list of images and labels.",
    "get-text-egs": "Make examples from parallel text.",
    "get-lm-egs": "Make n-gram examples from text.",
    "lm-score": "Score sentences with a language model.",
    "generate": "Decode symbol sequences with an attention model.",
    "fit": "Train a model for a whole run, with checkpoints.",
    "export": "Write a model as ONNX.",
    "report": "Make an HTML page of a training run.",
    "link": "Put the programs in a folder under Kaldi's names.",
}
EXPECTED_ERRORS = (NnetError, click.ClickException, OSError, MemoryError)  # which get one line, and no traceback


class _Signalled(KeyboardInterrupt):
    """Unwinds the program as Ctrl-C does, which removes partial files and stops commands."""


def load(name: str) -> click.Command:
    """The program that `nnet NAME` runs."""
    if name not in PROGRAMS:
        raise NnetError(f"there is no program '{name}'{suggestion(name, PROGRAMS)}")
    command: click.Command = import_module(f"nnet.cli.{name.replace('-', '_')}").command
    return command


def run(arguments: Sequence[str], as_kaldi: bool = False) -> int:
    """Run `nnet ARGUMENTS...` in this process. Gives the exit status, or minus the signal that ended it.

    With `as_kaldi`, the program has Kaldi's name, and the logs and defaults that Kaldi's scripts expect.
    """
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_overview(), file=sys.stdout if arguments else sys.stderr)
        return 0 if arguments else 1
    name, *words = arguments
    program = (KALDI_PREFIX if as_kaldi else "nnet-") + name if name in PROGRAMS else "nnet"
    with kaldi_logging(program):
        try:
            command = load(name)
            with command.make_context(program, words, max_content_width=120) as context:
                if as_kaldi:
                    adapt_to_scripts(context)
                command.invoke(context)
            sys.stdout.flush()
        except click.exceptions.Exit as ending:
            return ending.exit_code
        except BrokenPipeError:
            return -signal.SIGPIPE
        except KeyboardInterrupt as interruption:
            return -(interruption.args[0] if isinstance(interruption, _Signalled) else signal.SIGINT)
        except EXPECTED_ERRORS as error:
            logger.error("%s", explain(error))
            return 1
    return 0


def main() -> NoReturn:
    """Run the program that argv names, as the whole of this process's life."""
    # Our kernels do the threading. os.environ does not see this, so commands in filenames do not inherit it.
    os.putenv("OPENBLAS_NUM_THREADS", "1")
    # Imports and tables of examples make many objects and no cycles, which the default would scan again and again.
    gc.set_threshold(100_000)
    # Freeing a large block makes glibc keep smaller ones, instead of mapping fresh pages for each NumPy temporary.
    bytes(8 << 20)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _unwind)
    # A standard stream closed by the caller (`>&-`) is None. Reading then gives nothing, and writing data fails.
    for name, mode in (("stdin", "r"), ("stdout", "r"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    invoked = os.path.basename(sys.argv[0])
    as_kaldi = invoked.startswith(KALDI_PREFIX)
    prefix = [invoked.partition("-")[2]] if as_kaldi or invoked.startswith("nnet-") else []
    try:
        status = run(prefix + sys.argv[1:], as_kaldi)
    finally:
        if commands := sys.modules.get("nnet.io.commands"):
            commands.stop_commands()
    _exit(status)


def _unwind(number: int, _frame: object) -> NoReturn:
    raise _Signalled(number)


def _exit(status: int) -> NoReturn:
    """End without the interpreter's slow teardown. A shell stops its script only if we die of the signal itself."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    if status < 0:
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    if status >= 0 and "mpi4py.MPI" in sys.modules:
        sys.exit(status)  # MPICH signs off in an exit handler. Without that, its launcher kills the other ranks.
    os._exit(status if status >= 0 else 128 - status)


def explain(error: Exception) -> str:
    if isinstance(error, click.ClickException):
        return error.format_message()
    if isinstance(error, MemoryError):
        return f"out of memory: {error}" if str(error) else "out of memory"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def _overview() -> str:
    programs = "\n".join(f"  {name:<23}{summary}" for name, summary in PROGRAMS.items())
    return (
        "Usage: nnet PROGRAM [options] ARGUMENTS...\n\n"
        "Each is also installed as nnet-PROGRAM, and describes itself with --help.\n\n"
        f"Programs:\n{programs}"
    )
