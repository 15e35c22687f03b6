"""The one exception that users are meant to see."""

from collections.abc import Iterator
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
