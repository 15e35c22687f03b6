"""nnet-fit."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from nnet.api.fitting import LEAKY_HMM_COEFFICIENT, fit, flag, is_table
from nnet.cli.chain_objective import chain_options_with, derivative_weights_option
from nnet.cli.fit_data import alignment_options, data_options, open_data
from nnet.cli.image_options import image_options
from nnet.cli.program import argument, option, program
from nnet.cli.ranks import TeamProgram
from nnet.cli.train import training_options
from nnet.errors import NnetError

if TYPE_CHECKING:
    from nnet.training.fit.run import Status

_RATES: dict[str, Any] = {"minimum": 1e-30, "maximum": 1e30}
_SMOOTHING = 0.1  # the weight of a step in the objective that the bar shows
_OTHER_INPUTS = ("den_fst", "valid_egs", "alignments", "valid_alignments", "online_ivectors")

_chain_options = chain_options_with(LEAKY_HMM_COEFFICIENT, xent_regularize=None)


@program(
    "nnet-fit --valid-egs=ark:valid.egs 0.mdl ark:train.egs exp/tdnn",
    "nnet-fit --den-fst=den.fst --dropout-schedule=0,0@0.2,0.5@0.5,0 0.mdl egs/cegs.*.ark exp/chain",
    "nnet-fit --alignments='ark:ali-to-pdf final.mdl ark:ali.ark ark:- |' 0.mdl scp:feats.scp exp/tdnn",
    "nnet-fit --images --crop-size=28 --mirror --valid-egs=test.txt 0.raw train.txt exp/cnn",
    "nnet-fit --den-fst=den.fst --freeze='tdnnf* prefinal*' --num-epochs=4 final.mdl ark:new.cegs exp/adapted",
    kind=TeamProgram,
)
@option("num-epochs", 10, "Passes over the data.", minimum=1)
@option("initial-learning-rate", 0.001, "Learning rate of the first step, before each component's factor.", **_RATES)
@option("final-learning-rate", None, "That of the last step: a tenth of the first.", type=float, **_RATES)
@option("warmup-fraction", 0.0, "Share of the run over which the learning rate rises from 0.", minimum=0, maximum=1)
@option("dropout-schedule", "", "Dropout proportions over the run, such as 0,0@0.2,0.5@0.5,0 or 'lstm*=0,0.2,0'.")
@option("freeze", "", "Layers or components to leave unchanged, such as 'tdnn1 tdnnf*'.")
@option("num-averaged-models", 10, "Models from the end of the run to average.", minimum=1, maximum=10000)
@option("adjust-priors", True, "Set a frame-level .mdl's priors from the final network's posteriors.")
@option("checkpoint-interval", 180.0, "Seconds between checkpoints within an epoch.", minimum=0)
@option("averaging-interval", 4, "Under MPI, steps of each rank between averagings of the models.", minimum=1)
@data_options
@option("den-fst", "", "Denominator graph. It selects the chain objective.")
@_chain_options
@derivative_weights_option
@training_options
@argument("model")
@argument("egs", many=True)
@argument("dir")
def command(model: str, egs: tuple[str, ...], dir: str, **given: Any) -> None:
    """Train a model for a whole run, and write DIR/final.mdl or DIR/final.raw, DIR/metrics.jsonl and a plot.

    Run the same command again to go on after an interruption. Under mpirun or srun, the ranks share the run.
    """
    from nnet.backends.selection import select_backend
    from nnet.io.spool import read_with_digest
    from nnet.model.files import read_model

    _check_usage(dir, given)
    team = click.get_current_context().obj
    if team.size > 1:
        _refuse_standard_input([model, *egs, *(given[name] for name in _OTHER_INPUTS)])
    start, digest = read_with_digest(model, read_model)
    backend = partial(select_backend, given["use_gpu"], given["num_threads"], team)
    with _progress_bar(given["num_epochs"]) as show:
        fit(start, digest, egs, dir, given, backend, show, open_data, team)


def _refuse_standard_input(names: list[str]) -> None:
    for name in names:
        if (name.partition(":")[2] if is_table(name) else name) in ("-", "/dev/stdin"):
            raise NnetError(
                f"only one rank would get the standard input; give a file or a command in place of '{name}'"
            )


def _check_usage(folder: str, given: dict[str, Any]) -> None:
    if not folder or is_table(folder) or folder.rstrip().endswith("|"):
        raise NnetError(f"the last argument must be the run's folder, and '{folder}' is not one")
    kinds = {"den_fst": (_chain_options, derivative_weights_option), "alignments": (alignment_options,)}
    kinds["images"] = (image_options,)
    if len(selected := [f"--{flag(kind)}" for kind in kinds if given[kind]]) > 1:
        raise NnetError(f"{' and '.join(selected)} cannot be combined")
    context = click.get_current_context()
    for kind, groups in kinds.items():
        declared = click.Command("")
        for declare in groups:
            declare(declared)
        for name in (parameter.name or "" for parameter in declared.params):
            is_given = context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE
            if is_given and name in given and not given[kind]:
                raise NnetError(f"--{flag(name)} has no effect without --{flag(kind)}")


@contextmanager
def _progress_bar(epochs: int) -> Iterator[Callable[["Status"], None]]:
    if not sys.stderr.isatty():
        yield lambda _status: None
        return
    from tqdm import tqdm

    bars: list[Any] = []  # made at the first step, so that a resumed run's speed counts from there
    objectives: dict[str, float] = {}

    def show(status: "Status") -> None:
        if not bars:
            shape = "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"
            bars.append(tqdm(total=status.steps, initial=status.step, bar_format=shape, leave=False, smoothing=0.02))
        for name, score in status.scores.items():
            if score.weight:
                before = objectives.get(name, score.average)
                objectives[name] = before + (score.average - before) * _SMOOTHING
        bars[0].set_description_str(f"epoch {status.epoch}/{epochs}", refresh=False)
        bars[0].set_postfix_str(", ".join(f"{name} {value:.4f}" for name, value in objectives.items()), refresh=False)
        bars[0].update(status.step - bars[0].n)
        if status.step == status.steps:
            bars[0].close()

    try:
        yield show
    finally:
        for bar in bars:
            bar.close()
