"""Code for products: packing the right operand, the register-tiled multiplication, and the epilogue.

Any product is seen as a matrix product [rows, depth] x [depth, columns], whatever its patterns, because rows and
depth are addressed through tables of offsets. So sliding windows, strides and transposes cost nothing extra. The
columns are cut into panels as wide as a tile; a packed panel is [depth, tile width], padded with zeros.
"""

from enum import IntEnum, auto
from typing import NamedTuple

from nnet.backends.cpu.ir import WORD, Function, Value
from nnet.backends.cpu.rows import CONTIGUOUS, Formula, Row, first_lanes, write_row
from nnet.backends.cpu.stages import SCRATCH_BYTES
from nnet.backends.cpu.target import Vectors

CACHE_LINE = 64
# A thread's scratch memory holds packed panels in its first half, and unfinished tiles in its second.
TILES_START = SCRATCH_BYTES // 2
# How many rows ahead the code may look into a table of offsets.
LOOKAHEAD = 32


class Tile(NamedTuple):
    """The part of the result that stays in registers: `rows` by `width` vectors."""

    rows: int
    width: int
    vectors: Vectors

    @property
    def columns(self) -> int:
        return self.width * self.vectors.lanes

    @property
    def row_bytes(self) -> int:
        return self.width * self.vectors.bytes


class Slot(IntEnum):
    """The arguments of `pack_code` and `multiply_code`. Offsets and strides count bytes."""

    LEFT = 0
    LEFT_ROWS = auto()
    LEFT_DEPTHS = auto()
    RIGHT = auto()
    RIGHT_PANELS = auto()
    RIGHT_DEPTHS = auto()
    RIGHT_STRIDE = auto()
    PANEL_COLUMNS = auto()
    DEPTH = auto()
    DEPTH_BLOCK = auto()
    PACKED = auto()  # all panels, or null if each task packs a block of depth at a time
    EPILOGUE = auto()
    EPILOGUE_ARGUMENTS = auto()


def _pack(arguments: Value, panels: list[Value], depths: list[Value], target: Value, tile: Tile, spacing: int) -> None:
    """Packs a range of panels over a range of depths."""
    function, vectors = arguments.function, tile.vectors
    right, panel_offsets, depth_offsets, columns = (
        arguments.word(slot, "ptr") for slot in (Slot.RIGHT, Slot.RIGHT_PANELS, Slot.RIGHT_DEPTHS, Slot.PANEL_COLUMNS)
    )
    stride = arguments.word(Slot.RIGHT_STRIDE)
    starts = [function.constant("i64", number * vectors.lanes) for number in range(tile.width)]
    with function.loop(panels[0], panels[1]) as panel:
        source = right + panel_offsets.word(panel.index)
        masks = [first_lanes(columns.word(panel.index) - start, vectors) for start in starts]
        packed = target + (panel.index - panels[0]) * (depths[1] - depths[0]) * tile.row_bytes
        with function.loop(depths[0], depths[1]) as depth:
            row = Row(source + depth_offsets.word(depth.index), spacing, stride)
            packed_row = Row(packed + (depth.index - depths[0]) * tile.row_bytes, CONTIGUOUS)
            for start, mask in zip(starts, masks, strict=True):
                packed_row.store(start, None, row.load(start, mask, vectors), vectors)


def pack_code(tile: Tile, spacing: int) -> Function:
    """A task packs its range of panels, in full depth."""
    function = Function(3)
    arguments, task, _ = function.parameters
    panels, depth = [task.word(2), task.word(3)], arguments.word(Slot.DEPTH)
    target = arguments.word(Slot.PACKED, "ptr") + panels[0] * depth * tile.row_bytes
    _pack(arguments, panels, [depth.like(0), depth], target, tile, spacing)
    return function


def multiply_code(tile: Tile, spacing: int | None) -> Function:
    """A task is a range of rows and a range of panels. With a `spacing`, it packs the right operand as it goes."""
    function, vectors = Function(3), tile.vectors
    arguments, task, scratch = function.parameters
    first_row, last_row, first_panel, last_panel = (task.word(number) for number in range(4))
    depth, block_size = arguments.word(Slot.DEPTH), arguments.word(Slot.DEPTH_BLOCK)
    left, row_offsets, depth_offsets = (arguments.word(slot, "ptr") for slot in range(Slot.LEFT, Slot.RIGHT))
    # With one block of depth, a tile is finished at once and its memory can be used again.
    tile_step = (depth > block_size).select(depth.like(tile.rows * tile.row_bytes), 0)

    with function.loop(0, depth, block_size) as block:
        start, stop = block.index, (block.index + block_size).minimum(depth)
        if spacing is None:
            panel_bytes = depth * tile.row_bytes
            packed = arguments.word(Slot.PACKED, "ptr") + (first_panel * panel_bytes + start * tile.row_bytes)
        else:
            panel_bytes, packed = (stop - start) * tile.row_bytes, scratch
            _pack(arguments, [first_panel, last_panel], [start, stop], packed, tile, spacing)
        with function.loop(first_panel, last_panel, 1, [scratch + TILES_START]) as panel:
            right = packed + (panel.index - first_panel) * panel_bytes
            with function.loop(first_row, last_row, tile.rows, panel.carried) as row:
                (memory,) = row.carried
                lefts = [left + row_offsets.word(row.index + number) for number in range(tile.rows)]
                sums = _multiply_tile(lefts, depth_offsets + start * WORD, right, stop - start, tile)
                places = [memory + number * vectors.bytes for number in range(len(sums))]
                with function.when(start > 0, sums) as totals:
                    totals[:] = [total + place.load(vectors.type) for total, place in zip(sums, places, strict=True)]
                for total, place in zip(totals, places, strict=True):
                    place.store(total)
                with function.when(stop.equals(depth)):
                    epilogue, own = (arguments.word(slot, "ptr") for slot in (Slot.EPILOGUE, Slot.EPILOGUE_ARGUMENTS))
                    numbers = (row.index, (row.index + tile.rows).minimum(last_row), panel.index)
                    function.call(
                        "void", epilogue, own, memory, *(number.cast("inttoptr", "ptr") for number in numbers)
                    )
                row.carried = [memory + tile_step]
            panel.carried = row.carried
    return function


def _multiply_tile(lefts: list[Value], depth_offsets: Value, right: Value, depth: Value, tile: Tile) -> list[Value]:
    function, vectors = right.function, tile.vectors
    zeros = [function.constant(vectors.type, 0)] * (tile.rows * tile.width)
    with function.loop(0, depth, 1, [right, *zeros]) as loop:
        packed, *sums = loop.carried
        offset = depth_offsets.word(loop.index)
        columns = [(packed + number * vectors.bytes).load(vectors.type) for number in range(tile.width)]
        updated: list[Value] = []
        for left in lefts:
            factor = (left + offset).load(vectors.element).splat(vectors.lanes)
            updated += [factor.intrinsic("fmuladd", column, sums[len(updated) + n]) for n, column in enumerate(columns)]
        loop.carried = [packed + tile.row_bytes, *updated]
    return loop.carried[1:]


def epilogue_code(formula: Formula, varies_by_row: tuple[bool, ...], tile: Tile) -> Function:
    """Called with its arguments, a tile of sums, the tile's range of rows, and its panel.

    Arguments: the table of panel columns; each operand's address, stride, row offsets and panel offsets; the scalars.
    """
    function = Function(5)
    arguments, sums, *numbers = function.parameters
    first_row, last_row, panel = (number.cast("ptrtoint", "i64") for number in numbers)
    columns = arguments.word(0, "ptr").word(panel)
    slots = range(1, 1 + 4 * len(formula.spacings), 4)
    starts = [arguments.word(slot, "ptr") + arguments.word(slot + 3, "ptr").word(panel) for slot in slots]
    strides = [arguments.word(slot + 1) for slot in slots]
    row_offsets = [arguments.word(slot + 2, "ptr") for slot in slots]
    scalars = formula.load_scalars(arguments + slots.stop * WORD)
    with function.loop(first_row, last_row) as loop:
        rows = []
        for start, stride, offsets, spacing, varies in zip(
            starts, strides, row_offsets, formula.spacings, varies_by_row, strict=True
        ):
            rows.append(Row(start + offsets.word(loop.index) if varies else start, spacing, stride))
            if varies and spacing == CONTIGUOUS:
                # Fetch what the next tile will finish with, while that tile is being multiplied.
                upcoming = start + offsets.word(loop.index + tile.rows)
                for offset in range(0, tile.row_bytes, CACHE_LINE):
                    function.prefetch(upcoming + offset)
        product = Row(sums + (loop.index - first_row) * tile.row_bytes, CONTIGUOUS)
        write_row(formula, rows, scalars, columns, product=product)
    return function
