"""Components that bring their input to a target size: across frames (batch norm), or within each frame."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nnet.components import summaries
from nnet.components.base import Component, rounded_average
from nnet.components.config_line import ConfigLine, parse_integer, single_precision
from nnet.components.fields import DIMENSION, POSITIVE, InFile, average, boolean, counter, integer, real
from nnet.components.scope import Scope
from nnet.components.statistics import RunningAverages
from nnet.errors import NnetError
from nnet.tensor.expression import Tensor, concatenate

_SMALLEST_MEAN_SQUARE = 2.0**-66


def _moments(x: Tensor, mean_of: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    mean = mean_of(x)
    return mean, (mean_of(x.square()) - mean.square()).maximum(0)


def _call_mean(scope: Scope, value: Tensor) -> Tensor:
    """`Scope.call_mean`, over the blocks too. If one call holds all the frames, one reduction does both."""
    mean = scope.call_mean(value)
    if len(value.shape) == 3:
        return mean
    return value.mean(0, 1, 2) if mean.shape[0] == 1 else mean.mean(2)


class BatchNormComponent(Component):
    """Gives each of `block_dim` columns zero mean and the rms `target_rms`, over all frames and blocks.

    In test mode it uses `stats_mean` and `stats_var`, which are [block_dim] and mean nothing while `count` is 0.
    """

    dim = integer(allowed=DIMENSION)
    block_dim = integer(lambda self: self.dim, allowed=DIMENSION)
    epsilon = real(single_precision(0.001), allowed=POSITIVE)
    target_rms = real(1.0, allowed=POSITIVE)
    test_mode = boolean(False)
    count = counter(0.0)
    stats_mean = average(lambda self: np.zeros(self.block_dim))
    stats_var = average(lambda self: np.zeros(self.block_dim))

    info_entries = "dim block-dim epsilon target-rms count test-mode"
    examples = ("dim=6", "dim=24 block-dim=12 epsilon=0.01 target-rms=0.5")

    @property
    def input_dim(self) -> int:
        return self.dim

    def forward(self, scope: Scope) -> Tensor:
        x = scope.input(self.block_dim)
        if not (self.test_mode or scope.mode.batch_norm_test_mode):
            mean, variance = _moments(x, partial(_call_mean, scope))
            if scope.mode.store_statistics:
                self._store(scope, x.detach())
        elif self.count:
            mean, variance = x.constant(self.stats_mean), x.constant(self.stats_var).maximum(0)
        else:
            scope.warn("is in test mode but has no statistics, so it takes mean 0 and variance 1. Train it first.")
            mean, variance = x.constant(0), x.constant(1)
        return (x - mean) * (self.target_rms / (variance + self.epsilon).sqrt())

    def _store(self, scope: Scope, x: Tensor) -> None:
        averages = RunningAverages(scope, "count", x, self.dim // self.block_dim)
        mean, variance = _moments(x, lambda value: averages.mean(value, *range(2, len(x.shape) - 1)))
        shift = mean - averages.read("stats_mean", mean.shape[-1:])
        averages.mix("stats_var", variance + shift.square() * (1 - averages.share), mean.shape[-1:])
        averages.mix("stats_mean", mean, mean.shape[-1:])

    def check(self) -> None:
        self.check_blocks(self.block_dim)
        if not len(self.stats_mean) == len(self.stats_var) == self.block_dim:
            raise NnetError(f"the stored mean and variance must have block-dim={self.block_dim} elements")

    def scale(self, factor: float) -> None:
        super().scale(factor)
        if factor == 0:
            super().zero_statistics()

    def zero_statistics(self) -> None:
        """In test mode the statistics are part of the function, so they stay."""
        if not self.test_mode:
            super().zero_statistics()

    def statistics_as_written(self) -> dict[str, Any]:
        mean = rounded_average(self.stats_mean, self.count)
        mean_square = rounded_average(self.stats_var + np.square(self.stats_mean, dtype=np.float64), self.count)
        return {"stats_mean": mean, "stats_var": mean_square - mean * mean}

    def describe(self, singular_values: bool) -> list[str]:
        entries = self.entries(self.info_entries)
        if self.count > 0:
            written = self.statistics_as_written()
            entries.append(summaries.distribution("data-mean", written["stats_mean"]))
            entries.append(summaries.distribution("data-stddev", np.sqrt(np.maximum(written["stats_var"], 0))))
        return entries


class NormalizeComponent(Component):
    """Scales each block of each frame to the rms `target_rms`; `add_log_stddev` appends log(rms) to each block."""

    dim = integer(allowed=DIMENSION, token="<InputDim>")
    block_dim = integer(lambda self: self.dim, allowed=DIMENSION, in_file=InFile.IF_SET)
    target_rms = real(1.0, allowed=POSITIVE, in_file=InFile.NEWER)
    add_log_stddev = boolean(False, in_file=InFile.NEWER)
    # It was once stored as a nonlinearity.
    former_dim = integer(allowed=DIMENSION, token="<Dim>", in_file=InFile.FORMER, sets="dim")
    value_avg = average(in_file=InFile.FORMER, sets="")
    deriv_avg = average(in_file=InFile.FORMER, sets="")
    count = counter(in_file=InFile.FORMER, sets="")

    info_entries = "input-dim output-dim target-rms add-log-stddev block-dim?"
    examples = (
        "dim=6",
        "input-dim=8 target-rms=0.5 add-log-stddev=true",
        "dim=12 block-dim=4",
        "dim=12 block-dim=3 add-log-stddev=true",
    )

    @property
    def input_dim(self) -> int:
        return self.dim

    @property
    def output_dim(self) -> int:
        return self.dim + (self.dim // self.block_dim if self.add_log_stddev else 0)

    def forward(self, scope: Scope) -> Tensor:
        x = scope.input(self.block_dim)
        divisor = (x.square().mean(-1) / self.target_rms**2).maximum(_SMALLEST_MEAN_SQUARE).sqrt()
        y = x * (1 / divisor)
        return concatenate([y, (divisor * self.target_rms).log()]) if self.add_log_stddev else y

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        if line.has("input-dim"):
            if line.has("dim"):
                raise NnetError("give either dim or input-dim")
            self.dim = DIMENSION.check("input-dim", line.require("input-dim", parse_integer))

    def check(self) -> None:
        self.check_blocks(self.block_dim)
