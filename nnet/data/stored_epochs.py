"""Epochs over tables of examples: shuffled, merged, and for chain examples shifted in time."""

from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from nnet.data.chain import ChainSupervision
from nnet.data.epochs import Batching, Minibatch, Numbers
from nnet.data.examples import Example, ExampleIo, SparseMatrix
from nnet.data.merging import SizeRule, merge
from nnet.data.records import CHAIN, Layout
from nnet.data.store import ExampleStore
from nnet.errors import NnetError, located
from nnet.io.background import in_background
from nnet.model.frame_keys import lookup, pack


class StoredEpochs:
    """`weighted` names the outputs if their targets are weights, so that a row of zeros has no effect."""

    def __init__(
        self, name: str, store: ExampleStore, rule: SizeRule, weighted: Collection[str], shuffle: bool, shifts: bool
    ) -> None:
        self.name, self.digest, self._store, self._weighted = name, store.digest, store, weighted
        largest = [max(1, rule.largest(layout.rows) // _sequences(layout)) for layout in store.layouts]
        self._batching = Batching(store.structures, largest, shuffle, pads=bool(weighted))
        self._shifted_rows = [_shifted_rows(layout) if shifts else {} for layout in store.layouts]

    def __len__(self) -> int:
        return len(self._batching)

    def minibatches(
        self, seed: int, epoch: int, numbers: Sequence[int] | None = None
    ) -> Generator[Minibatch, None, None]:
        return in_background(self._minibatch(*group, epoch) for group in self._batching.groups(seed, epoch, numbers))

    def costs(self, seed: int, epoch: int) -> list[int]:
        return self._batching.costs(seed, epoch, [layout.rows for layout in self._store.layouts])

    def samples(self) -> Iterator[Minibatch]:
        return (self._minibatch(np.array([number]), 1, 0) for number in self._store.firsts)

    def close(self) -> None:
        self._store.close()

    def _minibatch(self, numbers: Numbers, counted: int, epoch: int) -> Minibatch:
        try:
            return Minibatch(self._prepared(numbers, counted, epoch), partial(self._origin, numbers.tolist()))
        except NnetError:
            for number in numbers.tolist():
                with located(self._store.describe(number)):
                    self._prepared(np.array([number]), 1, epoch)
            raise

    def _prepared(self, numbers: Numbers, counted: int, epoch: int) -> Example:
        shifted_rows, io = self._shifted_rows[self._store.structures[numbers[0]]], []
        for part in self._merged(numbers.tolist()).io:
            if (choices := shifted_rows.get(part.name)) is not None and isinstance(part.features, np.ndarray):
                # Each example takes each shift in turn, and a minibatch has a mixture of them.
                rows = choices[(numbers + epoch) % len(choices)] + choices.shape[1] * np.arange(len(numbers))[:, None]
                part = replace(part, features=part.features[rows.ravel()])
            if part.name in self._weighted and counted < len(numbers):
                part = _weighted(part, (np.arange(len(numbers)) < counted).astype(np.float32))
            if isinstance(part.features, ChainSupervision):
                _ = part.features.trellis  # which is kept, and so made in the background
            io.append(part)
        return Example(io)

    def _merged(self, numbers: list[int]) -> Example:
        return merge(self._store.read(numbers))

    def _origin(self, numbers: list[int]) -> str:
        """The example with the most extreme value, since that is the likeliest cause of trouble."""

        def extreme(number: int) -> float:
            matrices = [part.features for part in self._merged([number]).io if isinstance(part.features, np.ndarray)]
            return max((float(np.nan_to_num(np.abs(own), nan=np.inf).max()) for own in matrices), default=0)

        return self._store.describe(max(numbers, key=extreme)) + f" and {len(numbers) - 1} others" * (len(numbers) > 1)


def _sequences(layout: Layout) -> int:
    return 1 + max(0, int(layout.fields[0].indexes[:, 0].max()))


def _shifted_rows(layout: Layout) -> dict[str, Numbers]:
    """By input, [shifts, rows]: which row to put in each place, for each shift within a frame of the chain output.

    Moving the rows leaves the indexes alone, so all shifts share a program. The first or last row is repeated.
    """
    steps = [np.diff(field.indexes[:, 1]).max(initial=1) for field in layout.fields if field.token == CHAIN]
    step, rows = int(min(steps, default=1)), {}
    for field in layout.fields:
        if step > 1 and field.token != CHAIN and field.name != "ivector":
            n, t, x = field.indexes.T.astype(np.int64)
            order = np.argsort(keys := pack(t, x, n))
            wanted = np.clip(t - np.arange(-(step // 2), step - step // 2)[:, None], t.min(), t.max())
            found = lookup(keys[order], pack(wanted, x, n))
            rows[field.name] = np.where(found < 0, np.arange(len(t)), order[found])
    return rows


def _weighted(part: ExampleIo, weights: NDArray[np.float32]) -> ExampleIo:
    """`weights` has one for each example that was merged."""
    targets = part.features
    if isinstance(targets, ChainSupervision):
        by_sequence = weights.repeat(targets.sequences // len(weights))
        return replace(part, features=replace(targets, weights=targets.weights * by_sequence))
    by_row = weights.repeat(len(targets) // len(weights))
    scaled = targets.scaled(by_row) if isinstance(targets, SparseMatrix) else part.dense() * by_row[:, None]
    return replace(part, features=scaled)
