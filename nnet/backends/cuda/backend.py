"""Runs programs on a card, and opens one."""

import logging
from collections.abc import Callable
from functools import cache, lru_cache, partial
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nnet.backends.base import Backend, DeviceArray, Executable
from nnet.backends.cuda.device import driver
from nnet.backends.cuda.device.base import Call, Device
from nnet.backends.cuda.device.errors import GpuError
from nnet.backends.cuda.library import Library
from nnet.backends.cuda.linker import Linker
from nnet.backends.cuda.replay import Replayer, Segment
from nnet.backends.selection import NoGpuError
from nnet.backends.team import Team
from nnet.tensor.operations import Array
from nnet.tensor.program import Buffer, Host, Kernel, Operand, Product, Program, Result, Step

_MOST_FLAG_SETS = 64  # for each program

_log = logging.getLogger(__name__)


class CudaBackend(Backend):
    """`run` only queues its work. `read` and `write` wait for it."""

    def __init__(self, device: Device, dtype: DTypeLike = np.float32) -> None:
        super().__init__(dtype)
        self.device = device
        self._library, self._replayer = Library(device), Replayer(device)
        self._workspaces: dict[Buffer, DeviceArray] = {}

    def _allocate(self, size: int) -> DeviceArray:
        with self.device.active():
            return self.device.allocate(size, self.dtype)

    def _upload(self, array: DeviceArray, values: Array) -> None:
        with self.device.active():
            self.device.upload(array, values.astype(self.dtype, copy=False))

    def _download(self, array: DeviceArray) -> Array:
        with self.device.active():
            return self.device.download(array)

    def _flat_view(self, array: DeviceArray, size: int) -> DeviceArray:
        return self.device.flat_view(array, size)

    def _link(self, program: Program) -> Executable:
        shell = Program(program.instructions, program.offsets)
        linker = Linker(self.device, self.dtype, self._library, self._workspaces, partial(self.locate, program=shell))
        # An instruction is linked, and its code compiled, only when some flags first select it.
        linked: dict[int, list[Call]] = {}

        @lru_cache(maxsize=_MOST_FLAG_SETS)
        def calls_for(flags: frozenset[str]) -> list[Call]:
            selected = {position: shell.instructions[position] for position in shell.selected(flags)}
            hosts = {at: self._link_host(work, shell) for at, work in selected.items() if isinstance(work, Host)}
            new = {at: work for at, work in selected.items() if at not in linked and not isinstance(work, Host)}
            linked.update(zip(new, linker.link(list(new.values())), strict=True))
            calls: list[Call] = []
            for on_host, positions in groupby(selected, key=hosts.__contains__):
                if on_host:
                    calls += [hosts[position] for position in positions]
                else:
                    segment = Segment([call for position in positions for call in linked[position]])
                    calls.append(partial(self._replayer.run, segment))
            return calls

        return calls_for

    def run(self, program: Program, flags: frozenset[str] = frozenset()) -> None:
        with self.device.active():
            super().run(program, flags)

    def _card(self, team: Team) -> str:
        with self.device.active():
            return (place := self.device.place()) and f"{team.machine} {place}"

    def _connect_cards(self, team: Team) -> Callable[[Buffer], None]:
        with self.device.active():
            ticket = team.gather(self.device.new_ticket() if team.leads else b"")[0]
            add_up = self.device.join(ticket, team.rank, team.size)

        def sum_over_team(variable: Buffer) -> None:
            with self.device.active():
                add_up(self._array(variable))

        _log.info("Models are averaged with NCCL.")
        return sum_over_team


def open_gpu(local_rank: int | None = None) -> CudaBackend:
    """A backend on the card that `claim_card` gives. Raises NoGpuError, or GpuBusyError if waiting may help."""
    number = driver.load_driver().claim_card(local_rank)
    try:
        backend = CudaBackend(_open_card(number))
        _try_out(backend)
    except GpuError as error:
        raise NoGpuError(f"GPU {number} cannot be used: {error}") from None
    _log.info("Using GPU %d: %s", number, backend.device.name)
    return backend


def backend_of_array(array: DeviceArray) -> CudaBackend:
    """The backend on a CuPy array's card. Its work is ordered with the stream that is current on that card."""
    return _shared_backend(array.device.id, array.dtype)


@cache
def _shared_backend(number: int, dtype: np.dtype[Any]) -> CudaBackend:
    return CudaBackend(_open_card(number), dtype)


def _open_card(number: int) -> Device:
    try:
        from nnet.backends.cuda.device.gpu import gpu

        return gpu(number)
    except (ImportError, OSError, RuntimeError) as error:  # CuPy, NVRTC or cuBLAS is missing or broken
        raise GpuError(f"cannot load CUDA's libraries: {' '.join(str(error).split())}") from None


def _try_out(backend: CudaBackend) -> None:
    """One GEMM and one kernel, so that a broken installation shows while the CPU can still be chosen."""
    values = np.array([[1.0, 2.0], [3.0, 4.0]])
    left, right = (Operand.whole(Buffer.holding("trial", values.reshape(dims))) for dims in ((2, 1, 2), (1, 2, 2)))
    output = Operand.whole(Buffer("trial", (2, 2, 1)))
    square = Kernel((2, 2, 1), (), (), (Step("product"), Step("multiply", (0, 0))), (output,), (Result(1),))
    backend.run(Program([Product((2, 2, 2), left, right, square)]))
    if not np.array_equal(backend.read(output.buffer)[..., 0], (values @ values.T) ** 2):
        raise GpuError("a trial computation gave a wrong result")
