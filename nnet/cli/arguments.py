"""Kaldi's command-line conventions, translated for click."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import click

from nnet.errors import NnetError, located, nearest


class Boolean(click.types.BoolParamType):
    name = "bool"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> bool:
        word = str(value).lower()
        if word not in ("true", "t", "1", "false", "f", "0"):
            self.fail(f"{value!r} is not true or false.", param, ctx)
        return word in ("true", "t", "1")


class Real(click.FloatRange):
    """Unlike click's, refuses NaN, which is inside every range."""

    name = "float"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return number


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """The end of a message about a misspelt word."""
    meant = nearest(word, known)
    return f"; did you mean {prefix}{meant}?" if meant else "; see --help"


def split_arguments(words: Sequence[str], options: Iterable[click.Option]) -> tuple[list[str], list[str]]:
    """Options, spelt `--name=value` as click knows them, and positional arguments.

    Options from --config files come first, so that the command line overrides them. Anything that does not start
    with `--` is positional, as is everything after a bare `--`.
    """
    by_name = {name.removeprefix("--"): option for option in options for name in option.opts}
    end = words.index("--") if "--" in words else len(words)
    given = [_normalize(word, by_name) for word in words[:end] if word.startswith("--")]
    positional = [word for word in words[:end] if not word.startswith("--")] + list(words[end + 1 :])
    configs = [word.partition("=")[2] for word in given if word.startswith("--config=")]
    return [word for path in configs if path for word in _read_config(path, by_name)] + given, positional


def _normalize(word: str, by_name: dict[str, click.Option]) -> str:
    spelling, equals, value = word.removeprefix("--").partition("=")
    name = spelling.strip().lower().replace("_", "-")
    if name not in by_name:
        raise NnetError(f"there is no option --{spelling}{suggestion(name, by_name, '--')}")
    option = by_name[name]
    if not equals:
        if not isinstance(option.type, Boolean):
            raise NnetError(f"--{name} needs a value, written as --{name}=VALUE")
        value = "true"
    return f"--{name}={value.strip()}"


def _read_config(rxfilename: str, by_name: dict[str, click.Option]) -> list[str]:
    from nnet.io.files import read_lines

    words = []
    for number, line in enumerate(read_lines(rxfilename), 1):
        if setting := line.partition("#")[0].strip():
            with located(f"{rxfilename}: line {number}"):
                if not setting.startswith("--"):
                    raise NnetError(f"expected --name=value, found {setting[:40]!r}")
                words.append(_normalize(setting, by_name))
                if words[-1].startswith("--config="):
                    raise NnetError("one --config file cannot name another")
    return words
