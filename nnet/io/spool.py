"""Reading more than once what can be read only once."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from typing import TypeVar

from nnet.errors import NnetError
from nnet.io.files import input_name, open_input

T = TypeVar("T")


class Spool:
    """A file with no name, which takes no space once the process has ended, however it ends."""

    def __init__(self, folder: str) -> None:
        self._folder, self.size = folder, 0
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115

    def append(self, data: bytes) -> int:
        """Gives the offset of the data."""
        offset, rest = self.size, memoryview(data)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise NnetError(f"cannot keep a temporary copy in {self._folder}: {error.strerror}") from None
        self.size += len(data)
        return offset

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

    def close(self) -> None:
        self._file.close()


def file_digest(path: str) -> str:
    """SHA-256, in hexadecimal."""
    try:
        with open(path, "rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise NnetError(f"cannot read {path}: {error.strerror}") from None


def read_with_digest(rxfilename: str, read: Callable[[str], T]) -> tuple[T, str]:
    """`read(rxfilename)` and the digest of the bytes, from one run of a command or one pass over a stream."""
    if os.path.isfile(rxfilename) and rxfilename != "-" and not rxfilename.startswith("/dev/"):
        return read(rxfilename), file_digest(rxfilename)
    with tempfile.NamedTemporaryFile() as copy:
        with open_input(rxfilename) as stream:
            shutil.copyfileobj(stream, copy)
        copy.flush()
        try:
            return read(copy.name), file_digest(copy.name)
        except NnetError as error:
            raise NnetError(str(error).replace(copy.name, input_name(rxfilename))) from None
