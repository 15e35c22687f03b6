"""Examples that are held in memory, to measure many networks on."""

from collections.abc import Callable
from copy import deepcopy
from itertools import count

from nnet.backends.base import Backend
from nnet.compiler.lowering import lower
from nnet.compiler.state import NetworkState
from nnet.components.base import UpdatableComponent
from nnet.components.scope import Mode
from nnet.data.examples import Example
from nnet.errors import NnetError, located
from nnet.io.tables import read_table
from nnet.model.network import Network
from nnet.tensor.expression import Tensor, differentiate
from nnet.tensor.graph import Graph
from nnet.tensor.program import Buffer, Program
from nnet.training.diagnostics import Evaluator
from nnet.training.minibatch import Layout, LayoutCache
from nnet.training.natural_gradient import summed_gradients
from nnet.training.objectives import FRAME_TARGETS, Criterion, Supervision
from nnet.training.trainer import TrainingOptions


class _SavingEvaluator(Evaluator):
    def save(self) -> None:
        """Put the statistics that have been counted into the network."""
        self._state.save(self._backend)


class ExampleSet:
    def __init__(self, rspecifier: str, backend: Backend, criterion: Criterion = FRAME_TARGETS) -> None:
        self._rspecifier, self._backend, self._criterion = rspecifier, backend, criterion
        self._examples = list(read_table(rspecifier, criterion.codec))
        if not self._examples:
            raise NnetError(f"{rspecifier}: there are no examples")

    def __len__(self) -> int:
        return len(self._examples)

    def evaluate(self, network: Network, mode: Mode, with_accuracy: bool) -> Evaluator:
        evaluator = _SavingEvaluator(network, self._backend, mode, with_accuracy, self._criterion)
        self._for_each(evaluator.add)
        if not sum(score.weight for score in evaluator.objectives.values()) > 0:
            raise NnetError(f"{self._rspecifier}: there are no frames to evaluate")
        if mode.store_statistics:
            evaluator.save()
        return evaluator

    def objective(self, network: Network, mode: Mode) -> float:
        """An `Objective` for combination: per frame, over all outputs. It is NaN if every minibatch failed."""
        evaluator = self.evaluate(network, mode, with_accuracy=mode.store_statistics)
        if mode.store_statistics:
            evaluator.log()
        scores = evaluator.objectives.values()
        if all(score.failures == len(self) for score in scores):
            return float("nan")
        return sum(score.total + score.penalty for score in scores) / sum(score.weight for score in scores)

    def gradient(self, network: Network, options: TrainingOptions) -> Network:
        """A copy of the network whose parameters are the derivatives of the total objective.

        Of the options, only the limits on derivative times matter.
        """
        backend, gradient = self._backend, deepcopy(network)
        gradient.zero_statistics()  # which self-repair would act on
        state = NetworkState(gradient, trainable=True)
        for component in state.components.values():
            if isinstance(component, UpdatableComponent):
                component.learning_rate, component.is_gradient = 1.0, True
        totals = {
            (name, attribute): Buffer(f"{name}.{attribute}.gradient", array.shape)
            for name, component in state.components.items()
            for attribute, array in component.parameters().items()
        }

        def compile_pass(layout: Layout, example: Example) -> tuple[Program, Supervision]:
            layout.request = layout.request._replace(derivative_times=options.derivative_times(layout.request))
            graph = Graph(backend.dtype)
            supervision = Supervision(state, layout, example, self._criterion, Mode(training=True))
            trace, seeds = supervision.trace(graph)
            gradients = differentiate(seeds)
            for (name, attribute), total in totals.items():
                if uses := trace.uses.get(name):
                    (Tensor.read(graph, total) + summed_gradients(uses, gradients, [attribute])[attribute]).store(total)
            return lower(graph), supervision

        passes, seeds = LayoutCache(gradient, compile_pass, lambda own, example: own[1].fits(example)), count()

        def add(example: Example) -> None:
            _, (program, supervision) = passes.get(example)
            supervision.write(backend, example)
            backend.write(state.seed, next(seeds) % 2**24)
            backend.run(program)

        self._for_each(add)
        for (name, attribute), total in totals.items():
            state.components[name].parameters()[attribute][...] = backend.read(total)
        return gradient

    def _for_each(self, use: Callable[[Example], object]) -> None:
        for key, example in self._examples:
            with located(f"{self._rspecifier}: example '{key}'"):
                use(example)
