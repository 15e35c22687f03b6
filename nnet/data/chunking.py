"""Where the chunks of an utterance go."""

import logging
import random
from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnet.errors import NnetError

logger = logging.getLogger(__name__)

_COST_MARGIN = 1.9999  # Splits this close to the cheapest, in frames covered twice, are all equally good.


class Chunks(NamedTuple):
    firsts: NDArray[np.int64]
    sizes: list[int]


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

    def chunks(self, length: int) -> Chunks:
        """None if the utterance is shorter than every size."""
        step = self._subsampling  # Chunks start on output frames.
        if length < min(self._sizes, default=step):
            return Chunks(np.zeros(0, np.int64), [])
        if not self._sizes:
            return Chunks(np.zeros(1, np.int64), [length])
        sizes = self._choose_sizes(length)
        outputs = np.array(sizes) // step
        ends = (self._gaps(-(-length // step), outputs) + outputs).cumsum()
        return Chunks((ends - outputs) * step, sizes)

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

    def _gaps(self, length: int, sizes: NDArray[np.int64]) -> NDArray[np.int64]:
        """The gap before each chunk, which is negative for an overlap."""
        spare = length - int(sizes.sum())
        gaps = np.zeros(len(sizes) + 1, np.int64)
        if spare >= 0:  # Spread evenly, over both ends too.
            each, extra = divmod(spare, len(gaps))
            gaps[self._generator.sample(range(len(gaps)), extra)] = 1
            return gaps[:-1] + each
        shares = np.minimum(sizes[:-1], sizes[1:])
        gaps[1:-1] = -(-spare * shares // shares.sum())
        gaps[1 : 1 + gaps.sum() - spare] -= 1
        return gaps[:-1]
