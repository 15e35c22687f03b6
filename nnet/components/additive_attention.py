"""Additive attention (Bahdanau, Cho and Bengio, 2015) over a whole sequence."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from nnet.components.config_line import ConfigLine
from nnet.components.fields import DIMENSION, Array, boolean, empty, integer, matrix, vector
from nnet.components.scope import Scope
from nnet.components.sequences import SequenceComponent, product
from nnet.tensor.expression import Tensor

WEIGHTS = "weights"  # the name under which the attention weights are exposed
_MASKED_SCORE = -1e9


def no_matrix(component: object) -> Array:
    return np.zeros((0, 0), np.float32)


class AttendingComponent(SequenceComponent, abstract=True):
    """For a query q and the frames m of a memory:

        z = Σ softmax(e) m,    e = vᵀ tanh(U m + b_u + W q + b_w).

    With `use_mask`, the memory has one more column. Its nonzero values are counted, and only that many frames (and at
    least one) are attended to. A subclass declares `memory_dim` and `attention_dim`.
    """

    use_mask = boolean(False)
    key_weights = matrix(no_matrix)
    key_bias = vector(empty)
    query_weights = matrix(no_matrix)
    query_bias = vector(empty)
    score_weights = vector(empty)

    memory_dim: int
    attention_dim: int

    @property
    def memory_columns(self) -> int:
        return self.memory_dim + self.use_mask

    def attention_shapes(self, query_dim: int) -> dict[str, tuple[int, ...]]:
        size = self.attention_dim
        keys = {"key_weights": (size, self.memory_dim), "key_bias": (size,)}
        return keys | {"query_weights": (size, query_dim), "query_bias": (size,), "score_weights": (size,)}

    def layers(self) -> Sequence[tuple[str, ...]]:
        return [("key_weights", "key_bias"), ("query_weights", "query_bias")]

    def attend(self, scope: Scope, query: Tensor, n: Array) -> Tensor:
        """z for queries [frames, runs * sequences, columns]. `n` [frames or 1, runs] says whose memory each reads."""
        memory, owners = scope.memory()
        rows = _rows_by_owner(owners, n)

        def arranged(value: Tensor) -> Tensor:
            """[frames or 1, positions, runs * sequences, columns]."""
            return value.rows(rows.ravel()).reshape(*rows.shape[:2], -1, value.shape[-1])

        values = memory.slice(-1, range(self.memory_dim))
        keys = scope.unchanging(product(scope, values, "key_weights") + scope.parameter("key_bias"))
        asked = product(scope, query, "query_weights") + scope.parameter("query_bias")
        frames, width, _ = query.shape
        hidden = (arranged(keys) + asked.reshape(frames, 1, width, -1)).tanh()
        scores = (hidden * scope.parameter("score_weights")).sum(-1)
        if self.use_mask:
            mask = arranged(memory.detach().slice(-1, range(self.memory_dim, self.memory_dim + 1)))
            lengths = (1 - mask.equals(0)).sum(1).maximum(1)
            scores = (lengths > query.constant(np.arange(rows.shape[1])[:, None, None])).choose(scores, _MASKED_SCORE)
        elif (rows < 0).any():
            scores = query.constant(rows[..., None] >= 0).choose(scores, _MASKED_SCORE)
        weights = _softmax_over_positions(scores)
        scope.expose(WEIGHTS, weights)
        return (weights * arranged(values)).sum(1).reshape(frames, width, -1)


def _rows_by_owner(owners: Array, n: Array) -> Array:
    """[frames or 1, positions, runs]: in order, the rows whose owner is each of `n`, then -1."""
    order = np.argsort(owners, kind="stable")
    starts, ends = (owners[order].searchsorted(n, side)[:, None] for side in ("left", "right"))
    places = starts + np.arange((ends - starts).max())[:, None]
    return np.where(places < ends, order.take(places, mode="clip"), -1)


def _softmax_over_positions(scores: Tensor) -> Tensor:
    powers = (scores.detach() - scores.max(1)).exp()
    weights = powers / powers.sum(1)
    return weights.with_gradient((scores, lambda gradient: weights * (gradient - (gradient * weights).sum(1))))


class AdditiveAttentionComponent(AttendingComponent):
    """Each frame of the input is a query. The output is what it finds in the node's memory."""

    input_dim = integer(allowed=DIMENSION)
    memory_dim = integer(allowed=DIMENSION)
    attention_dim = integer(1, allowed=DIMENSION)

    info_entries = "memory-dim attention-dim use-mask?"
    examples = (
        "input-dim=3 memory-dim=4 attention-dim=5",
        "input-dim=2 memory-dim=3 use-mask=true use-natural-gradient=false param-stddev=0.5 bias-mean=0",
    )

    @property
    def output_dim(self) -> int:
        return self.memory_dim

    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        return self.attention_shapes(self.input_dim)

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        self.require(line, "input_dim", "memory_dim")
        self.fill(line, random)

    def forward(self, scope: Scope) -> Tensor:
        n = scope.frame_indexes()[1][:, :1]
        return self.attend(scope, scope.input(), n[:1] if (n == n[0]).all() else n)
