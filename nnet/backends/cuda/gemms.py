"""Finds the quickest way to state a product over strided operands as calls to cuBLAS.

One call covers at most four axes: m, n, k and a batch. The other axes are a loop of calls. Copying an operand first
merges its axes and gives it a unit stride, at the price of the copy.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

from nnet.backends.cuda.device.cublas import GemmShape, Layout
from nnet.tensor.pattern import Pattern, Shape

LEFT, RIGHT, RESULT = range(3)

# A rough model of a large card. It only has to rank plans.
_LAUNCH_SECONDS = 3e-6
_PASS_SECONDS = 4e-12  # to read and write one element
_TILE = 64  # rows and columns
_TILE_STEP_SECONDS = 2e-10  # for one step along k, while the card is full
_TILE_OVERHEAD_STEPS = 64  # to read and write the tile
_BUSY_TILES = 256
_SPLIT_DEPTH = 256  # cuBLAS shares out the k of a lone product with few tiles, in pieces about this long
_MOST_INT = 2**31 - 1


class Role(IntEnum):
    BATCH = 0
    ROW = 1  # only the left operand moves
    COLUMN = 2  # only the right
    SUMMED = 3


class Axis(NamedTuple):
    dim: int
    strides: Shape  # of LEFT, RIGHT and RESULT

    @property
    def role(self) -> Role:
        left, right, result = self.strides
        if not result:
            return Role.SUMMED
        return Role.BATCH if bool(left) == bool(right) else Role.ROW if left else Role.COLUMN


_ABSENT = Axis(1, (0, 0, 0))


class Plan(NamedTuple):
    seconds: float
    copies: tuple[Pattern | None, ...]  # for LEFT and RIGHT: where to copy it to first, over the given axes
    shape: GemmShape
    swapped: bool  # whether A is the right operand
    origins: Shape  # the first call's offset into each operand or copy
    loops: tuple[Axis, ...]

    def calls(self) -> Iterator[tuple[list[int], bool]]:
        """The offsets of each call, and whether it is the first to write its part of the result."""
        for index in product(*(range(axis.dim) for axis in self.loops)):
            moves = list(zip(index, self.loops, strict=True))
            offsets = [
                origin + sum(count * axis.strides[operand] for count, axis in moves)
                for operand, origin in enumerate(self.origins)
            ]
            yield offsets, not any(count and axis.role == Role.SUMMED for count, axis in moves)


def pass_seconds(elements: int) -> float:
    """For a generated kernel."""
    return _LAUNCH_SECONDS + elements * _PASS_SECONDS


def axes_of(shape: Shape, *strides: Shape) -> tuple[Axis, ...]:
    return tuple(map(Axis, shape, zip(*strides, strict=True)))


@lru_cache(maxsize=4096)
def best_plan(axes: tuple[Axis, ...]) -> Plan:
    best = _plan(axes, ())
    for copied in ((LEFT,), (RIGHT,), (LEFT, RIGHT)):
        if best.loops or best.shape.batch > 1:
            best = min(best, _plan(axes, copied), key=lambda plan: plan.seconds)
    return best


def layout_in_order(dims: Shape, order: Sequence[int], signs: Sequence[int]) -> Pattern:
    """Contiguous, with the listed axes from outermost to innermost. Other axes get dim 1."""
    strides, size = [0] * len(dims), 1
    for axis in reversed(order):
        strides[axis], size = size * signs[axis], size * dims[axis]
    pattern = Pattern.strided([dim if axis in order else 1 for axis, dim in enumerate(dims)], strides)
    return pattern._replace(offset=-pattern.address_range()[0])


def _plan(axes: Sequence[Axis], copied: tuple[int, ...]) -> Plan:
    # Each axis takes its direction and its rank from an operand that stays in place. A copy follows it, so they merge.
    guides = [operand for operand in (LEFT, RIGHT, RESULT) if operand not in copied] + list(copied)
    leads = [next(filter(None, [axis.strides[operand] for operand in guides]), 0) for axis in axes]
    signs = [-1 if lead < 0 else 1 for lead in leads]
    order = [number for number, axis in enumerate(axes) if axis.dim > 1]
    order.sort(key=lambda number: (axes[number].role, -abs(leads[number])))
    copies = [_copy_layout(axes, operand, order, signs) if operand in copied else None for operand in (LEFT, RIGHT)]

    layouts = [*copies, None]
    origins = [layout.offset if layout else 0 for layout in layouts]
    merged: list[Axis] = []
    for number in order:
        dim, given = axes[number]
        strides = [layout.strides[number] if layout else old for layout, old in zip(layouts, given, strict=True)]
        if signs[number] < 0:
            origins = [origin + (dim - 1) * stride for origin, stride in zip(origins, strides, strict=True)]
            strides = [-stride for stride in strides]
        if merged and merged[-1].strides == tuple([stride * dim for stride in strides]):
            dim *= merged.pop().dim if merged[-1].dim * dim <= _MOST_INT else 1
        merged.append(Axis(dim, tuple(strides)))

    seconds, shape, swapped, loops = min(_choices(merged), key=lambda choice: choice[0])
    seconds += sum(pass_seconds(copy.num_elements) for copy in copies if copy)
    return Plan(seconds, tuple(copies), shape, swapped, tuple(origins), loops)


def _copy_layout(axes: Sequence[Axis], operand: int, order: list[int], signs: list[int]) -> Pattern:
    """The role that holds the operand's densest axis stays innermost, so that the copy reads neighbours."""
    moving = [number for number in order if axes[number].strides[operand]]
    matrix = [axes[number] for number in moving if axes[number].role != Role.BATCH]
    inner = min(matrix, key=lambda axis: abs(axis.strides[operand]), default=_ABSENT).role
    spanned = [number for number in order if number in moving or axes[number].role == Role.SUMMED]
    spanned.sort(key=lambda number: axes[number].role == inner)
    return layout_in_order(tuple([axis.dim for axis in axes]), spanned, signs)


def _choices(axes: list[Axis]) -> Iterator[tuple[float, GemmShape, bool, tuple[Axis, ...]]]:
    """Every call that cuBLAS accepts, with the time of the whole loop. A call of 1 x 1 x 1 is always among them."""
    roles = [axis.role for axis in axes]
    candidates = [
        [*(axis for axis, own in zip(axes, roles, strict=True) if own == role), _ABSENT]
        for role in (Role.ROW, Role.COLUMN, Role.SUMMED)
    ]
    batches = [axis for axis in axes if axis.strides[RESULT] and min(axis.strides) >= 0]
    total = prod(axis.dim for axis in axes)
    for rows, columns, depth in product(*candidates):
        # C is column-major. For a row-major result, compute its transpose by swapping the operands.
        swapped = rows.strides[RESULT] != 1 and (columns.strides[RESULT] == 1 or rows is not _ABSENT)
        m, n, a, b = (columns, rows, RIGHT, LEFT) if swapped else (rows, columns, LEFT, RIGHT)
        operands = (a, b, RESULT)
        found = list(filter(None, map(_matrix, operands, (m, depth, m), (depth, n, n))))
        if len(found) < len(operands) or found[-1][0]:
            continue
        for batch in (_ABSENT, *(axis for axis in batches if axis is not m and axis is not n)):
            layouts = [Layout(*matrix, batch.strides[operand]) for matrix, operand in zip(found, operands, strict=True)]
            shape = GemmShape(m.dim, n.dim, depth.dim, batch.dim, tuple(layouts))
            loops = tuple([axis for axis in axes if not any(axis is used for used in (m, n, depth, batch))])
            yield total // prod(shape[:4]) * _call_seconds(shape), shape, swapped, loops


def _matrix(operand: int, rows: Axis, columns: Axis) -> tuple[bool, int] | None:
    """Whether cuBLAS must transpose this matrix, and its leading dimension; None if it can read it neither way."""
    for transposed, inner, outer in ((False, rows, columns), (True, columns, rows)):
        leading = outer.strides[operand] if outer.dim > 1 else inner.dim
        if (inner.dim == 1 or inner.strides[operand] == 1) and inner.dim <= leading <= _MOST_INT:
            return transposed, leading
    return None


def _call_seconds(shape: GemmShape) -> float:
    tiles = -(-shape.m // _TILE) * -(-shape.n // _TILE) * shape.batch
    serial_depth = shape.k if shape.batch > 1 else min(shape.k, _SPLIT_DEPTH)
    steps = max(tiles * (shape.k + _TILE_OVERHEAD_STEPS), _BUSY_TILES * (serial_depth + _TILE_OVERHEAD_STEPS))
    return _LAUNCH_SECONDS + steps * _TILE_STEP_SECONDS
