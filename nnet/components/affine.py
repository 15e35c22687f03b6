"""Components that multiply by a matrix: y = x Wᵀ + b."""

from __future__ import annotations

import numpy as np

from nnet.components import summaries
from nnet.components.base import Component
from nnet.components.config_line import ConfigLine, parse_boolean
from nnet.components.fields import (
    NON_NEGATIVE,
    OFFSETS,
    POSITIVE,
    InFile,
    boolean,
    counter,
    empty,
    integer,
    integers,
    matrix,
    real,
    vector,
)
from nnet.components.scope import Scope
from nnet.components.weights import (
    SAMPLES_HISTORY,
    MatrixComponent,
    check_shapes,
    configured_dims,
    gaussian,
    half_rank,
    random_bias,
    random_weights,
    weights_from_file,
)
from nnet.errors import NnetError
from nnet.tensor.expression import Tensor

_NATURAL_GRADIENT = "rank-in rank-out num-samples-history update-period"


class AffineComponent(MatrixComponent):
    """Trained by plain gradient descent."""

    weights = matrix(token="<LinearParams>")
    bias = vector(token="<BiasParams>")
    orthonormal_constraint = real(0.0, in_file=InFile.IF_SET)

    use_natural_gradient = False
    examples = (
        "input-dim=4 output-dim=3",
        "input-dim=12 output-dim=11 param-stddev=0.2 bias-stddev=0.1 orthonormal-constraint=-1 learning-rate=0.01"
        " learning-rate-factor=0.5 max-change=0.75 l2-regularize=0.002",
    )

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        if line.has("matrix"):
            self.weights, self.bias = weights_from_file(line, with_bias=True)
        else:
            self.weights = random_weights(line, random, *configured_dims(line))
            self.bias = random_bias(line, random, self.output_dim, 1.0, with_mean=True)

    def check(self) -> None:
        check_shapes(self.weights, self.bias)

    def describe(self, singular_values: bool) -> list[str]:
        return [
            *self.entries(f"{self.info_entries} orthonormal-constraint?"),
            *summaries.norms("linear-params", self.weights, singular_values),
            summaries.moments("bias", self.bias),
        ]


class NaturalGradientAffineComponent(AffineComponent):
    """The same function, trained with natural gradient."""

    rank_in = integer(half_rank(1, 20), allowed=POSITIVE)
    rank_out = integer(half_rank(0, 80), allowed=POSITIVE)
    orthonormal_constraint = real(0.0, in_file=InFile.IF_SET)
    update_period = integer(4, allowed=POSITIVE)
    num_samples_history = real(2000.0, allowed=SAMPLES_HISTORY)
    alpha = real(4.0, allowed=NON_NEGATIVE, sets="alpha alpha_in alpha_out")
    max_change_per_sample = real(in_file=InFile.FORMER, sets="")
    update_count = counter(in_file=InFile.FORMER, sets="")
    active_scaling_count = counter(in_file=InFile.FORMER, sets="")
    max_change_scale_stats = counter(in_file=InFile.FORMER, sets="")

    use_natural_gradient = True
    examples = (
        "input-dim=6 output-dim=5",
        "input-dim=13 output-dim=10 bias-mean=0.5 bias-stddev=0.2 rank-in=3 rank-out=2 alpha=2.5 update-period=2"
        " num-samples-history=500 orthonormal-constraint=1 max-change=1.5",
    )

    def describe(self, singular_values: bool) -> list[str]:
        return super().describe(singular_values) + self.entries(f"{_NATURAL_GRADIENT} alpha")


class LinearComponent(MatrixComponent):
    """No bias."""

    weights = matrix(token="<Params>")
    orthonormal_constraint = real(0.0, in_file=InFile.IF_SET)
    use_natural_gradient = boolean(True)
    rank_in = integer(half_rank(1, 20), allowed=POSITIVE, token="<RankInOut>")
    rank_out = integer(half_rank(0, 80), allowed=POSITIVE, token="")
    alpha = real(4.0, allowed=NON_NEGATIVE, sets="alpha alpha_in alpha_out")
    num_samples_history = real(2000.0, allowed=SAMPLES_HISTORY)
    update_period = integer(4, allowed=POSITIVE)

    examples = (
        "input-dim=5 output-dim=4",
        "input-dim=11 output-dim=3 use-natural-gradient=false orthonormal-constraint=-1.0 param-stddev=0.3",
        "input-dim=7 output-dim=12 rank-in=2 rank-out=-1 alpha=3 update-period=1 num-samples-history=100",
    )

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        if line.has("matrix"):
            self.weights, _ = weights_from_file(line, with_bias=False)
        else:
            self.weights = random_weights(line, random, *configured_dims(line))

    def check(self) -> None:
        check_shapes(self.weights, None)

    @property
    def is_preconditioned(self) -> bool:
        """Kaldi stores `use_natural_gradient` for this type, but trains with natural gradient either way."""
        return not self.is_gradient

    def describe(self, singular_values: bool) -> list[str]:
        return [
            *self.entries(self.info_entries),
            *summaries.norms("params", self.weights, singular_values),
            *self.entries(f"orthonormal-constraint? use-natural-gradient {_NATURAL_GRADIENT} alpha"),
        ]


class TdnnComponent(MatrixComponent):
    """Splices its input over time. The weights' columns are one block for each of `time_offsets`, in that order."""

    time_offsets = integers(allowed=OFFSETS)
    weights = matrix(token="<LinearParams>")
    bias = vector(empty, token="<BiasParams>")
    orthonormal_constraint = real(0.0)
    use_natural_gradient = boolean(True)
    num_samples_history = real(2000.0, allowed=SAMPLES_HISTORY)
    alpha_in = real(4.0, allowed=NON_NEGATIVE, token="<AlphaInOut>")
    alpha_out = real(4.0, allowed=NON_NEGATIVE, token="")
    alpha = real(allowed=NON_NEGATIVE, in_file=InFile.FORMER, sets="alpha_in alpha_out")
    rank_in = integer(half_rank(1, 20), allowed=POSITIVE, token="<RankInOut>")
    rank_out = integer(half_rank(0, 80), allowed=POSITIVE, token="")

    pools_uses = False
    examples = (
        "input-dim=4 output-dim=5 time-offsets=-1,0,1",
        "input-dim=6 output-dim=3 time-offsets=-3,0 use-bias=false orthonormal-constraint=-1 l2-regularize=0.01",
        "input-dim=3 output-dim=11 time-offsets=2,-1 use-natural-gradient=false bias-mean=0.1",
        "input-dim=5 output-dim=6 time-offsets=0 rank-in=2 rank-out=3 alpha-in=2 alpha-out=3 num-samples-history=900",
    )

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        self.require(line, "time_offsets")
        outputs, inputs = configured_dims(line)
        self.weights = random_weights(line, random, outputs, inputs * len(self.time_offsets))
        bias = random_bias(line, random, outputs, 1.0, with_mean=True)
        if line.get("use-bias", parse_boolean, True):
            self.bias = bias

    def check(self) -> None:
        check_shapes(self.weights, self.bias if self.bias.size else None)
        if self.weights.shape[1] % len(self.time_offsets):
            raise NnetError(f"{self.weights.shape[1]} columns do not split into {len(self.time_offsets)} time offsets")

    def forward(self, scope: Scope) -> Tensor:
        # Kaldi computes evenly spaced frames, and the unused ones count in its natural gradient.
        return scope.affine(regular_frames=self.is_preconditioned)

    def describe(self, singular_values: bool) -> list[str]:
        training = f"{_NATURAL_GRADIENT} alpha-in alpha-out" if self.use_natural_gradient else "use-natural-gradient"
        return [
            *self.entries(f"{self.info_entries} orthonormal-constraint? time-offsets"),
            *summaries.norms("linear-params", self.weights, singular_values),
            summaries.moments("bias", self.bias) if self.bias.size else "has-bias=false",
            *self.entries(training),
        ]


class FixedAffineComponent(Component):
    """Never trained, so it has no `parameters`."""

    weights = matrix(token="<LinearParams>")
    bias = vector(token="<BiasParams>")

    examples = ("input-dim=4 output-dim=6",)

    @classmethod
    def from_affine(cls, affine: AffineComponent) -> FixedAffineComponent:
        fixed = cls()
        fixed.weights, fixed.bias = affine.weights, affine.bias
        return fixed

    @property
    def input_dim(self) -> int:
        return int(self.weights.shape[1])

    @property
    def output_dim(self) -> int:
        return len(self.weights)

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        if line.has("matrix"):
            self.weights, self.bias = weights_from_file(line, with_bias=True)
        else:
            self.weights = gaussian(random, configured_dims(line), 1.0)
            self.bias = gaussian(random, (self.output_dim,), 1.0)

    def forward(self, scope: Scope) -> Tensor:
        return scope.spliced().times(scope.parameter("weights")) + scope.parameter("bias")

    def check(self) -> None:
        check_shapes(self.weights, self.bias)

    def describe(self, singular_values: bool) -> list[str]:
        return [
            *self.entries(self.info_entries),
            summaries.rms("linear-params", self.weights),
            summaries.moments("bias", self.bias),
        ]
