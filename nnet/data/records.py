"""Examples left in their binary form, for programs that handle very many small ones.

The examples of a table differ in their numbers and in little else. A `Layout` is the bytes that they share, learnt
from the first one parsed in full. A later example that repeats those bytes is only cut into its payloads.
"""

import io
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from nnet.data.chain import END_OF_SUPERVISION, SIZES, ChainSupervision, decode_supervision, encode_supervision
from nnet.data.examples import END_OF_IO, EXAMPLE, Example, ExampleIo, Features, write_example
from nnet.data.indexes import Indexes, time_indexes
from nnet.data.sparse import SparseMatrix, decode_rows, encode_rows, row_mark
from nnet.errors import NnetError, located
from nnet.io.codecs import Codec
from nnet.io.compressed import CompressedMatrix, decompress
from nnet.io.tokens import Reader, Writer

T = TypeVar("T")

_KEY_BYTES = 48  # Reaches past the first name, to its number of rows and its first t.
_MOST_KEYS = 512
_MOST_LAYOUTS_A_KEY = 16
CHAIN = "chain"
# The payloads that vary in length, and what follows each.
_TERMINATORS = {"SM": END_OF_IO, CHAIN: END_OF_SUPERVISION}


@dataclass(frozen=True, eq=False)
class Field:
    """What the examples of a layout share in one input or output."""

    name: str
    indexes: Indexes
    token: str  # FM, CM, CM2, CM3, SM or CHAIN
    shape: tuple[int, int]

    def features(self, payload: bytes) -> Features:
        if self.token == CHAIN:
            return decode_supervision([payload], self.shape[0])[0]
        if self.token == "SM":
            return self.sparse([payload])
        return self.dense([payload]) if self.token == "FM" else CompressedMatrix(self.token, self.shape, payload)

    def sparse(self, payloads: Sequence[bytes]) -> SparseMatrix:
        """The rows of all the payloads of an SM field."""
        return decode_rows(b"".join(payloads), len(payloads) * self.shape[0])

    def dense(self, payloads: Sequence[bytes]) -> NDArray[np.float32]:
        """The rows of all the payloads."""
        if self.token == "SM":
            return self.sparse(payloads).dense()
        if self.token == "FM":
            return np.frombuffer(bytearray().join(payloads), np.float32).reshape(-1, self.shape[1])
        return decompress(self.token, self.shape, b"".join(payloads))


class Layout:
    """An example's binary form with the payloads left out: `leads[0] payload leads[1] payload ... tail`."""

    def __init__(self, fields: list[Field], leads: list[bytes], payloads: list[bytes], tail: bytes) -> None:
        self.fields = fields
        self.template = b"%b".join(piece.replace(b"%", b"%%") for piece in [*leads, tail])
        shapes = list(map(_shape_inside, fields, payloads))
        # Equal for examples that can share a minibatch, however their features are stored.
        self.structure = b"".join(
            ascii((field.name, field.shape, field.token == CHAIN and inside)).encode() + field.indexes.tobytes()
            for field, inside in zip(fields, shapes, strict=True)
        )
        self.rows = max(field.shape[0] for field in fields)
        self._tail = tail
        self._steps = [
            (lead, len(lead), *inside, len(payload), _TERMINATORS.get(field.token))
            for field, lead, inside, payload in zip(fields, leads, shapes, payloads, strict=True)
        ]
        # Allow for the payloads that vary in length to be longer than this example's.
        self._reach = len(self.template) + sum(size * (2 if end else 1) for *_, size, end in self._steps)

    def cut(self, reader: Reader) -> tuple[bytes, ...] | None:
        """Read the next example's payloads if it has this layout."""
        if len(reader.buffer) - reader.position < self._reach:
            reader.fill(self._reach)
        buffer, position = reader.buffer, reader.position
        payloads = []
        for lead, lead_size, shape, shape_offset, size, end in self._steps:
            start = position + lead_size
            if not (buffer.startswith(lead, position) and buffer.startswith(shape, start + shape_offset)):
                return None
            position = buffer.find(end, start) if end else start + size
            if position < 0:
                return None
            payloads.append(buffer[start:position])
        if not buffer.startswith(self._tail, position):
            return None
        reader.position = position + len(self._tail)
        return tuple(payloads)


# A layout, and a payload for each of its fields. A plain tuple, because making one is a tenth of reading an example.
Record = tuple[Layout, tuple[bytes, ...]]


def pack(example: Example) -> Record:
    stream = io.BytesIO()
    ends: list[int] = []
    write_example(Writer(stream, binary=True), example, ends)
    data = stream.getvalue()
    fields, sizes = [], []
    for part in example.io:
        shape = len(part.features), part.features.shape[1]
        fields.append(Field(part.name, part.indexes, token_of(part.features), shape))
        sizes.append(_payload_size(part.features))
    cuts = [cut for end, size in zip(ends, sizes, strict=True) for cut in (end - size, end)]
    *pieces, tail = [data[start:stop] for start, stop in pairwise([0, *cuts, len(data)])]
    return Layout(fields, pieces[::2], pieces[1::2], tail), tuple(pieces[1::2])


def unpack(record: Record) -> Example:
    layout, payloads = record
    parts = zip(layout.fields, payloads, strict=True)
    return Example([ExampleIo(field.name, field.indexes, field.features(payload)) for field, payload in parts])


class Form(NamedTuple):
    """A field whose rows are evenly spaced frames of one sequence."""

    name: str
    token: str
    shape: tuple[int, int]
    first_time: int = 0
    step: int = 1


class Layouts:
    """The layouts of new examples, each made once."""

    def __init__(self) -> None:
        self._known: dict[tuple[Form, ...], Layout] = {}

    def get(self, forms: tuple[Form, ...], payloads: Sequence[bytes]) -> Layout:
        """`payloads` are those of any one example of these forms."""
        if forms not in self._known:
            io = []
            for (name, token, shape, first_time, step), payload in zip(forms, payloads, strict=True):
                field = Field(name, time_indexes(first_time, shape[0], step), token, shape)
                io.append(ExampleIo(name, field.indexes, field.features(payload)))
            self._known[forms], _ = pack(Example(io))
        return self._known[forms]


def all_at_once(function: Callable[[Sequence[Record]], T], keys: Iterable[str], records: Sequence[Record]) -> T:
    """`function(records)`. If that fails, it is tried on each alone, so that the error names the key to blame."""
    try:
        return function(records)
    except NnetError:
        for key, record in zip(keys, records, strict=True):
            with located(f"key '{key}'"):
                function([record])
        raise


def token_of(features: Features) -> str:
    if isinstance(features, ChainSupervision):
        return CHAIN
    if isinstance(features, SparseMatrix):
        return "SM"
    return features.token if isinstance(features, CompressedMatrix) else "FM"


def payload_of(features: Features) -> bytes:
    if isinstance(features, ChainSupervision):
        return encode_supervision(features)
    if isinstance(features, SparseMatrix):
        return encode_rows(features)
    return features.payload if isinstance(features, CompressedMatrix) else features.tobytes()


def record_codec(parsed: Codec[Example] = EXAMPLE) -> Codec[Record]:
    """A table codec with the same bytes as `parsed`. Sparse rows and FSTs are checked when decoded, not when read."""
    layouts: dict[bytes, list[Layout]] = {}

    def read(reader: Reader) -> Record:
        candidates = layouts.get(reader.peek(_KEY_BYTES), ()) if reader.binary else ()
        for layout in candidates:
            if payloads := layout.cut(reader):
                return layout, payloads
        layout, payloads = pack(parsed.read(reader))
        return remember(layout, payloads), payloads

    def remember(layout: Layout, payloads: tuple[bytes, ...]) -> Layout:
        if len(layouts) >= _MOST_KEYS:
            layouts.clear()
        known = layouts.setdefault((layout.template % payloads)[:_KEY_BYTES], [])
        for other in known:
            if (other.template, other.structure) == (layout.template, layout.structure):
                return other
        known[:] = [layout, *known[: _MOST_LAYOUTS_A_KEY - 1]]
        return layout

    return Codec(read, _write_record)


def _write_record(writer: Writer, record: Record) -> None:
    if writer.binary:
        writer.raw(record[0].template % record[1])
    else:
        write_example(writer, unpack(record))


def _payload_size(features: Features) -> int:
    if isinstance(features, ChainSupervision):
        return len(encode_supervision(features))
    if isinstance(features, SparseMatrix):
        return int(features.row_offsets()[-1])
    return len(features.payload) if isinstance(features, CompressedMatrix) else 4 * features.size


def _shape_inside(field: Field, payload: bytes) -> tuple[bytes, int]:
    """The part of the shape that is stored in the payload rather than before it, and its offset there."""
    if field.token == CHAIN:
        return payload[SIZES], SIZES.start
    if field.token == "SM":
        return row_mark(field.shape[1]), 0
    return (b"", 0) if field.token == "FM" else (struct.pack("<ii", *field.shape), 8)
