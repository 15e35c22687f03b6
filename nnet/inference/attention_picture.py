"""Attention weights as an SVG picture: a grid for each sequence, one below the other."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

from nnet.tensor.operations import Array

_CELL = 22
_LETTER = 8  # about the width of a character


class Alignment(NamedTuple):
    title: str
    rows: Sequence[str]
    columns: Sequence[str]
    weights: Array


def picture(alignments: Iterable[Alignment]) -> bytes:
    elements, width, top = [], 0, 0
    for title, rows, columns, weights in alignments:
        left, longest = _CELL + _LETTER * max(map(len, rows)), max(map(len, columns))
        elements.append(_text(title, _CELL // 2, top + _CELL, 'font-weight="bold"'))
        top += 2 * _CELL + _LETTER * longest
        for at, label in enumerate(columns):
            x, y = left + at * _CELL + _CELL // 2, top - _LETTER
            turned = f'transform="rotate(-90 {x} {y})"' if longest > 2 else 'text-anchor="middle"'
            elements.append(_text(label, x, y, turned))
        for label, row in zip(rows, weights.tolist(), strict=True):
            elements.append(_text(label, left - _LETTER, top + _CELL // 2, 'text-anchor="end"'))
            elements += [
                f'<rect x="{left + at * _CELL}" y="{top}" width="{_CELL}" height="{_CELL}" fill="navy"'
                f' fill-opacity="{weight:.3f}" stroke="silver"/>'
                for at, weight in enumerate(row)
            ]
            top += _CELL
        width = max(width, left + len(columns) * _CELL, _LETTER * len(title))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width + _CELL}" height="{top + _CELL}"'
        ' font-family="monospace" font-size="13">'
    )
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *elements, "</svg>\n"]).encode()


def _text(text: str, x: int, y: int, attributes: str) -> str:
    # XML cannot hold control characters, even escaped.
    shown = "".join(letter if letter >= " " and letter not in "\ufffe\uffff" else "\ufffd" for letter in text)
    return f'<text x="{x}" y="{y}" dominant-baseline="central" {attributes}>{escape(shown)}</text>'
