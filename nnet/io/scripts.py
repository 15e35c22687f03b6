"""Script (scp) files: a line for each key, saying where its value is."""

import re
from contextlib import ExitStack
from typing import Generic, TypeVar

from nnet.errors import NnetError, located
from nnet.io.codecs import Codec
from nnet.io.files import input_name, open_input, read_lines, split_offset
from nnet.io.tokens import Reader, read_object

T = TypeVar("T")

_LINE = re.compile(r"(\S+)\s+(.+)", re.ASCII)
_RANGED = re.compile(r"(.+)\[([^][]*)\]")


def read_script(rxfilename: str) -> list[tuple[str, str]]:
    """The (key, location) pairs, in order."""
    entries = []
    for number, padded in enumerate(read_lines(rxfilename), 1):
        if line := padded.strip(" \t"):
            match = _LINE.fullmatch(line)
            if not match or "\0" in line:
                raise NnetError(f"{input_name(rxfilename)}: line {number} is not a key followed by a filename")
            entries.append((match[1], match[2]))
    return entries


def index_script(rxfilename: str) -> dict[str, str]:
    """The location of each key."""
    locations: dict[str, str] = {}
    for key, location in read_script(rxfilename):
        if key in locations:
            raise NnetError(f"{input_name(rxfilename)}: the key '{key}' appears twice")
        locations[key] = location
    return locations


class Loader(Generic[T]):
    """Loads values by location. Neighbouring lines tend to share an archive, or ranges of one value."""

    def __init__(self, codec: Codec[T]) -> None:
        self._codec = codec
        self._files = ExitStack()
        self._archive: tuple[str, Reader] | None = None
        self._whole: tuple[str, T] | None = None

    def load(self, location: str) -> T:
        ranged = _RANGED.fullmatch(location) if location.endswith("]") else None
        if not ranged:
            return self._read(location)
        if self._codec.select is None:
            raise NnetError(f"{location}: only matrices and vectors can have a range")
        if self._whole is None or self._whole[0] != ranged[1]:
            self._whole = ranged[1], self._read(ranged[1])
        return self._codec.select(self._whole[1], ranged[2])

    def close(self) -> None:
        self._archive = None
        self._files.close()

    def _read(self, rxfilename: str) -> T:
        path, offset = split_offset(rxfilename)
        if offset is None:
            with read_object(rxfilename) as reader:
                return self._codec.read(reader)
        if self._archive is None or self._archive[0] != path:
            self.close()
            self._archive = path, Reader(self._files.enter_context(open_input(path)))
        reader = self._archive[1]
        with located(path):
            reader.seek(offset)
            reader.start_object()
            return self._codec.read(reader)
