"""Constants that depend on the length, such as the rows that a descriptor picks."""

from collections.abc import Sequence

import numpy as np

from nnet.export.sizes import IrregularError, Probe, Size, Sizes, Varying, size_from
from nnet.export.values import Value, apply, as_reals, concatenate, constant, counting, integers, reshape, transpose
from nnet.tensor.operations import Array


def table(arrays: Sequence[Array], shape: Sizes, probes: tuple[Probe, ...]) -> Value:
    """The value that is `arrays[i]` at `probes[i]`.

    Along the axis that grows it is a head, a block for each added period, and a tail. Each entry moves by a fixed
    amount with the number of periods, and those of the blocks also from one block to the next.
    """
    if all(array is arrays[0] or np.array_equal(array, arrays[0], equal_nan=True) for array in arrays):
        return constant(arrays[0])
    axis, *others = [axis for axis, size in enumerate(shape) if isinstance(size, Varying)] or [0]
    if others or not shape:
        raise IrregularError
    order = [axis, *(other for other in range(len(shape)) if other != axis)]
    shortest, longer, longest, *_ = arrays = [array.transpose(order) for array in arrays]
    middle, size, rest = len(shortest) // 2, len(longer) - len(shortest), shortest.shape[1:]
    head, block, tail = shortest[:middle], longer[middle : middle + size], shortest[middle:]
    head_slope, tail_slope = longer[:middle] - head, longer[middle + size :] - tail
    first, second = longest[middle : middle + size], longest[middle + size : middle + 2 * size]
    block_slope, stride = first - block, second - first
    for (count, _), array in zip(probes, arrays, strict=True):
        blocks = block + block_slope * (count - 1) + np.multiply.outer(np.arange(count), stride)
        fitted = [head + head_slope * count, blocks.reshape(count * size, *rest), tail + tail_slope * count]
        if not np.array_equal(np.concatenate(fitted), array):
            raise IrregularError

    periods = size_from([probe.periods for probe in probes], probes)
    parts = [_moved(head, head_slope, periods)] if middle else []
    if size:
        numbers = reshape(as_reals(counting(periods)), (periods, 1, *(1,) * len(rest)))
        offsets = apply("Mul", (periods, size, *rest), numbers, constant(stride))
        added = apply("Add", offsets.shape, offsets, _moved(block - block_slope, block_slope, periods))
        parts.append(reshape(added, (periods * size, *rest)))
    return transpose(concatenate([*parts, _moved(tail, tail_slope, periods)], 0), np.argsort(order).tolist())


def _moved(start: Array, slope: Array, periods: Size) -> Value:
    if not slope.any():
        return constant(start)
    change = apply("Mul", start.shape, constant(slope), as_reals(integers(periods)))
    return apply("Add", start.shape, constant(start), change)
