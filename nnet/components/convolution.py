"""Convolution over time and height."""

from __future__ import annotations

import logging
import math

import numpy as np

from nnet.components import summaries
from nnet.components.config_line import ConfigLine, parse_boolean, parse_integers
from nnet.components.fields import (
    DIMENSION,
    NON_NEGATIVE,
    OFFSETS,
    POSITIVE,
    Allowed,
    Array,
    boolean,
    integer,
    integer_pairs,
    integers,
    matrix,
    real,
    show,
    vector,
)
from nnet.components.scope import Scope
from nnet.components.weights import MatrixComponent, check_shapes, half_rank, random_bias, random_weights
from nnet.errors import NnetError
from nnet.tensor import winograd
from nnet.tensor.expression import Tensor
from nnet.tensor.windows import Block, Spliced, Window

logger = logging.getLogger(__name__)

_ASCENDING = Allowed(
    f"in ascending order, and {OFFSETS.meaning}", lambda value: OFFSETS.holds(value) and list(value) == sorted(value)
)


class TimeHeightConvolutionComponent(MatrixComponent):
    """y[t, h] = b + Σₖ Wₖ x[t + tₖ, h * height_subsample_out + hₖ], where heights out of range are zero.

    A column of the input or output is height * filters + filter. The weights are [num_filters_out, one block of
    num_filters_in for each (tₖ, hₖ) of `offsets`].
    """

    num_filters_in = integer(allowed=DIMENSION, token="<Model> <ConvolutionModel> <NumFiltersIn>")
    num_filters_out = integer(allowed=DIMENSION)
    height_in = integer(allowed=DIMENSION)
    height_out = integer(allowed=DIMENSION)
    height_subsample_out = integer(1, allowed=DIMENSION)
    offsets = integer_pairs(allowed=_ASCENDING)
    required_time_offsets = integers(lambda self: self.time_offsets, allowed=_ASCENDING)
    weights = matrix(token="</ConvolutionModel> <LinearParams>")
    bias = vector(token="<BiasParams>")
    max_memory_mb = real(200.0, allowed=POSITIVE)
    use_natural_gradient = boolean(True)
    num_minibatches_history = real(4.0, allowed=Allowed("above 1", lambda value: value > 1))
    alpha_in = real(4.0, allowed=NON_NEGATIVE, token="<AlphaInOut>")
    alpha_out = real(4.0, allowed=NON_NEGATIVE, token="")
    rank_in = integer(half_rank(1, 80, extra=1), allowed=POSITIVE, token="<RankInOut>")
    rank_out = integer(half_rank(0, 80), allowed=POSITIVE, token="")

    update_period = 1
    pools_uses = False
    examples = (
        "num-filters-in=2 num-filters-out=3 height-in=5 height-out=5 time-offsets=-1,0,1 height-offsets=-1,0,1",
        "num-filters-in=2 num-filters-out=3 height-in=5 height-out=2 height-subsample-out=2 time-offsets=-2,0"
        " height-offsets=0,1,2 bias-stddev=0.5 rank-in=3 rank-out=1 alpha-in=2 alpha-out=3 num-minibatches-history=8"
        " max-memory-mb=0.5",
        "num-filters-in=2 num-filters-out=3 height-in=5 height-out=5 offsets=1,0;-1,1;0,0;0,-2"
        " required-time-offsets=0 use-natural-gradient=false",
        "num-filters-in=3 num-filters-out=3 height-in=4 height-out=4 time-offsets=0,3 height-offsets=-1,0"
        " init-unit=true",
    )

    @property
    def input_dim(self) -> int:
        return self.height_in * self.num_filters_in

    @property
    def output_dim(self) -> int:
        return self.height_out * self.num_filters_out

    @property
    def time_offsets(self) -> tuple[int, ...]:
        return tuple(sorted({time for time, _ in self.offsets}))

    def forward(self, scope: Scope) -> Tensor:
        heights = sorted({height for _, height in self.offsets})
        spacing = math.gcd(*(height - heights[0] for height in heights)) or 1
        grid = [(time, height) for time in self.time_offsets for height in range(heights[0], heights[-1] + 1, spacing)]
        weights = scope.parameter("weights")
        if len(grid) > len(self.offsets):
            # Windows are rectangles, so the offsets that are missing from one get zero weights.
            blocks = weights.reshape(self.num_filters_out, len(self.offsets), -1).transpose(1, 0, 2)
            filled = blocks.rows(np.array([self.offsets.index(tap) if tap in self.offsets else -1 for tap in grid]))
            weights = filled.transpose(1, 0, 2).reshape(self.num_filters_out, -1)
        source, (time, sequences, _) = scope.window(self.height_in, self.num_filters_in)
        height = Window(self.height_out, len(grid) // time.taps, heights[0], self.height_subsample_out, spacing)
        block = Block(source, (time, sequences, height))
        # In inference, the plain product has its weights packed once, and the next layers as its epilogue.
        is_winograd = scope.mode.training and winograd.saves_work(block, self.num_filters_out)
        product = winograd.times(block, weights) if is_winograd else Spliced([block]).times(weights)
        return product + scope.parameter("bias")

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        self.require(line, "num_filters_in", "num_filters_out", "height_in", "height_out")
        if line.has("offsets") == (line.has("time-offsets") or line.has("height-offsets")):
            raise NnetError("give either offsets, or time-offsets and height-offsets")
        if not line.has("offsets"):
            times, heights = (
                _ASCENDING.check(name, line.require(name, parse_integers))
                for name in ("time-offsets", "height-offsets")
            )
            self.offsets = tuple((time, height) for time in times for height in heights)
        self.weights = random_weights(line, random, self.num_filters_out, len(self.offsets) * self.num_filters_in)
        self.bias = random_bias(line, random, self.num_filters_out, 0.0, with_mean=False)
        if line.get("init-unit", parse_boolean, False):
            if self.num_filters_in != self.num_filters_out or (0, 0) not in self.offsets:
                raise NnetError("init-unit needs num-filters-in equal to num-filters-out, and the offset 0,0")
            first_column = self.offsets.index((0, 0)) * self.num_filters_in
            self.weights = np.eye(self.num_filters_out, self.weights.shape[1], first_column, np.float32)
        used = np.zeros(self.height_in, bool)
        for _, height in self.offsets:
            used[self._heights_reading(height) * self.height_subsample_out + height] = True
        if not used.all():
            logger.warning("A convolution never reads input height %d of %d", used.argmin(), self.height_in)

    def _heights_reading(self, height_offset: int) -> Array:
        """The output heights at which this offset falls inside the input."""
        heights = np.arange(self.height_out) * self.height_subsample_out + height_offset
        return np.flatnonzero((heights >= 0) & (heights < self.height_in))

    def check(self) -> None:
        DIMENSION.check("height-in times num-filters-in", self.input_dim)
        DIMENSION.check("height-out times num-filters-out", self.output_dim)
        check_shapes(self.weights, self.bias)
        shape = (self.num_filters_out, len(self.offsets) * self.num_filters_in)
        if self.weights.shape != shape:
            raise NnetError(f"the weights have shape {self.weights.shape}, but the filters and offsets need {shape}")
        if not set(self.required_time_offsets) <= set(self.time_offsets):
            raise NnetError(f"required-time-offsets must be among the time offsets {show(self.time_offsets)}")
        reached = np.zeros(self.height_out, bool)
        for time, height in self.offsets:
            heights = self._heights_reading(height)
            if heights.size == 0:
                raise NnetError(f"offset {time},{height} is outside the input at every output height")
            if time in self.required_time_offsets:
                reached[heights] = True
        if not reached.all():
            raise NnetError(f"output height {reached.argmin()} reads no input at the required time offsets")

    def describe(self, singular_values: bool) -> list[str]:
        *common, last = self.entries(self.info_entries)
        entries = [
            *common,
            f"{last} num-filters-in={self.num_filters_in}",  # Kaldi prints no comma here
            *self.entries("num-filters-out height-in height-out height-subsample-out"),
            f"{{time,height}}-offsets=[{' '.join(map(show, self.offsets))}]",
            f"required-time-offsets=[{show(self.required_time_offsets)}]",
            *self.entries("input-dim output-dim"),
            summaries.rms("filter-params", self.weights),
            summaries.moments("bias-params", self.bias),
            f"num-params={self.num_parameters}",
            *self.entries("max-memory-mb"),
            f"use-natural-gradient={self.use_natural_gradient:d}",
        ]
        if self.use_natural_gradient:
            entries += [*self.entries("num-minibatches-history rank-in rank-out"), f"alpha={self.alpha_in:g}"]
        return entries
