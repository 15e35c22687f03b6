"""Kaldi's update rule: l2, momentum, max-change for each component and overall, and the orthonormal constraint."""

from typing import NamedTuple

import numpy as np

from nnet.compiler.state import NetworkState
from nnet.compiler.tracing import Trace
from nnet.components.base import UpdatableComponent
from nnet.components.weights import MatrixComponent
from nnet.tensor.expression import Tensor, add_all, concatenate
from nnet.tensor.graph import Graph
from nnet.tensor.program import Buffer
from nnet.training.natural_gradient import NaturalGradient, Observations, summed_gradients

CONSTRAIN = "constrain"  # the flag of a run that also applies the orthonormal constraint


class Update(NamedTuple):
    """`factors` holds what max-change scaled each component by, then the overall factor (0 for a skipped step)."""

    factors: Tensor
    observations: Observations


class UpdateRule:
    """Holds what lasts from step to step. `components` are those that can change, in the order of `factors`.

    The members of a composite stand in its place. As in Kaldi, their own max-change, l2 and constraint do not apply.
    """

    def __init__(self, state: NetworkState, max_change: float, momentum: float) -> None:
        self._state, self._max_change, self._momentum = state, max_change, momentum
        self.components = {
            name: component
            for name, component in state.components.items()
            if isinstance(component, UpdatableComponent) and component.learning_rate and component.parameters()
        }
        rates = [component.learning_rate for component in self.components.values()]
        self.learning_rates = Buffer.holding("learning_rates", np.array(rates))
        self._natural_gradients = {
            name: [NaturalGradient(name, declared, component.parameters()) for declared in component.preconditioning()]
            for name, component in self.components.items()
            if not component.is_gradient
        }
        self._velocities = {
            (name, attribute): Buffer(f"{name}.{attribute}.velocity", array.shape)
            for name, component in self.components.items()
            for attribute, array in component.parameters().items()
            if momentum
        }

    def apply(self, trace: Trace, gradients: dict[Tensor, Tensor], step_scale: Tensor, l2_scale: Tensor) -> Update:
        """Add the update to the graph. The step is limited first, and then multiplied by `step_scale`."""
        graph = trace.graph
        observations: Observations = {}
        changes: dict[str, dict[str, Tensor]] = {}
        for number, (name, component) in enumerate(self.components.items()):
            rate = Tensor.read(graph, self.learning_rates).slice(0, range(number, number + 1))
            directions = []
            if uses := trace.uses.get(name):
                plain = list(component.parameters())
                for natural_gradient in self._natural_gradients.get(name, ()):
                    directions += natural_gradient.precondition(uses, gradients, observations)
                    plain = [attribute for attribute in plain if attribute not in natural_gradient.parameters]
                directions.append((summed_gradients(uses, gradients, plain), rate.constant(1)))
            changes[name] = {}
            for attribute in component.parameters():
                terms = [own[attribute] * (rate * factor) for own, factor in directions if attribute in own]
                if component.l2_regularize and name in self._state.network.components:
                    terms.append(
                        self._read(graph, name, attribute) * (rate * l2_scale * (-2 * component.l2_regularize))
                    )
                if self._momentum:
                    terms.append(Tensor.read(graph, self._velocities[name, attribute]))
                if terms:
                    changes[name][attribute] = add_all(terms)

        factors, overall = self._limit(changes, step_scale)
        is_finite = overall > 0
        scales = factors * (overall * step_scale * (1 - self._momentum))
        for number, (name, own) in enumerate(changes.items()):
            for attribute, change in own.items():
                step = is_finite.choose(change * scales.slice(0, range(number, number + 1)), 0)
                (self._read(graph, name, attribute) + step).store(self._state.parameter(name, attribute))
                if self._momentum:
                    is_finite.choose(change * self._momentum, 0).store(self._velocities[name, attribute])
        for name, layer in self._state.network.components.items():
            if isinstance(layer, MatrixComponent) and layer.orthonormal_constraint:
                constrained = _toward_orthonormal(self._read(graph, name, "weights"), layer.orthonormal_constraint)
                constrained.store(self._state.parameter(name, "weights"), CONSTRAIN)
        return Update(concatenate([factors, overall]), observations)

    def _read(self, graph: Graph, component: str, attribute: str) -> Tensor:
        return Tensor.read(graph, self._state.parameter(component, attribute))

    def _limit(self, changes: dict[str, dict[str, Tensor]], anchor: Tensor) -> tuple[Tensor, Tensor]:
        """The factors that keep each component's change, and then their total, within the limits."""
        nothing = anchor.constant(np.zeros(1))
        squares = [
            add_all([*(change.square().total() for change in own.values())] or [nothing]) for own in changes.values()
        ]
        norms = concatenate([square.reshape(1) for square in squares] or [nothing]).sqrt() * (1 - self._momentum)
        outermost = self._state.network.components
        own_limits = [component.max_change * (name in outermost) for name, component in self.components.items()]
        limits = np.array([limit or np.inf for limit in own_limits or [0]])
        factors = (anchor.constant(limits) / norms).minimum(1)
        total = (norms * factors).square().sum().sqrt()
        return factors, total.is_finite().choose(((self._max_change or np.inf) / total).minimum(1), 0)


def _toward_orthonormal(weights: Tensor, scale: float) -> Tensor:
    """One step that brings M Mᵀ nearer to scale² I, where M is the weights or their transpose, whichever is wide.

    A negative scale floats: it is the one that leaves the step orthogonal to M.
    """
    is_wide = weights.shape[0] <= weights.shape[1]
    gram = weights @ weights.transpose() if is_wide else weights.transpose() @ weights
    cubed = gram @ weights if is_wide else weights @ gram
    if scale > 0:
        return weights * 1.5 - cubed * (0.5 / scale**2)
    trace, trace_of_square = weights.square().total(), gram.square().total()
    # 1 for an orthonormal matrix. Far from that, a full step could diverge.
    spread = trace_of_square * gram.shape[0] / trace.square()
    speed = (spread > 1.1).choose(0.125, (spread > 1.02).choose(0.25, 0.5))
    return (trace > 1e-15).choose(weights * (1 + speed) - cubed * (speed * trace / trace_of_square), weights)
