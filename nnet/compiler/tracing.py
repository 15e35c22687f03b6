"""Runs a network's descriptors and components on tensors, which builds the graph of its forward pass."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nnet.compiler.state import NetworkState, member_name
from nnet.components.base import UpdatableComponent
from nnet.components.scope import Mode
from nnet.model.frame_keys import Keys, lookup, pack, shift_time, union, unpack
from nnet.model.frames import NodePlan, Part, plan_frames
from nnet.model.network import ComponentNode, DimRangeNode, InputNode
from nnet.tensor.expression import Tensor, add_all, concatenate
from nnet.tensor.graph import Graph
from nnet.tensor.operations import Array
from nnet.tensor.program import Buffer
from nnet.tensor.windows import Block, Spliced, Window

_log = logging.getLogger(__name__)


class Request(NamedTuple):
    """The sorted frames that each input has and each output must give, the same in all `sequences`."""

    inputs: Mapping[str, Keys]
    outputs: Mapping[str, Keys]
    sequences: int = 1


class Use:
    """One node's application of a component that is being trained. Its `parameters` have gradients of their own.

    If the component is affine, `affine` has the matrix that it multiplied and the result.
    `per_row` has the vector parameters that it broadcast over its rows.
    """

    def __init__(self) -> None:
        self.parameters: dict[str, Tensor] = {}
        self.affine: tuple[Spliced, Tensor] | None = None
        self.per_row: dict[str, Tensor] = {}


class Trace:
    """`inputs` are the variables to fill and `outputs` the results, all [frames, sequences, dim].

    `uses` has an entry for each component that was applied, and lists its uses if it is being trained.
    """

    def __init__(self, graph: Graph, state: NetworkState, request: Request, mode: Mode) -> None:
        self.graph, self.state, self.mode, self.sequences = graph, state, mode, request.sequences
        self.inputs: dict[str, Buffer] = {}
        self.uses: dict[str, list[Use]] = {}
        self._values: dict[str, Tensor] = {}
        network = state.network
        numbers = {name: number for number, name in enumerate(network.nodes)}
        for name, plan in plan_frames(network, request.inputs, request.outputs).items():
            node, shape = network.nodes[name], (len(plan.frames), self.sequences, network.dim(name))
            if isinstance(node, InputNode):
                self.inputs[name] = Buffer(name, shape)
                value = Tensor.read(graph, self.inputs[name])
            elif isinstance(node, DimRangeNode):
                value = self._values[node.source].slice(-1, range(node.offset, node.offset + node.dim))
            elif isinstance(node, ComponentNode):
                value = network.components[node.component].forward(
                    _NodeScope(self, node.component, plan, numbers[name])
                )
            else:
                value = self.evaluate(plan)
            self._values[name] = value.reshape(*shape)
        self.outputs = {name: self._values[name] for name in request.outputs}

    def evaluate(self, plan: NodePlan) -> Tensor:
        """A node's descriptor at its input frames."""
        return concatenate([self._sum(part, len(plan.input_frames)) for part in plan.parts])

    def _sum(self, part: Part, frames: int) -> Tensor:
        if not part.terms:
            return Tensor(self.graph, self.graph.scalar(part.constant)).broadcast((frames, self.sequences, part.dim))
        return add_all(self._values[node].rows(rows) * scale for node, scale, rows in part.terms) + part.constant

    def splice(self, plan: NodePlan) -> Spliced:
        """The same as `evaluate`. Neighbouring parts that are evenly spaced offsets of one node become one window."""
        runs: list[tuple[Tensor, Array | None]] = []  # a source, and its [frames, taps] rows
        for part in plan.parts:
            if len(part.terms) != 1 or part.constant or part.terms[0].scale != 1:
                runs.append((self._sum(part, len(plan.input_frames)), None))
                continue
            source, rows = self._values[part.terms[0].node], part.terms[0].rows[:, None]
            if runs and runs[-1][0] is source and (earlier := runs[-1][1]) is not None:
                joined = np.hstack([earlier, rows])
                if Window.matching(joined, source.shape[0]):
                    runs[-1] = (source, joined)
                    continue
            runs.append((source, rows))
        return Spliced([Block.of_rows(source, rows) for source, rows in runs])


class _NodeScope:
    """Implements `Scope`."""

    def __init__(self, trace: Trace, component: str, plan: NodePlan, number: int, given: Tensor | None = None) -> None:
        self._trace, self._name, self._plan, self._number, self._given = trace, component, plan, number, given
        self._component = trace.state.components[component]
        self.mode, self._use = trace.mode, Use()
        self._is_trained = (
            self.mode.training and isinstance(self._component, UpdatableComponent) and self._component.learning_rate > 0
        )
        trace.uses.setdefault(component, []).extend([self._use] * self._is_trained)

    def input(self, block_dim: int | None = None) -> Tensor:
        value = self._given or self._trace.evaluate(self._plan)
        return value if block_dim in (None, value.shape[-1]) else value.reshape(*value.shape[:2], -1, block_dim)

    def taps(self) -> Array:
        t, x, n = unpack(self._plan.frames[:, None])
        return lookup(self._plan.input_frames, pack(*self._component.input_indexes(t, x), n))

    def window(self, *column_shape: int, frames: Keys | None = None) -> Block:
        plan, source = self._plan, self.input()
        frames = plan.frames if frames is None else frames
        rows = lookup(plan.input_frames, shift_time(frames[:, None], np.array(self._component.time_offsets)))
        if (rows < 0).any() and any(part.constant for part in plan.parts):
            # In Kaldi, a frame that is absent still holds the descriptor's Const terms.
            absent = np.repeat([part.constant for part in plan.parts], [part.dim for part in plan.parts])
            source = concatenate([source, source.constant(absent).broadcast((1, *source.shape[1:]))], axis=0)
            rows = np.where(rows < 0, len(plan.input_frames), rows)
        return Block.of_rows(source.reshape(*source.shape[:2], *column_shape), rows)

    def spliced(self) -> Spliced:
        if self._given:
            return Spliced([Block.of_rows(self._given)])
        return self._trace.splice(self._plan) if len(self._component.time_offsets) == 1 else Spliced([self.window(-1)])

    def affine(self, regular_frames: bool = False) -> Tensor:
        frames = self._plan.frames
        grid = _regular_grid(frames) if regular_frames and self._is_trained else frames
        inputs = self.spliced() if len(grid) == len(frames) else Spliced([self.window(-1, frames=grid)])
        output = inputs.times(self.parameter("weights"))
        if "bias" in self._component.parameters():
            output += self.parameter("bias")
        self._use.affine = (inputs, output)
        return output if len(grid) == len(frames) else output.rows(lookup(grid, frames))

    def parameter(self, name: str) -> Tensor:
        value = Tensor.read(self._trace.graph, self._trace.state.parameter(self._name, name), self._is_trained)
        return self._use.parameters.setdefault(name, value)

    def times(self, value: Tensor, name: str) -> Tensor:
        inputs = Spliced([Block.of_rows(value)])
        self._use.affine = (inputs, inputs.times(self.parameter(name)))
        return self._use.affine[1]

    def per_row(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._use.per_row.setdefault(name, self.parameter(name).broadcast(shape))

    def statistic(self, name: str, *shape: int) -> tuple[Tensor, Buffer]:
        variable = self._trace.state.statistic(self._name, name, shape)
        return Tensor.read(self._trace.graph, variable), variable

    def counted(self, value: Tensor) -> Tensor:
        return value

    def call_mean(self, value: Tensor) -> Tensor:
        return value.mean(0, 1)

    def apply(self, member: int, value: Tensor) -> Tensor:
        name = member_name(self._name, member)
        scope = _NodeScope(self._trace, name, self._plan, (self._number * 4099 + member + 1) % 2**24, value)
        return self._trace.state.components[name].forward(scope).reshape(*value.shape[:2], -1)

    def random(self) -> Tensor:
        return Tensor.read(self._trace.graph, self._trace.state.seed).hash(self._number)

    def frame_indexes(self) -> tuple[Array, Array]:
        t, _, n = unpack(self._plan.frames[:, None])
        return t, n if n.any() else np.arange(self._trace.sequences)[None]

    def warn(self, message: str) -> None:
        text = f"Component {self._name} {message}"
        if text not in self._trace.state.warnings:
            self._trace.state.warnings.add(text)
            _log.warning("%s", text)


def _regular_grid(frames: Keys) -> Keys:
    """Every t from the first to the last at their greatest common spacing, with every (x, n) that occurs."""
    t, x, n = unpack(frames)
    spacing = int(np.gcd.reduce(np.diff(t))) if t[-1] > t[0] else 1
    return shift_time(union([pack(0, x, n)])[None], np.arange(t[0], t[-1] + 1, spacing)[:, None]).ravel()
