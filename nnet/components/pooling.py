"""Statistics pooling, in two steps: sums over short blocks of frames, then moments over a window of blocks."""

from __future__ import annotations

import numpy as np

from nnet.components.base import Component
from nnet.components.config_line import ConfigLine, single_precision
from nnet.components.fields import DIMENSION, MAX_OFFSET, Allowed, Array, boolean, integer, real
from nnet.components.scope import Scope
from nnet.errors import NnetError
from nnet.tensor.expression import Tensor, concatenate
from nnet.tensor.sliding import sum_rows

_PERIOD = Allowed(f"between 1 and {MAX_OFFSET}", lambda value: 1 <= value <= MAX_OFFSET)
_SIZE = Allowed(f"between 0 and {MAX_OFFSET}", lambda value: 0 <= value <= MAX_OFFSET)
_FLOOR = Allowed("above 0 and below 1", lambda value: 0 < value < 1)


class StatisticsComponent(Component, abstract=True):
    """Reads every `input_period`-th frame of a range, and needs only one of them to exist."""

    dim = integer(allowed=DIMENSION, token="<InputDim>", option="input-dim")
    input_period = integer(1, allowed=_PERIOD)

    @property
    def input_dim(self) -> int:
        return self.dim

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        line.require("input-dim", str)

    def can_compute(self, t: Array, present: Array) -> Array:
        return np.asarray(present.any(axis=1))

    def _check_multiples(self, *names: str) -> None:
        for name in names:
            if getattr(self, name.replace("-", "_")) % self.input_period:
                raise NnetError(f"{self.entries(name)[0]} is not a multiple of input-period={self.input_period}")


class StatisticsExtractionComponent(StatisticsComponent):
    """The columns (count, Σ x, and perhaps Σ x²), over the block of `output_period` frames that holds t."""

    output_period = integer(1, allowed=_PERIOD)
    include_variance = boolean(True, token="<IncludeVarinance>")  # Kaldi's spelling

    examples = ("input-dim=3", "input-dim=4 input-period=2 output-period=6 include-variance=false")

    @property
    def output_dim(self) -> int:
        return 1 + self.dim * (1 + self.include_variance)

    def input_indexes(self, t: Array, x: Array) -> tuple[Array, Array]:
        return t - t % self.output_period + np.arange(0, self.output_period, self.input_period), x

    def forward(self, scope: Scope) -> Tensor:
        x, rows = scope.input(), scope.taps()
        counts = x.constant((rows >= 0).sum(axis=1).reshape(-1, 1, 1)).broadcast((len(rows), x.shape[1], 1))
        powers = [x, x.square()] if self.include_variance else [x]
        return concatenate([counts, *(sum_rows(power, rows) for power in powers)])

    def check(self) -> None:
        self._check_multiples("output-period")


class StatisticsPoolingComponent(StatisticsComponent):
    """From extracted statistics: copies of log(count), the means, and with `output_stddevs` the standard deviations.

    It gives only the frames at multiples of `input_period`. As in Kaldi, the count gets no gradient.
    """

    left_context = integer(allowed=_SIZE)
    right_context = integer(allowed=_SIZE)
    num_log_count_features = integer(0, allowed=_SIZE)
    output_stddevs = boolean(False)
    variance_floor = real(single_precision(1e-10), allowed=_FLOOR)

    examples = (
        "input-dim=4 left-context=2 right-context=4",
        "input-dim=7 left-context=0 right-context=99 num-log-count-features=2 output-stddevs=true variance-floor=1e-8",
        "input-dim=5 input-period=3 left-context=6 right-context=3 output-stddevs=true",
    )

    @property
    def output_dim(self) -> int:
        return self.num_log_count_features + self.dim - 1

    def input_indexes(self, t: Array, x: Array) -> tuple[Array, Array]:
        return t + np.arange(-self.left_context, self.right_context + 1, self.input_period), x

    def can_compute(self, t: Array, present: Array) -> Array:
        return np.asarray(super().can_compute(t, present) & (t % self.input_period == 0))

    def forward(self, scope: Scope) -> Tensor:
        x, rows = scope.input(), scope.taps()
        # The rows that only fill up a step of a recurrence count nothing, and must stay finite.
        count = sum_rows(x.detach().slice(-1, range(1)), rows)
        count = count.equals(0).choose(1, count)
        size = (self.dim - 1) // (1 + self.output_stddevs)
        moments = [
            sum_rows(x.slice(-1, range(start, start + size)), rows) * (1 / count) for start in range(1, self.dim, size)
        ]
        if self.output_stddevs:
            variance = moments[1] - moments[0].square()
            # Kaldi's gradient ignores the floor.
            moments[1] = variance.maximum(self.variance_floor).with_gradient((variance, lambda slope: slope)).sqrt()
        if self.num_log_count_features:
            moments.insert(0, count.log().broadcast((*count.shape[:2], self.num_log_count_features)))
        return concatenate(moments)

    def check(self) -> None:
        self._check_multiples("left-context", "right-context")
        if not self.left_context + self.right_context:
            raise NnetError("left-context and right-context cannot both be 0")
        if self.dim == 1 or (self.output_stddevs and self.dim % 2 == 0):
            sums = "sums and as many sums of squares" if self.output_stddevs else "sums"
            raise NnetError(f"input-dim={self.dim} does not fit a count followed by {sums}")
