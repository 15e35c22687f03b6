"""Uncompressed binary matrices and vectors. This is the only module that imports kaldiio.

kaldiio writes them. Its reader is not used, because that allocates whatever a header claims, returns a truncated
vector as if it were whole, and reads inside assert statements, so that it fails under `python -O`.
"""

import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnet.io.source import Source
from nnet.io.text import describe

_DTYPES: dict[bytes, np.dtype[Any]] = {b"F": np.dtype("<f4"), b"D": np.dtype("<f8")}
_KINDS = {1: (b"V ", "vector", struct.Struct("<bi")), 2: (b"M ", "matrix", struct.Struct("<bibi"))}


def read_plain(source: Source, dimensions: int) -> NDArray[Any]:
    """A vector (1 dimension) or matrix (2), in the precision that it was stored in."""
    letter, kind, header = _KINDS[dimensions]
    token = source.peek(3)
    if token[:1] not in _DTYPES or token[1:] != letter:
        raise source.error(f"expected a binary {kind}, found {describe(token)}")
    fields = header.unpack_from(source.raw(3 + header.size), 3)
    shape = fields[1::2]
    if set(fields[::2]) != {4} or min(shape) < 0:
        raise source.error(f"the header of a {kind} is damaged")
    return source.array(_DTYPES[token[:1]], math.prod(shape)).reshape(shape)


def write_plain(write: Callable[[bytes], object], array: NDArray[Any]) -> None:
    """A float32 or float64 vector or matrix. Contiguous data goes to `write` without a copy."""
    from kaldiio.matio import write_array

    pieces = _Pieces()
    write_array(pieces, np.ascontiguousarray(array).view(_Uncopied))
    _binary_mark, *header, data = pieces
    write(b"".join(header))
    write(data)


class _Pieces(list[bytes]):
    """Stands in for a file."""

    write = list.append


class _Uncopied(np.ndarray[Any, Any]):
    """kaldiio writes `array.tobytes()`; this makes that a view."""

    def tobytes(self, order: object = "C") -> Any:
        return self.reshape(-1).view(np.uint8).data
