"""The linear operations of the compiler, on NumPy or CuPy arrays of float32 or float64.

Shapes are padded on the left with 1, and on each axis the dims other than 1 must agree. An input of dim 1 is
broadcast, and an output of dim 1 receives the sum. With `beta` 0 the output is never read. Each function
returns its output, and an input may overlap it.
"""

import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from math import prod
from numbers import Real
from operator import mul
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from nnet.backends.base import DeviceArray
from nnet.backends.selection import backend_of
from nnet.compiler.lowering import lower
from nnet.errors import NnetError
from nnet.tensor.expression import Tensor
from nnet.tensor.graph import Graph
from nnet.tensor.operations import Array
from nnet.tensor.pattern import MAX_AXES, Shape, broadcast_shape

# NumPy gets through this many terms in the time that it takes to lower and link a program.
_MOST_NUMPY_TERMS = 32768
# Rounding errors grow with the length of a running sum, so a longer one is made of partial sums.
_LONGEST_SUM = 4096
# Vectors run along the last axis. In a sum, strided ones do better than ones that hold fewer elements than this.
_SHORTEST_ROW = 5

# All callers share one backend, and so one arena. A fork waits its turn, or the child's lock would stay held.
_running = Lock()
os.register_at_fork(before=_running.acquire, after_in_parent=_running.release, after_in_child=_running.release)


def copy(source: DeviceArray, out: DeviceArray) -> DeviceArray:
    """out = sum(source)"""
    return add_to(source, out, beta=0.0)


def add_to(source: DeviceArray, out: DeviceArray, *, alpha: float = 1.0, beta: float = 1.0) -> DeviceArray:
    """out = alpha * sum(source) + beta * out"""
    _run(_itself, _checked(source, out), *_factors(alpha, beta))
    return out


def add(a: DeviceArray, b: DeviceArray, out: DeviceArray, *, alpha: float = 1.0, beta: float = 1.0) -> DeviceArray:
    """out = sum(alpha * a + beta * b)"""
    alpha, beta = _factors(alpha, beta)
    _run(lambda a, b: a * alpha + b * beta, _checked(a, b, out), 1.0, 0.0)
    return out


def add_product(
    a: DeviceArray, b: DeviceArray, out: DeviceArray, *, alpha: float = 1.0, beta: float = 1.0
) -> DeviceArray:
    """out = alpha * sum(a * b) + beta * out"""
    _run(mul, _checked(a, b, out), *_factors(alpha, beta))
    return out


def matmul(
    a: DeviceArray, b: DeviceArray, out: DeviceArray | None = None, *, alpha: float = 1.0, beta: float = 0.0
) -> DeviceArray:
    """out = alpha * (a @ b) + beta * out. Batch axes broadcast, or are summed where `out` has dim 1."""
    a, b, *given = _checked(a, b) if out is None else _checked(a, b, out)
    if min(a.ndim, b.ndim) == 0 or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise NnetError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    # As in NumPy, a vector is one row on the left or one column on the right, and the result lacks that axis.
    matrix_shape = a.shape[-2:-1] + b.shape[1:][-1:]
    if out is None:
        out, beta = _empty(broadcast_shape([a.shape[:-2], b.shape[:-2]]) + matrix_shape, a), 0.0
    elif out.shape[max(out.ndim - len(matrix_shape), 0) :] != matrix_shape:
        raise NnetError(f"the product of shapes {a.shape} and {b.shape} does not fit an output of shape {out.shape}")
    rows, columns = (None if operand.ndim == 1 else slice(None) for operand in (a, b))
    target = (given[0] if given else out)[..., rows, None, columns]
    _run(mul, [a[..., rows, :, None], b[..., None, :, columns], target], *_factors(alpha, beta))
    return out


def _itself(value: Any) -> Any:
    return value


def _factors(alpha: float, beta: float) -> tuple[float, float]:
    if not (isinstance(alpha, float | Real) and isinstance(beta, float | Real)):
        raise NnetError(f"alpha and beta must be real numbers, got {alpha!r} and {beta!r}")
    return float(alpha), float(beta)


def _checked(*arrays: DeviceArray) -> list[DeviceArray]:
    """Subclasses such as `numpy.matrix` become plain views, since they index and multiply in their own ways."""
    kinds = (np.ndarray, sys.modules["cupy"].ndarray) if "cupy" in sys.modules else np.ndarray
    for array in arrays:
        if not isinstance(array, kinds):
            raise NnetError(f"expected a NumPy or CuPy array, got {type(array).__name__}")
        if array.dtype != np.float32 and array.dtype != np.float64:
            raise NnetError(f"expected float32 or float64, got {array.dtype}")
        if array.dtype != arrays[0].dtype or array.device != arrays[0].device:
            first, other = (f"{each.dtype} on {each.device}" for each in (arrays[0], array))
            raise NnetError(f"the arrays must have one type and one device, got {first} and {other}")
    return [np.asarray(array) if isinstance(array, np.ndarray) else array for array in arrays]


def _module_of(array: DeviceArray) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["cupy"]


def _empty(shape: Shape, like: DeviceArray) -> DeviceArray:
    with nullcontext() if isinstance(like, np.ndarray) else like.device:
        return _module_of(like).empty(shape, like.dtype)


def _has_whole_strides(array: DeviceArray) -> bool:
    return not any(stride % array.itemsize for dim, stride in zip(array.shape, array.strides, strict=True) if dim > 1)


def _may_overlap_itself(array: DeviceArray) -> bool:
    """False for every slice or transpose of a dense array."""
    span = array.itemsize
    for stride, dim in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if dim > 1 and stride < span:
            return bool(array.size)
        span += stride * (dim - 1)
    return False


def _run(term: Callable[..., Any], arrays: list[DeviceArray], alpha: float, beta: float) -> None:
    """The last array is the output."""
    shape, out = broadcast_shape([array.shape for array in arrays]), arrays[-1]
    if len(shape) - shape.count(1) > MAX_AXES:
        raise NnetError(f"at most {MAX_AXES} axes may have a dim other than 1, got {shape}")
    if not getattr(out.flags, "writeable", True):
        raise NnetError("the output is read-only")
    if not out.flags.c_contiguous and (_may_overlap_itself(out) or not _has_whole_strides(out)):
        raise NnetError(f"the output's elements overlap or are unaligned: shape {out.shape}, strides {out.strides}")
    *inputs, out = (array[(None,) * (len(shape) - array.ndim) + (...,)] for array in arrays)
    with np.errstate(all="ignore"):
        if 0 in shape:
            out[...] = out * beta if beta else 0
        else:
            _Sum(term, inputs, out, alpha, beta).run()


class _Sum(NamedTuple):
    """out = alpha * sum(term(*inputs)) + beta * out, for arrays of one rank. `term` takes arrays or tensors."""

    term: Callable[..., Any]
    inputs: list[DeviceArray]
    out: DeviceArray
    alpha: float = 1.0
    beta: float = 0.0

    def run(self) -> None:
        shape = tuple(map(max, zip(self.out.shape, *(array.shape for array in self.inputs), strict=True)))
        summed = [axis for axis, dim in enumerate(self.out.shape) if dim != shape[axis]]
        if prod(shape) <= _MOST_NUMPY_TERMS and _numpy_may_compute(self.out):
            self._run_in_numpy(summed)
        elif any(array.strides[axis] == 0 < dim - 1 for array in self.inputs for axis, dim in enumerate(array.shape)):
            self._without_repeats(shape, summed).run()
        elif not self._run_in_blas(summed):
            self._run_compiled(shape, summed)

    def _run_in_numpy(self, summed: list[int]) -> None:
        value = self.term(*self.inputs)
        if summed:
            value = value.sum(tuple(summed), np.float64, keepdims=True)
        if self.alpha != 1:
            value = value * self.alpha
        self.out[...] = value + self.out * self.beta if self.beta else value

    def _without_repeats(self, shape: Shape, summed: list[int]) -> "_Sum":
        """An axis of stride 0 gets dim 1. Where no input is left to vary along a sum, that becomes a factor."""
        inputs = [array[tuple([slice(None if step else 1) for step in array.strides])] for array in self.inputs]
        repeats = prod(shape[axis] for axis in summed if all(array.shape[axis] == 1 for array in inputs))
        return self._replace(inputs=inputs, alpha=self.alpha * repeats)

    def _one_sided_axes(self, summed: list[int]) -> tuple[list[int], list[int]]:
        """The rows and the columns of a product: the kept axes that only its first, or only its second, input has."""
        if self.term is not mul or not summed:
            return [], []
        first, second = (array.shape for array in self.inputs)
        kept = [axis for axis in range(len(first)) if axis not in summed]
        return [a for a in kept if first[a] > second[a]], [a for a in kept if first[a] < second[a]]

    def _run_in_blas(self, summed: list[int]) -> bool:
        """Takes the products that NumPy can pass to BLAS as they lie. That needs no linking, and often no packing."""
        sides, rank = self._one_sided_axes(summed), self.out.ndim
        if not any(sides) or len(summed) != 1 or not _numpy_may_compute(self.out):
            return False
        # Two new axes of dim 1 stand in for missing rows or columns. All other axes are batch axes.
        a, b, out = (array[..., None, None] for array in (*self.inputs, self.out))
        rows = min(sides[0], key=a.strides.__getitem__, default=rank)
        columns = min(sides[1], key=b.strides.__getitem__, default=rank + 1)
        last = [rows, *summed, columns]
        order = [axis for axis in range(rank + 2) if axis not in last] + last
        a, b, out = a.transpose(order)[..., 0], b.transpose(order)[..., 0, :, :], out.transpose(order)[..., 0, :]
        if a.shape[-1] != b.shape[-2] or not (_suits_blas(a) and _suits_blas(b)):
            return False
        if self.alpha == 1 and self.beta == 0 and _suits_blas(out):
            np.matmul(a, b, out=out)
        else:
            _Sum(_itself, [a @ b], out, self.alpha, self.beta).run()
        return True

    def _run_compiled(self, shape: Shape, summed: list[int]) -> None:
        # Unless both inputs are used many times, memory sets the pace, and one pass in its order is best.
        is_product = all(self._one_sided_axes(summed))
        strides = max([self.out, *self.inputs], key=lambda array: int(array.size)).strides
        order = sorted(
            range(len(shape)), key=lambda axis: (is_product and axis in summed, shape[axis] > 1, -abs(strides[axis]))
        )
        terms = prod(shape[axis] for axis in summed)
        if terms > _LONGEST_SUM and not is_product:
            axis = min(summed, key=order.index)
            self._run_in_blocks(axis, shape[axis], max(1, _LONGEST_SUM * shape[axis] // terms))
            return
        if summed and not is_product and len(order) > 1 and shape[order[-1]] < _SHORTEST_ROW <= shape[order[-2]]:
            order[-2:] = order[-1], order[-2]

        inputs = [array.transpose(order) for array in map(self._independent, self.inputs)]
        out, graph = self.out.transpose(order), Graph(self.out.dtype)
        with _running:
            backend = backend_of(out)
            tensors = [Tensor.read(graph, backend.borrow(array)) for array in inputs]
            if is_product:
                out = out[(..., *(0,) * len(summed))]
                value = Tensor(graph, graph.product(tensors[0].node, tensors[1].node, len(summed)))
            else:
                value = self.term(*tensors).sum(*map(order.index, summed)) if summed else self.term(*tensors)
            variable, value = backend.borrow(out), value * self.alpha
            (value + Tensor.read(graph, variable) * self.beta if self.beta else value).store(variable)
            backend.run(lower(graph))

    def _independent(self, array: DeviceArray) -> DeviceArray:
        """The input, or a copy if a backend could not read it where it lies."""
        if _has_whole_strides(array) and not _module_of(array).may_share_memory(array, self.out):
            return array
        duplicate = _empty(array.shape, array)
        duplicate[...] = array
        return duplicate

    def _run_in_blocks(self, axis: int, length: int, block: int) -> None:
        """Sums each block of indexes on one axis, and what is left over, and then adds those sums."""
        count, before = length // block, (slice(None),) * axis
        partial = _empty((*self.out.shape[:axis], -(-length // block), *self.out.shape[axis + 1 :]), self.out)

        def blocks(array: DeviceArray, size: int) -> DeviceArray:
            dims = (count, size) if array.shape[axis] > 1 else (1, 1)
            return array[(*before, slice(prod(dims)))].reshape(*array.shape[:axis], *dims, *array.shape[axis + 1 :])

        def rest(array: DeviceArray, size: int) -> DeviceArray:
            return array[(*before, slice(count * size, None))] if array.shape[axis] > 1 else array

        for part in (blocks, rest) if length % block else (blocks,):
            _Sum(self.term, [part(array, block) for array in self.inputs], part(partial, 1)).run()
        _Sum(_itself, [partial], self.out, self.alpha, self.beta).run()


def _numpy_may_compute(array: DeviceArray) -> bool:
    return isinstance(array, np.ndarray)


def _suits_blas(matrices: Array) -> bool:
    """Whether each matrix of a batch is a vector, or is dense along one axis, with positive strides."""
    strides = [stride for dim, stride in zip(matrices.shape[-2:], matrices.strides[-2:], strict=True) if dim > 1]
    return min(strides, default=1) > 0 and (len(strides) < 2 or matrices.itemsize in strides)
