"""Posteriors: a list of (label, weight) pairs for each frame."""

import re
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnet.errors import NnetError
from nnet.io import text
from nnet.io.tokens import Reader, Writer

# In binary form every number is a cell: its size, which is 4, then its bits.
CELL = np.dtype([("size", "u1"), ("bits", "<i4")])
_COUNT = struct.Struct("<xi")
_TEXT_FRAMES = re.compile(rb"(?:\s*+\[[^][]*+\])*+\s*+")


@dataclass(frozen=True, eq=False)
class Posterior:
    """Frame f has the labels `indices[row_starts[f] : row_starts[f + 1]]`, and the same slice of `values`."""

    row_starts: NDArray[np.int64]
    indices: NDArray[np.int32]
    values: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.row_starts) - 1

    @property
    def counts(self) -> NDArray[np.int64]:
        return self.row_starts[1:] - self.row_starts[:-1]

    @property
    def is_one_hot(self) -> bool:
        """Whether every frame has exactly one label."""
        return len(self.indices) == len(self) and bool(self.counts.all())

    def entry_rows(self) -> NDArray[np.int64]:
        """The frame of each pair."""
        return np.repeat(np.arange(len(self)), self.counts)


def starts_of(counts: NDArray[np.integer[Any]] | Sequence[int]) -> NDArray[np.int64]:
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=starts[1:])
    return starts


def to_cells(bits: NDArray[np.integer[Any]]) -> bytes:
    cells = np.empty(len(bits), CELL)
    cells["size"], cells["bits"] = 4, bits
    return cells.tobytes()


def from_cells(cells: NDArray[Any]) -> NDArray[np.int32]:
    if (cells["size"] != 4).any():
        raise NnetError("expected 4-byte numbers: the data is damaged or of another type")
    return np.array(cells["bits"], np.int32)


def parse_pairs(frames: Iterable[bytes]) -> Posterior:
    """From the text inside each frame's brackets."""
    words = [frame.split() for frame in frames]
    if any(len(frame) % 2 for frame in words):
        raise NnetError("a label has no weight")
    flat = [word for frame in words for word in frame]
    starts = starts_of([len(frame) // 2 for frame in words])
    return Posterior(starts, text.parse_integers(flat[::2]), text.parse_reals(flat[1::2]))


def format_pairs(posterior: Posterior, frame_prefix: bytes = b"") -> bytes:
    pair = b"%d " + text.REAL_FORMAT
    layout = b"".join([b"%b[ %b] " % (frame_prefix, pair * count) for count in posterior.counts.tolist()])
    return layout % tuple(np.column_stack([posterior.indices, posterior.values]).ravel().tolist()) + b"\n"


def decode_pairs(cells: NDArray[Any], starts: NDArray[np.int64]) -> Posterior:
    """From each frame's count and pairs, which must agree with `starts`."""
    bits = from_cells(cells)
    if len(bits) == 3 * starts[-1] == 3 * (len(starts) - 1) and (bits[::3] == 1).all() and np.diff(starts).all():
        return Posterior(starts, bits[1::3].copy(), bits[2::3].copy().view(np.float32))
    is_pair = _pair_cells(starts)
    if len(bits) != len(is_pair) or (bits[~is_pair] != starts[1:] - starts[:-1]).any():
        raise NnetError("a row does not hold as many labels as it says")
    pairs = bits[is_pair]
    return Posterior(starts, pairs[::2].copy(), pairs[1::2].copy().view(np.float32))


def encode_pairs(posterior: Posterior) -> bytes:
    is_pair = _pair_cells(posterior.row_starts)
    bits = np.empty(len(is_pair), np.int32)
    bits[~is_pair] = posterior.counts
    bits[is_pair] = np.column_stack(
        [posterior.indices, np.asarray(posterior.values, np.float32).view(np.int32)]
    ).ravel()
    return to_cells(bits)


def read_posterior(reader: Reader) -> Posterior:
    if not reader.binary:
        line = text.encode(reader.line())
        if not _TEXT_FRAMES.fullmatch(line):
            raise reader.error(f"expected posteriors such as '[ 3 1.0 ]', found {text.describe(line)} (an alignment?)")
        return reader.parsed(parse_pairs, re.findall(rb"\[([^]]*)\]", line))
    starts = starts_of(_pair_counts(reader, reader.count()))
    return reader.parsed(decode_pairs, reader.array(CELL, len(starts) - 1 + 2 * int(starts[-1])), starts)


def write_posterior(writer: Writer, posterior: Posterior) -> None:
    if not writer.binary:
        writer.raw(format_pairs(posterior))
        return
    writer.integer(len(posterior))
    writer.raw(encode_pairs(posterior))


def _pair_cells(starts: NDArray[np.int64]) -> NDArray[np.bool_]:
    """For each cell, whether it is part of a pair rather than a frame's count."""
    frames = len(starts) - 1
    is_pair = np.ones(frames + 2 * starts[-1], bool)
    is_pair[np.arange(frames) + 2 * starts[:-1]] = False
    return is_pair


def _pair_counts(reader: Reader, frames: int) -> NDArray[np.int32]:
    """Look ahead for the number of pairs in each frame."""
    one_hot = reader.peek(3 * CELL.itemsize * frames)
    if len(one_hot) == 3 * CELL.itemsize * frames and (np.frombuffer(one_hot, CELL)["bits"][::3] == 1).all():
        return np.ones(frames, np.int32)
    counts = []
    ahead = 0  # Each count is found only through the one before.
    for _ in range(frames):
        if not reader.fill(ahead + CELL.itemsize):
            raise reader.error("the posteriors are truncated, or are data of another type (an alignment?)")
        (count,) = _COUNT.unpack_from(reader.buffer, reader.position + ahead)
        if count < 0:
            raise reader.error("the posteriors are damaged: a frame has a negative number of labels")
        counts.append(count)
        ahead += CELL.itemsize * (1 + 2 * count)
    return np.array(counts, np.int32)
