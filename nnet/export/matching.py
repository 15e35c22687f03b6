"""Joins the traces of one network at several probes into one graph with varying sizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nnet.errors import NnetError, located
from nnet.export.sizes import IrregularError, Probe, Size, Sizes, Varying, size_from
from nnet.tensor.graph import Graph, Node
from nnet.tensor.pattern import Pattern, Shape
from nnet.tensor.program import Buffer


class Traced(NamedTuple):
    graph: Graph
    inputs: dict[str, Buffer]
    output: Node


class Steps(NamedTuple):
    """A `Cycle`. `number` tells it from the others."""

    number: int
    total: Size
    is_reversed: bool


class IndexMap(NamedTuple):
    """A `View`, with a start for every axis of its source."""

    axes: Shape
    steps: Sizes
    starts: Sizes


class Region(NamedTuple):
    starts: Sizes
    dims: Sizes


@dataclass(eq=False)
class Operation:
    """As a `Node`, except for a view (an IndexMap), and for buffers, which become these (with their attribute):

    input (its name), constant (its array at each probe), assemble (a Region for each source), and delay (by how many
    frames; its source is the value fed in, which is made after it).
    """

    name: str
    shape: Sizes
    attribute: Any
    layer: str
    steps: Steps | None
    sources: tuple["Operation", ...] = ()


class _Step(NamedTuple):
    """A node of one trace. `fixed` must be the same in all of them, and `numbers` may vary."""

    name: str
    sources: Sequence[Node]
    fixed: Any = None
    numbers: Sequence[Shape] = ()


def place(layer: str) -> str:
    return f"cannot export node '{layer or 'output'}'"


def match(traces: Sequence[Traced], probes: tuple[Probe, ...]) -> list[Operation]:
    """What the output needs, in the order of the first trace. The output comes last."""
    root = tuple([trace.output for trace in traces])
    found: dict[tuple[Node, ...], tuple[Operation, list[tuple[Node, ...]]]] = {}
    pending = [root]
    while pending:
        if (nodes := pending.pop()) not in found:
            with located(place(nodes[0].origin.layer)):
                found[nodes] = _join(traces, nodes, probes)
            pending += found[nodes][1]
    for operation, sources in found.values():
        operation.sources = tuple([found[source][0] for source in sources])
    operations = [found[nodes][0] for nodes in sorted(found, key=lambda nodes: nodes[0].number)]
    result = found[root][0]
    return [*operations, Operation("copy", result.shape, None, "output", None, (result,))]


def _join(
    traces: Sequence[Traced], nodes: tuple[Node, ...], probes: tuple[Probe, ...]
) -> tuple[Operation, list[tuple[Node, ...]]]:
    def sizes(each: Sequence[Shape]) -> Sizes:
        joined = tuple([size_from(values, probes) for values in zip(*each, strict=True)])
        for size in joined:
            if isinstance(size, Varying):
                size.coefficients()
        return joined

    first, *_ = steps = [_step(trace, node) for trace, node in zip(traces, nodes, strict=True)]
    cycles = [trace.graph.cycles.get(node) for trace, node in zip(traces, nodes, strict=True)]
    outlines = {
        (step.name, step.fixed, len(step.sources), len(node.shape), cycle.is_reversed if cycle else None)
        for step, node, cycle in zip(steps, nodes, cycles, strict=True)
    }
    if len(outlines) > 1:
        raise IrregularError
    numbers, attribute = list(map(sizes, zip(*(step.numbers for step in steps), strict=True))), first.fixed
    if first.name == "view":
        attribute = IndexMap(first.fixed, *numbers)
    elif first.name == "assemble":
        attribute = list(map(Region, numbers[::2], numbers[1::2]))
    elif first.name == "constant":
        attribute = [node.attribute.initial for node in nodes]
    stepping = None
    if cycles[0]:
        (count,) = sizes([(cycle.steps,) for cycle in cycles if cycle])
        stepping = Steps(cycles[0].writes[0].number, count, cycles[0].is_reversed)
    operation = Operation(first.name, sizes([node.shape for node in nodes]), attribute, nodes[0].origin.layer, stepping)
    return operation, list(zip(*(step.sources for step in steps), strict=True))


def _step(trace: Traced, node: Node) -> _Step:
    if node.operation == "view":
        view, rank = node.attribute, len(node.sources[0].shape)
        steps = tuple([step if dim > 1 else 0 for step, dim in zip(view.steps, view.dims, strict=True)])
        return _Step("view", node.sources, view.axes, (steps, view.starts + (0,) * (rank - len(view.starts))))
    if node.operation != "buffer":
        return _Step(node.operation, node.sources, node.attribute)
    buffer = node.attribute
    if buffer.kind == "constant":
        return _Step("constant", ())
    if buffer.kind == "variable":
        if buffer not in trace.inputs.values():
            raise NnetError(f"it reads the variable '{buffer.name}', and an ONNX model has none")
        return _Step("input", (), buffer.name)
    for write in trace.graph.cycles[node].writes if node in trace.graph.cycles else ():
        if write.attribute[0].buffer is buffer:
            return _Step("delay", write.sources, node.shape[0] - write.shape[0])
    regions = [part for write in node.sources for part in _region(write.attribute[0].pattern, node.shape)]
    return _Step("assemble", [write.sources[0] for write in node.sources], numbers=regions)


def _region(target: Pattern, shape: Shape) -> tuple[Shape, Shape]:
    if target != Pattern.strided(target.dims, Pattern.contiguous(shape).strides, target.offset):
        raise NnetError("it interleaves its values")
    return tuple(map(int, np.unravel_index(target.offset, shape))), target.dims
