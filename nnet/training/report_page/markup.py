"""The page's building blocks. Any string is escaped on its way into an element, unless it is `Markup`."""

from collections.abc import Iterable, Sequence

import numpy as np

from nnet.model.inspection.drawing import as_text
from nnet.tensor.operations import Array

_SPARK_WIDTH, _SPARK_HEIGHT, _BINS = 100, 22, 20

STYLE = """
:root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --text: #1d232b; --muted: #5b6572; --rule: #dfe3e8;
  --accent: #2a6fbb; --tint: #e7f0fa; --warning: #9a5200; --error: #c0262d; }
@media (prefers-color-scheme: dark) {
  :root { --page: #14171c; --card: #1d2128; --text: #e4e8ee; --muted: #9da8b6; --rule: #343b46;
    --accent: #6aaaf0; --tint: #1e3046; --warning: #f0b35a; --error: #ff8589; }
  .chart polyline, .chart circle { filter: brightness(1.35); }
}
* { box-sizing: border-box; }
body { margin: 0 auto; padding: 20px 12px; max-width: 1400px; background: var(--page); color: var(--text);
  font: 15px/1.45 system-ui, sans-serif; }
h1 { margin: 0; font-size: 22px; }
h2 { margin: 0 0 8px; font-size: 17px; }
h1, p, li, dt, dd, figcaption { overflow-wrap: anywhere; }
p, ul { margin: 6px 0; }
ul { padding-left: 20px; }
summary { cursor: pointer; margin: 8px 0; }
section { margin-top: 14px; padding: 14px; background: var(--card); border: 1px solid var(--rule); border-radius: 8px; }
svg { fill: currentColor; vertical-align: middle; }
main { display: grid; grid-template-columns: minmax(0, 1fr); column-gap: 14px; }
@media (min-width: 1000px) { main { grid-template-columns: minmax(0, 1fr) 410px; } }
dl { display: flex; flex-wrap: wrap; align-items: flex-end; gap: 8px 28px; margin: 12px 0 0; }
dt, p.note { color: var(--muted); font-size: 13px; }
dl div { max-width: 145px; }
dd { margin: 0; font-size: 18px; font-weight: 600; }
.warning { color: var(--warning); }
.error { color: var(--error); }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 370px), 1fr)); gap: 14px; }
figure { margin: 0; }
figcaption { font-weight: 600; font-size: 14px; }
.chart { width: 100%; font-size: 12px; }
.chart path { stroke: var(--rule); }
.graph { display: block; margin: 10px auto 0; max-width: 100%; min-width: 320px; }
.scroll { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: 4px 6px; border-bottom: 1px solid var(--rule); text-align: right; white-space: nowrap; }
th { color: var(--muted); font-weight: 500; white-space: normal; }
th:first-child, td:first-child { text-align: left; white-space: normal; overflow-wrap: anywhere; min-width: 135px; }
.spark { color: var(--accent); background: var(--page); }
.spark polyline { fill: none; stroke: currentColor; stroke-width: 1.5; }
"""


class Markup(str):
    """HTML or SVG in which all text has been escaped."""


def element(tag: str, *children: str, kind: str = "") -> Markup:
    inside = "".join(child if isinstance(child, Markup) else as_text(child) for child in children)
    return Markup(f'<{tag} class="{kind}">{inside}</{tag}>' if kind else f"<{tag}>{inside}</{tag}>")


def section(title: str, *children: str) -> Markup:
    return Markup(element("section", element("h2", title), *children) + "\n")


def note(text: str) -> Markup:
    return element("p", text, kind="note")


def folded(title: str, *children: str) -> Markup:
    return element("details", element("summary", title), *children)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Markup:
    head = element("thead", element("tr", *(element("th", own) for own in headings)))
    body = element("tbody", *(element("tr", *(element("td", own) for own in row)) for row in rows))
    return element("div", element("table", head, body), kind="scroll")


def _spark(shapes: str) -> Markup:
    return Markup(
        f'<svg class="spark" width="{_SPARK_WIDTH}" height="{_SPARK_HEIGHT}" aria-hidden="true">{shapes}</svg>'
    )


def bar(share: float) -> Markup:
    return _spark(f'<rect y="5" width="{_SPARK_WIDTH * share:.1f}" height="{_SPARK_HEIGHT - 10}"/>')


def curve(x: Array, y: Array) -> Markup:
    """Both start at 0, and the largest of each reaches the edge."""
    is_known = np.isfinite(y)
    across, up = (own[is_known] / (own[is_known].max(initial=0) or 1) for own in (x, y))
    places = zip(1 + across * (_SPARK_WIDTH - 2), _SPARK_HEIGHT - 2 - up * (_SPARK_HEIGHT - 4), strict=True)
    return _spark(f'<polyline points="{" ".join(f"{left:.1f},{top:.1f}" for left, top in places)}"/>')


def histogram(shares: Array) -> Markup:
    """Of values from 0 to 1. A bin that has any is visible."""
    counts, width = np.histogram(shares.clip(0, 1), _BINS, (0, 1))[0], _SPARK_WIDTH // _BINS
    heights = np.ceil(counts * _SPARK_HEIGHT / max(counts.max(), 1)).astype(int)
    bins = (f"M{at * width} {_SPARK_HEIGHT}v{-own}h{width - 1}v{own}z" for at, own in enumerate(heights) if own)
    return _spark(f'<path d="{"".join(bins)}"/>')
