"""Every registered component type, on the examples that it declares."""

import numpy as np
import pytest

from nnet.backends.reference import ReferenceBackend
from nnet.components.normalization import BatchNormComponent
from nnet.components.registry import COMPONENT_TYPES
from nnet.components.scope import TEST_MODE
from nnet.model.files import read_model, write_network
from nnet.model.network import with_members
from tests.components.derivatives import TRAINING, check_finite_differences, compile_with_gradients, live_units
from tests.components.test_formats import read, written
from tests.every_backend import BACKENDS, make_backend
from tests.model.kaldi_models import (
    FIXTURES,
    assert_same_info,
    every_example_config,
    example_config,
    our_copy,
    picks_frames,
    single_component,
)
from tests.random_data import (
    network_of,
    random_example,
    read_matrices,
    relative_error,
    succeed,
    write_examples,
    write_table,
)
from tests.random_networks import KALDI_TYPES, example_lines


def examples_of(kind):
    return map(single_component, example_lines(kind))


def is_trained(kind):
    return any(component.num_parameters for component in examples_of(kind))


def reads_one_frame(kind):
    if any(getattr(component, "direction", 0) for component in examples_of(kind)):
        return False
    return all(component.time_offsets == (0,) and not picks_frames(component) for component in examples_of(kind))


TYPES, SHARED_TYPES = sorted(COMPONENT_TYPES), sorted(KALDI_TYPES)
every_type = pytest.mark.parametrize("kind", TYPES)
every_type_of_one_frame = pytest.mark.parametrize("kind", list(filter(reads_one_frame, TYPES)))
# The extensions are left out wherever Kaldi is the oracle.
every_kaldi_type = pytest.mark.parametrize("kind", SHARED_TYPES)
every_trained_kaldi_type = pytest.mark.parametrize("kind", list(filter(is_trained, SHARED_TYPES)))
every_kaldi_type_of_one_frame = pytest.mark.parametrize("kind", list(filter(reads_one_frame, SHARED_TYPES)))


def config_of(kind):
    return example_config(example_lines(kind))


def parts_of(network):
    """Every component and member, by name and position."""
    return {
        (name, position): part
        for name, component in network.components.items()
        for position, part in enumerate(with_members(component))
    }


def assert_same_output(*paths):
    (ours,), (theirs,) = (read_matrices(path).values() for path in paths)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_the_registry_has_all_of_kaldis_types():
    assert len(KALDI_TYPES) == 46
    assert KALDI_TYPES - COMPONENT_TYPES.keys() == set()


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
            if isinstance(value, np.ndarray):
                expected, is_random = getattr(theirs, name), not np.array_equal(value, getattr(reseeded, name))
                assert value.shape == expected.shape if is_random else np.array_equal(value, expected), (ours, name)
                setattr(theirs, name, value)
    for name, ours in networks[0].components.items():
        assert written(ours, True) == written(networks[2].components[name], True)


def check_forward_pass(kaldi, tmp_path, config):
    model, random = tmp_path / "model", np.random.default_rng(0)
    write_network(network_of(config, statistics=True), str(model))
    features = write_table(tmp_path / "features", [random.standard_normal((23, 24), np.float32)])
    kaldi("nnet3-compute", "--use-gpu=no", model, features, f"ark:{tmp_path}/theirs")
    succeed("compute", "--use-gpu=no", model, features, f"ark:{tmp_path}/ours")
    assert_same_output(tmp_path / "ours", tmp_path / "theirs")


@every_kaldi_type
def test_the_forward_pass_is_kaldis(kaldi, tmp_path, kind):
    check_forward_pass(kaldi, tmp_path, config_of(kind))


@every_kaldi_type_of_one_frame
def test_the_forward_pass_in_a_recurrence_is_kaldis(kaldi, tmp_path, kind):
    check_forward_pass(kaldi, tmp_path, example_config(example_lines(kind), recurrent=True))


def test_the_stored_model_has_every_type_and_gives_kaldis_output(tmp_path):
    model = FIXTURES / "trained.raw"
    stored = {type(component).__name__ for component in read_model(str(model)).network.components.values()}
    assert stored >= KALDI_TYPES
    succeed("compute", "--use-gpu=no", model, f"ark:{FIXTURES}/features.ark", f"ark:{tmp_path}/ours")
    assert_same_output(tmp_path / "ours", FIXTURES / "trained-output.ark")


def check_training(kaldi, folder, network, steps):
    """Natural gradient is on. Masks and the orthonormal constraint, which are random, are off."""
    for part in parts_of(network).values():
        if hasattr(part, "test_mode") and not isinstance(part, BatchNormComponent):
            part.test_mode = True
        if hasattr(part, "orthonormal_constraint"):
            part.orthonormal_constraint = 0.0
    write_network(network, str(folder / "start"))
    random = np.random.default_rng(0)
    egs = write_examples(folder / "egs", [random_example(network, random, frames=range(13)) for _ in range(steps)])
    arguments = ["--use-gpu=no", "--max-param-change=0", folder / "start", egs]
    kaldi("nnet3-train", *arguments, folder / "theirs")
    succeed("train", *arguments, folder / "ours")
    ours, theirs = (parts_of(read_model(str(folder / name)).network) for name in ("ours", "theirs"))
    for key, part in parts_of(network).items():
        for name, start in part.parameters().items():
            change, expected = (getattr(parts[key], name) - start for parts in (ours, theirs))
            # Where an input has no derivative, Kaldi passes back whatever was in memory.
            units = live_units(change) if key[0].startswith("before") else slice(None)
            limit = 1e-3 * np.linalg.norm(expected[units]) + steps * np.linalg.norm(np.spacing(start))
            assert np.linalg.norm((change - expected)[units]) <= limit, (key, name)


@every_kaldi_type
def test_a_training_step_is_kaldis(kaldi, tmp_path, kind):
    check_training(kaldi, tmp_path, network_of(config_of(kind)), steps=1)


@every_trained_kaldi_type
def test_natural_gradient_follows_kaldis_past_its_eager_updates(kaldi, tmp_path, kind):
    network = network_of(config_of(kind))
    for (name, _), part in parts_of(network).items():
        if name.startswith("before"):
            part.learning_rate = 0.0
        if hasattr(part, "rank_in"):
            part.rank_in = min(part.rank_in, 2)  # with a rank above the number of rows, rounding decides the result
    check_training(kaldi, tmp_path, network, steps=16)


@every_type
@pytest.mark.parametrize("mode", [TRAINING, TEST_MODE._replace(training=True)], ids=["training", "test-mode"])
def test_finite_differences(kind, mode):
    for line in example_lines(kind):
        component = single_component(line)
        scale = getattr(component, "backprop_scale", 1)
        checked = check_finite_differences(example_config([line]), mode, "before0", scale)
        assert checked or not component.time_offsets


@every_type_of_one_frame
def test_finite_differences_in_a_recurrence(kind):
    """On the plainest example, since some options make the gradient differ from the derivative."""
    config = example_config(example_lines(kind)[:1], recurrent=True)
    assert check_finite_differences(config, TEST_MODE._replace(training=True))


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
