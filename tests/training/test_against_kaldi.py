"""nnet-train and nnet-compute-prob beside Kaldi's programs, on seeded random networks."""

import re

import numpy as np
import pytest

from nnet.model.files import read_model, write_network
from tests.random_data import network_of, parameters_of, random_example, relative_error, succeed, write_examples
from tests.random_networks import random_network

# Enough for any branch of a random network.
CONTEXT = (45, 45)


def train_both(kaldi, folder, network, examples, *flags):
    """The relative error of our parameter change."""
    write_network(network, str(folder / "0.raw"))
    egs = write_examples(folder / "egs", examples)
    kaldi("nnet3-train", "--use-gpu=no", *flags, folder / "0.raw", egs, folder / "kaldi.raw")
    succeed("train", "--use-gpu=no", *flags, folder / "0.raw", egs, folder / "ours.raw")
    start, ours, theirs = (parameters_of(folder / name) for name in ("0.raw", "ours.raw", "kaldi.raw"))
    return relative_error(ours - start, theirs - start)


def case(seed, steps, **switches):
    random = np.random.default_rng(seed)
    objective, second_output = ("linear", "quadratic")[seed % 3 == 2], seed % 4 == 1
    config = random_network(
        seed, deterministic=True, objective=objective, second_output=second_output, ivector=seed % 5 == 3, **switches
    ).config
    network = network_of(config, seed)
    shape = {
        "sequences": 8,
        "frames": (range(8), range(0, 21, 3))[seed % 2],
        "context": CONTEXT if second_output else None,
        "ragged": seed % 7 == 6,
        "labels": (1, 2, 0, 1, 5)[seed % 5],
    }
    return network, [random_example(network, random, **shape) for _ in range(steps)]


# 82 and 235 share a TDNN and a convolution between nodes. 81 and 132 have a Const under a TDNN's unused frames.
@pytest.mark.parametrize("seed", [*range(21), 81, 82, 132, 235])
def test_one_step(kaldi, tmp_path, seed):
    assert train_both(kaldi, tmp_path, *case(seed, 1)) < 1e-3


@pytest.mark.parametrize("seed", [*range(100, 114), 170, 288])
def test_fourteen_steps_with_smooth_units(kaldi, tmp_path, seed):
    assert train_both(kaldi, tmp_path, *case(seed, 14, smooth=True)) < 1e-2


@pytest.mark.parametrize(
    "flags",
    [
        "--momentum=0.7",
        "--momentum=0.5 --max-param-change=0.01",
        "--max-param-change=0",
        "--l2-regularize-factor=30",
        "--backstitch-training-scale=0.3",
        "--backstitch-training-scale=1 --max-param-change=0.02 --l2-regularize-factor=30",
    ],
)
def test_update_rules(kaldi, tmp_path, flags):
    network, examples = case(102, 14, smooth=True)
    for component in network.components.values():
        if component.parameters():
            component.l2_regularize = 0.01
    assert train_both(kaldi, tmp_path, network, examples, *flags.split()) < 1e-3


def test_outputs_that_take_turns(kaldi, tmp_path):
    network, examples = case(101, 14, smooth=True)
    for number, example in enumerate(examples):
        del example.io[-1 - number % 2]
    assert train_both(kaldi, tmp_path, network, examples) < 1e-3


@pytest.mark.parametrize(("outputs", "steps", "limit"), [(1000, 1, 1e-3), (6000, 1, 1e-3), (6000, 14, 1e-2)])
def test_a_wide_output_layer_that_sees_few_classes(kaldi, tmp_path, outputs, steps, limit):
    network = network_of(f"""
        input-node name=input dim=20
        component name=affine type=NaturalGradientAffineComponent input-dim=20 output-dim={outputs} bias-stddev=0
        component name=softmax type=LogSoftmaxComponent dim={outputs}
        component-node name=affine component=affine input=input
        component-node name=softmax component=softmax input=affine
        output-node name=output input=softmax""")
    random = np.random.default_rng(0)
    examples = [random_example(network, random, sequences=24) for _ in range(steps)]
    for example in examples:
        example.io[-1].features.indices[:] %= 10
    assert train_both(kaldi, tmp_path, network, examples) < limit


STATISTICS = """
input-node name=input dim=6
component name=affine type=NaturalGradientAffineComponent input-dim=6 output-dim=12
component name=unit type={}Component dim=12 block-dim=4
component name=norm type=BatchNormComponent dim=12 block-dim=4
component-node name=affine component=affine input=input
component-node name=unit component=unit input=affine
component-node name=norm component=norm input=unit
output-node name=output input=norm objective=quadratic
"""


@pytest.mark.parametrize("unit", ["RectifiedLinear", "Sigmoid", "Tanh", "Softmax", "LogSoftmax"])
@pytest.mark.parametrize(("steps", "checked"), [(1, "unit"), (5, "norm")])
def test_stored_statistics(kaldi, tmp_path, unit, steps, checked):
    # After its first minibatch, Kaldi counts a nonlinearity's only at random.
    network, random = network_of(STATISTICS.format(unit)), np.random.default_rng(0)
    train_both(kaldi, tmp_path, network, [random_example(network, random) for _ in range(steps)])
    ours, theirs = (read_model(str(tmp_path / name)).network.components[checked] for name in ("ours.raw", "kaldi.raw"))
    names = {"unit": "count value_avg deriv_avg oderiv_count oderiv_rms", "norm": "count stats_mean stats_var"}
    for name in names[checked].split():
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-3, atol=1e-5, err_msg=name)


def changes_over_seeds(train, folder, seeds):
    """The parameter changes that one step gives, largest first."""
    changes = []
    for seed in seeds:
        train(f"--srand={seed}", "--use-gpu=no", folder / "0.raw", f"ark:{folder}/egs", folder / "1.raw")
        changes.append(parameters_of(folder / "1.raw") - parameters_of(folder / "0.raw"))
    return sorted(changes, key=np.linalg.norm, reverse=True)


@pytest.mark.parametrize(
    "options",
    [
        {"affine": "orthonormal-constraint=1.5"},
        {"affine": "orthonormal-constraint=-1"},
        {"affine": "orthonormal-constraint=-1", "outputs": 4},
        {"unit": "RectifiedLinearComponent self-repair-scale=0.09"},
        {"unit": "RectifiedLinearComponent self-repair-scale=0.09 block-dim=6 self-repair-lower-threshold=0.4"},
        {"unit": "SigmoidComponent self-repair-scale=0.09"},
        {"unit": "TanhComponent self-repair-scale=0.09"},
    ],
    ids=lambda options: " ".join(map(str, options.values())),
)
def test_steps_that_happen_at_random(kaldi, tmp_path, options):
    """With targets of zero, only the constraint or self-repair moves anything, whenever it is drawn."""
    dim, constraint = options.get("outputs", 12), options.get("affine", "")
    network = network_of(f"""
        input-node name=input dim=6
        component name=affine type=AffineComponent input-dim=6 output-dim={dim} bias-stddev=4 {constraint}
        component name=unit type={options.get("unit", "TanhComponent")} dim={dim}
        component-node name=affine component=affine input=input
        component-node name=unit component=unit input=affine
        output-node name=output input=unit""")
    example = random_example(network, np.random.default_rng(0), labels=0)
    example.io[-1].features[:] = 1e-20
    write_network(network, str(tmp_path / "0.raw"))
    write_examples(tmp_path / "egs", [example])
    theirs = changes_over_seeds(lambda *words: kaldi("nnet3-train", *words), tmp_path, range(16))
    ours = changes_over_seeds(lambda *words: succeed("train", *words), tmp_path, range(16))
    assert relative_error(ours[0], theirs[0]) < 1e-3
    assert not ours[-1].any()


@pytest.mark.parametrize("seed", range(200, 208))
def test_compute_prob(kaldi, tmp_path, capsys, seed):
    network, (*others, example) = case(seed, 3)
    # Kaldi's accuracy for each class covers only the last minibatch, so all minibatches are the same one.
    examples = [example] * 2
    write_network(network, str(tmp_path / "0.raw"))
    kaldi(
        "nnet3-train", "--use-gpu=no", tmp_path / "0.raw", write_examples(tmp_path / "egs", others), tmp_path / "1.raw"
    )
    flags = ["--compute-per-dim-accuracy", f"--batchnorm-test-mode={seed % 2 == 0}"]
    arguments = [*flags, tmp_path / "1.raw", write_examples(tmp_path / "egs", examples)]
    theirs = kaldi("nnet3-compute-prob", "--collapse-model=false", *arguments).stderr.decode()
    succeed("compute-prob", "--use-gpu=no", *arguments)
    line = re.compile(r"Overall ([-a-z ]+ for '\S+') is ([^p]+) per frame, over (\S+) frames")
    ours, theirs = (
        {
            label: np.array([*values.strip("[] \n").split(), weight], float)
            for label, values, weight in line.findall(log)
        }
        for log in (capsys.readouterr().err, theirs)
    )
    assert len(ours) == 3 * len(network.output_names)
    assert ours.keys() == theirs.keys()
    for label, values in ours.items():
        np.testing.assert_allclose(values, theirs[label], rtol=1e-3, atol=1e-5, err_msg=label)
