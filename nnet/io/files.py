"""Kaldi's extended filenames: `-`, `cmd |`, `| cmd`, `file:offset` and plain paths."""

import io
import logging
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING, BinaryIO

from nnet.errors import NnetError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

logger = logging.getLogger(__name__)

_WRITE_BUFFER_BYTES = 1 << 16
_OFFSET = re.compile(r"(.+):([0-9]{1,18})", re.DOTALL)
_SPECIFIER = re.compile(r"([a-z]{1,3},)*(ark|scp)(,[a-z]{1,3})*:")
_DESCRIPTOR_PATHS = ("/dev/std", "/dev/fd/", "/proc/")  # These stand for an open file, which renaming would not reach.


def input_name(rxfilename: str) -> str:
    """What messages call this input."""
    return "standard input" if rxfilename in ("", "-") else rxfilename


def output_name(wxfilename: str) -> str:
    """What messages call this output."""
    return "standard output" if wxfilename in ("", "-") else wxfilename


def split_offset(rxfilename: str) -> tuple[str, int | None]:
    """`file:123` as ("file", 123); any other name as (name, None)."""
    match = _OFFSET.fullmatch(rxfilename)
    return (match[1], int(match[2])) if match else (rxfilename, None)


def open_input(rxfilename: str) -> AbstractContextManager[BinaryIO]:
    """Open for reading bytes. A command that fails raises on leaving the context."""
    if rxfilename in ("", "-"):
        return _standard_input()
    if rxfilename.rstrip().endswith("|"):
        return _command_input(rxfilename.rstrip()[:-1])
    if rxfilename.startswith("|"):
        raise NnetError(f"cannot read '{rxfilename}': a command to read from ends with '|'")
    _check_path(rxfilename)
    return _file_input(*split_offset(rxfilename))


def open_output(wxfilename: str, *, durable: bool = False) -> AbstractContextManager[BinaryIO]:
    """Open for writing bytes. A regular file changes only if the context is left without an exception.

    With `durable`, the new content reaches the disk before it replaces the old.
    """
    if wxfilename in ("", "-"):
        return _standard_output()
    if wxfilename.startswith("|"):
        return _command_output(wxfilename[1:])
    if wxfilename.rstrip().endswith("|"):
        raise NnetError(f"cannot write '{wxfilename}': a command to write to starts with '|'")
    if split_offset(wxfilename)[1] is not None:
        raise NnetError(f"cannot write '{wxfilename}': a byte offset is for reading only")
    _check_path(wxfilename)
    return _file_output(wxfilename, durable)


def check_output_folder(wxfilename: str) -> None:
    """For a program that writes only after long work: refuse now a file whose folder does not exist."""
    if not wxfilename.startswith("|") and not os.path.isdir(os.path.dirname(wxfilename) or "."):
        raise NnetError(f"cannot write {wxfilename}: its folder does not exist")


def read_lines(rxfilename: str) -> list[str]:
    """The lines of a UTF-8 text file without their endings. Blank lines stay, so that line numbers hold."""
    with open_input(rxfilename) as stream:
        content = stream.read()
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise NnetError(f"{input_name(rxfilename)}: line {line} is not UTF-8 text") from None
    return [line.rstrip("\n") for line in io.StringIO(text, newline=None)]


def _check_path(path: str) -> None:
    if _SPECIFIER.match(path):
        raise NnetError(f"'{path}' is a table specifier, but a filename is needed here")
    if "\0" in path:
        raise NnetError(f"{path!r} is not a filename: it holds a zero byte")


@contextmanager
def _reported(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NnetError(f"cannot {action}: {error.strerror or error}") from None


@contextmanager
def _standard_input() -> Iterator[BinaryIO]:
    yield sys.stdin.buffer


@contextmanager
def _file_input(path: str, offset: int | None) -> Iterator[BinaryIO]:
    with _reported(f"read {path}"):
        stream = open(path, "rb")  # noqa: SIM115
    with stream:
        if offset:
            with _reported(f"move to byte {offset} of {path}"):
                stream.seek(offset)
        yield stream


@contextmanager
def _command_input(text: str) -> Iterator[BinaryIO]:
    from nnet.io.commands import Command

    command = Command(text, feeds_us=True)
    with open(command.descriptor, "rb") as stream:
        try:
            yield stream
            finished = not stream.read(1)
            stream.close()
            if finished:
                command.check()
            elif failure := command.failure():
                logger.warning("%s after we stopped reading from it", failure)
        except NnetError as error:
            # Input that ends early is a symptom; the command's failure is the cause.
            if not stream.closed and (failure := command.failure(patience=0.5)):
                raise NnetError(f"{failure} ({error})") from None
            raise
        except GeneratorExit:  # A table was left unfinished. The command may be about to end of its own accord.
            stream.close()
            command.failure(patience=0.5)
            raise
        finally:
            command.stop()


class _Sink(io.FileIO):
    """An output whose errors name it. If `reader_left` returns, data that nobody reads any more is dropped."""

    def __init__(self, descriptor: int, label: str, reader_left: Callable[[], None] | None) -> None:
        super().__init__(descriptor, "wb")
        self._label = label
        self._reader_left = reader_left

    def write(self, data: "ReadableBuffer", /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            if self._reader_left is None:
                raise
            self._reader_left()
            return memoryview(data).nbytes
        except OSError as error:
            raise NnetError(f"cannot write {self._label}: {error.strerror}") from None


@contextmanager
def _buffered(descriptor: int, label: str, reader_left: Callable[[], None] | None = None) -> Iterator[BinaryIO]:
    """Own `descriptor`. After an exception, what is still in the buffer is dropped: flushing could block or fail."""
    sink = _Sink(descriptor, label, reader_left)
    stream = io.BufferedWriter(sink, _WRITE_BUFFER_BYTES)
    try:
        yield stream
        stream.flush()
    finally:
        with _reported(f"write {label}"):
            sink.close()


@contextmanager
def _standard_output() -> Iterator[BinaryIO]:
    sys.stdout.flush()
    try:
        descriptor = os.dup(sys.stdout.fileno())
    except io.UnsupportedOperation:  # The caller has redirected sys.stdout into memory.
        descriptor = None
    if descriptor is None:
        yield sys.stdout.buffer
    else:
        with _buffered(descriptor, "standard output") as stream:
            yield stream


@contextmanager
def _command_output(text: str) -> Iterator[BinaryIO]:
    from nnet.io.commands import Command

    command = Command(text, feeds_us=False)
    try:
        with _buffered(command.descriptor, f"to command '{command.text}'", command.check) as stream:
            try:
                yield stream
            except BaseException:
                command.stop()  # Before the pipe closes, or the command would take a part for the whole.
                raise
        command.check()
    finally:
        command.stop()


@contextmanager
def _file_output(path: str, durable: bool) -> Iterator[BinaryIO]:
    with _reported(f"write {path}"):
        try:
            mode = os.stat(path).st_mode
        except FileNotFoundError:
            mode = None
    special = mode is not None and not stat.S_ISREG(mode)
    if special or path.endswith("/") or os.path.abspath(path).startswith(_DESCRIPTOR_PATHS):
        with _reported(f"write {path}"):
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        with _buffered(descriptor, path) as stream:
            yield stream
    else:
        with _replacement(path, mode, durable) as stream:
            yield stream


@contextmanager
def _replacement(path: str, mode: int | None, durable: bool) -> Iterator[BinaryIO]:
    """Write beside the file that `path` leads to (`mode` is None if there is none yet), then rename."""
    if mode is not None and not os.access(path, os.W_OK):
        raise NnetError(f"cannot write {path}: Permission denied")
    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    temporary = os.path.join(folder, f".{name[:50]}.{os.urandom(6).hex()}.tmp")
    try:
        with _reported(f"write {path}"):
            descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        with _buffered(descriptor, path) as stream:
            if mode is not None:
                with suppress(OSError):  # Some file systems have no permissions.
                    os.fchmod(descriptor, stat.S_IMODE(mode))
            yield stream
            if durable:
                with _reported(f"write {path}"):
                    stream.flush()
                    os.fsync(descriptor)
        with _reported(f"write {path}"):
            os.replace(temporary, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise
