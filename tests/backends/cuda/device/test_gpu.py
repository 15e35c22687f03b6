"""The code that calls CuPy, as far as it can go without a card."""

import inspect
import re
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from nnet import linear
from nnet.backends.cuda import backend as cuda_backend
from nnet.backends.cuda.device import driver
from nnet.backends.cuda.device.errors import GpuError, GpuMemoryError
from nnet.backends.selection import NoGpuError, select_backend
from nnet.tensor.program import Buffer
from tests.backends.cuda.device.test_driver import Card, StandInDriver
from tests.backends.cuda.emulated_cublas import Entry
from tests.backends.cuda.emulation import EmulatedDevice, toolchain
from tests.backends.evaluation import assert_close
from tests.backends.test_agreement import run_random_graph
from tests.backends.threads import on_threads

cupy = pytest.importorskip("cupy")
from nnet.backends.cuda.device import gpu, nvrtc  # noqa: E402
from tests.backends.cuda.device.stand_in_cupy import host_view, stand_in, stand_in_nccl  # noqa: E402

CALLERS_STREAM, OUR_STREAM = 1, 2


@pytest.fixture
def machine(monkeypatch):
    """Two cards, of which the second has more free memory."""
    device, log = EmulatedDevice(), []
    compiler = SimpleNamespace(target=device.target, compile=device.compile)
    monkeypatch.setattr(gpu, "cupy", stand_in(device, log))
    monkeypatch.setattr(gpu, "Compiler", lambda capability: compiler)
    monkeypatch.setattr(gpu, "_load_cublas", lambda: device.cublas)
    monkeypatch.setattr(gpu, "gpu", cache(gpu.Gpu))
    monkeypatch.setattr(driver, "load_driver", lambda: driver.Driver(StandInDriver(Card(1), Card(2))))
    monkeypatch.setattr(cuda_backend, "_shared_backend", cache(cuda_backend._shared_backend.__wrapped__))
    with device.active():
        yield SimpleNamespace(device=device, log=log, cupy=gpu.cupy)


def parameter_names(function):
    """Cython puts a signature that `inspect` cannot see at the head of the docstring."""
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:
        listed = re.match(r"[\w.]+\((.*?)\)", function.__doc__)[1].split(",")
        return [parameter.partition("=")[0].split()[-1] for parameter in listed if parameter]


def matching_functions(ours, theirs):
    """Each function of the stand-in, with the one of that name in CuPy, which must exist."""
    for name, member in vars(ours).items():
        if name.startswith("_") and name != "__init__":
            continue
        real = getattr(theirs, name)
        if inspect.isfunction(member):
            yield member, theirs if name == "__init__" else real
        elif isinstance(member, SimpleNamespace | type) and member is not real:
            yield from matching_functions(member, real)


def test_the_stand_in_has_the_names_and_parameters_of_cupy(machine):
    pairs = list(matching_functions(machine.cupy, cupy))
    assert len(pairs) > 20
    for ours, theirs in pairs:
        names, real_names = ([name for name in parameter_names(each) if name != "self"] for each in (ours, theirs))
        assert names == real_names[: len(names)], ours


def test_cupy_accepts_the_arguments_of_a_launch():
    """It converts them before it turns to CUDA, which then refuses the missing function or lacks a card."""
    device, function = SimpleNamespace(_stream=cupy.cuda.Stream.null), cupy.cuda.Function.__new__(cupy.cuda.Function)
    with pytest.raises((cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)):
        gpu.Gpu.bind(device, function, (3, 2), 256, bytes(40))()


def test_programs_run_and_replay_on_the_chosen_card_alone(machine):
    backend = select_backend("yes")
    run_random_graph(0, backend)
    assert backend.device.name == "stand-in"
    assert machine.device.counts["graph"] > 0
    assert {entry for entry in machine.log if entry[0] == "card"} == {("card", 1)}
    assert machine.device.cublas.stream == OUR_STREAM


def test_views_of_cupy_arrays_are_used_in_place_between_the_callers_work(machine, dtype):
    backend = cuda_backend.CudaBackend(gpu.gpu(1), dtype)
    values = np.random.default_rng(0).normal(size=(3, 6, 8)).astype(dtype)
    with backend.device.active():
        array = backend.device.allocate(values.size, values.dtype).reshape(values.shape)
    host_view(array)[...] = values
    machine.cupy.cuda.runtime.setDevice(0)
    machine.log.clear()

    linear.matmul(array[0, ::-1, 1:], array[1, :4, :0:-1].T, array[2, :, ::2], beta=2)
    values[2, :, ::2] = values[0, ::-1, 1:] @ values[1, :4, :0:-1].T + 2 * values[2, :, ::2]
    assert_close(host_view(array), values)
    order = [entry for entry in machine.log if entry[0] != "card"]
    first = order.index(("launch", OUR_STREAM))
    assert order[first - 1] == ("wait", OUR_STREAM, CALLERS_STREAM)
    assert order[-1] == ("wait", CALLERS_STREAM, OUR_STREAM)
    assert machine.log[-1] == ("card", 0)


def test_cupys_errors_become_ours(machine):
    device = gpu.gpu(1)
    with pytest.raises(GpuMemoryError), device.active():
        device.allocate(1 << 40, np.dtype(np.float32))
    with pytest.raises(GpuMemoryError), device.active():
        raise cupy.cuda.runtime.CUDARuntimeError(2)
    with pytest.raises(GpuError, match="cudaErrorIllegalAddress"), device.active():
        raise cupy.cuda.runtime.CUDARuntimeError(700)


def test_a_failed_capture_is_ended(machine):
    def fail():
        raise KeyboardInterrupt

    backend = select_backend("yes")
    with pytest.raises(KeyboardInterrupt), backend.device.active():
        backend.device.capture(fail)
    run_random_graph(0, backend)


@pytest.mark.parametrize(("status", "reason"), [(0, "wrong result"), (3, "out of memory"), (8, "GemmEx failed")])
def test_a_broken_cublas_leaves_the_cpu(machine, status, reason):
    machine.device.cublas.cublasGemmEx = Entry(lambda *arguments: status)
    with pytest.raises(NoGpuError, match=f"GPU 1 cannot be used: .*{reason}"):
        select_backend("yes")
    assert type(select_backend("optional")).__name__ == "CpuBackend"


def test_a_missing_library_is_named(machine, monkeypatch):
    from cuda.pathfinder import DynamicLibNotFoundError

    def load():
        raise DynamicLibNotFoundError("no\nlibcublas.so.13")

    monkeypatch.setattr(gpu, "_load_cublas", load)
    with pytest.raises(NoGpuError, match="cannot load CUDA's libraries: no libcublas"):
        select_backend("yes")


def test_nccl_sums_in_place_on_our_stream(machine, monkeypatch, dtype):
    monkeypatch.setattr(gpu, "_load_nccl", cache(lambda: stand_in_nccl(machine.device, machine.log)))
    backends = [cuda_backend.CudaBackend(device, dtype) for device in (gpu.gpu(1), EmulatedDevice())]

    def work(team):
        backend, variable = backends[team.rank], Buffer.holding("values", np.arange(6.0).reshape(2, 3) + team.rank)
        backend.connect(team)(variable)
        return backend.read(variable).ravel().tolist()

    assert on_threads(2, work) == [[1, 3, 5, 7, 9, 11]] * 2
    assert ("sum", OUR_STREAM) in machine.log
    with pytest.raises(GpuError, match="NCCL failed: NCCL_ERROR_INVALID"):
        gpu.gpu(1).join(b"", 2, 2)


def test_a_card_without_nccl_has_no_place(machine, monkeypatch):
    monkeypatch.setattr(gpu, "_load_nccl", lambda: SimpleNamespace(available=False))
    assert gpu.gpu(1).place() == ""


@pytest.mark.gpu
def test_the_stand_in_has_the_names_and_parameters_of_nccl():
    """This needs NCCL's library, but no card."""
    if not (real := gpu._load_nccl()).available:
        pytest.skip("NCCL is not installed")
    ours = stand_in_nccl(None, [])
    for pair in matching_functions(ours, real):
        names, real_names = ([name for name in parameter_names(each) if name != "self"] for each in pair)
        assert names == real_names[: len(names)], pair
    assert all(getattr(real, name) == value for name, value in vars(ours).items() if name.startswith("NCCL_"))


def test_cards_older_and_newer_than_the_compiler():
    toolchain()
    source = 'extern "C" __global__ void nothing() {}'
    assert b".entry nothing" in nvrtc.Compiler(990).compile(source)
    with pytest.raises(GpuError, match=r"3\.5 is too old"):
        nvrtc.Compiler(35)
