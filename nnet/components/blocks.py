"""Affine components that treat blocks of columns apart."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnet.components import summaries
from nnet.components.base import check_divides
from nnet.components.config_line import ConfigLine
from nnet.components.fields import DIMENSION, integer, matrix, vector
from nnet.components.preconditioning import Estimate, Preconditioning
from nnet.components.scope import Scope
from nnet.components.weights import (
    MatrixComponent,
    check_shapes,
    configured_dim,
    configured_dims,
    random_bias,
    random_weights,
)
from nnet.tensor.columns import times_blocks
from nnet.tensor.expression import Tensor
from nnet.tensor.windows import Block, Spliced


def _block_dims(line: ConfigLine, option: str) -> tuple[int, int]:
    """The outputs and inputs of one block, where this option counts the blocks."""
    blocks, (outputs, inputs) = configured_dim(line, option), configured_dims(line)
    check_divides(option, blocks, inputs)
    check_divides(option, blocks, outputs)
    return outputs // blocks, inputs // blocks


def _describe(component: MatrixComponent, option: str) -> list[str]:
    return [
        *component.entries(f"{component.info_entries} {option}"),
        summaries.rms("linear-params", component.weights),
        summaries.moments("bias", component.bias),
    ]


class RepeatedAffineComponent(MatrixComponent):
    """One affine map, applied to each of `num_repeats` blocks."""

    num_repeats = integer(allowed=DIMENSION)
    weights = matrix(token="<LinearParams>")
    bias = vector(token="<BiasParams>")

    use_natural_gradient = False
    examples = (
        "input-dim=12 output-dim=6 num-repeats=3",
        "input-dim=4 output-dim=5 num-repeats=1 param-stddev=0.2 bias-mean=1 bias-stddev=0.5",
    )

    @property
    def input_dim(self) -> int:
        return int(self.weights.shape[1]) * self.num_repeats

    @property
    def output_dim(self) -> int:
        return len(self.weights) * self.num_repeats

    def forward(self, scope: Scope) -> Tensor:
        blocks = Spliced([Block.of_rows(scope.input(self.weights.shape[1]))])
        return blocks.times(scope.parameter("weights")) + scope.parameter("bias")

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        self.weights = random_weights(line, random, *_block_dims(line, "num-repeats"))
        self.bias = random_bias(line, random, len(self.weights), 0.0, with_mean=True)

    def check(self) -> None:
        check_shapes(self.weights, self.bias)
        DIMENSION.check("num-repeats times the size of a block", max(self.input_dim, self.output_dim))

    def describe(self, singular_values: bool) -> list[str]:
        return _describe(self, "num-repeats")


class NaturalGradientRepeatedAffineComponent(RepeatedAffineComponent):
    """The same function, with natural gradient on the input side."""

    examples = ("input-dim=12 output-dim=15 num-repeats=3", "input-dim=2 output-dim=8 num-repeats=2 bias-stddev=0.5")

    def preconditioning(self) -> Sequence[Preconditioning]:
        rank = min(max(self.weights.shape[1] // 2, 1), 40)
        return [Preconditioning(("weights", "bias"), Estimate(rank, update_period=4))]


class BlockAffineComponent(MatrixComponent):
    """Each of `num_blocks` blocks has an affine map of its own. Their weights are stacked: [outputs, block inputs]."""

    num_blocks = integer(allowed=DIMENSION)
    weights = matrix(token="<LinearParams>")
    bias = vector(token="<BiasParams>")

    use_natural_gradient = False
    examples = (
        "input-dim=12 output-dim=6 num-blocks=3",
        "input-dim=4 output-dim=5 num-blocks=1 param-stddev=0.2 bias-mean=1 bias-stddev=0.5",
    )

    @property
    def input_dim(self) -> int:
        return int(self.weights.shape[1]) * self.num_blocks

    def forward(self, scope: Scope) -> Tensor:
        value, weights = scope.input(), scope.parameter("weights")
        blocks = value.reshape(*value.shape[:2], self.num_blocks, -1)
        products = times_blocks(blocks, weights.reshape(self.num_blocks, -1, weights.shape[1]))
        return products + scope.parameter("bias").reshape(self.num_blocks, -1)

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        outputs, inputs = _block_dims(line, "num-blocks")
        self.weights = random_weights(line, random, outputs * self.num_blocks, inputs)
        self.bias = random_bias(line, random, self.output_dim, 1.0, with_mean=True)

    def check(self) -> None:
        check_shapes(self.weights, self.bias)
        check_divides("num-blocks", self.num_blocks, self.output_dim)

    def describe(self, singular_values: bool) -> list[str]:
        return _describe(self, "num-blocks")
