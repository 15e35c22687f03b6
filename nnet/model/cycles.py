"""Cycles of nodes: finding them, bounding their frames, and following reads through them."""

from collections.abc import Container, Iterable, Mapping, Sequence
from graphlib import TopologicalSorter
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from nnet.errors import NnetError
from nnet.model.frame_keys import NO_FRAMES, Keys, contains, lookup, pack, union, unpack
from nnet.model.reads import Frames, NodeReader

_MOST_NAMES = 6


class Group(NamedTuple):
    """A strongly connected component of the graph of nodes."""

    names: tuple[str, ...]
    is_cycle: bool


class Margin(NamedTuple):
    """How far around the frames of a request those of a cycle are looked for."""

    t: int
    x: int


class UnboundedRecurrenceError(NnetError):
    """A cycle reads frames beyond the margin."""


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more nodes" if len(names) > _MOST_NAMES else ""
    return ", ".join(f"'{name}'" for name in names[:_MOST_NAMES]) + more


def ordered_groups(sources: Mapping[str, Sequence[str]]) -> list[Group]:
    """Each group comes after those that it reads, and keeps the order that its members have in `sources`."""
    leaders = _leaders(sources)
    members: dict[str, list[str]] = {}
    for name in sources:
        members.setdefault(leaders[name], []).append(name)
    graph = {
        leader: [leaders[source] for name in names for source in sources[name] if leaders[source] != leader]
        for leader, names in members.items()
    }
    return [
        Group(tuple(members[leader]), len(members[leader]) > 1 or leader in sources[leader])
        for leader in TopologicalSorter(graph).static_order()
    ]


def _leaders(sources: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """For each node, one member of its group. This is the path-based algorithm, without recursion."""
    leaders: dict[str, str] = {}
    unassigned: list[str] = []
    positions: dict[str, int] = {}  # in `unassigned`
    starts: list[int] = []  # where in `unassigned` each tentative group begins
    path = [("", iter(sources))]
    while path:
        name, remaining = path[-1]
        source = next(remaining, None)
        if source is None:
            path.pop()
            if path and starts[-1] == positions[name]:
                leaders.update(dict.fromkeys(unassigned[starts[-1] :], name))
                del unassigned[starts.pop() :]
        elif source not in positions:
            positions[source] = len(unassigned)
            starts.append(len(unassigned))
            unassigned.append(source)
            path.append((source, iter(sources[source])))
        elif source not in leaders:
            while starts[-1] > positions[source]:
                starts.pop()
    return leaders


def refuse_required_cycle(readers: Mapping[str, NodeReader], names: Container[str]) -> None:
    """Refuse a cycle among these nodes in which every frame needs another, so that none can be the first."""
    graph: dict[str, list[str]] = {name: [] for name in readers if name in names}
    for name in graph:
        if readers[name].has_plain_taps and readers[name].component.required_time_offsets:
            required = readers[name].sources_outside("IfDefined", "Failover", "Switch")
            graph[name] = [source for source in required if source in graph]
    for group in ordered_groups(graph):
        if group.is_cycle:
            raise NnetError(
                f"the recurrence through {listed(group.names)} cannot start: every frame needs another;"
                " put the delayed read in IfDefined"
            )


def candidate_frames(members: Iterable[NodeReader], wanted: Keys, supplied: Keys, margin: Margin) -> Keys:
    """Every frame near a wanted or a supplied one, in the sequences that are wanted."""
    step, moves_x = margin.t, False
    for reader in members:
        moves_x |= not reader.has_plain_taps and bool(unpack(reader.taps(pack([0], 1)))[1].flat[0] != 1)
        for inner in reader.expressions:
            if inner.form == "Offset":
                step = max(step, abs(inner.numbers[0]))
                moves_x |= inner.numbers[1] != 0
            moves_x |= inner.form == "ReplaceIndex" and inner.name == "x"
    t, x, n = unpack(np.concatenate([wanted, supplied]))
    lanes = union([pack(0, x[: len(wanted)], n[: len(wanted)])])
    if moves_x:
        lanes = pack(0, _around(x, margin.x), union([n[: len(wanted)]])).ravel()
    frames: Keys = pack(_around(t, step)) + lanes
    return frames.ravel()


def _around(values: Keys, distance: int) -> Keys:
    """A sorted column of integers that has all those within `distance` of a value, and none beyond twice that."""
    blocks = union([values // distance])
    near: Keys = union([blocks - 1, blocks, blocks + 1])[:, None] * distance + np.arange(distance)
    return near.reshape(-1, 1)


def reached_frames(members: Mapping[str, NodeReader], wanted: Frames, candidates: Frames, absent: Frames) -> Frames:
    """The frames of a cycle's components that the wanted frames of its members read, directly or not.

    Each frame that exists gets a number, and a list of the numbers that it reads. A dim-range node shares its source's.
    """
    owners = {name: reader.sources[0] if reader.is_dim_range else name for name, reader in members.items()}
    existing = {name: candidates[name][~contains(absent[name], candidates[name])] for name in owners.values()}
    *starts, beyond = accumulate(map(len, existing.values()), initial=0)  # `beyond` stands for any frame outside
    first_numbers = dict(zip(existing, starts, strict=True))
    nothing = beyond + 1

    def numbers(name: str, keys: Keys) -> Keys:
        rows = lookup(existing[owners[name]], keys)
        return np.where(rows < 0, beyond, rows + first_numbers[owners[name]])

    edges: list[list[int]] = []
    for name, frames in existing.items():
        demand = members[name].demand(frames, absent)
        rows = lookup(demand.input_frames, members[name].taps(frames))  # [frames, taps]
        columns = [NO_FRAMES.reshape(len(frames), 0)]
        for source, keys, active in demand.all_reads():
            if source.name in members:
                read = numbers(source.name, keys)
                columns.append(np.append(read if active is None else np.where(active, read, nothing), nothing)[rows])
        edges += np.hstack(columns).tolist()
    reached = bytearray(nothing + 1)
    reached[nothing] = True
    pending = [numbers(name, keys).tolist() for name, keys in wanted.items()]
    while pending:
        for number in pending.pop():
            if not reached[number]:
                if number == beyond:
                    raise UnboundedRecurrenceError(
                        f"the recurrence through {listed(list(members))} never ends:"
                        " its frames exist however far they are from the input"
                    )
                reached[number] = True
                pending.append(edges[number])
    mask = np.frombuffer(reached, bool)
    return {name: frames[mask[first_numbers[name] :][: len(frames)]] for name, frames in existing.items()}
