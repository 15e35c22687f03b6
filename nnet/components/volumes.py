"""Components that see one frame as a volume [x, y, z], and slide a window over it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from math import prod

import numpy as np

from nnet.components import summaries
from nnet.components.base import Component
from nnet.components.config_line import ConfigLine, quoted
from nnet.components.fields import DIMENSION, Allowed, Declarer, Kind, integer, matrix, repeated_is_gradient, vector
from nnet.components.scope import Scope
from nnet.components.weights import (
    MatrixComponent,
    check_shapes,
    configured_dim,
    random_bias,
    random_weights,
    weights_from_file,
)
from nnet.errors import NnetError
from nnet.io.tokens import Reader, Writer
from nnet.tensor.expression import Rule, Tensor
from nnet.tensor.windows import Block, Spliced, Window

_ORDERS = ("yzx", "zyx")  # the fastest axis comes first; a file holds the position in this list


def _parse_order(text: str) -> int:
    if text not in _ORDERS:
        raise NnetError(f"expected yzx or zyx, found {quoted(text)}")
    return _ORDERS.index(text)


_order = Declarer[int](Kind(Reader.integer, Writer.integer, _parse_order))


def _windows(dims: Sequence[int], sizes: Sequence[int], steps: Sequence[int]) -> list[Window]:
    """For each axis, every position at which the window lies inside the volume."""
    for axis, dim, size in zip("xyz", dims, sizes, strict=False):
        if size > dim:
            raise NnetError(f"a window of {size} does not fit in input-{axis}-dim={dim}")
    axes = zip(dims, sizes, steps, strict=True)
    return [Window((dim - size) // step + 1, size, step=step) for dim, size, step in axes]


class ConvolutionComponent(MatrixComponent):
    """Filters [filt_x_dim, filt_y_dim, input_z_dim] slide over x and y. The output is a volume [x, y, filter]."""

    input_x_dim = integer(allowed=DIMENSION)
    input_y_dim = integer(allowed=DIMENSION)
    input_z_dim = integer(allowed=DIMENSION)
    filt_x_dim = integer(allowed=DIMENSION)
    filt_y_dim = integer(allowed=DIMENSION)
    filt_x_step = integer(allowed=DIMENSION)
    filt_y_step = integer(allowed=DIMENSION)
    input_vectorization = _order(
        _ORDERS.index("zyx"),
        allowed=Allowed("0 or 1", lambda value: value in (0, 1)),
        option="input-vectorization-order",
    )
    weights = matrix(token="<FilterParams>")
    bias = vector(token="<BiasParams>")
    is_gradient_again = repeated_is_gradient()

    use_natural_gradient = False
    examples = (
        "input-x-dim=3 input-y-dim=4 input-z-dim=2 filt-x-dim=2 filt-y-dim=3 filt-x-step=1 filt-y-step=1 num-filters=3",
        "input-x-dim=2 input-y-dim=5 input-z-dim=2 filt-x-dim=2 filt-y-dim=3 filt-x-step=1 filt-y-step=2 num-filters=2"
        " input-vectorization-order=yzx param-stddev=0.3 bias-stddev=0.1",
    )

    @property
    def input_dim(self) -> int:
        return self.input_x_dim * self.input_y_dim * self.input_z_dim

    @property
    def output_dim(self) -> int:
        return prod(window.outputs for window in self._windows()) * len(self.weights)

    def _windows(self) -> list[Window]:
        sizes, steps = (self.filt_x_dim, self.filt_y_dim), (self.filt_x_step, self.filt_y_step)
        return _windows((self.input_x_dim, self.input_y_dim), sizes, steps)

    def forward(self, scope: Scope) -> Tensor:
        value = scope.input()
        rows = value.shape[:2]
        if _ORDERS[self.input_vectorization] == "zyx":
            volume = value.reshape(*rows, self.input_x_dim, self.input_y_dim, self.input_z_dim)
        else:
            volume = value.reshape(*rows, self.input_x_dim, self.input_z_dim, self.input_y_dim).transpose(0, 1, 2, 4, 3)
        patches = Spliced([Block(volume, (*map(Window, rows), *self._windows()))])
        return patches.times(scope.parameter("weights")) + scope.parameter("bias")

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        self.require(line, "filt_x_dim", "filt_y_dim", "input_z_dim")
        if line.has("matrix"):
            self.weights, self.bias = weights_from_file(line, with_bias=True)
        else:
            self.weights = random_weights(line, random, configured_dim(line, "num-filters"), self._filter_dim())
            self.bias = random_bias(line, random, len(self.weights), 1.0, with_mean=False)

    def _filter_dim(self) -> int:
        return self.filt_x_dim * self.filt_y_dim * self.input_z_dim

    def check(self) -> None:
        check_shapes(self.weights, self.bias)
        DIMENSION.check("the size of a volume", max(self.input_dim, self.output_dim))
        if self.weights.shape[1] != self._filter_dim():
            raise NnetError(f"the weights have {self.weights.shape[1]} columns, but a filter has {self._filter_dim()}")

    def describe(self, singular_values: bool) -> list[str]:
        return [
            *self.entries(f"{self.info_entries} input-x-dim input-y-dim input-z-dim"),
            *self.entries("filt-x-dim filt-y-dim filt-x-step filt-y-step input-vectorization"),
            f"num-filters={len(self.weights)}",
            summaries.rms("filter-params", self.weights),
            summaries.moments("bias-params", self.bias),
        ]


class MaxpoolingComponent(Component):
    """The largest value in each pool. Every element that equals it gets the whole gradient."""

    input_x_dim = integer(allowed=DIMENSION)
    input_y_dim = integer(allowed=DIMENSION)
    input_z_dim = integer(allowed=DIMENSION)
    pool_x_size = integer(allowed=DIMENSION)
    pool_y_size = integer(allowed=DIMENSION)
    pool_z_size = integer(allowed=DIMENSION)
    pool_x_step = integer(allowed=DIMENSION)
    pool_y_step = integer(allowed=DIMENSION)
    pool_z_step = integer(allowed=DIMENSION)

    info_entries = (
        "input-x-dim input-y-dim input-z-dim pool-x-size pool-y-size pool-z-size pool-x-step pool-y-step pool-z-step"
    )
    examples = (
        "input-x-dim=1 input-y-dim=6 input-z-dim=2 pool-x-size=1 pool-y-size=3 pool-z-size=1"
        " pool-x-step=1 pool-y-step=3 pool-z-step=1",
        "input-x-dim=3 input-y-dim=2 input-z-dim=5 pool-x-size=2 pool-y-size=2 pool-z-size=3"
        " pool-x-step=1 pool-y-step=1 pool-z-step=2",
    )

    @property
    def input_dim(self) -> int:
        return prod(self._dims())

    @property
    def output_dim(self) -> int:
        return prod(window.outputs for window in self._windows())

    def _dims(self) -> tuple[int, int, int]:
        return self.input_x_dim, self.input_y_dim, self.input_z_dim

    def _windows(self) -> list[Window]:
        sizes = self.pool_x_size, self.pool_y_size, self.pool_z_size
        return _windows(self._dims(), sizes, (self.pool_x_step, self.pool_y_step, self.pool_z_step))

    def forward(self, scope: Scope) -> Tensor:
        value = scope.input()
        volume = value.reshape(*value.shape[:2], *self._dims())
        for axis, window in enumerate(self._windows(), start=2):
            reach = window.step * (window.outputs - 1) + 1
            volume = _largest([volume.slice(axis, range(tap, tap + reach, window.step)) for tap in range(window.taps)])
        return volume

    def check(self) -> None:
        DIMENSION.check("the size of a volume", max(self.input_dim, self.output_dim))


def _largest(values: Sequence[Tensor]) -> Tensor:
    if len(values) == 1:
        return values[0]
    largest = reduce(Tensor.maximum, (value.detach() for value in values))

    def rule(value: Tensor) -> Rule:
        return lambda gradient: gradient * value.equals(largest)

    return largest.with_gradient(*((value, rule(value.detach())) for value in values))
