"""The parts of CuPy that need a card, on the emulation. Arrays, views, pointers and exceptions are CuPy's own."""

import ctypes
from types import SimpleNamespace

import cupy
import numpy as np


def host_view(array):
    """A CuPy array that lies in the emulation's memory, as NumPy sees it."""
    first = np.frombuffer(ctypes.c_char.from_address(array.data.ptr), np.uint8)
    interface = {"data": (first.ctypes.data, False), "typestr": array.dtype.str, "version": 3}
    return np.asarray(
        SimpleNamespace(__array_interface__={**interface, "shape": array.shape, "strides": array.strides})
    )


def stand_in(device, log):
    """A namespace with CuPy's names. `log` receives what matters for the order of work, and for which card is used."""
    state = SimpleNamespace(card=None, streams=[], count=0)

    class Stream:
        def __init__(self, null=False, non_blocking=False):
            state.count += 1
            self.ptr, self.non_blocking = state.count, non_blocking

        def __enter__(self):
            state.streams.append(self)

        def __exit__(self, *args):
            state.streams.pop()

        def record(self, event=None):
            event.stream = self
            return event

        def wait_event(self, event):
            log.append(("wait", self.ptr, event.stream.ptr))

        def synchronize(self):
            log.append(("synchronize", self.ptr))

        def begin_capture(self, mode=None):
            assert self.non_blocking
            device.begin_capture()

        def end_capture(self):
            graph = Graph()
            graph.replay = device.end_capture()
            return graph

    class Graph:
        def launch(self, stream=None):
            assert stream is state.streams[-1]
            self.replay()

    class Event:
        def __init__(self, block=False, disable_timing=False):
            self.stream = None

    class MemoryPointer(cupy.cuda.MemoryPointer):
        def memset_async(self, value, size, stream=None):
            ctypes.memset(self.ptr, value, size)

    class MemoryPool:
        def malloc(self, size):
            if size > device.memory.capacity:
                raise cupy.cuda.memory.OutOfMemoryError(size, 0)
            block = device.allocate(size, np.dtype(np.uint8))
            block[...] = 0xFF
            return MemoryPointer(cupy.cuda.UnownedMemory(device.address(block), size, block, state.card), 0)

        def free_all_blocks(self, stream=None):
            log.append(("free",))

    class Array(cupy.ndarray):
        def set(self, arr, stream=None):
            device.upload(host_view(self), arr)

        def get(self, stream=None):
            return device.download(host_view(self))

    class Module:
        def load(self, cubin):
            self.find = device.load(cubin)

    class Function:
        def __init__(self, module, funcname):
            self._function = module.find(funcname)

        def __call__(self, grid, block, args, shared_mem=0, stream=None):
            (structure,) = args
            assert type(grid) is type(block) is tuple and structure.size == 1 and stream is state.streams[-1]
            log.append(("launch", stream.ptr))
            device.bind(self._function, grid, *block, structure.tobytes())()

    class Device:
        compute_capability = "90"
        pci_bus_id = "0000:3B:00.0"

        def __init__(self, device=None):
            assert device == state.card

    def set_card(device):
        log.append(("card", device))
        state.card = device

    state.streams.append(Stream())
    runtime = SimpleNamespace(
        CUDARuntimeError=cupy.cuda.runtime.CUDARuntimeError,
        getDevice=lambda: state.card or 0,
        setDevice=set_card,
        getDeviceProperties=lambda device: {"name": b"stand-in"},
    )
    driver = SimpleNamespace(
        CUDADriverError=cupy.cuda.driver.CUDADriverError, ctxGetCurrent=lambda: int(state.card is not None)
    )
    classes = (Stream, Graph, Event, MemoryPointer, MemoryPool, Module, Function, Device)
    cuda = SimpleNamespace(
        **{own.__name__: own for own in classes},
        get_current_stream=lambda: state.streams[-1],
        memory=cupy.cuda.memory,
        runtime=runtime,
        driver=driver,
    )
    return SimpleNamespace(cuda=cuda, ndarray=Array)


def stand_in_nccl(device, log):
    """The names of `cupy.cuda.nccl`. The ranks are threads."""

    class NcclError(RuntimeError):
        pass

    class NcclCommunicator:
        def __init__(self, ndev, commId, rank):
            if not 0 <= rank < ndev:
                raise NcclError("NCCL_ERROR_INVALID_ARGUMENT")
            self._add_up = device.join(commId, rank, ndev)

        def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
            assert (sendbuf, op) == (recvbuf, constants["NCCL_SUM"])
            log.append(("sum", stream))
            element = {constants["NCCL_FLOAT32"]: ctypes.c_float, constants["NCCL_FLOAT64"]: ctypes.c_double}[datatype]
            self._add_up(np.ctypeslib.as_array((element * count).from_address(sendbuf)))

    constants = {"NCCL_SUM": 0, "NCCL_FLOAT32": 7, "NCCL_FLOAT64": 8}
    return SimpleNamespace(
        available=True,
        get_unique_id=lambda: device.new_ticket(),
        NcclError=NcclError,
        NcclCommunicator=NcclCommunicator,
        **constants,
    )
