"""IndexedSum instructions with short rows, and constant tables that are in the order of the output.

Each row of the output is then summed in registers and stored once, and threads can share out the rows.
"""

from functools import reduce
from math import prod
from operator import mul

import numpy as np

from nnet.backends.cpu.ir import Function, Value
from nnet.backends.cpu.kernels import task_ranges
from nnet.backends.cpu.rows import CONSTANT, Row, first_lanes, spacing_of
from nnet.backends.cpu.stages import Linker, Stage
from nnet.backends.cpu.target import Vectors
from nnet.tensor.operations import Array
from nnet.tensor.program import IndexedSum, Operand

_BLOCK_VECTORS = 4  # that are summed at once
_WIDEST = 512
_PREFETCH_TERMS = 32
_CACHE_LINE = 64
_OPERAND_WORDS = 6  # the address, the stride of each axis, and the address of the table


def sparse_row_stages(work: IndexedSum, linker: Linker) -> list[Stage]:
    """Nothing, if the instruction is not of this kind."""
    outer, inner, terms, width = work.shape
    if work.reduction != "sum" or work.tables[-1] is None or not 1 < width <= _WIDEST:
        return []
    *tables, written = (_constant_rows(table, terms) for table in work.tables)
    if min(table.min() for table in (*tables, written)) < 0 or (np.diff(written) < 0).any():
        return []
    vectors, rows, arrays = linker.vectors, work.output.pattern.dims[2], (*work.factors, work.output)
    # Factors get each term's offset in bytes, and the output each row's first term.
    lookups = [
        np.pad(table, (0, _PREFETCH_TERMS)) * (pattern.strides[2] * vectors.itemsize)
        for table, (_, pattern) in zip(tables, work.factors, strict=True)
    ]
    lookups.append(np.searchsorted(written, np.arange(rows + 1)))
    words = [inner]
    for operand, lookup in zip(arrays, lookups, strict=True):
        strides = [stride * vectors.itemsize for stride in operand.pattern.strides]
        words += [linker.address(operand), *strides, linker.keep(lookup)]
    spacings = tuple([spacing_of(pattern.strides[-1]) for _, pattern in arrays])
    shares = task_ranges(rows, prod(work.shape) // (outer * inner), linker)
    block, arguments, stages = _BLOCK_VECTORS * vectors.lanes, linker.table(words), []
    for columns, starts in ((block, range(0, width - block + 1, block)), (width % block, [width - width % block])):
        if columns and starts:
            code = linker.code(
                sparse_row_code, spacings, vectors, -(-columns // vectors.lanes), columns % vectors.lanes
            )
            tasks = [(at, start, *share[:2]) for at in range(outer * inner) for start in starts for share in shares]
            stages.append(Stage(code, arguments, tasks))
    return stages


def _constant_rows(table: Operand | None, terms: int) -> Array:
    """-1 unless all batches share a table that is known now."""
    if table is None:
        return np.arange(terms)
    buffer, pattern = table
    if buffer.kind != "constant" or buffer.initial is None or buffer.size != terms or pattern.strides != (0, 0, 1, 0):
        return np.array([-1])
    return buffer.initial.ravel().astype(np.int64)


def sparse_row_code(spacings: tuple[int, ...], vectors: Vectors, count: int, last_lanes: int) -> Function:
    """A task is a batch, the first of `count` vectors of columns, and a range of rows. `last_lanes` 0 means all."""
    function = Function(3)
    arguments, task, _ = function.parameters
    outer, inner = (task.word(0).binary(operation, arguments.word(0)) for operation in ("udiv", "urem"))
    places = []
    for number, spacing in enumerate(spacings):
        first = 1 + number * _OPERAND_WORDS
        strides = [arguments.word(first + 1 + axis) for axis in range(4)]
        start = arguments.word(first, "ptr") + (outer * strides[0] + inner * strides[1] + task.word(1) * strides[3])
        places.append((Row(start, spacing, strides[3]), arguments.word(first + 5, "ptr"), strides[2]))
    *factors, (output, first_terms, row_stride) = places
    columns = [function.constant("i64", number * vectors.lanes) for number in range(count)]
    last_mask = first_lanes(function.constant("i64", last_lanes), vectors) if last_lanes else None
    pieces = list(zip(columns, [None] * (count - 1) + [last_mask], strict=True))

    def load(factor: Row, offsets: Value, term: Value) -> list[Value]:
        row = factor._replace(start=factor.start + offsets.word(term))
        if row.spacing == CONSTANT:
            return [row.start.load(vectors.element).splat(vectors.lanes)] * count
        ahead = factor.start + offsets.word(term + _PREFETCH_TERMS)
        for byte in range(0, count * vectors.bytes, _CACHE_LINE):
            function.prefetch(ahead + byte)
        return [row.load(column, mask, vectors) for column, mask in pieces]

    with function.loop(task.word(2), task.word(3)) as row:
        zeros = [function.constant(vectors.type, 0)] * count
        with function.loop(first_terms.word(row.index), first_terms.word(row.index + 1), 1, zeros) as term:
            loaded = [load(factor, offsets, term.index) for factor, offsets, _ in factors]
            term.carried = [total + reduce(mul, values) for total, *values in zip(term.carried, *loaded, strict=True)]
        target = output._replace(start=output.start + row.index * row_stride)
        for (column, mask), total in zip(pieces, term.carried, strict=True):
            target.store(column, mask, total, vectors)
    return function
