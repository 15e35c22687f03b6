"""A CUDA device on the CPU. Everything above the seam runs on it unchanged, the kernels' source included."""

import ctypes
import os
import re
import shutil
import subprocess
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

from nnet.backends.cuda.device.base import Device
from nnet.backends.cuda.device.cublas import Blas
from nnet.backends.kernel_cache import cached, digest
from tests.backends.cuda.emulated_cublas import EmulatedCublas
from tests.backends.cuda.emulated_memory import Memory, address_of

HERE = Path(__file__).parent
CAPABILITIES = (80, 90)
OPTIONS = ["-std=c++17", "-Og", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC", "-pipe", "-w"]
FAULTS = [None, "the argument has the wrong size", "a vector is misaligned", "only some threads reached a barrier"]
MOST_ARGUMENT_BYTES = 32764
STREAM = 0x57EA
ONE_AT_A_TIME = threading.Lock()  # Ranks that are threads share the modules and the scheduler.
GROUPS = {}  # of devices that have joined, by ticket


def build(source):
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", *OPTIONS, f"-I{HERE}", "-x", "c++", "-", "-o", f"{folder}/module.so"]
        result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        return Path(folder, "module.so").read_bytes()


# The loader knows a library by its path and inode, so no file may go while the process might reuse those.
loaded_files = cache(tempfile.TemporaryDirectory)


def load_library(code, mode=ctypes.RTLD_LOCAL):
    path = Path(loaded_files().name, digest(code.hex()))
    with ONE_AT_A_TIME:
        if not path.exists():
            path.write_bytes(code)
    return ctypes.CDLL(str(path), mode)


@cache
def toolchain():
    """NVRTC for each architecture, the scheduler, and a digest of all that compiled code depends on."""
    if shutil.which("g++") is None:
        pytest.skip("the CUDA emulation needs g++")
    try:
        from nnet.backends.cuda.device.nvrtc import Compiler

        compilers = [Compiler(capability) for capability in CAPABILITIES]
    except (ImportError, RuntimeError) as error:
        pytest.skip(f"the CUDA emulation needs CuPy and NVRTC: {error}")
    header, source = ((HERE / name).read_text() for name in ("emulation.h", "scheduler.cpp"))
    version = subprocess.run(["g++", "-dumpmachine", "--version"], capture_output=True, text=True, check=True).stdout
    target = digest(header, source, Path(__file__).read_text(), version, *(compiler.target for compiler in compilers))
    scheduler = load_library(cached(target, lambda: build(source)), ctypes.RTLD_GLOBAL)
    return compilers, scheduler, target


def entry_points(source):
    """For each kernel: a function that launches it, and whether it needs fibers."""
    pieces = re.split(r"(?m)^namespace (\w+) \{$", source)
    for namespace, text in zip(pieces[1::2], pieces[2::2], strict=True):
        name = re.search(r"__global__ .*?(\w+)\(const Argument", text)[1]
        call = f"emulate<{namespace}::{name}>(bytes, size);"
        yield f'extern "C" void run_{name}(const void* bytes, unsigned long size) {{ {call} }}'
        yield f"int barriers_{name} = {int('__shared__' in text)};"


class EmulatedDevice(Device):
    """`counts` has the number of each kernel, gemm, graph, capture, allocation, upload, download and compilation.

    The launches inside a graph are not counted again; `graphs` lists them for each capture.
    """

    name = "emulation"

    def __init__(self, capacity=4 << 30, backward=False):
        self._compilers, self._scheduler, self.target = toolchain()
        self.memory, self.counts, self.graphs = Memory(capacity), Counter(), []
        self._backward = backward
        self._depth, self._recording, self._has_run = 0, None, set()
        self.cublas = EmulatedCublas(self.memory, self._submit)
        self.blas = Blas(self.cublas, STREAM, workspace=256)

    @contextmanager
    def active(self):
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _count(self, kind):
        assert self._depth, f"{kind} while the device is not active"
        assert self._recording is None, f"{kind} during a capture"
        self.counts[kind] += 1

    def _submit(self, kind, work):
        if self._recording is None:
            self._count(kind)
            work()
        else:
            self._recording.append((kind, work))

    def allocate(self, size, dtype):
        self._count("allocation")
        return self.memory.allocate(size, dtype)

    def address(self, array):
        return address_of(array)

    def flat_view(self, array, size):
        view = np.lib.stride_tricks.as_strided(array, (size,), (array.itemsize,))
        self.memory.adopt(view)
        return view

    def upload(self, array, values):
        self._count("upload")
        assert (values.shape, values.dtype) == (array.shape, array.dtype)
        array[...] = values

    def download(self, array):
        self._count("download")
        self.memory.check_margins()
        return array.copy()

    def compile(self, source):
        self._count("compilation")
        with ThreadPoolExecutor() as pool:
            checks = [pool.submit(compiler.compile, source) for compiler in self._compilers]
            module = build("\n".join(['#include "emulation.h"', source, *entry_points(source)]))
            assert all(check.result().startswith(b"\x7fELF") for check in checks)
        return module

    def load(self, module):
        self._count("load")
        library = load_library(module)
        return lambda name: (library[f"run_{name}"], ctypes.c_int.in_dll(library, f"barriers_{name}").value)

    def bind(self, function, grid, threads, argument):
        assert 1 <= grid[0] < 2**31 and 1 <= grid[1] < 2**16 and 1 <= threads <= 1024
        assert len(argument) <= MOST_ARGUMENT_BYTES
        entry, barriers = function

        def run():
            with ONE_AT_A_TIME:
                status = self._scheduler.launch(
                    entry, argument, len(argument), *grid, threads, self._backward, barriers
                )
            assert not status, FAULTS[status]
            self._has_run.add(id(entry))

        def launch():
            assert self._recording is None or id(entry) in self._has_run, "a capture would have to load a kernel"
            self._submit("kernel", run)

        return launch

    def capture(self, work):
        self.begin_capture()
        work()
        return self.end_capture()

    def begin_capture(self):
        self._count("capture")
        self._recording = []

    def end_capture(self):
        recorded, self._recording = self._recording, None
        self.graphs.append(Counter(kind for kind, _ in recorded))

        def replay():
            for _, operation in recorded:
                operation()

        return partial(self._submit, "graph", replay)

    def place(self):
        return hex(id(self))

    def new_ticket(self):
        return os.urandom(16)

    def join(self, ticket, rank, ranks):
        """The ranks are threads."""
        meeting, arrays = GROUPS.setdefault(ticket, (threading.Barrier(ranks, timeout=60), [None] * ranks))
        meeting.wait()

        def add_up(array):
            arrays[rank] = array.copy()
            meeting.wait()
            array[...] = sum(arrays)
            meeting.wait()

        return lambda array: self._submit("sum", partial(add_up, array))
