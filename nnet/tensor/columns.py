"""Operations on the columns of [frames, sequences, columns] tensors: permutations, sums and block products."""

import numpy as np

from nnet.tensor.expression import Tensor, concatenate
from nnet.tensor.operations import Array
from nnet.tensor.windows import Block, Spliced

_MOST_VIEWS = 8
_LARGEST_SELECTION_MATRIX = 2**20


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
    outputs, inputs = len(columns), value.shape[-1]
    if outputs * inputs <= _LARGEST_SELECTION_MATRIX:
        # A small product is quicker than two transposes, and keeps the frames apart, as a recurrence needs.
        selection = np.zeros((outputs, inputs + 1), np.float32)
        selection[np.arange(outputs)[:, None], columns] = 1
        return Spliced([Block.of_rows(value)]).times(value.constant(selection[:, :-1]))
    gathered = value.transpose(2, 0, 1).rows(columns.ravel()).reshape(*columns.shape, -1)
    return gathered.sum(1).reshape(outputs, *value.shape[:2]).transpose(1, 2, 0)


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
