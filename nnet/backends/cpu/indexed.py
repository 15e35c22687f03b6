"""Code and tasks for IndexedSum instructions."""

from math import prod

from nnet.backends.cpu.ir import Function, Value, suffix
from nnet.backends.cpu.kernels import task_ranges
from nnet.backends.cpu.rows import CONTIGUOUS, Formula, Row, spacing_of, write_row
from nnet.backends.cpu.sparse_rows import sparse_row_stages
from nnet.backends.cpu.stages import Linker, Stage
from nnet.backends.cpu.target import Vectors
from nnet.tensor.operations import REDUCTIONS
from nnet.tensor.program import IndexedSum, Result, Step, operands

_AXES = 4
# A row of up to this many whole vectors gets no loop.
_MOST_UNROLLED_VECTORS = 4


def indexed_stages(work: IndexedSum, linker: Linker) -> list[Stage]:
    if not work.in_place and (stages := sparse_row_stages(work, linker)):
        return stages
    outer, inner, terms, width = work.shape
    vectors = linker.vectors._replace(lanes=1) if width == 1 else linker.vectors
    arrays = (*work.factors, work.output)
    spacings = tuple([spacing_of(pattern.strides[-1]) if width > 1 else CONTIGUOUS for _, pattern in arrays])
    # Threads share out the batches or else the columns, so that no two add into the same place.
    batches, size = outer * inner, prod(work.shape)
    if batches >= linker.threads:
        tasks = [(first, last, 0, width) for first, last, _, _ in task_ranges(batches, size, linker)]
    else:
        blocks = task_ranges(-(-width // vectors.lanes), size, linker, per_thread=1)
        tasks = [(0, batches, first * vectors.lanes, min(last * vectors.lanes, width)) for first, last, _, _ in blocks]
    columns, *unequal = {last - first for _, _, first, last in tasks}
    is_short = not unequal and columns % vectors.lanes == 0 and columns <= _MOST_UNROLLED_VECTORS * vectors.lanes
    has_tables = tuple([table is not None for table in work.tables])
    last_table = next(filter(None, reversed(work.tables)), None)
    is_flat = width == 1 and last_table and last_table.pattern.strides[2] == work.output.pattern.strides[2] == 1
    along, unrolled = linker.vectors if is_flat and not work.in_place else None, columns if is_short else 0
    code = linker.code(indexed_code, spacings, has_tables, work.reduction, vectors, unrolled, along, work.in_place)
    words = [inner, terms, work.output.pattern.dims[2]]
    for operand in operands(work):
        words += [linker.address(operand), *(stride * vectors.itemsize for stride in operand.pattern.strides)]
    return [Stage(code, linker.table(words), tasks)]


def indexed_code(
    spacings: tuple[int, ...],
    has_tables: tuple[bool, ...],
    reduction: str,
    vectors: Vectors,
    columns: int,
    along: Vectors | None = None,
    in_place: bool = False,
) -> Function:
    """Arguments: the inner dim, the terms, the output's rows, and the address and strides of each of `operands`.

    A task is a range of batches and a range of columns, whose length is `columns` unless that is 0. Rows of one number
    that are adjacent have vectors `along` them, which clear the output and pass over the padding that ends a table.
    """
    function = Function(3)
    arguments, task, _ = function.parameters
    inner, terms, output_rows = (arguments.word(number) for number in range(3))
    count = len(spacings) - 1
    slots = [3 + operand * (_AXES + 1) for operand in range(len(spacings) + sum(has_tables))]
    strides = [[arguments.word(slot + 1 + axis) for axis in range(_AXES)] for slot in slots]
    width = columns or task.word(3) - task.word(2)
    steps = [Step("load", (number,)) for number in range(count)]
    steps += [Step("multiply", (count + number - 2 if number > 1 else 0, number)) for number in range(1, count)]
    folds = has_tables[-1] and reduction != "last"
    multiply = Formula(tuple(steps), (Result(len(steps) - 1, reduction if folds else None),), spacings, vectors)
    fill = Formula((Step("scalar", (0,)),), (Result(0),), spacings[-1:], vectors)
    empty = [] if in_place else [function.constant(vectors.type, REDUCTIONS[reduction][1])]

    with function.loop(task.word(0), task.word(1)) as batch:
        indexes = (batch.index.binary("udiv", inner), batch.index.binary("urem", inner))
        starts = [
            arguments.word(slot, "ptr") + (indexes[0] * own[0] + indexes[1] * own[1] + task.word(2) * own[3])
            for slot, own in zip(slots, strides, strict=True)
        ]
        places = list(zip(starts, strides, strict=True))
        arrays, tables = [*places[:count], places[-1]], iter(places[count:-1])
        end = terms
        if along:
            cleared = [function.constant(along.type, REDUCTIONS[reduction][1])]
            write_row(fill._replace(vectors=along), [Row(starts[-1], CONTIGUOUS)], cleared, output_rows)
            end = _end_of_terms(starts[-2], terms, along)
        elif has_tables[-1] and not in_place:
            with function.loop(0, output_rows) as row:
                target = Row(starts[-1] + row.index * strides[-1][2], spacings[-1], strides[-1][3])
                write_row(fill, [target], empty, width)
        with function.loop(0, end) as term:
            rows, signs = [], term.index
            for (start, own), spacing, has_table in zip(arrays, spacings, has_tables, strict=True):
                index = term.index
                if has_table:
                    table, table_strides = next(tables)
                    index = (table + index * table_strides[2]).load(vectors.element).cast("fptosi", "i64")
                    signs = signs.binary("or", index)
                rows.append(Row(start + index * own[2], spacing, own[3]))
            with function.when(signs > -1):
                write_row(multiply, rows, [], width, function.constant("i1", 0) if folds else None)
            if not has_tables[-1] and not along:
                with function.when(signs < 0):
                    write_row(fill, rows[-1:], empty, width)
    return function


def _end_of_terms(table: Value, terms: Value, vectors: Vectors) -> Value:
    """The table's entries from here on are all negative."""
    function, lanes = table.function, vectors.lanes
    whole = terms.binary("and", -lanes)
    numbers = function.lane_numbers(lanes, "i32") + 1
    with function.loop(0, whole, lanes, [numbers.like(0)]) as block:
        is_kept = Row(table, CONTIGUOUS).load(block.index, None, vectors) > -1
        block.carried = [is_kept.select(numbers + block.index.cast("trunc", "i32").splat(lanes), block.carried[0])]
    end = function.call("i32", f"llvm.vector.reduce.smax.{suffix(numbers.type)}", block.carried[0])
    return (whole < terms).select(terms, end.cast("sext", "i64"))
