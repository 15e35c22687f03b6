"""Tables of keyed values, in archives (ark) and through scripts (scp)."""

import codecs
import logging
import re
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from types import TracebackType
from typing import Generic, Self, TypeVar

from nnet.errors import NnetError, located
from nnet.io import text
from nnet.io.codecs import Codec
from nnet.io.files import input_name, open_input, open_output, output_name
from nnet.io.scripts import Loader, index_script, read_script
from nnet.io.specifiers import ReadSpecifier, parse_rspecifier, parse_wspecifier
from nnet.io.tokens import BINARY_MARK, Reader, Writer

logger = logging.getLogger(__name__)

T = TypeVar("T")

_BINARY_ENTRY = re.compile(rb"([^\0- ]+) \0B")
_CONTROL_BYTE = re.compile(rb"[\0-\x1f]")


def read_table(rspecifier: str, codec: Codec[T]) -> Generator[tuple[str, T], None, None]:
    """The (key, value) pairs in order. Close the generator to stop early."""
    specifier = parse_rspecifier(rspecifier)
    entries = _script_entries(specifier, codec) if specifier.is_script else _archive_entries(specifier, codec)
    if specifier.background:
        from nnet.io.background import in_background

        return in_background(entries)
    return entries


def _archive_entries(specifier: ReadSpecifier, codec: Codec[T]) -> Generator[tuple[str, T], None, None]:
    opened = False
    try:
        with open_input(specifier.rxfilename) as stream, located(input_name(specifier.rxfilename)):
            opened = True
            yield from _parse_archive(Reader(stream), codec)
    except NnetError as error:
        if not (opened and specifier.permissive):
            raise
        logger.warning("Ignoring the rest of the archive: %s", error)


def _parse_archive(reader: Reader, codec: Codec[T]) -> Iterator[tuple[str, T]]:
    reader.skip(codecs.BOM_UTF8)
    while (key := _start_entry(reader)) is not None:
        try:
            value = codec.read(reader)
        except NnetError as error:  # `located` would cost as much as reading a small value.
            raise type(error)(f"key '{key}': {error}") from None
        yield key, value


def _start_entry(reader: Reader) -> str | None:
    """Read up to the next value, and give its key; None at the end."""
    if match := _BINARY_ENTRY.match(reader.buffer, reader.position):
        reader.position, reader.binary = match.end(), True
        return text.decode(match[1])
    key = reader.peek_word()
    if not key:
        return None
    if _CONTROL_BYTE.search(key):
        raise reader.error(f"expected a key, found {text.describe(key)}: the archive is damaged, or is not an archive")
    reader.position += len(key)
    if not reader.skip(b" "):
        reader.skip(b"\t")
    if not reader.fill(1):
        raise reader.error(f"the input is truncated after the key {text.describe(key)}")
    reader.start_object()
    return text.decode(key)


def _script_entries(specifier: ReadSpecifier, codec: Codec[T]) -> Generator[tuple[str, T], None, None]:
    with closing(Loader(codec)) as loader:
        for key, location in read_script(specifier.rxfilename):
            if (value := _load(loader, specifier, key, location)) is not None:
                yield key, value


def _load(loader: Loader[T], specifier: ReadSpecifier, key: str, location: str) -> T | None:
    try:
        return loader.load(location)
    except NnetError as error:
        message = f"{input_name(specifier.rxfilename)}: key '{key}': {error}"
        if not specifier.permissive:
            raise type(error)(message) from None
        logger.warning("Skipping an entry: %s", message)
        return None


class _Resources:
    """A context manager whose files learn whether it was left through an exception."""

    _stack: ExitStack

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._stack.__exit__(kind, error, traceback)

    def close(self) -> None:
        self._stack.close()


class RandomAccessTable(_Resources, Generic[T]):
    """Values by key: `table.get(key)`, `key in table` and `table[key]`.

    An archive is read as far as needed, and what was passed stays in memory unless the options s, cs or o rule out
    its being asked for.
    """

    def __init__(self, rspecifier: str, codec: Codec[T]) -> None:
        self._specifier = parse_rspecifier(rspecifier)
        self._name = input_name(self._specifier.rxfilename)
        self._stack = ExitStack()
        self._values: dict[str, T] = {}
        self._last_asked = self._last_read = ""
        if self._specifier.is_script:
            self._locations = index_script(self._specifier.rxfilename)
            self._loader = self._stack.enter_context(closing(Loader(codec)))
        else:
            self._entries = self._stack.enter_context(closing(_archive_entries(self._specifier, codec)))
            self._read_entry()  # A missing file is reported now, before any work is done.
            self._stack.push(self._check_end)

    def __contains__(self, key: str) -> bool:
        self._find(key)
        return key in self._values

    def __getitem__(self, key: str) -> T:
        value = self.get(key)
        if value is None:
            raise NnetError(f"{self._name}: there is no entry for the key '{key}'")
        return value

    def get(self, key: str) -> T | None:
        self._find(key)
        return self._values.pop(key, None) if self._specifier.once else self._values.get(key)

    def _find(self, key: str) -> None:
        """Bring `key` into `_values` if the table has it."""
        if not self._specifier.is_script:
            self._find_in_archive(key)
        elif key not in self._values and key in self._locations:
            value = _load(self._loader, self._specifier, key, self._locations[key])
            self._values = {} if value is None else {key: value}

    def _find_in_archive(self, key: str) -> None:
        is_sorted = self._specifier.is_sorted
        forgets = is_sorted and self._specifier.called_sorted
        if forgets and key < self._last_asked:
            raise NnetError(f"{self._name}: '{key}' is needed after '{self._last_asked}', so the option cs is wrong")
        self._last_asked = key
        while key not in self._values and not (is_sorted and self._last_read > key):
            if forgets:
                self._values.clear()
            if not self._read_entry():
                break

    def _check_end(self, kind: type[BaseException] | None, *_: object) -> None:
        """If the last entry was used, a command behind the archive has yet to show whether it failed."""
        if kind is None:
            next(self._entries, None)

    def _read_entry(self) -> bool:
        entry = next(self._entries, None)
        if entry is None:
            return False
        key, value = entry
        if key in self._values or key == self._last_read:
            raise NnetError(f"{self._name}: the key '{key}' appears twice")
        if self._specifier.is_sorted and key < self._last_read:
            raise NnetError(f"{self._name}: '{key}' comes after '{self._last_read}', so the option s is wrong")
        self._values[key], self._last_read = value, key
        return True


class TableWriter(_Resources, Generic[T]):
    """Regular files appear, whole, when the context is left without an exception."""

    def __init__(self, wspecifier: str, codec: Codec[T]) -> None:
        self._specifier = specifier = parse_wspecifier(wspecifier)
        self._codec = codec
        self._binary = specifier.binary and not codec.always_text
        self._after_key = b" " + BINARY_MARK * self._binary
        self._script = self._archive = None
        with ExitStack() as stack:
            if specifier.archive is None:
                self._locations = index_script(specifier.script or "")
            else:
                # The script is closed last, so that it never points into an archive that is not there.
                if specifier.script is not None:
                    if output_name(specifier.archive) != specifier.archive or specifier.archive.startswith("|"):
                        raise NnetError(f"'{wspecifier}': a script can point only into an archive that is a file")
                    self._script = stack.enter_context(open_output(specifier.script))
                self._stream = stack.enter_context(open_output(specifier.archive))
                self._archive = Writer(self._stream, self._binary)
                stack.push(self._flush_on_success)
            self._stack = stack.pop_all()

    def write(self, key: str, value: T) -> None:
        archive = self._archive
        if archive is None:
            self._write_own_file(key, value)
            return
        word = text.encode_word(key)
        if self._script is not None:
            path = text.encode(self._specifier.archive or "")
            self._script.write(b"%b %b:%d\n" % (word, path, archive.offset + len(word) + 1))
        archive.raw(word + self._after_key)
        self._codec.write(archive, value)
        if self._specifier.flush:
            self._flush()

    def _write_own_file(self, key: str, value: T) -> None:
        if key in self._locations:
            with open_output(self._locations[key]) as stream:
                writer = Writer(stream, self._binary)
                writer.start_object()
                self._codec.write(writer, value)
        elif not self._specifier.permissive:
            raise NnetError(f"{self._specifier.script}: there is no filename for the key '{key}'")

    def _flush(self) -> None:
        self._stream.flush()
        if self._script is not None:
            self._script.flush()

    def _flush_on_success(self, kind: type[BaseException] | None, *_: object) -> None:
        """A full disk must show before either file replaces an old one."""
        if kind is None:
            self._flush()
