"""Whole training steps on the CUDA backend."""

import numpy as np
import pytest

from nnet.training.trainer import Trainer, TrainingOptions
from tests.every_backend import make_backend
from tests.random_data import network_of, parameters_of, random_example, relative_error


def chain(input_dim, *components):
    """A config in which each component reads the one before, or what its `input=` says of `{back}` earlier ones."""
    lines, names = [f"input-node name=input dim={input_dim}"], ["input"]
    for number, component in enumerate(components):
        options, _, descriptor = component.partition(" input=")
        source = (descriptor or "{0}").format(*reversed(names))
        names.append(f"c{number}")
        lines.append(f"component name=c{number} type={options}")
        lines.append(f"component-node name=c{number} component=c{number} input={source}")
    return "\n".join([*lines, f"output-node name=output input={names[-1]}"])


def unit(options):
    """Smooth, so that rounding cannot flip a unit and make two runs drift apart."""
    return [f"TanhComponent {options} self-repair-scale=1e-05", f"BatchNormComponent {options}"]


TDNNF_LAYER = [
    "TdnnComponent input-dim=24 output-dim=8 time-offsets=-1,0 use-bias=false orthonormal-constraint=-1 rank-in=4",
    "TdnnComponent input-dim=8 output-dim=24 time-offsets=0,1 l2-regularize=0.01 max-change=0.75 rank-in=4 rank-out=4",
    *unit("dim=24"),
    "GeneralDropoutComponent dim=24 dropout-proportion=0.2 continuous=true",
    "NoOpComponent dim=24 input=Sum(Scale(0.66, {5}), {0})",
]
CONVOLUTION = "TimeHeightConvolutionComponent time-offsets=-1,0,1 height-offsets=-1,0,1 rank-in=3 rank-out=2"
HEAD = ["NaturalGradientAffineComponent input-dim=24 output-dim=10 rank-in=4 rank-out=3", "LogSoftmaxComponent dim=10"]
NETWORKS = {
    "tdnnf": chain(24, *TDNNF_LAYER, *TDNNF_LAYER, *HEAD),
    "cnn": chain(
        12,
        f"{CONVOLUTION} num-filters-in=2 num-filters-out=4 height-in=6 height-out=6",
        *unit("dim=24 block-dim=4"),
        f"{CONVOLUTION} num-filters-in=4 num-filters-out=8 height-in=6 height-out=3 height-subsample-out=2",
        *unit("dim=24 block-dim=8"),
        *HEAD,
    ),
}


def train(config, backend, steps):
    """The change in the parameters."""
    network, random = network_of(config), np.random.default_rng(0)
    start, trainer = parameters_of(network), Trainer(network, backend, TrainingOptions(momentum=0.5))
    for _ in range(steps):
        trainer.train(random_example(network, random, frames=range(0, 12, 3)))
    trainer.save()
    return parameters_of(network) - start


@pytest.mark.parametrize("network", NETWORKS)
def test_training_agrees_with_the_reference(cuda_name, network):
    changes = (train(NETWORKS[network], make_backend(name), 5) for name in (cuda_name, "reference"))
    assert relative_error(*changes) < 1e-3


@pytest.mark.parametrize("network", NETWORKS)
def test_a_steady_step_is_one_graph_launch(network):
    backend, runs = make_backend("cuda-emulated"), []
    counts, run = backend.device.counts, backend.run

    def counting_run(program, flags):
        before = counts.copy()
        run(program, flags)
        runs.append((flags, counts - before, before["allocation"]))

    backend.run = counting_run
    train(NETWORKS[network], backend, 24)
    flag_sets = [flags for flags, _, _ in runs]
    steady = [step for step, flags in enumerate(flag_sets) if flag_sets[:step].count(flags) >= 2]
    assert len(steady) >= 14
    for step in steady:
        assert runs[step][1] == {"graph": 1}
    # Nor is anything allocated between runs.
    assert runs[steady[-5]][2] == runs[-1][2]
