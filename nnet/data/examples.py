"""Training examples, and their text and binary forms."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nnet.data.chain import END_OF_SUPERVISION, ChainSupervision, read_supervision, write_supervision
from nnet.data.indexes import (
    MOST_ROWS,
    Indexes,
    encode_indexes,
    format_indexes,
    parse_indexes,
    read_binary_indexes,
)
from nnet.data.sparse import SparseMatrix, decode_rows, encode_rows, format_sparse, parse_sparse
from nnet.errors import NnetError, located
from nnet.io import text
from nnet.io.codecs import Codec
from nnet.io.compressed import CompressedMatrix
from nnet.io.tokens import Reader, Writer

__all__ = [
    "CHAIN_EXAMPLE",
    "EXAMPLE",
    "AnyMatrix",
    "CompressedMatrix",
    "Example",
    "ExampleIo",
    "Features",
    "SparseMatrix",
]

AnyMatrix = NDArray[np.float32] | CompressedMatrix | SparseMatrix
Features = AnyMatrix | ChainSupervision

END_OF_IO = b"</NnetIo>"  # Valid sparse rows cannot hold this, since they have a size byte every few bytes.


@dataclass(frozen=True, eq=False)
class ExampleIo:
    """The values of one input node, or the targets of one output node."""

    name: str
    indexes: Indexes  # [rows, 3] of (n, t, x); may be read-only, and shared with other examples
    features: Features  # [rows, dimension]

    def dense(self) -> NDArray[np.float32]:
        return self.features if isinstance(self.features, np.ndarray) else self.features.dense()


@dataclass(frozen=True, eq=False)
class Example:
    """One chunk of an utterance, or a minibatch of chunks told apart by n. Chain supervision comes last."""

    io: list[ExampleIo]


class OtherKindError(NnetError):
    """A chain example where an ordinary one is needed, or the reverse."""


def read_example(reader: Reader) -> Example:
    if reader.peek_word() == b"<Nnet3ChainEg>":
        raise OtherKindError(*reader.error("this is a chain example, and an ordinary one is needed").args)
    reader.expect("<Nnet3Eg>")
    reader.expect("<NumIo>")
    io = [read_io(reader) for _ in range(reader.count())]
    return _finish(reader, io, "</Nnet3Eg>")


def read_chain_example(reader: Reader) -> Example:
    if reader.peek_word() == b"<Nnet3Eg>":
        raise OtherKindError(*reader.error("this is an ordinary example, and a chain example is needed").args)
    reader.expect("<Nnet3ChainEg>")
    reader.expect("<NumInputs>")
    inputs = [read_io(reader) for _ in range(reader.count())]
    reader.expect("<NumOutputs>")
    outputs = [_read_chain_output(reader) for _ in range(reader.count())]
    if not inputs or not outputs:
        raise reader.error("a chain example needs at least one input and one output")
    return _finish(reader, inputs + outputs, "</Nnet3ChainEg>")


def _finish(reader: Reader, io: list[ExampleIo], closing: str) -> Example:
    if not io or len({part.name for part in io}) < len(io):
        raise reader.error("an example needs at least one input or output, and each name at most once")
    reader.expect(closing)
    return Example(io)


def read_io(reader: Reader) -> ExampleIo:
    reader.expect("<NnetIo>")
    name = reader.token()
    with located(f"'{name}'"):
        rows = _read_row_count(reader)
        if reader.binary:
            indexes, features = read_binary_indexes(reader, rows), _read_binary_features(reader)
        else:
            indexes, features = reader.parsed(_parse_text_io, reader.until(END_OF_IO), rows)
        if len(features) != rows:
            raise reader.error(f"there are {rows} indexes for {len(features)} rows")
    return ExampleIo(name, indexes, features)


def _read_chain_output(reader: Reader) -> ExampleIo:
    reader.expect("<NnetChainSup>")
    name = reader.token()
    with located(f"'{name}'"):
        rows = _read_row_count(reader)
        if reader.binary:
            indexes = read_binary_indexes(reader, rows)
        else:
            indexes, _ = reader.parsed(parse_indexes, reader.before(b"<Supervision>") + b"<Supervision>", rows)
        supervision = read_supervision(reader, rows)
        reader.parsed(supervision.check_order, indexes)
    return ExampleIo(name, indexes, supervision)


def _read_row_count(reader: Reader) -> int:
    reader.expect("<I1V>")
    rows = reader.integer()
    if not 0 < rows <= MOST_ROWS:
        raise reader.error(f"the number of rows, {rows}, is not between 1 and {MOST_ROWS}")
    return rows


def _read_binary_features(reader: Reader) -> Features:
    if reader.skip(b"SM "):
        rows = reader.count()
        return reader.parsed(decode_rows, reader.until(END_OF_IO), rows)
    matrix = reader.stored_matrix()
    reader.expect(END_OF_IO.decode())
    if matrix.shape[1] == 0:
        raise reader.error("a matrix has no columns")
    return matrix


def _parse_text_io(body: bytes, rows: int) -> tuple[Indexes, Features]:
    indexes, rest = parse_indexes(body, rows)
    if rest.startswith(b"rows="):
        return indexes, parse_sparse(rest)
    rest = rest.rstrip()
    if not (rest.startswith(b"[") and rest.endswith(b"]")):
        raise NnetError(f"expected a matrix in brackets, found {text.describe(rest)}")
    return indexes, text.parse_matrix(rest[1:-1], np.float32)


def write_example(writer: Writer, example: Example, feature_ends: list[int] | None = None) -> None:
    """`feature_ends` collects the writer's offset after the features of each input or output."""
    outputs = [part for part in example.io if isinstance(part.features, ChainSupervision)]
    inputs = example.io[: len(example.io) - len(outputs)]
    kind, sections = "Nnet3Eg", {"<NumIo>": inputs}
    if outputs:
        kind, sections = "Nnet3ChainEg", {"<NumInputs>": inputs, "<NumOutputs>": outputs}
    line_end = b"\n" if outputs and not writer.binary else b""
    writer.token(f"<{kind}>")
    for token, parts in sections.items():
        opening, closing = ("<NnetChainSup>", END_OF_SUPERVISION) if parts is outputs else ("<NnetIo>", END_OF_IO)
        writer.token(token)
        writer.integer(len(parts))
        writer.raw(line_end)
        for part in parts:
            writer.token(opening)
            writer.token(part.name)
            writer.token("<I1V>")
            writer.integer(len(part.indexes))
            writer.raw(encode_indexes(part.indexes) if writer.binary else format_indexes(part.indexes))
            write_features(writer, part.features)
            if feature_ends is not None:
                feature_ends.append(writer.offset)
            writer.raw(closing + b" " + line_end)
    writer.token(f"</{kind}>")


def write_features(writer: Writer, features: Features) -> None:
    if isinstance(features, ChainSupervision):
        write_supervision(writer, features)
    elif not isinstance(features, SparseMatrix):
        writer.matrix(features)
    elif writer.binary:
        writer.token("SM")
        writer.integer(len(features))
        writer.raw(encode_rows(features))
    else:
        writer.raw(format_sparse(features))


EXAMPLE: Codec[Example] = Codec(read_example, write_example)
CHAIN_EXAMPLE: Codec[Example] = Codec(read_chain_example, write_example)
