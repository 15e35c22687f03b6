"""The sections of the page that show the model: its findings, change, activations and graph."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnet.components.normalization import BatchNormComponent
from nnet.errors import NnetError
from nnet.model.files import Model
from nnet.model.inspection.checks import UNIT_THRESHOLD, active_parts, check_model, units_of
from nnet.model.inspection.contexts import node_contexts
from nnet.model.inspection.drawing import draw_layers
from nnet.model.inspection.layers import Layer
from nnet.model.network import Network
from nnet.tensor.operations import Array
from nnet.training.distances import distances, norm, parameters_of
from nnet.training.report_page.markup import Markup, bar, curve, element, folded, histogram, note, section, table

_log = logging.getLogger(__name__)


def findings_section(model: Model) -> Markup:
    """Errors are always in sight."""
    errors: list[Markup] = []
    others: list[Markup] = []
    for own in check_model(model):
        item = element("li", element("b", own.place, kind=own.severity), f": {own.message}")
        (errors if own.severity == "error" else others).append(item)
    healthy = element("p", "All parameters are finite, and no batch norm lacks its statistics.")
    units = folded(f"Findings of dead or saturated units: {len(others)}", element("ul", *others))
    return section("Checks", element("ul", *errors) if errors else healthy, units if others else "")


def change_section(
    start: Network, now: Network, layers: Sequence[Layer], history: Sequence[Mapping[str, Any]]
) -> Markup:
    """`history` is that of `Progress.distances`."""
    before, after = parameters_of(start), parameters_of(now)
    moved, steps = distances(before, after), np.array([0, *(own["step"] for own in history)])
    norms = [distances(dict.fromkeys(arrays, np.zeros(())), arrays) for arrays in (before, after)]
    trained = [layer for layer in layers if layer.num_parameters]

    def of_layer(layer: Layer, by_component: Mapping[str, float | None]) -> float:
        return norm(np.array([by_component[name] for name in layer.owned if name in by_component], np.float64))

    sizes = np.array([[of_layer(layer, own) for own in (*norms, moved)] for layer in trained]).reshape(-1, 3)
    with np.errstate(invalid="ignore"):
        shares = sizes[:, 2] / np.maximum(sizes[:, :2].max(axis=1), np.finfo(float).tiny)
    lengths = np.nan_to_num(shares) / np.nan_to_num(shares).max(initial=1)
    rows = []
    for layer, own, share, length in zip(trained, sizes, shares, lengths, strict=True):
        path = np.array([0, *(of_layer(layer, epoch["distances"]) for epoch in history)])
        pictures = bar(length), curve(steps, path) if history else ""
        rows.append([layer.name, f"{share * 100:.3g}%", *pictures, *(f"{size:.4g}" for size in own)])
    return section(
        "Parameter change",
        note("The distance of each layer's parameters from their start, as a share of the larger of their two norms."),
        table(["Layer", "Change", "", "Distance by epoch", "Norm at start", "Norm now", "Distance"], rows),
    )


def activations_section(network: Network) -> Markup:
    rows = []
    for units in units_of(network):
        name = f"{units.component} {units.gate}".strip()
        if not len(units.slopes):
            rows.append([name, "no statistics", *[""] * 5])
            continue
        counts = [len(found(UNIT_THRESHOLD)) for found in (units.dead, units.saturated)]
        marked = [element("b", str(count), kind="warning") if count else "0" for count in counts]
        spreads = _spread(units.slopes), _spread(units.values)
        rows.append([name, histogram(units.slopes), *marked, str(len(units.slopes)), *spreads])
    parts = [note("The network has no nonlinearity that keeps statistics.")]
    if rows:
        parts = [
            note(
                "Each unit's mean slope, from 0 to the steepest. For a ReLU that is the share of frames in which it is "
                "on. Three numbers are the 5th, 50th and 95th percentiles over the units."
            ),
            table(["Nonlinearity", "Slopes, 0 to 1", "Dead", "Saturated", "Units", "Mean slope", "Mean value"], rows),
        ]
    norms = [
        [name, _spread(own.stats_mean), _spread(np.sqrt(own.stats_var.clip(0)))]
        for name, own, _ in active_parts(network)
        if isinstance(own, BatchNormComponent) and own.count > 0
    ]
    inputs = folded("The inputs of batch norm", table(["Component", "Mean", "Standard deviation"], norms))
    return section("Activations", *parts, inputs if norms else "")


def _spread(values: Array) -> str:
    with np.errstate(invalid="ignore"):
        return " / ".join(f"{value:.2f}" for value in np.percentile(values, [5, 50, 95]))


def graph_section(network: Network, layers: Sequence[Layer]) -> Markup:
    try:
        contexts = node_contexts(network)
    except NnetError as error:
        _log.warning("The graph shows no contexts: %s", error)
        contexts = {}
    legend = "Tinted layers have parameters, and dashed arrows go back. t is the input that a frame needs."
    drawing = element("div", Markup(draw_layers(network, layers, contexts)), kind="scroll")
    return section("Network", note(f"{legend} Point at a layer for its nodes."), drawing)
