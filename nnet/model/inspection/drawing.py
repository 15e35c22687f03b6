"""A network's layers as SVG: a column of boxes, so that it fits a narrow screen however deep the network is.

An arrow to the next box goes straight down. Longer ones run in lanes on the right, and those that go back on the left.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from html import escape

from nnet.model.config import node_line
from nnet.model.inspection.contexts import Context
from nnet.model.inspection.layers import Layer, contents, printable
from nnet.model.network import Network

_WIDTH, _HEIGHT, _GAP, _LANE, _PADDING = 300, 42, 16, 11, 9
_ROW = _HEIGHT + _GAP
_LONGEST_TITLE, _LONGEST_LINE = 32, 46  # in characters, large and small

STYLE = """
.graph rect { fill: var(--card); stroke: var(--muted); }
.graph .trained rect { fill: var(--tint); stroke: var(--accent); }
.graph .unused rect { stroke-dasharray: 2 3; }
.graph .name { font-size: 13px; font-weight: 600; }
.graph .detail { font-size: 11px; fill: var(--muted); }
.graph .edge { fill: none; stroke: var(--muted); stroke-width: 1.3; }
.graph .back { stroke-dasharray: 4 2; }
.graph .head { fill: var(--muted); }
"""


def as_text(text: str, longest: int | None = None) -> str:
    """For HTML and SVG, in an element or an attribute."""
    return escape(printable(text, longest))


def draw_layers(network: Network, layers: Sequence[Layer], contexts: Mapping[str, Context]) -> str:
    """Its colours come from `STYLE`."""
    rows = {layer.name: row for row, layer in enumerate(layers) if layer.nodes}
    forward: defaultdict[int, list[int]] = defaultdict(list)
    backward: defaultdict[int, list[int]] = defaultdict(list)
    parts = []
    for row, layer in enumerate(layers):
        if layer.is_recurrent:
            backward[row].append(row)
        for source in (rows[name] for name in layer.sources):
            if source == row - 1:
                parts.append(f'<path class="edge" d="M{_WIDTH // 2} {row * _ROW - _GAP}v{_GAP - 5}"/>')
                parts.append(f'<path class="head" d="M{_WIDTH // 2} {row * _ROW}l-4 -7h8z"/>')
            else:
                (forward if source < row else backward)[source].append(row)
    margins = []
    for side, readers in ((-1, backward), (1, forward)):
        lanes = _lanes(readers)
        margins.append(2 + _LANE * (max(lanes.values(), default=-2) + 2))
        parts += [_detour(source, row, side, lanes[source]) for source, own in readers.items() for row in own]
    parts += [_box(network, layer, contexts.get(layer.result or ""), row) for row, layer in enumerate(layers)]
    width, height = _WIDTH + sum(margins), len(layers) * _ROW - _GAP + 2
    return (
        f'<svg class="graph" role="img" aria-label="The layers of the network" width="{width}" '
        f'viewBox="{-margins[0]} -1 {width} {height}">\n' + "\n".join(parts) + "\n</svg>"
    )


def _lanes(readers: Mapping[int, Sequence[int]]) -> dict[int, int]:
    """All the arrows from one row share a lane. Short ones lie inside."""
    # Half rows, since an arrow arrives at the top of a box and leaves from its bottom.
    ends = {source: [2 * source + 1, *(2 * row for row in rows)] for source, rows in readers.items()}
    spans = {source: set(range(min(own), max(own) + 1)) for source, own in ends.items()}
    taken: defaultdict[int, set[int]] = defaultdict(set)
    lanes = {}
    for source in sorted(spans, key=lambda source: len(spans[source])):
        lanes[source] = next(lane for lane in range(len(spans)) if taken[lane].isdisjoint(spans[source]))
        taken[lanes[source]] |= spans[source]
    return lanes


def _detour(source: int, row: int, side: int, lane: int) -> str:
    edge = _WIDTH if side > 0 else 0
    x, start, end = edge + side * (_LANE * (lane + 1) + 6), source * _ROW + _HEIGHT - 11, row * _ROW + 11
    across, down = 6 * side, 6 if end > start else -6
    path = f"M{edge} {start}H{x - across}q{across} 0 {across} {down}V{end - down}q0 {down} {-across} {down}"
    return (
        f'<path class="edge{" back" * (side < 0)}" d="{path}H{edge + across}"/>'
        f'<path class="head" d="M{edge} {end}l{7 * side} -4v8z"/>'
    )


def _box(network: Network, layer: Layer, context: Context | None, row: int) -> str:
    kind = "unused" if not layer.is_used else "trained" if layer.num_parameters else "fixed"
    lines = [layer.name, f"{layer.num_parameters:,} parameters", *(node_line(network, name) for name in layer.nodes)]
    facts = f"dim {layer.dim}" + (f" · t {context}" if context else "")
    room = _LONGEST_TITLE - len(facts) * _LONGEST_TITLE // _LONGEST_LINE
    tip = "\n".join(map(as_text, lines))
    return (
        f'<g class="{kind}" transform="translate(0 {row * _ROW})"><title>{tip}</title>'
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="6"/>'
        f'<text class="name" x="{_PADDING}" y="17">{as_text(layer.name, room)}</text>'
        f'<text class="detail" x="{_WIDTH - _PADDING}" y="17" text-anchor="end">{facts}</text>'
        f'<text class="detail" x="{_PADDING}" y="33">{as_text(contents(network, layer), _LONGEST_LINE)}</text></g>'
    )
