"""Chain supervision as arcs that are sorted by frame and sequence, so that all sequences can be stepped together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnet.errors import NnetError
from nnet.io.fst import Arcs, Fst, Integers, Reals, arcs_of


class Moves(NamedTuple):
    """Arcs, each in a cell: `frame * sequences + sequence`, or only its sequence if it can be taken at any frame."""

    cells: Integers
    places: Integers  # 0, 1, ... among the arcs of a cell
    sources: Integers
    targets: Integers
    columns: Integers
    costs: Reals


class Trellis(NamedTuple):
    """Each sequence starts in its state 0. With `layers` above 1, states are numbered afresh at every frame."""

    layers: int
    moves: Moves
    final_costs: Reals  # [sequences, most states]

    @property
    def most_arcs(self) -> int:
        return int(self.moves.places.max()) + 1

    @property
    def most_states(self) -> int:
        return int(self.final_costs.shape[1])


def trellis_of(fsts: Sequence[Fst], is_end_to_end: bool, frames: int, sequences: int, columns: int) -> Trellis:
    arcs, firsts = _checked_arcs(fsts)
    if arcs.labels.min() < 1 or arcs.labels.max() > columns:
        label = arcs.labels[(arcs.labels < 1) | (arcs.labels > columns)][0]
        # nnet3-chain-get-egs writes a chunk whose normalization has failed, with such arcs.
        hint = ". If its normalization failed, nnet3-chain-normalize-egs would leave it out" if label == 0 else ""
        raise NnetError(f"the supervision has the label {label}, outside the range 1 to {columns}{hint}")
    owners = np.repeat(np.arange(len(fsts)), np.diff(firsts))
    if not is_end_to_end:
        return _layered(arcs, firsts, owners, frames, sequences)
    numbers, cells = np.arange(len(owners)) - firsts[owners], owners[arcs.sources]
    final_costs = np.full((sequences, numbers.max() + 1), np.inf, np.float32)
    final_costs[owners, numbers] = arcs.final_costs
    moves = Moves(cells, _places(cells), numbers[arcs.sources], numbers[arcs.targets], arcs.labels - 1, arcs.costs)
    return Trellis(1, moves, final_costs)


def _layered(arcs: Arcs, firsts: Integers, owners: Integers, frames: int, sequences: int) -> Trellis:
    """An FST that runs through several sequences is cut where they meet, which undoes `concatenated`."""
    sources, targets, labels, costs, ending = arcs
    depths = _depths(arcs, firsts)
    lengths = np.maximum.reduceat(depths, firsts[:-1])
    is_early = depths != lengths[owners]
    if (lengths % frames).any() or lengths.sum() != frames * sequences or (ending[is_early] != np.inf).any():
        raise NnetError(f"the paths of the supervision do not all have {sequences} x {frames} frames")
    times = depths + (np.cumsum(lengths) - lengths)[owners]
    numbers = _places(times + owners)
    is_last = (depths % frames == 0) & (depths > 0)

    # The last states of a sequence all have the first arcs of the next, with their own final cost added to each.
    # The arcs of one of them are kept, and the others keep how much more theirs cost.
    leaving = np.flatnonzero(is_last[sources])
    least = np.full(len(times), np.inf, np.float32)
    np.minimum.at(least, sources[leaving], costs[leaving])
    joints = np.flatnonzero(is_last & is_early)
    leaders = joints[numbers[joints] == 0]
    leaders = leaders[np.searchsorted(times[leaders], times[joints])]
    signatures = np.bincount(sources[leaving], targets[leaving] * labels[leaving], len(times))
    if (signatures[joints] != signatures[leaders]).any() or not np.isfinite(least[joints]).all():
        raise NnetError("the supervision cannot be cut into sequences: their last states have different arcs")
    ending = ending.copy()
    ending[joints] = least[joints] - least[leaders]
    final_costs = np.full((sequences, numbers.max() + 1), np.inf, np.float32)
    final_costs[times[is_last] // frames - 1, numbers[is_last]] = ending[is_last]

    kept = (~is_last | (numbers == 0))[sources]
    sources, targets = sources[kept], targets[kept]
    cells = (times % frames * sequences + times // frames)[sources]
    moves = Moves(cells, _places(times[sources]), numbers[sources], numbers[targets], labels[kept] - 1, costs[kept])
    return Trellis(frames, moves, final_costs)


def concatenated(fsts: Sequence[Fst]) -> Fst:
    """One FST that runs through these in turn. Each final state takes over the arcs of the next start state."""
    (sources, targets, labels, costs, final_costs), firsts = _checked_arcs(fsts)
    is_dropped = np.zeros(len(final_costs), bool)
    is_dropped[firsts[1:-1]] = True
    finals = np.flatnonzero(final_costs[: firsts[-2]] != np.inf)
    following = firsts[np.searchsorted(firsts, finals, side="right")]
    low, high = np.searchsorted(sources, following), np.searchsorted(sources, following + 1)
    joints = np.repeat(finals, high - low)
    kept = np.flatnonzero(~is_dropped[sources])
    chosen = np.concatenate([kept, np.repeat(low, high - low) + _places(joints)])
    numbers = np.cumsum(~is_dropped) - 1
    costs = costs[chosen]
    costs[len(kept) :] += final_costs[joints]
    final_costs[finals] = np.inf
    sources = np.concatenate([sources[kept], joints])
    return Arcs(numbers[sources], numbers[targets[chosen]], labels[chosen], costs, final_costs[~is_dropped]).packed()


def _checked_arcs(fsts: Sequence[Fst]) -> tuple[Arcs, Integers]:
    arcs, firsts = arcs_of(fsts)
    if any(fst.start for fst in fsts) or not np.isin(firsts[:-1], arcs.sources).all():
        raise NnetError("the supervision must start in state 0, and have an arc from it")
    return arcs, firsts


def _depths(arcs: Arcs, firsts: Integers) -> Integers:
    """The length of the paths to each state. Each round doubles the distance to the ancestor that a state knows."""
    ancestors = np.arange(len(arcs.final_costs))
    ancestors[arcs.targets] = arcs.sources
    depths: Integers = (ancestors != np.arange(len(ancestors))).astype(np.int64)
    for _ in range(int(np.diff(firsts).max()).bit_length()):
        depths += depths[ancestors]
        ancestors = ancestors[ancestors]
    drops = np.flatnonzero(np.diff(depths, prepend=1) < 0)
    is_sorted = np.array_equal(drops, firsts[:-1]) and np.array_equal(np.flatnonzero(depths == 0), drops)
    if not is_sorted or (depths[arcs.targets] != depths[arcs.sources] + 1).any():
        raise NnetError("in constrained supervision each state must belong to one frame, and they must be in order")
    return depths


def _places(groups: Integers) -> Integers:
    """Counts from 0 in each run of equal numbers."""
    numbers = np.arange(len(groups))
    starts = np.maximum.accumulate(np.where(np.diff(groups, prepend=-1) != 0, numbers, 0))
    return numbers - starts
