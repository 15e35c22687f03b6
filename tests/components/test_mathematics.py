"""The mathematics of particular components. test_registry.py checks what all of them share."""

from types import SimpleNamespace

import numpy as np
import pytest

from nnet.backends.reference import ReferenceBackend
from nnet.compiler.lowering import lower
from nnet.compiler.state import NetworkState
from nnet.compiler.tracing import Request, Trace
from nnet.model.frame_keys import pack
from nnet.tensor.expression import Tensor, differentiate
from nnet.tensor.graph import Graph
from nnet.tensor.program import Buffer
from tests.components.derivatives import TRAINING, check_finite_differences
from tests.every_backend import BACKENDS, make_backend
from tests.model.kaldi_models import single_component
from tests.random_data import network_of
from tests.random_networks import random_network


@pytest.mark.parametrize("seed", range(1, 15))
def test_finite_differences_through_descriptors(seed):
    config = random_network(seed, smooth=True).config
    assert check_finite_differences(config.replace(" backprop-scale=0.5", "").replace(" backprop-scale=2", ""))


def applied(options, values, gradient, backend="reference"):
    """The component's output, and the gradient of its input. All are [frames, sequences, columns]."""
    backend, graph = make_backend(backend), Graph()
    source = Tensor.read(graph, Buffer.holding("input", values), tracked=True)
    scope = SimpleNamespace(input=lambda: source)
    output = single_component(options).forward(scope).reshape(*gradient.shape)
    source_gradient = differentiate([(output, Tensor.read(graph, Buffer.holding("gradient", gradient)))])[source]
    results = output.export("output"), source_gradient.export("input_gradient")
    backend.run(lower(graph))
    return [backend.read(result) for result in results]


def interleaved(height, *widths):
    ends = np.cumsum(widths) * height
    return np.hstack([part.reshape(height, -1) for part in np.split(np.arange(ends[-1]), ends[:-1])]).ravel()


@pytest.mark.parametrize("backend", BACKENDS[:2])
@pytest.mark.parametrize(
    "columns",
    [
        np.arange(6),
        np.arange(40)[::-1],
        np.arange(240).reshape(6, 40).T.ravel(),
        interleaved(40, 1, 5, 2),
        np.random.default_rng(0).permutation(1100),
    ],
    ids=["identity", "reversed", "transposed", "interleaved", "wide"],
)
def test_permutations(columns, backend):
    values, gradient = np.random.default_rng(0).standard_normal((2, 3, 2, len(columns)), np.float32)
    options = f"type=PermuteComponent column-map={','.join(map(str, columns))}"
    output, input_gradient = applied(options, values, gradient, backend)
    np.testing.assert_array_equal(output, values[..., columns])
    np.testing.assert_array_equal(input_gradient[..., columns], gradient)


@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_many_groups_of_unequal_sizes(backend):
    random = np.random.default_rng(0)
    sizes = random.integers(1, 5, 800)
    values, gradient = (random.standard_normal((3, 2, dim), np.float32) for dim in (sizes.sum(), len(sizes)))
    options = f"type=SumGroupComponent sizes={','.join(map(str, sizes))}"
    output, input_gradient = applied(options, values, gradient, backend)
    np.testing.assert_allclose(output, np.add.reduceat(values, np.cumsum(sizes) - sizes, axis=-1), atol=1e-5)
    np.testing.assert_array_equal(input_gradient, np.repeat(gradient, sizes, axis=-1))


def test_a_norm_of_zero_passes_no_gradient():
    _, gradient = applied(
        "type=PnormComponent input-dim=4 output-dim=2", np.array([[[0, 0, 3, -4]]]), np.ones((1, 1, 2))
    )
    np.testing.assert_allclose(gradient.ravel(), [0, 0, 0.6, -0.8], rtol=1e-6)


def test_every_largest_element_of_a_pool_gets_the_gradient():
    options = "type=MaxpoolingComponent input-x-dim=2 input-y-dim=1 input-z-dim=2 pool-x-size=2 pool-y-size=1"
    options += " pool-z-size=2 pool-x-step=1 pool-y-step=1 pool-z-step=1"
    _, gradient = applied(options, np.array([[[5, 5, 1, 5]]]), np.full((1, 1, 1), 2))
    assert gradient.ravel().tolist() == [2, 2, 0, 2]


def masks(options, seed=0, frames=12, sequences=400):
    """[frames, sequences, dim]: the output for an input of ones."""
    dim = single_component(options).input_dim
    network = network_of(f"""
        input-node name=input dim={dim}
        component name=tested {options}
        component-node name=tested component=tested input=input
        output-node name=output input=tested""")
    backend, state, graph, keys = ReferenceBackend(), NetworkState(network), Graph(), pack(np.arange(frames) - 3)
    trace = Trace(graph, state, Request({"input": keys}, {"output": keys}, sequences), TRAINING)
    output = trace.outputs["output"].export("output")
    backend.write(trace.inputs["input"], np.ones(output.shape))
    backend.write(state.seed, seed)
    backend.run(lower(graph))
    return backend.read(output)


def test_dropout_zeroes_independent_elements():
    options = "type=DropoutComponent dim=50 dropout-proportion=0.3"
    mask = masks(options)
    assert set(np.unique(mask)) == {0, 1}
    assert mask.mean() == pytest.approx(0.7, abs=0.005)
    for other in (*(np.roll(mask, 1, axis) for axis in range(3)), masks(options, seed=1)):
        assert abs(np.corrcoef(mask.ravel(), other.ravel())[0, 1]) < 0.01


def test_dropout_of_whole_frames():
    mask = masks("type=DropoutComponent dim=5 dropout-proportion=0.3 dropout-per-frame=true")
    assert (mask == mask[..., :1]).all()
    assert mask.mean() == pytest.approx(0.7, abs=0.03)


def test_general_dropout_shares_a_mask_over_blocks_and_periods():
    mask = masks("type=GeneralDropoutComponent dim=40 block-dim=20 time-period=3 dropout-proportion=0.2")
    assert set(np.unique(mask)) == {0, 1.25}
    assert mask.mean() == pytest.approx(1, abs=0.02)
    assert (mask[..., :20] == mask[..., 20:]).all()
    assert [(mask[t] == mask[t + 1]).all() for t in range(6)] == [True, True, False] * 2


def test_continuous_dropout_is_uniform_around_one():
    mask = masks("type=GeneralDropoutComponent dim=50 dropout-proportion=0.2 continuous=true")
    assert (mask == mask[0]).all()
    np.testing.assert_allclose(np.quantile(mask, [0, 0.25, 0.5, 1]), [0.6, 0.8, 1, 1.4], atol=0.01)


@pytest.mark.parametrize("regions", [1, 2])
def test_specaugment_zeroes_bands(regions):
    mask = masks(
        f"type=GeneralDropoutComponent dim=20 specaugment-max-proportion=0.5 specaugment-max-regions={regions}"
    )
    assert (mask == mask[0]).all()
    assert set((mask[0] == 0).sum(axis=1)) == set(range(11))
    bands = (mask[0] < np.roll(mask[0], 1, axis=1)).sum(axis=1)
    assert bands.max() == regions
