"""Declarations of a layer's options: `cell_dim = size()` in a class body is the option `cell-dim`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Generic, Protocol, TypeVar

from nnet.components.config_line import parse_boolean, parse_integer, parse_integers, parse_name, parse_real, quoted
from nnet.components.fields import DIMENSION, PROPORTION, Allowed
from nnet.errors import NnetError

T = TypeVar("T")

# The options of a config line, by their names there. None stands for an option that is left out.
Settings = Mapping[str, object]

REQUIRED: Any = object()
ANYTHING = Allowed("anything", lambda value: True)


class Holder(Protocol):
    given: dict[str, Any]
    consulted: set[str]


class Option(Generic[T]):
    """Reading one is recorded, so that an option that has no effect can be reported."""

    def __init__(self, parse: Callable[[str], T], default: T, allowed: Allowed = ANYTHING) -> None:
        self.parse = parse
        self.default = default
        self.allowed = allowed

    def __set_name__(self, owner: type, name: str) -> None:
        self.label = name.replace("_", "-")

    def __get__(self, layer: Holder, owner: type) -> T:
        layer.consulted.add(self.label)
        value: T = layer.given.get(self.label, self.default)
        return value


def _parse_double(text: str) -> float:
    """Unlike a component's options these are not rounded, so that they are printed as they were written."""
    parse_real(text)
    return float(text)


def _parse_path(text: str) -> str:
    if text in ("", "-") or "|" in text:
        raise NnetError(f"expected the path of a file, found {quoted(text)}")
    return text


def _parse_settings(text: str) -> Settings:
    settings: dict[str, str] = {}
    for word in text.split():
        name, _, value = word.partition("=")
        if not value:
            raise NnetError(f"expected name=value, found {quoted(word)}")
        settings.setdefault(parse_name(name), value)
    return settings


def integer(default: int, allowed: Allowed = ANYTHING) -> Option[int]:
    return Option(parse_integer, default, allowed)


def real(default: float, allowed: Allowed = ANYTHING) -> Option[float]:
    return Option(_parse_double, default, allowed)


def boolean(default: bool) -> Option[bool]:
    return Option(parse_boolean, default)


def choice(*words: str) -> Option[str]:
    """The first is the default."""
    return Option(str, words[0], Allowed(f"{', '.join(words[:-1])} or {words[-1]}", lambda value: value in words))


def path() -> Option[str]:
    return Option(_parse_path, REQUIRED)


def size() -> Option[int]:
    return integer(REQUIRED, DIMENSION)


def optional_size() -> Option[int | None]:
    """None if it is absent or -1."""
    return Option(lambda text: None if (value := parse_integer(text)) == -1 else value, None, DIMENSION)


def optional_proportion() -> Option[float | None]:
    """None if it is absent or -1."""
    return Option(lambda text: None if (value := _parse_double(text)) == -1 else value, None, PROPORTION)


def forwarded(parse: Callable[[str], T] | None = None, allowed: Allowed = ANYTHING) -> Option[T | float | None]:
    """An option of a component, by default a real one. If it is absent or empty, the component's default holds."""
    return Option(lambda text: (parse or _parse_double)(text) if text else None, None, allowed)


def offsets() -> Option[tuple[int, ...]]:
    return Option(lambda text: parse_integers(text) if text else (), ())


def settings(default: str = "") -> Option[Settings]:
    """Several options of a component, in quotes. They replace all of `default`."""
    return Option(_parse_settings, _parse_settings(default))
