"""Stochastic gradient descent on minibatches. Each step is one program."""

import math
from typing import NamedTuple

import numpy as np

from nnet.backends.base import Backend
from nnet.compiler.lowering import lower
from nnet.compiler.state import NetworkState
from nnet.compiler.tracing import Request
from nnet.components.normalization import BatchNormComponent
from nnet.components.scope import Mode
from nnet.data.examples import Example
from nnet.errors import NnetError
from nnet.model.frame_keys import times
from nnet.model.network import Network
from nnet.tensor.expression import Tensor, differentiate
from nnet.tensor.graph import Graph
from nnet.tensor.program import Buffer, Program
from nnet.training.minibatch import MOST_CACHED_LAYOUTS, Layout, LayoutCache, NotFiniteError
from nnet.training.natural_gradient import Estimator, Observations
from nnet.training.objectives import FRAME_TARGETS, Criterion, Score, Supervision
from nnet.training.update import CONSTRAIN, UpdateRule

_CONSTRAINT_PROBABILITY = 0.25
_UNLIMITED = 2**31 - 1


class TrainingOptions(NamedTuple):
    """Each is the flag of `nnet-train` with the same name."""

    max_param_change: float = 2.0
    momentum: float = 0.0
    l2_regularize_factor: float = 1.0
    backstitch_training_scale: float = 0.0
    backstitch_training_interval: int = 1
    batchnorm_stats_scale: float = 0.8
    store_component_stats: bool = True
    zero_component_stats: bool = True
    srand: int = 0
    optimization_min_deriv_time: int = -_UNLIMITED
    optimization_max_deriv_time: int = _UNLIMITED
    optimization_max_deriv_time_relative: int = _UNLIMITED

    def derivative_times(self, request: Request) -> range:
        last = self.optimization_max_deriv_time
        if self.optimization_max_deriv_time_relative != _UNLIMITED:
            last_output = max(int(times(frames[-1:])[0]) for frames in request.outputs.values())
            last = last_output + self.optimization_max_deriv_time_relative
        return range(self.optimization_min_deriv_time, last + 1)


class Outcome(NamedTuple):
    """One pass over a minibatch. The factors are what max-change scaled by; `overall_factor` 0 means no update."""

    scores: dict[str, Score]
    component_factors: dict[str, float]
    overall_factor: float


class Step(NamedTuple):
    program: Program
    supervision: Supervision
    observations: Observations
    starts: set[Estimator]  # those that it has instructions to start


class Trainer:
    """The network's own arrays do not change until `save`."""

    state_type, most_layouts = NetworkState, MOST_CACHED_LAYOUTS

    def __init__(
        self, network: Network, backend: Backend, options: TrainingOptions, criterion: Criterion = FRAME_TARGETS
    ) -> None:
        if options.momentum and options.backstitch_training_scale:
            raise NnetError("momentum cannot be combined with backstitch training")
        if options.zero_component_stats:
            for component in network.components.values():
                component.zero_statistics()
        self._backend, self._options, self._criterion = backend, options, criterion
        self._state = self.state_type(network, trainable=True)
        self._rule = UpdateRule(self._state, options.max_param_change, options.momentum)
        self._steps = LayoutCache(network, self._compile, self._suits, self.most_layouts)
        self._scales = Buffer("scales", (3,))  # of the step, of l2, and of the batch-norm counts
        self._factors = Buffer("factors", (max(len(self._rule.components), 1) + 1,))
        self._random = np.random.default_rng(options.srand % 2**32)
        self._until_backstitch = int(self._random.integers(options.backstitch_training_interval))

    def train(self, example: Example) -> list[Outcome]:
        """One step. Backstitch makes it two passes: a small one against the gradient, then a larger one along it."""
        options = self._options
        layout, step = self._steps.get(example)
        step.supervision.write(self._backend, example)
        self._backend.write(self._state.seed, int(self._random.integers(2**24)))
        constrain = bool(self._random.random() < _CONSTRAINT_PROBABILITY)
        l2_scale, decay = layout.num_sequences * options.l2_regularize_factor, options.batchnorm_stats_scale
        backstitch = options.backstitch_training_scale if self._until_backstitch == 0 else 0
        self._until_backstitch = (self._until_backstitch - 1) % options.backstitch_training_interval
        if not backstitch:
            return [self._run(step, (1, l2_scale, decay), constrain)]
        return [
            self._run(step, (-backstitch, 0, 1), constrain, frozen=True),
            self._run(step, (1 + backstitch, l2_scale / (1 + backstitch), decay), constrain=False),
        ]

    def save(self) -> None:
        """Put the trained parameters and statistics into the network."""
        self._state.save(self._backend)

    def _suits(self, step: Step, example: Example) -> bool:
        return step.supervision.fits(example)

    def _run(self, step: Step, scales: tuple[float, float, float], constrain: bool, frozen: bool = False) -> Outcome:
        backend = self._backend
        backend.write(self._scales, np.array(scales))
        flags = [flag for estimator, (turns, _) in step.observations.items() for flag in estimator.flags(turns, frozen)]
        backend.run(step.program, frozenset(flags + [CONSTRAIN] * constrain))
        scores = step.supervision.scores(backend)
        for name, score in scores.items():
            if not math.isfinite(score.total):
                raise NotFiniteError(f"training diverged: the objective for '{name}' is {score.total}")
        for estimator, (turns, rows) in step.observations.items():
            estimator.finish(backend, turns, rows, frozen)
        *factors, overall = backend.read(self._factors).tolist()
        return Outcome(scores, dict(zip(self._rule.components, factors, strict=False)), overall)

    def _compile(self, layout: Layout, example: Example) -> Step:
        graph, state = Graph(self._backend.dtype), self._state
        layout.request = layout.request._replace(derivative_times=self._options.derivative_times(layout.request))
        mode = Mode(training=True, store_statistics=self._options.store_component_stats)
        supervision = Supervision(state, layout, example, self._criterion, mode)
        trace, seeds = supervision.trace(graph)
        gradients = differentiate(seeds)
        graph.start_side_work()
        step_scale, l2_scale, decay = (Tensor.read(graph, self._scales).slice(0, range(at, at + 1)) for at in range(3))
        update = self._rule.apply(trace, gradients, step_scale, l2_scale)
        update.factors.store(self._factors)
        for name in trace.uses:
            component = state.network.components.get(name)  # not a member of a composite, whose counts Kaldi keeps
            if isinstance(component, BatchNormComponent) and not component.test_mode:
                count = state.statistic(name, "count", ())
                (Tensor.read(graph, count) * decay).store(count)
        starts = {estimator for estimator in update.observations if estimator.is_new}
        return Step(lower(graph), supervision, update.observations, starts)
