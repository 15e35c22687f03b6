"""Training on every backend, with no Kaldi installed."""

import numpy as np
import pytest

from nnet.backends.cpu.backend import CpuBackend
from nnet.backends.reference import ReferenceBackend
from nnet.data.examples import EXAMPLE, Example, ExampleIo
from nnet.errors import NnetError
from nnet.io.tables import read_table
from nnet.model.files import read_model, write_network
from nnet.training.trainer import Trainer, TrainingOptions
from tests.every_backend import BACKENDS, make_backend
from tests.random_data import network_of, parameters_of, random_example, relative_error, succeed, write_examples
from tests.random_networks import random_network
from tests.training.small_network import CONFIG, FIXTURES


def change_from_training(network, backend, examples, **options):
    start, trainer = parameters_of(network), Trainer(network, backend, TrainingOptions(**options))
    for example in examples:
        trainer.train(example)
    trainer.save()
    return parameters_of(network) - start


@pytest.mark.parametrize("name", BACKENDS)
def test_fourteen_steps_give_kaldis_change(name):
    examples = [example for _, example in read_table(f"ark:{FIXTURES}/egs", EXAMPLE)]
    network = read_model(str(FIXTURES / "0.raw")).network
    change = change_from_training(network, make_backend(name), examples, momentum=0.3)
    assert relative_error(change, parameters_of(FIXTURES / "1.raw") - parameters_of(FIXTURES / "0.raw")) < 1e-3


@pytest.mark.parametrize("seed", range(1, 7))
@pytest.mark.parametrize("name", BACKENDS[1:])
def test_backends_draw_the_same_random_numbers_and_agree(name, seed):
    config, changes = random_network(seed, smooth=True).config, []
    for backend in (make_backend(name), ReferenceBackend()):
        network, random = network_of(config), np.random.default_rng(seed)
        examples = [random_example(network, random, sequences=8, ragged=seed % 3 == 0) for _ in range(4)]
        changes.append(change_from_training(network, backend, examples, srand=seed))
    assert relative_error(*changes) < 1e-3


def test_the_same_seed_gives_the_same_bytes_on_any_number_of_threads(tmp_path):
    config = CONFIG.replace("NoOpComponent", "DropoutComponent dropout-proportion=0.2")
    network, random = network_of(config), np.random.default_rng(0)
    write_network(network, str(tmp_path / "0.raw"))
    egs = write_examples(tmp_path / "egs", [random_example(network, random, 64, range(90)) for _ in range(3)])

    def trained(seed, threads):
        succeed(
            "train",
            "--use-gpu=no",
            f"--srand={seed}",
            f"--num-threads={threads}",
            tmp_path / "0.raw",
            egs,
            tmp_path / "1.raw",
        )
        return (tmp_path / "1.raw").read_bytes()

    assert trained(-1, 2) == trained(-1, 2) == trained(-1, 1) == trained(-1, 3) != trained(1, 2)


def test_the_order_of_an_examples_rows_does_not_matter():
    random = np.random.default_rng(0)
    example = random_example(network_of(CONFIG), random, labels=0)
    orders = [random.permutation(len(io.indexes)) for io in example.io]
    shuffled = Example(
        [ExampleIo(io.name, io.indexes[o], io.features[o]) for io, o in zip(example.io, orders, strict=True)]
    )
    first, second = (change_from_training(network_of(CONFIG), CpuBackend(), [one]) for one in (example, shuffled))
    assert first.any()
    assert (first == second).all()


def test_x_is_a_real_axis():
    config = """
        input-node name=input dim=3
        component name=layer type=TdnnComponent input-dim=3 output-dim=4 time-offsets=0,1
        component-node name=layer component=layer input=input
        output-node name=output input=layer objective=quadratic"""
    example = random_example(network_of(config), np.random.default_rng(0), sequences=3)
    along_x = Example([ExampleIo(io.name, io.indexes[:, ::-1], io.features) for io in example.io])
    first, second = (change_from_training(network_of(config), CpuBackend(), [one]) for one in (example, along_x))
    assert relative_error(second, first) < 1e-4


def test_a_frozen_component_keeps_its_parameters_and_passes_gradients():
    network = network_of(
        CONFIG.replace("name=linear type=TdnnComponent", "name=linear type=TdnnComponent learning-rate=0")
    )
    before = {name: network.components[name].weights.copy() for name in ("cnn", "linear")}
    change_from_training(network, CpuBackend(), [random_example(network, np.random.default_rng(0))])
    assert [(network.components[name].weights == old).all() for name, old in before.items()] == [False, True]


@pytest.mark.parametrize("fill", [0, 1, 1e6])
def test_constant_features_train(fill):
    network = network_of(CONFIG)
    example = random_example(network, np.random.default_rng(0))
    example.io[0].features[:] = fill
    change = change_from_training(network, CpuBackend(), [example] * 12)
    assert np.isfinite(change).all()
    assert change.any()


def test_an_infinite_change_is_skipped():
    config = """
        input-node name=input dim=2
        component name=layer type=AffineComponent input-dim=2 output-dim=2 param-stddev=0 learning-rate=1
        component-node name=layer component=layer input=input
        output-node name=output input=layer"""
    network = network_of(config)
    example = random_example(network, np.random.default_rng(0))
    example.io[0].features[:] = 1e30
    assert not change_from_training(network, CpuBackend(), [example]).any()


def test_momentum_and_backstitch_exclude_each_other():
    with pytest.raises(NnetError, match="momentum cannot be combined"):
        Trainer(network_of(CONFIG), CpuBackend(), TrainingOptions(momentum=0.5, backstitch_training_scale=1))
