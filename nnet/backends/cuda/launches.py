"""Lays Kernel and IndexedSum instructions out over threads.

The layout depends on the instruction alone, never on the card, and nothing is atomic: so a sum always has one order.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from nnet.backends.cuda.source import BLOCK_THREADS, VECTOR_BYTES, Formula, Terms, Types, indexed_source, kernel_source
from nnet.tensor.operations import REDUCTIONS, Array
from nnet.tensor.pattern import Pattern, Shape
from nnet.tensor.program import Buffer, IndexedSum, Kernel, Operand, Result, Step, compress_kernel
from nnet.tensor.sizes import power_of_two

# Leaves room for a thread's index to overshoot by a whole grid.
_MOST_SHORT_INDEX = 2**30
_BUSY_THREADS = 1 << 18  # about what a large card holds at once
_WARP_THREADS = 32
# A warp's request wastes no bandwidth if it is made of runs of this many neighbouring elements.
_SHORTEST_RUN = 8
# A thread with more terms than this is worth a second launch, which lets other blocks share them.
_MOST_SERIAL_TERMS = 32
_FEWEST_SERIAL_TERMS = 8

_PARTS = Buffer("parts of reductions", (), "workspace")

_kernel_source, _indexed_source = lru_cache(maxsize=4096)(kernel_source), lru_cache(indexed_source)


class Launch(NamedTuple):
    """The kernel's argument is the address of each operand, then of the table if there is one, then `fields`."""

    source: str
    grid: tuple[int, int]
    operands: tuple[Operand, ...]
    fields: bytes
    table: Array | None = None


def copying(shape: Shape, sources: Sequence[Operand], outputs: Sequence[Operand], *reductions: str | None) -> Kernel:
    """A kernel in which each output receives one source, folded by the matching reduction."""
    steps = tuple([Step("load", (number,)) for number in range(len(sources))])
    results = tuple([Result(number, reduction) for number, reduction in enumerate(reductions)])
    return Kernel(shape, tuple(sources), (), steps, tuple(outputs), results)


class Launcher(NamedTuple):
    itemsize: int
    is_aligned: Callable[[Operand], bool]  # whether its first element lies at a multiple of VECTOR_BYTES

    def kernel(self, kernel: Kernel) -> list[Launch]:
        kernel = _in_memory_order(kernel)
        folded = [number for number, result in enumerate(kernel.results) if result.reduction]
        kept = kernel.outputs[folded[0]].pattern.dims if folded else kernel.shape
        reduced = tuple([dim != whole for dim, whole in zip(kept, kernel.shape, strict=True)])
        lanes = self._lanes(kernel.shape[-1], kernel.inputs + kernel.outputs)
        dims = (*kernel.shape[:-1], kernel.shape[-1] // lanes)
        terms = prod(dim for dim, is_reduced in zip(dims, reduced, strict=True) if is_reduced)
        places = prod(dims) // terms
        team = _team(places, terms, reduced[-1])
        blocks = -(-places * team // BLOCK_THREADS)
        parts = 1
        if terms > team * _MOST_SERIAL_TERMS:
            parts = min(-(-_BUSY_THREADS // (blocks * BLOCK_THREADS)), terms // (team * _FEWEST_SERIAL_TERMS))

        outputs, finish = list(kernel.outputs), []
        if parts > 1:
            # The second launch has too few terms to be split again.
            size = parts * prod(kept)
            layouts = [Pattern.contiguous((parts, *kept), position * size) for position in range(len(folded))]
            totals = [Operand(outputs[n].buffer, outputs[n].pattern.padded(len(kept) + 1)) for n in folded]
            for number, layout in zip(folded, layouts, strict=True):
                outputs[number] = Operand(_PARTS, layout.select(0, 0))
            sources = [Operand(_PARTS, layout) for layout in layouts]
            reductions = [kernel.results[number].reduction for number in folded]
            finish = self.kernel(copying((parts, *kept), sources, totals, *reductions))

        operands = (*kernel.inputs, *outputs)
        types = self._types(prod(kernel.shape), operands)
        widths = tuple([lanes if pattern.strides[-1] else 1 for _, pattern in operands])
        source = _kernel_source(Formula(kernel.steps, kernel.results, len(kernel.scalars), reduced, widths, types))
        strides = [step for _, pattern in operands for step in (*pattern.strides[:-1], pattern.strides[-1] * lanes)]
        fields = types.pack(kernel.scalars, [places, terms, team.bit_length() - 1, *strides], dims)
        return [Launch(source, (blocks, parts), operands, fields), *finish]

    def indexed(self, work: IndexedSum) -> list[Launch]:
        (outer, inner, terms, width), output, table = work.shape, work.output, work.tables[-1]
        rows, starts, before = output.pattern.dims[2], None, []
        if table is None:
            share = Terms.ONE
        elif work.in_place:
            share, rows = Terms.ALL, 1
        elif (starts := _starts_of_rows(table, rows)) is not None:
            share = Terms.OF_A_ROW
        else:
            share, rows, steps = Terms.ALL, 1, (Step("scalar", (0,)),)
            before = self.kernel(
                Kernel(output.pattern.dims, (), REDUCTIONS[work.reduction][1:], steps, (output,), (Result(0),))
            )
        arrays = (*work.factors, output)
        operands = (*arrays, *filter(None, work.tables))
        lanes, types = self._lanes(width, arrays), self._types(prod(work.shape), operands)
        widths = tuple([lanes if pattern.strides[-1] else 1 for _, pattern in arrays])
        source = _indexed_source(widths, tuple(map(bool, work.tables)), work.reduction, share, types)
        dims = (outer, inner, rows, width // lanes)
        strides = [step for _, pattern in operands for step in (*pattern.strides[:-1], pattern.strides[-1] * lanes)]
        fields = types.pack([], [prod(dims), terms, *strides], dims)
        return [*before, Launch(source, (-(-prod(dims) // BLOCK_THREADS), 1), operands, fields, starts)]

    def _lanes(self, length: int, operands: Sequence[Operand]) -> int:
        """How many neighbours on the last axis a thread takes at once."""
        lanes = VECTOR_BYTES // self.itemsize
        moving = [operand for operand in operands if operand.pattern.strides[-1]]
        fits = all(
            operand.pattern.strides[-1] == 1
            and not any(stride % lanes for stride in operand.pattern.strides[:-1])
            and self.is_aligned(operand)
            for operand in moving
        )
        return lanes if moving and fits and length % lanes == 0 else 1

    def _types(self, count: int, operands: Sequence[Operand]) -> Types:
        spans = [high - low for low, high in (operand.pattern.address_range() for operand in operands)]
        return Types(self.itemsize, max(count, *spans) > _MOST_SHORT_INDEX)


def _starts_of_rows(table: Operand, rows: int) -> Array | None:
    """The first term of each row, and the end, if the table is a constant that is in order."""
    buffer, pattern = table
    if buffer.kind != "constant" or buffer.initial is None or pattern.dims[:2] != (1, 1):
        return None
    entries = buffer.initial.ravel()[pattern.addresses().ravel()]
    return entries.searchsorted(np.arange(rows + 1)).astype(np.int32) if (np.diff(entries) >= 0).all() else None


def _in_memory_order(kernel: Kernel) -> Kernel:
    """Orders the loops as the first operand that moves on all of them lies in memory. Outputs come first."""
    order = axes = list(range(len(kernel.shape)))
    for _, (_, strides, _) in kernel.outputs + kernel.inputs:
        if all(stride or dim == 1 for dim, stride in zip(kernel.shape, strides, strict=True)):
            order = sorted(axes, key=[-abs(stride) for stride in strides].__getitem__)
            break
    if order != axes:
        inputs, outputs = (
            tuple([Operand(buffer, pattern.permute(order)) for buffer, pattern in operands])
            for operands in (kernel.inputs, kernel.outputs)
        )
        kernel = kernel._replace(shape=tuple([kernel.shape[axis] for axis in order]), inputs=inputs, outputs=outputs)
    return compress_kernel(kernel)


def _team(places: int, terms: int, along_rows: bool) -> int:
    """The threads that share a place: a power of two that keeps the card busy and its reads coalesced."""
    wanted = power_of_two(-(-_BUSY_THREADS // places))
    if along_rows:
        wanted = min(max(wanted, _WARP_THREADS), BLOCK_THREADS)
    else:
        wanted = min(wanted, BLOCK_THREADS // min(power_of_two(places), _SHORTEST_RUN))
    return min(wanted, power_of_two(terms))
