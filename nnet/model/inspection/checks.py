"""What may be wrong with a model, judged from its parameters and its stored statistics."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nnet.components.activations import RectifiedLinearComponent, SigmoidComponent, UnitComponent
from nnet.components.base import Component
from nnet.components.fields import COUNT, Array
from nnet.components.gru import GruCellComponent
from nnet.components.lstm import CURVES, LstmNonlinearityComponent
from nnet.components.normalization import BatchNormComponent
from nnet.model.chains import Part, parts_of
from nnet.model.files import Model
from nnet.model.inspection.layers import printable
from nnet.model.network import ComponentNode, Network

UNIT_THRESHOLD = 0.01
NON_FINITE, NO_STATISTICS, DEAD, SATURATED = "non-finite", "no-batch-norm-statistics", "dead", "saturated"
_STATUSES = {"error": 3, "warning": 2, "note": 0}  # 1 is that of a program that failed
_USUAL_SHARE = 0.05  # Self-repair leaves a few units of a good model near their limits.
_STEEPEST_SIGMOID = 0.25
_MOST_UNITS_SHOWN = 8


class Finding(NamedTuple):
    """`affected` and `total` count the elements or units of a component's `part`."""

    severity: str
    kind: str
    component: str | None  # None for a .mdl's priors
    part: str  # an array or a gate, or "" for the whole
    affected: int
    total: int
    message: str
    units: tuple[int, ...] = ()

    @property
    def place(self) -> str:
        return printable(" ".join(filter(None, (self.component, self.part))))


class Units(NamedTuple):
    """The averages of each unit of one nonlinearity. Slopes are shares of its steepest; a ReLU's is how often it is on.

    Both are empty if nothing has been counted.
    """

    component: str
    gate: str
    is_rectifier: bool
    values: Array
    slopes: Array

    def dead(self, threshold: float) -> Array:
        return np.flatnonzero((self.slopes < threshold) & self.is_rectifier)

    def saturated(self, threshold: float) -> Array:
        return np.flatnonzero(self.slopes > 1 - threshold if self.is_rectifier else self.slopes < threshold)


def active_parts(network: Network) -> Iterator[Part]:
    """The components and members that some output passes through."""
    nodes = [network.nodes[name] for name in network.ancestors(network.output_names)]
    used = {node.component: network.components[node.component] for node in nodes if isinstance(node, ComponentNode)}
    left_out: tuple[str, ...] = ()
    for part in parts_of(used):
        if not part.link.forward:
            left_out += (f"{part.name}/",)
        elif not part.name.startswith(left_out):
            yield part


def units_of(network: Network) -> Iterator[Units]:
    for name, component, _ in active_parts(network):
        if isinstance(component, UnitComponent):
            gates, width = {"": isinstance(component, SigmoidComponent)}, component.block_dim
        elif isinstance(component, LstmNonlinearityComponent):
            gates, width = {gate: gate.endswith("sigmoid") for gate in CURVES}, component.cell_dim
        elif isinstance(component, GruCellComponent):
            gates, width = {"": False}, component.cell_dim
        else:
            continue
        # The blocks of a convolution's output are one filter at several heights.
        with np.errstate(all="ignore"):
            values, slopes = (
                stored.reshape(len(gates), -1, width).mean(axis=1, dtype=np.float64)
                if component.count > 0 and component.value_avg.size and component.deriv_avg.size
                else np.zeros((len(gates), 0))
                for stored in (component.value_avg, component.deriv_avg)
            )
        is_rectifier = isinstance(component, RectifiedLinearComponent)
        for row, (gate, is_sigmoid) in enumerate(gates.items()):
            yield Units(name, gate, is_rectifier, values[row], slopes[row] / (_STEEPEST_SIGMOID if is_sigmoid else 1))


def check_model(model: Model, threshold: float = UNIT_THRESHOLD) -> list[Finding]:
    """Errors come first."""
    network = model.network
    arrays: list[tuple[str | None, str, Array]] = [
        (name, label, array) for name, own, _ in parts_of(network.components) for label, array in _stored(own).items()
    ]
    if model.priors is not None:
        arrays.append((None, "priors", model.priors))
    findings = []
    for name, label, array in arrays:
        if count := array.size - int(np.count_nonzero(np.isfinite(array))):
            message = f"{count} of {array.size} values are NaN or infinite"
            findings.append(Finding("error", NON_FINITE, name, label, count, array.size, message))
    for name, component, _ in active_parts(network):
        if isinstance(component, BatchNormComponent) and component.count <= 0:
            size, message = component.block_dim, "batch norm has no statistics, which inference needs"
            findings.append(Finding("error", NO_STATISTICS, name, "", size, size, message))
    for units in units_of(network):
        findings += _unit_findings(units, threshold)
    return findings


def _stored(component: Component) -> dict[str, Array]:
    """Its parameters, trainable or fixed, and its statistics."""
    counts = {name for name, field in component.fields.items() if field.kind is COUNT}
    values = vars(component).items()
    return {name: np.asarray(own) for name, own in values if isinstance(own, np.ndarray) or name in counts}


def _unit_findings(units: Units, threshold: float) -> Iterator[Finding]:
    share = f"{threshold * 100:g}%"
    flat = f"off in under {share} of frames" if units.is_rectifier else f"mean slope under {share} of the steepest"
    for kind, found, meaning in (
        (DEAD, units.dead(threshold), f"on in under {share} of frames"),
        (SATURATED, units.saturated(threshold), flat),
    ):
        if count := len(found):
            shown = " ".join(map(str, found[:_MOST_UNITS_SHOWN])) + " ..." * (count > _MOST_UNITS_SHOWN)
            total, numbers = len(units.slopes), tuple(found.tolist())
            message = f"{count} of {total} units are {kind} ({meaning}): {shown}"
            severity = "note" if count < total * _USUAL_SHARE and units.slopes[found].all() else "warning"
            yield Finding(severity, kind, units.component, units.gate, count, total, message, numbers)


def exit_status(findings: list[Finding]) -> int:
    return max((_STATUSES[own.severity] for own in findings), default=0)


def check_lines(network: Network, findings: list[Finding]) -> list[str]:
    lines = [f"{own.severity}: {own.place}: {own.message}" for own in findings]
    every, counts = list(units_of(network)), Counter(own.severity for own in findings)
    total = "".join(f"{severity.title()}s: {counts[severity]}. " for severity in _STATUSES)
    total += f"Units checked: {sum(len(units.slopes) for units in every)}."
    if unknown := {units.component for units in every if not len(units.slopes)}:
        total += f" Nonlinearities with no statistics to check: {len(unknown)}."
    return [*lines, total]
