"""A real card, through CuPy."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import CDLL
from functools import cache, partial
from importlib import import_module
from threading import RLock
from typing import Any

import cupy
import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from nnet.backends.base import DeviceArray
from nnet.backends.cuda.device.base import Call, Device, Function
from nnet.backends.cuda.device.cublas import WORKSPACE_BYTES, Blas
from nnet.backends.cuda.device.errors import GpuError, GpuMemoryError
from nnet.backends.cuda.device.nvrtc import Compiler
from nnet.tensor.operations import Array

CUDA_ERROR_OUT_OF_MEMORY = 2  # in the runtime too
_LARGE_BYTES = 16 << 20


class Gpu(Device):
    def __init__(self, number: int) -> None:
        self._number, self._lock, self._pool = number, RLock(), cupy.cuda.MemoryPool()
        with _plain_errors(), _current_card(number):
            # The default stream cannot be captured, and a blocking one would tie the capture to it.
            self._stream = cupy.cuda.Stream(non_blocking=True)
            self._event = cupy.cuda.Event(disable_timing=True)
        with self.active():
            self.name = cupy.cuda.runtime.getDeviceProperties(number)["name"].decode()
            self._compiler = Compiler(int(cupy.cuda.Device(number).compute_capability))
            self.target = self._compiler.target
            self._blas_workspace = self.allocate(WORKSPACE_BYTES, np.dtype(np.uint8))
            self.blas = Blas(_load_cublas(), self._stream.ptr, self.address(self._blas_workspace))

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._lock, _plain_errors(), _current_card(self._number):
            callers = cupy.cuda.get_current_stream()
            self._order(callers, self._stream)
            with self._stream:
                yield
            self._order(self._stream, callers)

    def _order(self, first: Any, second: Any) -> None:
        if first != second:
            second.wait_event(first.record(self._event))

    def allocate(self, size: int, dtype: np.dtype[Any]) -> DeviceArray:
        byte_count = size * dtype.itemsize
        if byte_count >= _LARGE_BYTES:
            self._pool.free_all_blocks()  # An arena that has been outgrown goes back to other processes.
        # The pool gives freed memory only to the same stream, so an array may be dropped while work on it is queued.
        memory = self._pool.malloc(byte_count)
        memory.memset_async(0, byte_count, self._stream)
        return cupy.ndarray((size,), dtype, memory)

    def address(self, array: DeviceArray) -> int:
        return int(array.data.ptr)

    def flat_view(self, array: DeviceArray, size: int) -> DeviceArray:
        return cupy.ndarray((size,), array.dtype, array.data)

    def upload(self, array: DeviceArray, values: Array) -> None:
        # `set` may return before it has read its argument, so no temporary copy can be left to it.
        values = np.ascontiguousarray(values)
        array.set(values, self._stream)
        self._stream.synchronize()

    def download(self, array: DeviceArray) -> Array:
        return np.asarray(array.get(self._stream))

    def compile(self, source: str) -> bytes:
        return self._compiler.compile(source)

    def load(self, module: bytes) -> Callable[[str], Function]:
        loaded = cupy.cuda.Module()
        loaded.load(module)
        return partial(cupy.cuda.Function, loaded)

    def bind(self, function: Function, grid: tuple[int, int], threads: int, argument: bytes) -> Call:
        # CuPy passes a NumPy array of one element by value.
        structure = np.frombuffer(argument, f"V{len(argument)}")
        return partial(function, grid, (threads,), (structure,), 0, self._stream)

    def capture(self, work: Call) -> Call:
        # Collecting a dropped backend would unload its modules, which waits for the card and so breaks a capture.
        with _collection_paused():
            self._stream.begin_capture()
            try:
                work()
            except BaseException:
                with suppress(RuntimeError):  # The first error is the one to report.
                    self._stream.end_capture()
                raise
            return partial(self._stream.end_capture().launch, self._stream)

    def place(self) -> str:
        return str(cupy.cuda.Device(self._number).pci_bus_id) if _load_nccl().available else ""

    def new_ticket(self) -> bytes:
        with _nccl() as nccl:
            return bytes(nccl.get_unique_id())

    def join(self, ticket: bytes, rank: int, ranks: int) -> Callable[[DeviceArray], None]:
        with _nccl() as nccl:
            communicator = nccl.NcclCommunicator(ranks, ticket, rank)

        def add_up(array: DeviceArray) -> None:
            with _nccl() as nccl:
                address, kind = self.address(array), {4: nccl.NCCL_FLOAT32, 8: nccl.NCCL_FLOAT64}[array.itemsize]
                communicator.allReduce(address, address, array.size, kind, nccl.NCCL_SUM, self._stream.ptr)

        return add_up


# A card is opened once, and stays open until the process ends.
gpu = cache(Gpu)


def _load_cublas() -> CDLL:
    return CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


@cache
def _load_nccl() -> Any:
    with warnings.catch_warnings(action="ignore"):  # that the library is missing, which `available` says too
        return import_module("cupy.cuda.nccl")


@contextmanager
def _nccl() -> Iterator[Any]:
    nccl = _load_nccl()
    try:
        yield nccl
    except nccl.NcclError as error:
        raise GpuError(f"NCCL failed: {error}") from None


@contextmanager
def _collection_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _current_card(number: int) -> Iterator[None]:
    """A thread that had no card stays on this one: going "back" to card 0 would claim that card too."""
    previous = cupy.cuda.runtime.getDevice() if cupy.cuda.driver.ctxGetCurrent() else number
    cupy.cuda.runtime.setDevice(number)
    try:
        yield
    finally:
        cupy.cuda.runtime.setDevice(previous)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except cupy.cuda.memory.OutOfMemoryError:
        raise GpuMemoryError from None
    except (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
        if error.status == CUDA_ERROR_OUT_OF_MEMORY:
            raise GpuMemoryError from None
        raise GpuError(f"CUDA failed: {error}") from None
