"""Plans a Product instruction: its tile, its blocks for the cache, its tables of offsets and its tasks."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

import numpy as np

from nnet.backends.cpu.product_code import (
    CACHE_LINE,
    LOOKAHEAD,
    SCRATCH_PART,
    Slot,
    Tile,
    epilogue_code,
    multiply_code,
    pack_code,
)
from nnet.backends.cpu.rows import CONTIGUOUS, STRIDED, Formula
from nnet.backends.cpu.stages import Linker, Stage
from nnet.backends.cpu.target import Vectors
from nnet.tensor.operations import Array
from nnet.tensor.pattern import Pattern, Shape
from nnet.tensor.program import Operand, Product, operands

# A task's rows of the left operand, and one panel of the right, should share the second-level cache.
_LEFT_BLOCK_BYTES = 192 << 10
_PANEL_BLOCK_BYTES = 256 << 10
# A tall right operand, as in a weight gradient, is packed this many steps of depth at a time.
_STREAMED_DEPTH = 128
_LONG_SUM, _FEW_COLUMNS = 1024, 80
_STREAMED_RESULT_BYTES = 400 << 10
# Packing a panel takes as long as multiplying it by this many rows, and scattering a tile as this much depth.
_PACKING_COST_IN_ROWS = 14
_SCATTER_COST_IN_DEPTH = 700
# Less work than this is not worth handing to another thread.
_TASK_MULTIPLICATIONS = 1 << 20


def product_stages(product: Product, linker: Linker) -> list[Stage]:
    if 1 not in product.epilogue.shape:
        product = _with_unit_axis(product)
    plan = _Plan(product, linker)
    tile, right, epilogue = plan.tile, plan.right, product.epilogue
    finishing = [plan.panel_columns()]
    for operand in epilogue.inputs + epilogue.outputs:
        finishing += [
            linker.address(operand),
            plan.stride(operand),
            plan.row_offsets(operand),
            plan.panel_offsets(operand),
        ]
    varies = tuple(
        [any(pattern.strides[axis] for axis in plan.row_axes) for _, pattern in epilogue.inputs + epilogue.outputs]
    )
    formula = Formula.of(epilogue, plan.inner, linker.vectors)
    prefetched = sum(own and spacing == CONTIGUOUS for own, spacing in zip(varies, formula.spacings, strict=True))
    left_lines, left_line_count = (0, 0) if plan.streamed else plan.left_lines()
    words = {
        Slot.LEFT: linker.address(plan.left),
        Slot.LEFT_ROWS: plan.row_offsets(plan.left),
        Slot.LEFT_DEPTHS: plan.depth_offsets(plan.left),
        Slot.RIGHT: linker.address(right),
        Slot.RIGHT_PANELS: plan.panel_offsets(right),
        Slot.RIGHT_DEPTHS: plan.depth_offsets(right),
        Slot.RIGHT_STRIDE: plan.stride(right),
        Slot.PANEL_COLUMNS: plan.panel_columns(),
        Slot.DEPTH: plan.depth,
        Slot.DEPTH_BLOCK: plan.depth_block,
        Slot.EPILOGUE: linker.code(epilogue_code, formula, varies, tile),
        Slot.EPILOGUE_ARGUMENTS: linker.table(finishing, epilogue.scalars),
        Slot.EPILOGUE_LINES: prefetched * tile.rows * tile.row_lines,
        Slot.LEFT_LINES: left_lines,
        Slot.LEFT_LINE_COUNT: left_line_count,
    }
    spacing = CONTIGUOUS if plan.stride(right) in (0, linker.vectors.itemsize) else STRIDED

    def arguments(packed: Array | None, unused: tuple[Slot, ...] = ()) -> int:
        words[Slot.PACKED] = 0 if packed is None else linker.keep(packed)
        return linker.table([0 if slot in unused else words[slot] for slot in Slot])

    def packing(packed: Array) -> Stage:
        count = plan.batches * plan.panels
        tasks = [(0, 0, *panels) for panels in _blocks(count, count, plan.parts)]
        # Without these two, it is the same in every step of a loop unless the right operand moves.
        return Stage(
            linker.code(pack_code, tile, spacing), arguments(packed, (Slot.LEFT, Slot.EPILOGUE_ARGUMENTS)), tasks
        )

    if plan.streamed:
        return [Stage(linker.code(multiply_code, tile, spacing), arguments(None), plan.tasks())]
    groups = (plan.panel_axes, plan.summed, [plan.inner])
    layout = (tile.width, plan.batches, *(right.pattern.permute(axes) for axes in groups))
    packed, stages = linker.packed(right, layout, plan.batches * plan.panels * plan.depth * tile.columns, packing)
    return [*stages, Stage(linker.code(multiply_code, tile, None), arguments(packed), plan.tasks())]


def _with_unit_axis(product: Product) -> Product:
    """Compression drops a depth of 1, but a batch of dot products needs some axis to be its one column."""
    epilogue, shape = product.epilogue, (1, *product.shape)
    left, right, *inputs, output = (Operand(buffer, own.padded(len(shape))) for buffer, own in operands(product))
    return Product(shape, left, right, epilogue._replace(shape=shape, inputs=tuple(inputs), outputs=(output,)))


class _Plan:
    """Batches lie along both the rows and the panels, and tasks cover only the blocks on the diagonal."""

    def __init__(self, product: Product, linker: Linker) -> None:
        self._shape, self._linker = product.shape, linker
        batch, row_axes, column_axes, self.summed = product.axes()
        self.left, self.right, self.depth = product.left, product.right, self._count(self.summed)
        # Neither operand is dense along the depth, as in a weight gradient, whose depth is the frames.
        self._is_tall = self.depth > _STREAMED_DEPTH and not any(
            abs(pattern.strides[axis]) == 1 for _, pattern in (self.left, self.right) for axis in self.summed
        )
        self.inner = self._choose_inner(product, row_axes, column_axes)
        if self.inner in row_axes:
            self.left, self.right, row_axes, column_axes = self.right, self.left, column_axes, row_axes
        column_axes = [axis for axis in column_axes if axis != self.inner]
        self._batch, self.row_axes, self.panel_axes = batch, batch + row_axes, batch + column_axes

        self.batches, self.rows = self._count(batch), self._count(row_axes)
        self.columns = product.epilogue.shape[self.inner]
        self.streamed = self._is_tall and self.right.buffer.kind != "constant"
        self.tile = _choose_tile(self.rows if self.streamed else 0, self.columns, linker.vectors)
        self.panels = self._count(column_axes) * -(-self.columns // self.tile.columns)
        # A long float32 sum drifts, which natural gradient's projections onto a few columns magnify. Blocks curb it.
        is_projection = self.depth > _LONG_SUM and self.columns <= _FEW_COLUMNS
        most_depth = _STREAMED_DEPTH if self.streamed or is_projection else _PANEL_BLOCK_BYTES // self.tile.row_bytes
        self.depth_block = -(-self.depth // -(-self.depth // most_depth))
        self.parts = max(1, min(linker.threads, prod(product.shape) // _TASK_MULTIPLICATIONS))

    def _choose_inner(self, product: Product, row_axes: list[int], column_axes: list[int]) -> int:
        """The axis that vectors run along. The operand that has it is the one to pack."""
        if not row_axes + column_axes:
            return product.epilogue.shape.index(1)  # a batch of dot products has one column
        strides = product.epilogue.outputs[0].pattern.strides
        densest = min(row_axes + column_axes, key=lambda axis: abs(strides[axis]))
        if not self._is_tall:
            return densest

        # The output is written so rarely that packing the narrower operand can outweigh writing it out of order.
        def cost(axis: int, own: list[int], others: list[int]) -> float:
            rows, columns = self._count(others), self._shape[axis]
            tile = _choose_tile(rows, columns, self._linker.vectors)
            overhead = _PACKING_COST_IN_ROWS / rows + (strides[axis] != 1) * _SCATTER_COST_IN_DEPTH / self.depth
            return _tile_cost(tile, rows, columns) * self._count(own) / columns * (1 + overhead)

        sides = ((product.left, row_axes, column_axes), (product.right, column_axes, row_axes))
        costs = {
            axis: cost(axis, own, others)
            for (_, pattern), own, others in sides
            for axis in own
            if pattern.strides[axis] == 1
        }
        return min(costs, key=costs.__getitem__, default=densest)

    def _count(self, axes: Sequence[int]) -> int:
        return prod(self._shape[axis] for axis in axes)

    def _table(
        self, operand: Operand, axes: Sequence[int], last: tuple[int, int] = (1, 0), skip: Sequence[int] = ()
    ) -> int:
        itemsize, strides = self._linker.vectors.itemsize, operand.pattern.strides
        dims = (*(self._shape[axis] for axis in axes), last[0])
        return self._linker.shared(_offsets, dims, (*(strides[a] * itemsize * (a not in skip) for a in axes), last[1]))

    def stride(self, operand: Operand) -> int:
        return operand.pattern.strides[self.inner] * self._linker.vectors.itemsize * (self.columns > 1)

    def row_offsets(self, operand: Operand) -> int:
        return self._table(operand, self.row_axes)

    def depth_offsets(self, operand: Operand) -> int:
        return self._table(operand, self.summed)

    def panel_offsets(self, operand: Operand) -> int:
        """For all but the right operand, the batch is already in the row offsets."""
        last = (-(-self.columns // self.tile.columns), self.stride(operand) * self.tile.columns)
        return self._table(operand, self.panel_axes, last, () if operand is self.right else self._batch)

    def panel_columns(self) -> int:
        return self._linker.shared(_panel_columns, self.batches * self.panels, self.columns, self.tile.columns)

    def left_lines(self) -> tuple[int, int]:
        """A table of the cache lines that a tile reads, and its length. It only guides prefetching."""
        left, itemsize = self.left.pattern, self._linker.vectors.itemsize
        row_stride = left.strides[self.row_axes[-1]] if self.row_axes else 0
        lines = _tile_lines(left.permute(self.summed)[:2], self.depth_block, self.tile.rows, row_stride, itemsize)
        return self._linker.keep(lines), len(lines)

    def tasks(self) -> Array:
        """[tasks, 4]: a range of rows, then a range of panels."""
        tile = self.tile
        tile_bytes, tiles = tile.rows * tile.row_bytes, -(-self.rows // tile.rows)
        if self.streamed:
            # Every block of rows packs the right operand again, so threads share out the panels first.
            room = _STREAMED_RESULT_BYTES // tile_bytes
            most_tiles = min(tiles, max(room // self.panels, room // 6))
            most_panels = min(room // most_tiles, SCRATCH_PART // (self.depth_block * tile.row_bytes))
            panel_blocks = _blocks(self.panels, most_panels, self.parts)
            tile_blocks = _blocks(tiles, most_tiles, -(-self.parts // len(panel_blocks)))
        else:
            fitting = _LEFT_BLOCK_BYTES // (tile.rows * self.depth_block * tile.vectors.itemsize)
            most_tiles = min(max(fitting, 4), 32)
            tile_blocks = _blocks(tiles, most_tiles, self.parts)
            most_panels = SCRATCH_PART // (tile_bytes * most_tiles) if self.depth > self.depth_block else self.panels
            panel_blocks = _blocks(self.panels, most_panels, -(-self.parts // len(tile_blocks)))
        first_batch = [
            (first * tile.rows, min(last * tile.rows, self.rows), *panels)
            for first, last in tile_blocks
            for panels in panel_blocks
        ]
        steps = np.arange(self.batches)[:, None, None] * (self.rows, self.rows, self.panels, self.panels)
        return np.reshape(steps + first_batch, (-1, 4))


def _blocks(length: int, most: int, multiple: int) -> list[tuple[int, int]]:
    """Even ranges of at most `most`, and a multiple of `multiple` of them if the length allows."""
    count = min(length, -(-length // (most * multiple)) * multiple)
    return [(length * block // count, length * (block + 1) // count) for block in range(count)]


@lru_cache(maxsize=1024)
def _choose_tile(rows: int, columns: int, vectors: Vectors) -> Tile:
    """The tile that wastes least. With `rows` 0, the number of rows plays no part, so it selects no new code."""
    # Each row needs an address register, which limits their number to 8.
    tiles = (Tile(height, width, vectors) for height in range(4, 9) for width in range(1, 6))
    fitting = (tile for tile in tiles if (tile.rows + 1) * tile.width < vectors.registers)
    return min(fitting, key=lambda tile: _tile_cost(tile, rows, columns))


def _tile_cost(tile: Tile, rows: int, columns: int) -> float:
    # A step of depth takes as long as its multiplications, its loads, or the latency of one sum.
    step = max(tile.rows * tile.width, tile.rows + tile.width + 1, 8) + (tile.rows + tile.width) / 4
    return step * -(-columns // tile.columns) * (-(-rows // tile.rows) if rows else 1 / tile.rows)


def _offsets(dims: Shape, strides: Shape) -> Array:
    offsets = Pattern(dims, strides).addresses().ravel()
    return np.concatenate([offsets, np.full(LOOKAHEAD, offsets[-1])])


def _panel_columns(panels: int, columns: int, width: int) -> Array:
    return np.resize(np.minimum(columns - np.arange(0, columns, width, dtype=np.int64), width), panels)


@lru_cache(maxsize=1024)
def _tile_lines(summed: tuple[Shape, Shape], depth: int, rows: int, row_stride: int, itemsize: int) -> Array:
    offsets = Pattern(*summed).addresses().ravel()[:depth, None] + np.arange(rows) * row_stride
    lines = np.sort(offsets * itemsize // CACHE_LINE, axis=None)
    return np.asarray(lines[np.diff(lines, prepend=lines[0] - 1) > 0] * CACHE_LINE)
