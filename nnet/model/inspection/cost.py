"""Multiply-adds per frame, from the tensor operations that the compiler makes of a network.

Two chunks of different lengths are traced. Their difference is free of the work at a chunk's edges, and has each node
only at the frames where it is needed.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnet.errors import NnetError
from nnet.model.demand import NodeGraph
from nnet.model.frame_keys import Keys, pack
from nnet.model.inspection.contexts import Context, supplied_frames
from nnet.model.network import Network
from nnet.tensor.graph import Graph
from nnet.tensor.pattern import broadcast_shape

# The forward pass, from the frames of the inputs and of the outputs. The compiler lies above this package.
Tracer = Callable[[Mapping[str, Keys], Mapping[str, Keys]], Graph]

_SPARE_FRAMES = 48  # for optional offsets, which are in no context
_LONGEST_PERIOD = 10_000


class Cost(NamedTuple):
    """Multiply-adds for each input frame. Attention adds `per_memory_frame` to that for each frame of its memory."""

    per_frame: float = 0.0
    per_memory_frame: float = 0.0


def main_outputs(network: Network) -> list[str]:
    """Those that inference computes."""
    return ["output"] if "output" in network.output_names else network.output_names


def node_costs(network: Network, contexts: Mapping[str, Context], subsampling: int, trace: Tracer) -> dict[str, Cost]:
    """Of the nodes that some output needs, when outputs are wanted at every `subsampling`-th frame."""
    costs = _measure(network, network.output_names, contexts, subsampling, trace)
    if main_outputs(network) != network.output_names:  # The others may want more frames of the nodes that they share.
        costs |= _measure(network, main_outputs(network), contexts, subsampling, trace)
    return costs


def _measure(
    network: Network, outputs: Sequence[str], contexts: Mapping[str, Context], subsampling: int, trace: Tracer
) -> dict[str, Cost]:
    if missing := [name for name in outputs if name not in contexts]:
        raise NnetError(f"no frame of '{missing[0]}' can be computed")
    graph = NodeGraph(network, outputs)
    left, right = map(max, zip(*(contexts[name] for name in outputs), strict=True))
    period = _period(graph, math.lcm(network.modulus, subsampling))
    length = -(-(left + right + _SPARE_FRAMES) // period) * period

    def count(frames: int) -> Counter[str]:
        wanted = dict.fromkeys(outputs, pack(np.arange(0, frames, subsampling)))
        supplied = supplied_frames(graph, wanted, pack(np.arange(-left, frames + right)))
        return _multiply_adds(trace(supplied, wanted))

    attends = any(reader.memory for reader in graph.readers.values())
    counts = [count(length * multiple) for multiple in range(1, 3 + attends)]
    costs = {}
    for name in graph.readers:
        # A chunk of n frames costs a + b n + c n².
        first, second, *third = (own[name] for own in counts)
        square = (third[0] - 2 * second + first) / 2 if graph.readers[name].memory else 0.0
        costs[name] = Cost((second - first - 3 * square) / length, square / length**2)
    return costs


def _period(graph: NodeGraph, period: int) -> int:
    """A recurrence fills up its last step, which is as long as a delay. Both chunks must need the same filling."""
    readers = [graph.readers[name] for group in graph.groups if group.is_cycle for name in group.names]
    delays = {inner.numbers[0] for reader in readers for inner in reader.expressions if inner.form == "Offset"}
    whole = math.lcm(period, *filter(None, delays))
    return whole if whole <= _LONGEST_PERIOD else period


def _multiply_adds(graph: Graph) -> Counter[str]:
    """By node of the network: its multiplications of two different arrays whose results it sums."""
    counts: Counter[str] = Counter()
    for node in graph.nodes:
        if node.operation == "product":
            factors = node.sources
        elif node.operation == "sum" and (terms := node.sources[0]).operation == "multiply":
            factors = terms.sources if terms.origin.layer == node.origin.layer else ()
        else:
            continue
        if len({factor for factor in factors if factor.shape}) == 2:
            counts[node.origin.layer.partition("/")[0]] += math.prod(broadcast_shape([own.shape for own in factors]))
    return counts
