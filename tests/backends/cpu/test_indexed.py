"""The quick paths of indexed sums, on every target and between guard pages."""

import numpy as np
import pytest

from nnet.backends.cpu import jit
from nnet.backends.cpu.indexed import indexed_code
from nnet.backends.cpu.rows import CONSTANT, CONTIGUOUS, STRIDED
from nnet.backends.cpu.sparse_rows import sparse_row_code
from nnet.backends.reference import ReferenceBackend
from nnet.tensor.indexing import Picked, SparseForm, indexed_max, indexed_sum, take
from tests.backends.cpu.targets import TARGETS, GuardedBackend, on_each_runnable_target
from tests.backends.evaluation import assert_close, evaluate


def assert_like_the_reference(target, dtype, function, *arrays):
    expected = evaluate(ReferenceBackend(dtype), function, *arrays)
    for threads, side in ((1, "before"), (3, "after")):
        results = evaluate(GuardedBackend(threads, dtype, target, side), function, *arrays)
        for result, wanted in zip(results, expected, strict=True):
            assert_close(result, wanted)


@pytest.mark.parametrize("name", TARGETS)
def test_they_compile(name):
    vectors = TARGETS[name].vectors(4)
    for function in (
        sparse_row_code((CONSTANT, CONTIGUOUS, STRIDED, CONTIGUOUS), vectors, 3, 1),
        indexed_code((CONTIGUOUS, CONTIGUOUS), (False, True), "max", vectors._replace(lanes=1), 1, vectors),
    ):
        assert jit.compile_object(str(function), TARGETS[name]).startswith(b"\x7fELF")


@on_each_runnable_target
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("terms", [3, 64, 70])
def test_tables_that_end_in_padding(target, dtype, terms):
    random = np.random.default_rng(terms)
    table = random.integers(-1, 9, (1, terms + 1, terms, 1))
    table[0, np.arange(terms + 1)[:, None] <= np.arange(terms)] = -1  # every length of padding

    def function(rows, values, table):
        return [take(rows, table), indexed_sum([Picked(values)], table, 9), indexed_max(values, table, 9).maximum(-9)]

    rows, values = (random.standard_normal((2, terms + 1, count, 1)) for count in (9, terms))
    assert_like_the_reference(target, dtype, function, rows, values, table)


@on_each_runnable_target
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", [3, 64, 75])
def test_constant_tables_in_the_order_of_the_output(target, dtype, width):
    random, sizes = np.random.default_rng(width), (20, 900, 6)
    form = SparseForm([random.integers(size, size=2000) for size in sizes], sizes, random.random(2000))
    left, right = (random.standard_normal((2, 1, rows, width)) for rows in (20, 6))
    assert_like_the_reference(target, dtype, lambda a, c: [form.contract(a, None, c)], left, right)
