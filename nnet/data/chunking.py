"""Where the chunks of an utterance go."""

import logging
import random
from collections.abc import Sequence
from itertools import accumulate, combinations_with_replacement, pairwise
from typing import NamedTuple

from nnet.errors import NnetError

logger = logging.getLogger(__name__)

_COST_MARGIN = 1.9999  # Splits this close to the cheapest, in frames covered twice, are all equally good.


class Chunk(NamedTuple):
    first: int
    frames: int


class Splitter:
    """Covers an utterance with chunks of the first size, and at most two of the other sizes.

    Chunks overlap or leave gaps where the sizes do not add up. With no sizes, an utterance is one chunk.
    """

    def __init__(self, sizes: Sequence[int], overlap: int, subsampling: int, generator: random.Random) -> None:
        self._sizes = [-(-size // subsampling) * subsampling for size in sizes]
        if self._sizes != list(sizes):
            logger.info("Rounded --num-frames up to multiples of %d: %s", subsampling, ",".join(map(str, self._sizes)))
        if sizes and overlap >= self._sizes[0]:
            raise NnetError(f"--num-frames-overlap={overlap} must be less than --num-frames={self._sizes[0]}")
        self._overlap = overlap
        self._subsampling = subsampling
        self._generator = generator
        # A longer utterance is one of at most this length, after some chunks of the first size.
        self._longest = 2 * max(self._sizes) + self._sizes[0] if sizes else 0
        self._best: dict[int, list[tuple[int, ...]]] = {}

    def chunks(self, length: int) -> list[Chunk]:
        """None if the utterance is shorter than every size."""
        if not self._sizes:
            return [Chunk(0, length)] if length >= self._subsampling else []
        if length < min(self._sizes):
            return []
        sizes = self._choose_sizes(length)
        step = self._subsampling  # Chunks start on output frames.
        gaps = self._gaps(-(-length // step), [size // step for size in sizes])
        ends = accumulate(gap * step + size for gap, size in zip(gaps, sizes, strict=True))
        return [Chunk(end - size, size) for end, size in zip(ends, sizes, strict=True)]

    def _choose_sizes(self, length: int) -> list[int]:
        advance = self._sizes[0] - self._overlap
        repeats = max(0, -((self._longest - length) // advance))
        rest = length - repeats * advance
        if rest not in self._best:
            self._best[rest] = self._best_splits(rest)
        sizes = [*self._generator.choice(self._best[rest]), *[self._sizes[0]] * repeats]
        return sorted(sizes, reverse=self._generator.random() < 0.5)

    def _best_splits(self, length: int) -> list[tuple[int, ...]]:
        """A frame left out costs twice as much as a frame covered twice."""
        primary, *others = self._sizes
        costs = {}
        for count in range(3):
            for split in combinations_with_replacement(sorted(others), count):
                while (duration := self._duration(split)) <= self._longest + primary:
                    if split and split[-1] <= length:
                        costs[split] = max(duration - length, 2 * (length - duration))
                    split = tuple(sorted((*split, primary)))
        cheapest = min(costs.values())
        return sorted(split for split, cost in costs.items() if cost < cheapest + _COST_MARGIN)

    def _duration(self, split: tuple[int, ...]) -> float:
        """The frames that sorted sizes cover when neighbours overlap in the proportion asked for."""
        return sum(split) - self._overlap * sum(split[:-1]) / self._sizes[0]

    def _gaps(self, length: int, sizes: list[int]) -> list[int]:
        """The gap before each chunk, which is negative for an overlap."""
        spare = length - sum(sizes)
        if spare >= 0:  # Spread evenly, over both ends too.
            each, extra = divmod(spare, len(sizes) + 1)
            gaps = [each + (place < extra) for place in range(len(sizes) + 1)]
            self._generator.shuffle(gaps)
            return gaps[:-1]
        shares = [min(neighbours) for neighbours in pairwise(sizes)]
        total = sum(shares)
        overlaps = [-spare * share // total for share in shares]
        extra = -spare - sum(overlaps)
        return [0] + [-overlap - (place < extra) for place, overlap in enumerate(overlaps)]
