"""Nonlinearities, which keep statistics of their values and derivatives, and the identity."""

from typing import Any

import numpy as np

from nnet.components import summaries
from nnet.components.base import Component, rounded_average
from nnet.components.fields import DIMENSION, NON_NEGATIVE, InFile, average, counter, empty, integer, real
from nnet.errors import NnetError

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
            "oderiv_rms": np.sqrt(mean_square),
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


class RectifiedLinearComponent(NonlinearComponent):
    """y = max(x, 0)."""


class SigmoidComponent(NonlinearComponent):
    """y = 1 / (1 + exp(-x))."""


class TanhComponent(NonlinearComponent):
    """y = tanh(x)."""


class SoftmaxComponent(NonlinearComponent):
    """y = exp(x) / Σ exp(x), over each row."""


class LogSoftmaxComponent(NonlinearComponent):
    """y = x - log Σ exp(x), over each row."""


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

    @property
    def input_dim(self) -> int:
        return self.dim
