"""Links a program into tables of tasks, and runs them."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from itertools import groupby
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import DTypeLike

from nnet.backends.base import Executable, HostBackend
from nnet.backends.cpu.indexed import indexed_stages
from nnet.backends.cpu.jit import host_target, library
from nnet.backends.cpu.kernels import kernel_stages
from nnet.backends.cpu.products import product_stages
from nnet.backends.cpu.stages import Linker, Repeated, Stage
from nnet.backends.cpu.target import Target
from nnet.backends.cpu.threads import ThreadPool, runner_code, task_table
from nnet.tensor.operations import Array
from nnet.tensor.program import (
    Buffer,
    Host,
    IndexedSum,
    Instruction,
    Kernel,
    Loop,
    Operand,
    Program,
    Work,
    outputs_of,
)

_Linked = Sequence[Stage | Repeated] | Callable[[], None]


class CpuBackend(HostBackend):
    """Results do not depend on the number of threads: no sum is ever split among them."""

    def __init__(self, threads: int = 1, dtype: DTypeLike = np.float32, target: Target | None = None) -> None:
        super().__init__(dtype)
        target = target or host_target()
        self.threads, self.vectors, self.code = threads, target.vectors(self.dtype.itemsize), library(target).code
        self.batch_frames *= min(threads, 8)
        runner, itemsize = self.code(runner_code, target.is_x86), self.dtype.itemsize
        self._pool = ThreadPool(runner, threads, lambda size: self._allocate(size // itemsize))
        self._packed_constants: WeakKeyDictionary[Buffer, dict[Hashable, Array]] = WeakKeyDictionary()
        self._packing_space = self._allocate(0)

    def _link(self, program: Program) -> Executable:
        starts: dict[Buffer, int] = {}

        def address(operand: Operand) -> int:
            if operand.buffer not in starts:
                array, start = locate(operand.buffer)
                starts[operand.buffer] = array.__array_interface__["data"][0] + start * self.dtype.itemsize
            return starts[operand.buffer] + operand.pattern.offset * self.dtype.itemsize

        shell = Program(program.instructions, program.offsets)
        locate = partial(self.locate, program=shell)
        linker = Linker(self.vectors, self.threads, self.code, address, self._packed)

        def link_work(work: Work) -> list[Stage]:
            if isinstance(work, IndexedSum):
                return indexed_stages(work, linker)
            return kernel_stages(work, linker) if isinstance(work, Kernel) else product_stages(work, linker)

        def link_loop(loop: Loop) -> list[Stage | Repeated]:
            # Weights are packed once, before the loop, and so each into memory of its own.
            before: list[Stage] = []
            written = {buffer for work in loop.body for buffer, _ in outputs_of(work)}
            linker.packed = partial(self._packed_for_loop, before, written)
            stages = [stage for work in loop.at(np.arange(loop.steps)) for stage in link_work(work)]
            linker.packed = self._packed
            return [*before, Repeated(loop.steps, stages)]

        def link(instruction: Instruction) -> _Linked:
            if isinstance(instruction, Host):
                return self._link_host(instruction, shell)
            return link_loop(instruction) if isinstance(instruction, Loop) else link_work(instruction)

        # An instruction is linked, and its code compiled, only when some flags first select it.
        linked: dict[int, _Linked] = {}

        @lru_cache(maxsize=16)
        def calls_for(flags: frozenset[str]) -> list[Callable[[], None]]:
            positions = shell.selected(flags)
            linked.update({at: link(shell.instructions[at]) for at in positions if at not in linked})
            calls: list[Callable[[], None]] = []
            for _, group in groupby((linked[at] for at in positions), key=callable):
                parts = list(group)
                calls += [part for part in parts if callable(part)]
                if stages := [stage for part in parts if not callable(part) for stage in part]:
                    calls.append(partial(self._pool.run, task_table(stages)))
            return calls

        return calls_for

    def _repacked(self, size: int, pack: Callable[[Array], Stage]) -> tuple[Array, list[Stage]]:
        if self._packing_space.size < size:
            self._packing_space = self._allocate(size)
        return self._packing_space, [pack(self._packing_space)]

    def _packed(
        self, right: Operand, layout: Hashable, size: int, pack: Callable[[Array], Stage]
    ) -> tuple[Array, list[Stage]]:
        """Memory for a packed operand, and the stages that fill it on each run. A constant is packed once, now."""
        if right.buffer.kind != "constant":
            return self._repacked(size, pack)
        known = self._packed_constants.setdefault(right.buffer, {})
        if layout not in known:
            known[layout] = self._allocate(size)
            self._pool.run(task_table([pack(known[layout])]))
        return known[layout], []

    def _packed_for_loop(
        self,
        before: list[Stage],
        written: set[Buffer],
        right: Operand,
        layout: Hashable,
        size: int,
        pack: Callable[[Array], Stage],
    ) -> tuple[Array, list[Stage]]:
        """An operand that is the same in every step is packed by a stage that is added to `before`."""
        if right.buffer in written or isinstance(right.pattern.offset, np.ndarray):
            return self._repacked(size, pack)
        if right.buffer.kind == "constant":
            return self._packed(right, layout, size, pack)
        before.append(pack(packed := self._allocate(size)))
        return packed, []
