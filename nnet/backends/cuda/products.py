"""Turns a Product into cuBLAS calls, and the ordinary kernels that copy its operands and finish its result."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from nnet.backends.cuda.device.cublas import GemmShape
from nnet.backends.cuda.gemms import RESULT, Role, axes_of, best_plan, layout_in_order, pass_seconds
from nnet.backends.cuda.launches import copying
from nnet.tensor.pattern import Pattern, Shape
from nnet.tensor.program import Buffer, Kernel, Operand, Product, Step

# In elements, for each of the workspaces below. A product that needs more is done in pieces.
_MOST_WORKSPACE = 1 << 25
# Factors that stay finite and nonzero in float32. cuBLAS skips a term whose factor is 0, and would drop its NaNs.
_SMALLEST_FACTOR, _LARGEST_FACTOR = 1e-30, 1e30

_COPIES = (Buffer("left operand", (), "workspace"), Buffer("right operand", (), "workspace"))
_STAGED = Buffer("product", (), "workspace")
_PARTS = Buffer("parts of a product", (), "workspace")


class Gemm(NamedTuple):
    """C = alpha A B + beta C."""

    shape: GemmShape
    operands: tuple[Operand, ...]  # the first elements of A, B and C
    alpha: float
    beta: float


def product_work(product: Product) -> Iterator[Kernel | Gemm]:
    epilogue, output = product.epilogue, product.epilogue.outputs[0]
    factors = _factors(epilogue)
    staged = Operand(_STAGED, _staged_layout(product))
    # The sum goes straight into the output, unless the epilogue has yet to read what is there.
    in_place = factors is not None or all(buffer is not output.buffer for buffer, _ in epilogue.inputs)
    size = prod(epilogue.shape)

    # Each option is the extra time, and where cuBLAS writes.
    options = [(0.0 if factors else pass_seconds(size), output)] * in_place + [(pass_seconds(size), staged)]
    for axis in product.axes()[-1]:
        # A sum with few results over several axes, as in a convolution's weight gradient, is a batch of partial sums.
        if (count := product.shape[axis] * size) <= _MOST_WORKSPACE:
            options.append((pass_seconds(count) + pass_seconds(size), _parts(staged.pattern, axis, product.shape)))

    def seconds(option: tuple[float, Operand]) -> float:
        strides = (operand.pattern.strides for operand in (product.left, product.right, option[1]))
        return option[0] + best_plan(axes_of(product.shape, *strides)).seconds

    _, target = min(options, key=seconds)
    if target is staged and size > _MOST_WORKSPACE:
        for piece in _halves(product, epilogue.shape):
            yield from product_work(piece)
    elif target is output and factors:
        yield from _multiply(product.shape, (product.left, product.right, output), *factors)
    else:
        yield from _multiply(product.shape, (product.left, product.right, target), 1.0, 0.0)
        if target.buffer is _PARTS:
            parts, target = target, output if in_place and factors in (None, (1, 0)) else staged
            yield copying(parts.pattern.dims, [parts], [target], "sum")
        if target is staged or factors is None:
            load = Step("load", (len(epilogue.inputs),))
            steps = tuple([load if step.operation == "product" else step for step in epilogue.steps])
            yield epilogue._replace(inputs=(*epilogue.inputs, target), steps=steps)


def _factors(epilogue: Kernel) -> tuple[float, float] | None:
    """Alpha and beta, if the epilogue is `alpha * product + beta * output`."""
    constants: dict[int, float] = {}
    forms: dict[int, tuple[float, float]] = {}
    for position, (operation, arguments) in enumerate(epilogue.steps):
        terms = [forms[argument] for argument in arguments if argument in forms]
        scales = [constants[argument] for argument in arguments if argument in constants]
        if operation == "scalar":
            constants[position] = epilogue.scalars[arguments[0]]
        elif operation == "product":
            forms[position] = (1.0, 0.0)
        elif operation == "load" and epilogue.inputs[arguments[0]] == epilogue.outputs[0]:
            forms[position] = (0.0, 1.0)
        elif operation in ("add", "subtract") and len(terms) == 2:
            sign = 1 if operation == "add" else -1
            forms[position] = (terms[0][0] + sign * terms[1][0], terms[0][1] + sign * terms[1][1])
        elif operation == "multiply" and terms and scales:
            forms[position] = (terms[0][0] * scales[0], terms[0][1] * scales[0])
        else:
            return None
    factors = forms[epilogue.results[0].step]
    used = factors if epilogue.inputs else factors[:1]
    return factors if all(_SMALLEST_FACTOR < abs(factor) < _LARGEST_FACTOR for factor in used) else None


def _staged_layout(product: Product) -> Pattern:
    """A layout for the result in which axes merge wherever they merge in the operands."""
    patterns = (operand.pattern for operand in (product.left, product.right, *product.epilogue.outputs))
    axes = axes_of(product.shape, *(pattern.strides for pattern in patterns))
    kept = [number for number, axis in enumerate(axes) if axis.role != Role.SUMMED]
    leads = [axis.strides[0] or axis.strides[1] for axis in axes]
    matrix = [axes[number] for number in kept if axes[number].role != Role.BATCH]
    inner = min(matrix, key=lambda axis: abs(axis.strides[RESULT])).role if matrix else None
    kept.sort(key=lambda number: (axes[number].role == inner, axes[number].role, -abs(leads[number])))
    return layout_in_order(product.shape, kept, [-1 if lead < 0 else 1 for lead in leads])


def _parts(layout: Pattern, axis: int, shape: Shape) -> Operand:
    """One result with this layout for each index of a summed axis."""
    dims, strides = list(layout.dims), list(layout.strides)
    dims[axis], strides[axis] = shape[axis], layout.num_elements
    return Operand(_PARTS, Pattern(tuple(dims), tuple(strides), layout.offset))


def _multiply(shape: Shape, operands: tuple[Operand, ...], alpha: float, beta: float) -> Iterator[Kernel | Gemm]:
    """result = alpha * sum(left * right) + beta * result, for `operands` (left, right, result)."""
    plan = best_plan(axes_of(shape, *(pattern.strides for _, pattern in operands)))
    for copy in plan.copies:
        if copy and copy.num_elements > _MOST_WORKSPACE:
            axis, spans = _cut(copy.dims)
            for span in spans:
                accumulates = span.start > 0 and not operands[RESULT].pattern.strides[axis]
                pieces = tuple([_narrowed(operand, axis, span) for operand in operands])
                yield from _multiply(_resized(shape, axis, span), pieces, alpha, 1.0 if accumulates else beta)
            return

    starts = [(buffer, pattern.offset) for buffer, pattern in operands]
    for number, copy in enumerate(plan.copies):
        if copy:
            yield copying(copy.dims, [operands[number]], [Operand(_COPIES[number], copy)], None)
            starts[number] = (_COPIES[number], 0)
    for offsets, is_first in plan.calls():
        left, right, result = (
            Operand(buffer, Pattern((), (), start + offset))
            for (buffer, start), offset in zip(starts, offsets, strict=True)
        )
        matrices = (right, left, result) if plan.swapped else (left, right, result)
        yield Gemm(plan.shape, matrices, alpha, beta if is_first else 1.0)


def _halves(product: Product, dims: Shape) -> Iterator[Product]:
    epilogue, (axis, spans) = product.epilogue, _cut(dims)
    for span in spans:
        left, right, output, *inputs = (
            _narrowed(operand, axis, span)
            for operand in (product.left, product.right, *epilogue.outputs, *epilogue.inputs)
        )
        piece = epilogue._replace(shape=_resized(epilogue.shape, axis, span), inputs=tuple(inputs), outputs=(output,))
        yield Product(_resized(product.shape, axis, span), left, right, piece)


def _cut(dims: Shape) -> tuple[int, tuple[range, range]]:
    """The longest axis, and its two halves."""
    length = max(dims)
    return dims.index(length), (range(length // 2), range(length // 2, length))


def _resized(shape: Shape, axis: int, span: range) -> Shape:
    return (*shape[:axis], len(span), *shape[axis + 1 :])


def _narrowed(operand: Operand, axis: int, span: range) -> Operand:
    buffer, pattern = operand
    return Operand(buffer, pattern.slice(axis, span.start, span.stop)) if pattern.dims[axis] > 1 else operand
