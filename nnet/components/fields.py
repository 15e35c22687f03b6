"""Declarations of a component's options, parameters and statistics.

`block_dim = integer(1)` in a class body gives instances an `int` attribute `block_dim`, the config option
`block-dim`, the file token `<BlockDim>` and the info entry `block-dim=...`. Files hold fields in declaration order.
"""

from collections.abc import Callable
from enum import Enum
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar, Unpack, cast

import numpy as np

from nnet.components import config_line
from nnet.errors import NnetError
from nnet.io.tokens import Reader, Writer

T = TypeVar("T")
Array = np.ndarray[Any, np.dtype[Any]]

MAX_DIM = 2**24
MAX_OFFSET = 2**19


class Allowed(NamedTuple):
    """The valid values of a field; `meaning` completes "must be ..."."""

    meaning: str
    holds: Callable[[Any], bool]

    def check(self, name: str, value: T) -> T:
        if not self.holds(value):
            raise NnetError(f"{name} must be {self.meaning}, not {show(value)}")
        return value


POSITIVE = Allowed("positive", lambda value: value > 0)
NON_NEGATIVE = Allowed("zero or more", lambda value: value >= 0)
PROPORTION = Allowed("between 0 and 1", lambda value: 0 <= value <= 1)
DIMENSION = Allowed(f"between 1 and {MAX_DIM}", lambda value: 1 <= value <= MAX_DIM)
NON_EMPTY = Allowed("a vector of one or more elements", lambda value: len(value) > 0)
OFFSETS = Allowed(
    f"one or more different offsets within {MAX_OFFSET} of zero",
    lambda value: 0 < len(set(value)) == len(value) and bool(np.abs(value).max() <= MAX_OFFSET),
)


class InFile(Enum):
    """When a file holds a field."""

    ALWAYS = "always"
    NEWER = "always written, but older files lack it"
    IF_SET = "written only when it differs from its default"
    FORMER = "held by older files, and no longer written"


class Settings(TypedDict, total=False):
    """What a declaration may override."""

    allowed: Allowed
    in_file: InFile
    token: str  # several tokens may be separated by spaces; "" if the value directly follows the previous one
    option: str | None  # None if no config line can set it
    sets: str  # the attributes that take the value, separated by spaces; "" to discard it


class Kind(NamedTuple):
    """How one type of value is read from a file, written to one, and parsed in a config."""

    read: Callable[[Reader], Any]
    write: Callable[[Writer, Any], None]
    parse: Callable[[str], Any] | None = None


class Field:
    """One declaration. `default` is a value, a function of the component, or None if a config must give it."""

    def __init__(self, kind: Kind, default: Any, settings: Settings) -> None:
        self.kind = kind
        self.default = default
        self.in_file = settings.get("in_file", InFile.ALWAYS)
        self._settings = settings

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        self.label = name.replace("_", "-")
        self.tokens = self._settings.get("token", f"<{name.title().replace('_', '')}>").split()
        self.attributes = self._settings.get("sets", name).split()
        self.source = name if name in self.attributes or not self.attributes else self.attributes[0]  # what is written
        settable = self.kind.parse is not None and self.in_file is not InFile.FORMER
        self.option = self._settings.get("option", self.label if settable else None)

    def default_for(self, component: object) -> Any:
        return self.default(component) if callable(self.default) else self.default

    def is_default(self, component: object) -> bool:
        return bool(getattr(component, self.source) == self.default_for(component))

    def assign(self, component: object, value: Any) -> None:
        if "allowed" in self._settings:
            self._settings["allowed"].check(self.option or self.label, value)
        for attribute in self.attributes:
            setattr(component, attribute, value)


class Declarer(Generic[T]):
    """Makes fields of one kind. To a type checker the field is its value, as it is on every instance."""

    def __init__(self, kind: Kind) -> None:
        self._kind = kind

    def __call__(self, default: T | Callable[[Any], T] | None = None, **settings: Unpack[Settings]) -> T:
        return cast(T, Field(self._kind, default, settings))


def show(value: object) -> str:
    """A value as info lines and configs spell it."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, tuple):
        return (";" if value and isinstance(value[0], tuple) else ",").join(map(show, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def _own(array: Array) -> Array:
    """Parameters are updated in place and handed to BLAS."""
    return np.require(array, np.float32, ["C_CONTIGUOUS", "ALIGNED", "WRITEABLE"])


integer = Declarer[int](Kind(Reader.integer, Writer.integer, config_line.parse_integer))
boolean = Declarer[bool](Kind(Reader.boolean, Writer.boolean, config_line.parse_boolean))
real = Declarer[float](
    Kind(lambda reader: config_line.single_precision(reader.real()), Writer.real, config_line.parse_real)
)
integers = Declarer[tuple[int, ...]](
    Kind(lambda reader: tuple(reader.integers()), Writer.integers, config_line.parse_integers)
)
integer_pairs = Declarer[tuple[tuple[int, int], ...]](
    Kind(
        lambda reader: tuple(reader.integer_pairs()),
        Writer.integer_pairs,
        config_line.parse_integer_pairs,
    )
)
# A boolean that a file holds as the bare token, so it needs InFile.IF_SET.
flag = Declarer[bool](Kind(lambda reader: True, lambda writer, value: None, config_line.parse_boolean))
matrix = Declarer[Array](Kind(lambda reader: _own(reader.matrix()), Writer.matrix))
vector = Declarer[Array](Kind(lambda reader: _own(reader.vector()), Writer.vector))
# Stored statistics. A component's `scale` and `zero_statistics` find its counts and averages by these two kinds.
COUNT = Kind(Reader.real, Writer.double)
AVERAGE = Kind(lambda reader: reader.vector(np.float64), Writer.vector)
counter = Declarer[float](COUNT)
average = Declarer[Array](AVERAGE)


def repeated_is_gradient() -> bool:
    """Two types write `<IsGradient>` a second time, after their parameters."""
    return boolean(False, token="<IsGradient>", option=None, sets="is_gradient", in_file=InFile.NEWER)


def empty(component: object) -> Array:
    """The default of a vector that has no elements yet."""
    return np.zeros(0, np.float32)
