"""Sparse matrices, which hold the labels of examples."""

import re
import struct
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnet.errors import NnetError
from nnet.io.posteriors import CELL, Posterior, decode_pairs, encode_pairs, format_pairs, parse_pairs, starts_of
from nnet.io.tokens import Reader

# A binary row is this mark (a token and the number of columns), then the cells of a posterior's frame.
_MARK = struct.Struct("<3sbi")
_ROW_BYTES = _MARK.size + CELL.itemsize
_ROW_HEAD = struct.Struct(f"<{_MARK.size}sxi")
_PAIR_BYTES = 2 * CELL.itemsize
# Most rows have one label, and are then records of one size.
_ONE_PAIR = struct.pack("<bibibf", 4, 1, 4, 0, 4, 0)
_ONE_HOT_ROW = np.dtype(
    {"names": ["label", "weight"], "formats": ["<i4", "<f4"], "offsets": [_ROW_BYTES + 1, _ROW_BYTES + 6]}
)
_TEXT_ROW = rb"\s*+dim=([0-9]{1,9})\s*+\[([^][]*+)\]"
_TEXT_MATRIX = rb"\s*+rows=([0-9]{1,9})((?:\s*+dim=[0-9]{1,9}\s*+\[[^][]*+\])*+)\s*+"


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """Compressed sparse rows: row r's entries are `row_starts[r] : row_starts[r + 1]` of `indices` and `values`."""

    columns: int
    row_starts: NDArray[np.int64]
    indices: NDArray[np.int32]
    values: NDArray[np.float32]

    @classmethod
    def of(cls, pairs: Posterior, columns: int) -> "SparseMatrix":
        """The same entries, once they are known to fit."""
        outside = (pairs.indices < 0) | (pairs.indices >= columns)
        if outside.any():
            raise NnetError(f"the label {pairs.indices[outside][0]} is outside the range 0 to {columns - 1}")
        return cls(columns, pairs.row_starts, pairs.indices, pairs.values)

    def __len__(self) -> int:
        return len(self.row_starts) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.columns

    @property
    def pairs(self) -> Posterior:
        return Posterior(self.row_starts, self.indices, self.values)

    def dense(self) -> NDArray[np.float32]:
        matrix = np.zeros(self.shape, np.float32)
        np.add.at(matrix, (self.pairs.entry_rows(), self.indices), self.values)
        return matrix

    def scaled(self, factors: float | NDArray[np.floating[Any]]) -> "SparseMatrix":
        """By one factor, or by one a row."""
        per_entry = np.repeat(factors, self.pairs.counts) if isinstance(factors, np.ndarray) else factors
        return SparseMatrix(self.columns, self.row_starts, self.indices, self.values * np.asarray(per_entry, "f4"))

    def take_rows(self, rows: NDArray[np.integer[Any]]) -> "SparseMatrix":
        """The given rows, in that order. Rows past the last are empty."""
        if self.pairs.is_one_hot and rows.max(initial=0) < len(self):
            return SparseMatrix(self.columns, np.arange(len(rows) + 1), self.indices[rows], self.values[rows])
        first, stop = self.row_starts.take(rows, mode="clip"), self.row_starts.take(rows + 1, mode="clip")
        starts = starts_of(stop - first)
        entries = np.arange(starts[-1]) + np.repeat(first - starts[:-1], stop - first)
        return SparseMatrix(self.columns, starts, self.indices[entries], self.values[entries])

    def canonical(self) -> "SparseMatrix":
        """With each row sorted by column, repeated columns summed and zeros dropped."""
        if self.pairs.is_one_hot and self.values.all():
            return self
        places = self.pairs.entry_rows() * self.columns + self.indices
        if (places[1:] > places[:-1]).all() and self.values.all():
            return self
        places, groups = np.unique(places, return_inverse=True)
        sums = np.zeros(len(places), np.float32)
        np.add.at(sums, groups, self.values)
        rows, indices = np.divmod(places[sums != 0], self.columns)
        starts = starts_of(np.bincount(rows, minlength=len(self)))
        return SparseMatrix(self.columns, starts, indices.astype(np.int32), sums[sums != 0])

    def row_offsets(self) -> NDArray[np.int64]:
        """Where each row starts in `encode_rows(self)`, and where the last ends."""
        return np.arange(len(self) + 1) * _ROW_BYTES + self.row_starts * _PAIR_BYTES


def row_mark(columns: int) -> bytes:
    return _MARK.pack(b"SV ", 4, columns)


def encode_rows(matrix: SparseMatrix) -> bytes:
    if matrix.pairs.is_one_hot:
        filled = bytearray(row_mark(matrix.columns) + _ONE_PAIR) * len(matrix)
        rows = np.frombuffer(filled, _ONE_HOT_ROW)
        rows["label"], rows["weight"] = matrix.indices, matrix.values
        return bytes(filled)
    offsets = matrix.row_offsets()
    encoded = np.empty(offsets[-1], np.uint8)
    is_cell = np.ones(len(encoded), bool)
    _words(is_cell)[offsets[:-1]] = 0
    _words(encoded)[offsets[:-1]] = int.from_bytes(row_mark(matrix.columns), "little")
    encoded[is_cell] = np.frombuffer(encode_pairs(matrix.pairs), np.uint8)
    return encoded.tobytes()


def encode_blocks(matrix: SparseMatrix, rows: int) -> list[bytes]:
    """The encoding of each block of `rows` rows."""
    encoded = encode_rows(matrix)
    return [encoded[start:stop] for start, stop in pairwise(matrix.row_offsets()[::rows].tolist())]


def decode_rows(encoded: bytes, rows: int) -> SparseMatrix:
    """Rows are found by their mark, which valid pairs cannot hold: it would make a label as large as the width."""
    damaged = NnetError(f"a sparse matrix is damaged: it does not hold {rows} rows of one width")
    columns = _MARK.unpack_from(encoded)[2] if len(encoded) >= _ROW_BYTES else 0
    mark = row_mark(columns)
    if columns <= 0 or not encoded.startswith(mark):
        raise damaged
    data = np.frombuffer(encoded, np.uint8)
    candidates = np.flatnonzero(data[: len(data) - _MARK.size + 1] == mark[0])
    offsets = np.append(candidates[_words(data)[candidates] == int.from_bytes(mark, "little")], len(data))
    starts, misfit = np.divmod(offsets - np.arange(len(offsets)) * _ROW_BYTES, _PAIR_BYTES)
    if len(offsets) != rows + 1 or misfit.any() or (starts[1:] < starts[:-1]).any():
        raise damaged
    return SparseMatrix.of(decode_pairs(np.frombuffer(encoded.replace(mark, b""), CELL), starts), columns)


def read_encoded_rows(reader: Reader, rows: int) -> bytes:
    """What `decode_rows` takes, where no closing token marks its end. Each row is found through the one before."""
    size = 0
    for _ in range(rows):
        if not reader.fill(size + _ROW_BYTES):
            raise reader.error("the input is truncated inside a sparse matrix")
        mark, count = _ROW_HEAD.unpack_from(reader.buffer, reader.position + size)
        if count < 0 or not mark.startswith(b"SV "):
            raise reader.error("a row of a sparse matrix is damaged")
        size += _ROW_BYTES + count * _PAIR_BYTES
    return reader.raw(size)


def read_text_sparse(reader: Reader) -> SparseMatrix:
    """A matrix that no closing token follows: it ends with the bracket of its last row."""
    header = re.fullmatch(rb"rows=([0-9]{1,9})", reader.peek_word())
    body = b"".join(reader.until(b"]") + b"]" for _ in range(int(header[1]) if header else 0))
    return reader.parsed(parse_sparse, body)


def format_sparse(matrix: SparseMatrix) -> bytes:
    return b"rows=%d " % len(matrix) + format_pairs(matrix.pairs, b"dim=%d " % matrix.columns)


def parse_sparse(text: bytes) -> SparseMatrix:
    whole = re.fullmatch(_TEXT_MATRIX, text)
    rows = re.findall(_TEXT_ROW, whole[2]) if whole else []
    widths = {int(width) for width, _ in rows}
    if not whole or len(rows) != int(whole[1]) or len(widths) != 1:
        raise NnetError("expected a sparse matrix: 'rows=N', then N rows of one width such as 'dim=9 [ 3 1.0 ]'")
    return SparseMatrix.of(parse_pairs(pairs for _, pairs in rows), widths.pop())


def _words(data: NDArray[Any]) -> NDArray[np.uint64]:
    """A view of the 8 bytes, the size of a mark, that start at each byte."""
    return np.ndarray((max(0, len(data) - _MARK.size + 1),), "<u8", data, strides=(1,))
