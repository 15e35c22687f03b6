"""Products of awkward sizes. Operands are small integers, so every order of summing gives the same exact result."""

import numpy as np
import pytest

from nnet.backends.cpu import backend as cpu_backend
from nnet.backends.cpu.backend import CpuBackend
from nnet.backends.cpu.stages import Linker
from nnet.tensor.expression import Tensor
from nnet.tensor.program import Buffer
from tests.backends.cpu.targets import GuardedBackend, guarded, on_each_runnable_target
from tests.backends.evaluation import evaluate, program_of

# Rows, depth, columns, and which of the left operand, the right operand and the output are stored transposed.
SIZES = [
    (1, 1, 1, ""),
    (1, 37, 1, ""),
    (9, 1, 130, ""),
    (37, 50, 1, ""),
    (1, 50, 625, "r"),
    (53, 40, 1850, "r"),
    (301, 77, 130, "lo"),
    (29, 9001, 7, "r"),  # several blocks of depth
    (270, 2100, 625, ""),
    (20, 2100, 130, "r"),
    (200, 1100, 1850, ""),
    (130, 1000, 625, "l"),  # weight gradients, whose depth is the frames
    (625, 1000, 130, "l"),
    (1850, 300, 7, "l"),
    (3, 300, 1850, "l"),
    (1850, 129, 625, "lo"),
]


def integers(random, *shape):
    return random.integers(-3, 4, shape).astype(np.float64)


def layer(transposed):
    def compute(left, right, bias, bypass):
        left, right = (x.transpose() if name in transposed else x for x, name in ((left, "l"), (right, "r")))
        product = right.transpose() @ left.transpose() if "o" in transposed else left @ right
        return [(product + bias).maximum(0) * 2 + bypass]

    return compute


def layer_case(size, draw):
    rows, depth, columns, transposed = size
    left, right = draw(rows, depth), draw(depth, columns)
    product = (left @ right).T if "o" in transposed else left @ right
    bias, bypass = draw(product.shape[1]), draw(*product.shape)
    arrays = [left.T if "l" in transposed else left, right.T if "r" in transposed else right, bias, bypass]
    return layer(transposed), arrays, np.maximum(product + bias, 0) * 2 + bypass


@pytest.fixture(autouse=True)
def guarded_tables(monkeypatch):
    """The code looks ahead in its tables of offsets, so they end at a guard page too."""
    keep = Linker.keep

    def keep_guarded(linker, array):
        if array.dtype == np.int64:
            values, array = array, guarded(array.size, np.int64, "after")
            array[...] = values
        return keep(linker, array)

    monkeypatch.setattr(Linker, "keep", keep_guarded)


def assert_exact(function, arrays, expected, dtype, target):
    for threads, side in ((1, "after"), (3, "before")):
        (result,) = evaluate(GuardedBackend(threads, dtype, target, side), function, *arrays)
        assert result.shape == expected.shape and (result == expected).all()


@on_each_runnable_target
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_awkward_sizes(size, target):
    random = np.random.default_rng(0)
    assert_exact(*layer_case(size, lambda *shape: integers(random, *shape)), np.float32, target)


@on_each_runnable_target
@pytest.mark.parametrize("size", [SIZES[5], SIZES[7], SIZES[12]], ids=str)
def test_double_precision(size, target):
    random = np.random.default_rng(0)
    assert_exact(*layer_case(size, lambda *shape: integers(random, *shape) * 4097), np.float64, target)


@on_each_runnable_target
@pytest.mark.parametrize(
    ("left", "right", "summed"),
    [
        ((5, 13, 1, 21), (5, 1, 70, 21), 1),
        ((3000, 2, 1, 3), (3000, 1, 2, 3), 1),
        ((2, 3, 9, 1, 4, 5), (2, 1, 1, 17, 4, 5), 2),
        ((11, 40), (11, 40), 1),  # dot products
        ((11, 1), (11, 1), 1),  # with nothing left to sum
        ((11, 1, 40), (1, 6, 1), 1),  # a sum that one side does not vary along
        ((3, 20, 1, 300), (3, 1, 33, 300), 1),
    ],
    ids=str,
)
@pytest.mark.parametrize("depth_first", [False, True])
def test_batches(left, right, summed, depth_first, target):
    random, axes = np.random.default_rng(0), list(range(len(left)))
    arrays = [integers(random, *left), integers(random, *right)]
    expected = (arrays[0] * arrays[1]).sum(tuple(axes[-summed:]))
    stored = np.roll(axes, depth_first)

    def product(*tensors):
        a, b = (tensor.transpose(*np.argsort(stored).tolist()) for tensor in tensors)
        return [Tensor(a.graph, a.graph.product(a.node, b.node, summed))]

    assert_exact(product, [array.transpose(stored) for array in arrays], expected, np.float32, target)


@on_each_runnable_target
@pytest.mark.parametrize("width", [1, 7, 130])
def test_kernels_and_gathers_stay_inside_their_operands(width, target):
    values, rows = integers(np.random.default_rng(0), 600, width), np.array([599, -1, 0, 599])

    def compute(x):
        return [x + x.sum(0) + x.max(1), x.transpose(), x.slice(1, range(width - 1, -1, -1)), x.rows(rows)]

    expected = [values + values.sum(0) + values.max(1)[:, None], values.T, values[:, ::-1]]
    expected.append(values[rows] * (rows >= 0)[:, None])
    for side in ("before", "after"):
        results = evaluate(GuardedBackend(3, np.float32, target, side), compute, values)
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize("size", [SIZES[index] for index in (5, 8, 9, 11, 13)], ids=str)
def test_any_number_of_threads_gives_the_same_bytes(size):
    random = np.random.default_rng(0)
    function, arrays, _ = layer_case(size, lambda *shape: random.random(shape, np.float32) - 0.5)
    assert len({evaluate(CpuBackend(threads), function, *arrays)[0].tobytes() for threads in (1, 2, 3, 7)}) == 1


def test_a_constant_is_packed_once_for_each_layout(monkeypatch):
    random, backend, tables = np.random.default_rng(0), CpuBackend(2), []
    values = integers(random, 130, 130)
    weights = Buffer.holding("weights", values, "constant")
    make_table = cpu_backend.task_table
    monkeypatch.setattr(cpu_backend, "task_table", lambda stages: tables.append(stages) or make_table(stages))

    def stages_for(rows, view, expected):
        left = integers(random, rows, len(expected))
        (result,) = evaluate(backend, lambda x: [x @ view(Tensor.read(x.graph, weights))], left)
        np.testing.assert_array_equal(result, left @ expected)
        return sum(len(tables.pop()) for _ in range(len(tables)))

    layouts = [
        (lambda w: w, values),
        (lambda w: w.transpose(), values.T),
        (lambda w: w.slice(0, range(65)), values[:65]),
        (lambda w: w.slice(0, range(65, 130)), values[65:]),
    ]
    assert [stages_for(20, *layout) for layout in layouts] == [2] * 4
    assert [stages_for(333, *layout) for layout in layouts] == [1] * 4


def test_a_variable_is_packed_again_on_every_run():
    random, backend = np.random.default_rng(0), CpuBackend(2)
    left, weights = integers(random, 20, 30), Buffer("weights", (30, 40))
    program, (output,) = program_of(lambda x: [x @ Tensor.read(x.graph, weights)], [left])
    for size in (50, 200):
        backend.write(weights, values := integers(random, 30, 40))
        backend.run(program)
        np.testing.assert_array_equal(backend.read(output), left @ values)
        evaluate(backend, lambda x: [x @ x], integers(random, size, size))  # outgrows the packing space
