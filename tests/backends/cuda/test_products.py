"""Products through cuBLAS: right for any strides, and in few calls at real sizes."""

from collections import Counter

import numpy as np
import pytest

from nnet.backends.cuda import gemms, products
from nnet.backends.cuda.products import Gemm, product_work
from nnet.compiler.lowering import lower
from nnet.tensor.expression import Tensor, differentiate
from nnet.tensor.graph import Graph
from nnet.tensor.pattern import Pattern
from nnet.tensor.program import Buffer, Kernel, Operand, Product, Program, Result, Step, compress_product
from nnet.tensor.windows import Block, Spliced, Window
from tests.backends.evaluation import assert_close, evaluate
from tests.every_backend import make_backend

# Steps after the product, the output's old value, another input and two scalars. The last is the result.
LEAVES = (Step("product"), Step("load", (0,)), Step("load", (1,)), Step("scalar", (0,)), Step("scalar", (1,)))
EPILOGUES = [
    ((Step("product"),), 0),
    ((Step("product"), Step("scalar", (0,)), Step("multiply", (1, 0))), 0),
    ((Step("product"), Step("tanh", (0,))), 0),
    ((*LEAVES[:2], Step("scalar", (1,)), Step("multiply", (1, 2)), Step("subtract", (3, 0))), 1),
    ((*LEAVES, Step("multiply", (0, 1)), Step("add", (5, 2)), Step("maximum", (6, 4))), 2),
]


def random_operand(random, dims, overlapping):
    """With axes in any order, and sometimes gaps, reversed axes or overlapping windows."""
    strides, size = [0] * len(dims), int(random.choice([1, 1, 1, 2]))
    for axis in random.permutation(len(dims)) if random.random() < 0.6 else reversed(range(len(dims))):
        strides[axis] = size * int(random.choice([1, 1, 1, 1, -1]))
        size *= 1 if overlapping and random.random() < 0.15 else dims[axis] + int(random.random() < 0.2)
    pattern = Pattern.strided(dims, strides)
    lowest, highest = pattern.address_range()
    return Operand(Buffer.holding("", random.normal(size=highest - lowest + 2)), pattern._replace(offset=1 - lowest))


def random_product(seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(2, 7, random.integers(2, 6)).tolist())
    # Whether left, right and the output move along an axis.
    roles = [(1, 0, 1), (0, 1, 1), (1, 1, 0)] * 4 + [(1, 1, 1), (1, 1, 1), (1, 0, 0), (0, 1, 0)]
    moves = np.array([roles[random.integers(len(roles))] for _ in shape]).T
    left, right, kept = (tuple(np.where(own, shape, 1).tolist()) for own in moves)
    output, other = (random_operand(random, kept, overlapping=False) for _ in range(2))
    steps, inputs = EPILOGUES[seed % len(EPILOGUES)]
    if not inputs:
        output.buffer.initial[output.pattern.addresses()] = np.nan
    epilogue = Kernel(kept, (output, other)[:inputs], (0.5, -1.5), steps, (output,), (Result(len(steps) - 1),))
    return compress_product(Product(shape, *(random_operand(random, dims, True) for dims in (left, right)), epilogue))


def random_products(count):
    return [random_product(seed) for seed in range(count)]


@pytest.fixture(params=["usual", "dear copies", "dear launches", "small workspace"])
def any_trade_off(request, monkeypatch):
    """Small products would always get the same few plans, so this moves the planner's constants."""
    if request.param == "dear copies":
        monkeypatch.setattr(gemms, "_PASS_SECONDS", 1e-6)
    if request.param in ("dear launches", "small workspace"):
        monkeypatch.setattr(gemms, "_TILE_OVERHEAD_STEPS", 10**6)
    if request.param == "small workspace":
        monkeypatch.setattr(products, "_MOST_WORKSPACE", 40)
    gemms.best_plan.cache_clear()
    yield
    gemms.best_plan.cache_clear()


def test_random_strides(cuda_name, any_trade_off):
    cases, backend, reference = random_products(150), make_backend(cuda_name), make_backend("reference")
    for each in (backend, reference):
        each.run(Program(cases))
    for case in cases:
        assert_close(*(each.read(case.epilogue.outputs[0].buffer) for each in (backend, reference)))


def test_workspaces_stay_within_their_bound(any_trade_off):
    kernels = [work for case in random_products(150) for work in product_work(case) if isinstance(work, Kernel)]
    used = [operand for kernel in kernels for operand in kernel.inputs + kernel.outputs]
    ends = [pattern.address_range()[1] for buffer, pattern in used if buffer.kind == "workspace"]
    assert 0 < max(ends) < products._MOST_WORKSPACE


def test_partial_sums_over_an_outer_axis(cuda_name):
    """Rows that do not merge, and too many of them to copy cheaply."""

    def correlate(a, b):
        total = Block.of_rows(a.slice(0, range(0, 400, 2))).correlated(b.slice(0, range(0, 400, 2)))
        return [total.tanh()]

    a, b = np.random.default_rng(0).normal(0, 0.1, (2, 400, 10, 8))
    assert_close(
        evaluate(make_backend(cuda_name), correlate, a, b)[0], np.tanh(np.einsum("tnf,tnu->uf", a[::2], b[::2]))
    )


@pytest.mark.parametrize("factor", [0.0, np.inf])
def test_factors_that_cublas_would_treat_specially(cuda_name, factor):
    a = np.array([[np.nan, 1], [1, -2], [1, 1]])
    (result,) = evaluate(make_backend(cuda_name), lambda a, b: [(a @ b) * factor], a, np.ones((2, 2)))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(result, a @ np.ones((2, 2)) * factor)


def planned(function, *shapes):
    """The number of GEMMs and of kernels for each product in `function(*tensors)`, with no memory behind them."""
    graph = Graph()
    for result in function(*(Tensor.read(graph, Buffer("", shape), tracked=True) for shape in shapes)):
        result.store(Buffer("", result.shape))
    found = [instruction for instruction in lower(graph).instructions if isinstance(instruction, Product)]
    counts = [Counter(map(type, product_work(instruction))) for instruction in found]
    return [(count[Gemm], count[Kernel]) for count in counts]


def test_scaling_and_accumulating_need_no_kernel():
    def accumulate(a, b, total):
        (total * 0.9 - (a @ b.transpose()) * 0.1).store(total.node.attribute)
        return []

    assert planned(accumulate, (500, 300), (200, 300), (500, 200)) == [(1, 0)]
    assert planned(lambda a, b, bias: [a @ b + bias], (500, 300), (300, 200), (200,)) == [(1, 1)]


def layer(*windows):
    def forward_and_backward(source, weights):
        output = Spliced([Block(source, windows)]).times(weights)
        gradients = differentiate([(output, output)])
        return [gradients[weights], gradients[source]]

    return forward_and_backward


def test_a_wide_input_is_not_copied_but_multiplied_once_for_each_offset():
    forward, weight_gradient, _ = planned(layer(Window(150, 2, 0, 1, 3), Window(64)), (153, 64, 1536), (160, 3072))
    assert forward == weight_gradient == (2, 0)


@pytest.mark.parametrize(
    ("windows", "source", "weights"),
    [
        ((Window(50, 2, 0, 3), Window(64)), (150, 64, 160), (1536, 320)),
        ((Window(5000, 3, 0, 2, -1), Window(2)), (10000, 2, 625), (130, 1875)),
        ((Window(150, 3), Window(64), Window(40, 3, -1)), (152, 64, 40, 64), (64, 576)),
        ((Window(150, 3), Window(64), Window(20, 3, -1, 2)), (152, 64, 40, 48), (128, 432)),
        ((Window(150, 5), Window(64), Window(40, 5, -2)), (154, 64, 40, 1), (32, 25)),
    ],
    ids=["subsampled", "tall", "convolution", "strided convolution", "one filter"],
)
def test_real_layers_take_few_launches(windows, source, weights):
    assert max(map(sum, planned(layer(*windows), source, weights))) <= 24
