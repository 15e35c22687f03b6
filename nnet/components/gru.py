"""The cells of gated recurrent units. Their gates are computed by other components."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnet.components import summaries
from nnet.components.base import UpdatableComponent, rounded_average
from nnet.components.config_line import ConfigLine, parse_real, single_precision
from nnet.components.fields import (
    DIMENSION,
    NON_NEGATIVE,
    POSITIVE,
    Array,
    average,
    counter,
    integer,
    matrix,
    real,
    vector,
)
from nnet.components.preconditioning import Estimate, Preconditioning
from nnet.components.scope import Scope
from nnet.components.statistics import RunningAverages, add_to_count
from nnet.components.weights import gaussian
from nnet.errors import NnetError
from nnet.tensor.expression import Tensor, concatenate


def _statistics_fields() -> tuple[Array, Array, float, float]:
    value_avg, deriv_avg = (average(lambda self: np.zeros(self.cell_dim)) for _ in range(2))
    return value_avg, deriv_avg, counter(0.0), counter(0.0)


def _option_fields() -> list[float]:
    return [real(single_precision(default), allowed=NON_NEGATIVE) for default in (0.2, 1e-5, 4.0)]


class GruCellComponent(UpdatableComponent, abstract=True):
    """Gives the columns (h, c), where h = tanh(a) and c = (1 - z) h + z c'. Subclasses differ in a."""

    cell_dim = integer(allowed=DIMENSION)

    # A file has these after the weights, so each subclass declares them there.
    value_avg: Array
    deriv_avg: Array
    count: float
    self_repair_total: float
    self_repair_threshold: float
    self_repair_scale: float
    weights: Array

    @property
    def output_dim(self) -> int:
        return 2 * self.cell_dim

    def parameters(self) -> dict[str, Array]:
        return {"weights": self.weights}

    def _cell(self, scope: Scope, a: Tensor, z: Tensor, previous: Tensor) -> Tensor:
        h: Tensor = a.with_gradient((a, lambda gradient: self._repaired(scope, gradient, h.detach()))).tanh()
        if scope.mode.training:
            averages = RunningAverages(scope, "count", h)
            for name, value in (("value_avg", h), ("deriv_avg", 1 - h * h)):
                averages.mix(name, averages.mean(value), (self.cell_dim,))
        return concatenate([h, h + z * (previous - h)])

    def _repaired(self, scope: Scope, gradient: Tensor, h: Tensor) -> Tensor:
        """Kaldi repairs a random half of its calls twice as strongly. A recurrence makes many, so this is the mean."""
        saturated = scope.statistic("deriv_avg", self.cell_dim)[0] < self.self_repair_threshold
        add_to_count(scope, "self_repair_total", saturated.total() * scope.counted(scope.call_mean(h)).shape[0])
        return gradient - h * (saturated * self.self_repair_scale) if self.self_repair_scale else gradient

    def _check_sizes(self, *weights_shape: int) -> None:
        if self.weights.shape != weights_shape:
            raise NnetError(f"<w_h> has the shape {self.weights.shape}, but the dimensions ask for {weights_shape}")
        if not len(self.value_avg) == len(self.deriv_avg) == self.cell_dim:
            raise NnetError(f"the stored statistics must have cell-dim={self.cell_dim} elements")

    def statistics_as_written(self) -> dict[str, Any]:
        return {name: rounded_average(getattr(self, name), self.count) for name in ("value_avg", "deriv_avg")}

    def _describe(self, dims: str, ranks: str) -> list[str]:
        entries = [*self.entries(f"{self.info_entries} {dims}"), summaries.rms("w_h", self.weights)]
        entries += self.entries("self-repair-threshold self-repair-scale")
        if self.count > 0:
            repaired = self.self_repair_total / (self.count * self.cell_dim)
            entries += [f"count={self.count:.3g}", f"self-repaired-proportion={repaired:g}"]
            written = self.statistics_as_written()
            entries += [summaries.distribution(name.replace("_", "-"), values) for name, values in written.items()]
        return entries + self.entries(f"alpha {ranks} update-period")


def _columns(x: Tensor, *dims: int) -> list[Tensor]:
    return [x.slice(-1, range(sum(dims[:at]), sum(dims[: at + 1]))) for at in range(len(dims))]


class GruNonlinearityComponent(GruCellComponent):
    """From the columns (z, r, p, c', s), with a = p + W (r s). Without a projection, s is c' and is not repeated."""

    recurrent_dim = integer(lambda self: self.cell_dim, allowed=DIMENSION)
    weights = matrix(token="<w_h>")
    value_avg, deriv_avg, self_repair_total, count = _statistics_fields()
    self_repair_threshold, self_repair_scale, alpha = _option_fields()
    rank_in = integer(20, allowed=POSITIVE, token="<RankInOut>")
    rank_out = integer(80, allowed=POSITIVE, token="")
    update_period = integer(4, allowed=POSITIVE)

    examples = (
        "cell-dim=3 self-repair-scale=0",
        "cell-dim=4 recurrent-dim=2 param-stddev=0.3 self-repair-threshold=0 alpha=2 rank-in=1 rank-out=2"
        " update-period=2",
    )

    @property
    def input_dim(self) -> int:
        return 3 * self.cell_dim + self.recurrent_dim * (1 if self.recurrent_dim == self.cell_dim else 2)

    def preconditioning(self) -> Sequence[Preconditioning]:
        inputs, outputs = (Estimate(rank, self.update_period, self.alpha) for rank in (self.rank_in, self.rank_out))
        return [Preconditioning(("weights",), inputs, outputs)]

    def forward(self, scope: Scope) -> Tensor:
        x = scope.input()
        z, r, p, previous = _columns(x, self.cell_dim, self.recurrent_dim, self.cell_dim, self.cell_dim)
        s = x.slice(-1, range(self.input_dim - self.recurrent_dim, self.input_dim))
        return self._cell(scope, scope.times(r * s, "weights") + p, z, previous)

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        self.require(line, "cell_dim")
        shape = (self.cell_dim, vars(self).get("recurrent_dim", self.cell_dim))
        self.weights = gaussian(random, shape, line.get("param-stddev", parse_real, self.cell_dim**-0.5))

    def check(self) -> None:
        if self.recurrent_dim > self.cell_dim:
            raise NnetError(f"recurrent-dim={self.recurrent_dim} exceeds cell-dim={self.cell_dim}")
        self._check_sizes(self.cell_dim, self.recurrent_dim)

    def describe(self, singular_values: bool) -> list[str]:
        return self._describe("cell-dim recurrent-dim", "rank-in rank-out")


class OutputGruNonlinearityComponent(GruCellComponent):
    """From the columns (z, p, c'), with a = p + w c' element by element."""

    weights = vector(token="<w_h>")
    value_avg, deriv_avg, self_repair_total, count = _statistics_fields()
    self_repair_threshold, self_repair_scale, alpha = _option_fields()
    rank = integer(8, allowed=POSITIVE)
    update_period = integer(10, allowed=POSITIVE)

    examples = (
        "cell-dim=3 self-repair-scale=0",
        "cell-dim=4 param-mean=0.5 param-stddev=0.2 self-repair-threshold=0 alpha=2 rank=2 update-period=2",
    )

    @property
    def input_dim(self) -> int:
        return 3 * self.cell_dim

    def preconditioning(self) -> Sequence[Preconditioning]:
        return [Preconditioning(("weights",), Estimate(self.rank, self.update_period, self.alpha))]

    def forward(self, scope: Scope) -> Tensor:
        z, p, previous = _columns(scope.input(), *[self.cell_dim] * 3)
        return self._cell(scope, previous * scope.per_row("weights", p.shape) + p, z, previous)

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        self.require(line, "cell_dim")
        self.weights = gaussian(random, (self.cell_dim,), line.get("param-stddev", parse_real, 1.0))
        self.weights += np.float32(line.get("param-mean", parse_real, 0.0))

    def check(self) -> None:
        self._check_sizes(self.cell_dim)

    def describe(self, singular_values: bool) -> list[str]:
        return self._describe("cell-dim", "rank")
