"""Numbers, vectors and matrices in Kaldi's text form."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nnet.errors import NnetError

REAL_FORMAT = b"%.7g "  # Kaldi gives every output stream 7 significant digits, for floats and doubles alike.
_NUMBERS_PER_PIECE = 1 << 16


def decode(word: bytes) -> str:
    """Kaldi's names are bytes. Those that are not UTF-8 survive the round trip through `encode`."""
    return word.decode("utf-8", "surrogateescape")


def encode(word: str) -> bytes:
    return word.encode("utf-8", "surrogateescape")


def encode_word(word: str) -> bytes:
    """Encode a token or key, refusing one that could not be read back."""
    encoded = encode(word)
    if encoded.split() != [encoded]:
        raise NnetError(f"cannot write {word!r}: a name or key must not be empty or hold white space")
    return encoded


def describe(found: bytes) -> str:
    """Unexpected input, made short and printable."""
    if not found:
        return "the end of the input"
    return repr(found[:40].decode("utf-8", "replace")) + ("..." if len(found) > 40 else "")


def parse_integers(words: Sequence[bytes]) -> NDArray[np.int32]:
    return _parse(words, int, np.int32, "a 32-bit integer")


def parse_reals(words: Sequence[bytes], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    return _parse(words, float, dtype, "a number")


def _parse(words: Sequence[bytes], convert: type[int] | type[float], dtype: DTypeLike, expected: str) -> NDArray[Any]:
    try:
        with np.errstate(over="raise"):
            return np.array(list(map(convert, words)), dtype)
    except (ValueError, OverflowError, FloatingPointError):
        if len(words) == 1:
            raise NnetError(f"expected {expected}, found {describe(words[0])}") from None
    # Bisect for the word to blame.
    middle = len(words) // 2
    return np.concatenate([_parse(half, convert, dtype, expected) for half in (words[:middle], words[middle:])])


def parse_matrix(body: bytes, dtype: DTypeLike) -> NDArray[Any]:
    """What lies between a matrix's brackets."""
    lines = [line for line in body.replace(b";", b"\n").splitlines() if line and not line.isspace()]
    if not lines:
        return np.empty((0, 0), dtype)
    try:
        return np.loadtxt(lines, dtype, comments=None, ndmin=2, encoding="latin-1")
    except ValueError:
        columns = len(lines[0].split())
        for row, line in enumerate(lines):
            if (length := len(parse_reals(line.split(), dtype))) != columns:
                raise NnetError(f"row {row} of a matrix has {length} columns, and row 0 has {columns}") from None
        raise NnetError("a matrix holds something other than numbers") from None


def format_vector(vector: NDArray[Any]) -> bytes:
    return b" [ %b]\n" % (REAL_FORMAT * len(vector) % tuple(vector.tolist()))


def format_matrix(matrix: NDArray[Any]) -> Iterator[bytes]:
    """The text in pieces, since it is several times the size of the matrix."""
    if matrix.size == 0:
        yield b" [ ]\n"
        return
    rows, columns = matrix.shape
    row_format = b"\n  " + REAL_FORMAT * columns
    step = max(1, _NUMBERS_PER_PIECE // columns)
    yield b" ["
    for start in range(0, rows, step):
        piece = matrix[start : start + step]
        yield row_format * len(piece) % tuple(piece.ravel().tolist())
    yield b"]\n"
