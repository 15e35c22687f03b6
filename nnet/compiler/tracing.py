"""Runs a network's descriptors and components on tensors, which builds the graph of its forward pass."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nnet.compiler.state import NetworkState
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


class AffineUse(NamedTuple):
    """`output` is `inputs` times a component's weights, plus its bias."""

    inputs: Spliced
    output: Tensor


class Trace:
    """`inputs` are the variables to fill and `outputs` the results, all [frames, sequences, dim].

    `parameters` has the tensors that gradients reach, by component and attribute.
    """

    def __init__(self, graph: Graph, state: NetworkState, request: Request, mode: Mode) -> None:
        self.graph, self.state, self.mode, self.sequences = graph, state, mode, request.sequences
        self.inputs: dict[str, Buffer] = {}
        self.parameters: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        self.affine_uses: defaultdict[str, list[AffineUse]] = defaultdict(list)
        self.components: dict[str, None] = {}  # those that were applied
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
                self.components[node.component] = None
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

    def __init__(self, trace: Trace, component: str, plan: NodePlan, number: int) -> None:
        self._trace, self._name, self._plan, self._number = trace, component, plan, number
        self._component = trace.state.network.components[component]
        self.mode = trace.mode

    def input(self, block_dim: int | None = None) -> Tensor:
        value = self._trace.evaluate(self._plan)
        return value if block_dim in (None, value.shape[-1]) else value.reshape(*value.shape[:2], -1, block_dim)

    def window(self, source: Tensor, frames: Keys | None = None) -> Block:
        frames = self._plan.frames if frames is None else frames
        read = shift_time(frames[:, None], np.array(self._component.time_offsets))
        return Block.of_rows(source, lookup(self._plan.input_frames, read))

    def spliced(self) -> Spliced:
        if len(self._component.time_offsets) == 1:
            return self._trace.splice(self._plan)
        return Spliced([self.window(self.input())])

    def affine(self, regular_frames: bool = False) -> Tensor:
        weights, frames = self.parameter("weights"), self._plan.frames
        grid = _regular_grid(frames) if regular_frames and weights.tracked else frames
        inputs = self.spliced() if len(grid) == len(frames) else Spliced([self.window(self.input(), grid)])
        output = inputs.times(weights)
        if "bias" in self._component.parameters():
            output += self.parameter("bias")
        self._trace.affine_uses[self._name].append(AffineUse(inputs, output))
        return output if len(grid) == len(frames) else output.rows(lookup(grid, frames))

    def parameter(self, name: str) -> Tensor:
        trace, component = self._trace, self._component
        buffer = trace.state.parameter(self._name, name)
        if not (self.mode.training and isinstance(component, UpdatableComponent) and component.learning_rate):
            return Tensor.read(trace.graph, buffer)
        return trace.parameters[self._name].setdefault(name, Tensor.read(trace.graph, buffer, tracked=True))

    def statistic(self, name: str, *shape: int) -> tuple[Tensor, Buffer]:
        variable = self._trace.state.statistic(self._name, name, shape)
        return Tensor.read(self._trace.graph, variable), variable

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
