"""Products with sliding windows: affine layers over spliced frames, TDNNs and convolutions are all this one."""

from collections.abc import Sequence
from itertools import accumulate, product
from math import prod
from typing import NamedTuple

import numpy as np

from nnet.tensor.expression import Rule, Tensor, add_all, concatenate
from nnet.tensor.graph import Region, View
from nnet.tensor.operations import Array


class Window(NamedTuple):
    """Along one axis, tap k of output o reads index `start + step * o + dilation * k`. Outside the axis lie zeros."""

    outputs: int
    taps: int = 1
    start: int = 0
    step: int = 1
    dilation: int = 1

    @classmethod
    def matching(cls, rows: Array, length: int) -> "Window | None":
        """The window that reads these [outputs, taps] rows (-1 for zeros) of an axis of this length, if one does."""
        outputs, taps = rows.shape
        valid = rows >= 0
        steps = np.diff(rows, axis=0)[valid[1:] & valid[:-1]]
        dilations = np.diff(rows, axis=1)[valid[:, 1:] & valid[:, :-1]]
        dilation = int(dilations[0]) if len(dilations) else 1
        # A lone output may have any step. One that clears the window spares the gradient all products with zeros.
        step = int(steps[0]) if len(steps) else abs(dilation) * taps
        if step <= 0 or dilation == 0:
            return None
        output, tap = divmod(int(valid.argmax()), taps)
        start = int(rows[output, tap]) - step * output - dilation * tap
        read = start + step * np.arange(outputs)[:, None] + dilation * np.arange(taps)
        matches = (np.where((read >= 0) & (read < length), read, -1) == rows).all()
        return cls(outputs, taps, start, step, dilation) if matches else None

    def extent(self) -> range:
        reach = self.dilation * (self.taps - 1)
        return range(self.start + min(reach, 0), self.start + self.step * (self.outputs - 1) + max(reach, 0) + 1)

    def read_by(self, tap: int) -> range:
        first = self.start + self.dilation * tap
        return range(first, first + self.step * self.outputs, self.step)

    def phases(self, length: int) -> list[tuple[range, range, "Window"]]:
        """The transposed map. For each class of indexes modulo the step: those indexes, the taps that read them,
        and the window over the outputs that do so."""
        phases = []
        for phase in range(min(self.step, length)):
            indexes = range(phase, length, self.step)
            taps = [tap for tap in range(self.taps) if (phase - self.start - self.dilation * tap) % self.step == 0]
            first, spacing = taps[0] if taps else 0, taps[1] - taps[0] if len(taps) > 1 else self.step
            start = (phase - self.start - self.dilation * first) // self.step
            window = Window(len(indexes), len(taps), start, 1, -self.dilation * spacing // self.step)
            phases.append((indexes, range(first, first + spacing * len(taps), spacing), window))
        return phases


class Block(NamedTuple):
    """Some columns of a spliced matrix: `source` [..., features] under one window for each leading axis.

    The columns run over the taps of each window in turn, then over the features.
    """

    source: Tensor
    windows: tuple[Window, ...]

    @classmethod
    def of_rows(cls, source: Tensor, rows: Array | None = None) -> "Block":
        """Splices the [outputs, taps] rows of the first axis; by default each row stands alone."""
        windows = [Window(dim) for dim in source.shape[:-1]]
        if rows is not None:
            window = Window.matching(rows, source.shape[0])
            if window is None:
                source, window = source.rows(rows.ravel()), Window(len(rows), rows.shape[1], step=rows.shape[1])
            windows[0] = window
        return cls(source, tuple(windows))

    @property
    def column_shape(self) -> tuple[int, ...]:
        return (*(window.taps for window in self.windows), self.source.shape[-1])

    def patches(self) -> Tensor:
        """A view [outputs..., 1, taps..., features], with no gradient."""
        source, shifts = padded(self.source.detach(), [window.extent() for window in self.windows])
        outputs, taps, starts, steps, dilations = zip(*self.windows, strict=True)
        axes, last = tuple(range(len(outputs))), len(outputs)
        origin = tuple([start + shift for start, shift in zip(starts, shifts, strict=True)])
        dims = (*outputs, 1, *taps, source.shape[-1])
        view = View(dims, (*axes, last, *axes, last), (*steps, 0, *dilations, 1), origin)
        return Tensor(source.graph, source.graph.view(source.node, view))

    def times(self, weights: Tensor) -> Tensor:
        """[outputs..., units] from weights [units, taps..., features], with no gradient."""
        graph = weights.graph
        return Tensor(graph, graph.product(self.patches().node, weights.node, len(self.windows) + 1))

    def correlated(self, values: Tensor) -> Tensor:
        """[units, columns]: the transpose of `values` [outputs..., units] times these columns."""
        graph, count = values.graph, len(self.windows)
        outputs, units = range(count), values.shape[-1]
        left = values.detach().transpose(count, *outputs)
        left = left.reshape(units, *(1,) * (count + 1), *values.shape[:-1])
        right = self.patches().transpose(*range(count, 2 * count + 2), *outputs)
        if self.source.shape[-1] > 1:
            return Tensor(graph, graph.product(left.node, right.node, count)).reshape(units, -1)
        # One feature, as in a grey image, would leave vectors almost empty, so they run along the units instead.
        order = (*range(1, count + 2), 0, *range(count + 2, 2 * count + 2))
        result = graph.product(right.transpose(*order).node, left.transpose(*order).node, count)
        return Tensor(graph, result).reshape(-1, units).transpose()

    def source_gradient(self, gradient: Tensor, weights: Tensor) -> Tensor:
        """Windows overlap, so each source element gathers its gradient from the outputs that read it.

        That is again a product with sliding windows, one for each phase of the steps.
        """
        graph, shape, count = gradient.graph, self.source.shape, len(self.windows)
        phases = [window.phases(length) for window, length in zip(self.windows, shape, strict=False)]
        extents = [[window.extent() for _, taps, window in axis if taps] or [range(1)] for axis in phases]
        hull = [range(min(extent.start for extent in axis), max(extent.stop for extent in axis)) for axis in extents]
        surrounded, shifts = padded(gradient, hull)
        parts = []
        for combination in product(*phases):
            indexes, taps, windows = zip(*combination, strict=True)
            region: Region = (*indexes, range(shape[-1]))
            if all(taps):
                used = Tensor(graph, graph.region(weights.node, (range(weights.shape[0]), *taps, range(shape[-1]))))
                moved = [w._replace(start=w.start + shift) for w, shift in zip(windows, shifts, strict=True)]
                part = Block(surrounded, tuple(moved)).times(used.transpose(count + 1, *range(1, count + 1), 0))
                parts.append((region, part.node))
            else:
                parts.append((region, graph.scalar(0)))
        return Tensor(graph, graph.assemble(shape, parts))


def padded(source: Tensor, extents: Sequence[range]) -> tuple[Tensor, list[int]]:
    """Surround the leading axes with zeros until they hold the extents. Also returns the new index of index 0."""
    shifts = [max(-extent.start, 0) for extent in extents]
    leading = list(zip(shifts, extents, source.shape, strict=False))
    shape = (*(shift + max(extent.stop, dim) for shift, extent, dim in leading), source.shape[-1])
    if shape == source.shape:
        return source, shifts
    return source.embed(shape, (*(range(shift, shift + dim) for shift, _, dim in leading), range(shape[-1]))), shifts


class Spliced:
    """A matrix whose columns are blocks side by side. It is multiplied without being built."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks = blocks
        self.row_shape = tuple([window.outputs for window in blocks[0].windows])
        ends = list(accumulate(prod(block.column_shape) for block in blocks))
        self._spans = [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]

    def narrowed(self, rows: range) -> "Spliced":
        """These consecutive indexes of the first axis."""
        blocks = []
        for block in self.blocks:
            first, *others = block.windows
            first = first._replace(outputs=len(rows), start=first.start + first.step * rows.start)
            blocks.append(block._replace(windows=(first, *others)))
        return Spliced(blocks)

    def times(self, weights: Tensor) -> Tensor:
        """[rows..., units]: this matrix times the transpose of `weights` [units, columns]."""
        shares = [
            (block, weights.detach().slice(1, span).reshape(-1, *block.column_shape))
            for block, span in zip(self.blocks, self._spans, strict=True)
        ]

        def rule(block: Block, share: Tensor) -> Rule:
            return lambda gradient: block.source_gradient(gradient, share)

        result = add_all(block.times(share) for block, share in shares)
        sources = [(block.source, rule(block, share)) for block, share in shares]
        return result.with_gradient((weights, self.correlated), *sources)

    def correlated(self, values: Tensor) -> Tensor:
        """[units, columns]: the transpose of `values` [rows..., units] times this matrix."""
        return concatenate([block.correlated(values) for block in self.blocks])

    def squared_norm(self) -> Tensor:
        """The sum of all squares. Each source element is squared once, however many windows hold it."""
        totals = []
        for source, windows in self.blocks:
            # The second axis counts sequences, which no window slides over.
            squares = source.detach().square().sum(1)
            patches = Block(squares, (windows[0], Window(1), *windows[2:])).patches()
            totals.append(patches.total())
        return add_all(totals)
