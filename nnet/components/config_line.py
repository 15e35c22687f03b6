"""One line of a config, `keyword name=value name='a value' ...`, and the syntax of the values in it."""

import math
import re
import struct
from collections.abc import Callable, Iterable
from typing import TypeVar

from nnet.errors import NnetError, located, nearest

T = TypeVar("T")

NAME = r"[A-Za-z_][A-Za-z0-9_.-]*"
# An unquoted value may hold spaces: it runs up to the last word before the next "=".
_OPTION = re.compile(rf"""({NAME})=(?:'([^']*)'|"([^"]*)"|(?!['"])([^=]*)(?:[ \t](?=[^ \t=]*=)|$))\s*""")
_KEYWORD = re.compile(rf"({NAME})(?:\s+|$)")
_INTEGER = re.compile(r"[-+]?[0-9]{1,10}")
_REAL = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


def quoted(text: str) -> str:
    """Users' text for an error message, cut to a readable length."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def suggestion(word: str, choices: Iterable[str], likeness: float = 0.75) -> str:
    """A hint to append to an error message, or nothing if no choice is close to `word`."""
    meant = nearest(word, choices, likeness)
    return f" (did you mean '{meant}'?)" if meant else ""


def single_precision(value: float) -> float:
    """Round as Kaldi does, which holds its options in 32-bit floats."""
    try:
        return float(struct.unpack("<f", struct.pack("<f", value))[0])
    except OverflowError:
        return math.copysign(math.inf, value)


def parse_name(text: str) -> str:
    if not re.fullmatch(NAME, text):
        raise NnetError(f"{quoted(text)} is not a name (a letter or '_', then letters, digits, '_', '-' and '.')")
    return text


def parse_integer(text: str) -> int:
    if not _INTEGER.fullmatch(text.strip()) or abs(int(text)) >= 2**31:
        raise NnetError(f"expected a 32-bit integer, found {quoted(text)}")
    return int(text)


def parse_real(text: str) -> float:
    if not _REAL.fullmatch(text.strip()) or math.isinf(value := single_precision(float(text))):
        raise NnetError(f"expected a finite number, found {quoted(text)}")
    return value


def parse_boolean(text: str) -> bool:
    if text.lower() not in ("true", "t", "false", "f"):
        raise NnetError(f"expected true or false, found {quoted(text)}")
    return text[0] in "tT"


def parse_integers(text: str) -> tuple[int, ...]:
    return tuple(parse_integer(item) for item in text.split(","))


def parse_integer_pairs(text: str) -> tuple[tuple[int, ...], ...]:
    """`a,b;c,d`, returned sorted."""
    pairs = [parse_integers(item) for item in text.split(";")]
    if any(len(pair) != 2 for pair in pairs):
        raise NnetError(f"expected pairs such as -1,0;0,1, found {quoted(text)}")
    return tuple(sorted(pairs))


class ConfigLine:
    """The options of a line. It remembers which were asked for, so that `finish` can refuse the rest."""

    def __init__(self, text: str) -> None:
        text = text.strip()
        keyword = _KEYWORD.match(text)
        self.keyword = keyword[1] if keyword else ""
        self._values: dict[str, str] = {}
        self._asked: set[str] = set()
        position = keyword.end() if keyword else 0
        while position < len(text):
            option = _OPTION.match(text, position)
            if not option:
                raise NnetError(f"expected name=value, with any quote closed, at {quoted(text[position:])}")
            # Kaldi's xconfig script writes max-change twice in the layers that have a bottleneck. The first counts.
            if option[1] in self._values and (option[1], self._values.get("type")) != ("max-change", "LinearComponent"):
                raise NnetError(f"option '{option[1]}' is given twice")
            self._values.setdefault(option[1], option[2] or option[3] or (option[4] or "").strip())
            position = option.end()

    def has(self, name: str) -> bool:
        self._asked.add(name)
        return name in self._values

    def get(self, name: str, parse: Callable[[str], T], default: T) -> T:
        return self.require(name, parse) if self.has(name) else default

    def require(self, name: str, parse: Callable[[str], T]) -> T:
        if not self.has(name):
            misspelt = [given for given in self._unknown() if suggestion(given, [name])]
            raise NnetError(f"option '{name}' is missing" + (f" (found '{misspelt[0]}')" if misspelt else ""))
        with located(f"option '{name}'"):
            return parse(self._values[name])

    def finish(self) -> None:
        """Refuse any option that nothing asked for."""
        if unknown := self._unknown():
            raise NnetError(f"unknown option '{unknown[0]}'{suggestion(unknown[0], self._asked)}")

    def _unknown(self) -> list[str]:
        return [name for name in self._values if name not in self._asked]
