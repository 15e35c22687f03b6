"""Kaldi's token streams, in text and binary form."""

import codecs
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from nnet.errors import NnetError, located
from nnet.io import text
from nnet.io.compressed import CompressedMatrix, read_compressed
from nnet.io.files import input_name, open_input, open_output
from nnet.io.matrices import read_plain, write_plain
from nnet.io.source import Source

T = TypeVar("T")

BINARY_MARK = b"\0B"
# A binary number is its size in one byte, then its value.
_INTEGER = struct.Struct("<bi")
_FLOAT = struct.Struct("<bf")
_DOUBLE = struct.Struct("<bd")


class Reader(Source):
    """Reads values in the order that they were written. It reads ahead, so the stream is of no use to others."""

    def __init__(self, stream: BinaryIO, binary: bool = False) -> None:
        super().__init__(stream)
        self.binary = binary

    def start_object(self) -> None:
        """Learn from the mark before an object whether it is binary."""
        self.binary = self.skip(BINARY_MARK)
        if not self.binary:
            self.skip(codecs.BOM_UTF8)

    def peek_token(self) -> str:
        """The next token, left unread; empty at the end of the input."""
        return text.decode(self.peek_word())

    def token(self) -> str:
        return text.decode(self._word("a token"))

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.error(f"expected {token}, found {text.describe(self.peek_word())}")

    def accept(self, token: str) -> bool:
        """Read the token if it comes next."""
        word = text.encode(token)
        if self.buffer.startswith(word + b" ", self.position):
            self.position += len(word) + 1
            return True
        if is_next := self.peek_word() == word:
            self._pass_word(word)
        return is_next

    def integer(self) -> int:
        if not self.binary:
            return int(self.parsed(text.parse_integers, [self._word("an integer")])[0])
        return int(self._number(_INTEGER, "an integer"))

    def count(self) -> int:
        """An integer that is the number of something."""
        value = self.integer()
        if value < 0:
            raise self.error(f"a count is negative ({value})")
        return value

    def real(self) -> float:
        """A float or a double. Text is not rounded to float32."""
        if not self.binary:
            return float(self.parsed(text.parse_reals, [self._word("a number")], np.float64)[0])
        return self._number(_DOUBLE if self.peek(1) == b"\x08" else _FLOAT, "a floating-point number")

    def boolean(self) -> bool:
        if not self.binary:
            self.skip_space()
        if self.peek(1) not in (b"T", b"F"):
            raise self.error(f"expected T or F, found {text.describe(self.peek(1))}")
        return self.raw(1) == b"T"

    def integers(self) -> list[int]:
        return self._integers(1)

    def integer_pairs(self) -> list[tuple[int, int]]:
        flat = self._integers(2)
        if len(flat) % 2:
            raise self.error("a list of integer pairs ends with half a pair")
        return list(zip(flat[::2], flat[1::2], strict=True))

    def vector(self, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        if self.binary:
            return read_plain(self, 1).astype(dtype, copy=False)
        body = self._bracketed("a vector")
        if b"\n" in body:
            raise self.error("expected a vector, found several lines (a matrix?)")
        return self.parsed(text.parse_reals, body.split(), dtype)

    def matrix(self, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """A matrix stored in any precision, compressed or not."""
        matrix = self.stored_matrix(dtype)
        return matrix.dense().astype(dtype, copy=False) if isinstance(matrix, CompressedMatrix) else matrix

    def stored_matrix(self, dtype: DTypeLike = np.float32) -> NDArray[Any] | CompressedMatrix:
        """Like `matrix`, but a compressed one stays so."""
        if not self.binary:
            return self.parsed(text.parse_matrix, self._bracketed("a matrix"), dtype)
        if self.peek(1) == b"C":
            return read_compressed(self)
        return read_plain(self, 2).astype(dtype, copy=False)

    def line(self) -> str:
        """The rest of the line, without its ending. The end of the input is an error, not an empty line."""
        if not self.fill(1):
            raise self.error("expected a line, found the end of the input")
        return text.decode(self.until(b"\n", or_end=True).removesuffix(b"\r"))

    def parsed(self, parse: Callable[..., T], *arguments: object) -> T:
        """Call `parse` on bytes just read, adding the place to its error."""
        try:
            return parse(*arguments)
        except NnetError as error:
            raise NnetError(f"before byte {self.offset}: {error}") from None

    def _word(self, expected: str) -> bytes:
        word = self.peek_word()
        if not word:
            raise self.error(f"expected {expected}, found the end of the input")
        self._pass_word(word)
        return word

    def _pass_word(self, word: bytes) -> None:
        """Read the word just peeked at, and the one separator that belongs to it."""
        self.position += len(word)
        if self.binary or not self.skip(b"\r\n"):
            self.position = min(self.position + 1, len(self.buffer))

    def _number(self, layout: struct.Struct, expected: str) -> float:
        size = self.peek(1)
        if not size or size[0] != layout.size - 1:
            raise self.error(f"expected {expected}, found {text.describe(size)}")
        value: float = layout.unpack(self.raw(layout.size))[1]
        return value

    def _integers(self, width: int) -> list[int]:
        if self.binary:
            values: list[int] = self.array(np.dtype("<i4"), width * self.count()).tolist()
        else:
            body = self._bracketed("a list of integers")
            words = (body.replace(b",", b" ") if width == 2 else body).split()
            values = self.parsed(text.parse_integers, words).tolist()
        return values

    def _bracketed(self, expected: str) -> bytes:
        self.skip_space()
        if not self.skip(b"["):
            raise self.error(f"expected {expected} starting with '[', found {text.describe(self.peek_word())}")
        body = self.until(b"]")
        self.skip(b"\r")
        self.skip(b"\n")
        return body


class Writer:
    """Writes values byte for byte as Kaldi does."""

    def __init__(self, stream: BinaryIO, binary: bool) -> None:
        self.binary = binary
        self.offset = 0  # Counted here, since a pipe cannot tell.
        self._stream = stream

    def raw(self, data: bytes) -> None:
        self.offset += self._stream.write(data)

    def start_object(self) -> None:
        if self.binary:
            self.raw(BINARY_MARK)

    def newline(self) -> None:
        if not self.binary:
            self.raw(b"\n")

    def token(self, token: str) -> None:
        self.raw(text.encode_word(token) + b" ")

    def integer(self, value: int) -> None:
        if not -(2**31) <= value < 2**31:
            raise NnetError(f"cannot write {value}: it does not fit in 32 bits")
        self.raw(_INTEGER.pack(4, value) if self.binary else b"%d " % value)

    def real(self, value: float) -> None:
        with np.errstate(over="ignore"):
            single = float(np.float32(value))
        self.raw(_FLOAT.pack(4, single) if self.binary else text.REAL_FORMAT % single)

    def double(self, value: float) -> None:
        self.raw(_DOUBLE.pack(8, value) if self.binary else text.REAL_FORMAT % value)

    def boolean(self, value: bool) -> None:
        self.raw((b"T" if value else b"F") + (b"" if self.binary else b" "))

    def integers(self, values: Iterable[int]) -> None:
        self._integers(np.array(list(values), "<i4"), b"%d ")

    def integer_pairs(self, pairs: Iterable[tuple[int, int]]) -> None:
        self._integers(np.array(list(pairs), "<i4"), b"%d,%d ")

    def vector(self, vector: ArrayLike, dtype: DTypeLike = np.float32) -> None:
        array = np.asarray(vector, dtype)
        if self.binary:
            write_plain(self.raw, array)
        else:
            self.raw(text.format_vector(array))

    def matrix(self, matrix: ArrayLike | CompressedMatrix, dtype: DTypeLike = np.float32) -> None:
        if isinstance(matrix, CompressedMatrix):
            if self.binary and len(matrix):
                self.token(matrix.token)
                self.raw(matrix.payload)
                return
            matrix = matrix.dense()
        array = np.asarray(matrix, dtype)
        if self.binary:
            write_plain(self.raw, array if array.size else array.reshape(0, 0))  # Kaldi has no other empty shape.
        else:
            for piece in text.format_matrix(array):
                self.raw(piece)

    def symmetric_matrix(self, matrix: NDArray[Any]) -> None:
        """The lower triangle, in single precision."""
        rows = [row[: number + 1] for number, row in enumerate(np.asarray(matrix, np.float32))]
        if self.binary:
            self.token("FP")
            self.integer(len(rows))
            self.raw(b"".join(row.tobytes() for row in rows))
        else:
            lines = (text.REAL_FORMAT * len(row) % tuple(row.tolist()) for row in rows)
            self.raw(b"[\n%b]\n" % b"\n".join(lines))

    def _integers(self, items: NDArray[np.int32], item_format: bytes) -> None:
        if self.binary:
            self.integer(len(items))
            self.raw(items.tobytes())
        else:
            self.raw(b"[ %b]\n" % (item_format * len(items) % tuple(items.ravel().tolist())))


@contextmanager
def read_object(rxfilename: str) -> Iterator[Reader]:
    """Open a file that holds one object, text or binary. Errors raised inside name the file."""
    with open_input(rxfilename) as stream, located(input_name(rxfilename)):
        reader = Reader(stream)
        if not reader.fill(1):
            raise NnetError("there is nothing to read")
        reader.start_object()
        yield reader


@contextmanager
def write_object(wxfilename: str, binary: bool) -> Iterator[Writer]:
    """Open a file for one object. A regular file is replaced atomically, once the new content is on the disk."""
    with open_output(wxfilename, durable=True) as stream:
        writer = Writer(stream, binary)
        writer.start_object()
        yield writer
