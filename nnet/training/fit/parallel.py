"""Sharing a run among ranks. In a round, each trains on its share of some steps, and then their models are averaged."""

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import reduce
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from nnet.backends.base import Backend
from nnet.backends.team import Team
from nnet.compiler.lowering import lower
from nnet.data.epochs import Epochs
from nnet.errors import NnetError
from nnet.tensor.expression import Tensor, concatenate
from nnet.tensor.graph import Graph
from nnet.tensor.program import Buffer
from nnet.training.fit.folder import Checkpoint, Command
from nnet.training.fit.probe import Probe
from nnet.training.fit.progress import Scores
from nnet.training.fit.resumable import ESTIMATOR, STATISTIC, VELOCITY, Arrays, Tuning, counted_statistics, of_kind
from nnet.training.objectives import Score

T = TypeVar("T")

_EARLY_SHARE, _EARLY_MAX_CHANGE = 0.25, 0.5**0.5
_LOCAL_KINDS = (STATISTIC, VELOCITY, ESTIMATOR)
_RANK = "rank"  # In a checkpoint, `rank3:` comes before the keys of that rank's own arrays. Rank 0's have no prefix.


class Round(NamedTuple):
    """Minibatches are numbered within their epoch."""

    numbers: range
    share: Sequence[int]  # this rank's
    workers: int = 1  # the ranks whose models count
    counts: bool = True  # whether this is one of them


def deal(numbers: Iterable[int], costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Each rank's share, in order. The costliest goes first, always to the rank that has the least to do."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for number in sorted(numbers, key=lambda own: -costs[own]):
        load, rank = loads[0]
        shares[rank].append(number)
        heapq.heapreplace(loads, (load + max(costs[number], 1), rank))
    return list(map(sorted, shares))


def plan_rounds(costs: Sequence[int], start: int, length: int, team: Team) -> list[Round]:
    """The rest of an epoch. Rounds end at the multiples of `length`, wherever the run was taken up."""
    rounds = []
    for first, end in pairwise([start, *range(start - start % length + length, len(costs), length), len(costs)]):
        shares = deal(range(first, end), costs, team.size)
        rounds.append(Round(range(first, end), shares[team.rank], sum(map(bool, shares)), bool(shares[team.rank])))
    return rounds


def tuning_for(workers: int, done: float) -> Tuning:
    """As in Kaldi's scripts. Averaging divides a change by `workers`, and the rate makes up for that, except in l2.

    Early in the run that rate is often too much for one model, and max-change is tighter.
    """
    return Tuning(workers, 1 / workers, _EARLY_MAX_CHANGE if workers > 1 and done < _EARLY_SHARE else 1)


class Averager:
    """The parameters stay in the backend's memory, and travel as one array."""

    def __init__(self, parameters: Sequence[Buffer], backend: Backend, team: Team) -> None:
        self._backend, self._sum = backend, backend.connect(team)
        self._weight, self._flat = Buffer("weight", ()), Buffer("models", (sum(own.size for own in parameters),))
        packing, unpacking, start = Graph(backend.dtype), Graph(backend.dtype), 0
        weight = Tensor.read(packing, self._weight)
        concatenate([Tensor.read(packing, own).reshape(-1) * weight for own in parameters]).store(self._flat)
        for own in parameters:
            Tensor.read(unpacking, self._flat).slice(0, range(start, start + own.size)).reshape(*own.shape).store(own)
            start += own.size
        self._pack, self._unpack = lower(packing), lower(unpacking)

    def offer(self, weight: float) -> None:
        """This rank's part of the work, which can fail on its own."""
        self._backend.write(self._weight, weight)
        self._backend.run(self._pack)

    def average(self) -> None:
        """Straight after a `gather`, which shows that all ranks have made their offers."""
        self._sum(self._flat)
        self._backend.run(self._unpack)


def check_same_command(command: Command, team: Team) -> None:
    first, *others = team.gather(command)
    for rank, other in enumerate(others, start=1):
        if differences := other.differences(first):
            raise NnetError(f"rank {rank} was given another run than rank 0: {'; '.join(differences)}")


def map_shared(function: Callable[[Arrays], T], tasks: Mapping[int, Arrays], team: Team) -> dict[int, T]:
    """The ranks take the tasks in turn, and all get all results."""
    results = team.gather({key: function(tasks[key]) for key in list(tasks)[team.rank :: team.size]})
    return {key: own[key] for key in tasks for own in results if key in own}


def validate(
    probe: Probe, arrays: Arrays, dropout: Mapping[str, float], data: Epochs, team: Team
) -> tuple[Scores, Scores]:
    """The objectives and the accuracies. Each rank measures a share of the data."""
    probe.start(_pooled_statistics(arrays, team), dropout)
    share = deal(range(len(data)), data.costs(0, 0), team.size)[team.rank]
    with closing(data.minibatches(0, 0, share)) as minibatches:
        for minibatch in minibatches:
            probe.measure(minibatch)
    accuracies = {name: Score(right.sum(), total.sum()) for name, (right, total) in probe.class_weights.items()}
    return _total(team.gather(dict(probe.objectives))), _total(team.gather(accuracies))


def _total(parts: Sequence[Scores]) -> Scores:
    names = {name: None for own in parts for name in own}
    return {name: reduce(Score.plus, (own[name] for own in parts if name in own)) for name in names}


def _pooled_statistics(arrays: Arrays, team: Team) -> Arrays:
    """With each statistic as its mean over the ranks that have counted it."""
    everyones = team.gather(counted_statistics(arrays))
    keys = {key: None for own in everyones for key in own}
    return arrays | {key: np.mean([own[key] for own in everyones if key in own], axis=0) for key in keys}


def collect_arrays(arrays: Arrays, team: Team) -> Arrays:
    """Those of a checkpoint, for the leader."""
    others = team.collect({} if team.leads else _local(arrays))
    return arrays | {f"{_RANK}{rank}:{key}": array for rank, own in enumerate(others) for key, array in own.items()}


def distribute_checkpoint(checkpoint: Checkpoint | None, team: Team) -> Checkpoint | None:
    """From the leader's whole one. A rank that is new to the run starts as a copy of rank 0."""
    if checkpoint is None:
        return team.distribute([None] * team.size)
    first = {key: array for key, array in checkpoint.arrays.items() if not key.startswith(_RANK)}
    shared = {key: array for key, array in first.items() if key.partition(":")[0] not in _LOCAL_KINDS}

    def part(rank: int) -> Checkpoint:
        own = {key.partition(":")[2]: array for key, array in of_kind(checkpoint.arrays, f"{_RANK}{rank}").items()}
        return checkpoint._replace(arrays=shared | own if own else first)

    return team.distribute([part(rank) for rank in range(team.size)])


def _local(arrays: Arrays) -> Arrays:
    return {key: array for key, array in arrays.items() if key.partition(":")[0] in _LOCAL_KINDS}
