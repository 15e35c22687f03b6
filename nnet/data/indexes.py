"""Index vectors: the (n, t, x) of each row of an example.

In binary form a row is one byte, the change in t since the row before, where that is small and n and x stay the
same. Any other row is an escape byte and three integers. The row before the first counts as (0, 0, 0).
"""

import re
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from nnet.errors import NnetError
from nnet.io import text
from nnet.io.posteriors import CELL, from_cells, to_cells
from nnet.io.tokens import Reader

Indexes = NDArray[np.int32]

MOST_ROWS = 10_000_000
_ESCAPE = 127
_LARGEST_STEP = 124
_ESCAPED_BYTES = 3 * CELL.itemsize
_ESCAPED_ROW = re.compile(rb"\x7f(.{15})", re.DOTALL)
_REMEMBERED = 64

# The examples of a table repeat a few index vectors. (Rows, first byte) -> the latest encoding and its meaning.
_recent: dict[tuple[int, bytes], tuple[bytes, Indexes]] = {}


def time_indexes(first: int, count: int, step: int = 1) -> Indexes:
    indexes = np.zeros((count, 3), np.int32)
    indexes[:, 1] = first + step * np.arange(count)
    return indexes


def read_binary_indexes(reader: Reader, rows: int) -> Indexes:
    """The result is read-only, and is often the very array that an earlier call gave."""
    key = rows, reader.peek(1)
    known = _recent.get(key)
    if known and reader.skip(known[0]):
        return known[1]
    ahead = reader.peek(rows * (1 + _ESCAPED_BYTES))
    try:
        indexes, size = _decode(ahead, rows)
    except NnetError as error:
        raise reader.error(str(error)) from None
    if len(_recent) >= _REMEMBERED:
        _recent.clear()
    _recent[key] = reader.raw(size), indexes
    return indexes


def _decode(ahead: bytes, rows: int) -> tuple[Indexes, int]:
    """The indexes at the start of `ahead`, and their size in bytes."""
    pieces = _ESCAPED_ROW.split(ahead, rows)
    steps = np.frombuffer(bytes([_ESCAPE]).join(pieces[::2])[:rows], np.int8).astype(np.int32)
    escapes = np.flatnonzero(steps == _ESCAPE)
    if len(steps) < rows or len(escapes) > len(pieces) // 2:
        raise NnetError("the input is truncated inside an index vector")
    steps[escapes] = 0
    if (np.abs(steps) > _LARGEST_STEP).any():
        raise NnetError("an index vector is damaged")
    elapsed = np.cumsum(steps, dtype=np.int32)
    anchors = np.zeros((1 + len(escapes), 3), np.int32)
    anchors[1:] = from_cells(np.frombuffer(b"".join(pieces[1 : 2 * len(escapes) : 2]), CELL)).reshape(-1, 3)
    anchors[1:, 1] -= elapsed[escapes]
    indexes = np.repeat(anchors, np.diff(escapes, prepend=0, append=rows), axis=0)
    indexes[:, 1] += elapsed
    indexes.flags.writeable = False
    return indexes, rows + _ESCAPED_BYTES * len(escapes)


def encode_indexes(indexes: Indexes) -> bytes:
    return _encode(np.asarray(indexes, np.int32).tobytes())


@lru_cache(_REMEMBERED)
def _encode(flat: bytes) -> bytes:
    indexes = np.frombuffer(flat, np.int32).reshape(-1, 3)
    n, t, x = np.diff(indexes.astype(np.int64), axis=0, prepend=0).T
    escaped = (n != 0) | (x != 0) | (np.abs(t) > _LARGEST_STEP)
    cells = np.frombuffer(to_cells(indexes[escaped].ravel()), np.int8)
    places = np.repeat(np.flatnonzero(escaped) + 1, _ESCAPED_BYTES)
    return np.insert(np.where(escaped, _ESCAPE, t).astype(np.int8), places, cells).tobytes()


def parse_indexes(body: bytes, rows: int) -> tuple[Indexes, bytes]:
    """The indexes at the start of `body`, and the text after them."""
    *words, rest = body.split(None, 4 * rows) or [b""]
    if len(words) != 4 * rows or set(words[::4]) != {b"<I1>"}:
        raise NnetError(f"expected {rows} indexes of the form '<I1> n t x', then a matrix")
    del words[::4]
    return text.parse_integers(words).reshape(rows, 3), rest


def format_indexes(indexes: Indexes) -> bytes:
    return b"<I1> %d %d %d " * len(indexes) % tuple(indexes.ravel().tolist())
