"""Which frames of each node can be computed, which are needed, and which rows each descriptor reads.

There are three passes, each a few array operations per descriptor term:
  1. backward, the frames that might be wanted if everything existed;
  2. forward, which of those can be computed from the inputs;
  3. backward again, the frames that are wanted given what exists.
When everything that might be wanted exists, the first pass is already the answer.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnet.components.config_line import suggestion
from nnet.errors import NnetError
from nnet.model.descriptors import NODE, Descriptor
from nnet.model.frame_keys import Keys, check_times, describe, lookup, pack, shift_time, times, union, unpack
from nnet.model.network import ComponentNode, DimRangeNode, InputNode, Network, OutputNode, sources

__all__ = [
    "Keys",
    "NodePlan",
    "Part",
    "Term",
    "depends_on_chunking",
    "full_context",
    "lookup",
    "pack",
    "plan_frames",
    "shift_time",
    "simple_context",
    "unpack",
]

Mask = NDArray[np.bool_]
Frames = Mapping[str, Keys]  # sorted keys by node

MAX_MODULUS = 1000
_CONTEXT_WINDOWS = (40, 80, 160, 320, 640)
_NO_FRAMES = np.zeros(0, np.int64)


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
    """`frames` are the rows of the node. Component and output nodes evaluate their `parts` at `input_frames`."""

    frames: Keys
    input_frames: Keys
    parts: list[Part]


class _Read(NamedTuple):
    """A node in a descriptor, with the frame that each input frame maps to, and where it counts (None: everywhere)."""

    source: Descriptor
    keys: Keys
    active: Mask | None


class _Demand(NamedTuple):
    """What the backward passes find for one node: `reads` has a list for each part."""

    frames: Keys
    input_frames: Keys
    reads: list[list[_Read]]


def plan_frames(network: Network, inputs: Frames, outputs: Frames) -> dict[str, NodePlan]:
    """The nodes needed to compute these frames of the outputs from these of the inputs, in topological order.

    The keys given may be in any order, and may repeat.
    """
    for kind, given, known in (("input", inputs, network.input_names), ("output", outputs, network.output_names)):
        for name in given:
            if name not in known:
                raise NnetError(f"the network has no {kind} '{name}'{suggestion(name, known)}")
    supplied = {name: union([inputs[name]]) if name in inputs else _NO_FRAMES for name in network.input_names}
    order = _topological_order(network, outputs)
    demands = _trace(network, order, outputs, None)
    if _missing_inputs(demands, supplied) or any(_has_failover(network, name) for name in demands):
        available = _available(network, demands, supplied)
        for name in outputs.keys() & demands.keys():
            if len(available[name]) < len(demands[name].frames):
                raise _not_computable(network, order, outputs, available)
        demands = _trace(network, order, outputs, available)
    plans: dict[str, NodePlan] = {}
    for name, demand in demands.items():
        node = network.nodes[name]
        if isinstance(node, InputNode | DimRangeNode):
            frames = supplied[name] if isinstance(node, InputNode) else plans[node.source].frames
            plans[name] = NodePlan(frames, _NO_FRAMES, [])
            continue
        parts = [
            Part(part.dim(network.dim), part.constant, [_term(read, plans[read.source.name].frames) for read in reads])
            for part, reads in zip(node.input.parts, demand.reads, strict=True)
        ]
        plans[name] = NodePlan(demand.frames, demand.input_frames, parts)
    return plans


def _term(read: _Read, source_frames: Keys) -> Term:
    rows = source_frames.searchsorted(read.keys)  # every active frame is there
    return Term(read.source.name, read.source.value, rows if read.active is None else np.where(read.active, rows, -1))


def _has_failover(network: Network, name: str) -> bool:
    node = network.nodes[name]
    return isinstance(node, ComponentNode | OutputNode) and any(inner.form == "Failover" for inner in node.input.walk())


def _topological_order(network: Network, outputs: Iterable[str]) -> list[str]:
    graph = {name: sources(network.nodes[name]) for name in network.ancestors(outputs)}
    try:
        return list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        cycle = " -> ".join(error.args[1])
        raise NnetError(f"the network is recurrent ({cycle}), and recurrences cannot be computed") from None


def _offsets(network: Network, node: ComponentNode | OutputNode) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """All of a node's time offsets, and the required ones."""
    if isinstance(node, OutputNode):
        return (0,), (0,)
    component = network.components[node.component]
    return component.time_offsets, component.required_time_offsets


def _splice(frames: Keys, offsets: tuple[int, ...]) -> Keys:
    return frames if offsets == (0,) else union([shift_time(frames, offset) for offset in offsets])


def _trace(network: Network, order: list[str], outputs: Frames, available: Frames | None) -> dict[str, _Demand]:
    """Follow demand back from the outputs. Without `available`, every optional frame and alternative is wanted."""
    wanted = {name: [keys] for name, keys in outputs.items()}
    demands = {}
    for name in reversed(order):
        frames = union(wanted.pop(name, []))
        if len(frames) == 0:
            continue
        check_times(frames)
        node = network.nodes[name]
        if isinstance(node, InputNode | DimRangeNode):
            demands[name] = _Demand(frames, _NO_FRAMES, [])
            if isinstance(node, DimRangeNode):
                wanted.setdefault(node.source, []).append(frames)
            continue
        offsets, required = _offsets(network, node)
        input_frames = _splice(frames, offsets)
        if available is not None and len(required) < len(offsets):
            present = input_frames[_is_defined(node.input, input_frames, available)]
            input_frames = union([_splice(frames, required), present])
        reads = [list(_reads(part, input_frames, None, available)) for part in node.input.parts]
        for read in (read for part in reads for read in part):
            wanted.setdefault(read.source.name, []).append(read.keys if read.active is None else read.keys[read.active])
        demands[name] = _Demand(frames, input_frames, reads)
    return dict(reversed(demands.items()))


def _available(network: Network, demands: dict[str, _Demand], supplied: Frames) -> Frames:
    """Those of the demanded frames that can be computed."""
    available = dict.fromkeys(network.nodes, _NO_FRAMES) | dict(supplied)
    for name, demand in demands.items():
        node = network.nodes[name]
        if isinstance(node, DimRangeNode):
            available[name] = available[node.source]
        elif not isinstance(node, InputNode):
            defined = _is_defined(node.input, demand.input_frames, available)
            computable = np.ones(len(demand.frames), bool)
            for offset in _offsets(network, node)[1]:
                computable &= defined[demand.input_frames.searchsorted(shift_time(demand.frames, offset))]
            available[name] = demand.frames[computable]
    return available


def _map_frames(descriptor: Descriptor, keys: Keys) -> Keys:
    """The frames at which a descriptor evaluates its operands."""
    if descriptor.form == "Round":
        return shift_time(keys, -(times(keys) % descriptor.numbers[0]))
    if descriptor.form == "Offset" and descriptor.numbers[1] == 0:
        return shift_time(keys, descriptor.numbers[0])
    if descriptor.form not in ("Offset", "ReplaceIndex"):
        return keys
    t, x, n = unpack(keys)
    if descriptor.form == "Offset":
        return pack(t + descriptor.numbers[0], x + descriptor.numbers[1], n)
    return pack(descriptor.numbers[0], x, n) if descriptor.name == "t" else pack(t, descriptor.numbers[0], n)


def _is_defined(descriptor: Descriptor, keys: Keys, available: Frames) -> Mask:
    if descriptor.form == NODE:
        return lookup(available[descriptor.name], keys) >= 0
    if descriptor.form in ("Const", "IfDefined"):
        return np.ones(len(keys), bool)
    mapped = _map_frames(descriptor, keys)
    defined = np.array([_is_defined(operand, mapped, available) for operand in descriptor.operands])
    if descriptor.form == "Switch":
        return defined[times(keys) % len(defined), np.arange(len(keys))]
    return np.asarray(defined.any(axis=0) if descriptor.form == "Failover" else defined.all(axis=0))


def _reads(descriptor: Descriptor, keys: Keys, active: Mask | None, available: Frames | None) -> Iterator[_Read]:
    """The nodes that a part of a descriptor reads at `keys`, without those that never count."""
    if descriptor.form == NODE:
        if active is None or active.any():
            yield _Read(descriptor, keys, active)
        return
    mapped = _map_frames(descriptor, keys)
    conditions: list[Mask | None] = [None] * len(descriptor.operands)
    if descriptor.form == "Switch":
        phase = times(keys) % len(conditions)
        conditions = [phase == index for index in range(len(conditions))]
    elif descriptor.form in ("IfDefined", "Failover") and available is not None:
        first_is_defined = _is_defined(descriptor.operands[0], keys, available)
        conditions = [first_is_defined, ~first_is_defined]
    for operand, condition in zip(descriptor.operands, conditions, strict=False):
        both = active if condition is None else condition if active is None else active & condition
        yield from _reads(operand, mapped, both, available)


def _missing_inputs(demands: dict[str, _Demand], supplied: Frames) -> Frames:
    wanted = {name: demands[name].frames for name in supplied if name in demands}
    missing = {name: frames[lookup(supplied[name], frames) < 0] for name, frames in wanted.items()}
    return {name: frames for name, frames in missing.items() if len(frames)}


def _not_computable(network: Network, order: list[str], outputs: Frames, available: Frames) -> NnetError:
    """The error for the first output frame that is not available."""
    failed = {name: keys[lookup(available[name], keys) < 0] for name, keys in outputs.items()}
    output = next(name for name, keys in failed.items() if len(keys))
    frames = union([failed[output]])
    demands = _trace(network, order, {output: frames[:1]}, available)
    missing = _missing_inputs(demands, {name: available[name] for name in network.input_names})
    needs = " and ".join(f"'{name}' at {describe(keys)}" for name, keys in missing.items())
    others = f" (nor at {len(frames) - 1} more frames)" if len(frames) > 1 else ""
    return NnetError(f"cannot compute '{output}' at {describe(frames[:1])}{others}: missing input {needs}")


def _required_only(network: Network) -> Network:
    """The network without the reads that cannot decide whether a frame exists, which include its recurrences."""

    def prune(name: str, descriptor: Descriptor) -> Descriptor:
        if descriptor.form == "IfDefined":
            return Descriptor("Const", value=0.0, numbers=(descriptor.dim(network.dim),))
        if descriptor.form == "Failover" and name in network.ancestors(descriptor.operands[0].sources):
            return descriptor.operands[1]
        return descriptor

    nodes = dict(network.nodes)
    for name, node in nodes.items():
        if isinstance(node, ComponentNode | OutputNode):
            nodes[name] = node._replace(input=node.input.map(partial(prune, name)))
    return Network(nodes, network.components)


def simple_context(network: Network) -> tuple[int, int]:
    """How many frames of `input` are needed before and after a frame of `output`, at the worst phase of t."""
    if not network.is_simple:
        raise NnetError("the network needs an 'input' and an 'output', and 'ivector' if it has a second input")
    modulus = network.modulus
    if modulus > MAX_MODULUS:
        raise NnetError(f"the network's modulus, {modulus}, exceeds the limit of {MAX_MODULUS}")
    required = _required_only(network)
    order = _topological_order(required, ["output"])
    phases = np.arange(modulus + 1)[:, None]  # each start of the window is a sequence of its own
    for window in _CONTEXT_WINDOWS:
        keys = pack(phases + np.arange(window), n=phases)
        supplied = {"input": union([keys.ravel()])}
        if "ivector" in network.input_names:
            supplied["ivector"] = union([pack(phases + np.arange(-modulus, window), n=phases).ravel()])
        demands = _trace(required, order, {"output": supplied["input"]}, None)
        computable = lookup(_available(required, demands, supplied)["output"], keys) >= 0  # [phase, window]
        if computable.any(axis=1).all():
            left = computable.argmax(axis=1)
            past_first_run = np.logical_or.accumulate(~computable & (np.arange(window) > left[:, None]), axis=1)
            return int(left.max()), int(past_first_run.sum(axis=1).max())
    raise NnetError(f"no frame of 'output' can be computed from {_CONTEXT_WINDOWS[-1]} frames of 'input'")


def full_context(network: Network) -> tuple[int, int]:
    """How far before and after itself any frame of `output` reads `input`, if that does not depend on chunking.

    It exceeds `simple_context` where a Switch or a Round makes the computable frames no single run.
    """
    phases = np.arange(network.modulus)
    demands = _trace(network, _topological_order(network, ["output"]), {"output": pack(phases, n=phases)}, None)
    t, _, phase = unpack(demands["input"].frames if "input" in demands else _NO_FRAMES)
    return int((phase - t).max(initial=0)), int((t - phase).max(initial=0))


def depends_on_chunking(network: Network, output: str) -> bool:
    """Whether the output's values can change with where an utterance is cut into chunks.

    Kaldi counts t from 0 in each chunk, and starts chunks at multiples of the network's modulus.
    """
    modulus = network.modulus
    for name in network.ancestors([output]):
        node = network.nodes[name]
        if isinstance(node, InputNode | DimRangeNode):
            continue
        offsets, required = _offsets(network, node)
        if len(required) < len(offsets):
            return True
        for inner in node.input.walk():
            # The modulus overlooks a period that is nested in a Round or a ReplaceIndex.
            if inner.form in ("IfDefined", "Failover") or modulus % inner.modulus:
                return True
            if inner.form == "ReplaceIndex" and inner.name == "t":
                inputs = set(network.ancestors(inner.sources)) & set(network.input_names)
                if inputs - {"ivector"}:
                    return True
    return False
