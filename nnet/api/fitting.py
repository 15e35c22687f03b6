"""A whole training run: what nnet-fit and `Model.fit` share. Imports are late, since the program reads the defaults."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from nnet.backends.team import ALONE, Team
from nnet.errors import NnetError

if TYPE_CHECKING:
    from nnet.api.arguments import Limits
    from nnet.backends.base import Backend
    from nnet.data.epochs import Epochs
    from nnet.data.examples import Example
    from nnet.io.tokens import Reader
    from nnet.model.files import Model
    from nnet.model.network import Network
    from nnet.training.fit.run import Status
    from nnet.training.objectives import Criterion

LEAKY_HMM_COEFFICIENT = 0.1
_XENT_WEIGHT = 0.1
DATA_DEFAULTS: dict[str, Any] = {"minibatch_size": "64", "shuffle": True, "shift_frames": True}
_LIMITS: Limits = {
    "num_epochs": (1, None),
    "initial_learning_rate": (1e-30, 1e30),
    "final_learning_rate": (1e-30, 1e30),
    "warmup_fraction": (0, 1),
    "num_averaged_models": (1, 10000),
    "checkpoint_interval": (0, None),
    "averaging_interval": (1, None),
}
# These cannot change the result of one rank, or name an input, which is known by its content.
_UNRECORDED = """use_gpu num_threads checkpoint_interval image_cache_mb root_folder mean_image den_fst valid_egs
alignments valid_alignments online_ivectors averaging_interval"""
_TABLE = re.compile(r"([a-z]{1,3},)*(ark|scp)(,[a-z]{1,3})*:")


def is_table(name: str) -> bool:
    return bool(_TABLE.match(name))


def as_table(name: str) -> str:
    """An rspecifier, or the name of an archive or of a script."""
    return name if is_table(name) else f"{'scp' if name.endswith('.scp') else 'ark'}:{name}"


def flag(name: str) -> str:
    return name.replace("optimization_", "optimization.").replace("_", "-")


def open_examples(
    names: Sequence[str], network: Network, criterion: Criterion, folder: str, is_training: bool, **given: Any
) -> Epochs:
    from nnet.data.examples import OtherKindError
    from nnet.data.merging import SizeRule
    from nnet.data.store import ExampleStore
    from nnet.data.stored_epochs import StoredEpochs
    from nnet.io.codecs import Codec
    from nnet.training.objectives import is_quadratic

    def read(reader: Reader) -> Example:
        if reader.peek_word()[:1] not in b"<":
            raise reader.error("this is not an example (nnet-fit needs --alignments for features, --images for images)")
        return criterion.codec.read(reader)

    tables, outputs, rule = list(map(as_table, names)), network.output_names, SizeRule(given["minibatch_size"])
    weighted = () if any(is_quadratic(network, output) for output in outputs) else outputs
    shuffle, shifts = given["shuffle"] and is_training, given["shift_frames"] and is_training
    try:
        store = ExampleStore(tables, Codec(read, criterion.codec.write), folder)
    except OtherKindError as error:
        raise NnetError(f"{error} (--den-fst selects chain training)") from None
    return StoredEpochs(tables[0] + " and the rest" * (len(tables) > 1), store, rule, weighted, shuffle, shifts)


def fit(
    start: Model,
    digest: str,
    egs: Sequence[str],
    path: str,
    given: dict[str, Any],
    backend: Callable[[], Backend],
    on_step: Callable[[Status], None],
    open_data: Callable[..., Epochs] = open_examples,
    team: Team = ALONE,
) -> str:
    """`given` has every option of the run, and `digest` stands for the model. Gives the path of the final model."""
    from nnet.api.arguments import chosen
    from nnet.io.spool import read_with_digest
    from nnet.training.chain import ChainCriterion, ChainOptions
    from nnet.training.fit.folder import Command, RunFolder, UnseenFolder
    from nnet.training.fit.run import FitOptions, Run, Task
    from nnet.training.forward_backward import Denominator
    from nnet.training.objectives import FRAME_TARGETS
    from nnet.training.trainer import TrainingOptions

    inputs, network, criterion = {"MODEL": digest}, start.network, FRAME_TARGETS
    given["final_learning_rate"] = given["final_learning_rate"] or given["initial_learning_rate"] / 10
    if given["den_fst"]:
        if given["xent_regularize"] is None:
            given["xent_regularize"] = _XENT_WEIGHT * any(name.endswith("-xent") for name in network.output_names)
        denominator, inputs["--den-fst"] = read_with_digest(given["den_fst"], Denominator.read)
        denominator.name = given["den_fst"]
        criterion = ChainCriterion(denominator, chosen(ChainOptions, given))
    opened_backend = backend()

    with ExitStack() as stack:
        folder = stack.enter_context(closing(RunFolder(path) if team.leads else UnseenFolder(path)))
        team.gather(None)  # so that no rank reads all the data for a folder that is refused
        data = {}
        for role, names in (("EGS", egs), ("--valid-egs", [given["valid_egs"]])):
            if any(names):
                opened = open_data(names, network, criterion, folder.scratch, role == "EGS", **given)
                data[role], inputs[role] = stack.enter_context(closing(opened)), opened.digest
        options = chosen(FitOptions, given), chosen(TrainingOptions, given)
        task = Task(start, data["EGS"], data.get("--valid-egs"), criterion, *options)
        recorded = {flag(name): value for name, value in sorted(given.items()) if name not in _UNRECORDED.split()}
        run = Run(task, Command(recorded, inputs), folder, opened_backend, team)
        run.complete(on_step)
    return run.final_path


def fit_options(given: Mapping[str, Any], is_chain: bool) -> dict[str, Any]:
    """Those of nnet-fit for examples. None stands for a default that depends on the model or on another option."""
    from nnet.api.arguments import checked_options
    from nnet.api.training import TRAINING_LIMITS
    from nnet.training.chain import ChainOptions
    from nnet.training.fit.run import FitOptions
    from nnet.training.trainer import TrainingOptions

    defaults = FitOptions._field_defaults | TrainingOptions._field_defaults | DATA_DEFAULTS
    if is_chain:
        defaults |= ChainOptions._field_defaults | {"leaky_hmm_coefficient": LEAKY_HMM_COEFFICIENT}
    if isinstance(size := given.get("minibatch_size"), int):
        given = {**given, "minibatch_size": str(size)}
    options = checked_options(given, defaults, {**TRAINING_LIMITS, **_LIMITS})
    return options | {name: None for name in ("final_learning_rate", "xent_regularize") if name not in given}


def fit_in_memory(
    start: Model,
    egs: Any,
    valid_egs: Any,
    path: str,
    given: dict[str, Any],
    backend: Callable[[], Backend],
    on_step: Callable[[Status], None],
) -> str:
    """`fit`, for a model and perhaps examples that are in no file. A run knows its inputs by their bytes."""
    from nnet.io.spool import file_digest
    from nnet.model.files import write_model

    with TemporaryDirectory() as scratch:
        write_model(start, model_path := os.path.join(scratch, "model"))
        tables = _tables(egs, start.network, os.path.join(scratch, "egs"))
        valid = [""] if valid_egs is None else _tables(valid_egs, start.network, os.path.join(scratch, "valid"))
        if not all(tables) or len(valid) > 1:
            raise NnetError("a run needs examples to train on, and takes at most one table to validate on")
        return fit(start, file_digest(model_path), tables, path, given | {"valid_egs": valid[0]}, backend, on_step)


def _tables(data: Any, network: Network, path: str) -> list[str]:
    """Examples in memory are written to `path`."""
    from nnet.api.arguments import filename
    from nnet.api.training import as_examples
    from nnet.data.examples import EXAMPLE
    from nnet.io.tables import TableWriter

    names: Iterable[Any] = [data] if isinstance(data, str | os.PathLike) else data
    if isinstance(names, Sequence) and names and all(isinstance(name, str | os.PathLike) for name in names):
        return list(map(filename, names))
    with TableWriter(table := f"ark:{path}", EXAMPLE) as writer:
        for number, (_, example) in enumerate(as_examples(network, data, "example"), start=1):
            writer.write(str(number), example)
    return [table]
