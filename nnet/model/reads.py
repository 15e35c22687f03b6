"""What one node reads: its component's taps give input frames, and its descriptor maps those to frames of other nodes.

Existence is passed around as `absent`, the frames of each node that are known not to exist.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnet.components.base import Component
from nnet.components.sequences import SequenceComponent
from nnet.model.descriptors import NODE, Descriptor
from nnet.model.frame_keys import NO_FRAMES, Keys, contains, pack, shift_time, times, union, unpack
from nnet.model.network import ComponentNode, DimRangeNode, InputNode, Network, Node, OutputNode

Mask = NDArray[np.bool_]
Frames = Mapping[str, Keys]  # sorted keys by node

_OWN_FRAME = Component()  # the taps of an output node or a dim-range node


class Read(NamedTuple):
    """A node in a descriptor, with the frame that each input frame maps to, and where it counts (None: everywhere)."""

    source: Descriptor
    keys: Keys
    active: Mask | None

    @property
    def active_keys(self) -> Keys:
        return self.keys if self.active is None else self.keys[self.active]


class Demand(NamedTuple):
    """Some frames of a node, and what they read: `reads` has a list for each part of the descriptor."""

    frames: Keys
    input_frames: Keys
    reads: list[list[Read]]
    memory: "Demand | None" = None

    def all_reads(self) -> Iterator[Read]:
        yield from (read for part in self.reads for read in part)
        if self.memory:
            yield from self.memory.all_reads()


class NodeReader:
    """Any kind of node, as descriptor parts and taps. One that reads nothing has no parts.

    A node's `memory` is read as if it were an output node.
    """

    def __init__(self, network: Network, name: str, node: Node | None = None) -> None:
        self._network, node = network, node or network.nodes[name]
        self.component = network.components[node.component] if isinstance(node, ComponentNode) else _OWN_FRAME
        kind = type(self.component)
        # Whether time offsets say all there is to say about the taps.
        self.has_plain_taps = (
            kind.input_indexes is Component.input_indexes and kind.can_compute is Component.can_compute
        )
        self.offsets = self.component.time_offsets if self.has_plain_taps else ()
        self.needs_every_tap = self.has_plain_taps and len(self.component.required_time_offsets) == len(self.offsets)
        self.parts: tuple[Descriptor, ...] = ()
        if isinstance(node, DimRangeNode):
            self.parts = (Descriptor(NODE, name=node.source),)
        elif isinstance(node, ComponentNode | OutputNode) and (self.offsets or not self.has_plain_taps):
            self.parts = node.input.parts
        self.is_input, self.is_dim_range = isinstance(node, InputNode), isinstance(node, DimRangeNode)
        self.expressions = [inner for part in self.parts for inner in part.walk()]
        self._input_sources = tuple(dict.fromkeys(inner.name for inner in self.expressions if inner.form == NODE))
        self.direction = self.component.direction if isinstance(self.component, SequenceComponent) else 0
        memory = node.memory if isinstance(node, ComponentNode) else None
        self.memory = NodeReader(network, name, OutputNode(memory, "linear")) if memory else None
        self.sources: tuple[str, ...] = tuple(dict.fromkeys(self._input_sources + (memory.sources if memory else ())))

    def sources_outside(self, *forms: str) -> list[str]:
        """The nodes that it reads other than through one of these forms."""
        pending, found = list(self.parts), []
        while pending:
            descriptor = pending.pop()
            if descriptor.form == NODE:
                found.append(descriptor.name)
            elif descriptor.form not in forms:
                pending += descriptor.operands
        return found

    def taps(self, frames: Keys) -> Keys:
        """The input frames of each frame, [frames, taps]."""
        if self.has_plain_taps:
            return shift_time(frames[:, None], np.array(self.offsets, np.int64))
        t, x, n = unpack(frames[:, None])
        return pack(*self.component.input_indexes(t, x), n)

    def demand(self, frames: Keys, absent: Frames | None) -> Demand:
        """What these frames, which exist, read. Without `absent`, every optional frame and alternative is read."""
        if not self.parts:
            return Demand(frames, NO_FRAMES, [])
        input_frames = frames if self.offsets == (0,) else self._splice(frames)
        if absent is not None and not self.needs_every_tap:
            input_frames = input_frames[self._is_defined(input_frames, absent)]
        return Demand(frames, input_frames, [list(_reads(part, input_frames, None, absent)) for part in self.parts])

    def sequence_demand(self, wanted: Keys, supplied: Frames, absent: Frames | None) -> Demand:
        """`demand`, with the frames that a recurrent component passes on its way to those wanted, and the memory."""
        frames = wanted
        if self.direction:
            frames = self._existing(_leading_up_to(wanted, self._supplied_frames(supplied), self.direction), absent)
        demand = self.demand(frames, absent)
        if not self.memory:
            return demand
        offered = self.memory._supplied_frames(supplied)
        offered = offered[contains(union([unpack(frames)[2]]), unpack(offered)[2])]
        return demand._replace(memory=self.memory.demand(self.memory._existing(offered, absent), absent))

    def _supplied_frames(self, supplied: Frames) -> Keys:
        """Those of the inputs that its descriptor depends on."""
        return union([supplied[name] for name in self._network.ancestors(self._input_sources) if name in supplied])

    def _existing(self, frames: Keys, absent: Frames | None) -> Keys:
        return frames if absent is None else frames[self._is_defined(frames, absent)]

    def absent_frames(self, demand: Demand, absent: Frames) -> Keys:
        """Those frames that cannot be computed. `demand` includes the optional frames."""
        lacking_input = self._lacking_input(demand, absent)
        if not (self.memory and demand.memory):
            return lacking_input
        remembered = union([unpack(self.memory._existing(demand.memory.frames, absent))[2]])
        return union([lacking_input, demand.frames[~contains(remembered, unpack(demand.frames)[2])]])

    def _lacking_input(self, demand: Demand, absent: Frames) -> Keys:
        if not self.parts:
            return NO_FRAMES
        defined = self._is_defined(demand.input_frames, absent)
        if self.has_plain_taps and defined.all():
            return NO_FRAMES
        if self.offsets == (0,) and self.needs_every_tap:
            return demand.frames[~defined]
        present = defined[demand.input_frames.searchsorted(self.taps(demand.frames))]
        return demand.frames[~self.component.can_compute(times(demand.frames), present)]

    def causes(self, frames: Keys, absent: Frames) -> Iterator[tuple[str, Keys]]:
        """The absent frames of other nodes that keep these from existing."""
        if self.has_plain_taps:
            input_frames = union([shift_time(frames, offset) for offset in self.component.required_time_offsets])
        else:
            input_frames = self._splice(frames)
        for part in self.parts:
            for read in _reads(part, input_frames, None, absent):
                yield read.source.name, read.active_keys[contains(absent[read.source.name], read.active_keys)]

    def _splice(self, frames: Keys) -> Keys:
        taps = self.taps(frames)
        return union([taps.ravel("F" if len(taps) > taps.shape[1] else "C")])  # few long sorted runs merge fastest

    def _is_defined(self, input_frames: Keys, absent: Frames) -> Mask:
        defined = _is_defined(self.parts[0], input_frames, absent)
        for part in self.parts[1:]:
            defined &= _is_defined(part, input_frames, absent)
        return defined


def _leading_up_to(wanted: Keys, supplied: Keys, direction: int) -> Keys:
    """For each (x, n) that is wanted, every t from the first that is supplied or wanted to the last that is wanted."""
    t = times(wanted) * direction
    lanes, lane_of = np.unique(shift_time(wanted, -times(wanted)), return_inverse=True)
    first = int((times(supplied) * direction).min(initial=t.min()))
    last = np.full(len(lanes), first)
    np.maximum.at(last, lane_of, t)
    steps = np.arange(first, last.max() + 1)[:, None]
    return union([shift_time(lanes, steps * direction)[steps <= last]])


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


def _is_defined(descriptor: Descriptor, keys: Keys, absent: Frames) -> Mask:
    if descriptor.form == NODE:
        return ~contains(absent[descriptor.name], keys)
    if descriptor.form in ("Const", "IfDefined"):
        return np.ones(len(keys), bool)
    mapped = _map_frames(descriptor, keys)
    defined = [_is_defined(operand, mapped, absent) for operand in descriptor.operands]
    if len(defined) == 1:
        return defined[0]
    if descriptor.form == "Switch":
        return np.array(defined)[times(keys) % len(defined), np.arange(len(keys))]
    return defined[0] | defined[1] if descriptor.form == "Failover" else defined[0] & defined[1]


def _reads(descriptor: Descriptor, keys: Keys, active: Mask | None, absent: Frames | None) -> Iterator[Read]:
    """The nodes that a part of a descriptor reads at `keys`, without those that never count."""
    if descriptor.form == NODE:
        if len(keys) if active is None else active.any():
            yield Read(descriptor, keys, active)
        return
    mapped = _map_frames(descriptor, keys)
    conditions: list[Mask | None] = [None] * len(descriptor.operands)
    if descriptor.form == "Switch":
        phase = times(keys) % len(conditions)
        conditions = [phase == index for index in range(len(conditions))]
    elif descriptor.form in ("IfDefined", "Failover") and absent is not None:
        first_is_defined = _is_defined(descriptor.operands[0], keys, absent)
        conditions = [first_is_defined, ~first_is_defined]
    for operand, condition in zip(descriptor.operands, conditions, strict=False):
        both = active if condition is None else condition if active is None else active & condition
        yield from _reads(operand, mapped, both, absent)
