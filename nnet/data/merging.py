"""Merging examples of the same structure into minibatches."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import groupby
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from nnet.data.chain import ChainSupervision, decode_supervision, stacked_supervision
from nnet.data.examples import Example, ExampleIo, SparseMatrix
from nnet.data.indexes import Indexes
from nnet.data.records import CHAIN, Field, Layout, Record, all_at_once
from nnet.errors import NnetError
from nnet.io.compressed import compress as compress_matrix

logger = logging.getLogger(__name__)

_SIZES = r"[0-9]{1,9}(:[0-9]{1,9})?(,[0-9]{1,9}(:[0-9]{1,9})?)*"


class SizeRule:
    """The minibatch sizes allowed: `64`, `16:32,64`, or by example size as in `128=64:128,256/256=32:64`."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._ranges: dict[int, list[tuple[int, int]]] = {}
        rules = text.split("/") if "=" in text else [f"0={text}"]
        for rule in rules:
            if not re.fullmatch(rf"[0-9]{{1,9}}={_SIZES}", rule):
                raise NnetError(f"--minibatch-size={text} is not of a form such as 64, 1:32,64 or 128=64,32/256=1:32")
            example_size, sizes = rule.split("=")
            ranges = [(int(span.split(":")[0]), int(span.split(":")[-1])) for span in sizes.split(",")]
            if not all(0 < low <= high for low, high in ranges):
                raise NnetError(f"--minibatch-size={text} has a size of 0 or a range that runs backwards")
            self._ranges[int(example_size)] = ranges
        if len(self._ranges) < len(rules):
            raise NnetError(f"--minibatch-size={text} has two rules for one example size")

    def largest(self, example_size: int, available: int = 2**31) -> int:
        """The largest size, up to `available`, that the nearest rule allows; 0 if there is none."""
        nearest = min(self._ranges, key=lambda size: abs(size - example_size))
        return max((min(high, available) for low, high in self._ranges[nearest] if low <= available), default=0)


class Merger:
    """Makes minibatches of the largest size allowed, then smaller ones from what is left at the end."""

    def __init__(self, rule: SizeRule, compress: bool = False) -> None:
        self._rule = rule
        self._compress = compress
        self._written: Counter[tuple[int, int]] = Counter()  # by example size and minibatch size
        self._dropped: Counter[int] = Counter()  # by example size

    def minibatches(self, entries: Iterable[tuple[str, Record]]) -> Iterator[tuple[str, Example]]:
        for number, group in enumerate(self._groups(entries)):
            self._written[group[0][1][0].rows, len(group)] += 1
            yield f"merged-{number}-{len(group)}", self._merge(group)

    def report(self) -> None:
        """Log what was done. Having made nothing is an error."""
        dropped = self._dropped.total()
        merged = sum(size * count for (_, size), count in self._written.items())
        if not merged:
            reason = f"--minibatch-size={self._rule.text} drops all {dropped}" if dropped else "there are no"
            raise NnetError(f"no minibatch was made: {reason} examples")
        sizes = ", ".join(f"{count} of {size} x {rows} rows" for (rows, size), count in sorted(self._written.items()))
        logger.info("Merged %d examples into %d minibatches: %s", merged, self._written.total(), sizes)
        if dropped:
            logger.warning(
                "Dropped %d of %d examples, which fill no size allowed by --minibatch-size=%s (1:N drops none)",
                *(dropped, dropped + merged, self._rule.text),
            )

    def _groups(self, entries: Iterable[tuple[str, Record]]) -> Iterator[list[tuple[str, Record]]]:
        waiting: dict[bytes, tuple[int, list[tuple[str, Record]]]] = {}  # structure -> full size, and its examples
        for entry in entries:
            layout = entry[1][0]
            if layout.structure not in waiting:
                waiting[layout.structure] = self._rule.largest(layout.rows), []
            full_size, group = waiting[layout.structure]
            group.append(entry)
            if len(group) == full_size:
                del waiting[layout.structure]
                yield group
        for _, group in waiting.values():
            rows = group[0][1][0].rows
            while size := self._rule.largest(rows, len(group)):
                yield group[:size]
                del group[:size]
            self._dropped[rows] += len(group)

    def _merge(self, group: list[tuple[str, Record]]) -> Example:
        keys, records = zip(*group, strict=True)
        return all_at_once(partial(merge, compress=self._compress), keys, records)


def merge(records: Sequence[Record], compress: bool = False) -> Example:
    """One example holding all of these, which have the same structure. Its matrices are sorted by name."""
    first = records[0][0]
    io = []
    for place, indexes in enumerate(_merged_indexes(first, len(records))):
        stacked = stacked_features(records, place)
        features = compress_matrix(stacked) if compress and isinstance(stacked, np.ndarray) else stacked
        io.append(ExampleIo(first.fields[place].name, indexes, features))
    return Example(
        sorted(io, key=lambda part: (1, "") if isinstance(part.features, ChainSupervision) else (0, part.name))
    )


def stacked_features(records: Sequence[Record], place: int) -> SparseMatrix | ChainSupervision | NDArray[np.float32]:
    """The rows of one input or output of examples that have the same structure."""
    if (field := records[0][0].fields[place]).token == CHAIN:
        return stacked_supervision(decode_supervision([payloads[place] for _, payloads in records], field.shape[0]))
    # They may still be stored differently. Each run of one layout is decoded at once.
    runs: list[tuple[Field, list[bytes]]] = [
        (layout.fields[place], [payloads[place] for _, payloads in run])
        for layout, run in groupby(records, itemgetter(0))
    ]
    if all(field.token == "SM" for field, _ in runs):
        return runs[0][0].sparse([payload for _, payloads in runs for payload in payloads])
    blocks = [field.dense(payloads) for field, payloads in runs]
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


@lru_cache(64)
def _merged_indexes(layout: Layout, count: int) -> list[Indexes]:
    sequences = 1 + max(0, int(layout.fields[0].indexes[:, 0].max()))  # Above 1 for examples merged before.
    shifts = np.zeros((count, 1, 3), np.int32)
    shifts[:, 0, 0] = sequences * np.arange(count)
    merged = []
    for field in layout.fields:
        indexes = (field.indexes + shifts).reshape(-1, 3)
        if field.token == CHAIN:
            indexes = indexes[np.argsort(indexes[:, 1], kind="stable")]
        indexes.flags.writeable = False
        merged.append(indexes)
    return merged
