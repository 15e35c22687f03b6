"""What flows between nodes, and the shorthands with which a layer names its input."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nnet.components.config_line import parse_integer, quoted
from nnet.errors import NnetError

_TOKEN = re.compile(r"[(),]|[^\s(),]+")
_INTEGER = re.compile(r"[-+]?[0-9]+")
_COUNTED_BACK = re.compile(r"\[(-[0-9]+)\](\..+)?")
# The forms that take numbers, with the place of the one descriptor among their arguments.
_DESCRIPTOR_PLACE = {"Offset": 0, "Round": 0, "ReplaceIndex": 0, "Scale": 1, "Const": -1}


class Signal(NamedTuple):
    """A descriptor as a config spells it, and its dimension."""

    text: str
    dim: int

    def offset(self, frames: int) -> "Signal":
        return Signal(f"Offset({self.text}, {frames})", self.dim) if frames else self

    def scaled(self, factor: float) -> "Signal":
        return Signal(f"Scale({factor}, {self.text})", self.dim)


def append(*parts: Signal) -> Signal:
    return Signal(f"Append({', '.join(part.text for part in parts)})", sum(part.dim for part in parts))


def total(*terms: Signal) -> Signal:
    return Signal(f"Sum({', '.join(term.text for term in terms)})", terms[0].dim)


def expand_shorthands(text: str, earlier: Sequence[str], resolve: Callable[[str], str]) -> str:
    """Make a plain descriptor of a layer's input. `resolve` gives the descriptor that a name stands for.

    Only the operands are looked at: the descriptor parser judges the rest.
    """
    tokens = _TOKEN.findall(re.sub(r"\s*@\s*", "@", text))
    forms, places = [""], [0]  # of the open brackets
    pieces = []
    for before, token, after in zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False):
        if token == "(":
            forms.append(before)
            places.append(0)
        elif token == ")":
            if len(forms) > 1:
                del forms[-1], places[-1]
        elif token == ",":
            places[-1] += 1
            token = ", "
        elif before not in ("", "(", ","):
            raise NnetError(f"expected a comma between {quoted(before)} and {quoted(token)}")
        elif after != "(" and _DESCRIPTOR_PLACE.get(forms[-1], places[-1]) == places[-1]:
            token = _expand_operand(token, earlier, resolve)
        pieces.append(token)
    return "".join(pieces)


def _expand_operand(word: str, earlier: Sequence[str], resolve: Callable[[str], str]) -> str:
    name, at, offset = f"[-1]@{word}".partition("@") if _INTEGER.fullmatch(word) else word.partition("@")
    if counted := _COUNTED_BACK.fullmatch(name):
        if not 0 < (steps := -parse_integer(counted[1])) <= len(earlier):
            raise NnetError(f"there is no layer [{counted[1]}]: {len(earlier)} come before this one")
        name = earlier[-steps] + (counted[2] or "")
    return Signal(resolve(name), 0).offset(parse_integer(offset) if at else 0).text
