"""The metrics of a run as SVG, which stands alone or goes into an HTML page."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

Metric = dict[str, Any]  # a line of metrics.jsonl
Points = Sequence[tuple[float, float]]

_WIDTH, HEIGHT = 760, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 20, 34, 40
_COLOURS = ("#2a6fbb", "#d9601a", "#1b8a5a", "#8a4fbf", "#777777")
_MOST_MARKED_POINTS = 40
_MOST_POINTS = 1500
_SETTLED_SHARE = 0.1  # The first part of a run may leave the chart, so that the rest can be read.
_CURVES = {"train": "training", "valid": "validation", "final": "final model"}


def metric_curves(metrics: Sequence[Metric]) -> Mapping[str, Mapping[str, Points]]:
    """By the title of a chart, and the name of a curve."""
    charts: defaultdict[str, defaultdict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for measure in ("objective", "accuracy"):
        for metric in metrics:
            for output, value in metric.get(measure, {}).items():
                if value is not None and metric["event"] in _CURVES:
                    charts[f"{measure} of '{output}'"][_CURVES[metric["event"]]].append((metric["epoch"], value))
    charts["learning rate"][""] = [(own["epoch"], own["learning_rate"]) for own in metrics if own["event"] == "train"]
    return charts


def plot_metrics(metrics: Sequence[Metric]) -> str:
    charts = metric_curves(metrics)
    height = HEIGHT * len(charts)
    parts = [
        f'<g transform="translate(0 {HEIGHT * number})">{line_chart(title, "epoch", curves)}</g>'
        for number, (title, curves) in enumerate(charts.items())
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}" '
        'font-family="sans-serif" font-size="12" fill="#333333">\n<rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def line_chart(title: str, x_label: str, curves: Mapping[str, Points], full_width: int = _WIDTH) -> str:
    """SVG elements. The x axis starts at 0."""
    parts = [f'<text x="{_LEFT}" y="20" font-size="14" font-weight="bold">{escape(title)}</text>']
    if not (points := [point for curve in curves.values() for point in curve]):
        return parts[0]
    last = max(x for x, _ in points) or 1
    settled = [y for x, y in points if x >= last * _SETTLED_SHARE]
    reach = (max(settled) - min(settled)) / 2 or math.inf
    low = max(min(y for _, y in points), min(settled) - reach)
    y_ticks = _ticks(low, min(max(y for _, y in points), max(settled) + reach))
    width, height = full_width - _LEFT - _RIGHT, HEIGHT - _TOP - _BOTTOM

    def across(x: float) -> float:
        return _LEFT + width * x / last

    def down(y: float) -> float:
        return _TOP + height * (y_ticks[-1] - y) / (y_ticks[-1] - y_ticks[0])

    for y in y_ticks:
        parts.append(f'<path d="M{_LEFT} {down(y):.1f}h{width}" stroke="#e2e2e2"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{down(y) + 4:.1f}" text-anchor="end">{y:g}</text>')
    for x in (x for x in _ticks(0, last, 10) if x <= last * 1.001):
        parts.append(f'<text x="{across(x):.1f}" y="{_TOP + height + 17}" text-anchor="middle">{x:g}</text>')
    parts.append(f'<text x="{_LEFT + width // 2}" y="{HEIGHT - 6}" text-anchor="middle">{escape(x_label)}</text>')
    # An inner svg cuts off what lies outside it.
    parts.append(
        f'<svg y="{_TOP - 4}" width="{full_width}" height="{height + 8}"><g transform="translate(0 {4 - _TOP})">'
    )
    legend = []
    for number, (name, curve) in enumerate(curves.items()):
        known = list(_CURVES.values())
        colour = _COLOURS[(known.index(name) if name in known else number) % len(_COLOURS)]
        places = [(across(x), min(down(y), 1e4)) for x, y in curve[:: 1 + len(curve) // _MOST_POINTS]]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.6"/>')
        if len(places) <= _MOST_MARKED_POINTS:
            radius = 4 if len(places) == 1 else 2.3
            parts += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius}" fill="{colour}"/>' for x, y in places]
        if name:
            x = full_width - _RIGHT - 95 * (len(curves) - number)
            legend.append(f'<circle cx="{x + 8}" cy="16" r="4" fill="{colour}"/>')
            legend.append(f'<text x="{x + 17}" y="20">{escape(name)}</text>')
    return "\n".join([*parts, "</g></svg>", *legend])


def _ticks(low: float, high: float, most: int = 6) -> list[float]:
    """Round numbers that enclose the range."""
    if high - low <= 1e-4 * max(abs(low), abs(high)):
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    unit = 10.0 ** math.floor(math.log10((high - low) / most))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * most >= (high - low) * 0.999)
    return [step * number for number in range(math.floor(low / step), math.ceil(high / step) + 1)]
