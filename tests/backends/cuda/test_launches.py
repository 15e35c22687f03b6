"""Generated kernels at the sizes where their layout over threads changes."""

from math import prod

import numpy as np
import pytest

from nnet.backends.cuda import launches
from nnet.backends.cuda.backend import CudaBackend
from nnet.backends.cuda.launches import Launcher, copying
from nnet.backends.cuda.source import BLOCK_THREADS, _divisor
from nnet.tensor.pattern import Pattern
from nnet.tensor.program import Buffer, Operand
from tests.backends.cuda.emulation import EmulatedDevice
from tests.backends.evaluation import assert_close, evaluate
from tests.every_backend import make_backend

REDUCTIONS = [
    ((20, 64, 130), (1,)),
    ((12, 64, 128), (1,)),
    ((150, 1, 625), (0,)),
    ((50, 1, 40, 64), (0, 2)),
    ((70, 1850), (1,)),
    ((300, 7), (1,)),
    ((2, 50001), (1,)),
    ((320, 768), (0, 1)),
    ((30001, 3), (0,)),
    ((3, 5000, 2, 12), (1, 3)),
]


def statistics(axes):
    return lambda x: [x.sum(*axes), x.square().sum(*axes), x.max(*axes), x * 2]


@pytest.mark.parametrize(("shape", "axes"), REDUCTIONS, ids=str)
def test_reductions(cuda_name, dtype, shape, axes):
    x = np.random.default_rng(0).normal(-5, 1, shape).astype(dtype).astype(float)
    expected = [x.sum(axes, keepdims=True), (x * x).sum(axes, keepdims=True), x.max(axes, keepdims=True), x * 2]
    for result, wanted in zip(evaluate(make_backend(cuda_name, dtype), statistics(axes), x), expected, strict=True):
        assert_close(result, wanted)


@pytest.mark.parametrize(("shape", "axes"), REDUCTIONS, ids=str)
def test_the_order_of_threads_changes_no_bit(shape, axes):
    x = np.random.default_rng(0).normal(size=shape)
    results = (evaluate(CudaBackend(EmulatedDevice(backward=order)), statistics(axes), x) for order in (False, True))
    for forward, backward in zip(*results, strict=True):
        assert forward.tobytes() == backward.tobytes()


def test_a_maximum_keeps_a_nan_wherever_it_is(cuda_name):
    x = np.where(np.eye(70), np.nan, 1)
    assert np.isnan(evaluate(make_backend(cuda_name), lambda x: [x.max(0), x.max(1).transpose()], x)).all()


def mixed_work(x):
    columns = [x.slice(2, range(start, start + 8)) * 3 for start in (0, 1, 4)]
    return [*columns, x.transpose(2, 0, 1) + 1, x.sum(1), x.total(), x.rows(np.array([2, -1, 0, 2]))]


@pytest.mark.parametrize("long_indexes", [False, True])
def test_unaligned_and_transposed_operands_with_either_type_of_index(cuda_name, dtype, long_indexes, monkeypatch):
    if long_indexes:
        monkeypatch.setattr(launches, "_MOST_SHORT_INDEX", 0)
    x = np.random.default_rng(0).normal(size=(5, 9, 12))
    results = (evaluate(make_backend(name, dtype), mixed_work, x) for name in (cuda_name, "reference"))
    for result, expected in zip(*results, strict=True):
        assert_close(result, expected)


def test_a_new_length_compiles_nothing():
    backend = make_backend("cuda-emulated")
    evaluate(backend, mixed_work, np.ones((5, 9, 12)))
    loads = backend.device.counts["load"]
    evaluate(backend, mixed_work, np.ones((11, 14, 12)))
    assert backend.device.counts["load"] == loads


def planned_sum(shape, kept):
    source, total = (Operand(Buffer("", dims), Pattern.contiguous(dims)) for dims in (shape, kept))
    return Launcher(4, lambda operand: True).kernel(copying(shape, [source], [total], "sum"))


@pytest.mark.parametrize(
    ("shape", "kept", "count"),
    [
        ((150, 64, 1536), (150, 1, 1536), 1),
        ((150, 1536), (1, 1536), 1),
        ((6000, 64), (1, 64), 2),
        ((3200, 6016), (3200, 1), 1),
        ((9600, 1536), (1, 1), 2),
        ((1000000, 3), (1, 3), 2),
    ],
    ids=str,
)
def test_large_reductions_leave_few_terms_to_each_thread(shape, kept, count):
    plan = planned_sum(shape, kept)
    assert len(plan) == count
    assert prod(shape) / (prod(plan[0].grid) * BLOCK_THREADS) <= 64


def test_indexes_are_long_only_where_they_must_be():
    short, long = (planned_sum((rows, 1 << 15), (rows, 1))[0].source for rows in (1 << 15, 1 << 16))
    assert "typedef int Index" in short
    assert "typedef long long Index" in long


def test_division_by_multiplication_is_exact():
    random = np.random.default_rng(0)
    for dim in [*range(1, 70), 625, 1 << 16, 2**30 - 1, 2**30, *random.integers(1, 2**30, 100).tolist()]:
        _, magic, shift = _divisor(dim)
        multiples = random.integers(1, 2**31 // dim, 200) * dim
        numbers = np.concatenate([multiples, multiples - 1, [0, 2**31 - 1]])
        assert magic < 2**32
        np.testing.assert_array_equal(((numbers * magic >> 32) + numbers) >> shift, numbers // dim)
