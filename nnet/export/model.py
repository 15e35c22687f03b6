"""Traces a network at a few lengths, and makes of them one ONNX model for every length."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

from onnx import ModelProto, helper

from nnet.compiler.state import NetworkState
from nnet.compiler.tracing import Request, Trace
from nnet.components.scope import TEST_MODE
from nnet.errors import located
from nnet.export.ending import shadow, with_shadows
from nnet.export.framing import Extent, Framing
from nnet.export.matching import Traced, match
from nnet.export.serialization import Port, make_model
from nnet.export.sizes import NEAR_PROBES, IrregularError, Size, probes_up_to, size_from
from nnet.export.translation import translate
from nnet.export.values import (
    ARGUMENT,
    Value,
    apply,
    as_reals,
    calculate,
    counting,
    expand,
    gather,
    integers,
    reshape,
    transpose,
    zeros,
)
from nnet.model.frame_keys import pack
from nnet.tensor.graph import Graph

_log = logging.getLogger(__name__)

_LEAST_SETTLED = 32


class Built(NamedTuple):
    """The model pads a length below `shortest`. It `takes_numbers` if it looks rows up, as an embedding table does."""

    model: ModelProto
    shortest: int
    takes_numbers: bool


def build_model(framing: Framing) -> Built:
    states = {False: NetworkState(framing.network)}
    for shortest, period in _attempts(framing):
        if (is_gated := framing.sees_padding(shortest, period)) not in states:
            states[True] = NetworkState(with_shadows(framing.network))
            states[True].warnings = states[False].warnings
        try:
            return _build(framing, states[is_gated], shortest, period)
        except IrregularError as error:
            _log.debug("From a length of %d, in periods of %d: %s", shortest, period, error)
            failure = error
    raise failure


def _attempts(framing: Framing) -> Iterator[tuple[int, int]]:
    """Shortest lengths and periods. Short traces differ from long ones where the two ends of the input meet."""
    shortest, period = framing.shortest, framing.period
    yield shortest, period
    while shortest < max(framing.settled, _LEAST_SETTLED, 4 * period):
        shortest *= 2
        yield shortest, period
    # A step of an unusual recurrence can span several periods.
    yield shortest + 24 * period, 12 * period


def _build(framing: Framing, state: NetworkState, shortest: int, period: int) -> Built:
    probes = probes_up_to(max((framing.furthest(shortest) - shortest) // period, len(NEAR_PROBES)))
    lengths = [shortest + probe.periods * period for probe in probes]
    traces = [_trace(framing, state, length, probe.batch) for length, probe in zip(lengths, probes, strict=True)]
    operations = match(traces, probes)

    network, sequences = framing.network, size_from([probe.batch for probe in probes], probes)
    rows = size_from([len(framing.times(length)[0]) for length in lengths], probes)
    features = apply(ARGUMENT, (sequences, rows, network.dim("input")))
    ports = {"input": Port(features, ("batch", "time", network.dim("input")))}
    batch, frames = (apply("Shape", (1,), features, start=axis, end=axis + 1) for axis in range(2))
    extent = framing.extent(frames)
    inputs = _padded(features, frames, rows, extent)
    if "ivector" in network.input_names:
        dim = network.dim("ivector")
        ports["ivector"] = Port(apply(ARGUMENT, (sequences, dim)), ("batch", dim))
        inputs["ivector"] = reshape(ports["ivector"].value, (1, sequences, dim))
        inputs[shadow("ivector")] = zeros((1, sequences, 1))
    output = framing.port(translate(operations, inputs, probes), extent)
    excess = calculate("Max", calculate("Sub", extent.length, shortest), 0)
    model = make_model(ports, output, calculate("Div", calculate("Add", excess, period - 1), period), batch)
    helper.set_model_props(model, framing.metadata)
    return Built(model, shortest, bool(traces[0].graph.checks))


def _trace(framing: Framing, state: NetworkState, length: int, batch: int) -> Traced:
    graph, (read, given) = Graph(), framing.times(length)
    frames = {"input": pack(read), "ivector": pack([0])}
    frames |= {shadow(name): keys for name, keys in frames.items()}
    inputs = {name: keys for name, keys in frames.items() if name in state.network.input_names}
    with located(f"in a chunk of {len(read)} frames"):
        trace = Trace(graph, state, Request(inputs, {"output": pack(given)}, batch), TEST_MODE)
    return Traced(graph, trace.inputs, framing.scaled(trace.outputs["output"]).node)


def _padded(features: Value, frames: Value, rows: Size, extent: Extent) -> dict[str, Value]:
    """`input` as [rows, sequences, dim] with its first and last frames repeated, and its shadow."""
    numbers = counting(rows)
    shifted = apply("Max", (rows,), apply("Sub", (rows,), numbers, extent.lead), integers(0))
    nearest = apply("Min", (rows,), shifted, calculate("Sub", frames, 1))
    missing = as_reals(apply("GreaterOrEqual", (rows,), numbers, extent.supplied))
    return {
        "input": transpose(gather(features, nearest, 1), (1, 0, 2)),
        shadow("input"): expand(reshape(missing, (rows, 1, 1)), (rows, features.shape[0], 1)),
    }
