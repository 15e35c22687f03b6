"""Code and tasks for Kernel instructions."""

from contextlib import ExitStack
from math import prod

from nnet.backends.cpu.ir import WORD, Function
from nnet.backends.cpu.rows import Formula, Row, write_row
from nnet.backends.cpu.stages import Linker, Stage
from nnet.tensor.program import Kernel

# Less work than this is not worth handing to another thread.
_TASK_ELEMENTS = 32768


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
    return [Stage(code, linker.table(words, kernel.scalars), task_ranges(kernel.shape[0], size, linker))]


def task_ranges(length: int, size: int, linker: Linker, per_thread: int = 4) -> list[tuple[int, int, int, int]]:
    count = max(1, min(length, size // _TASK_ELEMENTS, per_thread * linker.threads if linker.threads > 1 else 1))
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
