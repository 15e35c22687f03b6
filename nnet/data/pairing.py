"""Examples made of whole matrices, one from each of several tables."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nnet.data.examples import Features, write_features
from nnet.data.indexes import MOST_ROWS, time_indexes
from nnet.data.records import Field, Form, Layouts, Record, payload_of, token_of
from nnet.data.sparse import decode_rows, read_encoded_rows, read_text_sparse
from nnet.errors import NnetError
from nnet.io.codecs import Codec, select_range
from nnet.io.tables import RandomAccessTable
from nnet.io.tokens import Reader, Writer

logger = logging.getLogger(__name__)


class Stored(NamedTuple):
    """A plain, compressed or sparse matrix in its binary form."""

    token: str
    shape: tuple[int, int]
    payload: bytes

    @classmethod
    def of(cls, features: Features) -> "Stored":
        rows, columns = features.shape
        if not (0 < rows <= MOST_ROWS and columns):
            raise NnetError(f"a matrix needs 1 to {MOST_ROWS} rows and some columns, and this is {rows} x {columns}")
        if isinstance(features, np.ndarray) and not np.isfinite(features).all():
            raise NnetError("the matrix holds NaN or infinity")
        return cls(token_of(features), (rows, columns), payload_of(features))

    @property
    def field(self) -> Field:
        return Field("", time_indexes(0, self.shape[0]), self.token, self.shape)


def _read(reader: Reader) -> Stored:
    if reader.binary and reader.skip(b"SM "):
        rows = reader.count()
        return reader.parsed(_class_label if rows == 1 else _checked_sparse, read_encoded_rows(reader, rows), rows)
    is_sparse = not reader.binary and reader.peek_word().startswith(b"rows=")
    return Stored.of(read_text_sparse(reader) if is_sparse else reader.stored_matrix())


def _checked_sparse(encoded: bytes, rows: int) -> Stored:
    return Stored("SM", decode_rows(encoded, rows).shape, encoded)


_class_label = lru_cache(4096)(_checked_sparse)  # A table of these repeats a few values.


def _select(stored: Stored, ranges: str) -> Stored:
    return Stored.of(select_range(stored.field.dense([stored.payload]), ranges))


def _write(writer: Writer, stored: Stored) -> None:
    write_features(writer, stored.field.features(stored.payload))


ANY_MATRIX: Codec[Stored] = Codec(_read, _write, _select)


def paired(
    name: str, entries: Iterable[tuple[str, Stored]], others: Mapping[str, RandomAccessTable[Stored]]
) -> Iterator[tuple[str, Record]]:
    """An example for each entry whose key is in all the other tables. Having made none is an error."""
    layouts = Layouts()
    made = skipped = 0
    for key, first in entries:
        forms, payloads = [Form(name, first.token, first.shape)], [first.payload]
        for other, table in others.items():
            if (stored := table.get(key)) is None:
                logger.warning("Skipping %s: it has no matrix for '%s'", key, other)
                skipped += 1
                break
            forms.append(Form(other, stored.token, stored.shape))
            payloads.append(stored.payload)
        else:
            made += 1
            yield key, (layouts.get(tuple(forms), payloads), tuple(payloads))
    if not made:
        raise NnetError(f"no example was made: {skipped} matrices were read for '{name}', and none could be used")
    logger.info("Made %d examples", made)
    if skipped:
        logger.warning("Skipped %d of %d keys", skipped, skipped + made)
