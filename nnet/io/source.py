"""A buffer over a byte stream, with look-ahead and a known offset, that trusts no length it is asked for."""

import io
import os
import re
import stat
from functools import cached_property
from typing import BinaryIO, cast

import numpy as np
from numpy.typing import NDArray

from nnet.errors import NnetError

_CHUNK_BYTES = 1 << 16
_TRUSTED_BYTES = 1 << 24  # Beyond this, memory is claimed only for data known to exist.
_LONGEST_WORD = 1 << 16
_SPACE = re.compile(rb"\s*")
_WORD = re.compile(rb"\S*")


class Source:
    """The unread bytes are `buffer[position:]`, then the rest of the stream. A fast parser may advance `position`."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = cast(io.BufferedIOBase, stream)
        self.buffer = b""
        self.position = 0
        self._buffer_offset = stream.tell() if stream.seekable() else 0

    @cached_property
    def path(self) -> str | None:
        """The regular file that is being read, if it can be opened again."""
        name = getattr(self._stream, "name", None)
        return name if isinstance(name, str) and self._stream.seekable() and os.path.isfile(name) else None

    @property
    def offset(self) -> int:
        """The next unread byte's place in the file."""
        return self._buffer_offset + self.position

    def error(self, message: str) -> NnetError:
        return NnetError(f"at byte {self.offset}: {message}")

    def seek(self, offset: int) -> None:
        if 0 <= offset - self._buffer_offset <= len(self.buffer):
            self.position = offset - self._buffer_offset
            return
        try:
            self._stream.seek(offset)
        except OSError as error:
            raise NnetError(f"cannot move to byte {offset}: {error.strerror or error}") from None
        self.buffer, self.position, self._buffer_offset = b"", 0, offset

    def fill(self, count: int) -> bool:
        """Have `count` unread bytes in the buffer, or all that are left. Says whether there are `count`."""
        missing = count - (len(self.buffer) - self.position)
        if missing <= 0:
            return True
        pieces = [self.buffer[self.position :]]
        while missing > 0 and (piece := self._stream.read1(min(max(missing, _CHUNK_BYTES), _TRUSTED_BYTES))):
            pieces.append(piece)
            missing -= len(piece)
        self._restart(b"".join(pieces))
        return missing <= 0

    def peek(self, count: int) -> bytes:
        """The next `count` bytes, or fewer at the end, left unread."""
        if len(self.buffer) - self.position < count:
            self.fill(count)
        return self.buffer[self.position : self.position + count]

    def skip(self, prefix: bytes) -> bool:
        """Read `prefix` if it comes next."""
        # A pipe is asked for more than one byte only if that byte matches.
        if len(self.buffer) - self.position < len(prefix) and self.peek(1) == prefix[:1]:
            self.fill(len(prefix))
        found = self.buffer.startswith(prefix, self.position)
        self.position += len(prefix) * found
        return found

    def raw(self, count: int) -> bytes:
        if not 0 <= count <= len(self.buffer) - self.position:
            if count > _CHUNK_BYTES:
                return self._block(count).tobytes()
            self._check_count(count)
            if not self.fill(count):
                raise self._truncated(count, len(self.buffer) - self.position)
        self.position += count
        return self.buffer[self.position - count : self.position]

    def array(self, dtype: np.dtype[np.generic], count: int) -> NDArray[np.generic]:
        """The next `count` items, in aligned and writable memory of their own."""
        return self._block(count * dtype.itemsize).view(dtype)

    def until(self, terminator: bytes, *, or_end: bool = False) -> bytes:
        """The bytes before the next `terminator`, which is read too. With `or_end`, the input may end instead."""
        pieces = []
        start = self.offset
        while (end := self.buffer.find(terminator, self.position)) < 0:
            # The terminator may begin in the bytes held back.
            safe = max(self.position, len(self.buffer) - len(terminator) + 1)
            pieces.append(self.buffer[self.position : safe])
            self.position = safe
            held_back = len(self.buffer) - safe
            if not self.fill(held_back + 1):
                if not or_end:
                    raise NnetError(f"at byte {start}: the input ends before the closing '{terminator.decode()}'")
                return b"".join([*pieces, self.raw(held_back)])
        pieces.append(self.buffer[self.position : end])
        self.position = end + len(terminator)
        return b"".join(pieces)

    def before(self, terminator: bytes) -> bytes:
        """The bytes before the next `terminator`, which is left unread."""
        found = self.until(terminator)
        self.position -= len(terminator)
        return found

    def skip_space(self) -> None:
        while self.fill(1):
            self.position = self._end_of(_SPACE)
            if self.position < len(self.buffer):
                return

    def peek_word(self) -> bytes:
        """Skip white space, and give what lies before the next white space, unread. Empty at the end."""
        self.skip_space()
        while True:
            length = self._end_of(_WORD) - self.position
            if length > _LONGEST_WORD:
                raise self.error(f"expected a word, found over {_LONGEST_WORD} bytes without a space")
            if self.position + length < len(self.buffer) or not self.fill(length + 1):
                return self.buffer[self.position : self.position + length]

    def _end_of(self, pattern: re.Pattern[bytes]) -> int:
        match = pattern.match(self.buffer, self.position)
        return match.end() if match else self.position

    def _restart(self, buffer: bytes, skipped: int = 0) -> None:
        self._buffer_offset += self.position + skipped
        self.buffer, self.position = buffer, 0

    def _block(self, count: int) -> NDArray[np.uint8]:
        self._check_count(count)
        filled = min(count, len(self.buffer) - self.position)
        capacity = count
        if count > max(filled, _TRUSTED_BYTES):
            left = self._bytes_left_in_file()
            if left is None:
                capacity = max(filled, _TRUSTED_BYTES)
            elif left < count:
                raise self._truncated(count, left)
        block = np.empty(capacity, np.uint8)
        block.data[:filled] = memoryview(self.buffer)[self.position : self.position + filled]
        if filled == count:
            self.position += count
            return block
        while filled < count:
            if filled == len(block):
                block.resize(min(count, 2 * filled), refcheck=False)
            received = self._stream.readinto(block.data[filled:])
            if not received:
                raise self._truncated(count, filled)
            filled += received
        self._restart(b"", skipped=count)
        return block

    def _bytes_left_in_file(self) -> int | None:
        try:
            status = os.fstat(self._stream.fileno())
        except io.UnsupportedOperation:
            return None
        return status.st_size - self.offset if stat.S_ISREG(status.st_mode) else None

    def _check_count(self, count: int) -> None:
        if count < 0:
            raise self.error("a size is negative")

    def _truncated(self, wanted: int, left: int) -> NnetError:
        return self.error(f"the input is truncated: {wanted} more bytes are needed, and {left} are left")
