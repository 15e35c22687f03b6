"""The emulation notices the mistakes that it is there to notice."""

import numpy as np
import pytest

from nnet.backends.cuda import launches, library
from nnet.backends.cuda.backend import CudaBackend
from nnet.backends.cuda.device.cublas import GemmShape, Layout
from nnet.backends.cuda.device.errors import GpuError
from nnet.backends.cuda.linker import Linker
from tests.backends.cuda.emulation import EmulatedDevice
from tests.backends.evaluation import evaluate

FLOAT = np.dtype(np.float32)


def sums_are_right(backward):
    x = np.random.default_rng(0).normal(size=(300, 2))
    results = evaluate(CudaBackend(EmulatedDevice(backward=backward)), lambda x: [x.sum(1), (-x).max(1)], x)
    return np.allclose(results, [x.sum(1, keepdims=True), -x.min(1, keepdims=True)], atol=1e-4)


@pytest.mark.parametrize("barrier", ["\n        __syncthreads();", "\n    __syncthreads();"], ids=["inner", "last"])
def test_a_missing_barrier(monkeypatch, barrier):
    assert sums_are_right(False) and sums_are_right(True)
    assert library.PRELUDE.count(barrier) == 1
    monkeypatch.setattr(library, "PRELUDE", library.PRELUDE.replace(barrier, ""))
    assert not (sums_are_right(False) and sums_are_right(True))


def test_a_barrier_that_only_some_threads_reach(monkeypatch):
    broken = library.PRELUDE.replace("\n    __syncthreads();", "if (member) __syncthreads();")
    monkeypatch.setattr(library, "PRELUDE", broken)
    with pytest.raises(AssertionError, match="only some threads"):
        sums_are_right(False)


def test_a_misaligned_vector(monkeypatch):
    monkeypatch.setattr(Linker, "_is_aligned", lambda self, operand: True)
    with pytest.raises(AssertionError, match="misaligned"):
        evaluate(CudaBackend(EmulatedDevice()), lambda x: [x.slice(0, range(1, 9))], np.ones(12))


def test_a_write_past_the_end(monkeypatch):
    source = launches._kernel_source
    monkeypatch.setattr(launches, "_kernel_source", lambda formula: source(formula).replace("place >=", "place >"))
    with pytest.raises(AssertionError, match="outside its array"):
        evaluate(CudaBackend(EmulatedDevice()), lambda x: [x + 1], np.ones(12))


def test_source_that_only_a_host_compiler_accepts():
    device = EmulatedDevice()
    with device.active(), pytest.raises(GpuError, match="fault"):
        device.compile("__global__ void kernel() { fault = 0; }")


@pytest.mark.parametrize("operation", ["allocation", "upload", "download"])
def test_what_a_capture_forbids(operation):
    device = EmulatedDevice()
    with device.active():
        array = device.allocate(4, FLOAT)
        work = {
            "allocation": lambda: device.allocate(4, FLOAT),
            "upload": lambda: device.upload(array, np.ones(4, FLOAT)),
            "download": lambda: device.download(array),
        }
        with pytest.raises(AssertionError, match=f"{operation} during a capture"):
            device.capture(work[operation])


@pytest.mark.parametrize(("leading", "complaint"), [(2, "leading dimension"), (4, "outside device memory")])
def test_the_rules_of_cublas(leading, complaint):
    device = EmulatedDevice()
    shape = GemmShape(3, 3, 3, 1, (Layout(False, leading, 0), Layout(True, 3, 0), Layout(False, 3, 0)))
    with device.active():
        arrays = [device.allocate(9, FLOAT) for _ in range(3)]
        with pytest.raises(AssertionError, match=complaint):
            device.blas.bind(shape, list(map(device.address, arrays)), 1, 0, FLOAT)()
