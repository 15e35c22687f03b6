"""A trainer whose whole state can be taken out as named arrays, and put back."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nnet.backends.base import Backend
from nnet.compiler.state import NetworkState
from nnet.components.base import UpdatableComponent
from nnet.components.dropout import SCHEDULED
from nnet.components.normalization import BatchNormComponent
from nnet.data.examples import Example
from nnet.errors import NnetError
from nnet.tensor.operations import Array
from nnet.tensor.program import Buffer
from nnet.training.trainer import Outcome, Step, Trainer

# By `KIND:COMPONENT:ATTRIBUTE`. The names are part of the checkpoint format.
Arrays = dict[str, Array]
PARAMETER, STATISTIC, VELOCITY, ESTIMATOR = "parameter", "statistic", "velocity", "estimator"
MOST_LAYOUTS = 2048  # An epoch visits all in random order, so any that is dropped is soon compiled again.


def of_kind(arrays: Arrays, kind: str) -> Arrays:
    return {key: array for key, array in arrays.items() if key.startswith(f"{kind}:")}


def split_key(key: str) -> tuple[str, str, str]:
    """The name of a component that no node uses may have colons."""
    kind, _, rest = key.partition(":")
    component, attribute = rest.rsplit(":", 1)
    return kind, component, attribute


def counted_statistics(arrays: Arrays) -> Arrays:
    """The statistics of the components that have seen some data."""
    statistics = of_kind(arrays, STATISTIC)
    reached = {split_key(key)[1] for key, array in statistics.items() if array.any()}
    return {key: array for key, array in statistics.items() if split_key(key)[1] in reached}


class LiveState(NetworkState):
    """A statistic has a variable only once a program uses it. Until then it has the value that its component holds."""

    def keyed_variables(self) -> dict[str, Buffer]:
        parameters = {
            f"{PARAMETER}:{name}:{attribute}": self.parameter(name, attribute)
            for name, component in self.components.items()
            for attribute in component.parameters()
        }
        return parameters | {
            f"{STATISTIC}:{name}:{attribute}": buffer
            for (name, attribute), buffer in self.variables().items()
            if attribute not in (SCHEDULED, *self.components[name].parameters())
        }

    def read(self, backend: Backend) -> Arrays:
        return {key: backend.read(variable).copy() for key, variable in self.keyed_variables().items()}

    def write(self, backend: Backend, arrays: Arrays) -> None:
        """What `arrays` lacks goes back to its first value."""
        for key, array in of_kind(arrays, STATISTIC).items():
            self.statistic(*split_key(key)[1:], array.shape)
        for key, variable in self.keyed_variables().items():
            first = np.zeros(variable.shape) if variable.initial is None else variable.initial
            backend.write(variable, arrays.get(key, first))

    def set_dropout(self, backend: Backend, proportions: Mapping[str, float]) -> None:
        for name, proportion in proportions.items():
            backend.write(self.statistic(name, SCHEDULED, ()), proportion)


class Tuning(NamedTuple):
    """Factors on the settings of one step."""

    rate: float = 1.0
    l2: float = 1.0
    max_change: float = 1.0


_UNTUNED = Tuning()


class ResumableTrainer(Trainer):
    """A step's result depends only on the state, the minibatch and the step's number.

    Each component's own learning rate is a factor on that of a step.
    """

    state_type, most_layouts = LiveState, MOST_LAYOUTS
    _state: LiveState
    _tuning = _UNTUNED

    def take_step(
        self, number: int, example: Example, rate: float, dropout: Mapping[str, float], tuning: Tuning = _UNTUNED
    ) -> list[Outcome]:
        # A step is limited before it is scaled, so a smaller limit is a larger rate with a smaller scale.
        self._tuning, rate = tuning, rate * tuning.rate / tuning.max_change
        options, components = self._options, self._rule.components.values()
        self._random = np.random.default_rng([options.srand % 2**32, number, 1])
        self._until_backstitch = -number % options.backstitch_training_interval
        self._backend.write(self._rule.learning_rates, np.array([rate * own.learning_rate for own in components]))
        self._state.set_dropout(self._backend, dropout)
        return self.train(example)

    def forget_statistics(self) -> None:
        """Self-repair must see how the units behave now. Batch norm forgets by itself."""
        for key, variable in self._state.keyed_variables().items():
            kind, name, _ = split_key(key)
            if kind == STATISTIC and not isinstance(self._state.components[name], BatchNormComponent):
                self._backend.write(variable, np.zeros(variable.shape))

    def moving_parameters(self) -> list[Buffer]:
        return self._rule.moving_parameters()

    def model_arrays(self) -> Arrays:
        return self._state.read(self._backend)

    def snapshot(self) -> Arrays:
        arrays = self.model_arrays()
        arrays |= {key: self._backend.read(variable).copy() for key, variable in self._velocities().items()}
        for estimator in self._rule.estimators:
            arrays |= {f"{ESTIMATOR}:{estimator.name}:{part}": own for part, own in estimator.snapshot().items()}
        return arrays

    def restore(self, arrays: Arrays) -> None:
        self._state.write(self._backend, arrays)
        for key, variable in self._velocities().items():
            self._backend.write(variable, arrays[key])
        for estimator in self._rule.estimators:
            parts = {part: arrays[f"{ESTIMATOR}:{estimator.name}:{part}"] for part in estimator.snapshot()}
            estimator.restore(self._backend, parts)

    def _velocities(self) -> dict[str, Buffer]:
        return {f"{VELOCITY}:{name}:{attribute}": own for (name, attribute), own in self._rule.velocities.items()}

    def _run(self, step: Step, scales: tuple[float, float, float], constrain: bool, frozen: bool = False) -> Outcome:
        size, l2, decay = scales
        return super()._run(step, (size * self._tuning.max_change, l2 * self._tuning.l2, decay), constrain, frozen)

    def _suits(self, step: Step, example: Example) -> bool:
        """The instructions that start an estimator change how the rest is fused, and a resumed run has none."""
        return step.starts == {own for own in step.observations if own.is_new} and super()._suits(step, example)


def check_trainable(state: NetworkState) -> None:
    components = state.components.values()
    if not any(isinstance(own, UpdatableComponent) and own.learning_rate and own.parameters() for own in components):
        raise NnetError("there is nothing to train: every parameter is frozen or has a learning-rate factor of 0")
