"""Components without parameters that combine or reorder the columns of a frame."""

from __future__ import annotations

import operator
from functools import reduce

import numpy as np

from nnet.components.base import Component, check_divides
from nnet.components.config_line import ConfigLine, parse_integers
from nnet.components.fields import DIMENSION, Allowed, Declarer, Kind, integer, integers, real
from nnet.components.scope import Scope
from nnet.components.weights import configured_dims
from nnet.errors import NnetError
from nnet.io.tokens import Reader, Writer
from nnet.tensor.columns import permute, sum_columns
from nnet.tensor.expression import Tensor


class FoldingComponent(Component, abstract=True):
    """Each output column is made of the same number of input columns."""

    input_dim = integer(allowed=DIMENSION)
    output_dim = integer(allowed=DIMENSION)

    def check(self) -> None:
        check_divides("output-dim", self.output_dim, self.input_dim)


class PnormComponent(FoldingComponent):
    """The 2-norm of each group of neighbouring columns."""

    examples = ("input-dim=12 output-dim=4", "input-dim=6 output-dim=1")

    def forward(self, scope: Scope) -> Tensor:
        value = scope.input()
        groups = value.reshape(*value.shape[:2], self.output_dim, -1)
        norms = groups.detach().square().sum(-1).sqrt()
        return norms.with_gradient((groups, lambda gradient: (norms > 0).choose(gradient / norms, 0) * groups.detach()))


class ElementwiseProductComponent(FoldingComponent):
    """The product of the blocks of `output_dim` columns."""

    examples = ("input-dim=8 output-dim=4", "input-dim=9 output-dim=3")

    def forward(self, scope: Scope) -> Tensor:
        value, width = scope.input(), self.output_dim
        return reduce(operator.mul, (value.slice(-1, range(at, at + width)) for at in range(0, self.input_dim, width)))


class SumBlockComponent(FoldingComponent):
    """The sum of the blocks of `output_dim` columns, times `scale`."""

    factor = real(1.0, token="<Scale>", option="scale")

    examples = ("input-dim=8 output-dim=4", "input-dim=15 output-dim=3 scale=0.2")

    def forward(self, scope: Scope) -> Tensor:
        value = scope.input()
        return value.reshape(*value.shape[:2], -1, self.output_dim).sum(2) * self.factor

    def describe(self, singular_values: bool) -> list[str]:
        return [*self.entries(self.info_entries), f"scale={self.factor:g}"]


class SumGroupComponent(Component):
    """The sum of each group of neighbouring columns."""

    sizes = integers(allowed=Allowed("one or more positive numbers", lambda value: min(value, default=0) > 0))

    examples = ("input-dim=12 output-dim=4", "sizes=3,1,4,2")

    @property
    def input_dim(self) -> int:
        return sum(self.sizes)

    @property
    def output_dim(self) -> int:
        return len(self.sizes)

    def forward(self, scope: Scope) -> Tensor:
        value = scope.input()
        if len(set(self.sizes)) == 1:
            return value.reshape(*value.shape[:2], self.output_dim, -1).sum(-1)
        ends = np.cumsum(self.sizes)
        columns = (ends - self.sizes)[:, None] + np.arange(max(self.sizes))
        return sum_columns(value, np.where(columns < ends[:, None], columns, -1))

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        if not line.has("sizes"):
            outputs, inputs = configured_dims(line)
            check_divides("output-dim", outputs, inputs)
            self.sizes = (inputs // outputs,) * outputs

    def check(self) -> None:
        DIMENSION.check("the sum of the sizes", self.input_dim)


def _read_column_map(reader: Reader) -> tuple[int, ...]:
    if not reader.binary or reader.peek(1) != b"F":
        return tuple(reader.integers())
    # Old binary files hold floats, whose last one was not written correctly.
    *columns, _ = np.rint(np.nan_to_num(reader.vector())).tolist() or [0]
    return (*map(int, columns), len(columns))


_column_map = Declarer[tuple[int, ...]](Kind(_read_column_map, Writer.integers, parse_integers))


class PermuteComponent(Component):
    """Column i of the output is column `column_map[i]` of the input."""

    column_map = _column_map()

    examples = (
        "column-map=2,0,1",
        "column-map=0,3,1,4,2,5",
        "column-map=0,1,6,2,3,7,4,5,8",
        "column-map=7,2,9,0,4,10,1,8,3,6,5",
    )

    @property
    def input_dim(self) -> int:
        return len(self.column_map)

    def forward(self, scope: Scope) -> Tensor:
        return permute(scope.input(), np.array(self.column_map))

    def check(self) -> None:
        DIMENSION.check("the length of column-map", self.input_dim)
        if missing := set(range(self.input_dim)).difference(self.column_map):
            raise NnetError(f"column-map must be a permutation, but it lacks column {min(missing)}")

    def describe(self, singular_values: bool) -> list[str]:
        shown = [*map(str, self.column_map[:5]), *["..."] * (self.input_dim > 5)]
        return [f"dim={self.input_dim} ", f"column-map=[ {' '.join(shown)} ]"]
