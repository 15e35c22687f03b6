"""The minibatches of an epoch. They depend only on the seed and the epoch, so a run can go on from any of them."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from nnet.data.examples import Example
from nnet.errors import NnetError

Numbers = NDArray[np.int64]


class Minibatch(NamedTuple):
    example: Example
    origin: Callable[[], str]  # for messages; it may be slow

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Like `located`."""
        try:
            yield
        except NnetError as error:
            raise type(error)(f"{self.origin()}: {error}") from None


class Epochs(Protocol):
    """Data that can be gone through any number of times. `digest` stands for its content."""

    name: str
    digest: str

    def __len__(self) -> int:
        """Minibatches in an epoch."""

    def minibatches(
        self, seed: int, epoch: int, numbers: Sequence[int] | None = None
    ) -> Generator[Minibatch, None, None]:
        """Those with these numbers, or all. The others are not read."""

    def costs(self, seed: int, epoch: int) -> list[int]:
        """For each minibatch, a number that is in proportion to the work that it takes."""

    def samples(self) -> Iterator[Minibatch]:
        """A small one of each structure."""

    def close(self) -> None: ...


class Batching:
    """Deals out examples so that those of one structure fill minibatches of one size, since each size is a program.

    That size is the smallest that needs no more minibatches than `largest` would. If `pads`, the last minibatch is
    filled up with repeats, which must be given no weight.
    """

    def __init__(self, structures: NDArray[np.int32], largest: Sequence[int], shuffle: bool, pads: bool) -> None:
        self._structures, self._shuffle, self._pads = structures, shuffle, pads
        counts = np.bincount(structures)
        batches = -(-counts // np.array(largest))
        self._sizes, self._ends = -(-counts // batches), counts.cumsum()
        self._firsts = self._ends - counts
        # For each minibatch: its structure, and where it starts once the examples are sorted by structure.
        self._owners = owners = np.repeat(np.arange(len(counts)), batches)
        places = np.arange(len(owners)) - (batches.cumsum() - batches)[owners]
        self._starts = self._firsts[owners] + places * self._sizes[owners]

    def __len__(self) -> int:
        return len(self._owners)

    def groups(self, seed: int, epoch: int, chosen: Sequence[int] | None = None) -> Iterator[tuple[Numbers, int]]:
        """The examples of each minibatch, or of the chosen ones, and how many of them are not repeats."""
        order, turns = self._shuffled(seed, epoch)
        for turn in turns if chosen is None else turns[list(chosen)]:
            owner, first = self._owners[turn], self._starts[turn]
            numbers = order[first : min(first + self._sizes[owner], self._ends[owner])]
            repeats = order[self._firsts[owner] :][: (self._sizes[owner] - len(numbers)) * self._pads]
            yield np.concatenate([numbers, repeats]), len(numbers)

    def costs(self, seed: int, epoch: int, rows: Sequence[int]) -> list[int]:
        """The rows of each minibatch, from those of an example of each structure."""
        costs: list[int] = (self._sizes * rows)[self._owners[self._shuffled(seed, epoch)[1]]].tolist()
        return costs

    def _shuffled(self, seed: int, epoch: int) -> tuple[Numbers, Numbers]:
        """The examples, sorted by structure, and the order of the minibatches."""
        count, random = len(self._structures), np.random.default_rng([seed % 2**32, epoch])
        order = random.permutation(count) if self._shuffle else np.arange(count)
        if len(self._sizes) > 1:
            order = order[np.argsort(self._structures[order], kind="stable")]
        return order, random.permutation(len(self)) if self._shuffle else np.argsort(order[self._starts])
