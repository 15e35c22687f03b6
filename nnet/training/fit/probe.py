"""Measuring a network again and again as its parameters change, with programs that are compiled once."""

from collections.abc import Mapping
from copy import deepcopy

import numpy as np

from nnet.backends.base import Backend
from nnet.compiler.tracing import Trace
from nnet.components.normalization import BatchNormComponent
from nnet.components.scope import Mode, Scope
from nnet.data.epochs import Minibatch
from nnet.model.network import Network
from nnet.tensor.expression import Tensor
from nnet.tensor.operations import Array
from nnet.tensor.program import Buffer
from nnet.training.diagnostics import Evaluator
from nnet.training.fit.resumable import MOST_LAYOUTS, Arrays, LiveState
from nnet.training.objectives import Criterion, FrameTerm, Score, Supervision


class _LiveBatchNorm(BatchNormComponent, abstract=True):
    """Test mode, with statistics that are variables."""

    def forward(self, scope: Scope) -> Tensor:
        mean, variance = (scope.statistic(name, self.block_dim)[0] for name in ("stats_mean", "stats_var"))
        return (scope.input(self.block_dim) - mean) * (self.target_rms / (variance.maximum(0) + self.epsilon).sqrt())


class Probe(Evaluator):
    """With `sums_posteriors`, it also adds up the exponential of 'output' over the frames that have targets."""

    most_layouts = MOST_LAYOUTS
    _state: LiveState

    def __init__(
        self, network: Network, backend: Backend, mode: Mode, criterion: Criterion, sums_posteriors: bool = False
    ) -> None:
        super().__init__(network, backend, mode, not mode.store_statistics, criterion)
        self._state = LiveState(deepcopy(network), trainable=True)
        if mode.store_statistics:
            self._state.network.zero_statistics()
        for component in self._state.components.values():
            if mode.batch_norm_test_mode and type(component) is BatchNormComponent and not component.test_mode:
                component.__class__ = _LiveBatchNorm
        self._posteriors = Buffer("posteriors", (network.dim("output"),)) if sums_posteriors else None

    def start(self, arrays: Arrays, dropout: Mapping[str, float]) -> None:
        """Forget the scores, and take these parameters and statistics."""
        self._state.write(self._backend, arrays)
        self._state.set_dropout(self._backend, dropout)
        self._minibatches = 0
        self.objectives.clear()
        self.class_weights.clear()
        if self._posteriors:
            self._backend.write(self._posteriors, np.zeros(self._posteriors.shape))

    def measure(self, minibatch: Minibatch) -> dict[str, Score]:
        with minibatch.blamed():
            return self.add(minibatch.example)

    def arrays(self) -> Arrays:
        return self._state.read(self._backend)

    def posteriors(self) -> Array | None:
        return self._backend.read(self._posteriors).copy() if self._posteriors else None

    def _trace_more(self, trace: Trace, supervision: Supervision) -> None:
        if self._posteriors and isinstance(term := supervision.terms.get("output"), FrameTerm):
            output = trace.outputs["output"]
            total = (output.exp() * term.targets(output).sum(-1)).sum(0, 1).reshape(-1)
            (Tensor.read(trace.graph, self._posteriors) + total).store(self._posteriors)
