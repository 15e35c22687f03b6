"""The programs under Kaldi's names, where its scripts call them and expect its defaults."""

import logging
import os
from importlib.util import find_spec

import click
from click.core import ParameterSource

logger = logging.getLogger(__name__)

KALDI_PREFIX = "nnet3-"
# The long jobs. Scripts call the others hundreds of times on little data, where Kaldi's start sooner.
COMPUTING = (
    "train",
    "combine",
    "compute",
    "compute-from-egs",
    "compute-prob",
    "xvector-compute",
    "chain-train",
    "chain-combine",
    "chain-compute-prob",
)
NAMESAKES = (
    *COMPUTING,
    "init",
    "info",
    "copy",
    "am-init",
    "am-info",
    "am-copy",
    "am-adjust-priors",
    "average",
    "show-progress",
    "acc-lda-stats",
    "get-egs",
    "get-egs-dense-targets",
    "get-egs-simple",
    "copy-egs",
    "subset-egs",
    "shuffle-egs",
    "merge-egs",
    "chain-acc-lda-stats",
    "chain-copy-egs",
    "chain-subset-egs",
    "chain-shuffle-egs",
    "chain-merge-egs",
)


def adapt_to_scripts(context: click.Context) -> None:
    """Change a program's parsed options to what Kaldi's scripts take for granted."""
    options = context.params
    # Scripts start many jobs at once, and reserve one CPU for each.
    if context.get_parameter_source("num_threads") is ParameterSource.DEFAULT and not os.environ.get("OMP_NUM_THREADS"):
        options["num_threads"] = 1
    # They ask for a GPU by default, which a Kaldi built without CUDA ignores. A GPU that fails is still an error.
    if options.get("use_gpu") in ("yes", "wait") and (reason := _why_no_cuda()):
        logger.warning("Using the CPU despite --use-gpu=%s: %s", options["use_gpu"], reason)
        options["use_gpu"] = "no"


def _why_no_cuda() -> str | None:
    from nnet.backends.cuda.device.driver import load_driver
    from nnet.backends.selection import NoGpuError

    try:
        load_driver()
    except NoGpuError as reason:
        return str(reason)
    return None if find_spec("cupy") else "the `cuda` extra is not installed"
