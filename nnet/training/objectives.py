"""What training maximises, and a network's forward pass on a minibatch with it."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from nnet.backends.base import Backend
from nnet.compiler.state import NetworkState
from nnet.compiler.tracing import Trace
from nnet.components.scope import Mode
from nnet.data.examples import EXAMPLE, Example, ExampleIo, SparseMatrix
from nnet.io.codecs import Codec
from nnet.model.network import Network, OutputNode
from nnet.tensor.expression import Tensor, add_all
from nnet.tensor.graph import Graph
from nnet.tensor.program import Buffer
from nnet.training.minibatch import Layout, labels_per_row

Seed = tuple[Tensor, Tensor]  # an output, and its gradient


class Score(NamedTuple):
    """A total, and the weight of the frames that it covers."""

    total: float = 0.0
    weight: float = 0.0
    penalty: float = 0.0  # the total of a regulariser, which is reported beside it
    failures: int = 0  # minibatches that gave no derivative, and count with a fixed objective

    def plus(self, other: "Score") -> "Score":
        return Score._make(map(sum, zip(self, other, strict=True)))

    @property
    def average(self) -> float:
        return self.total / self.weight if self.weight else float("nan")

    def describe(self) -> str:
        """The average, in Kaldi's form."""
        if not self.penalty:
            return f"{self.average:g}"
        return f"{self.average:g} + {self.penalty / self.weight:g} = {(self.total + self.penalty) / self.weight:g}"


class Term(ABC):
    """The part of one program's objective that comes from the targets of one output."""

    outputs: list[str]  # those that it reads, all at the frames of its targets

    @abstractmethod
    def trace(self, trace: Trace) -> list[Seed]:
        """Adds the objective to the graph. The gradients are used only in training mode."""

    def fits(self, io: ExampleIo) -> bool:
        """Whether its variables can take these targets, which have its layout."""
        return True

    @abstractmethod
    def write(self, backend: Backend, io: ExampleIo) -> None: ...

    @abstractmethod
    def scores(self, backend: Backend) -> dict[str, Score]:
        """By output, for the minibatch that has just been run."""


class Criterion(ABC):
    """A kind of objective, with the kind of example that it needs."""

    codec: Codec[Example]

    @abstractmethod
    def measure(self, network: Network, output: str) -> str:
        """What logs call an output's objective."""

    @abstractmethod
    def term(self, network: Network, layout: Layout, io: ExampleIo, mode: Mode) -> Term: ...


class FrameTerm(Term):
    """The linear or the quadratic objective."""

    def __init__(self, network: Network, layout: Layout, io: ExampleIo) -> None:
        self.outputs, self._layout, self._is_quadratic = [io.name], layout, is_quadratic(network, io.name)
        rows, count = (len(layout.request.outputs[io.name]), layout.request.sequences), labels_per_row(io)
        parts = ("labels", "weights") if count else ("targets",)
        shape = (count, *rows) if count else (*rows, network.dim(io.name))
        self._variables = [Buffer(f"{io.name}.{part}", shape) for part in parts]
        self._objective = Buffer(f"{io.name}.objective", ())
        self._weight = 0.0

    def trace(self, trace: Trace) -> list[Seed]:
        output = trace.outputs[self.outputs[0]].detach()
        targets = self.targets(output)
        if self._is_quadratic:
            objective, gradient = (targets - output).square().total() * -0.5, targets - output
        else:
            # Summing each row first lets this share a kernel with the gradient of a log-softmax.
            objective, gradient = (targets * output).sum(-1).total(), targets
        objective.store(self._objective)
        return [(trace.outputs[self.outputs[0]], gradient)]

    def targets(self, output: Tensor) -> Tensor:
        """In the shape of the output. Labels become a comparison, which no kernel needs to store."""
        stored = [Tensor.read(output.graph, variable) for variable in self._variables]
        if len(stored) == 1:
            return stored[0]
        columns = output.constant(np.arange(output.shape[-1]))
        pairs = [
            [both.slice(0, range(at, at + 1)).transpose(1, 2, 0) for both in stored] for at in range(stored[0].shape[0])
        ]
        return add_all(columns.equals(label) * weight for label, weight in pairs)

    def write(self, backend: Backend, io: ExampleIo) -> None:
        if len(self._variables) == 2 and isinstance(io.features, SparseMatrix):
            arrays = [*self._layout.sparse(io, io.features, self._variables[0].shape[0])]
        else:
            arrays = [self._layout.dense(io)]
        for variable, array in zip(self._variables, arrays, strict=True):
            backend.write(variable, array)
        self._weight = len(io.indexes) if self._is_quadratic else float(arrays[-1].sum(dtype=np.float64))

    def scores(self, backend: Backend) -> dict[str, Score]:
        return {self.outputs[0]: Score(float(backend.read(self._objective)), self._weight)}


class _FrameCriterion(Criterion):
    codec = EXAMPLE

    def measure(self, network: Network, output: str) -> str:
        return "objective" if is_quadratic(network, output) else "log-likelihood"

    def term(self, network: Network, layout: Layout, io: ExampleIo, mode: Mode) -> Term:
        return FrameTerm(network, layout, io)


FRAME_TARGETS: Criterion = _FrameCriterion()


def is_quadratic(network: Network, output: str) -> bool:
    node = network.nodes[output]
    return isinstance(node, OutputNode) and node.objective == "quadratic"


class Supervision:
    """The variables that take a minibatch of one layout, and those that give back each output's objective."""

    def __init__(self, state: NetworkState, layout: Layout, example: Example, criterion: Criterion, mode: Mode) -> None:
        self._state, self._layout, self._mode = state, layout, mode
        self._inputs: dict[str, Buffer] = {}
        targets = [io for io in example.io if io.name in layout.request.outputs]
        self.terms = {io.name: criterion.term(state.network, layout, io, mode) for io in targets}

    def trace(self, graph: Graph) -> tuple[Trace, list[Seed]]:
        """Adds the forward pass and the objectives to a graph."""
        request = self._layout.request
        outputs = {own: request.outputs[name] for name, term in self.terms.items() for own in term.outputs}
        trace = Trace(graph, self._state, request._replace(outputs=outputs), self._mode)
        self._inputs = trace.inputs
        return trace, [seed for term in self.terms.values() for seed in term.trace(trace)]

    def fits(self, example: Example) -> bool:
        return all(self.terms[io.name].fits(io) for io in example.io if io.name in self.terms)

    def write(self, backend: Backend, example: Example) -> None:
        for io in example.io:
            if io.name in self._inputs:
                backend.write(self._inputs[io.name], self._layout.dense(io))
            elif io.name in self.terms:
                self.terms[io.name].write(backend, io)

    def scores(self, backend: Backend) -> dict[str, Score]:
        """By output, for the minibatch that has just been run."""
        return {name: score for term in self.terms.values() for name, score in term.scores(backend).items()}
