"""The one exception that users are meant to see, and what its messages are made with."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class NnetError(Exception):
    """Bad input or an unusable environment. The programs print it as one line, with no traceback."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Prefix `place` (a file, line, key or node) to any NnetError raised inside."""
    try:
        yield
    except NnetError as error:
        raise type(error)(f"{place}: {error}") from None


def nearest(word: str, choices: Iterable[str], likeness: float = 0.6) -> str | None:
    """The choice that a misspelt word most resembles, if any does."""
    from difflib import get_close_matches

    return next(iter(get_close_matches(word, list(choices), n=1, cutoff=likeness)), None)
