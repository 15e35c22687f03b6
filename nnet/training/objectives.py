"""The linear and quadratic objectives, and a network's forward pass on a minibatch with them."""

from typing import NamedTuple

import numpy as np

from nnet.backends.base import Backend
from nnet.compiler.state import NetworkState
from nnet.compiler.tracing import Trace
from nnet.components.scope import Mode
from nnet.data.examples import Example, SparseMatrix
from nnet.model.network import OutputNode
from nnet.tensor.expression import Tensor, add_all, concatenate
from nnet.tensor.graph import Graph
from nnet.tensor.program import Buffer
from nnet.training.minibatch import Layout, labels_per_row


class Score(NamedTuple):
    """A total, and the weight of the frames that it covers."""

    total: float = 0.0
    weight: float = 0.0

    def plus(self, other: "Score") -> "Score":
        return Score(self.total + other.total, self.weight + other.weight)

    @property
    def average(self) -> float:
        return self.total / self.weight if self.weight else float("nan")


def is_quadratic(node: object) -> bool:
    return isinstance(node, OutputNode) and node.objective == "quadratic"


class Supervision:
    """The variables that take a minibatch of one layout, and the one that gives back each output's objective."""

    def __init__(self, state: NetworkState, layout: Layout, example: Example) -> None:
        self._state, self._layout = state, layout
        self._inputs: dict[str, Buffer] = {}
        self._targets: dict[str, tuple[Buffer, ...]] = {}  # the dense rows, or the labels and their weights
        for io in example.io:
            if io.name in layout.request.outputs:
                rows = (len(layout.request.outputs[io.name]), layout.request.sequences)
                count = labels_per_row(io)
                parts = ("labels", "weights") if count else ("targets",)
                shape = (count, *rows) if count else (*rows, state.network.dim(io.name))
                self._targets[io.name] = tuple([Buffer(f"{io.name}.{part}", shape) for part in parts])
        self._objectives = Buffer("objectives", (len(self._targets),))
        self._weights: dict[str, float] = {}

    def trace(self, graph: Graph, mode: Mode) -> tuple[Trace, list[tuple[Tensor, Tensor]]]:
        """Adds the forward pass and the objectives to a graph. Also returns each output with its gradient."""
        trace = Trace(graph, self._state, self._layout.request, mode)
        self._inputs = trace.inputs
        objectives, gradients = [], []
        for name in self._targets:
            output = trace.outputs[name].detach()
            targets = self.targets(name, output)
            if is_quadratic(self._state.network.nodes[name]):
                objective, gradient = (targets - output).square().total() * -0.5, targets - output
            else:
                # Summing each row first lets this share a kernel with the gradient of a log-softmax.
                objective, gradient = (targets * output).sum(-1).total(), targets
            objectives.append(objective.reshape(1))
            gradients.append((trace.outputs[name], gradient))
        concatenate(objectives).store(self._objectives)
        return trace, gradients

    def targets(self, name: str, output: Tensor) -> Tensor:
        """In the shape of the output. Labels become a comparison, which no kernel needs to store."""
        stored = [Tensor.read(output.graph, variable) for variable in self._targets[name]]
        if len(stored) == 1:
            return stored[0]
        columns = output.constant(np.arange(output.shape[-1]))
        pairs = [
            [both.slice(0, range(at, at + 1)).transpose(1, 2, 0) for both in stored] for at in range(stored[0].shape[0])
        ]
        return add_all(columns.equals(label) * weight for label, weight in pairs)

    def write(self, backend: Backend, example: Example) -> None:
        for io in example.io:
            if io.name in self._inputs:
                backend.write(self._inputs[io.name], self._layout.dense(io))
            elif variables := self._targets.get(io.name):
                if len(variables) == 2 and isinstance(io.features, SparseMatrix):
                    arrays = [*self._layout.sparse(io, io.features, variables[0].shape[0])]
                else:
                    arrays = [self._layout.dense(io)]
                for variable, array in zip(variables, arrays, strict=True):
                    backend.write(variable, array)
                counts_rows = is_quadratic(self._state.network.nodes[io.name])
                self._weights[io.name] = len(io.indexes) if counts_rows else float(arrays[-1].sum(dtype=np.float64))

    def scores(self, backend: Backend) -> dict[str, Score]:
        """By output, for the minibatch that has just been run."""
        totals = backend.read(self._objectives).tolist()
        return {name: Score(total, self._weights[name]) for name, total in zip(self._targets, totals, strict=True)}
