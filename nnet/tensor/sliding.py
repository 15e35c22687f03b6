"""Work over a window of frames that has no shared weights: plain sums, and sums with weights for each output."""

from math import prod

import numpy as np

from nnet.tensor.expression import Tensor, add_all
from nnet.tensor.graph import View
from nnet.tensor.indexing import Picked, indexed_sum
from nnet.tensor.operations import Array
from nnet.tensor.windows import Window


def sum_rows(source: Tensor, rows: Array) -> Tensor:
    """For each output, the sum of its `rows` [outputs, taps] of the first axis, where -1 stands for none.

    Nothing is subtracted, so a quiet stretch after a loud one keeps its precision.
    """
    if rows.size == source.shape[0] and ((rows < 0) | (rows == np.arange(rows.size).reshape(rows.shape))).all():
        # Each output has rows of its own. This form keeps the outputs apart, as a recurrence needs.
        blocks, absent = source.reshape(*rows.shape, *source.shape[1:]), (rows < 0).reshape(*rows.shape, 1, 1)
        blocks = blocks.constant(absent).choose(0, blocks) if absent.any() else blocks
        return blocks.sum(1).reshape(len(rows), *source.shape[1:])
    used = np.flatnonzero((rows >= 0).any(axis=0))
    rows = rows[:, used[0] : used[-1] + 1]
    outputs, taps = rows.shape
    if taps == 1:
        return source.rows(rows[:, 0])
    window = Window.matching(rows, source.shape[0])
    if window is None or window.dilation < 0:
        terms = np.nonzero(rows >= 0)
        picks, targets = (source.constant(table.reshape(1, 1, -1, 1)) for table in (rows[terms], terms[0]))
        total = indexed_sum([Picked(source.reshape(1, 1, source.shape[0], -1), picks)], targets, outputs)
        return total.reshape(outputs, *source.shape[1:])
    covered = _covering(source, window.extent())
    if outputs == 1:
        return covered.slice(0, range(0, covered.shape[0], window.dilation)).sum(0)
    if (window.step, window.dilation) == (taps, 1):
        return sum_rows(covered, np.arange(rows.size).reshape(rows.shape))
    return _sum_by_doubling(covered, window)


def _covering(source: Tensor, extent: range) -> Tensor:
    """These indexes of the first axis, with zeros for those that lie outside it."""
    inside = range(max(extent.start, 0), min(extent.stop, source.shape[0]))
    if inside == extent:
        return source.slice(0, inside)
    place = range(inside.start - extent.start, inside.stop - extent.start)
    return source.slice(0, inside).embed((len(extent), *source.shape[1:]), (place, *map(range, source.shape[1:])))


def _sum_by_doubling(runs: Tensor, window: Window) -> Tensor:
    """The window starts at row 0. Each pass doubles the taps summed in a row of `runs`, for one binary digit."""
    terms, start = [], 0
    for digit in range(window.taps.bit_length()):
        reach = window.dilation << digit
        if digit:
            length = runs.shape[0] - reach // 2
            runs = runs.slice(0, range(length)) + runs.slice(0, range(reach // 2, runs.shape[0]))
        if window.taps >> digit & 1:
            terms.append(runs.slice(0, range(start, start + window.step * (window.outputs - 1) + 1, window.step)))
            start += reach
    return add_all(terms)


def window_dots(vectors: Tensor, source: Tensor, window: Window) -> Tensor:
    """[outputs, ..., taps]: each of `vectors` [outputs, ..., dim] times the rows of `source` in its window."""
    left, right = vectors.detach(), source.detach()
    dots = (left.reshape(*left.shape[:-1], 1, -1) * _patches(right, window)).sum(-1)
    return dots.reshape(*dots.shape[:-1]).with_gradient(
        (vectors, lambda gradient: window_mix(gradient, right, window)),
        (source, lambda gradient: _spread(gradient, left, window, source.shape[0])),
    )


def window_mix(weights: Tensor, source: Tensor, window: Window) -> Tensor:
    """[outputs, ..., dim]: the rows of `source` in each window, summed with `weights` [outputs, ..., taps]."""
    left, right = weights.detach(), source.detach()
    return _weighted_sum(left, _patches(right, window)).with_gradient(
        (weights, lambda gradient: window_dots(gradient, right, window)),
        (source, lambda gradient: _spread(left, gradient, window, source.shape[0])),
    )


def _patches(source: Tensor, window: Window) -> Tensor:
    """A view [outputs, ..., taps, dim] of [rows, ..., dim]."""
    extent, last = window.extent(), len(source.shape) - 1
    dims = (window.outputs, *source.shape[1:-1], window.taps, source.shape[-1])
    steps = (window.step, *(1,) * (last - 1), window.dilation, 1)
    view = View(dims, (*range(last), 0, last), steps, (window.start - extent.start,))
    return Tensor(source.graph, source.graph.view(_covering(source, extent).node, view))


def _weighted_sum(weights: Tensor, patches: Tensor) -> Tensor:
    return (weights.reshape(*weights.shape, 1) * patches).sum(-2).reshape(*weights.shape[:-1], -1)


def _spread(weights: Tensor, vectors: Tensor, window: Window, length: int) -> Tensor:
    """The transpose of `window_mix`: each of `length` rows gathers the `vectors` of the outputs that read it."""
    graph, shape = weights.graph, (length, *vectors.shape[1:])
    parts = []
    for indexes, taps, readers in window.phases(length):
        extent, part = readers.extent(), graph.scalar(0)
        if taps and extent.start < window.outputs and extent.stop > 0:
            # Each reader sees the row through another tap, so its weights lie on a diagonal.
            flat = graph.contiguous(_covering(weights, extent).node)
            row, *between = (prod(weights.shape[axis:]) for axis in range(1, len(shape)))
            steps = (row, *between, readers.dilation * row + taps.step)
            origin = ((readers.start - extent.start) * row + taps.start,)
            view = View((len(indexes), *shape[1:-1], len(taps)), (0,) * len(steps), steps, origin)
            diagonals = Tensor(graph, graph.view(graph.reshape(flat, (prod(flat.shape),)), view))
            part = _weighted_sum(diagonals, _patches(vectors, readers)).node
        parts.append(((indexes, *map(range, shape[1:])), part))
    return Tensor(graph, graph.assemble(shape, parts))
