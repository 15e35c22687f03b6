"""Runs a program in plain NumPy, one step at a time: slow, and the meaning that the other backends are tested on."""

from collections.abc import Callable
from functools import partial

import numpy as np

from nnet.backends.base import Executable, HostBackend, call_each
from nnet.tensor.operations import ELEMENTWISE, REDUCTIONS, Array
from nnet.tensor.program import Host, IndexedSum, Instruction, Kernel, Loop, Operand, Product, Program


class ReferenceBackend(HostBackend):
    def _link(self, program: Program) -> Executable:
        calls = [self._link_instruction(instruction, program) for instruction in program.instructions]
        selected, arena = Program(program.instructions).selected, self._arena[: program.arena_size]

        def execute(flags: frozenset[str]) -> None:
            arena[...] = np.nan  # so that reading scratch memory before writing it shows
            with np.errstate(all="ignore"):
                for position in selected(flags):
                    calls[position]()

        return lambda flags: [partial(execute, flags)]

    def _link_instruction(self, instruction: Instruction, program: Program) -> Callable[[], None]:
        def view(operand: Operand) -> Array:
            array, start = self.locate(operand.buffer, program)
            dims, strides, offset = operand.pattern
            width = self.dtype.itemsize
            return np.ndarray(dims, self.dtype, array, (start + offset) * width, [stride * width for stride in strides])

        if isinstance(instruction, Host):
            return self._link_host(instruction, program)
        if isinstance(instruction, Loop):
            return partial(call_each, [self._link_instruction(work, program) for work in instruction.unrolled()])
        if isinstance(instruction, IndexedSum):
            tables = [view(table) if table else None for table in instruction.tables]
            return partial(
                _fold_terms, instruction, list(map(view, instruction.factors)), tables, view(instruction.output)
            )
        kernel = instruction if isinstance(instruction, Kernel) else instruction.epilogue
        finish = partial(_evaluate, kernel, list(map(view, kernel.inputs)), list(map(view, kernel.outputs)))
        if isinstance(instruction, Product):
            left, right = view(instruction.left), view(instruction.right)
            return lambda: finish(_sum_product(instruction, left, right))
        return finish


def _fold_terms(work: IndexedSum, factors: list[Array], tables: list[Array | None], output: Array) -> None:
    outer, inner, own = np.indices(work.shape[:3])
    rows = [own if table is None else np.broadcast_to(table[..., 0], own.shape).astype(int) for table in tables]
    kept = np.min(rows, axis=0) >= 0
    terms = np.ones((kept.sum(), work.shape[3]), output.dtype)
    for factor, read in zip(factors, rows, strict=False):
        terms *= np.broadcast_to(factor, (*work.shape[:2], *factor.shape[2:]))[outer[kept], inner[kept], read[kept]]
    targets = outer[kept], inner[kept], rows[-1][kept]
    if not work.in_place:
        output[...] = REDUCTIONS[work.reduction][1]
    if work.reduction == "last":
        output[targets] = terms
    else:
        (np.add if work.reduction == "sum" else np.maximum).at(output, targets, terms)


def _sum_product(product: Product, left: Array, right: Array) -> Array:
    axes = list(range(len(product.shape)))
    kept = [axis for axis in axes if product.epilogue.shape[axis] > 1]
    total: Array = np.einsum(left, axes, right, axes, kept, optimize=True)
    return total.reshape(product.epilogue.shape)


def _evaluate(kernel: Kernel, inputs: list[Array], outputs: list[Array], product: Array | None = None) -> None:
    values: list[Array] = []
    for operation, arguments in kernel.steps:
        if operation == "load":
            values.append(inputs[arguments[0]].copy())
        elif operation == "scalar":
            values.append(np.array(kernel.scalars[arguments[0]], outputs[0].dtype))
        elif operation == "product":
            values.append(np.asarray(product))
        else:
            values.append(ELEMENTWISE[operation](*(values[argument] for argument in arguments)))
    for output, (step, reduction) in zip(outputs, kernel.results, strict=True):
        value = np.broadcast_to(values[step], kernel.shape)
        if reduction:
            axes = tuple(axis for axis, dim in enumerate(output.shape) if dim == 1)
            value = getattr(value, reduction)(axes, keepdims=True)
        output[...] = value
