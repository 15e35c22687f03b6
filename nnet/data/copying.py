"""Copying examples to one or more tables, with changes on the way."""

import logging
import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nnet.data.editing import Relabeller, Trimmer, weight_output
from nnet.data.records import Record, pack, unpack
from nnet.errors import NnetError
from nnet.io.tables import RandomAccessTable, TableWriter

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Copier:
    generator: random.Random
    relabeller: Relabeller
    keep_proportion: float = 1.0
    to_random_output: bool = False
    trimmer: Trimmer | None = None
    weights: RandomAccessTable[float] | None = None
    output_names: RandomAccessTable[str] | None = None

    def copy(self, entries: Iterable[tuple[str, Record]], writers: Sequence[TableWriter[Record]]) -> None:
        """Deal the examples to the writers. Writing nothing is an error."""
        read = written = skipped = 0
        chance, certain = math.modf(self.keep_proportion)
        for key, record in entries:
            read += 1
            copies = int(certain) + (chance > 0 and self.generator.random() < chance)
            weight = 1.0 if self.weights is None else self.weights.get(key)
            name = None if self.output_names is None else self.output_names.get(key)
            if weight is None or (name is None and self.output_names is not None):
                logger.warning("Skipping example %s: it has no %s", key, "weight" if weight is None else "output name")
                skipped += 1
                continue
            try:
                changed = [self._change(record, weight, name) for _ in range(copies)]
            except NnetError as error:
                raise NnetError(f"key '{key}': {error}") from None
            for copy in filter(None, changed):
                turn = self.generator.randrange(len(writers)) if self.to_random_output else written % len(writers)
                writers[turn].write(key, copy)
                written += 1
        summary = f"read {read} examples, wrote {written}, and skipped {skipped} for a missing weight or name"
        if not written:
            raise NnetError(f"nothing was copied: {summary}")
        logger.info("%s", summary.capitalize())

    def _change(self, record: Record, weight: float, output_name: str | None) -> Record | None:
        if self.trimmer is not None or weight != 1.0:
            example = unpack(record) if weight == 1.0 else weight_output(unpack(record), weight)
            trimmed = example if self.trimmer is None else self.trimmer.trim(example)
            if trimmed is None:
                return None
            record = pack(trimmed)
        return self.relabeller.apply(record, output_name)
