"""Copying examples to one or more tables, with changes on the way."""

import logging
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from nnet.data.editing import Relabeller, Trim, Trimmer, apply_trims, weight_output
from nnet.data.records import Record
from nnet.errors import NnetError, located
from nnet.io.tables import RandomAccessTable, TableWriter

logger = logging.getLogger(__name__)

_TRIMMED_AT_ONCE = 256

_Copy = tuple[str, Record, str | None]  # a key, its example, and the new name of its output


@dataclass
class Copier:
    generator: random.Random
    relabeller: Relabeller
    keep_proportion: float = 1.0
    to_random_output: bool = False
    trimmer: Trimmer | None = None
    weights: RandomAccessTable[float] | None = None
    output_names: RandomAccessTable[str] | None = None
    _read: int = field(default=0, init=False)
    _skipped: int = field(default=0, init=False)

    def copy(self, entries: Iterable[tuple[str, Record]], writers: Sequence[TableWriter[Record]]) -> None:
        """Deal the examples to the writers. Writing nothing is an error."""
        copies = self._weighted_copies(entries)
        written = 0
        for key, record, name in _trimmed(copies, self.trimmer) if self.trimmer else copies:
            try:
                relabelled = self.relabeller.apply(record, name)
            except NnetError as error:
                raise NnetError(f"key '{key}': {error}") from None
            turn = self.generator.randrange(len(writers)) if self.to_random_output else written % len(writers)
            writers[turn].write(key, relabelled)
            written += 1
        if not written:
            raise NnetError(f"no example was written, of {self._read} read")
        logger.info("Read %d examples and wrote %d", self._read, written)
        if self._skipped:
            logger.warning("Skipped %d examples that have no weight or no output name", self._skipped)

    def _weighted_copies(self, entries: Iterable[tuple[str, Record]]) -> Iterator[_Copy]:
        chance, certain = math.modf(self.keep_proportion)
        for key, record in entries:
            self._read += 1
            weight = 1.0 if self.weights is None else self.weights.get(key)
            name = None if self.output_names is None else self.output_names.get(key)
            if weight is None or (name is None and self.output_names is not None):
                logger.warning("Skipping example %s: it has no %s", key, "weight" if weight is None else "output name")
                self._skipped += 1
                continue
            if weight != 1.0:
                with located(f"key '{key}'"):
                    record = weight_output(record, weight)
            for _ in range(int(certain) + (chance > 0 and self.generator.random() < chance)):
                yield key, record, name


def _trimmed(copies: Iterator[_Copy], trimmer: Trimmer) -> Iterator[_Copy]:
    while batch := list(islice(copies, _TRIMMED_AT_ONCE)):
        kept: list[tuple[_Copy, Trim]] = []
        for copy in batch:
            with located(f"key '{copy[0]}'"):
                if trim := trimmer.choose(copy[1]):
                    kept.append((copy, trim))
        with located(f"keys '{batch[0][0]}' to '{batch[-1][0]}'"):
            records = apply_trims([(record, trim) for (_, record, _), trim in kept])
        for ((key, _, name), _), record in zip(kept, records, strict=True):
            yield key, record, name
