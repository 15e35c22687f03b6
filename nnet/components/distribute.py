"""Moves blocks of columns onto the x index, so that later layers treat them alike."""

import numpy as np

from nnet.components.base import Component, check_divides
from nnet.components.config_line import ConfigLine
from nnet.components.fields import DIMENSION, Array, integer
from nnet.components.scope import Scope
from nnet.tensor.expression import Tensor

# An x this far off stands for "another frame". No input is expected there.
_ELSEWHERE = 2**13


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
        """A scope does not show x, so the taps spell the block: two read the frame, then one stands for each bit."""
        source, block = np.divmod(x, self.dim // self.block_dim)
        bits = np.arange(2 + (self.dim // self.block_dim - 1).bit_length())
        return t, source + _ELSEWHERE * (4 * block >> bits & 1)

    def can_compute(self, t: Array, present: Array) -> Array:
        return present[:, 0]

    def forward(self, scope: Scope) -> Tensor:
        x, rows = scope.input(), scope.taps()
        # In a recurrence, each tap that exists has a row of its own.
        is_elsewhere = np.where(rows[:, :1] == rows[:, 1:2], rows != rows[:, :1], rows < 0)[:, 2:]
        blocks = is_elsewhere @ (1 << np.arange(is_elsewhere.shape[1]))
        wanted = np.where(rows[:, 0] < 0, -1, rows[:, 0] * (self.dim // self.block_dim) + blocks)
        by_block = x.reshape(*x.shape[:2], -1, self.block_dim).transpose(0, 2, 1, 3)
        return by_block.reshape(-1, x.shape[1], self.block_dim).rows(wanted)

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        for option in ("input-dim", "output-dim"):
            line.require(option, str)

    def check(self) -> None:
        check_divides("output-dim", self.block_dim, self.dim)
