"""The two likelihoods of the chain objective. Only the forward recursions are written: posteriors are derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnet.backends.base import Backend
from nnet.data.trellis import Trellis
from nnet.errors import NnetError, located
from nnet.io.files import input_name
from nnet.io.fst import Arcs, arcs_of, read_fst_file
from nnet.tensor.expression import Tensor, differentiate
from nnet.tensor.graph import Graph
from nnet.tensor.indexing import Picked, SparseForm, indexed_max, indexed_sum, take
from nnet.tensor.operations import Array
from nnet.tensor.program import Buffer
from nnet.tensor.scan import Scan
from nnet.tensor.sizes import power_of_two

OUTPUT_LIMIT = 30.0  # The denominator clamps outputs to this size, so that their exponentials fit single precision.
# The log of a probability of 0. It is finite so that differences are never NaN, and absorbs whatever is added to it.
IMPOSSIBLE = -1e30
_SETTLING_FRAMES = 100
_LEAST_CAPACITY = 8


class Likelihood(NamedTuple):
    log: Tensor  # [1, sequences, 1]
    posteriors: Callable[[], Tensor]  # Adds the backward recursion. The result has the shape of the scores.


class Denominator:
    """The graph of all label sequences, shared by every sequence of every minibatch."""

    def __init__(self, arcs: Arcs, start: int, name: str = "the denominator graph") -> None:
        if not len(arcs.labels) or arcs.labels.min() < 1:
            raise NnetError("a denominator graph must have arcs, and none with the label 0")
        self.name, self.columns = name, int(arcs.labels.max())
        with np.errstate(all="ignore"):
            probabilities = np.exp(-arcs.costs.astype(np.float64))
            self.initial = _average_occupancy(arcs, probabilities, start)
        if not np.isfinite(self.initial).all():
            raise NnetError(f"a denominator graph must have finite probabilities, and paths of {_SETTLING_FRAMES} arcs")
        sizes = [len(self.initial), len(self.initial), self.columns]
        self._form = SparseForm([arcs.sources, arcs.targets, arcs.labels - 1], sizes, probabilities)

    @classmethod
    def read(cls, rxfilename: str) -> "Denominator":
        fst, name = read_fst_file(rxfilename), input_name(rxfilename)
        with located(name):
            return cls(arcs_of([fst])[0], fst.start, name)

    def likelihood(self, output: Tensor, leak: float) -> Likelihood:
        """`output` is [frames, sequences, columns]. Any state may be the first or the last.

        Around each frame, a further share `leak` of the probability starts afresh.
        """
        frames, sequences, columns = output.shape
        # Sequences are the last axis, so an arc is a few vector operations. Row 0 is the time before the first frame.
        shape, later = (frames + 1, 1, len(self.initial), sequences), range(1, frames + 1)
        scores = output.detach().slice(2, range(self.columns)).reshape(frames, 1, sequences, -1).transpose(0, 1, 3, 2)
        emitted = scores.maximum(-OUTPUT_LIMIT).minimum(OUTPUT_LIMIT).exp()
        padded = _tracked(emitted.embed((frames + 1, *emitted.shape[1:]), (later, *map(range, emitted.shape[1:]))))
        initial = output.constant(self.initial.reshape(1, 1, -1, 1))
        is_first, is_last = (output.constant(_only_at(frame, frames + 1)) for frame in (0, frames))

        scan = Scan(output.graph, frames + 1, is_reversed=False, tracked=True)
        arrived = self._form.contract(scan.delayed("alpha", shape, 1), None, padded)
        mass = arrived.sum(2) + is_first
        scale = 1 / mass.detach()  # Any factor would do, so no gradient flows through it.
        alpha = arrived * scale + initial * (mass * scale * leak + is_first)
        scan.close({"alpha": alpha})

        def posteriors() -> Tensor:
            # The last alpha sums to 1 + leak, which makes this the gradient of the log of its sum.
            slopes = differentiate([(alpha, is_last / (1 + leak))])[padded]
            found = (slopes * padded.detach()).slice(0, later).transpose(0, 3, 2, 1).reshape(frames, sequences, -1)
            return found.embed(output.shape, tuple(map(range, found.shape))) if self.columns < columns else found

        return Likelihood(mass.detach().log().sum(0).reshape(1, sequences, 1) + float(np.log1p(leak)), posteriors)


def _average_occupancy(arcs: Arcs, probabilities: Array, start: int) -> Array:
    """Where a random walk from the start state spends its first frames."""
    states = len(arcs.final_costs)
    leaving = np.bincount(arcs.sources, probabilities, states) + np.exp(-arcs.final_costs.astype(np.float64))
    shares = probabilities / leaving[arcs.sources]
    present, total = (np.arange(states) == start).astype(np.float64), np.zeros(states)
    for _ in range(_SETTLING_FRAMES):
        total += present / present.sum()
        present = np.bincount(arcs.targets, present[arcs.sources] * shares, states) / present.sum()
    return total / _SETTLING_FRAMES


class Capacity(NamedTuple):
    """The sizes that a numerator's tables are padded to. Padding changes no bit of the result."""

    layers: int
    arcs: int
    states: int

    @classmethod
    def of(cls, trellis: Trellis) -> "Capacity":
        """With room to spare, and in coarse steps, since each capacity is another program to compile."""
        sizes = (trellis.most_arcs, trellis.most_states)
        return cls(trellis.layers, *(max(_LEAST_CAPACITY, power_of_two(size + size // 4 + 1)) for size in sizes))

    def holds(self, trellis: Trellis) -> bool:
        return trellis.layers == self.layers and trellis.most_arcs <= self.arcs and trellis.most_states <= self.states


class Numerator:
    """The variables that take the graphs of one minibatch. It works with logs, since probabilities would underflow."""

    def __init__(self, name: str, frames: int, sequences: int, capacity: Capacity) -> None:
        self.capacity, self._frames = capacity, frames
        shape = (capacity.layers, sequences, capacity.arcs, 1)
        self._tables = {part: Buffer(f"{name}.{part}", shape) for part in ("sources", "targets", "columns", "costs")}
        self._final_costs = Buffer(f"{name}.final_costs", (1, sequences, capacity.states, 1))

    def write(self, backend: Backend, trellis: Trellis) -> None:
        """An arc of padding is -1 in every table."""
        moves = trellis.moves._replace(costs=np.minimum(trellis.moves.costs, -IMPOSSIBLE))
        places = moves.cells * self.capacity.arcs + moves.places
        for part, variable in self._tables.items():
            table = np.full(variable.size, -1, backend.dtype)
            table[places] = getattr(moves, part)
            backend.write(variable, table)
        final_costs = np.full(self._final_costs.shape[1:3], -IMPOSSIBLE, backend.dtype)
        final_costs[:, : trellis.most_states] = np.minimum(trellis.final_costs, -IMPOSSIBLE)
        backend.write(self._final_costs, final_costs)

    def likelihood(self, output: Tensor) -> Likelihood:
        """`output` is [frames, sequences, columns]. The log is near IMPOSSIBLE where no path has that many frames."""
        columns = Tensor.read(output.graph, self._tables["columns"])
        log, of_arcs = self._through_arcs(take(output.detach().reshape(*output.shape, 1), columns))
        return Likelihood(
            log, lambda: indexed_sum([Picked(of_arcs())], columns, output.shape[2]).reshape(*output.shape)
        )

    def arc_posteriors(self, graph: Graph) -> Tensor:
        """[frames, sequences, arcs, 1], from the costs of the arcs alone."""
        shape = (self._frames, *self._tables["costs"].shape[1:])
        return self._through_arcs(Tensor(graph, graph.scalar(0)).broadcast(shape)).posteriors()

    def _through_arcs(self, scores: Tensor) -> Likelihood:
        graph, frames, sequences, states = scores.graph, self._frames, scores.shape[1], self.capacity.states
        sources, targets, costs = (Tensor.read(graph, self._tables[part]) for part in ("sources", "targets", "costs"))
        gains = _tracked(scores - costs)
        start = scores.constant(_only_at(0, frames) * (np.arange(states) > 0)[:, None] * IMPOSSIBLE)

        scan = Scan(graph, frames, is_reversed=False, tracked=True)
        earlier = scan.delayed("alpha", (frames, sequences, states, 1), 1) + start
        peak, excess = _log_sums(take(earlier, sources) + gains, targets, states)
        shift = peak.max(2)  # keeps the numbers small, and so precise
        alpha = (peak - shift) + excess
        scan.close({"alpha": alpha})

        last = alpha.slice(0, range(frames - 1, frames)) - Tensor.read(graph, self._final_costs)
        peak, excess = _log_sums(last, scores.constant(np.zeros((1, 1, states, 1))), 1)
        log = (shift.sum(0) + peak + excess.detach()).reshape(1, sequences, 1)
        return Likelihood(log, lambda: differentiate([(excess, scores.constant(np.ones(excess.shape)))])[gains])


def _log_sums(logs: Tensor, table: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """For the logs that the table sends to each row: the largest, and how far the log of their sum lies above it."""
    peak = indexed_max(logs, table, rows).maximum(IMPOSSIBLE)
    total = indexed_sum([Picked((logs - take(peak, table)).exp())], table, rows)
    return peak, total.maximum(0.5).log()  # A total is at least 1, unless nothing arrives.


def _only_at(frame: int, frames: int) -> Array:
    return np.asarray(np.arange(frames) == frame, np.float64).reshape(-1, 1, 1, 1)


def _tracked(value: Tensor) -> Tensor:
    """The same value, as a variable to differentiate by."""
    leaf = Tensor(value.graph, value.node)
    leaf.tracked = True
    return leaf
