"""Operations on the columns of [frames, sequences, columns] tensors: permutations, sums and block products."""

import numpy as np

from nnet.tensor.expression import Tensor, concatenate
from nnet.tensor.indexing import Picked, indexed_sum
from nnet.tensor.operations import Array

_MOST_VIEWS = 8


def permute(value: Tensor, columns: Array) -> Tensor:
    """Column i of the result is `columns[i]`. Transposing or interleaving a few ranges of columns takes only views."""
    heights = np.flatnonzero(len(columns) % np.arange(1, len(columns) + 1) == 0) + 1
    for height in heights.tolist():
        for transposed in (False, True):
            if parts := _views(value, columns.reshape(height, -1), transposed):
                return concatenate(parts)
    return sum_columns(value, columns[:, None])


def _views(value: Tensor, grid: Array, transposed: bool) -> list[Tensor]:
    """Cuts the grid into a few rectangles that are each a range of columns, row by row or else column by column."""
    height, rows = len(grid), value.shape[:2]
    cuts = np.flatnonzero(np.diff(grid[0]) != (height if transposed else 1)) + 1
    if len(cuts) >= _MOST_VIEWS:
        return []
    rectangles = [rectangle.T if transposed else rectangle for rectangle in np.hsplit(grid, cuts)]
    if any((np.diff(rectangle.ravel()) != 1).any() for rectangle in rectangles):
        return []
    parts = [value.slice(-1, range(own.min(), own.max() + 1)).reshape(*rows, *own.shape) for own in rectangles]
    return [part.transpose(0, 1, 3, 2) for part in parts] if transposed else parts


def sum_columns(value: Tensor, columns: Array) -> Tensor:
    """Column i of the result is the sum of the distinct columns `columns[i]`, where -1 stands for none."""
    terms = np.nonzero(columns >= 0)
    picks, targets = (value.constant(table.reshape(1, 1, -1, 1)) for table in (columns[terms], terms[0]))
    total = indexed_sum([Picked(value.reshape(*value.shape, 1), picks)], targets, len(columns))
    return total.reshape(*total.shape[:3])


def times_blocks(value: Tensor, weights: Tensor) -> Tensor:
    """[frames, sequences, blocks, units]: each block of `value` times its own of `weights` [blocks, units, columns]."""
    graph, inputs, matrices = value.graph, value.detach(), weights.detach()

    def correlate(gradient: Tensor) -> Tensor:
        left, right = (side.transpose(2, 3, 0, 1) for side in (gradient, inputs))
        left = left.reshape(*left.shape[:2], 1, *left.shape[2:])
        return Tensor(graph, graph.product(left.node, right.reshape(right.shape[0], 1, *right.shape[1:]).node, 2))

    product = graph.product(inputs.reshape(*value.shape[:3], 1, -1).node, matrices.node, 1)
    rules = [(value, lambda gradient: times_blocks(gradient, matrices.transpose(0, 2, 1))), (weights, correlate)]
    return Tensor(graph, product, rules)
