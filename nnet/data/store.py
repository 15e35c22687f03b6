"""Tables of examples, read in any order. Memory holds only where each example lies."""

import hashlib
import io
import logging
import os
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from nnet.data.examples import Example
from nnet.data.records import Layout, Record, record_codec
from nnet.errors import NnetError
from nnet.io.codecs import Codec
from nnet.io.spool import Spool
from nnet.io.tables import read_table
from nnet.io.tokens import Reader

logger = logging.getLogger(__name__)

_MOST_OPEN_FILES = 64
_IN_SPOOL = -1


class ExampleStore:
    """Binary examples in regular files stay there. Any others, such as a command's, are copied to a spool in `folder`.

    `structures` has a number for each example, and `layouts` and `firsts` an example of each of those structures.
    """

    def __init__(self, rspecifiers: Sequence[str], codec: Codec[Example], folder: str) -> None:
        self._rspecifiers, self._codec, self._spool = rspecifiers, record_codec(codec), Spool(folder)
        self._files, self._offsets, self._sizes, self._checksums = array("i"), array("q"), array("I"), array("I")
        self._table_starts: list[int] = []
        self._descriptors: dict[int, int] = {}
        self._reading = Lock()
        self.layouts: list[Layout] = []
        self.firsts: list[int] = []
        try:
            self._paths, self.structures = self._index()
        except BaseException:
            self.close()
            raise
        self.digest = hashlib.sha256(self._checksums).hexdigest()

    def _index(self) -> tuple[list[str], NDArray[np.int32]]:
        paths: dict[str, int] = {}
        known: dict[bytes, int] = {}
        structures = array("i")

        def note(reader: Reader) -> bool:
            layout, payloads = self._codec.read(reader)
            data = layout.template % payloads
            if reader.path and reader.buffer.endswith(data, 0, reader.position):
                self._files.append(paths.setdefault(reader.path, len(paths)))
                self._offsets.append(reader.offset - len(data))
            else:
                self._offsets.append(self._spool.append(data))
                self._files.append(_IN_SPOOL)
            self._sizes.append(len(data))
            self._checksums.append(zlib.crc32(data))
            if layout.structure not in known:
                known[layout.structure] = len(known)
                self.layouts.append(layout)
                self.firsts.append(len(structures))
            structures.append(known[layout.structure])
            return True

        for rspecifier in self._rspecifiers:
            self._table_starts.append(len(structures))
            if not sum(noted for _, noted in read_table(rspecifier, Codec(note, lambda _writer, _noted: None))):
                raise NnetError(f"{rspecifier}: there are no examples")
            logger.info("Found %d examples in %s", len(structures) - self._table_starts[-1], rspecifier)
        return list(paths), np.frombuffer(structures, np.int32)

    def read(self, numbers: Sequence[int]) -> list[Record]:
        with self._reading:
            data = b"".join(map(self._bytes, numbers))
            reader = Reader(io.BytesIO(data), binary=True)
            reader.fill(len(data))
            return [self._codec.read(reader) for _ in numbers]

    def describe(self, number: int) -> str:
        table = bisect_right(self._table_starts, number) - 1
        return f"{self._rspecifiers[table]}: example {number - self._table_starts[table] + 1}"

    def close(self) -> None:
        with self._reading:
            self._spool.close()
            while self._descriptors:
                os.close(self._descriptors.popitem()[1])

    def _bytes(self, number: int) -> bytes:
        file, offset, size = self._files[number], self._offsets[number], self._sizes[number]
        if file == _IN_SPOOL:
            return self._spool.read(offset, size)
        if file not in self._descriptors:
            if len(self._descriptors) == _MOST_OPEN_FILES:
                os.close(self._descriptors.popitem()[1])
            self._descriptors[file] = os.open(self._paths[file], os.O_RDONLY)
        data = os.pread(self._descriptors[file], size, offset)
        if zlib.crc32(data) != self._checksums[number]:
            raise NnetError(f"{self._paths[file]} has changed since the run began")
        return data
