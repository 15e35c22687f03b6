"""Code and tasks for Kernel and Gather instructions."""

from contextlib import ExitStack
from math import prod

import numpy as np

from nnet.backends.cpu.ir import WORD, Function
from nnet.backends.cpu.rows import CONTIGUOUS, Formula, Row, write_row
from nnet.backends.cpu.stages import Linker, Stage
from nnet.backends.cpu.target import Vectors
from nnet.tensor.program import Gather, Kernel, Result, Step

# Less work than this is not worth handing to another thread.
_TASK_ELEMENTS = 32768
_TASKS_PER_THREAD = 4


def kernel_stages(kernel: Kernel, linker: Linker) -> list[Stage]:
    rank, itemsize = len(kernel.shape), linker.vectors.itemsize
    kept = next(
        (out.pattern.dims for out, result in zip(kernel.outputs, kernel.results, strict=True) if result[1]), None
    )
    reduced = tuple([kept is not None and kept[axis] != kernel.shape[axis] for axis in range(rank)])
    code = linker.code(kernel_code, Formula.of(kernel, rank - 1, linker.vectors), reduced[:-1])
    words = list(kernel.shape)
    for operand in kernel.inputs + kernel.outputs:
        words += [linker.address(operand), *(stride * itemsize for stride in operand.pattern.strides)]
    # Tasks share out the first axis, unless they would then add into the same place.
    size = 0 if reduced[0] else prod(kernel.shape)
    return [Stage(code, linker.table(words, kernel.scalars), _ranges(kernel.shape[0], size, linker))]


def gather_stages(gather: Gather, linker: Linker) -> list[Stage]:
    rows, width = gather.output.pattern.dims
    table = linker.keep(gather.rows.astype(np.int64))
    words = [linker.address(gather.source), linker.address(gather.output), table, width]
    return [Stage(linker.code(gather_code, linker.vectors), linker.table(words), _ranges(rows, rows * width, linker))]


def _ranges(length: int, size: int, linker: Linker) -> list[tuple[int, int, int, int]]:
    count = max(1, min(length, size // _TASK_ELEMENTS, _TASKS_PER_THREAD * linker.threads if linker.threads > 1 else 1))
    return [(length * task // count, length * (task + 1) // count, 0, 0) for task in range(count)]


def kernel_code(formula: Formula, reduced: tuple[bool, ...]) -> Function:
    """Arguments: the dims, each operand's address and strides, the scalars. `reduced` covers all axes but the last."""
    function = Function(3)
    arguments, task, _ = function.parameters
    rank, count = len(reduced) + 1, len(formula.spacings)
    firsts = [rank + operand * (rank + 1) for operand in range(count)]
    strides = [[arguments.word(first + 1 + axis) for axis in range(rank)] for first in firsts]
    scalars = formula.load_scalars(arguments + (rank + count * (rank + 1)) * WORD)
    start = task.word(0)
    dims = [task.word(1) - start, *(arguments.word(axis) for axis in range(1, rank))]
    pointers = [arguments.word(first, "ptr") + start * own[0] for first, own in zip(firsts, strides, strict=True)]
    progress = None  # 0 until a reduced axis has moved
    with ExitStack() as loops:
        for axis in range(rank - 1):
            index = loops.enter_context(function.loop(0, dims[axis])).index
            pointers = [pointer + index * own[axis] for pointer, own in zip(pointers, strides, strict=True)]
            if reduced[axis]:
                progress = index if progress is None else progress + index
        rows = [Row(*row) for row in zip(pointers, formula.spacings, (own[-1] for own in strides), strict=True)]
        write_row(formula, rows, scalars, dims[-1], progress and progress.equals(0))
    return function


def gather_code(vectors: Vectors) -> Function:
    """Arguments: the source, the output, the table of rows, the width."""
    function = Function(3)
    arguments, task, _ = function.parameters
    source, output, table = (arguments.word(number, "ptr") for number in range(3))
    width = arguments.word(3)
    copy = Formula((Step("load", (0,)),), (Result(0),), (CONTIGUOUS, CONTIGUOUS), vectors)
    fill = Formula((Step("scalar", (0,)),), (Result(0),), (CONTIGUOUS,), vectors)
    with function.loop(task.word(0), task.word(1)) as loop:
        row = table.word(loop.index)
        target = Row(output + loop.index * width * vectors.itemsize, CONTIGUOUS)
        with function.when(row < 0):
            write_row(fill, [target], [function.constant(vectors.type, 0)], width)
        with function.when(row > -1):
            write_row(copy, [Row(source + row * width * vectors.itemsize, CONTIGUOUS), target], [], width)
    return function
