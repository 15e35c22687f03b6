"""ONNX values as expressions. Only those that the output needs are written, and layout changes of constants fold."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import TensorProto

from nnet.export.sizes import Size, Sizes, Varying
from nnet.tensor.operations import Array

# Operators of our own, which `serialization` resolves.
CONSTANT = "constant"  # has an `array`
ARGUMENT = "argument"  # an input of the model, or of a body
SIZE = "size"  # [1]: the attribute `size` at run time
RESULT = "result"  # output `index` of a Scan

_TO_THE_END = np.iinfo(np.int64).max
_serials = count()


@dataclass(eq=False)
class Value:
    """`layer` is the node of the network that it serves. Values are made after their inputs, in `serial` order."""

    operator: str
    inputs: tuple["Value", ...]
    shape: Sizes
    attributes: dict[str, Any] = field(default_factory=dict)
    array: Array | None = None
    layer: str = ""
    serial: int = field(default_factory=lambda: next(_serials))

    def is_scalar(self, number: float) -> bool:
        return self.array is not None and not self.shape and bool(self.array == number)


def apply(operator: str, shape: Sizes, *inputs: Value, **attributes: Any) -> Value:
    return Value(operator, inputs, shape, attributes)


def credited(value: Value, layer: str) -> Value:
    """Gives the value, and those behind it that have none yet, to this layer."""
    if not value.layer and layer:
        value.layer = layer
        for source in value.inputs:
            credited(source, layer)
    return value


def constant(values: ArrayLike, dtype: DTypeLike = np.float32) -> Value:
    array = np.asarray(values, dtype)
    return Value(CONSTANT, (), array.shape, array=array)


def integers(*sizes: Size | Value) -> Value:
    """An int64 vector. A value among them must be one of shape [1]."""
    if all(isinstance(size, int) for size in sizes):
        return constant(np.array(sizes), np.int64)
    if len(sizes) > 1:
        return concatenate([integers(size) for size in sizes], 0)
    if isinstance(size := sizes[0], Varying):
        size.coefficients()  # which refuses an irregular size while its node is known
    return size if isinstance(size, Value) else apply(SIZE, (1,), size=size)


def calculate(operator: str, *operands: Size | Value) -> Value:
    """Integer arithmetic on single numbers."""
    return apply(operator, (1,), *map(integers, operands))


def counting(stop: Size) -> Value:
    """0, 1, ... up to `stop`, as int64."""
    return apply("Range", (stop,), constant(0, np.int64), reshape(integers(stop), ()), constant(1, np.int64))


def as_reals(value: Value) -> Value:
    return apply("Cast", value.shape, value, to=TensorProto.FLOAT)


def as_integers(value: Value) -> Value:
    if value.array is not None:
        return constant(value.array, np.int64)
    return apply("Cast", value.shape, value, to=TensorProto.INT64)


def as_truths(value: Value) -> Value:
    if value.operator == "Cast" and value.inputs[0].operator in ("Greater", "Equal"):
        return value.inputs[0]
    return apply("Cast", value.shape, value, to=TensorProto.BOOL)


def _fixed(sizes: Sequence[Size]) -> tuple[int, ...] | None:
    fixed = tuple([size for size in sizes if isinstance(size, int)])
    return fixed if len(fixed) == len(sizes) else None


def reshape(value: Value, shape: Sizes) -> Value:
    if value.operator == "Reshape":
        value = value.inputs[0]
    if value.shape == shape:
        return value
    if value.array is not None and (fixed := _fixed(shape)) is not None:
        return constant(value.array.reshape(fixed), value.array.dtype)
    # 0 copies a dim and -1 infers one, which keeps most targets constant.
    target = [
        0 if isinstance(size, Varying) and value.shape[axis : axis + 1] == (size,) else size
        for axis, size in enumerate(shape)
    ]
    if unknown := [axis for axis, size in enumerate(target) if isinstance(size, Varying)]:
        target[unknown[0]] = -1
    return apply("Reshape", shape, value, integers(*target))


def transpose(value: Value, order: Sequence[int]) -> Value:
    shape = tuple([value.shape[axis] for axis in order])
    moved = [axis for axis in order if value.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(value, shape)
    if value.array is not None:
        return constant(value.array.transpose(order), value.array.dtype)
    return apply("Transpose", shape, value, perm=list(order))


def with_rank(value: Value, rank: int) -> Value:
    return reshape(value, (1,) * (rank - len(value.shape)) + value.shape)


def expand(value: Value, shape: Sizes) -> Value:
    padded = with_rank(value, len(shape))
    if padded.shape == shape:
        return padded
    target = [1 if own == size else size for own, size in zip(padded.shape, shape, strict=True)]
    return apply("Expand", shape, value, integers(*target))


def zeros(shape: Sizes) -> Value:
    return expand(constant(0), shape)


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    arrays = [part.array for part in parts if part.array is not None]
    if len(arrays) == len(parts):
        return constant(np.concatenate(arrays, axis), arrays[0].dtype)
    shape = parts[0].shape
    total = sum([part.shape[axis] for part in parts[1:]], shape[axis])
    return apply("Concat", (*shape[:axis], total, *shape[axis + 1 :]), *parts, axis=axis)


def cut(value: Value, ranges: dict[int, tuple[Size, Size, Size]]) -> Value:
    """For some axes: the first index to keep, how many, and their positive step."""
    ranges = {axis: own for axis, own in ranges.items() if own[1] != value.shape[axis]}
    if not ranges:
        return value
    shape = tuple([ranges[axis][1] if axis in ranges else dim for axis, dim in enumerate(value.shape)])
    starts, stops, steps = [], [], []
    for axis, (start, number, step) in ranges.items():
        # Counted from the end, most bounds are constant.
        starts.append(_bound(start, value.shape[axis]))
        stops.append(_bound(start + step * (number - 1) + 1, value.shape[axis]))
        steps.append(step)
    if value.array is not None and _fixed([*starts, *stops, *steps]):
        slices = dict(zip(ranges, map(slice, starts, stops, steps), strict=True))
        kept = value.array[tuple([slices.get(axis, slice(None)) for axis in range(len(shape))])]
        return constant(kept, kept.dtype)
    return apply("Slice", shape, value, integers(*starts), integers(*stops), integers(*ranges), integers(*steps))


def _bound(index: Size, dim: Size) -> Size:
    from_end = index - dim
    return index if isinstance(index, int) or isinstance(from_end, Varying) else from_end or _TO_THE_END


def gather(value: Value, indexes: Value, axis: int) -> Value:
    if value.array is not None and indexes.array is not None:
        return constant(value.array.take(indexes.array, axis))
    return apply("Gather", (*value.shape[:axis], *indexes.shape, *value.shape[axis + 1 :]), value, indexes, axis=axis)
