"""The statistics from which Kaldi estimates an LDA transform."""

import logging
from functools import lru_cache

import numpy as np

from nnet.backends.base import Backend
from nnet.compiler.lowering import lower
from nnet.data.chain import ChainSupervision
from nnet.data.sparse import SparseMatrix
from nnet.errors import NnetError
from nnet.io.posteriors import Posterior, starts_of
from nnet.io.tokens import write_object
from nnet.tensor.graph import Graph
from nnet.tensor.operations import Array
from nnet.tensor.program import Buffer, Program
from nnet.training.forward_backward import Capacity, Numerator

_log = logging.getLogger(__name__)


class LdaStatistics:
    """Each class's weight and weighted sum, and the weighted scatter of all frames, in double precision.

    A weight smaller than `prune_threshold` becomes that threshold or zero, at random, with the same mean.
    """

    def __init__(self, prune_threshold: float = 0.0, seed: int = 0) -> None:
        self._threshold = prune_threshold
        self._random = np.random.default_rng(seed % 2**32) if prune_threshold else None
        self._counts = np.zeros(0)  # [classes]
        self._sums = np.zeros((0, 0))  # [classes, dim]
        self._scatter = np.zeros((0, 0))  # [dim, dim]

    @np.errstate(all="ignore")  # What is not finite is reported as an error.
    def add(self, features: Array, weights: SparseMatrix | Array) -> None:
        """`features` is [frames, dim], and `weights` [frames, classes]."""
        classes, dim = weights.shape[1], features.shape[1]
        if not self._counts.size:
            self._counts, self._sums, self._scatter = np.zeros(classes), np.zeros((classes, dim)), np.zeros((dim, dim))
        if classes != len(self._counts):
            raise NnetError(f"there are {classes} classes, but earlier examples have {len(self._counts)}")
        if isinstance(weights, SparseMatrix):
            totals = self._add_labels(features, weights)
        else:
            pruned = self._pruned(weights)
            self._counts += pruned.sum(axis=0)
            self._sums += pruned.T @ features
            totals = pruned.sum(axis=1)
        # A matrix times its own transpose takes half the work of another product, hence the square roots.
        for sign in (1, -1):
            if (rows := np.flatnonzero(sign * totals > 0)).size:
                scaled = features.take(rows, axis=0).astype(np.float64)
                scaled *= np.sqrt(sign * totals[rows, None])
                self._scatter += sign * (scaled.T @ scaled)

    def _add_labels(self, features: Array, labels: SparseMatrix) -> Array:
        """Gives each frame's total weight."""
        weights = self._pruned(labels.values)
        kept = np.flatnonzero(weights)
        rows, classes, weights = labels.pairs.entry_rows()[kept], labels.indices[kept], weights[kept]
        dim = features.shape[1]
        self._counts += np.bincount(classes, weights, len(self._counts))
        places = classes[:, None] * np.intp(dim) + np.arange(dim)
        np.add.at(self._sums.reshape(-1), places.ravel(), (features[rows] * weights[:, None]).ravel())
        return np.bincount(rows, weights, len(features))

    def _pruned(self, weights: Array) -> Array:
        weights = weights.astype(np.float64)
        if self._random is None:
            return weights
        sizes = np.abs(weights)
        survives = self._random.random(weights.shape) * self._threshold < sizes
        return np.asarray(np.copysign(np.maximum(sizes, self._threshold), weights) * survives)

    @np.errstate(all="ignore")
    def write(self, wxfilename: str, binary: bool) -> None:
        """The file holds the scatter within classes, which loses less to single precision than the total would."""
        seen = self._counts != 0
        within = self._scatter - (self._sums[seen].T / self._counts[seen]) @ self._sums[seen]
        if not all(np.isfinite(part.astype(np.float32)).all() for part in (self._counts, self._sums, within)):
            raise NnetError("the statistics are not finite: the network's output or a weight is NaN or too large")
        if not self._counts.sum():
            raise NnetError(
                "no statistics were accumulated: no frame has a weight" + " after pruning" * bool(self._threshold)
            )
        with write_object(wxfilename, binary) as writer:
            writer.token("<LDAACCS>")
            writer.token("<VECSIZE>")
            writer.integer(len(within))
            writer.token("<NUMCLASSES>")
            writer.integer(len(self._counts))
            writer.token("<ZERO_ACCS>")
            writer.vector(self._counts)
            writer.token("<FIRST_ACCS>")
            writer.matrix(self._sums)
            writer.token("<SECOND_ACCS>")
            writer.symmetric_matrix(within)
            writer.token("</LDAACCS>")
        _log.info("Accumulated stats, soft frame count = %g.  Wrote to %s", self._counts.sum(), wxfilename)


class ChainLabeller:
    """Finds the classes of the frames that chain supervision covers."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._compiled = lru_cache(64)(self._compile)

    def labels(self, supervision: ChainSupervision, examples: int) -> SparseMatrix:
        """[sequences * frames, columns], for the stacked supervision of this many examples."""
        if supervision.sequences != examples:
            raise NnetError("LDA statistics need chain examples that are not merged")
        if not supervision.is_end_to_end:
            return SparseMatrix.of(self._posteriors(supervision), supervision.columns)
        if len(supervision.alignment) != (rows := len(supervision)):
            raise NnetError("end-to-end supervision needs a stored alignment of all its frames to give classes")
        pairs = Posterior(np.arange(rows + 1), np.array(supervision.alignment, np.int32), np.ones(rows, np.float32))
        return SparseMatrix.of(pairs, supervision.columns)

    def _posteriors(self, supervision: ChainSupervision) -> Posterior:
        trellis, frames, sequences = supervision.trellis, supervision.frames, supervision.sequences
        numerator, program, result = self._compiled(frames, sequences, Capacity.of(trellis))
        numerator.write(self._backend, trellis)
        self._backend.run(program)
        moves = trellis.moves  # in the order of sequence, then frame
        weights = self._backend.read(result).reshape(frames * sequences, -1)[moves.cells, moves.places]
        counts = np.bincount(moves.cells).reshape(frames, sequences).T.ravel()
        return Posterior(starts_of(counts), moves.columns.astype(np.int32), weights)

    def _compile(self, frames: int, sequences: int, capacity: Capacity) -> tuple[Numerator, Program, Buffer]:
        graph, numerator = Graph(self._backend.dtype), Numerator("output", frames, sequences, capacity)
        result = numerator.arc_posteriors(graph).export("posteriors")
        return numerator, lower(graph), result
