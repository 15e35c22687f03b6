"""Graph replay, memory and the kernel cache, counted at the device seam."""

import gc

import numpy as np
import pytest

from nnet import linear
from nnet.backends.cuda import replay
from nnet.backends.cuda.backend import CudaBackend
from nnet.compiler.lowering import lower
from nnet.errors import NnetError
from nnet.tensor.expression import Tensor
from nnet.tensor.graph import Graph
from nnet.tensor.program import Buffer
from tests.backends.cuda.emulation import EmulatedDevice
from tests.backends.evaluation import assert_close, evaluate, program_of
from tests.every_backend import make_backend

START, SCALE = frozenset(["start"]), frozenset(["scale"])


def counted(backend, program, flags=frozenset()):
    before = backend.device.counts.copy()
    backend.run(program, flags)
    return backend.device.counts - before


def recurrence():
    """state = tanh(rows of state @ stateᵀ), with a host step and a scaling that flags select."""
    graph, state = Graph(), Buffer.holding("state", np.random.default_rng(0).normal(0, 0.5, (5, 5)))
    graph.host(lambda values: [values[::-1]], [(Tensor.read(graph, state) + 0.25).node], [state], "start")
    value = Tensor.read(graph, state)
    (value.rows(np.array([3, 0, 0, -1, 1])) @ value.transpose()).tanh().store(state)
    (Tensor.read(graph, state).exp() * 0.5).store(state, "scale")
    return lower(graph), state


def test_replayed_runs_agree_with_the_reference(cuda_name):
    program, state = recurrence()
    backend, reference = make_backend(cuda_name), make_backend("reference")
    for flags in [START, START, START, frozenset(), SCALE, frozenset(), SCALE, SCALE, START | SCALE, frozenset()]:
        reference.write(state, backend.read(state))
        for each in (backend, reference):
            each.run(program, flags)
        assert_close(backend.read(state), reference.read(state))


def test_the_second_run_captures_and_later_ones_are_one_graph_launch():
    backend, (program, _) = make_backend("cuda-emulated"), recurrence()
    first = counted(backend, program)
    assert (first["kernel"], first["gemm"], first["capture"]) == (2 + 1, 1, 0)
    assert counted(backend, program) == {"capture": 1, "graph": 1}
    assert counted(backend, program) == {"graph": 1}
    assert backend.device.graphs == [{"kernel": 3, "gemm": 1}]


def test_a_host_instruction_splits_the_graph():
    backend, (program, _) = make_backend("cuda-emulated"), recurrence()
    *_, steady = (counted(backend, program, START) for _ in range(3))
    assert steady == {"graph": 2, "download": 1, "upload": 1}


def test_guarded_instructions_are_linked_when_first_selected():
    backend, (program, _) = make_backend("cuda-emulated"), recurrence()
    backend.run(program)
    assert not any("expf" in source for source in backend._library.functions([]))
    backend.run(program, SCALE)
    assert any("expf" in source for source in backend._library.functions([]))


def test_only_the_most_recent_graphs_are_kept(monkeypatch):
    monkeypatch.setattr(replay, "_MOST_GRAPHS", 2)
    backend = make_backend("cuda-emulated")
    first, second, third = (program_of(lambda x: [x + 1], [np.ones(4)])[0] for _ in range(3))
    for program in (first, first, second, second, first, third, third):
        backend.run(program)
    assert counted(backend, first) == counted(backend, third) == {"graph": 1}
    assert counted(backend, second) == {"kernel": 1}


def centred_and_multiplied(x):
    centred = (x - x.mean(0)).exp()
    return [centred.slice(1, range(0, x.shape[1], 2)).transpose() @ centred.slice(1, range(1, x.shape[1], 2))]


def test_graphs_survive_the_growth_of_the_arena_and_of_workspaces(cuda_name):
    backend, reference, random = make_backend(cuda_name), make_backend("reference"), np.random.default_rng(0)
    small, (output,) = program_of(centred_and_multiplied, [random.normal(size=(6, 4))])
    reference.run(small)
    larger_arena = (lambda x: [(x - x.mean(0)).exp().sum(0) + x.max(0)], random.normal(size=(3, 4000)))
    larger_workspace = (centred_and_multiplied, random.normal(size=(30, 10)))
    for function, values in (larger_arena, larger_workspace):
        backend.run(small)
        backend.run(small)
        evaluate(backend, function, values)
        gc.collect()
        backend.write(output, np.zeros(output.shape))
        backend.run(small)
        assert_close(backend.read(output), reference.read(output))


def test_a_dropped_program_frees_its_memory():
    backend = make_backend("cuda-emulated")
    values = np.ones((100, 100))
    evaluate(backend, lambda x: [x.rows(np.arange(200) % 7)], values)
    gc.collect()
    assert backend.device.memory.used == backend._arena.nbytes


def test_running_out_of_memory_is_an_error_that_leaves_the_backend_usable():
    backend = CudaBackend(EmulatedDevice(capacity=100_000))
    evaluate(backend, centred_and_multiplied, np.ones((6, 4)))
    with pytest.raises(NnetError, match="out of memory; try a smaller minibatch"):
        evaluate(backend, centred_and_multiplied, np.ones((10000, 4)))
    assert_close(evaluate(backend, centred_and_multiplied, np.ones((6, 4)))[0], np.full((2, 2), 6))


def test_the_disk_cache_serves_kernels_in_any_company(tmp_path, monkeypatch):
    def compilations(function):
        backend = make_backend("cuda-emulated")
        results = evaluate(backend, function, np.ones((3, 3)))
        assert_close(results[0], np.full((1, 3), 3))
        return backend.device.counts["compilation"]

    make_backend("cuda-emulated")  # The emulation's own runtime need not be built again.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert compilations(lambda x: [x.sum(0), x.max(1), x.transpose()]) == 1
    assert compilations(lambda x: [x.sum(0), x.transpose()]) == 0
    (module,) = (tmp_path / "nnet").glob("module_*")
    module.write_bytes(module.read_bytes()[:-100])
    assert compilations(lambda x: [x.sum(0), x.transpose()]) == 1
    assert compilations(lambda x: [x.sum(0), x.transpose()]) == 0


@pytest.mark.gpu
def test_the_linear_operations_follow_the_callers_stream(dtype):
    make_backend("cuda")
    import cupy

    a, b = np.random.default_rng(0).normal(size=(2, 1000, 1000)).astype(dtype)
    with cupy.cuda.Stream(non_blocking=True):
        left, right = cupy.asarray(a), cupy.asarray(b)
        for _ in range(100):  # work that is still queued when ours is given
            left *= -1
        result = linear.matmul(left[::-1], right.T[:, ::2])
        total = linear.copy(result * 2, cupy.empty((1000, 1), dtype))
        assert_close(result.get(), a[::-1] @ b.T[:, ::2])
        assert_close(total.get(), 2 * result.get().sum(1, keepdims=True))
