"""The public array functions against float64 NumPy, on every route that a call can take."""

import gc
import os
import signal
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from math import prod

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import nnet
from nnet import linear
from nnet.backends.cpu.backend import CpuBackend
from nnet.errors import NnetError
from tests.backends.evaluation import assert_close
from tests.every_backend import make_backend

ROUTES = ["default", "blas", "cpu", "reference", "cuda-emulated", pytest.param("cuda", marks=pytest.mark.gpu)]
# Routes that compile a kernel for nearly every case get fewer of them.
CASES = {"cpu": 40, "cuda-emulated": 4, "cuda": 40}


class Arrays:
    """Makes arrays for one route, as views of larger ones."""

    def __init__(self, route, module=np):
        self.route, self.module, self.seeds = route, module, range(CASES.get(route, 150))

    def of(self, values, dtype=np.float32):
        return self.module.asarray(np.array(values, dtype))

    def host(self, array):
        return np.array(array if self.module is np else array.get())

    def random(self, random, shape, dtype, repeats=True):
        """Axes are permuted, padded, stepped and reversed; with `repeats`, some have stride 0."""
        steps = random.choice([1, 1, 1, 1, 1, 1, 2, -1], len(shape)).tolist()
        dims = [min(dim, 1) if repeats and random.random() < 0.1 else dim for dim in shape]
        order = random.permutation(len(shape)).tolist()
        padded = [dims[axis] * abs(steps[axis]) + int(random.integers(2)) for axis in order]
        whole = self.of(random.normal(size=padded), dtype).transpose(np.argsort(order).tolist())
        view = whole[(*(slice(None, None, step) for step in steps), ...)][(*map(slice, dims), ...)]
        return (self.module.broadcast_to(view, shape) if dims != list(shape) else view), whole


@pytest.fixture(params=ROUTES)
def arrays(request, monkeypatch):
    """Limits are lowered, so that small arrays take the routes of large ones."""
    route = request.param
    if route != "default":
        monkeypatch.setattr(linear, "_MOST_NUMPY_TERMS", 0)
        monkeypatch.setattr(linear, "_LONGEST_SUM", 12)
    if route == "cuda":
        make_backend("cuda")
        return Arrays(route, pytest.importorskip("cupy"))
    if route != "default":
        name = "reference" if route == "blas" else route
        backend = cache(lambda dtype: make_backend(name, dtype))
        monkeypatch.setattr(linear, "backend_of", lambda array: backend(array.dtype))
    if route not in ("default", "blas"):
        monkeypatch.setattr(linear, "_numpy_may_compute", lambda array: False)
    return Arrays(route)


def sum_to(terms, shape):
    terms = np.broadcast_to(terms, np.broadcast_shapes(np.shape(terms), shape))
    padded = (1,) * (terms.ndim - len(shape)) + shape
    return terms.sum(tuple(axis for axis, dim in enumerate(padded) if dim == 1)).reshape(shape)


def broadcast_variant(random, shape):
    dims = [dim if random.random() < 0.7 else 1 for dim in shape]
    return tuple(dims[1:] if dims[:1] == [1] else dims)


def check(arrays, random, function, shapes, terms, dtype, **factors):
    """`terms` gives what is summed. Memory around the output must not change, nor may the inputs."""
    inputs = [arrays.random(random, shape, dtype)[0] for shape in shapes[:-1]]
    out, whole = arrays.random(random, shapes[-1], dtype, repeats=False)
    values = [arrays.host(array).astype(np.float64) for array in inputs]
    kept = 0 if function is nnet.add else factors.get("beta", 0)
    expected = sum_to(terms(*values), out.shape) + kept * arrays.host(out)
    if not kept:
        out[...] = np.nan
    before, old = arrays.host(whole), out.copy()
    assert function(*inputs, out, **factors) is out
    if out.size:
        assert_close(arrays.host(out), expected)
    out[...] = old
    np.testing.assert_array_equal(arrays.host(whole), before)
    for array, value in zip(inputs, values, strict=True):
        np.testing.assert_array_equal(arrays.host(array), value)


def random_case(seed):
    random = np.random.default_rng(seed)
    alpha, beta = float(random.choice([1, -0.5])), float(random.choice([0, 0, 1, 2.5]))
    return random, (np.float32, np.float64)[seed // 4 % 2], alpha, beta


def test_random_sums(arrays):
    def run_case(seed):
        random, dtype, alpha, beta = random_case(seed)
        function, count, terms = [
            (nnet.copy, 2, lambda a: a),
            (nnet.add_to, 2, lambda a: alpha * a),
            (nnet.add, 3, lambda a, b: alpha * a + beta * b),
            (nnet.add_product, 3, lambda a, b: alpha * a * b),
        ][seed % 4]
        rank = (seed + 2) % 7
        shape = random.choice([1, 2, 3, 5, 19] if rank < 4 else [1, 2, 3], rank).tolist()
        shapes = [broadcast_variant(random, shape) for _ in range(count)]
        factors = {} if function is nnet.copy else {"alpha": alpha, "beta": beta}
        check(arrays, random, function, shapes, terms, dtype, **factors)

    for seed in arrays.seeds:
        run_case(seed)


def test_random_matrix_products(arrays):
    def run_case(seed):
        random, dtype, alpha, beta = random_case(seed)
        rows, depth, columns = random.choice([1, 2, 7, 19], 3).tolist()
        batch = random.integers(1, 4, seed % 4).tolist()
        left = (*broadcast_variant(random, batch), rows, depth) if random.random() < 0.8 else (depth,)
        right = (*broadcast_variant(random, batch), depth, columns) if random.random() < 0.8 else (depth,)
        out = (*broadcast_variant(random, batch), *left[-2:-1], *right[1:][-1:])
        check(
            arrays, random, nnet.matmul, [left, right, out], lambda a, b: alpha * (a @ b), dtype, alpha=alpha, beta=beta
        )

    for seed in arrays.seeds:
        run_case(seed)


@pytest.mark.parametrize(
    "shapes", [[(3,), (3,)], [(2, 4, 3), (3,)], [(3,), (2, 3, 4)], [(2, 1, 4, 3), (5, 3, 2)]], ids=str
)
def test_matmul_makes_its_own_output(shapes):
    a, b = (np.random.default_rng(0).normal(size=shape) for shape in shapes)
    assert_close(nnet.matmul(a, b, alpha=2, beta=5), 2 * (a @ b))


def test_empty_arrays(arrays):
    ones, nans = (lambda *shape, value=value: arrays.of(np.full(shape, value)) for value in (1, np.nan))
    assert nnet.matmul(ones(2, 0), ones(0, 3), nans(2, 3)).tolist() == [[0] * 3] * 2
    assert nnet.add_to(ones(0, 2), ones(2), beta=3).tolist() == [3, 3]
    assert nnet.add(ones(0), ones(), nans()).tolist() == 0
    assert nnet.matmul(ones(0, 2), ones(2, 3)).shape == nnet.copy(ones(3), ones(0, 3)).shape == (0, 3)


def test_a_repeated_input_counts_once_for_each_repeat(arrays):
    repeated = arrays.module.broadcast_to(arrays.of([1, 2]), (1000, 2))
    assert nnet.add(repeated, arrays.of(10), arrays.of([0, 0])).tolist() == [11000, 12000]


OVERLAPS = {
    "shifted": (lambda x: nnet.copy(x[:-1], x[1:]), lambda x: np.vstack([x[:1], x[:-1]])),
    "transposed": (lambda x: nnet.add_to(x.T, x), lambda x: x + x.T),
    "reversed": (lambda x: nnet.add(x, x[::-1], x), lambda x: x + x[::-1]),
    "summed": (lambda x: nnet.copy(x, x[-1]), lambda x: np.vstack([x[:-1], x.sum(0)])),
    "squared": (lambda x: nnet.matmul(x, x, x), lambda x: x @ x),
    "accumulated": (lambda x: nnet.matmul(x, x, x, beta=1), lambda x: x @ x + x),
}


@pytest.mark.parametrize("name", OVERLAPS)
def test_inputs_may_overlap_the_output(arrays, name):
    values = np.random.default_rng(0).normal(size=(20, 20))
    run, expected = OVERLAPS[name]
    array = arrays.of(values)
    run(array)
    assert_close(arrays.host(array), expected(values))


@pytest.mark.filterwarnings("error", "ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("size", [4, 200])
def test_unusual_numpy_arrays(size):
    values = np.random.default_rng(0).normal(size=(size, size)).astype(np.float32)
    read_only = np.frombuffer(values.tobytes(), np.float32).reshape(values.shape)
    unaligned = np.frombuffer(b"." + values.tobytes(), np.float32, offset=1).reshape(values.shape)
    field = np.zeros(values.shape, "u1,f4")["f1"]
    field[...] = values
    for array in (read_only, unaligned, field, np.matrix(values)):
        assert_close(nnet.add_product(array, array, np.zeros_like(values)), values * values)
        assert_close(nnet.matmul(array, array), values @ values)
    assert_close(np.asarray(nnet.matmul(values, values, np.matrix(values))), values @ values)
    windows = np.lib.stride_tricks.sliding_window_view(values.ravel(), 3)
    assert_close(nnet.matmul(windows, values[:3, :2]), windows @ values[:3, :2])
    assert np.isinf(nnet.add_to(values * 0 + 1e30, values, alpha=1e30)).all()


@pytest.mark.parametrize(("shape", "kept"), [((2**21 + 5,), ()), ((700_001, 3), (3,)), ((1500, 1400), ())], ids=str)
def test_long_float32_sums_stay_accurate(shape, kept):
    tenths, out = np.full(shape, 0.1, np.float32), np.empty(kept, np.float32)
    count = prod(shape) // out.size
    np.testing.assert_allclose(nnet.copy(tenths, out), count * 0.1, rtol=1e-5)
    np.testing.assert_allclose(nnet.add_product(tenths, tenths, out, beta=0), count * 0.01, rtol=1e-5)


def peak_bytes(function):
    function()
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_neither_terms_nor_repeats_are_stored():
    a, out = np.ones((300, 600), np.float32)[:, ::2], np.empty((300, 300), np.float32)
    repeated = np.broadcast_to(a, (100, 300, 300))
    assert peak_bytes(lambda: nnet.add_product(a[:, None], a, out[..., None], beta=0)) < 4 * out.nbytes
    assert peak_bytes(lambda: nnet.copy(repeated, out)) < 4 * out.nbytes
    assert (out == 100).all()


def test_calls_leave_nothing_behind():
    def call(number):
        a = np.ones((200, 400), np.float32)
        nnet.copy(a, a[0])
        nnet.matmul(a[:, ::2], a[:, ::2], alpha=number + 2)
        return weakref.ref(a)

    def live_objects_after(numbers):
        references = list(map(call, numbers))
        gc.collect()
        assert not any(reference() is not None for reference in references)
        return len(gc.get_objects())

    first = live_objects_after(range(3))
    assert live_objects_after(range(3, 103)) < first + 50 + 100  # each reference is an object


def column_sums_are_right(number):
    values = np.full((200, 300 + number), number, np.float32)
    return (nnet.copy(values, np.empty_like(values[0])) == 200 * number).all()


def test_python_threads_may_call_at_once():
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(column_sums_are_right, range(100)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_call_can_compute_on_its_own_threads(monkeypatch):
    backend, stop = CpuBackend(2), threading.Event()
    monkeypatch.setattr(linear, "backend_of", lambda array: backend)

    def keep_busy():
        while not stop.is_set():
            column_sums_are_right(1)

    assert column_sums_are_right(1)
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        try:
            for _ in range(4):
                if (child := os.fork()) == 0:
                    signal.alarm(60)  # ends a deadlock
                    try:
                        os._exit(0 if column_sums_are_right(2) and threading.active_count() == 2 else 1)
                    finally:
                        os._exit(2)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()
    busy.result()


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


ERRORS = {
    "expected a NumPy or CuPy array, got list": lambda out: nnet.copy([1.0], out),
    "expected float32 or float64, got int32": lambda out: nnet.copy(ones(3, dtype=np.int32), out),
    "expected float32 or float64, got >f4": lambda out: nnet.copy(ones(3, dtype=">f4"), out),
    "got float64 on cpu and float32 on cpu": lambda out: nnet.add_to(ones(3, dtype=np.float64), out),
    "must be real numbers, got 1j": lambda out: nnet.add_to(ones(3), out, alpha=1j),
    "do not broadcast": lambda out: nnet.add(ones(3), ones(2), out),
    "at most 6 axes": lambda out: nnet.copy(ones(2, 2, 2, 2, 2, 2, 3), out),
    "read-only": lambda out: nnet.copy(ones(3), np.broadcast_to(out, (2, 3))),
    r"overlap .* strides \(0, 4\)": lambda out: nnet.copy(ones(3), as_strided(out, (2, 3), (0, 4))),
    r"overlap .* strides \(4, 4\)": lambda out: nnet.copy(ones(3), as_strided(out, (2, 3), (4, 4))),
    r"unaligned: .* strides \(5,\)": lambda out: nnet.copy(ones(3), as_strided(out, (3,), (5,))),
    r"cannot multiply .* \(2, 1\) and \(4, 3\)": lambda out: nnet.matmul(ones(2, 1), ones(4, 3), out),
    r"cannot multiply .* \(\) and": lambda out: nnet.matmul(ones(), ones(1, 3), out),
    "does not fit an output": lambda out: nnet.matmul(ones(1, 4), ones(4, 3), out),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_leave_the_output_alone(message):
    out = np.zeros((2, 3), np.float32)
    with pytest.raises(NnetError, match=message):
        ERRORS[message](out)
    assert not out.any()


@pytest.mark.gpu
def test_host_and_device_arrays_do_not_mix():
    make_backend("cuda")
    with pytest.raises(NnetError, match="one type and one device"):
        nnet.copy(ones(3), pytest.importorskip("cupy").ones(3, np.float32))
