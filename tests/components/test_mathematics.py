"""Every registered component: derivatives against finite differences, and agreement of the backends."""

from typing import NamedTuple

import numpy as np
import pytest

from nnet.backends.reference import ReferenceBackend
from nnet.compiler.lowering import lower
from nnet.compiler.state import NetworkState
from nnet.compiler.tracing import Request, Trace
from nnet.components.scope import TEST_MODE, Mode
from nnet.model.frames import pack, simple_context
from nnet.tensor.expression import Tensor, differentiate
from nnet.tensor.graph import Graph
from nnet.tensor.program import Buffer
from nnet.training.natural_gradient import summed_gradients
from tests.every_backend import BACKENDS, make_backend
from tests.model.kaldi_models import single_component
from tests.random_data import network_of, relative_error
from tests.random_networks import example_lines, random_network

TRAINING = Mode(training=True)


def wrapped(options):
    """The component after an affine layer, whose parameters' gradient is made of the component's input gradient."""
    dim = single_component(options).input_dim
    return f"""
        input-node name=input dim={dim}
        component name=before type=AffineComponent input-dim={dim} output-dim={dim}
        component name=tested {options}
        component-node name=before component=before input=input
        component-node name=tested component=tested input=before
        output-node name=output input=tested"""


class Compiled(NamedTuple):
    program: object
    objective: Buffer
    output: Buffer
    gradients: dict  # by the parameter's variable


def compile_with_gradients(config, backend, mode=TRAINING, frames=(0, 1, 2, 4, 7), sequences=3):
    """The objective is a fixed random combination of the outputs."""
    network, random = network_of(config, statistics=True), np.random.default_rng(0)
    state, graph = NetworkState(network, trainable=True), Graph(backend.dtype)
    left, right = simple_context(network)
    inputs = {"input": pack(np.arange(-left - 2, frames[-1] + right + 3))}
    trace = Trace(graph, state, Request(inputs, {"output": pack(frames)}, sequences), mode)
    backend.write(trace.inputs["input"], random.standard_normal(trace.inputs["input"].shape))
    output = trace.outputs["output"]
    weights = Tensor.read(graph, Buffer.holding("weights", random.standard_normal(output.shape)))
    objective = (output.detach() * weights).total().export("objective")
    gradients = differentiate([(output, weights)])
    exported = {
        state.parameter(component, name): gradient.export(name)
        for component, uses in trace.uses.items()
        if uses
        for name, gradient in summed_gradients(uses, gradients, list(state.components[component].parameters())).items()
    }
    stored = output.export("output")
    return Compiled(lower(graph), objective, stored, exported)


def check_finite_differences(config, backprop_scale=1, mode=TRAINING):
    backend, random, step = ReferenceBackend(np.float64), np.random.default_rng(1), 1e-6
    program, objective, _, gradients = compile_with_gradients(config, backend, mode)
    backend.run(program)
    analytic = {variable: backend.read(gradient).copy() for variable, gradient in gradients.items()}
    assert analytic
    for variable, gradient in analytic.items():
        start, direction, values = backend.read(variable).copy(), random.standard_normal(variable.shape), []
        for sign in (1, -1, 0):
            backend.write(variable, start + sign * step * direction)
            backend.run(program)
            values.append(float(backend.read(objective)))
        numeric = (values[0] - values[1]) / (2 * step) * backprop_scale
        assert np.vdot(gradient, direction) == pytest.approx(numeric, rel=1e-5, abs=1e-6), variable.name


@pytest.mark.parametrize("options", example_lines())
@pytest.mark.parametrize("mode", [TRAINING, TEST_MODE._replace(training=True)], ids=["training", "test-mode"])
def test_finite_differences(options, mode):
    check_finite_differences(wrapped(options), getattr(single_component(options), "backprop_scale", 1), mode)


@pytest.mark.parametrize("seed", range(1, 15))
def test_finite_differences_through_descriptors(seed):
    config = random_network(seed, smooth=True).config
    check_finite_differences(config.replace(" backprop-scale=0.5", "").replace(" backprop-scale=2", ""))


@pytest.mark.parametrize("options", example_lines())
@pytest.mark.parametrize("name", BACKENDS[1:])
def test_backends_agree(options, name):
    results = []
    for backend in (make_backend(name), ReferenceBackend()):
        program, _, output, gradients = compile_with_gradients(wrapped(options), backend)
        backend.run(program)
        results.append([backend.read(output), np.concatenate([backend.read(g).ravel() for g in gradients.values()])])
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual, expected) < 2e-5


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
