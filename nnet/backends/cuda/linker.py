"""Turns a program's instructions into calls that have their code and addresses in place."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnet.backends.base import DeviceArray
from nnet.backends.cuda.device.base import Call, Device
from nnet.backends.cuda.launches import Launch, Launcher
from nnet.backends.cuda.library import Library
from nnet.backends.cuda.products import Gemm, product_work
from nnet.backends.cuda.source import BLOCK_THREADS, VECTOR_BYTES
from nnet.tensor.operations import Array
from nnet.tensor.program import Buffer, IndexedSum, Kernel, Loop, Operand, Product, Work
from nnet.tensor.sizes import power_of_two


class Linker:
    """A buffer of kind "workspace" has no size of its own, and holds values only within one instruction.

    All programs of a backend share `workspaces`. When one is outgrown, the calls linked before keep the old array.
    """

    def __init__(
        self,
        device: Device,
        dtype: np.dtype[Any],
        library: Library,
        workspaces: dict[Buffer, DeviceArray],
        locate: Callable[[Buffer], tuple[DeviceArray, int]],
    ) -> None:
        self._device, self._dtype, self._library = device, dtype, library
        self._workspaces, self._locate = workspaces, locate
        self._launcher = Launcher(dtype.itemsize, self._is_aligned)
        self._starts: dict[Buffer, int] = {}
        self._kept: list[DeviceArray] = []  # calls hold bare addresses
        self._tables: dict[bytes, DeviceArray] = {}

    def link(self, instructions: Sequence[Work | Loop]) -> list[list[Call]]:
        """The calls of each instruction. They are valid while this linker lives."""
        plans = [self._plan(instruction) for instruction in instructions]
        launches = [work for plan in plans for work in plan if isinstance(work, Launch)]
        functions = self._library.functions(launch.source for launch in launches)
        # Whatever cuBLAS touches in a workspace, some kernel touches too.
        self._reserve([operand for launch in launches for operand in launch.operands])

        def bind(work: Launch | Gemm) -> Call:
            addresses = list(map(self._address, work.operands))
            if isinstance(work, Gemm):
                return self._device.blas.bind(work.shape, addresses, work.alpha, work.beta, self._dtype)
            if work.table is not None:
                addresses.append(self._table_address(work.table))
            argument = struct.pack(f"{len(addresses)}P", *addresses) + work.fields
            return self._device.bind(functions[work.source], work.grid, BLOCK_THREADS, argument)

        return [list(map(bind, plan)) for plan in plans]

    def _plan(self, instruction: Work | Loop) -> list[Launch | Gemm]:
        if isinstance(instruction, IndexedSum):
            return [*self._launcher.indexed(instruction)]
        if isinstance(instruction, Loop):
            return [work for step in instruction.unrolled() for work in self._plan(step)]
        plan: list[Launch | Gemm] = []
        for work in product_work(instruction) if isinstance(instruction, Product) else [instruction]:
            plan += self._launcher.kernel(work) if isinstance(work, Kernel) else [work]
        return plan

    def _table_address(self, table: Array) -> int:
        """The steps of a loop share their tables."""
        if (key := table.tobytes()) not in self._tables:
            self._tables[key] = self._device.allocate(table.size, table.dtype)
            self._device.upload(self._tables[key], table)
        return self._device.address(self._tables[key])

    def _reserve(self, operands: Sequence[Operand]) -> None:
        sizes: dict[Buffer, int] = {}
        for buffer, pattern in operands:
            if buffer.kind == "workspace":
                sizes[buffer] = max(sizes.get(buffer, 0), pattern.address_range()[1] + 1)
        for buffer, size in sizes.items():
            if buffer not in self._workspaces or self._workspaces[buffer].size < size:
                # A power of two, so that all the outgrown arrays together are smaller than the newest.
                self._workspaces[buffer] = self._device.allocate(power_of_two(size), self._dtype)
            self._kept.append(self._workspaces[buffer])
            self._starts[buffer] = self._device.address(self._workspaces[buffer])

    def _address(self, operand: Operand) -> int:
        if operand.buffer not in self._starts:
            array, start = self._locate(operand.buffer)
            self._starts[operand.buffer] = self._device.address(array) + start * self._dtype.itemsize
        return self._starts[operand.buffer] + operand.pattern.offset * self._dtype.itemsize

    def _is_aligned(self, operand: Operand) -> bool:
        if operand.buffer.kind == "workspace":
            return operand.pattern.offset * self._dtype.itemsize % VECTOR_BYTES == 0
        return self._address(operand) % VECTOR_BYTES == 0
