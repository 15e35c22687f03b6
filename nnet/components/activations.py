"""Nonlinearities, which keep statistics of their values and derivatives, and the identity."""

from typing import Any, ClassVar

import numpy as np

from nnet.components import summaries
from nnet.components.base import Component, rounded_average
from nnet.components.fields import DIMENSION, NON_NEGATIVE, InFile, average, counter, empty, integer, real
from nnet.components.scope import Scope
from nnet.components.statistics import REPAIR_PROBABILITY, RunningAverages, add_to_count
from nnet.errors import NnetError
from nnet.tensor.expression import Tensor

# The value of a self-repair threshold that asks for the nonlinearity's own default.
UNSET_THRESHOLD = -1000.0


class NonlinearComponent(Component, abstract=True):
    """Each stored vector has `dim` elements, or none until something has been counted."""

    dim = integer(allowed=DIMENSION)
    block_dim = integer(lambda self: self.dim, allowed=DIMENSION, in_file=InFile.IF_SET)
    value_avg = average(empty)
    deriv_avg = average(empty)
    count = counter(0.0)
    oderiv_rms = average(empty, in_file=InFile.NEWER)
    oderiv_count = counter(0.0, in_file=InFile.NEWER)
    num_dims_self_repaired = counter(0.0, in_file=InFile.NEWER)
    num_dims_processed = counter(0.0, in_file=InFile.NEWER)
    self_repair_lower_threshold = real(UNSET_THRESHOLD, in_file=InFile.IF_SET)
    self_repair_upper_threshold = real(UNSET_THRESHOLD, in_file=InFile.IF_SET)
    self_repair_scale = real(0.0, allowed=NON_NEGATIVE, in_file=InFile.IF_SET)

    info_entries = "dim block-dim? self-repair-lower-threshold? self-repair-upper-threshold? self-repair-scale?"

    @property
    def input_dim(self) -> int:
        return self.dim

    def _store_averages(self, scope: Scope, **values: Tensor) -> None:
        if scope.mode.store_statistics:
            averages = RunningAverages(scope, "count", values["value_avg"])
            for name, value in values.items():
                averages.mix(name, averages.mean(value), value.shape[2:])

    def _watch_gradient(self, scope: Scope, y: Tensor) -> Tensor:
        def watch(gradient: Tensor) -> Tensor:
            averages = RunningAverages(scope, "oderiv_count", gradient)
            averages.mix_squares("oderiv_rms", averages.mean(gradient.square()), y.shape[2:])
            return gradient

        return y.with_gradient((y, watch))

    def check(self) -> None:
        self.check_blocks(self.block_dim)
        for statistics in (self.value_avg, self.deriv_avg, self.oderiv_rms):
            if len(statistics) not in (0, self.dim):
                raise NnetError(f"stored statistics have {len(statistics)} elements, but dim={self.dim}")

    def statistics_as_written(self) -> dict[str, Any]:
        mean_square = rounded_average(np.square(self.oderiv_rms, dtype=np.float64), self.oderiv_count)
        return {
            "value_avg": rounded_average(self.value_avg, self.count),
            "deriv_avg": rounded_average(self.deriv_avg, self.count),
            "oderiv_rms": np.sqrt(np.abs(mean_square)),
        }

    def describe(self, singular_values: bool) -> list[str]:
        entries = self.entries(self.info_entries)
        if self.count > 0 and self.value_avg.size:
            repaired = self.num_dims_self_repaired / self.num_dims_processed if self.num_dims_processed > 0 else 0
            entries += [f"count={self.count:.3g}", f"self-repaired-proportion={repaired:g}"]
            entries.append(summaries.distribution("value-avg", rounded_average(self.value_avg, self.count)))
            if self.deriv_avg.size:
                entries.append(summaries.distribution("deriv-avg", self.deriv_avg))
        if self.oderiv_count > 0 and self.oderiv_rms.size:
            entries += [summaries.distribution("oderiv-rms", self.oderiv_rms), *self.entries("oderiv-count")]
        return entries


class UnitComponent(NonlinearComponent, abstract=True):
    """Acts on each element alone. Self-repair nudges the inputs of units whose average slope is out of range."""

    lowest_slope: ClassVar[float]  # the default of `self_repair_lower_threshold`

    def function(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def slope(self, y: Tensor) -> Tensor:
        """The derivative, from the output."""
        raise NotImplementedError

    def repair(self, y: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
        """From the average slopes: which units need repair, and what to add to their gradient."""
        raise NotImplementedError

    @property
    def lower_threshold(self) -> float:
        return _threshold(self.self_repair_lower_threshold, self.lowest_slope)

    def forward(self, scope: Scope) -> Tensor:
        x = scope.input(self.block_dim)
        y = self.function(x.with_gradient((x, lambda gradient: self._repaired(scope, gradient, y.detach()))))
        self._store_averages(scope, value_avg=y, deriv_avg=self.slope(y.detach()))
        return self._watch_gradient(scope, y)

    def _repaired(self, scope: Scope, gradient: Tensor, y: Tensor) -> Tensor:
        if not self.self_repair_scale or not (scope.mode.store_statistics or (self.count and self.deriv_avg.size)):
            return gradient
        needy, push = self.repair(y, scope.statistic("deriv_avg", *y.shape[2:])[0])
        is_chosen = scope.random() < REPAIR_PROBABILITY
        for name, units in (("num_dims_self_repaired", needy.total()), ("num_dims_processed", needy.size)):
            add_to_count(scope, name, is_chosen * units)
        return gradient + push * (is_chosen * (self.self_repair_scale / REPAIR_PROBABILITY))


def _threshold(value: float, default: float) -> float:
    return default if value == UNSET_THRESHOLD else value


class RectifiedLinearComponent(UnitComponent):
    """y = max(x, 0). Self-repair treats a column alike in all blocks."""

    lowest_slope = 0.05
    examples = (
        "dim=7",
        "dim=12 block-dim=4 self-repair-scale=1e-05 self-repair-lower-threshold=0.1 self-repair-upper-threshold=0.9",
    )

    def function(self, x: Tensor) -> Tensor:
        return x.maximum(0)

    def slope(self, y: Tensor) -> Tensor:
        return y > 0

    def repair(self, y: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
        slopes = slopes.mean(0) if len(slopes.shape) > 1 else slopes
        push = 1 - (slopes > self.lower_threshold) - (slopes > _threshold(self.self_repair_upper_threshold, 0.95))
        return push.square(), push


class SigmoidComponent(UnitComponent):
    """y = 1 / (1 + exp(-x))."""

    lowest_slope = 0.05
    examples = ("dim=6", "dim=11 self-repair-scale=1e-05 self-repair-lower-threshold=0.1")

    def function(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def slope(self, y: Tensor) -> Tensor:
        return y * (1 - y)

    def repair(self, y: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
        saturated = slopes < self.lower_threshold
        return saturated, saturated * (1 - 2 * y)


class TanhComponent(UnitComponent):
    """y = tanh(x)."""

    lowest_slope = 0.2
    examples = ("dim=5", "dim=10 self-repair-scale=1e-05")

    def function(self, x: Tensor) -> Tensor:
        return x.tanh()

    def slope(self, y: Tensor) -> Tensor:
        return 1 - y * y

    def repair(self, y: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
        saturated = slopes < self.lower_threshold
        return saturated, -saturated * y


class SoftmaxComponent(NonlinearComponent):
    """y = exp(x) / Σ exp(x), over each row, and at least 1e-20 so that it has a logarithm."""

    examples = ("dim=6",)

    def forward(self, scope: Scope) -> Tensor:
        x = scope.input()
        powers = (x - x.max(-1)).exp()
        y = (powers * (1 / powers.sum(-1))).maximum(1e-20)
        self._store_averages(scope, value_avg=y)
        return self._watch_gradient(scope, y)


class LogSoftmaxComponent(NonlinearComponent):
    """y = x - log Σ exp(x), over each row."""

    examples = ("dim=11",)

    def forward(self, scope: Scope) -> Tensor:
        x = scope.input()
        shifted = x - x.max(-1)
        return self._watch_gradient(scope, shifted - shifted.exp().sum(-1).log())


class NoOpComponent(Component):
    """y = x. The derivative is multiplied by `backprop_scale` on its way back."""

    dim = integer(allowed=DIMENSION)
    backprop_scale = real(1.0, in_file=InFile.NEWER)
    # It was once stored as a nonlinearity.
    value_avg = average(in_file=InFile.FORMER, sets="")
    deriv_avg = average(in_file=InFile.FORMER, sets="")
    count = counter(in_file=InFile.FORMER, sets="")
    oderiv_rms = average(in_file=InFile.FORMER, sets="")
    oderiv_count = counter(in_file=InFile.FORMER, sets="")
    num_dims_self_repaired = counter(in_file=InFile.FORMER, sets="")
    num_dims_processed = counter(in_file=InFile.FORMER, sets="")

    info_entries = "dim backprop-scale?"
    examples = ("dim=4", "dim=3 backprop-scale=0.5")

    @property
    def input_dim(self) -> int:
        return self.dim

    def forward(self, scope: Scope) -> Tensor:
        x = scope.input()
        return x.with_gradient((x, lambda gradient: gradient * self.backprop_scale))
