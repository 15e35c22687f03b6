"""Every registered component type, on the examples that it declares."""

import numpy as np
import pytest

from nnet.backends.reference import ReferenceBackend
from nnet.components.normalization import BatchNormComponent
from nnet.components.registry import COMPONENT_TYPES
from nnet.components.scope import TEST_MODE
from nnet.model.files import read_model, write_network
from nnet.model.network import with_members
from tests.components.derivatives import TRAINING, check_finite_differences, compile_with_gradients
from tests.components.test_formats import read, written
from tests.every_backend import BACKENDS, make_backend
from tests.model.kaldi_models import assert_same_info, every_example_config, example_config, our_copy, single_component
from tests.random_data import (
    network_of,
    random_example,
    read_matrices,
    relative_error,
    succeed,
    write_examples,
    write_table,
)
from tests.random_networks import example_lines

KALDI_FACTORY = """
Affine BackpropTruncation BatchNorm BlockAffine ClipGradient Composite Constant ConstantFunction Convolution Distribute
Dropout DropoutMask ElementwiseProduct FixedAffine FixedBias FixedScale GeneralDropout GruNonlinearity Linear LogSoftmax
LstmNonlinearity Maxpooling NaturalGradientAffine NaturalGradientPerElementScale NaturalGradientRepeatedAffine NoOp
Normalize OutputGruNonlinearity PerElementOffset PerElementScale Permute Pnorm RectifiedLinear RepeatedAffine
RestrictedAttention ScaleAndOffset Sigmoid Softmax SpecAugmentTimeMask StatisticsExtraction StatisticsPooling SumBlock
SumGroup Tanh Tdnn TimeHeightConvolution
"""

every_type = pytest.mark.parametrize("kind", sorted(COMPONENT_TYPES))


def config_of(kind):
    return example_config(example_lines(kind))


def parts_of(network):
    """Every component and member, by name and position."""
    return {
        (name, position): part
        for name, component in network.components.items()
        for position, part in enumerate(with_members(component))
    }


def test_the_registry_has_all_of_kaldis_types():
    expected = {f"{name}Component" for name in KALDI_FACTORY.split()}
    assert len(expected) == 46
    assert expected - COMPONENT_TYPES.keys() == set()


@every_type
def test_it_has_examples_of_its_own(kind):
    assert vars(COMPONENT_TYPES[kind]).get("examples")


@every_type
def test_round_trip(kind):
    for line in example_lines(kind):
        component = single_component(line)
        for binary in (True, False):
            copy = read(written(component, binary), binary)
            assert vars(copy).keys() == vars(component).keys()
            assert written(copy, binary) == written(component, binary)
            assert all(array.flags.writeable and array.dtype == np.float32 for array in copy.parameters().values())


def test_files_and_info_lines_are_kaldis(kaldi, tmp_path):
    kaldi("nnet3-init", "-", tmp_path / "theirs", stdin=every_example_config())
    write_network(network_of(every_example_config()), str(tmp_path / "ours"), binary=False)
    for model in (tmp_path / "theirs", tmp_path / "ours"):
        for binary in (False, True):
            expected = kaldi("nnet3-copy", f"--binary={str(binary).lower()}", model, "-").stdout
            assert our_copy(model, tmp_path / "copy", binary).splitlines() == expected.splitlines()
        assert_same_info(model, kaldi("nnet3-info", model).stdout.decode())


def test_options_and_their_defaults_are_kaldis(kaldi, tmp_path):
    """An array that changes with the seed is random, so only its shape is compared."""
    config = every_example_config()
    kaldi("nnet3-init", "-", tmp_path / "theirs", stdin=config)
    networks = network_of(config, seed=0), network_of(config, seed=1), read_model(str(tmp_path / "theirs")).network
    for ours, reseeded, theirs in zip(*(parts_of(network).values() for network in networks), strict=True):
        for name, value in vars(ours).items():
            if isinstance(value, np.ndarray) and not np.array_equal(value, getattr(reseeded, name)):
                assert value.shape == getattr(theirs, name).shape
                setattr(theirs, name, value)

    for name, ours in networks[0].components.items():
        assert written(ours, True) == written(networks[2].components[name], True)


@every_type
def test_the_forward_pass_is_kaldis(kaldi, tmp_path, kind):
    model, random = tmp_path / "model", np.random.default_rng(0)
    write_network(network_of(config_of(kind), statistics=True), str(model))
    features = write_table(tmp_path / "features", [random.standard_normal((23, 3), np.float32)])
    kaldi("nnet3-compute", "--use-gpu=no", model, features, f"ark:{tmp_path}/theirs")
    succeed("compute", "--use-gpu=no", model, features, f"ark:{tmp_path}/ours")
    (ours,), (theirs,) = (read_matrices(tmp_path / name).values() for name in ("ours", "theirs"))
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@every_type
@pytest.mark.parametrize("steps", [1, 3])
def test_training_is_kaldis(kaldi, tmp_path, kind, steps):
    """Natural gradient is on. Masks and the orthonormal constraint, which are random, are off."""
    network, random = network_of(config_of(kind)), np.random.default_rng(0)
    for part in parts_of(network).values():
        if hasattr(part, "test_mode") and not isinstance(part, BatchNormComponent):
            part.test_mode = True
        if hasattr(part, "orthonormal_constraint"):
            part.orthonormal_constraint = 0.0
    write_network(network, str(tmp_path / "start"))
    egs = write_examples(tmp_path / "egs", [random_example(network, random, frames=range(13)) for _ in range(steps)])
    kaldi("nnet3-train", "--use-gpu=no", tmp_path / "start", egs, tmp_path / "theirs")
    succeed("train", "--use-gpu=no", tmp_path / "start", egs, tmp_path / "ours")
    ours, theirs = (parts_of(read_model(str(tmp_path / name)).network) for name in ("ours", "theirs"))
    for key, part in parts_of(network).items():
        for name, start in part.parameters().items():
            change, expected = (getattr(parts[key], name) - start for parts in (ours, theirs))
            rounding = steps * np.linalg.norm(np.spacing(start))
            assert np.linalg.norm(change - expected) <= 1e-3 * np.linalg.norm(expected) + rounding, (key, name)


@every_type
@pytest.mark.parametrize("mode", [TRAINING, TEST_MODE._replace(training=True)], ids=["training", "test-mode"])
def test_finite_differences(kind, mode):
    for line in example_lines(kind):
        component = single_component(line)
        scale = getattr(component, "backprop_scale", 1)
        checked = check_finite_differences(example_config([line]), mode, "before0", scale)
        assert checked or not component.time_offsets


@every_type
@pytest.mark.parametrize("name", BACKENDS[1:])
def test_backends_agree(kind, name):
    results = []
    for backend in (make_backend(name), ReferenceBackend()):
        program, _, output, gradients = compile_with_gradients(config_of(kind), backend)
        backend.run(program)
        results.append([backend.read(output), np.hstack([1, *(backend.read(g).ravel() for g in gradients.values())])])
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual, expected) < 2e-5
