"""Every backend, and so the compiler too, agrees with NumPy evaluating the same expressions directly."""

from itertools import combinations, product
from math import prod

import numpy as np
import pytest

from nnet.backends.cpu.backend import CpuBackend
from nnet.compiler.lowering import lower
from nnet.tensor.expression import Tensor, differentiate
from nnet.tensor.graph import Graph
from nnet.tensor.operations import ELEMENTWISE
from nnet.tensor.program import Buffer
from nnet.tensor.windows import Block, Spliced, Window
from tests.backends.evaluation import assert_close, evaluate
from tests.backends.random_graphs import FLAGS, RandomGraph
from tests.every_backend import make_backend

# Each set of flags recurs, so that a backend that records its launches also replays them.
RUNS = [FLAGS, FLAGS, (), FLAGS[:1], (), FLAGS]


def alternating_type(seed):
    return (np.float32, np.float64)[seed % 2]


def run_random_graph(seed, backend):
    """Checks every variable after every run, and returns their final bytes."""
    case = RandomGraph(seed, backend.dtype)
    program = lower(case.graph)
    for flags in RUNS:
        case.advance(flags)
        backend.run(program, frozenset(flags))
        for variable, expected in case.expected.items():
            assert_close(backend.read(variable), expected)
    return [backend.read(variable).tobytes() for variable in case.expected]


@pytest.mark.parametrize("seed", range(16))
def test_random_graphs(backend_name, seed):
    run_random_graph(seed, make_backend(backend_name, alternating_type(seed)))


@pytest.mark.parametrize("first_seed", range(100, 200, 20))
def test_the_compiler_on_many_more_graphs(first_seed):
    for seed in range(first_seed, first_seed + 20):
        run_random_graph(seed, make_backend("reference", alternating_type(seed)))


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_give_the_same_bytes_on_one_and_three_threads(seed):
    one, three = (run_random_graph(seed, CpuBackend(threads, alternating_type(seed))) for threads in (1, 3))
    assert one == three


def test_work_large_enough_to_share_gives_the_same_bytes_on_one_and_three_threads():
    def layer(x, weights):
        y = Spliced([Block.of_rows(x, np.arange(38)[:, None] + [0, 2])]).times(weights).tanh()
        gradients = differentiate([(y, y - y.mean(0, 1))])
        return [y.max(2), y.total(), y.rows(np.arange(50) % 38), gradients[x], gradients[weights]]

    random = np.random.default_rng(0)
    arrays = random.normal(size=(40, 32, 70)), random.normal(size=(130, 140)) / 12
    expected = evaluate(make_backend("reference", np.float64), layer, *arrays)
    one, three = (evaluate(CpuBackend(threads), layer, *arrays) for threads in (1, 3))
    for first, second, wanted in zip(one, three, expected, strict=True):
        assert first.tobytes() == second.tobytes()
        assert_close(first, wanted)


SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.3, -2.5, 7.0, 1e-10, -20.0, 80.0, 100.0, 1e10, -1e15, np.inf, -np.inf, np.nan]
ARITIES = {"where": 3, **dict.fromkeys(["copy", "floor", "sqrt", "exp", "log", "tanh"], 1)}
APPROXIMATE = ("exp", "log", "tanh")


# An odd length leaves a remainder on the CPU, and rules out vector loads on the GPU.
@pytest.mark.parametrize("length", [len(SPECIAL) ** 3, len(SPECIAL) ** 3 - 1])
def test_every_operation_on_special_values(backend_name, dtype, length):
    arrays = np.array(list(product(SPECIAL, repeat=3)), dtype)[:length].T

    def apply_all(*tensors):
        graph, nodes = tensors[0].graph, [tensor.node for tensor in tensors]
        return [Tensor(graph, graph.elementwise(name, *nodes[: ARITIES.get(name, 2)])) for name in ELEMENTWISE]

    results = evaluate(make_backend(backend_name, dtype), apply_all, *arrays)
    for (name, function), result in zip(ELEMENTWISE.items(), results, strict=True):
        with np.errstate(all="ignore"):
            expected = function(*arrays[: ARITIES.get(name, 2)])
        tolerance = 8 * np.finfo(dtype).eps * (name in APPROXIMATE)
        np.testing.assert_allclose(result, expected, rtol=tolerance, atol=0, err_msg=name)


def test_a_computed_value_is_finite_whatever_its_rounding(backend_name):
    a, b = np.random.default_rng(0).normal(size=(2, 100))
    (result,) = evaluate(make_backend(backend_name), lambda a, b: [(a * b).is_finite()], a, b)
    assert result.all()


@pytest.mark.parametrize("shape", [(3, 5, 2, 8), (7, 2, 9, 3), (6, 40, 5, 36)], ids=str)
def test_reductions_on_every_set_of_axes(backend_name, shape):
    choices = [axes for count in range(1, 5) for axes in combinations(range(4), count)]
    cases = list(product(["sum", "max"], choices))
    values = np.random.default_rng(0).normal(size=shape) - 3
    results = evaluate(make_backend(backend_name), lambda x: [getattr(x, name)(*axes) for name, axes in cases], values)
    for (name, axes), result in zip(cases, results, strict=True):
        assert_close(result, getattr(values, name)(axes, keepdims=True))


def test_a_product_of_views_may_overwrite_their_variable(backend_name):
    values, graph = np.random.default_rng(0).normal(size=(6, 6)), Graph()
    variable = Buffer.holding("matrix", values)
    matrix = Tensor.read(graph, variable)
    (matrix.slice(0, range(5, -1, -1)).transpose() @ matrix).store(variable)
    backend = make_backend(backend_name)
    backend.run(lower(graph))
    assert_close(backend.read(variable), values[::-1].T @ values)


def random_window(random, outputs):
    taps, step, dilation = (int(random.choice(options)) for options in ([1, 2, 3], [1, 1, 2, 3], [1, 1, 2, -1, -3]))
    return Window(outputs, taps, int(random.integers(-2, 3)), step, dilation)


def column_sources(shape, windows):
    """[rows, columns]: the flat index in the source of each element of a block, or -1 for padding."""
    count = len(windows)
    grid = np.indices([*(window.outputs for window in windows), *(window.taps for window in windows), shape[-1]])
    indexes = [w.start + w.step * grid[axis] + w.dilation * grid[count + axis] for axis, w in enumerate(windows)]
    inside = np.all([(index >= 0) & (index < dim) for index, dim in zip(indexes, shape, strict=False)], axis=0)
    flat = np.where(inside, np.ravel_multi_index([*indexes, grid[-1]], shape, mode="clip"), -1)
    return flat.reshape(prod(window.outputs for window in windows), -1)


@pytest.mark.parametrize("seed", range(16))
def test_spliced_products_and_their_gradients(backend_name, seed):
    random = np.random.default_rng(seed)
    # Time, sequences, and for a convolution height.
    row_shape = [int(dim) for dim in random.integers(1, 8, 2 + seed // 2 % 2)]
    blocks, sources = [], []
    for _ in range(random.integers(1, 3)):
        windows = [Window(dim) if axis == 1 else random_window(random, dim) for axis, dim in enumerate(row_shape)]
        lengths = [max(1, window.extent().stop + int(random.integers(-2, 2))) for window in windows]
        lengths[1] = row_shape[1]
        blocks.append(tuple(windows))
        sources.append(random.normal(size=(*lengths, random.choice([1, 3, 8]))))
    tables = [column_sources(source.shape, windows) for source, windows in zip(sources, blocks, strict=True)]
    matrix = np.hstack([np.append(source, 0)[table] for source, table in zip(sources, tables, strict=True)])
    units = random.choice([1, 5, 12])
    weights, seed_gradient = random.normal(size=(units, matrix.shape[1])), random.normal(size=(*row_shape, units))

    def layer(weights, seed_gradient, *sources):
        spliced = Spliced(list(map(Block, sources, blocks)))
        output = spliced.times(weights)
        gradients = differentiate([(output, seed_gradient)])
        return [output, spliced.squared_norm(), *(gradients[tensor] for tensor in (weights, *sources))]

    rows = seed_gradient.reshape(-1, units)
    expected = [(matrix @ weights.T).reshape(seed_gradient.shape), np.square(matrix).sum(), rows.T @ matrix]
    shares = np.hsplit(rows @ weights, np.cumsum([table.shape[1] for table in tables[:-1]], dtype=int))
    for source, table, share in zip(sources, tables, shares, strict=True):
        expected.append(np.bincount(table.ravel() + 1, share.ravel(), source.size + 1)[1:].reshape(source.shape))
    results = evaluate(make_backend(backend_name, alternating_type(seed)), layer, weights, seed_gradient, *sources)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted)


def test_the_gradient_of_repeated_and_missing_rows(backend_name, dtype):
    random, rows = np.random.default_rng(0), np.array([4, -1, 0, 4, 2, 4, -1])
    source, seed_gradient = random.normal(size=(6, 3, 4)), random.normal(size=(7, 3, 4))
    expected = np.zeros((7, 3, 4))
    np.add.at(expected, rows, seed_gradient)
    (gradient,) = evaluate(
        make_backend(backend_name, dtype), lambda x, g: [differentiate([(x.rows(rows), g)])[x]], source, seed_gradient
    )
    assert_close(gradient, expected[:-1])
