"""The innermost loop of all elementwise code: a kernel's steps along one row, a vector at a time."""

from collections.abc import Sequence
from typing import NamedTuple

from nnet.backends.cpu.ir import Value, suffix, vector_type
from nnet.backends.cpu.target import Vectors
from nnet.backends.cpu.vector_math import VECTOR_OPERATIONS
from nnet.tensor.operations import REDUCTIONS
from nnet.tensor.program import Kernel, Result, Step

# How an operand moves along a row. Only this much of a stride is compiled in.
CONSTANT, CONTIGUOUS, STRIDED = 0, 1, 2


def spacing_of(stride: int) -> int:
    return stride if stride in (CONSTANT, CONTIGUOUS) else STRIDED


class Row(NamedTuple):
    """Where an operand's row starts, and the bytes between its elements."""

    start: Value
    spacing: int
    stride: Value | None = None

    def _access(self, index: Value, vectors: Vectors) -> tuple[Value, tuple[str, str]]:
        if self.spacing != STRIDED or self.stride is None:
            return self.start + index * vectors.itemsize, ("load", "store")
        steps = self.start.function.lane_numbers(vectors.lanes, "i64") * self.stride.splat(vectors.lanes)
        return self.start + index * self.stride + steps, ("gather", "scatter")

    def load(self, index: Value, mask: Value | None, vectors: Vectors) -> Value:
        """Lanes outside the mask are 0."""
        function = self.start.function
        pointer, (name, _) = self._access(index, vectors)
        if mask is None and name == "load":
            return pointer.load(vectors.type)
        intrinsic = f"llvm.masked.{name}.{suffix(vectors.type)}.{suffix(pointer.type)}"
        return function.call(
            vectors.type, intrinsic, pointer, *self._masking(mask, vectors), function.constant(vectors.type, 0)
        )

    def store(self, index: Value, mask: Value | None, value: Value, vectors: Vectors) -> None:
        pointer, (_, name) = self._access(index, vectors)
        if mask is None and name == "store":
            pointer.store(value)
        else:
            intrinsic = f"llvm.masked.{name}.{suffix(vectors.type)}.{suffix(pointer.type)}"
            self.start.function.call("void", intrinsic, value, pointer, *self._masking(mask, vectors))

    def _masking(self, mask: Value | None, vectors: Vectors) -> tuple[Value, Value]:
        constant = self.start.function.constant
        return constant("i32", vectors.itemsize), mask or constant(vector_type(vectors.lanes, "i1"), 1)


def first_lanes(count: Value, vectors: Vectors) -> Value:
    """The mask of lanes below `count`."""
    return count.function.lane_numbers(vectors.lanes, "i32") < count.cast("trunc", "i32").splat(vectors.lanes)


class Formula(NamedTuple):
    """The part of a kernel that its code depends on. `spacings` cover the inputs, then the outputs."""

    steps: tuple[Step, ...]
    results: tuple[Result, ...]
    spacings: tuple[int, ...]
    vectors: Vectors

    @classmethod
    def of(cls, kernel: Kernel, axis: int, vectors: Vectors) -> "Formula":
        """With rows along `axis`."""
        strides = [
            pattern.strides[axis] if kernel.shape[axis] > 1 else 1 for _, pattern in kernel.inputs + kernel.outputs
        ]
        return cls(kernel.steps, kernel.results, tuple(map(spacing_of, strides)), vectors)

    def load_scalars(self, table: Value) -> list[Value]:
        count = sum(step.operation == "scalar" for step in self.steps)
        element, lanes = self.vectors.element, self.vectors.lanes
        return [table.word(number, "double").cast("fptrunc", element).splat(lanes) for number in range(count)]


def write_row(
    formula: Formula,
    rows: Sequence[Row],
    scalars: Sequence[Value],
    length: Value | int,
    is_first: Value | None = None,
    product: Row | None = None,
) -> None:
    """A reduction folds into what its output holds, unless `is_first` is true or absent.

    A length that is an int is a small number of whole vectors, and gets no loop.
    """
    function, vectors = rows[0].start.function, formula.vectors
    inputs, outputs = rows[: -len(formula.results)], rows[-len(formula.results) :]
    constants = {
        number: row.start.load(vectors.element).splat(vectors.lanes)
        for number, row in enumerate(inputs)
        if row.spacing == CONSTANT
    }
    # Reductions along the row stay in a register until its end.
    along = [(row, name) for row, (_, name) in zip(outputs, formula.results, strict=True) if name and not row.spacing]

    def fold(reduction: str, old: Value, value: Value, keep: Value | None = None) -> Value:
        operation, start = REDUCTIONS[reduction]
        return VECTOR_OPERATIONS[operation](old, value if keep is None else keep.select(value, start))

    def write_vector(index: Value, mask: Value | None, totals: list[Value]) -> list[Value]:
        values: list[Value] = []
        for operation, arguments in formula.steps:
            if operation == "load":
                values.append(constants.get(arguments[0]) or inputs[arguments[0]].load(index, mask, vectors))
            elif operation == "scalar":
                values.append(scalars[arguments[0]])
            elif operation == "product" and product:
                values.append(product.load(index, None, vectors))
            else:
                values.append(VECTOR_OPERATIONS[operation](*(values[argument] for argument in arguments)))
        updated: list[Value] = []
        for row, (step, reduction) in zip(outputs, formula.results, strict=True):
            value = values[step]
            if reduction and row.spacing == CONSTANT:
                updated.append(fold(reduction, totals[len(updated)], value, mask))
                continue
            if reduction and is_later:
                value = fold(reduction, value, row.load(index, mask, vectors), is_later)
            row.store(index, mask, value, vectors)
        return updated

    is_later = is_first and is_first.equals(0)
    totals = [function.constant(vectors.type, REDUCTIONS[reduction][1]) for _, reduction in along]
    if isinstance(length, int):
        for index in range(0, length, vectors.lanes):
            totals = write_vector(function.constant("i64", index), None, totals)
    else:
        whole = length.binary("and", -vectors.lanes)
        with function.loop(0, whole, vectors.lanes, totals) as loop:
            loop.carried = write_vector(loop.index, None, loop.carried)
        with function.when(whole < length, loop.carried) as totals:
            totals[:] = write_vector(whole, first_lanes(length - whole, vectors), totals)

    for (row, reduction), total in zip(along, totals, strict=True):
        for shift in (vectors.lanes >> level for level in range(1, vectors.lanes.bit_length())):
            order = ", ".join(f"i32 {lane ^ shift}" for lane in range(vectors.lanes))
            swapped = f"shufflevector {total}, {total.type} poison, {vector_type(vectors.lanes, 'i32')} <{order}>"
            total = fold(reduction, total, function.emit(total.type, swapped))
        value = function.emit(vectors.element, f"extractelement {total}, i32 0")
        row.start.store(fold(reduction, value, row.start.load(vectors.element), is_later) if is_later else value)
