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
# A thread's scratch memory has three parts: packed panels, unfinished tiles, and the addresses that the next
# epilogue will touch.
SCRATCH_PART = SCRATCH_BYTES // 3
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

    @property
    def row_lines(self) -> int:
        return -(-self.row_bytes // CACHE_LINE)


class _Prefetch(NamedTuple):
    """The cache lines at `base + offsets[i]` for i below `length`.

    They are fetched one for each step of depth, which hides them. A burst would stall the multiplication.
    """

    base: Value
    offsets: Value
    length: Value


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
    EPILOGUE_LINES = auto()  # how many addresses the epilogue leaves in scratch memory
    LEFT_LINES = auto()  # the cache lines that a tile reads in a block of depth, from its first element
    LEFT_LINE_COUNT = auto()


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

    wishes = scratch + 2 * SCRATCH_PART

    with function.loop(0, depth, block_size) as block:
        start, stop = block.index, (block.index + block_size).minimum(depth)
        if spacing is None:
            panel_bytes = depth * tile.row_bytes
            packed = arguments.word(Slot.PACKED, "ptr") + (first_panel * panel_bytes + start * tile.row_bytes)
        else:
            panel_bytes, packed = (stop - start) * tile.row_bytes, scratch
            _pack(arguments, [first_panel, last_panel], [start, stop], packed, tile, spacing)
        with function.loop(first_panel, last_panel, 1, [scratch + SCRATCH_PART]) as panel:
            right = packed + (panel.index - first_panel) * panel_bytes
            with function.loop(first_row, last_row, tile.rows, panel.carried) as row:
                (memory,) = row.carried
                lefts = [left + row_offsets.word(row.index + number) for number in range(tile.rows)]
                if spacing is None:
                    next_rows = left + row_offsets.word(row.index + tile.rows) + depth_offsets.word(start)
                    left_lines = panel.index.equals(first_panel).select(arguments.word(Slot.LEFT_LINE_COUNT), 0)
                    epilogue_lines = stop.equals(depth).select(arguments.word(Slot.EPILOGUE_LINES), 0)
                    prefetches = [
                        _Prefetch(function.constant("ptr", 0), wishes, epilogue_lines),
                        _Prefetch(next_rows, arguments.word(Slot.LEFT_LINES, "ptr"), left_lines),
                    ]
                else:
                    # Each of the first tiles fetches one line's width of this panel's next block.
                    line = (row.index - first_row).binary("udiv", tile.rows)
                    source = arguments.word(Slot.RIGHT, "ptr") + arguments.word(Slot.RIGHT_PANELS, "ptr").word(
                        panel.index
                    )
                    next_depths = arguments.word(Slot.RIGHT_DEPTHS, "ptr") + stop * WORD
                    count = (line < tile.row_lines).select(depth - stop, 0)
                    # The left operand is transposed here, so a few tiles share each of its lines.
                    is_new_line = (row.index * vectors.itemsize).binary(
                        "urem", CACHE_LINE
                    ) < tile.rows * vectors.itemsize
                    left_count = is_new_line.binary("and", panel.index.equals(first_panel)).select(depth, 0)
                    prefetches = [
                        _Prefetch(source + line * CACHE_LINE, next_depths, count),
                        _Prefetch(lefts[0] + 2 * CACHE_LINE, depth_offsets + start * WORD, left_count),
                    ]
                sums = _multiply_tile(lefts, depth_offsets + start * WORD, right, stop - start, prefetches, tile)
                places = [memory + number * vectors.bytes for number in range(len(sums))]
                with function.when(start > 0, sums) as totals:
                    totals[:] = [total + place.load(vectors.type) for total, place in zip(sums, places, strict=True)]
                for total, place in zip(totals, places, strict=True):
                    place.store(total)
                with function.when(stop.equals(depth)):
                    epilogue, own = (arguments.word(slot, "ptr") for slot in (Slot.EPILOGUE, Slot.EPILOGUE_ARGUMENTS))
                    numbers = (row.index, (row.index + tile.rows).minimum(last_row), panel.index)
                    function.call(
                        "void", epilogue, own, memory, wishes, *(number.cast("inttoptr", "ptr") for number in numbers)
                    )
                row.carried = [memory + tile_step]
            panel.carried = row.carried
    return function


def _multiply_tile(
    lefts: list[Value], depth_offsets: Value, right: Value, depth: Value, prefetches: list[_Prefetch], tile: Tile
) -> list[Value]:
    """The depth is covered by one loop for each prefetch, and a last one with none."""
    function, vectors = right.function, tile.vectors
    carried = [right, *[function.constant(vectors.type, 0)] * (tile.rows * tile.width)]
    start = depth.like(0)
    for prefetch in [*prefetches, None]:
        stop = (start + prefetch.length).minimum(depth) if prefetch else depth
        with function.loop(start, stop, 1, carried) as loop:
            packed, *sums = loop.carried
            if prefetch:
                function.prefetch(prefetch.base + prefetch.offsets.word(loop.index - start))
            offset = depth_offsets.word(loop.index)
            columns = [(packed + number * vectors.bytes).load(vectors.type) for number in range(tile.width)]
            loop.carried, totals = [packed + tile.row_bytes], iter(sums)
            for left in lefts:  # one at a time, since there is a register for only one
                factor = (left + offset).load(vectors.element).splat(vectors.lanes)
                loop.carried += [factor.intrinsic("fmuladd", column, next(totals)) for column in columns]
        carried, start = loop.carried, stop
    return carried[1:]


def epilogue_code(formula: Formula, varies_by_row: tuple[bool, ...], tile: Tile) -> Function:
    """Called with its arguments, a tile of sums, a list for the next tile's addresses, its rows, and its panel.

    Arguments: the table of panel columns; each operand's address, stride, row offsets and panel offsets; the scalars.
    """
    function = Function(6)
    arguments, sums, wishes, *numbers = function.parameters
    first_row, last_row, panel = (number.cast("ptrtoint", "i64") for number in numbers)
    columns = arguments.word(0, "ptr").word(panel)
    slots = range(1, 1 + 4 * len(formula.spacings), 4)
    starts = [arguments.word(slot, "ptr") + arguments.word(slot + 3, "ptr").word(panel) for slot in slots]
    strides = [arguments.word(slot + 1) for slot in slots]
    row_offsets = [arguments.word(slot + 2, "ptr") for slot in slots]
    scalars = formula.load_scalars(arguments + slots.stop * WORD)
    with function.loop(first_row, last_row, 1, [wishes]) as loop:
        rows = []
        for start, stride, offsets, spacing, varies in zip(
            starts, strides, row_offsets, formula.spacings, varies_by_row, strict=True
        ):
            rows.append(Row(start + offsets.word(loop.index) if varies else start, spacing, stride))
            if varies and spacing == CONTIGUOUS:
                upcoming = start + offsets.word(loop.index + tile.rows)
                for offset in range(0, tile.row_bytes, CACHE_LINE):
                    loop.carried[0].store(upcoming + offset)
                    loop.carried = [loop.carried[0] + WORD]
        finished = Row(sums + (loop.index - first_row) * tile.row_bytes, CONTIGUOUS)
        with function.when(columns.equals(tile.columns)):
            write_row(formula, rows, scalars, tile.columns, product=finished)
        with function.when(columns < tile.columns):
            write_row(formula, rows, scalars, columns, product=finished)
    return function
