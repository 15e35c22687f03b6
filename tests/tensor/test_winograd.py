"""The product with half the multiplications, beside the plain one and beside Kaldi's convolution."""

import numpy as np
import pytest

from nnet.backends.reference import ReferenceBackend
from nnet.tensor import winograd
from nnet.tensor.expression import Tensor, differentiate
from nnet.tensor.graph import Graph
from nnet.tensor.program import Buffer
from nnet.tensor.windows import Block, Spliced, Window
from tests.backends.evaluation import assert_close, evaluate
from tests.every_backend import BACKENDS, make_backend
from tests.random_data import network_of, random_example
from tests.training.test_against_kaldi import train_both


def plain(block, weights):
    return Spliced([block]).times(weights)


def results(backend, times, source_shape, windows, units=3):
    """The product, and the gradients of its source and its weights."""
    random = np.random.default_rng(0)
    columns = np.prod([window.taps for window in windows]) * source_shape[-1]
    shapes = source_shape, (units, columns), (*(window.outputs for window in windows), units)

    def function(source, weights, slope):
        product = times(Block(source, windows), weights)
        gradients = differentiate([(product, slope)])
        return product, gradients[source], gradients[weights]

    return evaluate(backend, function, *map(random.standard_normal, shapes))


@pytest.mark.parametrize("seed", range(40))
def test_equals_the_plain_product(seed):
    random = np.random.default_rng(seed)
    frames, height, features, outputs, taps = random.integers(1, (7, 20, 4, 20, 4)).tolist()
    time = Window(frames, taps, *random.integers((-2, 1, 1), (1, 3, 3)).tolist())
    case = (frames, 2, height, features), (time, Window(2), Window(outputs, 3, int(random.integers(-3, 2))))
    ours, expected = (results(ReferenceBackend(np.float64), times, *case) for times in (winograd.times, plain))
    for pair in zip(ours, expected, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("name", BACKENDS)
def test_the_weight_gradient_with_one_feature(name):
    source, slope = (np.random.default_rng(0).standard_normal(shape) for shape in ((6, 2, 7, 1), (5, 2, 5, 4)))
    windows = Window(5, 2), Window(2), Window(5, 3)
    (ours,) = evaluate(make_backend(name), lambda x, dy: [Block(x, windows).correlated(dy)], source, slope)
    patches = np.lib.stride_tricks.sliding_window_view(source[..., 0], (2, 3), (0, 2))
    assert_close(ours, np.einsum("tnhu,tnhab->uab", slope, patches).reshape(4, 6))


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize(("height", "tolerance"), [(8, 2e-6), (14, 8e-6)], ids=["tiles-of-4", "tiles-of-7"])
def test_single_precision_loses_little(name, height, tolerance):
    case = (5, 3, height, 32), (Window(5, 3, -1), Window(3), Window(height, 3, -1)), 20
    exact = results(ReferenceBackend(np.float64), plain, *case)
    for ours, expected in zip(results(make_backend(name), winograd.times, *case), exact, strict=True):
        assert np.linalg.norm(ours - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("sequences", "filters", "height", "expected"),
    [
        (64, 48, Window(14, 3, -1), True),
        (1, 48, Window(14, 3, -1), False),
        (6400, 4, Window(14, 3, -1), False),
        (64, 256, Window(1, 3, -1), False),
        (64, 48, Window(7, 3, -1, step=2), False),
        (64, 48, Window(14, 3, -2, dilation=2), False),
        (64, 48, Window(14, 5, -2), False),
    ],
)
def test_when_it_is_chosen(sequences, filters, height, expected):
    source = Tensor.read(Graph(), Buffer("source", (14, sequences, 14, filters)))
    assert winograd.saves_work(Block(source, (Window(14, 3, -1), Window(sequences), height)), filters) is expected


@pytest.mark.parametrize(
    ("offsets", "descriptor", "shape"),
    [
        ("time-offsets=-1,0,1 height-offsets=-1,0,1", "below", {}),
        ("time-offsets=-3,0,3 height-offsets=0,1,2 required-time-offsets=0", "below", {"frames": range(0, 21, 3)}),
        ("offsets=-1,0;0,-1;0,1;2,0", "below", {"ragged": True}),
        ("time-offsets=0 height-offsets=-1,0,1", "Sum(below, IfDefined(Offset(squashed, -1)))", {}),
    ],
    ids=["square", "subsampled", "sparse-ragged", "recurrent"],
)
def test_a_training_step_is_kaldis(kaldi, tmp_path, monkeypatch, offsets, descriptor, shape):
    calls, times = [], winograd.times
    monkeypatch.setattr(winograd, "LEAST_SAVING", 0)
    monkeypatch.setattr(winograd, "LEAST_SAVING_PER_ELEMENT", 0)
    monkeypatch.setattr(winograd, "times", lambda *arguments: calls.append(1) or times(*arguments))
    network = network_of(f"""
        input-node name=input dim=5
        component name=below type=AffineComponent input-dim=5 output-dim=21
        component-node name=below component=below input=input
        component name=tested type=TimeHeightConvolutionComponent num-filters-in=3 num-filters-out=3 \
            height-in=7 height-out=7 use-natural-gradient=false {offsets}
        component-node name=tested component=tested input={descriptor}
        component name=squashed type=TanhComponent dim=21
        component-node name=squashed component=squashed input=tested
        output-node name=output input=squashed objective=quadratic""")
    assert train_both(kaldi, tmp_path, network, [random_example(network, np.random.default_rng(0), **shape)]) < 1e-3
    assert calls
