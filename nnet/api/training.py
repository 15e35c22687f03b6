"""One pass of training, on a table of minibatches or on callers' arrays."""

import os
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

import numpy as np

from nnet.api.arguments import Filename, Limits, checked_options, chosen, filename, floats, on_host
from nnet.api.fitting import as_table
from nnet.backends.base import Backend, DeviceArray
from nnet.data.examples import Example, ExampleIo, Features, SparseMatrix
from nnet.errors import NnetError, located
from nnet.inference.forward import ChunkShape
from nnet.inference.reading import check_input
from nnet.io.posteriors import Posterior
from nnet.io.tables import read_table
from nnet.model.context import simple_context
from nnet.model.network import Network
from nnet.tensor.operations import Array
from nnet.training.objectives import FRAME_TARGETS, Criterion
from nnet.training.report import TrainingReport
from nnet.training.trainer import Trainer, TrainingOptions

TRAINING_LIMITS: Limits = {
    **dict.fromkeys(("max_param_change", "l2_regularize_factor", "backstitch_training_scale"), (0, None)),
    **dict.fromkeys(("backstitch_training_interval", "print_interval"), (1, None)),
    **dict.fromkeys(("batchnorm_stats_scale", "leaky_hmm_coefficient"), (0, 1)),
    **dict.fromkeys(("xent_regularize", "l2_regularize", "out_of_range_regularize"), (0, 1e6)),
    "momentum": (0, 0.999999),
}
_DEFAULTS = TrainingOptions._field_defaults | {"print_interval": 100}


def train(
    network: Network,
    backend: Callable[[], Backend],
    minibatches: Filename | Iterable[Any],
    learning_rate: float | None,
    den_fst: str,
    given: Mapping[str, Any],
    progress: Callable[[Iterable[Any]], Iterable[Any]],
) -> dict[str, float]:
    """Changes the network, and gives the average objective of each output."""
    if learning_rate is not None:
        checked_options({"learning_rate": learning_rate}, {"learning_rate": 0.0}, {"learning_rate": (0, 3e38)})
        network.set_learning_rate(learning_rate)
    criterion, options = _configured(den_fst, given)
    trainer = Trainer(network, backend(), chosen(TrainingOptions, options), criterion)
    report, source = TrainingReport(options["print_interval"]), ""
    if isinstance(minibatches, str | os.PathLike):
        source = minibatches if isinstance(minibatches, str) else as_table(filename(minibatches))
        examples = ((f"{source}: example '{key}'", own) for key, own in read_table(source, criterion.codec))
    else:
        examples = as_examples(network, minibatches, "minibatch")
    for place, example in progress(examples):
        with located(place):
            report.add(trainer.train(example))
    if not any(score.weight for score in report.totals.values()):
        raise NnetError(f"{source}: " * bool(source) + "there are no frames to train on")
    report.finish()
    trainer.save()
    return {name: score.average for name, score in report.totals.items()}


def _configured(den_fst: str, given: Mapping[str, Any]) -> tuple[Criterion, dict[str, Any]]:
    if not den_fst:
        return FRAME_TARGETS, checked_options(given, _DEFAULTS, TRAINING_LIMITS)
    from nnet.training.chain import ChainCriterion, ChainOptions
    from nnet.training.forward_backward import Denominator

    options = checked_options(given, _DEFAULTS | ChainOptions._field_defaults, TRAINING_LIMITS)
    return ChainCriterion(Denominator.read(den_fst), chosen(ChainOptions, options)), options


def as_examples(network: Network, items: Iterable[Any], noun: str) -> Generator[tuple[str, Example], None, None]:
    if not isinstance(items, Iterable):
        raise NnetError(f"expected a table or an iterable, got {type(items).__name__}")
    for number, item in enumerate(items, start=1):
        with located(place := f"{noun} {number}"):
            if isinstance(item, tuple) and len(item) in (2, 3):
                item = example_of(network, *item)
            if not isinstance(item, Example):
                raise NnetError(f"expected an example or a tuple (features, targets), got {type(item).__name__}")
        yield place, item


def example_of(
    network: Network, features: DeviceArray, targets: DeviceArray, ivectors: DeviceArray | None = None, step: int = 1
) -> Example:
    """There is a target for each `step` frames. The context repeats the first and the last frame, as in inference."""
    context = simple_context(network)
    features, targets = floats(features, "the features", 2, 3), on_host(targets, "the targets")
    if ("ivector" in network.input_names) != (ivectors is not None):
        raise NnetError("the model needs i-vectors" if ivectors is None else "the model takes no i-vectors")
    check_input(network, "input", features, "the feature matrix")
    if not features.size:
        raise NnetError("there are no frames")
    *leading, frames, _ = features.shape
    rows, sequences = (*leading, -(-frames // step)), leading[0] if leading else 1
    t = ChunkShape(rows[-1], *context).input_times(step)
    io = [_io("input", sequences, t, features.take(t, -2, mode="clip").reshape(-1, features.shape[-1]))]
    if ivectors is not None:
        ivectors = np.array(floats(ivectors, "the i-vectors", 1 + len(leading)), ndmin=2)
        check_input(network, "ivector", ivectors, "the i-vector")
        if len(ivectors) != sequences:
            raise NnetError(f"there are {len(ivectors)} i-vectors for {sequences} sequences")
        io.append(_io("ivector", sequences, np.zeros(1, int), ivectors))
    supervision = _supervision(targets, rows, network.dim("output"))
    return Example([*io, _io("output", sequences, np.arange(rows[-1]) * step, supervision)])


def _supervision(targets: Array, rows: tuple[int, ...], dim: int) -> Features:
    if targets.shape == (*rows, dim):
        return floats(targets, "the targets", targets.ndim).reshape(-1, dim).copy()
    if targets.shape != rows or targets.dtype.kind not in "iu":
        raise NnetError(
            f"the targets must be integers of shape {rows} or values of shape {(*rows, dim)},"
            f" not {targets.dtype} of shape {targets.shape}"
        )
    labels = targets.ravel()
    pairs = SparseMatrix.of(Posterior(np.arange(len(labels) + 1), labels, np.ones(len(labels), np.float32)), dim)
    return SparseMatrix(dim, pairs.row_starts, labels.astype(np.int32), pairs.values)


def _io(name: str, sequences: int, t: Array, values: Features) -> ExampleIo:
    indexes = np.zeros((sequences, len(t), 3), np.int32)
    indexes[..., 0], indexes[..., 1] = np.arange(sequences)[:, None], t
    return ExampleIo(name, indexes.reshape(-1, 3), values)
