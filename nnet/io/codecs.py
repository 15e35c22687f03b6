"""The types of value that a table can hold."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from nnet.errors import NnetError
from nnet.io import text
from nnet.io.compressed import CompressedMatrix
from nnet.io.posteriors import CELL, Posterior, from_cells, read_posterior, to_cells, write_posterior
from nnet.io.tokens import Reader, Writer

logger = logging.getLogger(__name__)

T = TypeVar("T")

_RANGE = re.compile(r"([0-9]{1,10}):([0-9]{1,10})")
_SPARE_ROWS = 2  # Segment times are rounded, so Kaldi lets a row range overshoot by this much.


@dataclass(frozen=True)
class Codec(Generic[T]):
    read: Callable[[Reader], T]
    write: Callable[[Writer, T], None]
    select: Callable[[T, str], T] | None = None  # Applies an scp range such as "0:9,3:5".
    always_text: bool = False


def select_range(value: NDArray[Any] | CompressedMatrix, ranges: str) -> NDArray[Any]:
    array = value.dense() if isinstance(value, CompressedMatrix) else value
    invalid = NnetError(f"the range [{ranges}] is not valid for size {' x '.join(map(str, array.shape))}")
    parts = ranges.split(",")
    if len(parts) > array.ndim:
        raise invalid
    slices = []
    for part, size, spare in zip(parts, array.shape, (_SPARE_ROWS, 0), strict=False):
        match = _RANGE.fullmatch(f"0:{size - 1}" if part == ":" else part)
        if not match:
            raise invalid
        first, last = int(match[1]), int(match[2])
        if first > min(last, size - 1) or last >= size + spare:
            raise invalid
        if last >= size:
            logger.warning("The range [%s] goes beyond the last of %d rows", ranges, size)
        slices.append(slice(first, last + 1))
    return array[tuple(slices)].copy()


def _read_integer_vector(reader: Reader) -> NDArray[np.int32]:
    if reader.binary:
        return reader.parsed(from_cells, reader.array(CELL, reader.count()))
    return reader.parsed(text.parse_integers, text.encode(reader.line()).split())


def _write_integer_vector(writer: Writer, vector: NDArray[np.int32]) -> None:
    if writer.binary:
        writer.integer(len(vector))
        writer.raw(to_cells(vector))
    else:
        writer.raw(b"%d " * len(vector) % tuple(vector.tolist()) + b"\n")


def _only_word(reader: Reader) -> bytes:
    words = text.encode(reader.line()).split()
    if len(words) != 1:
        raise reader.error(f"expected one word after the key, found {len(words)}")
    return words[0]


def _write_token(writer: Writer, token: str) -> None:
    writer.raw(text.encode_word(token) + b"\n")


def _read_real(reader: Reader) -> float:
    return reader.real() if reader.binary else float(reader.parsed(text.parse_reals, [_only_word(reader)])[0])


def _write_real(writer: Writer, value: float) -> None:
    writer.real(value)
    writer.newline()


# The three matrix codecs read every stored form: float, double and compressed.
MATRIX: Codec[NDArray[np.float32]] = Codec(Reader.matrix, Writer.matrix, select_range)
DOUBLE_MATRIX: Codec[NDArray[np.float64]] = Codec(
    lambda reader: reader.matrix(np.float64), lambda writer, matrix: writer.matrix(matrix, np.float64), select_range
)
STORED_MATRIX: Codec[NDArray[np.float32] | CompressedMatrix] = Codec(Reader.stored_matrix, Writer.matrix, select_range)
VECTOR: Codec[NDArray[np.float32]] = Codec(Reader.vector, Writer.vector, select_range)
POSTERIOR: Codec[Posterior] = Codec(read_posterior, write_posterior)
INTEGER_VECTOR: Codec[NDArray[np.int32]] = Codec(_read_integer_vector, _write_integer_vector)
REAL: Codec[float] = Codec(_read_real, _write_real)
TOKEN: Codec[str] = Codec(lambda reader: text.decode(_only_word(reader)), _write_token, always_text=True)
