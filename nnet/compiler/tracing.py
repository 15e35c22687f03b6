"""Runs a network's descriptors and components on tensors, which builds the graph of its forward pass."""

from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple

import numpy as np

from nnet.compiler.node_scope import NodeScope, Use
from nnet.compiler.recurrences import Recurrence, Stepping
from nnet.compiler.state import NetworkState
from nnet.components.base import UpdatableComponent
from nnet.components.scope import Mode
from nnet.model.frame_keys import T_RANGE, Keys, times, union
from nnet.model.frames import NodePlan, Part, Term, plan_frames
from nnet.model.network import ComponentNode, DimRangeNode, InputNode, sources
from nnet.tensor.expression import Tensor, add_all, concatenate
from nnet.tensor.graph import Graph
from nnet.tensor.operations import Array
from nnet.tensor.program import Buffer
from nnet.tensor.scan import Scan
from nnet.tensor.windows import Block, Spliced, Window

__all__ = ["Request", "Trace", "Use"]


class Request(NamedTuple):
    """The sorted frames that each input has and each output must give, the same in all `sequences`.

    No gradient passes through a frame whose t is outside `derivative_times`. A request that `is_step` is for one
    frame of sequences that earlier runs began.
    """

    inputs: Mapping[str, Keys]
    outputs: Mapping[str, Keys]
    sequences: int = 1
    derivative_times: range = T_RANGE
    is_step: bool = False


class _Open(NamedTuple):
    """The cycle that is being traced, and which rows are needed of the node at hand."""

    recurrence: Recurrence
    scan: Scan
    needed: Array


class Trace:
    """`inputs` are the variables to fill and `outputs` the results, all [frames, sequences, dim].

    `uses` has an entry for each component that was applied, and lists its uses if it is being trained.
    `exposed` values, and the variables that have `carried` them from the step before, are by node number and name.
    """

    def __init__(self, graph: Graph, state: NetworkState, request: Request, mode: Mode) -> None:
        self.graph, self.state, self.mode, self.sequences = graph, state, mode, request.sequences
        self.inputs: dict[str, Buffer] = {}
        self.uses: dict[str, list[Use]] = {}
        self.exposed: dict[tuple[int, str], Tensor] = {}
        self.carried: dict[tuple[int, str], Buffer] | None = {} if request.is_step else None
        self._derivative_times = request.derivative_times
        self._numbers = {name: number for number, name in enumerate(state.network.nodes)}
        self._values: dict[str, Tensor] = {}
        self._positions: dict[str, Array] = {}  # the rows that hold a node's frames, if it has other rows too
        self._open: _Open | None = None
        plans = plan_frames(state.network, request.inputs, request.outputs)
        for cycle, names in groupby(plans, lambda name: plans[name].cycle):
            if cycle:
                self._recur(Recurrence(state.network, {name: plans[name] for name in names}))
            else:
                for name in names:
                    with graph.within(name):
                        self._compute(name, plans[name])
        self.outputs = {name: self._values[name] for name in request.outputs}

    def is_trained(self, name: str) -> bool:
        component = self.state.components[name]
        return self.mode.training and isinstance(component, UpdatableComponent) and component.learning_rate > 0

    def _recur(self, recurrence: Recurrence) -> None:
        self._positions |= recurrence.positions
        nodes = [self.state.network.nodes[name] for name in recurrence.plans]
        tracked = any(isinstance(node, ComponentNode) and self.is_trained(node.component) for node in nodes) or any(
            source in self._values and self._values[source].tracked for node in nodes for source in sources(node)
        )
        scan = Scan(self.graph, recurrence.steps, recurrence.is_reversed, tracked)
        for name, plan in recurrence.plans.items():
            stepping = recurrence.stepping(name)
            self._open = _Open(recurrence, scan, stepping.needed)
            with self.graph.within(name):
                self._compute(name, plan, stepping)
        scan.close(self._values)
        self._open = None

    def _compute(self, name: str, plan: NodePlan, stepping: Stepping | None = None) -> None:
        network = self.state.network
        node, shape = network.nodes[name], (len(plan.frames), self.sequences, network.dim(name))
        if isinstance(node, DimRangeNode):
            self._values[name] = self._values[node.source].slice(-1, range(node.offset, node.offset + node.dim))
            if node.source in self._positions:
                self._positions[name] = self._positions[node.source]
            return
        if isinstance(node, InputNode):
            self.inputs[name] = Buffer(name, shape)
            value = Tensor.read(self.graph, self.inputs[name])
        elif isinstance(node, ComponentNode):
            scope = NodeScope(self, node.component, plan, self._numbers[name], stepping)
            value = network.components[node.component].forward(scope)
        else:
            value = self.evaluate(plan)
        self._values[name] = _passing(value.reshape(*shape), self.has_derivative(plan.frames))

    def has_derivative(self, frames: Keys) -> Array:
        t = times(frames)
        return (t >= self._derivative_times.start) & (t < self._derivative_times.stop)

    def evaluate(self, plan: NodePlan) -> Tensor:
        """A node's descriptor at its input frames."""
        value = self.appended(plan)
        # Self-repair would make a gradient in rows that are not needed.
        return _passing(value, self.has_derivative(plan.input_frames) & (self._open.needed if self._open else True))

    def appended(self, plan: NodePlan) -> Tensor:
        return concatenate([self._sum(part, plan) for part in plan.parts])

    def _sum(self, part: Part, plan: NodePlan) -> Tensor:
        if not (terms := [value * term.scale for term in part.terms for value in self._read(term)]):
            shape = (len(plan.input_frames), self.sequences, part.dim)
            return Tensor(self.graph, self.graph.scalar(part.constant)).broadcast(shape)
        return add_all(terms) + part.constant

    def _rows(self, term: Term) -> Array:
        return np.append(self._positions[term.node], -1)[term.rows] if term.node in self._positions else term.rows

    def _is_recurrent(self, term: Term) -> bool:
        return self._open is not None and term.node in self._open.recurrence.plans

    def _read(self, term: Term) -> list[Tensor]:
        """Values that add up to the term's rows."""
        rows = self._rows(term)
        if not self._open or not self._is_recurrent(term):
            return [self._values[term.node].rows(rows)]
        recurrence, scan, needed = self._open
        shape = (recurrence.rows, self.sequences, self.state.network.dim(term.node))
        own, values = np.arange(recurrence.rows), []
        for shift in union([(own - rows)[rows >= 0]]).tolist():
            value = scan.delayed(term.node, shape, shift) if shift else self._values[term.node]
            source_rows = np.where((own >= shift) & (own - shift < len(own)), own - shift, -1)
            wrong = (source_rows != rows) & (source_rows >= 0) & needed
            values.append(value.constant(wrong[:, None, None]).choose(0, value) if wrong.any() else value)
        return values

    def splice(self, plan: NodePlan) -> Spliced:
        """The same as `evaluate`. Neighbouring parts that are evenly spaced offsets of one node become one window."""
        runs: list[tuple[Tensor, Array | None]] = []  # a source, and its [frames, taps] rows
        for part in plan.parts:
            if len(part.terms) != 1 or part.constant or part.terms[0].scale != 1 or self._is_recurrent(part.terms[0]):
                runs.append((self._sum(part, plan), None))
                continue
            source, rows = self._values[part.terms[0].node], self._rows(part.terms[0])[:, None]
            if runs and runs[-1][0] is source and (earlier := runs[-1][1]) is not None:
                joined = np.hstack([earlier, rows])
                if Window.matching(joined, source.shape[0]):
                    runs[-1] = (source, joined)
                    continue
            runs.append((source, rows))
        return Spliced([Block.of_rows(source, rows) for source, rows in runs])


def _passing(value: Tensor, frames: Array) -> Tensor:
    """The value, with its gradient cut off outside these frames."""
    if not value.tracked or frames.all():
        return value
    return value.with_gradient((value, lambda gradient: gradient * gradient.constant(frames[:, None, None])))
