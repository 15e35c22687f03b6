"""The initial values of parameters, and the training options of the components that are built on one matrix."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnet.components.base import UpdatableComponent
from nnet.components.config_line import ConfigLine, parse_integer, parse_real
from nnet.components.fields import DIMENSION, NON_NEGATIVE, Allowed, Array, InFile, real
from nnet.components.preconditioning import Estimate, Preconditioning
from nnet.components.scope import Scope
from nnet.errors import NnetError
from nnet.io.tokens import read_object
from nnet.tensor.expression import Tensor

MAX_WEIGHTS = 2**31 - 1
SAMPLES_HISTORY = Allowed("above 0 and below 1000000", lambda value: 0 < value < 1e6)


class MatrixComponent(UpdatableComponent, abstract=True):
    """Has `weights` [outputs, inputs] and `bias` [outputs], which is empty if there is none.

    Each subclass declares the options that its files hold; the others keep the values below.
    """

    weight_decay = real(0.0, allowed=NON_NEGATIVE, in_file=InFile.IF_SET)  # an extension; it spares the bias

    weights: Array
    bias: Array = np.zeros(0, np.float32)
    orthonormal_constraint = 0.0
    use_natural_gradient = True
    rank_in = 0
    rank_out = 0
    alpha_in = 4.0
    alpha_out = 4.0
    update_period = 4
    num_samples_history = 2000.0
    num_minibatches_history = 0.0
    pools_uses = True

    @property
    def input_dim(self) -> int:
        return int(self.weights.shape[1]) // len(self.time_offsets)

    @property
    def output_dim(self) -> int:
        return len(self.weights)

    @property
    def is_preconditioned(self) -> bool:
        """Whether it trains with natural gradient."""
        return self.use_natural_gradient and not self.is_gradient

    def preconditioning(self) -> Sequence[Preconditioning]:
        inputs, outputs = (
            Estimate(rank, self.update_period, alpha, self.num_samples_history, self.num_minibatches_history)
            for rank, alpha in ((self.rank_in, self.alpha_in), (self.rank_out, self.alpha_out))
        )
        return [Preconditioning(tuple(self.parameters()), inputs, outputs, self.pools_uses)] * self.is_preconditioned

    def forward(self, scope: Scope) -> Tensor:
        return scope.affine()

    def parameters(self) -> dict[str, Array]:
        return {"weights": self.weights, "bias": self.bias} if self.bias.size else {"weights": self.weights}


def half_rank(axis: int, limit: int, extra: int = 0) -> Callable[[Any], int]:
    """The default natural-gradient rank: half of an axis of the weights (plus `extra`), at most `limit`."""
    return lambda component: min(limit, (int(component.weights.shape[axis]) + extra + 1) // 2)


def check_shapes(weights: Array, bias: Array | None) -> None:
    if weights.size == 0:
        raise NnetError("the weight matrix is empty")
    if bias is not None and len(bias) != len(weights):
        raise NnetError(f"the bias has {len(bias)} elements, but the weights have {len(weights)} rows")


def configured_dim(line: ConfigLine, name: str, default: int | None = None) -> int:
    if default is not None and not line.has(name):
        return default
    return DIMENSION.check(name, line.require(name, parse_integer))


def configured_dims(line: ConfigLine) -> tuple[int, int]:
    """(output-dim, input-dim), the order of a weight matrix's axes."""
    inputs, outputs = configured_dim(line, "input-dim"), configured_dim(line, "output-dim")
    return outputs, inputs


def gaussian(random: np.random.Generator, shape: tuple[int, ...], stddev: float) -> Array:
    if np.prod(shape, dtype=np.float64) > MAX_WEIGHTS:
        raise NnetError(f"{' x '.join(map(str, shape))} parameters exceed the limit of {MAX_WEIGHTS} in one matrix")
    if stddev == 0:
        return np.zeros(shape, np.float32)
    values = random.standard_normal(shape, np.float32)
    values *= np.float32(stddev)
    return values


def _stddev(line: ConfigLine, name: str, default: float) -> float:
    stddev = line.get(name, parse_real, default)
    return default if stddev < 0 else stddev


def random_weights(line: ConfigLine, random: np.random.Generator, rows: int, columns: int) -> Array:
    return gaussian(random, (rows, columns), _stddev(line, "param-stddev", columns**-0.5))


def random_bias(line: ConfigLine, random: np.random.Generator, size: int, stddev: float, with_mean: bool) -> Array:
    return random_vector(line, random, "bias", size, 0.0 if with_mean else None, stddev)


def random_vector(
    line: ConfigLine, random: np.random.Generator, prefix: str, size: int, mean: float | None, stddev: float = 0.0
) -> Array:
    """Takes `prefix-stddev` and, unless its default `mean` is None, `prefix-mean`."""
    shift = 0.0 if mean is None else line.get(f"{prefix}-mean", parse_real, mean)
    return gaussian(random, (size,), _stddev(line, f"{prefix}-stddev", stddev)) + np.float32(shift)


def vector_from_file(line: ConfigLine, option: str) -> Array:
    filename = line.require(option, str)
    with read_object(filename) as reader:
        values = reader.vector().astype(np.float32)
    if not values.size or not np.isfinite(values).all():
        raise NnetError(f"{filename} must hold a finite vector of at least 1 element")
    return values


def weights_from_file(
    line: ConfigLine, with_bias: bool, dims: tuple[str, str] = ("output-dim", "input-dim")
) -> tuple[Array, Array]:
    """The weights and bias in the file named by `matrix=`, whose last column is the bias if `with_bias`.

    `dims` are the options that may state the weights' rows and columns.
    """
    filename = line.require("matrix", str)
    with read_object(filename) as reader:
        values = reader.matrix().astype(np.float32)
    rows, columns = len(values), values.shape[1] - with_bias
    if rows < 1 or columns < 1 or not np.isfinite(values).all():
        raise NnetError(f"{filename} must hold a finite matrix of at least 1 x {1 + with_bias}")
    for name, size in ((dims[1], columns), (dims[0], rows)):
        if (stated := line.get(name, parse_integer, size)) != size:
            raise NnetError(f"{name}={stated}, but the matrix in {filename} gives {size}")
    return values[:, :columns].copy(), values[:, columns:].flatten()
