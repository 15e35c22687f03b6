"""Training recurrent networks, beside nnet3-train and across backends."""

import numpy as np
import pytest

from nnet.components.base import UpdatableComponent
from nnet.model.files import read_model
from nnet.training.trainer import Trainer, TrainingOptions
from tests.every_backend import BACKENDS, make_backend
from tests.random_data import network_of, parameters_of, random_example, relative_error
from tests.recurrent_networks import KINDS, random_recurrent_network
from tests.training.test_against_kaldi import CONTEXT, train_both

DERIVATIVE_TIMES = (
    [],
    ["--optimization.min-deriv-time=-2", "--optimization.max-deriv-time-relative=1"],
    ["--optimization.min-deriv-time=3", "--optimization.max-deriv-time=9"],
)


def without_natural_gradient(network):
    """Kaldi applies it at every step of a recurrence. Only `is_gradient` turns it off in all components."""
    for component in network.components.values():
        if isinstance(component, UpdatableComponent):
            component.is_gradient = True
    return network


def case(seed, **switches):
    second_output = seed % 5 == 1
    switches |= {"second_output": second_output, "ivector": seed % 4 == 3}
    config = random_recurrent_network(seed, deterministic=True, **switches).config
    network, frames = network_of(config, seed), (range(14), range(0, 30, 3))[seed % 2]
    shape = {"frames": frames, "context": CONTEXT if second_output else None, "ragged": seed % 7 == 6}
    return network, [random_example(network, np.random.default_rng(seed), **shape)]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_layer(kaldi, tmp_path, kind):
    network, examples = case(KINDS.index(kind), kinds=(kind,), layers=2)
    assert train_both(kaldi, tmp_path, without_natural_gradient(network), examples) < 1e-3


@pytest.mark.parametrize("seed", range(14))
def test_mixed_layers_with_limits_on_derivative_times(kaldi, tmp_path, seed):
    network, examples = case(seed, objective=("linear", "quadratic")[seed % 4 == 2])
    flags = DERIVATIVE_TIMES[seed % 3]
    assert train_both(kaldi, tmp_path, without_natural_gradient(network), examples, *flags) < 1e-3


def cell(component, delay):
    return network_of(f"""
        input-node name=input dim=4
        component name=affine type=AffineComponent input-dim=8 output-dim=4 param-stddev=0.6
        component name=tanh type=TanhComponent dim=4
        component name=inner type={component}
        component-node name=affine component=affine input=Append(input, IfDefined(Offset(inner, {delay})))
        component-node name=tanh component=tanh input=affine
        component-node name=inner component=inner input=tanh
        output-node name=output input=tanh objective=quadratic""")


@pytest.mark.parametrize("delay", [-1, -3, 2])
@pytest.mark.parametrize(
    "component",
    [
        "BackpropTruncationComponent dim=4 clipping-threshold=1.5 zeroing-threshold=1 zeroing-interval=4 scale=0.9",
        "ClipGradientComponent dim=4 clipping-threshold=1 norm-based-clipping=true self-repair-scale=0",
        "ClipGradientComponent dim=4 clipping-threshold=0.3",
        "BatchNormComponent dim=4",
        "NormalizeComponent dim=4",
        "PermuteComponent column-map=2,0,3,1",
    ],
)
def test_components_that_act_on_each_step(kaldi, tmp_path, component, delay):
    network = cell(component, delay)
    example = random_example(network, np.random.default_rng(0), sequences=6, frames=range(12), context=(0, 0))
    assert train_both(kaldi, tmp_path, network, [example]) < 1e-3


def test_rows_that_fill_up_a_step_stay_out_of_statistics(kaldi, tmp_path):
    network = cell("SigmoidComponent dim=4", -3)
    train_both(kaldi, tmp_path, network, [random_example(network, np.random.default_rng(0), 5, range(11), (0, 0))])
    components = read_model(str(tmp_path / "ours.raw")).network.components
    assert (components["tanh"].count, components["inner"].count) == (11 * 5, 8 * 5)


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_backends_agree_with_natural_gradient_and_dropout(backend, kind):
    changes = []
    for name in (backend, "reference"):
        network = network_of(random_recurrent_network(1, kinds=(kind,), layers=1).config)
        start, trainer = parameters_of(network), Trainer(network, make_backend(name, np.float64), TrainingOptions())
        trainer.train(random_example(network, np.random.default_rng(0), frames=range(6)))
        trainer.save()
        changes.append(parameters_of(network) - start)
    assert relative_error(*changes) < 1e-4


@pytest.mark.parametrize("flags", DERIVATIVE_TIMES)
def test_natural_gradient_learns_only_from_frames_that_have_a_derivative(kaldi, tmp_path, flags):
    network = network_of("""
        input-node name=input dim=6
        component name=below type=NaturalGradientAffineComponent input-dim=12 output-dim=8
        component name=affine type=NaturalGradientAffineComponent input-dim=16 output-dim=8 param-stddev=0.3
        component name=tanh type=TanhComponent dim=8
        component-node name=below component=below input=Append(Offset(input, -1), input)
        component-node name=affine component=affine input=Append(below, IfDefined(Offset(tanh, -1)))
        component-node name=tanh component=tanh input=affine
        output-node name=output input=tanh objective=quadratic""")
    example = random_example(network, np.random.default_rng(0), sequences=6, frames=range(12), context=(9, 0))
    assert train_both(kaldi, tmp_path, network, [example], *flags) < 1e-3
