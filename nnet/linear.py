"""The linear operations of the compiler, on NumPy or CuPy arrays of float32 or float64.

Shapes are padded on the left with 1, and on each axis the dims other than 1 must agree. An input of dim 1 is
broadcast, and an output of dim 1 receives the sum. With `beta` 0 the output is never read. Each function
returns its output, and an input may overlap it.
"""

import sys
from collections.abc import Callable
from threading import Lock

import numpy as np

from nnet.backends.base import DeviceArray
from nnet.backends.selection import backend_of
from nnet.compiler.lowering import lower
from nnet.errors import NnetError
from nnet.tensor.expression import Tensor
from nnet.tensor.graph import Graph
from nnet.tensor.pattern import MAX_AXES, broadcast_shape

# All callers share one backend, and so one arena.
_running = Lock()


def copy(source: DeviceArray, out: DeviceArray) -> DeviceArray:
    """out = sum(source)"""
    return add_to(source, out, beta=0.0)


def add_to(source: DeviceArray, out: DeviceArray, *, alpha: float = 1.0, beta: float = 1.0) -> DeviceArray:
    """out = alpha * sum(source) + beta * out"""
    return _run(lambda summed, a: _sum(a, summed) * alpha, [source], out, beta)


def add(a: DeviceArray, b: DeviceArray, out: DeviceArray, *, alpha: float = 1.0, beta: float = 1.0) -> DeviceArray:
    """out = sum(alpha * a + beta * b)"""
    return _run(lambda summed, a, b: _sum(a * alpha + b * beta, summed), [a, b], out, 0.0)


def add_product(
    a: DeviceArray, b: DeviceArray, out: DeviceArray, *, alpha: float = 1.0, beta: float = 1.0
) -> DeviceArray:
    """out = alpha * sum(a * b) + beta * out"""
    return _run(lambda summed, a, b: _sum_product(a, b, summed) * alpha, [a, b], out, beta)


def matmul(
    a: DeviceArray, b: DeviceArray, out: DeviceArray | None = None, *, alpha: float = 1.0, beta: float = 0.0
) -> DeviceArray:
    """out = alpha * (a @ b) + beta * out. Batch axes broadcast, or are summed where `out` has dim 1."""
    _check_arrays([a, b] if out is None else [a, b, out])
    if min(a.ndim, b.ndim) == 0 or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise NnetError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    # As in NumPy, a vector is one row on the left or one column on the right, and the result lacks that axis.
    matrix_shape = a.shape[-2:-1] + b.shape[1:][-1:]
    if out is None:
        out, beta = _module_of(a).empty(broadcast_shape([a.shape[:-2], b.shape[:-2]]) + matrix_shape, a.dtype), 0.0
    elif out.shape[max(out.ndim - len(matrix_shape), 0) :] != matrix_shape:
        raise NnetError(f"the product of shapes {a.shape} and {b.shape} does not fit an output of shape {out.shape}")
    rows, columns = (None if operand.ndim == 1 else slice(None) for operand in (a, b))
    left, right = a[..., rows, :, None], b[..., None, :, columns]
    add_product(left, right, out[..., rows, None, columns], alpha=alpha, beta=beta)
    return out


def _sum(value: Tensor, summed: int) -> Tensor:
    """Over the last `summed` axes, which are dropped."""
    return value.sum(*range(-summed, 0)).reshape(*value.shape[:-summed]) if summed else value


def _sum_product(a: Tensor, b: Tensor, summed: int) -> Tensor:
    kept = list(zip(a.shape, b.shape, strict=True))[: len(a.shape) - summed]
    if summed and any(first > second for first, second in kept) and any(first < second for first, second in kept):
        return Tensor(a.graph, a.graph.product(a.node, b.node, summed))
    # No element is used twice by both sides, so memory sets the pace and one streaming pass is best.
    return _sum(a * b, summed)


def _module_of(array: DeviceArray) -> DeviceArray:
    return np if isinstance(array, np.ndarray) else sys.modules["cupy"]


def _check_arrays(arrays: list[DeviceArray]) -> None:
    kinds = (np.ndarray, *([sys.modules["cupy"].ndarray] if "cupy" in sys.modules else []))
    for array in arrays:
        if not isinstance(array, kinds):
            raise NnetError(f"expected a NumPy or CuPy array, got {type(array).__name__}")
        if array.dtype not in (np.float32, np.float64):
            raise NnetError(f"expected float32 or float64, got {array.dtype}")
    descriptions = dict.fromkeys(f"{array.dtype} on {getattr(array, 'device', 'cpu')}" for array in arrays)
    if len(descriptions) > 1:
        raise NnetError(f"the arrays must have one type and one device, got {' and '.join(descriptions)}")


def _run(formula: Callable[..., Tensor], inputs: list[DeviceArray], out: DeviceArray, beta: float) -> DeviceArray:
    """out = formula(summed, *inputs) + beta * out, where the inputs have their `summed` axes last."""
    _check_arrays([*inputs, out])
    shape = broadcast_shape([array.shape for array in (*inputs, out)])
    if sum(dim != 1 for dim in shape) > MAX_AXES:
        raise NnetError(f"at most {MAX_AXES} axes may have a dim other than 1, got {shape}")
    if not getattr(out.flags, "writeable", True) or not _has_plain_strides(out):
        raise NnetError("the output must be writeable, and its elements must not overlap")
    if 0 in shape:
        out[...] = out * beta if beta else 0
        return out

    may_share_memory = _module_of(out).may_share_memory
    inputs = [
        array if _has_plain_strides(array) and not may_share_memory(array, out) else array.copy() for array in inputs
    ]
    *inputs, target = (array[(None,) * (len(shape) - array.ndim) + (...,)] for array in (*inputs, out))
    # Loop in the order of the largest array's memory.
    strides = max([target, *inputs], key=lambda array: int(array.size)).strides
    order = sorted(range(len(shape)), key=lambda axis: (target.shape[axis] != shape[axis], -abs(strides[axis])))
    summed = sum(dim != whole for dim, whole in zip(target.shape, shape, strict=True))

    backend, graph = backend_of(out), Graph(out.dtype)
    with _running:
        variable = backend.borrow(target.transpose(order)[(..., *(0,) * summed)])
        result = formula(summed, *(Tensor.read(graph, backend.borrow(array.transpose(order))) for array in inputs))
        (result + Tensor.read(graph, variable) * beta if beta else result).store(variable)
        backend.run(lower(graph))
    return out


def _has_plain_strides(array: DeviceArray) -> bool:
    strides = [stride for dim, stride in zip(array.shape, array.strides, strict=True) if dim > 1]
    return not array.size or all(stride != 0 and stride % array.itemsize == 0 for stride in strides)
