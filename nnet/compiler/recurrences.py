"""Lays the nodes of a cycle out on one list of rows, and cuts that into steps."""

from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from itertools import product
from typing import NamedTuple

import numpy as np

from nnet.components.base import Component
from nnet.errors import NnetError
from nnet.model.cycles import listed
from nnet.model.frame_keys import Keys, lookup, pack, shift_time, times, union, unpack
from nnet.model.frames import NodePlan, Part
from nnet.model.network import ComponentNode, DimRangeNode, Network
from nnet.tensor.operations import Array


class Stepping(NamedTuple):
    """For a node in a cycle: the number of steps, which of its rows are needed, and which [rows, taps] exist."""

    steps: int
    needed: Array
    present: Array


def tap_rows(component: Component, plan: NodePlan) -> Array:
    """[frames, taps]: the input frames that each frame reads, or -1."""
    t, x, n = unpack(plan.frames[:, None])
    return lookup(plan.input_frames, pack(*component.input_indexes(t, x), n))


class Recurrence:
    """Each node of a cycle is computed at all `rows`: every t that any of them needs, with every x and n.

    A node then reads the others either in its own row, or at least one of `steps` away. `plans` has the nodes in the
    order of a step, with a frame for each row; `positions` has the rows of the frames that are really needed. Terms
    still count the needed frames of their source. A component's taps have become an Append.
    """

    def __init__(self, network: Network, plans: Mapping[str, NodePlan]) -> None:
        self._network = network
        self._taps: dict[str, Array] = {}
        self._needed = {name: self._spliced(name, plan) for name, plan in plans.items()}
        for x_order, self.is_reversed in product((1, -1), (False, True)):
            if (skews := self._skews()) is not None and self._lay_out(skews, x_order):
                break
        else:
            raise NnetError(f"the recurrence through {listed(list(plans))} does not run in one direction")
        try:
            order = list(TopologicalSorter(self._same_row).static_order())
        except CycleError as error:
            raise NnetError(f"the cycle {' -> '.join(error.args[1])} has no delay") from None
        self.plans = {name: self._on_all_rows(name, shift_time(self._grid, -skews[name])) for name in order}

    def _spliced(self, name: str, plan: NodePlan) -> NodePlan:
        node = self._network.nodes[name]
        if not isinstance(node, ComponentNode):
            return plan
        self._taps[name] = taps = tap_rows(self._network.components[node.component], plan)
        return plan._replace(parts=[_picked(part, tap) for tap in taps.T for part in plan.parts])

    def stepping(self, name: str) -> Stepping:
        needed, taps = np.zeros(self.rows, bool), self._taps.get(name, np.zeros((1, 1)))
        present = np.ones((self.rows, taps.shape[1]), bool)
        needed[self.positions[name]], present[self.positions[name]] = True, taps >= 0
        return Stepping(self.steps, needed, present)

    def _reads(self) -> Iterator[tuple[str, Keys, str, Keys]]:
        """Within the cycle: a node and some of its needed frames, then the node and the frames that those read."""
        for name, plan in self._needed.items():
            if isinstance(node := self._network.nodes[name], DimRangeNode):
                yield name, np.arange(len(plan.frames)), node.source, np.arange(len(plan.frames))
            for source, _, rows in (term for part in plan.parts for term in part.terms):
                if source in self._needed and len(readers := np.flatnonzero(rows >= 0)):
                    yield name, readers, source, rows[readers]

    def _skews(self) -> dict[str, int] | None:
        """How far to move each node in time, so that none reads ahead of itself. Usually none has to move."""
        sign = -1 if self.is_reversed else 1
        t = {name: times(plan.frames) * sign for name, plan in self._needed.items()}
        leads = [
            (name, source, int((t[source][read] - t[name][own]).max())) for name, own, source, read in self._reads()
        ]
        # A dim-range node moves with its source.
        leads += [(source, name, 0) for name, source, _ in leads if isinstance(self._network.nodes[name], DimRangeNode)]
        skews = dict.fromkeys(self._needed, 0)
        for _ in self._needed:
            before = dict(skews)
            for name, source, lead in leads:
                skews[name] = max(skews[name], skews[source] + lead)
            if skews == before:
                return {name: skew * sign for name, skew in skews.items()}
        return None

    def _lay_out(self, skews: dict[str, int], x_order: int) -> bool:
        frames = {name: shift_time(plan.frames, skews[name]) for name, plan in self._needed.items()}
        every = union(list(frames.values()))
        t = times(every)
        grid = shift_time(union([shift_time(every, -t)])[::x_order], union([t])[:, None]).ravel()
        order = np.argsort(grid, kind="stable")
        self.positions = {name: order[grid.searchsorted(own, sorter=order)] for name, own in frames.items()}
        self._same_row: dict[str, list[str]] = {name: [] for name in frames}
        width = len(grid)
        for name, own, source, read in self._reads():
            distances = (self.positions[name][own] - self.positions[source][read]) * (-1 if self.is_reversed else 1)
            if distances.min() < 0:
                return False
            self._same_row[name] += [source] * (not distances.all())
            width = int(distances.min(where=distances > 0, initial=width))
        self.steps = -(-len(grid) // width)
        self.rows = self.steps * width
        self._grid = grid.take(np.arange(self.rows), mode="clip")
        return True

    def _on_all_rows(self, name: str, frames: Keys) -> NodePlan:
        plan, needed = self._needed[name], np.full(self.rows, -1)
        needed[self.positions[name]] = np.arange(len(plan.frames))
        return plan._replace(frames=frames, input_frames=frames, parts=[_picked(part, needed) for part in plan.parts])


def _picked(part: Part, rows: Array) -> Part:
    """The part at these of its input frames. At -1 it has only its constant."""
    return part._replace(terms=[term._replace(rows=np.append(term.rows, -1)[rows]) for term in part.terms])
