"""The processors that code is generated for, and a backend on which a stray access is a crash."""

import ctypes
import mmap

import numpy as np
import pytest

from nnet.backends.cpu.backend import CpuBackend
from nnet.backends.cpu.jit import host_target
from nnet.backends.cpu.target import Target

TARGETS = {
    "avx512": Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx2,+fma,+avx512f,+avx512vl,+avx512dq"),
    "avx2": Target("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma"),
    "sse2": Target("x86_64-unknown-linux-gnu", "x86-64", "+sse2"),
    "neon": Target("aarch64-unknown-linux-gnu", "generic", "+neon"),
}


def _runs_here(target):
    host = host_target()
    features = target.features.replace("+", "").split(",")
    return target.is_x86 == host.is_x86 and all(map(host.has, features))


# The host itself stands for the widest, so that its code is shared with the other tests.
_NARROWER = {
    name: target._replace(triple=host_target().triple)
    for name, target in TARGETS.items()
    if _runs_here(target) and target.vectors(4).lanes < host_target().vectors(4).lanes
}
on_each_runnable_target = pytest.mark.parametrize("target", [None, *_NARROWER.values()], ids=["host", *_NARROWER])


def guarded(size, dtype, side):
    """Zeros, with an inaccessible page just "before" or just "after" them."""
    count, page = size * np.dtype(dtype).itemsize, mmap.PAGESIZE
    room = -(-count // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for start in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(page), 0) == 0
    start = page if side == "before" else page + room - count
    return memory[start : start + count].view(dtype)


class GuardedBackend(CpuBackend):
    """Every variable, constant and packed operand, the arena and each thread's scratch memory touch a guard page."""

    def __init__(self, threads, dtype, target, side):
        self._side = side
        super().__init__(threads, dtype, target)

    def _allocate(self, size):
        return guarded(size, self.dtype, self._side)

    def _create(self, buffer):
        array = self._allocate(buffer.size)
        array[...] = 0 if buffer.initial is None else buffer.initial.ravel()
        return array
