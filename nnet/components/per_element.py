"""Components that scale or shift each column."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnet.components import summaries
from nnet.components.base import Component, UpdatableComponent
from nnet.components.config_line import ConfigLine, parse_real
from nnet.components.fields import (
    DIMENSION,
    NON_EMPTY,
    NON_NEGATIVE,
    POSITIVE,
    Array,
    InFile,
    boolean,
    integer,
    real,
    repeated_is_gradient,
    vector,
)
from nnet.components.preconditioning import Estimate, Preconditioning
from nnet.components.scope import Scope
from nnet.components.weights import SAMPLES_HISTORY, configured_dim, gaussian, random_vector, vector_from_file
from nnet.errors import NnetError
from nnet.tensor.expression import Tensor

_SMALLEST_SCALE = 1e-4


class PerElementScaleComponent(UpdatableComponent):
    """y = x * scales, trained by plain gradient descent."""

    scales = vector(allowed=NON_EMPTY, token="<Params>")

    file_option = "vector"
    examples = ("dim=5", "dim=11 param-mean=0.5 param-stddev=0.3 max-change=0.01 l2-regularize=0.1")

    @property
    def input_dim(self) -> int:
        return len(self.scales)

    def forward(self, scope: Scope) -> Tensor:
        value = scope.input()
        return value * scope.per_row("scales", value.shape)

    def parameters(self) -> dict[str, Array]:
        return {"scales": self.scales}

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        if not line.has(self.file_option):
            self.scales = random_vector(line, random, "param", configured_dim(line, "dim"), mean=1.0)
            return
        self.scales = vector_from_file(line, self.file_option)
        if (stated := configured_dim(line, "dim", self.input_dim)) != self.input_dim:
            raise NnetError(f"dim={stated}, but the vector has {self.input_dim} elements")

    def describe(self, singular_values: bool) -> list[str]:
        return [
            *self.entries(self.info_entries),
            *summaries.extremes("scales", self.scales),
            summaries.moments("scales", self.scales),
        ]


class NaturalGradientPerElementScaleComponent(PerElementScaleComponent):
    """The same function, trained with natural gradient."""

    is_gradient_again = repeated_is_gradient()
    rank = integer(8, allowed=POSITIVE)
    update_period = integer(10, allowed=POSITIVE)
    num_samples_history = real(2000.0, allowed=SAMPLES_HISTORY)
    alpha = real(4.0, allowed=NON_NEGATIVE)
    max_change_per_minibatch = real(in_file=InFile.FORMER, sets="")

    file_option = "scales"
    examples = ("dim=6", "dim=12 param-stddev=0.3 rank=3 update-period=2 num-samples-history=100 alpha=2")

    def preconditioning(self) -> Sequence[Preconditioning]:
        return [
            Preconditioning(("scales",), Estimate(self.rank, self.update_period, self.alpha, self.num_samples_history))
        ]

    def describe(self, singular_values: bool) -> list[str]:
        return super().describe(singular_values) + self.entries("rank update-period num-samples-history alpha")


class PerElementOffsetComponent(UpdatableComponent):
    """y = x + offsets, which are repeated for each block."""

    offsets = vector(allowed=NON_EMPTY)
    dim = integer(lambda self: len(self.offsets), allowed=DIMENSION, in_file=InFile.NEWER)
    use_natural_gradient = boolean(True, in_file=InFile.NEWER)

    examples = (
        "dim=5",
        "dim=12 block-dim=4 param-mean=0.5 param-stddev=0.2",
        "dim=6 use-natural-gradient=false learning-rate=0.01",
    )

    @property
    def input_dim(self) -> int:
        return self.dim

    @property
    def block_dim(self) -> int:
        return len(self.offsets)

    def forward(self, scope: Scope) -> Tensor:
        value = scope.input(self.block_dim)
        return value + scope.per_row("offsets", value.shape)

    def parameters(self) -> dict[str, Array]:
        return {"offsets": self.offsets}

    def preconditioning(self) -> Sequence[Preconditioning]:
        return [Preconditioning(("offsets",), Estimate(rank=20, update_period=4))] * self.use_natural_gradient

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        if line.has("vector"):
            self.offsets = vector_from_file(line, "vector")
        else:
            block_dim = configured_dim(line, "block-dim", configured_dim(line, "dim"))
            self.offsets = random_vector(line, random, "param", block_dim, mean=0.0)

    def check(self) -> None:
        self.check_blocks(self.block_dim)

    def describe(self, singular_values: bool) -> list[str]:
        return [
            *self.entries(self.info_entries),
            *summaries.extremes("offsets", self.offsets),
            *self.entries("block-dim use-natural-gradient"),
            summaries.moments("offsets", self.offsets),
        ]


class ScaleAndOffsetComponent(UpdatableComponent):
    """y = x * scales + offsets, both repeated for each block. A scale acts as at least 1e-4 in magnitude."""

    dim = integer(allowed=DIMENSION)
    scales = vector(allowed=NON_EMPTY)
    offsets = vector()
    use_natural_gradient = boolean(True)
    rank = integer(20, allowed=POSITIVE)

    examples = ("dim=5", "dim=12 block-dim=4 rank=2 max-change=0.5", "dim=6 use-natural-gradient=false")

    @property
    def input_dim(self) -> int:
        return self.dim

    def forward(self, scope: Scope) -> Tensor:
        value, stored = scope.input(len(self.scales)), scope.parameter("scales").detach()
        nonzero = (stored < 0).choose(stored.minimum(-_SMALLEST_SCALE), stored.maximum(_SMALLEST_SCALE))
        scales = nonzero.broadcast(value.shape).with_gradient((scope.per_row("scales", value.shape), lambda own: own))
        return value * scales + scope.per_row("offsets", value.shape)

    def parameters(self) -> dict[str, Array]:
        return {"scales": self.scales, "offsets": self.offsets}

    def preconditioning(self) -> Sequence[Preconditioning]:
        return [
            Preconditioning((name,), Estimate(self.rank)) for name in self.parameters() if self.use_natural_gradient
        ]

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        self.scales = np.ones(configured_dim(line, "block-dim", configured_dim(line, "dim")), np.float32)
        self.offsets = np.zeros_like(self.scales)

    def check(self) -> None:
        self.check_blocks(len(self.scales))
        if len(self.offsets) != len(self.scales):
            raise NnetError(f"there are {len(self.offsets)} offsets, but {len(self.scales)} scales")

    def describe(self, singular_values: bool) -> list[str]:
        return [
            *self.entries(f"{self.info_entries} rank"),
            *[f"block-size={len(self.scales)}"] * (len(self.scales) != self.dim),
            summaries.moments("scales", self.scales),
            summaries.moments("offsets", self.offsets),
        ]


class FixedScaleComponent(Component):
    """y = x * scales, never trained."""

    scales = vector(allowed=NON_EMPTY)

    examples = ("dim=5", "dim=4 scale=0.25")

    @property
    def input_dim(self) -> int:
        return len(self.scales)

    def forward(self, scope: Scope) -> Tensor:
        return scope.input() * scope.parameter("scales")

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        if line.has("scales"):
            self.scales = vector_from_file(line, "scales")
        elif line.has("scale"):
            self.scales = np.full(configured_dim(line, "dim"), line.require("scale", parse_real), np.float32)
        else:
            self.scales = gaussian(random, (configured_dim(line, "dim"),), 1.0)

    def describe(self, singular_values: bool) -> list[str]:
        return [*self.entries(self.info_entries), summaries.moments("scales", self.scales)]


class FixedBiasComponent(Component):
    """y = x + bias, never trained."""

    bias = vector(allowed=NON_EMPTY)

    examples = ("dim=5",)

    @property
    def input_dim(self) -> int:
        return len(self.bias)

    def forward(self, scope: Scope) -> Tensor:
        return scope.input() + scope.parameter("bias")

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        if line.has("bias"):
            self.bias = vector_from_file(line, "bias")
        else:
            self.bias = gaussian(random, (configured_dim(line, "dim"),), 1.0)

    def describe(self, singular_values: bool) -> list[str]:
        return [*self.entries(self.info_entries), summaries.moments("bias", self.bias)]
