"""Kaldi's compressed matrices, bit for bit, a stack of equal shapes at a time.

A payload is what follows the token: minimum and span (float32), rows and columns (int32), then

    CM    four 16-bit quantiles a column (0, 25, 75 and 100%), then one byte an element, column by column
    CM2   16 bits an element, row by row
    CM3   one byte an element, row by row

The order and precision of each floating-point operation here decide the last bit. kaldiio's differ from Kaldi's.
"""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnet.errors import NnetError
from nnet.io.source import Source

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

_HEADER = struct.Struct("<ffii")
_CODE_TYPES: dict[str, np.dtype[Any]] = {"CM": np.dtype("u1"), "CM2": np.dtype("<u2"), "CM3": np.dtype("u1")}
_TOKENS = {f"{token} "[:3].encode(): token for token in _CODE_TYPES}  # by their first bytes
# A CM byte lies in one of three linear segments, between neighbouring quantiles.
_SEGMENT_STARTS = np.array([0, 64, 192], np.float32)
_SEGMENT_STEPS = np.array([64, 128, 63], np.float32)
_FEWEST_ROWS_FOR_QUANTILES = 8


@dataclass(frozen=True, slots=True)
class CompressedMatrix:
    token: str
    shape: tuple[int, int]
    payload: bytes

    def __len__(self) -> int:
        return self.shape[0]

    def dense(self) -> Floats:
        return decompress(self.token, self.shape, self.payload)

    def scaled(self, factor: float) -> "CompressedMatrix":
        limits = np.frombuffer(self.payload, np.float32, 2) * np.float32(factor)
        return CompressedMatrix(self.token, self.shape, limits.tobytes() + self.payload[limits.nbytes :])

    def take_rows(self, rows: NDArray[np.integer[Any]]) -> "CompressedStack":
        """One matrix for each row of `rows` [matrices, rows]. Lossless, unless a CM result has under 8 rows."""
        count, height = rows.shape
        columns = self.shape[1]
        limits, quantiles, codes = _unpack(self.token, self.shape, self.payload)
        taken = codes[0].take(rows, axis=1).transpose(1, 0, 2) if self.token == "CM" else codes[0].take(rows, axis=0)
        matrices = _pack(self.token, (height, columns), limits, quantiles, taken)
        if self.token == "CM" and height < _FEWEST_ROWS_FOR_QUANTILES:
            dense = decompress("CM", (height, columns), b"".join(matrices.payloads))
            return compress_stack(dense.reshape(count, height, columns), "CM2")
        return matrices


class CompressedStack(NamedTuple):
    """Matrices of one token and shape."""

    token: str
    shape: tuple[int, int]
    payloads: list[bytes]

    def matrix(self, number: int) -> CompressedMatrix:
        return CompressedMatrix(self.token, self.shape, self.payloads[number])


def read_compressed(source: Source) -> CompressedMatrix:
    token = _TOKENS.get(source.peek(3))
    if token is None or not source.skip(token.encode() + b" "):
        raise source.error("expected a compressed matrix (CM, CM2 or CM3)")
    header = source.raw(_HEADER.size)
    _, _, rows, columns = _HEADER.unpack(header)
    if rows < 0 or columns < 0:
        raise source.error("the header of a compressed matrix is damaged")
    if columns == 0:
        source.skip(bytes(4))  # Kaldi writes an empty matrix with a longer header than it reads.
        return CompressedMatrix("CM2", (0, 0), bytes(_HEADER.size))
    size = columns * (_quantile_bytes(token) + rows * _CODE_TYPES[token].itemsize)
    return CompressedMatrix(token, (rows, columns), header + source.raw(size))


def decompress(token: str, shape: tuple[int, int], payloads: bytes) -> Floats:
    """The rows of one or more matrices of this token and shape, whose payloads lie end to end."""
    rows, columns = shape
    if rows * columns == 0:
        return np.empty(shape, np.float32)
    limits, quantiles, codes = _unpack(token, shape, payloads)
    with np.errstate(all="ignore"):  # A damaged header gives NaN, which is for the consumer to report.
        if token == "CM":
            values = _decode_columns(_quantile_values(limits, quantiles), codes)
        else:
            step = (limits[:, 1].astype(np.float64) * (1.0 / np.iinfo(codes.dtype).max)).astype(np.float32)
            values = codes * step[:, None, None]
            values += limits[:, 0, None, None]
    return values.reshape(-1, columns)


def compress(matrix: Floats, token: str | None = None) -> CompressedMatrix:
    return compress_stack(matrix[None], token).matrix(0)


def compress_stack(stack: Floats, token: str | None = None) -> CompressedStack:
    """Compress each matrix of `stack` [matrices, rows, columns]; by default as CM, or CM2 for up to 8 rows."""
    _, rows, columns = stack.shape
    if stack.size == 0:
        raise NnetError("an empty matrix cannot be compressed")
    token = token or ("CM" if rows > _FEWEST_ROWS_FOR_QUANTILES else "CM2")
    low, high = stack.min(axis=(1, 2)), stack.max(axis=(1, 2))
    with np.errstate(all="ignore"):
        high = np.where(high == low, low + (1.0 + np.abs(low).astype(np.float64)), high).astype(np.float32)
        limits = np.stack([low, high - low], axis=1)
    if not np.isfinite(limits).all():
        raise NnetError("a matrix holding NaN or infinity cannot be compressed")
    if token != "CM":
        return _pack(token, (rows, columns), limits, np.empty((1, 0), "<u2"), _quantize(limits, stack, token))
    by_column = np.ascontiguousarray(stack.transpose(0, 2, 1))
    quantiles = _choose_quantiles(limits, by_column)
    codes = _encode_columns(_quantile_values(limits, quantiles), by_column)
    return _pack(token, (rows, columns), limits, quantiles, codes)


def _quantile_bytes(token: str) -> int:
    return 8 if token == "CM" else 0


def _unpack(token: str, shape: tuple[int, int], payloads: bytes) -> tuple[Floats, NDArray[np.uint16], NDArray[Any]]:
    """Limits [matrices, 2], quantiles [matrices, columns, 4 or 0], and codes [matrices, *stored shape]."""
    rows, columns = shape
    code_type = _CODE_TYPES[token]
    codes_start = _HEADER.size + columns * _quantile_bytes(token)
    table = np.frombuffer(payloads, np.uint8).reshape(-1, codes_start + rows * columns * code_type.itemsize)
    quantiles = table[:, _HEADER.size : codes_start].view("<u2").reshape(len(table), columns, -1)
    codes = table[:, codes_start:].view(code_type).reshape(-1, *((columns, rows) if token == "CM" else shape))
    return table[:, :8].view("<f4"), quantiles, codes


def _pack(
    token: str, shape: tuple[int, int], limits: Floats, quantiles: NDArray[np.uint16], codes: NDArray[Any]
) -> CompressedStack:
    """The inverse of `_unpack`. Limits and quantiles may be given once for all the matrices."""
    codes_start = _HEADER.size + shape[1] * _quantile_bytes(token)
    table = np.empty((len(codes), codes_start + codes[0].nbytes), np.uint8)
    table[:, :8].view("<f4")[...] = limits
    table[:, 8 : _HEADER.size].view("<i4")[...] = shape
    table[:, _HEADER.size : codes_start] = quantiles.reshape(len(quantiles), -1).view(np.uint8)
    table[:, codes_start:].view(codes.dtype).reshape(codes.shape)[...] = codes
    return CompressedStack(token, shape, table.view(f"V{table.shape[1]}").ravel().tolist())


def _quantize(limits: Floats, values: Floats, token: str) -> NDArray[Any]:
    code_type = _CODE_TYPES[token]
    scaled = values - limits[:, 0, None, None]
    scaled /= limits[:, 1, None, None]
    scaled.clip(0, 1, out=scaled)
    scaled *= np.float32(np.iinfo(code_type).max)
    rounded: NDArray[np.float64] = np.add(scaled, 0.499, dtype=np.float64)
    return rounded.astype(code_type)


def _choose_quantiles(limits: Floats, by_column: Floats) -> NDArray[np.uint16]:
    """Four strictly increasing codes a column."""
    rows = by_column.shape[2]
    ranks = [0, rows // 4, 3 * (rows // 4), rows - 1] if rows >= 5 else list(range(rows))
    quantiles = np.zeros((*by_column.shape[:2], 4), np.int32)
    quantiles[..., : len(ranks)] = _quantize(limits, np.sort(by_column)[..., ranks], "CM2")
    # With its rank taken off, each need only be as large as the one before.
    rank = np.arange(4)
    return (np.minimum(np.maximum.accumulate(quantiles - rank, axis=2), 65532) + rank).astype("<u2")


def _quantile_values(limits: Floats, quantiles: NDArray[np.uint16]) -> Floats:
    step = limits[:, 1, None, None] * np.float32(1 / 65535)
    values: Floats = limits[:, 0, None, None] + step * quantiles
    return values


def _encode_columns(knots: Floats, by_column: Floats) -> Bytes:
    """`knots` [matrices, columns, 4] and values [matrices, columns, rows] to codes of the values' shape."""
    segment = (by_column >= knots[..., 1:2]).view(np.uint8) + (by_column >= knots[..., 2:3])
    place = segment + np.arange(0, knots.size, 4).reshape(*knots.shape[:2], 1)
    low, high = knots.take(place), knots.take(place + 1)
    steps = _SEGMENT_STEPS.take(segment)
    with np.errstate(all="ignore"):  # Neighbouring knots can round to the same float.
        scaled = (by_column - low) / (high - low) * steps
    within = np.floor(np.where(np.isfinite(scaled), scaled, 0).astype(np.float64) + 0.5).clip(0, steps)
    codes: Bytes = (within + _SEGMENT_STARTS.take(segment)).astype(np.uint8)
    return codes


def _decode_columns(knots: Floats, codes: Bytes) -> Floats:
    """`knots` [matrices, columns, 4] and codes [matrices, columns, rows] to values [matrices, rows, columns]."""
    count, columns, rows = codes.shape
    knots = np.ascontiguousarray(knots.reshape(-1, 4).T)
    by_row = np.ascontiguousarray(codes.reshape(count, -1).reshape(count * columns, rows).T)
    if rows > 512:  # Cheaper to decode each of a column's 256 codes once.
        table = _interpolate(knots, np.arange(256, dtype=np.uint8)[:, None].repeat(count * columns, axis=1))
        values = table.take(by_row * np.intp(count * columns) + np.arange(count * columns))
    else:
        values = _interpolate(knots, by_row)
    return np.ascontiguousarray(values.reshape(rows, count, columns).transpose(1, 0, 2))


def _interpolate(knots: Floats, codes: Bytes) -> Floats:
    """`knots` [4, columns] and codes [rows, columns] to values [rows, columns]."""
    widths = knots[1:] - knots[:-1]
    values = codes.astype(np.float32)
    middle, high = values - 64, values - 192
    for segment, (offsets, step) in enumerate([(values, 1 / 64), (middle, 1 / 128), (high, 1 / 63)]):
        offsets *= widths[segment]
        # Kaldi finishes in double precision, which shows only where the step is not a power of two.
        result = offsets.astype(np.float64) if offsets is high else offsets
        result *= step
        result += knots[segment].astype(result.dtype, copy=False)
        offsets[...] = result
    # Choosing by arithmetic on the bits is exact, and several times as fast as np.where on such random choices.
    chosen = values.view(np.int32)
    for start, candidate in ((64, middle), (192, high)):
        change = candidate.view(np.int32)
        change -= chosen
        change *= codes > start
        chosen += change
    return values
