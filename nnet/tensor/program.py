"""What the compiler makes and every backend runs: a list of instructions over flat buffers."""

from collections.abc import Callable, Iterator, Sequence, Set
from functools import lru_cache
from math import prod
from typing import NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from nnet.tensor.operations import Array
from nnet.tensor.pattern import Pattern, Shape, compress_patterns

# The flags under which an instruction runs (any one is enough). None means always.
Guard = frozenset[str] | None


class Buffer:
    """Flat storage for numbers of the program's type. Programs on one backend share a buffer by identity.

    A "variable" keeps its values between runs, and starts as `initial` or as zeros. A "constant" is never
    written. A "scratch" buffer lives in the arena, where the program says, and only while it is in use.
    Buffers are row-major, except for a caller's own array, which has a `layout` and must not be reshaped.
    """

    __slots__ = ("__weakref__", "initial", "kind", "layout", "name", "shape")

    def __init__(self, name: str, shape: Shape, kind: str = "variable", initial: Array | None = None) -> None:
        self.name, self.shape, self.kind, self.initial = name, shape, kind, initial
        self.layout: Pattern | None = None

    @classmethod
    def holding(cls, name: str, values: Array, kind: str = "variable") -> "Buffer":
        return cls(name, values.shape, kind, values)

    @property
    def size(self) -> int:
        return prod(self.shape)


class Operand(NamedTuple):
    buffer: Buffer
    pattern: Pattern

    @classmethod
    def whole(cls, buffer: Buffer) -> "Operand":
        return cls(buffer, buffer.layout or Pattern.contiguous(buffer.shape))


class Step(NamedTuple):
    """One value in a kernel.

    For an operation in ELEMENTWISE, the arguments are earlier steps. For "load" and "scalar", the argument is
    a position in the kernel's inputs or scalars. "product" has none, and is the sum that a Product computed.
    """

    operation: str
    arguments: tuple[int, ...] = ()


class Result(NamedTuple):
    """The step that an output receives, and the name in REDUCTIONS that folds its axes of dim 1, if any."""

    step: int
    reduction: str | None = None


class Kernel(NamedTuple):
    """Evaluates `steps` at every index of `shape`, and overwrites each output with its result.

    All patterns have the rank of `shape`, which is at least 1. Outputs with a reduction all have the same dims;
    the others have dims `shape`. An input shares memory with an output only if their operands are equal, so at
    each index everything is loaded before anything is stored. Sizes, strides and scalars are meant to be
    run-time arguments of the generated code.
    """

    shape: Shape
    inputs: tuple[Operand, ...]
    scalars: tuple[float, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Operand, ...]
    results: tuple[Result, ...]
    when: Guard = None


class Product(NamedTuple):
    """`add_product`: sums `left * right` over the axes of `shape` on which `epilogue.shape` is 1.

    The epilogue turns that sum into its one output, which has no reduction and shares no memory with `left` or
    `right`. Those two may visit an address many times, as sliding windows do.
    """

    shape: Shape
    left: Operand
    right: Operand
    epilogue: Kernel
    when: Guard = None

    def axes(self) -> tuple[list[int], list[int], list[int], list[int]]:
        """The axes of dim above 1, by role: batch (both operands or neither), left only, right only, summed."""
        batch: list[int] = []
        roles: dict[tuple[bool, bool], list[int]] = {(True, False): [], (False, True): []}
        summed = []
        for axis, dim in enumerate(self.shape):
            if self.epilogue.shape[axis] != dim:
                summed.append(axis)
            elif dim > 1:
                present = (self.left.pattern.strides[axis] != 0, self.right.pattern.strides[axis] != 0)
                roles.get(present, batch).append(axis)
        return batch, roles[True, False], roles[False, True], summed


class IndexedSum(NamedTuple):
    """At each index of `shape`, which is [outer, inner, terms, width], multiplies one row of each factor.

    The product is folded into a row of the output, which starts as the reduction's empty value. `tables` name the
    rows, one for each factor and then one for the output. A table is [outer, inner, terms, 1]; None is the term's own
    number; a negative entry drops the term. All patterns have four axes, and only the output may not broadcast.

    `in_place`, the output has a table and starts as it is, so the cost does not depend on its size. The reduction may
    then be "last", which keeps the last of a row's terms.
    """

    shape: Shape
    factors: tuple[Operand, ...]
    tables: tuple[Operand | None, ...]
    output: Operand
    reduction: str = "sum"
    when: Guard = None
    in_place: bool = False


Work = Kernel | Product | IndexedSum


class Host(NamedTuple):
    """Calls Python on NumPy copies of contiguous inputs, and writes what it returns to whole variables."""

    function: Callable[..., Sequence[Array]]
    inputs: tuple[Operand, ...]
    outputs: tuple[Buffer, ...]
    when: Guard = None


class Loop(NamedTuple):
    """Runs `body` `steps` times. After each step, the offset of each of its `operands` grows by one of `advances`."""

    steps: int
    body: tuple[Work, ...]
    advances: tuple[int, ...]
    when: Guard = None

    def at(self, step: int | Array) -> list[Work]:
        """The body in one step. For an array of steps, the offsets that move are arrays too."""
        advances = iter(self.advances)

        def moved(operand: Operand) -> Operand:
            buffer, (dims, strides, offset) = operand
            advance = next(advances)
            return Operand(buffer, Pattern(dims, strides, cast(int, offset + advance * step))) if advance else operand

        return [with_operands(work, list(map(moved, operands(work)))) for work in self.body]

    def unrolled(self) -> list[Work]:
        return [work for step in range(self.steps) for work in self.at(step)]


Instruction = Work | Host | Loop
AnyInstruction = TypeVar("AnyInstruction", bound=Instruction)


class Check(NamedTuple):
    """A run fails with `complaint(value)` if it leaves any value but -inf in this variable of one element."""

    variable: Buffer
    complaint: Callable[[float], str]


class Origin(NamedTuple):
    """What some work is for. `layer` is empty outside the network, and `phase` is forward, backward or update.

    `rank` puts a graph's layers in the order in which they were first met.
    """

    layer: str = ""
    phase: str = "forward"
    rank: int = 0


class Program:
    """Instructions in order, and where each scratch buffer lies in an arena of `arena_size` elements."""

    def __init__(
        self,
        instructions: Sequence[Instruction],
        offsets: dict[Buffer, int] | None = None,
        arena_size: int = 0,
        dtype: DTypeLike = np.float32,
        checks: Sequence[Check] = (),
        origins: Sequence[Set[Origin]] = (),
    ) -> None:
        self.instructions, self.offsets, self.arena_size = instructions, offsets or {}, arena_size
        self.dtype, self.checks = np.dtype(dtype), checks
        self.origins = origins  # of the work in each instruction, if known

    def selected(self, flags: frozenset[str]) -> list[int]:
        """The positions of the instructions that run under these flags."""
        guards = (instruction.when for instruction in self.instructions)
        return [position for position, when in enumerate(guards) if when is None or not when.isdisjoint(flags)]


def operands(instruction: Instruction) -> Iterator[Operand]:
    """Everything that an instruction reads or writes."""
    if isinstance(instruction, Kernel):
        yield from instruction.inputs
        yield from instruction.outputs
    elif isinstance(instruction, Product):
        yield from (instruction.left, instruction.right, *operands(instruction.epilogue))
    elif isinstance(instruction, IndexedSum):
        yield from (*instruction.factors, *filter(None, instruction.tables), instruction.output)
    elif isinstance(instruction, Loop):
        yield from (operand for work in instruction.body for operand in operands(work))
    else:
        yield from instruction.inputs
        yield from map(Operand.whole, instruction.outputs)


def outputs_of(work: Work) -> tuple[Operand, ...]:
    if isinstance(work, IndexedSum):
        return (work.output,)
    return work.outputs if isinstance(work, Kernel) else work.epilogue.outputs


def with_operands(work: Work, new: Sequence[Operand]) -> Work:
    """`new` is in the order of `operands`."""
    if isinstance(work, Kernel):
        return work._replace(inputs=tuple(new[: len(work.inputs)]), outputs=tuple(new[len(work.inputs) :]))
    if isinstance(work, IndexedSum):
        rest = iter(new[len(work.factors) :])
        tables = tuple([table and next(rest) for table in work.tables])
        return work._replace(factors=tuple(new[: len(work.factors)]), tables=tables, output=new[-1])
    epilogue = work.epilogue._replace(inputs=tuple(new[2:-1]), outputs=(new[-1],))
    return work._replace(left=new[0], right=new[1], epilogue=epilogue)


@lru_cache(maxsize=8192)
def _compressed(shapes: tuple[Shape, ...], layouts: tuple[tuple[Shape, Shape], ...]) -> list[Pattern]:
    # The leading contiguous patterns stand for the loops: they keep the axes in order, and tell the new dims.
    patterns = [*map(Pattern.contiguous, shapes), *(Pattern(*layout) for layout in layouts)]
    return [pattern.padded(1) for pattern in compress_patterns(patterns)]


def _compress(shapes: tuple[Shape, ...], old: Sequence[Operand]) -> tuple[list[Shape], tuple[Operand, ...]]:
    patterns = _compressed(shapes, tuple([operand.pattern[:2] for operand in old]))
    new = [
        Operand(buffer, Pattern(compressed.dims, compressed.strides, pattern.offset))
        for (buffer, pattern), compressed in zip(old, patterns[len(shapes) :], strict=True)
    ]
    return [pattern.dims for pattern in patterns[: len(shapes)]], tuple(new)


def compress_kernel(kernel: Kernel) -> Kernel:
    """The same work over as few axes as possible. The given patterns may have any rank that broadcasts."""
    (shape,), new = _compress((kernel.shape,), kernel.inputs + kernel.outputs)
    return kernel._replace(shape=shape, inputs=new[: len(kernel.inputs)], outputs=new[len(kernel.inputs) :])


def compress_product(product: Product) -> Product:
    epilogue = product.epilogue
    (shape, kept), new = _compress((product.shape, epilogue.shape), list(operands(product)))
    return Product(
        shape, new[0], new[1], epilogue._replace(shape=kept, inputs=new[2:-1], outputs=new[-1:]), product.when
    )


def compress(instruction: AnyInstruction) -> AnyInstruction:
    if isinstance(instruction, Kernel):
        return cast(AnyInstruction, compress_kernel(instruction))
    return cast(AnyInstruction, compress_product(instruction)) if isinstance(instruction, Product) else instruction
