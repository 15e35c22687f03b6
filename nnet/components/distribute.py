"""Moves blocks of columns onto the x index, so that later layers treat them alike."""

from __future__ import annotations

import numpy as np

from nnet.components.base import Component, check_divides
from nnet.components.config_line import ConfigLine
from nnet.components.fields import DIMENSION, Array, integer
from nnet.components.scope import Scope
from nnet.tensor.expression import Tensor
from nnet.tensor.indexing import take


class DistributeComponent(Component):
    """With b blocks of `block_dim` columns, the frame (t, x) is block x mod b of the input's frame (t, x div b)."""

    dim = integer(allowed=DIMENSION, token="<InputDim>", option="input-dim")
    block_dim = integer(allowed=DIMENSION, token="<OutputDim>", option="output-dim")

    examples = ("input-dim=6 output-dim=2",)

    @property
    def input_dim(self) -> int:
        return self.dim

    @property
    def output_dim(self) -> int:
        return self.block_dim

    def input_indexes(self, t: Array, x: Array) -> tuple[Array, Array]:
        return t, x // (self.dim // self.block_dim)

    def forward(self, scope: Scope) -> Tensor:
        x, blocks = scope.input().rows(scope.taps()[:, 0]), self.dim // self.block_dim
        wanted = x.constant(scope.x_indexes().reshape(-1, 1, 1, 1) % blocks)
        return take(x.reshape(*x.shape[:2], blocks, -1), wanted)

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        for option in ("input-dim", "output-dim"):
            line.require(option, str)

    def check(self) -> None:
        check_divides("output-dim", self.block_dim, self.dim)
