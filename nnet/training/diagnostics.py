"""A network's objective and accuracy on examples, with no update."""

import logging
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from nnet.backends.base import Backend
from nnet.compiler.lowering import lower
from nnet.compiler.state import NetworkState
from nnet.compiler.tracing import Trace
from nnet.components.scope import Mode
from nnet.data.examples import Example
from nnet.model.network import Network
from nnet.tensor.expression import Tensor
from nnet.tensor.graph import Graph
from nnet.tensor.operations import Array
from nnet.tensor.program import Buffer, Program
from nnet.training.minibatch import MOST_CACHED_LAYOUTS, Layout, LayoutCache
from nnet.training.objectives import FRAME_TARGETS, Criterion, FrameTerm, Score, Supervision

_log = logging.getLogger(__name__)


class _Pass(NamedTuple):
    program: Program
    supervision: Supervision
    # By output, for each row: the network's best class, the targets' best class, and the targets' sum.
    verdicts: dict[str, list[Buffer]]


class Evaluator:
    most_layouts = MOST_CACHED_LAYOUTS

    def __init__(
        self,
        network: Network,
        backend: Backend,
        mode: Mode,
        with_accuracy: bool = True,
        criterion: Criterion = FRAME_TARGETS,
    ) -> None:
        self._backend, self._mode, self._with_accuracy, self._criterion = backend, mode, with_accuracy, criterion
        self._state = NetworkState(network)
        self._passes = LayoutCache(
            network, self._compile, lambda own, example: own.supervision.fits(example), self.most_layouts
        )
        self._minibatches = 0
        self.objectives: defaultdict[str, Score] = defaultdict(Score)
        # By output, [2, classes]: the weight of the rows of each class that were right, and of all its rows.
        self.class_weights: dict[str, Array] = {}

    def add(self, example: Example) -> dict[str, Score]:
        """Gives this minibatch's own scores."""
        backend = self._backend
        _, (program, supervision, verdicts) = self._passes.get(example)
        supervision.write(backend, example)
        backend.write(self._state.seed, self._minibatches % 2**24)
        backend.run(program)
        self._minibatches += 1
        scores = supervision.scores(backend)
        for name, score in scores.items():
            self.objectives[name] = self.objectives[name].plus(score)
        for name, variables in verdicts.items():
            guessed, wanted, weights = (backend.read(variable).ravel() for variable in variables)
            classes = self._state.network.dim(name)
            counts = [np.bincount(wanted.astype(int), own, classes) for own in (weights * (guessed == wanted), weights)]
            self.class_weights[name] = self.class_weights.get(name, 0) + np.array(counts)
        return scores

    def log(self, per_class: bool = False) -> None:
        """In Kaldi's words."""
        line = "Overall %s for '%s' is %s per frame, over %g frames."
        for name, score in self.objectives.items():
            _log.info(line, self._criterion.measure(self._state.network, name), name, score.describe(), score.weight)
        for name, (right, weights) in self.class_weights.items():
            _log.info(line, "accuracy", name, f"{Score(right.sum(), weights.sum()).average:g}", weights.sum())
            if per_class:
                shares = np.divide(right, weights, out=np.full(len(right), -1.0), where=weights != 0)
                _log.info(
                    line, "per-dim accuracy vector", name, f"[ {' '.join(f'{s:g}' for s in shares)} ]", weights.sum()
                )

    def _compile(self, layout: Layout, example: Example) -> _Pass:
        graph = Graph(self._backend.dtype)
        supervision = Supervision(self._state, layout, example, self._criterion, self._mode)
        trace, _ = supervision.trace(graph)
        verdicts = {}
        for name, term in supervision.terms.items():
            if self._with_accuracy and isinstance(term, FrameTerm):
                output = trace.outputs[name]
                targets = term.targets(output)
                values = {"guessed": _best_column(output), "wanted": _best_column(targets), "weight": targets.sum(-1)}
                verdicts[name] = [value.export(f"{name}.{part}") for part, value in values.items()]
        self._trace_more(trace, supervision)
        return _Pass(lower(graph), supervision, verdicts)

    def _trace_more(self, trace: Trace, supervision: Supervision) -> None:
        """For a subclass that measures something else too."""


def _best_column(values: Tensor) -> Tensor:
    """The first of the largest in each row."""
    countdown = values.constant(np.arange(values.shape[-1])[::-1])
    return values.shape[-1] - 1 - (values.equals(values.max(-1)) * countdown).max(-1)
