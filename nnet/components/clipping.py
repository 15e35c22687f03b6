"""Components that pass their input on, and limit the gradient that flows back through a recurrence."""

from __future__ import annotations

import numpy as np

from nnet.components.base import Component
from nnet.components.config_line import ConfigLine, parse_real, single_precision
from nnet.components.fields import (
    COUNT,
    DIMENSION,
    NON_NEGATIVE,
    POSITIVE,
    Declarer,
    InFile,
    Kind,
    boolean,
    counter,
    integer,
    real,
)
from nnet.components.scope import Scope
from nnet.components.statistics import REPAIR_PROBABILITY, count_events, count_rows
from nnet.tensor.expression import Tensor

# Stands in for a threshold of 0, which switches its limit off.
_UNLIMITED = 1e10

# A count that files hold as a 32-bit integer.
_WHOLE_COUNT = Kind(
    lambda reader: float(reader.integer()),
    lambda writer, count: writer.integer(int(np.clip(count, -(2**31), 2**31 - 1))),
)
_whole_counter = Declarer[float](_WHOLE_COUNT)


def _clipping(squared_norms: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """For each row: whether its norm exceeds the threshold, and the factor that brings it within."""
    excess = squared_norms * threshold**-2
    return excess > 1, 1 / excess.maximum(1).sqrt()


def _norms(rows: Tensor) -> Tensor:
    return rows.square().sum(-1).sqrt()


def _proportion(part: float, whole: float) -> float:
    return part / whole if whole > 0 else 0.0


class BackpropTruncationComponent(Component):
    """y = scale x. Going back, each row's norm is limited to `clipping_threshold`.

    A row above `zeroing_threshold` is dropped where the recurrence crosses a multiple of `zeroing_interval`. Those
    places are shifted by n, so that they differ among the sequences of a minibatch.
    """

    dim = integer(allowed=DIMENSION)
    gain = real(1.0, token="<Scale>", option="scale", in_file=InFile.NEWER)
    clipping_threshold = real(30.0, allowed=NON_NEGATIVE)
    zeroing_threshold = real(15.0, allowed=NON_NEGATIVE)
    zeroing_interval = integer(20, allowed=POSITIVE)
    recurrence_interval = integer(1, allowed=POSITIVE)
    num_clipped = counter(0.0, token="<NumElementsClipped>")
    num_zeroed = counter(0.0, token="<NumElementsZeroed>")
    count = counter(0.0, token="<NumElementsProcessed>")
    num_zeroing_boundaries = counter(0.0)

    examples = (
        "dim=4",
        "dim=3 scale=0.85 clipping-threshold=0 zeroing-threshold=1000 zeroing-interval=4 recurrence-interval=3",
    )

    @property
    def input_dim(self) -> int:
        return self.dim

    def forward(self, scope: Scope) -> Tensor:
        x = scope.input()
        return x.with_gradient((x, lambda gradient: self._truncated(scope, gradient))) * self.gain

    def _truncated(self, scope: Scope, gradient: Tensor) -> Tensor:
        t, n = scope.frame_indexes()
        crosses = (t - n) % self.zeroing_interval < self.recurrence_interval
        is_boundary = gradient.constant(crosses[..., None])
        squared_norms = gradient.square().sum(-1)
        is_clipped, factors = _clipping(squared_norms, self.clipping_threshold or _UNLIMITED)
        is_zeroed = (squared_norms > (self.zeroing_threshold or _UNLIMITED) ** 2) * is_boundary
        count_rows(scope, "count", is_clipped)
        count_events(scope, num_clipped=is_clipped, num_zeroed=is_zeroed, num_zeroing_boundaries=is_boundary)
        return gradient * (factors * (1 - is_zeroed))

    def describe(self, singular_values: bool) -> list[str]:
        return [
            *self.entries("dim"),
            f"scale={self.gain:g}",
            f"count={self.count:.3g}",
            *self.entries("recurrence-interval clipping-threshold"),
            f"clipped-proportion={_proportion(self.num_clipped, self.count):g}",
            *self.entries("zeroing-threshold zeroing-interval"),
            f"zeroed-proportion={_proportion(self.num_zeroed, self.num_zeroing_boundaries):g}",
            f"count-zeroing-boundaries={np.trunc(self.num_zeroing_boundaries):.0f}",
        ]


class ClipGradientComponent(Component):
    """y = x. Going back, each element or each row's norm is limited to `clipping_threshold`; 0 stops the gradient.

    If rows are clipped too often, self-repair turns the gradient so that it shrinks x toward `self_repair_target`.
    """

    dim = integer(allowed=DIMENSION)
    clipping_threshold = real(15.0, allowed=NON_NEGATIVE)
    norm_based_clipping = boolean(False)
    # These defaults are for older files, which have no self-repair. `initialize` has those of a config.
    self_repair_clipped_proportion_threshold = real(1.0, allowed=NON_NEGATIVE, in_file=InFile.NEWER)
    self_repair_target = real(0.0, allowed=NON_NEGATIVE, in_file=InFile.NEWER)
    self_repair_scale = real(0.0, allowed=NON_NEGATIVE, in_file=InFile.NEWER)
    num_clipped = _whole_counter(0.0, token="<NumElementsClipped>")
    count = _whole_counter(0.0, token="<NumElementsProcessed>")
    num_self_repaired = _whole_counter(0.0, in_file=InFile.NEWER)
    num_backpropped = _whole_counter(0.0, in_file=InFile.NEWER)

    examples = (
        "dim=4 clipping-threshold=1000 self-repair-scale=0",
        "dim=3 clipping-threshold=1000 norm-based-clipping=true self-repair-clipped-proportion-threshold=0.5"
        " self-repair-target=0.1",
    )

    @property
    def input_dim(self) -> int:
        return self.dim

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        threshold = line.get("self-repair-clipped-proportion-threshold", parse_real, single_precision(0.01))
        self.self_repair_clipped_proportion_threshold = threshold
        self.self_repair_scale = line.get("self-repair-scale", parse_real, 1.0)

    def forward(self, scope: Scope) -> Tensor:
        x = scope.input()
        return x.with_gradient((x, lambda gradient: self._clipped(scope, gradient, x.detach())))

    def _clipped(self, scope: Scope, gradient: Tensor, x: Tensor) -> Tensor:
        threshold = self.clipping_threshold
        if not threshold:
            return gradient * 0
        is_clipped, factors = _clipping(gradient.square().sum(-1), threshold)
        clipped_share = scope.call_mean(is_clipped)  # [calls, 1, 1]
        count_rows(scope, "num_backpropped", clipped_share)
        if not self.norm_based_clipping:
            return gradient.minimum(threshold).maximum(-threshold)
        gradient *= factors
        if self.self_repair_scale and self.self_repair_clipped_proportion_threshold < 1:
            earlier, count = (scope.statistic(name)[0].snapshot() for name in ("num_clipped", "count"))
            rows = is_clipped.size // clipped_share.size
            gradient = self._repaired(scope, gradient, x, (earlier + clipped_share * rows) / (count + rows))
        count_rows(scope, "count", is_clipped)
        count_events(scope, num_clipped=is_clipped)
        return gradient

    def _repaired(self, scope: Scope, gradient: Tensor, x: Tensor, clipped_share: Tensor) -> Tensor:
        """Keeps the mean norm of the rows."""

        def ratio_to(rows: Tensor) -> Tensor:
            own = scope.call_mean(_norms(rows))
            return (own > 0).choose(scope.call_mean(_norms(gradient)) / own, 0)

        uniform = scope.random().hash(x.constant(np.arange(clipped_share.size).reshape(clipped_share.shape)))
        is_active = (uniform < REPAIR_PROBABILITY) * (clipped_share > self.self_repair_clipped_proportion_threshold)
        excess = x - x.minimum(self.self_repair_target).maximum(-self.self_repair_target)
        strength = is_active * clipped_share * (self.self_repair_scale / REPAIR_PROBABILITY)
        turned = gradient - excess * (strength * ratio_to(excess))
        count_events(scope, num_self_repaired=is_active)
        return turned * ratio_to(turned)

    def statistic_names(self, kind: Kind) -> list[str]:
        return ["num_clipped", "count"] if kind is COUNT else []

    def zero_statistics(self) -> None:
        super().zero_statistics()
        self.num_self_repaired = self.num_backpropped = 0.0

    def describe(self, singular_values: bool) -> list[str]:
        repair = "self-repair-clipped-proportion-threshold self-repair-target self-repair-scale"
        return [
            *self.entries("dim norm-based-clipping clipping-threshold"),
            f"clipped-proportion={_proportion(self.num_clipped, self.count):g}",
            *self.entries(repair if self.self_repair_scale else ""),
        ]
