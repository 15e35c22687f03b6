"""The supervision of a chain output, and its text and binary forms."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnet.data.indexes import Indexes
from nnet.data.trellis import Trellis, concatenated, trellis_of
from nnet.errors import NnetError
from nnet.io.fst import Fst, encode_compact_fst, format_fst, parse_fsts, read_compact_fst
from nnet.io.tokens import Reader, Writer

END_OF_SUPERVISION = b"</NnetChainSup>"  # Valid arcs cannot hold this: it would be a label of over 500 million.
# In binary form, the bytes that give the sizes and the kind. They follow the weight.
SIZES = slice(28, 95)


@dataclass(frozen=True, eq=False)
class ChainSupervision:
    """For each sequence, the sequences of labels that are right. A label is a column of the output, plus 1.

    End-to-end supervision has an FST for each sequence. In constrained supervision every path to a state has the same
    length, and one FST may run through several sequences in turn.
    """

    weights: NDArray[np.float32]  # [sequences]
    frames: int  # of each sequence
    columns: int
    is_end_to_end: bool
    fsts: Sequence[Fst]
    alignment: Sequence[int]  # the column at each frame, or nothing; only LDA statistics use it
    derivative_weights: NDArray[np.float32]  # [frames * sequences], or empty

    def __len__(self) -> int:
        return self.frames * self.sequences

    @property
    def sequences(self) -> int:
        return len(self.weights)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.columns

    @cached_property
    def trellis(self) -> Trellis:
        """This is where the FSTs are checked."""
        return trellis_of(self.fsts, self.is_end_to_end, self.frames, self.sequences, self.columns)

    def dense(self) -> NDArray[np.float32]:
        raise NnetError("expected a matrix, found chain supervision")

    def scaled(self, factor: float) -> "ChainSupervision":
        return replace(self, weights=self.weights * np.float32(factor))

    def check_order(self, indexes: Indexes) -> None:
        """Rows must go through all the sequences at each time."""
        n, t, _ = indexes.reshape(self.frames, self.sequences, 3).T
        if (np.arange(self.sequences) != n.T).any() or (t != t[0]).any() or (t[0, 1:] <= t[0, :-1]).any():
            raise NnetError("the indexes of chain supervision must be in the order of t, then n")


def stacked_supervision(parts: Sequence[ChainSupervision]) -> ChainSupervision:
    """The sequences of all the parts, which have the same sizes and kind."""
    first = parts[0]
    by_frame = [part.derivative_weights for part in parts]
    if any(map(len, by_frame)):
        by_frame = [(own if len(own) else np.ones(len(first), np.float32)) for own in by_frame]
    return replace(
        first,
        weights=np.concatenate([part.weights for part in parts]),
        fsts=[fst for part in parts for fst in part.fsts],
        alignment=[column for part in parts for column in part.alignment],
        derivative_weights=np.reshape(by_frame, (len(parts), -1, first.sequences)).transpose(1, 0, 2).ravel(),
    )


def read_supervision(reader: Reader, rows: int) -> ChainSupervision:
    """Up to and including END_OF_SUPERVISION."""
    return _read_rest(reader, _read_head(reader, rows))


class _Head(NamedTuple):
    weights: NDArray[np.float32]
    frames: int
    columns: int
    is_end_to_end: bool


def _read_head(reader: Reader, rows: int) -> _Head:
    """All that comes before the first FST."""
    reader.expect("<Supervision>")
    reader.expect("<Weight>")
    weight, sizes = reader.real(), []
    for token in ("<NumSequences>", "<FramesPerSeq>", "<LabelDim>"):
        reader.expect(token)
        sizes.append(reader.count())
    sequences, frames, columns = sizes
    if sequences * frames != rows:
        raise reader.error(f"there are {rows} indexes for {sequences} x {frames} frames")
    if not 0 <= weight <= np.finfo(np.float32).max:
        raise reader.error(f"the weight of the supervision is {weight:g}")
    reader.expect("<End2End>")
    if is_end_to_end := reader.boolean():
        reader.expect("<Fsts>")
    return _Head(np.full(sequences, weight, np.float32), frames, columns, is_end_to_end)


def _read_rest(reader: Reader, head: _Head) -> ChainSupervision:
    rows = len(head.weights) * head.frames
    fsts = _read_fsts(reader, len(head.weights) if head.is_end_to_end else 1)
    if head.is_end_to_end:
        reader.expect("</Fsts>")
    alignment = reader.integers() if reader.accept("<AlignmentPdfs>") else []
    reader.expect("</Supervision>")
    by_frame = _read_derivative_weights(reader)
    if len(by_frame) not in (0, rows):
        raise reader.error(f"there are {len(by_frame)} derivative weights for {rows} frames")
    reader.expect(END_OF_SUPERVISION.decode())
    return ChainSupervision(*head, fsts, alignment, by_frame)


def _read_fsts(reader: Reader, count: int) -> list[Fst]:
    if reader.binary:
        return [read_compact_fst(reader) for _ in range(count)]
    return reader.parsed(parse_fsts, reader.before(b"<"), count)


def _read_derivative_weights(reader: Reader) -> NDArray[np.float32]:
    if reader.accept("<DW2>"):
        return reader.vector()
    if not reader.accept("<DW>"):
        return np.zeros(0, np.float32)
    if not reader.binary:
        return reader.vector()
    # The older form is a byte for each frame, after the size of an item and their number.
    count = int.from_bytes(reader.raw(5)[1:], "little")
    return np.frombuffer(reader.raw(count), np.uint8) * np.float32(1 / 255)


def write_supervision(writer: Writer, supervision: ChainSupervision) -> None:
    """Without END_OF_SUPERVISION."""
    weights, fsts = supervision.weights, supervision.fsts
    if (weights != weights[0]).any():
        raise NnetError(
            f"a minibatch is stored with one weight, but its examples have weights from {weights.min():g} to "
            f"{weights.max():g}"
        )
    writer.token("<Supervision>")
    writer.token("<Weight>")
    writer.real(weights[0])
    sizes = {"<NumSequences>": len(weights), "<FramesPerSeq>": supervision.frames, "<LabelDim>": supervision.columns}
    for token, size in sizes.items():
        writer.token(token)
        writer.integer(size)
    writer.token("<End2End>")
    writer.boolean(supervision.is_end_to_end)
    if supervision.is_end_to_end:
        writer.token("<Fsts>")
    elif len(fsts) > 1:
        fsts = [concatenated(fsts)]
    writer.raw(b"".join(map(encode_compact_fst if writer.binary else format_fst, fsts)))
    if supervision.is_end_to_end:
        writer.token("</Fsts>")
    if supervision.alignment and len(weights) == 1:
        writer.token("<AlignmentPdfs>")
        writer.integers(supervision.alignment)
    writer.token("</Supervision>")
    writer.token("<DW2>")
    writer.vector(supervision.derivative_weights)


def encode_supervision(supervision: ChainSupervision) -> bytes:
    stream = io.BytesIO()
    write_supervision(Writer(stream, binary=True), supervision)
    return stream.getvalue()


def decode_supervision(payloads: Sequence[bytes], rows: int) -> list[ChainSupervision]:
    reader = Reader(io.BytesIO((END_OF_SUPERVISION + b" ").join([*payloads, b""])), binary=True)
    parts, head, head_bytes = [], None, b""
    for payload in payloads:
        if head is None or not reader.skip(head_bytes):  # Most examples start alike.
            start = reader.offset
            head = _read_head(reader, rows)
            head_bytes = payload[: reader.offset - start]
        parts.append(_read_rest(reader, head))
    return parts
