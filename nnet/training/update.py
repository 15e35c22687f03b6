"""Kaldi's update rule: l2, momentum, max-change for each component and overall, and the orthonormal constraint.

It adds weight decay that spares biases, and changes only those rows of a table that the minibatch read.
"""

from typing import NamedTuple

import numpy as np

from nnet.compiler.state import NetworkState
from nnet.compiler.tracing import Trace, Use
from nnet.components.base import UpdatableComponent
from nnet.components.weights import MatrixComponent
from nnet.tensor.expression import Tensor, add_all, concatenate
from nnet.tensor.graph import Graph
from nnet.tensor.indexing import add_to_rows, merge_repeats
from nnet.tensor.program import Buffer
from nnet.training.natural_gradient import Estimator, NaturalGradient, Observations, summed_gradients

CONSTRAIN = "constrain"  # the flag of a run that also applies the orthonormal constraint


class Update(NamedTuple):
    """`factors` holds what max-change scaled each component by, then the overall factor (0 for a skipped step)."""

    factors: Tensor
    observations: Observations


class _Change(NamedTuple):
    """Of one parameter. With `rows`, the values are [1, 1, terms, width], and no two nonzero terms have one row."""

    values: Tensor
    rows: Tensor | None = None


class UpdateRule:
    """Holds what lasts from step to step. `components` are those that can change, in the order of `factors`.

    `velocities`, by component and attribute, are empty without momentum.
    The members of a composite stand in its place. As in Kaldi, their own max-change, l2 and constraint do not apply.
    """

    def __init__(self, state: NetworkState, max_change: float, momentum: float) -> None:
        self._state, self._max_change, self._momentum = state, max_change, momentum
        self.components = {
            name: component
            for name, component in state.components.items()
            if isinstance(component, UpdatableComponent) and component.learning_rate and component.parameters()
            if name not in state.ties
        }
        rates = [component.learning_rate for component in self.components.values()]
        self.learning_rates = Buffer.holding("learning_rates", np.array(rates))
        self._natural_gradients = {
            name: [NaturalGradient(name, declared, component.parameters()) for declared in component.preconditioning()]
            for name, component in self.components.items()
            if not component.is_gradient
        }
        self.velocities = {
            (name, attribute): Buffer(f"{name}.{attribute}.velocity", array.shape)
            for name, component in self.components.items()
            for attribute, array in component.parameters().items()
            if momentum
        }
        self._row_notes: dict[Buffer, Buffer] = {}

    @property
    def estimators(self) -> list[Estimator]:
        return [side for own in self._natural_gradients.values() for each in own for side in each.estimators]

    def moving_parameters(self) -> list[Buffer]:
        """All that a step can change. The constraint acts even where the learning rate is 0."""
        parameters = [(name, own) for name, component in self.components.items() for own in component.parameters()]
        parameters += [(name, "weights") for name in self._constraints()]
        return list(dict.fromkeys(self._state.parameter(*own) for own in parameters))

    def _constraints(self) -> dict[str, float]:
        return {
            name: layer.orthonormal_constraint
            for name, layer in self._state.network.components.items()
            if isinstance(layer, MatrixComponent) and layer.orthonormal_constraint
        }

    def apply(self, trace: Trace, gradients: dict[Tensor, Tensor], step_scale: Tensor, l2_scale: Tensor) -> Update:
        """Add the update to the graph. The step is limited first, and then multiplied by `step_scale`."""
        graph = trace.graph
        observations: Observations = {}
        changes: dict[str, dict[str, _Change]] = {}
        for number, name in enumerate(self.components):
            with graph.within(name, "update"):
                rate = Tensor.read(graph, self.learning_rates).slice(0, range(number, number + 1))
                uses = [use for use in trace.uses.get(name, ()) if gradients.keys() & use.parameters.values()]
                changes[name] = self._changes(name, uses, gradients, rate, l2_scale, observations)

        with graph.within("", "update"):
            factors, overall = self._limit(changes, step_scale)
            is_finite = overall > 0
            scales = factors * (overall * step_scale * (1 - self._momentum))
        for number, (name, own) in enumerate(changes.items()):
            with graph.within(name, "update"):
                for attribute, change in own.items():
                    self._move(name, attribute, change, scales.slice(0, range(number, number + 1)), is_finite)
        for name, scale in self._constraints().items():
            with graph.within(name, "update"):
                constrained = _toward_orthonormal(self._read(graph, name, "weights"), scale)
                constrained.store(self._state.parameter(name, "weights"), CONSTRAIN)
        return Update(concatenate([factors, overall]), observations)

    def _changes(
        self,
        name: str,
        uses: list[Use],
        gradients: dict[Tensor, Tensor],
        rate: Tensor,
        l2_scale: Tensor,
        observations: Observations,
    ) -> dict[str, _Change]:
        """One component's, before max-change."""
        component, graph = self.components[name], rate.graph
        l2 = component.l2_regularize if name in self._state.network.components else 0
        decay = component.weight_decay if uses and isinstance(component, MatrixComponent) else 0
        changes, directions = {}, []
        if uses:
            plain = list(component.parameters())
            for natural_gradient in self._natural_gradients.get(name, ()):
                directions += natural_gradient.precondition(uses, gradients, observations)
                plain = [attribute for attribute in plain if attribute not in natural_gradient.parameters]
            if not l2 and not self._momentum:  # either one moves every row
                changes = {table: self._row_change(name, table, uses, gradients, rate) for table in uses[0].lookups}
                plain = [attribute for attribute in plain if attribute not in changes]
            directions.append((summed_gradients(uses, gradients, plain), rate.constant(1)))
        for attribute in component.parameters():
            terms = [own[attribute] * (rate * factor) for own, factor in directions if attribute in own]
            if l2:
                terms.append(self._read(graph, name, attribute) * (rate * l2_scale * (-2 * l2)))
            if decay and attribute == "weights":
                terms.append(self._read(graph, name, attribute) * (rate * -decay))
            if self._momentum:
                terms.append(Tensor.read(graph, self.velocities[name, attribute]))
            if terms:
                changes[attribute] = _Change(add_all(terms))
        return changes

    def _row_change(
        self, name: str, attribute: str, uses: list[Use], gradients: dict[Tensor, Tensor], rate: Tensor
    ) -> _Change:
        table, lookups = self._state.parameter(name, attribute), [use.lookups[attribute] for use in uses]
        terms = concatenate([gradients[lookup.rows].reshape(1, 1, -1, table.shape[1]) for lookup in lookups], axis=2)
        rows = concatenate([lookup.table for lookup in lookups], axis=2)
        notes = self._row_notes.setdefault(table, Buffer(f"{table.name}.notes", (table.shape[0], 1)))
        return _Change(merge_repeats(terms, rows, notes) * rate, rows)

    def _move(self, name: str, attribute: str, change: _Change, scale: Tensor, is_finite: Tensor) -> None:
        parameter, step = self._state.parameter(name, attribute), is_finite.choose(change.values * scale, 0)
        if change.rows:
            add_to_rows(parameter, step, change.rows)
        else:
            (Tensor.read(step.graph, parameter) + step).store(parameter)
        if self._momentum:
            is_finite.choose(change.values * self._momentum, 0).store(self.velocities[name, attribute])

    def _read(self, graph: Graph, component: str, attribute: str) -> Tensor:
        return Tensor.read(graph, self._state.parameter(component, attribute))

    def _limit(self, changes: dict[str, dict[str, _Change]], anchor: Tensor) -> tuple[Tensor, Tensor]:
        """The factors that keep each component's change, and then their total, within the limits."""
        nothing = anchor.constant(np.zeros(1))
        squares = []
        for name, own in changes.items():
            with anchor.graph.within(name, "update"):
                squares.append(add_all([change.values.square().total() for change in own.values()] or [nothing]))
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
