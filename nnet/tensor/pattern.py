"""Strided maps from indexes to addresses, and the rewrites that keep their addresses."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnet.errors import NnetError

Shape = tuple[int, ...]

MAX_AXES = 6
_MAX_DIM = 2**31 - 1


class Pattern(NamedTuple):
    """Maps index i to the address `offset + sum(i[axis] * strides[axis])`, counted in elements.

    Axes are in NumPy's order. A "raxis" counts from the other end, so it survives padding on the left.
    An axis of dim 1 has stride 0; beside other patterns it broadcasts when read and sums when written.
    """

    dims: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def strided(cls, dims: Sequence[int], strides: Sequence[int], offset: int = 0) -> "Pattern":
        """Like the constructor, but clears the stride of each axis of dim 1."""
        cleared = [stride if dim != 1 else 0 for dim, stride in zip(dims, strides, strict=True)]
        return cls(tuple(dims), tuple(cleared), offset)

    @classmethod
    def contiguous(cls, dims: Sequence[int], offset: int = 0) -> "Pattern":
        """Row-major, with no gaps."""
        return cls(tuple(dims), _row_major_strides(tuple(dims)), offset)

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def num_elements(self) -> int:
        return prod(self.dims)

    @property
    def code(self) -> int:
        """Bit r: raxis r has dim > 1. Bits 8-10: 1 + the raxis of stride 1, or 0. Bit 11: a stride is negative."""
        strides = self.strides[::-1]
        code = sum(1 << raxis for raxis, dim in enumerate(reversed(self.dims)) if dim != 1)
        if 1 in strides:
            code |= (1 + strides.index(1)) << 8
        return code | any(stride < 0 for stride in strides) << 11

    def address_range(self) -> tuple[int, int]:
        """The lowest and the highest address."""
        spans = [(dim - 1) * stride for dim, stride in zip(self.dims, self.strides, strict=True)]
        return self.offset + sum(min(span, 0) for span in spans), self.offset + sum(max(span, 0) for span in spans)

    def addresses(self) -> NDArray[np.int64]:
        """Every address, as an array of shape `dims`."""
        result = np.array(self.offset, np.int64)
        for dim, stride in zip(self.dims, self.strides, strict=True):
            result = result[..., None] + np.arange(dim) * stride
        return result

    def is_contiguous(self) -> bool:
        return self.strides == Pattern.contiguous(self.dims).strides

    def is_valid(self) -> bool:
        """Whether this is a well-formed layout in which no address occurs twice.

        Each axis must fit within one step of the next. The sliding windows that a convolution reads do not.
        """
        if len(self.dims) != len(self.strides):
            return False
        axes = sorted((abs(stride), dim) for dim, stride in zip(self.dims, self.strides, strict=True))
        return (
            self.rank <= MAX_AXES
            and all(dim >= 1 and (stride == 0) == (dim == 1) for stride, dim in axes)
            and all(stride * dim <= outer for (stride, dim), (outer, _) in pairwise(axes))
            and self.address_range()[0] >= 0
        )

    def permute(self, axes: Sequence[int]) -> "Pattern":
        """Keep the listed axes, in that order."""
        return Pattern(tuple([self.dims[a] for a in axes]), tuple([self.strides[a] for a in axes]), self.offset)

    def padded(self, rank: int) -> "Pattern":
        """Add axes of dim 1 on the left, up to `rank`."""
        missing = rank - len(self.dims)
        return Pattern((1,) * missing + self.dims, (0,) * missing + self.strides, self.offset) if missing > 0 else self

    def transpose(self, first: int, second: int) -> "Pattern":
        axes = list(range(self.rank))
        first, second = self._axis(first), self._axis(second)
        axes[first], axes[second] = second, first
        return self.permute(axes)

    def transpose_r(self, first: int, second: int, grow: bool = False) -> "Pattern":
        """Swap two raxes. With `grow`, a raxis beyond the rank adds axes."""
        if min(first, second) < 0:
            raise NnetError(f"raxes must not be negative, got {first} and {second}")
        pattern = self.padded(max(first, second) + 1) if grow else self
        return pattern.transpose(-1 - first, -1 - second)

    def slice(self, axis: int, start: int, end: int) -> "Pattern":
        """Keep indexes `start <= i < end` of one axis."""
        axis, start, end = self._axis(axis), operator.index(start), operator.index(end)  # NumPy's integers overflow
        if not 0 <= start < end <= self.dims[axis]:
            raise NnetError(f"range {start}:{end} is empty or outside axis {axis} of {self}")
        dims = (*self.dims[:axis], end - start, *self.dims[axis + 1 :])
        return Pattern.strided(dims, self.strides, self.offset + start * self.strides[axis])

    def select(self, axis: int, index: int) -> "Pattern":
        """Fix the index of one axis, and drop the axis."""
        axis = self._axis(axis)
        return self.slice(axis, index, index + 1).permute([other for other in range(self.rank) if other != axis])

    def unsqueeze_r(self, raxis: int) -> "Pattern":
        """Insert an axis of dim 1, which gets this raxis."""
        if not 0 <= raxis <= self.rank:
            raise NnetError(f"cannot insert raxis {raxis} into {self}")
        axes = list(range(1, self.rank + 1))
        axes.insert(self.rank - raxis, 0)
        return self.padded(self.rank + 1).permute(axes)

    def combinable(self, inner: int, outer: int) -> bool:
        """Whether a step on `outer` continues where `inner` ends."""
        dims, strides, inner, outer = self.dims, self.strides, self._axis(inner), self._axis(outer)
        return (
            inner != outer and strides[outer] == strides[inner] * dims[inner] and dims[inner] * dims[outer] <= _MAX_DIM
        )

    def combine_axes(self, inner: int, outer: int) -> "Pattern":
        """Let `inner` cover both axes, and leave `outer` with dim 1."""
        if not self.combinable(inner, outer):
            raise NnetError(f"axes {inner} and {outer} of {self} cannot be combined")
        dims = list(self.dims)
        dims[inner], dims[outer] = dims[inner] * dims[outer], 1
        return Pattern.strided(dims, self.strides, self.offset)

    def remove_trivial_axes(self) -> "Pattern":
        return remove_trivial_axes([self])[0]

    def sort_axes(self) -> "Pattern":
        return sort_tuple_axes([self])[0]

    def compress(self) -> "Pattern":
        """The same set of addresses with the fewest axes, sorted and with positive strides."""
        return compress_patterns([self.sort_axes()])[0]

    def __str__(self) -> str:
        axes = " ".join(f"{dim}*{stride}" for dim, stride in zip(self.dims, self.strides, strict=True))
        return f"[{axes}{f' +{self.offset}' if self.offset else ''}]"

    def _axis(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank:
            raise NnetError(f"axis {axis} is outside {self}")
        return axis % self.rank


@lru_cache(maxsize=4096)
def _row_major_strides(dims: Shape) -> Shape:
    return tuple([prod(dims[axis + 1 :]) if dim != 1 else 0 for axis, dim in enumerate(dims)])


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    """Pad on the left with 1; on each axis, the dims other than 1 must agree."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            if dim != 1:
                if result[axis] not in (1, dim):
                    raise NnetError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
                result[axis] = dim
    return tuple(result)


# The functions below rewrite patterns that share one index, so that the set of address tuples stays the same.


def _aligned(patterns: Sequence[Pattern]) -> list[Pattern]:
    if not patterns:
        raise NnetError("at least one pattern is needed")
    rank = max(pattern.rank for pattern in patterns)
    return [pattern.padded(rank) for pattern in patterns]


def normalize_signs(patterns: Sequence[Pattern]) -> list[Pattern]:
    """Reverse each axis whose first nonzero stride is negative."""
    result = _aligned(patterns)
    for axis, strides in enumerate(zip(*(pattern.strides for pattern in result), strict=True)):
        if next(filter(None, strides), 0) < 0:
            result = [
                Pattern(dims, (*old[:axis], -old[axis], *old[axis + 1 :]), offset + (dims[axis] - 1) * old[axis])
                for dims, old, offset in result
            ]
    return result


def remove_trivial_axes(patterns: Sequence[Pattern]) -> list[Pattern]:
    """Drop the axes that have dim 1 in every pattern."""
    result = _aligned(patterns)
    columns = zip(*(pattern.dims for pattern in result), strict=True)
    kept = [axis for axis, dims in enumerate(columns) if max(dims) > 1]
    return [pattern.permute(kept) for pattern in result]


def sort_tuple_axes(patterns: Sequence[Pattern]) -> list[Pattern]:
    """Order the axes so that absolute stride, then dim, grows with the raxis. Earlier patterns decide first."""
    result = _aligned(patterns)
    axes = sorted(
        range(result[0].rank),
        key=lambda axis: [(abs(pattern.strides[axis]), pattern.dims[axis]) for pattern in result],
        reverse=True,
    )
    return [pattern.permute(axes) for pattern in result]


def compress_patterns(patterns: Sequence[Pattern]) -> list[Pattern]:
    """Normalise signs, combine the axes that combine in every pattern, and drop trivial ones."""
    result = remove_trivial_axes(normalize_signs(patterns))
    while True:
        axes = range(result[0].rank)
        for inner, outer in ((inner, outer) for inner in axes for outer in axes if inner != outer):
            if all(pattern.combinable(inner, outer) for pattern in result):
                result = remove_trivial_axes([pattern.combine_axes(inner, outer) for pattern in result])
                break
        else:
            return result
