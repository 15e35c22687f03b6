"""Self-attention over a fixed window of frames."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from nnet.components.base import Component
from nnet.components.config_line import ConfigLine, parse_real, single_precision
from nnet.components.fields import (
    AVERAGE,
    DIMENSION,
    MAX_OFFSET,
    NON_NEGATIVE,
    POSITIVE,
    Array,
    Declarer,
    Kind,
    boolean,
    counter,
    empty,
    integer,
    real,
)
from nnet.components.scope import Scope
from nnet.components.statistics import RunningAverages
from nnet.errors import NnetError
from nnet.io.tokens import Reader
from nnet.tensor.expression import Tensor, concatenate
from nnet.tensor.sliding import window_dots, window_mix

_HEADS_IN_INFO = 5

# A file holds these as sums over frames, in double precision.
_vector_sums = Declarer[Array](
    Kind(lambda reader: reader.vector(np.float64), lambda writer, sums: writer.vector(sums, np.float64))
)
_matrix_sums = Declarer[Array](
    Kind(lambda reader: reader.matrix(np.float64).ravel(), lambda writer, sums: writer.matrix(sums, np.float64))
)


class RestrictedAttentionComponent(Component):
    """Each head has the input columns (key, value, query, a bias for each of the `context_dim` frames it reads).

    It gives the mean of those frames' values under softmax(key_scale query · key + bias), and with `output_context`
    those weights too. An absent frame has zeros for its key and its value, and still takes its share of the weight.
    """

    num_heads = integer(1, allowed=DIMENSION)
    key_dim = integer(allowed=DIMENSION)
    value_dim = integer(allowed=DIMENSION)
    num_left_inputs = integer(allowed=NON_NEGATIVE)
    num_right_inputs = integer(allowed=NON_NEGATIVE)
    time_stride = integer(1, allowed=POSITIVE)
    num_left_inputs_required = integer(lambda self: self.num_left_inputs, allowed=NON_NEGATIVE)
    num_right_inputs_required = integer(lambda self: self.num_right_inputs, allowed=NON_NEGATIVE)
    output_context = boolean(True)
    key_scale = real(lambda self: single_precision(self.key_dim**-0.5), option=None)
    count = counter(0.0, token="<StatsCount>")
    # Flat, and empty until something has been counted.
    entropy_stats = _vector_sums(empty)  # [heads]
    posterior_stats = _matrix_sums(empty)  # [heads, context_dim]

    info_entries = """input-dim output-dim num-heads time-stride key-dim value-dim num-left-inputs num-right-inputs
        context-dim num-left-inputs-required num-right-inputs-required output-context key-scale"""
    examples = (
        "key-dim=3 value-dim=2 num-left-inputs=2 num-right-inputs=1",
        "num-heads=2 key-dim=2 value-dim=3 num-left-inputs=2 num-right-inputs=2 time-stride=3 key-scale=0.5"
        " num-left-inputs-required=1 num-right-inputs-required=0 output-context=false",
    )

    @property
    def context_dim(self) -> int:
        return self.num_left_inputs + 1 + self.num_right_inputs

    @property
    def input_dim(self) -> int:
        return self.num_heads * (2 * self.key_dim + self.value_dim + self.context_dim)

    @property
    def output_dim(self) -> int:
        return self.num_heads * (self.value_dim + self.context_dim * self.output_context)

    @property
    def time_offsets(self) -> tuple[int, ...]:
        return self._offsets(self.num_left_inputs, self.num_right_inputs)

    @property
    def required_time_offsets(self) -> tuple[int, ...]:
        return self._offsets(self.num_left_inputs_required, self.num_right_inputs_required)

    def _offsets(self, left: int, right: int) -> tuple[int, ...]:
        return tuple(range(-left * self.time_stride, right * self.time_stride + 1, self.time_stride))

    def forward(self, scope: Scope) -> Tensor:
        x, (window, *_) = scope.window(self.num_heads, -1)
        own = x.rows(window.start + window.dilation * self.num_left_inputs + window.step * np.arange(window.outputs))
        query_start, bias_start = self.key_dim + self.value_dim, x.shape[-1] - self.context_dim
        keys, values = x.slice(-1, range(self.key_dim)), x.slice(-1, range(self.key_dim, query_start))
        queries, biases = own.slice(-1, range(query_start, bias_start)), own.slice(-1, range(bias_start, x.shape[-1]))
        scores = window_dots(queries, keys, window) * self.key_scale + biases
        powers = (scores - scores.max(-1)).exp()
        weights = powers * (1 / powers.sum(-1))
        if scope.mode.store_statistics:
            self._store(scope, weights.detach())
        mixed = window_mix(weights, values, window)
        return concatenate([mixed, weights]) if self.output_context else mixed

    def _store(self, scope: Scope, weights: Tensor) -> None:
        averages = RunningAverages(scope, "count", weights)
        entropy = -averages.mean(weights * weights.maximum(1e-20).log()).sum(-1)
        averages.mix("entropy_stats", entropy, (self.num_heads, 1))
        averages.mix("posterior_stats", averages.mean(weights), (self.num_heads, self.context_dim))

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        if (scale := line.get("key-scale", parse_real, -1.0)) >= 0:
            self.key_scale = scale

    def check(self) -> None:
        if not 0 < (self.context_dim - 1) * self.time_stride <= MAX_OFFSET:
            raise NnetError(f"num-left-inputs and num-right-inputs must span between 1 and {MAX_OFFSET} frames")
        if (
            self.num_left_inputs_required > self.num_left_inputs
            or self.num_right_inputs_required > self.num_right_inputs
        ):
            raise NnetError("more inputs are required on one side than num-left-inputs or num-right-inputs gives")
        sizes = (self.entropy_stats.size, self.posterior_stats.size)
        if sizes not in ((0, 0), (self.num_heads, self.num_heads * self.context_dim)):
            raise NnetError(f"the stored statistics do not fit {', '.join(self.entries('num-heads context-dim'))}")

    @classmethod
    def read(cls, reader: Reader) -> Self:
        component = super().read(reader)
        # Extended precision gives every bit of the sums back when they are written.
        for name in component.statistic_names(AVERAGE):
            setattr(component, name, getattr(component, name).astype(np.longdouble) / (component.count or 1))
        return component

    def statistic_names(self, kind: Kind) -> list[str]:
        return ["entropy_stats", "posterior_stats"] if kind is AVERAGE else super().statistic_names(kind)

    def statistics_as_written(self) -> dict[str, Any]:
        entropy, posteriors = (
            getattr(self, name) * np.longdouble(self.count) for name in self.statistic_names(AVERAGE)
        )
        return {"entropy_stats": entropy, "posterior_stats": posteriors.reshape(-1, self.context_dim)}

    def describe(self, singular_values: bool) -> list[str]:
        def listed(averages: Array) -> str:
            return "".join(f"{float(average):g}," for average in averages)

        entries = self.entries(self.info_entries)
        if self.count:
            heads = enumerate(self.posterior_stats.reshape(-1, self.context_dim)[:_HEADS_IN_INFO])
            posteriors = "".join(f" posterior-stats[{head}]={listed(own)}" for head, own in heads)
            entries.append(f"entropy={listed(self.entropy_stats)}{posteriors} stats-count={self.count:g}")
        return entries
