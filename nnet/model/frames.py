"""The plan of a request: the frames that each node must compute, and the rows that each descriptor reads."""

from typing import NamedTuple

import numpy as np

from nnet.components.config_line import suggestion
from nnet.errors import NnetError
from nnet.model.cycles import refuse_required_cycle
from nnet.model.demand import NodeGraph
from nnet.model.frame_keys import NO_FRAMES, Keys, contains, union
from nnet.model.network import Network
from nnet.model.reads import Demand, Frames, NodeReader, Read


class Term(NamedTuple):
    """Input frame i gets `scale` times row `rows[i]` of `node`, or nothing where `rows[i]` is -1."""

    node: str
    scale: float
    rows: Keys


class Part(NamedTuple):
    """`dim` columns of a node's input: `constant` plus the sum of the terms."""

    dim: int
    constant: float
    terms: list[Term]


class NodePlan(NamedTuple):
    """`frames` are the rows of the node. Component and output nodes evaluate their `parts` at `input_frames`.

    A dim-range node has all the frames of its source. `cycle` names the planned nodes that are on a cycle with this
    one, itself included. `memory` is the plan of a component node's memory.
    """

    frames: Keys
    input_frames: Keys
    parts: list[Part]
    cycle: tuple[str, ...] = ()
    memory: "NodePlan | None" = None


def plan_frames(network: Network, inputs: Frames, outputs: Frames) -> dict[str, NodePlan]:
    """The nodes needed to compute these frames of the outputs from these of the inputs, in topological order.

    The nodes of a cycle are adjacent. The keys given may be in any order, and may repeat.
    """
    for kind, given, known in (("input", inputs, network.input_names), ("output", outputs, network.output_names)):
        for name in given:
            if name not in known:
                raise NnetError(f"the network has no {kind} '{name}'{suggestion(name, known)}")
    supplied = {name: union([inputs[name]]) if name in inputs else NO_FRAMES for name in network.input_names}
    graph = NodeGraph(network, outputs)
    demands, absent = graph.solve(supplied, outputs)
    for name, keys in outputs.items():
        if len(failed := keys[contains(absent[name], keys)]):
            raise graph.not_computable(name, union([failed]), absent)
    if graph.has_cycle:
        refuse_required_cycle(graph.readers, demands)
    frames = {name: demand.frames for name, demand in demands.items()} | supplied
    frames |= {name: frames[graph.readers[name].sources[0]] for name in demands if graph.readers[name].is_dim_range}
    plans: dict[str, NodePlan] = {}
    for group in graph.groups:
        names = tuple(name for name in group.names if name in demands)
        for name in names:
            reader, demand, cycle = graph.readers[name], demands[name], names if group.is_cycle else ()
            if reader.is_dim_range:
                plans[name] = NodePlan(frames[name], NO_FRAMES, [], cycle)
                continue
            plans[name] = _plan(network, reader, demand, frames)._replace(frames=frames[name], cycle=cycle)
    return plans


def _plan(network: Network, reader: NodeReader, demand: Demand, frames: Frames) -> NodePlan:
    parts = [
        Part(part.dim(network.dim), part.constant, [_term(read, frames[read.source.name]) for read in reads])
        for part, reads in zip(reader.parts, demand.reads, strict=True)
    ]
    memory = _plan(network, reader.memory, demand.memory, frames) if reader.memory and demand.memory else None
    return NodePlan(demand.frames, demand.input_frames, parts, memory=memory)


def _term(read: Read, source_frames: Keys) -> Term:
    rows = source_frames.searchsorted(read.keys)  # every active frame is there
    return Term(read.source.name, read.source.value, rows if read.active is None else np.where(read.active, rows, -1))
