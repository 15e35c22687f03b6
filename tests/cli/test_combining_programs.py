"""nnet-average, nnet-combine and nnet-show-progress."""

import re

import numpy as np
import pytest

from nnet.model.files import read_model, write_network
from tests.cli.outcomes import assert_same_words, messages, the_error, written
from tests.model.kaldi_models import FIXTURES as MODELS
from tests.model.kaldi_models import every_example_config, train_in_kaldi
from tests.random_data import network_of, parameters_of, random_example, succeed, write_examples
from tests.recurrent_networks import random_recurrent_network
from tests.training.small_network import FIXTURES

FIRST, SECOND, EGS = FIXTURES / "0.raw", FIXTURES / "1.raw", f"ark:{FIXTURES / 'egs'}"
# Kaldi rounds a ClipGradientComponent's counts down after each model, and we do so at the end.
WHOLE_COUNTS = re.compile(rb"<NumElementsClipped> (\d+) <NumElementsProcessed> (\d+) <NumSelfRepaired>")
PROGRESS = "Overall|At position|Total objf|By segment|Parameter diff|Norms of|Relative param"


def assert_same_log(ours, theirs, pattern, **tolerances):
    assert_same_words(*("\n".join(messages(log, pattern)) for log in (ours, theirs)), **tolerances)


@pytest.fixture(scope="module")
def every_component(kaldi, tmp_path_factory):
    """Three models: one untrained, so with no statistics, and two trained for different times."""
    paths = [tmp_path_factory.mktemp("every") / "model" for _ in range(3)]
    write_network(network_of(every_example_config()), str(paths[0]))
    for steps, source, target in zip((3, 6), paths, paths[1:], strict=False):
        train_in_kaldi(kaldi, source, target, steps)
    return paths


@pytest.fixture(scope="module")
def iterations(kaldi, tmp_path_factory):
    """Latest first. The latest has been disturbed, so an average of some of them is best."""
    folder = tmp_path_factory.mktemp("iterations")
    paths = [FIRST]
    for number in range(4):
        paths.insert(0, folder / f"{number}.raw")
        kaldi("nnet3-train", "--use-gpu=no", paths[1], EGS, paths[0])
    network = read_model(str(paths[0])).network
    weights = network.components["top"].weights
    weights += np.random.default_rng(0).normal(0, 0.05, weights.shape)
    write_network(network, str(paths[0]))
    return paths


@pytest.mark.parametrize(("order", "weights"), [([0, 1, 2], ""), ([2, 1, 0], "3:2:0.5"), ([1, 2], "0:1"), ([2], "")])
def test_every_component_is_averaged_as_in_kaldi(kaldi, every_component, tmp_path, order, weights):
    arguments = ["--binary=false", f"--weights={weights}", "--num-threads=1", *(every_component[at] for at in order)]
    models = (written(tmp_path, "average", *arguments), kaldi("nnet3-average", *arguments, "-").stdout)
    assert_same_words(*(WHOLE_COUNTS.sub(b"", model) for model in models), rtol=1e-5)
    counts = (np.array(WHOLE_COUNTS.findall(model), int) for model in models)
    np.testing.assert_allclose(*counts, atol=len(order) - 1)


def test_batch_norm_statistics_are_pooled(tmp_path):
    for number, (count, mean, variance) in enumerate([(10.0, 1, 2), (30.0, 5, 6)]):
        network = read_model(str(FIRST)).network
        norm = network.components["norm"]
        norm.count, norm.stats_mean[:], norm.stats_var[:] = count, mean, variance
        write_network(network, str(tmp_path / str(number)))
    written(tmp_path, "average", tmp_path / "0", tmp_path / "1")
    norm = read_model(str(tmp_path / "out")).network.components["norm"]
    np.testing.assert_allclose([norm.count, norm.stats_mean[0], norm.stats_var[0]], [20, 4, 8], rtol=1e-6)


def test_weights_are_normalised(tmp_path, capfd):
    written(tmp_path, "average", "--weights=1:3", FIRST, SECOND)
    expected = 0.25 * parameters_of(FIRST) + 0.75 * parameters_of(SECOND)
    np.testing.assert_allclose(parameters_of(tmp_path / "out"), expected, atol=1e-6)
    assert "sum was 4" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["average", "--weights=1", FIRST, SECOND], "1 weights for 2 models"),
        (["average", "--weights=1:-1", FIRST, SECOND], "their sum is 0"),
        (["average", "--weights=1:x", FIRST, SECOND], "--weights"),
        (["average", FIRST, MODELS / "hmm.mdl"], "hmm.mdl: it has 0 components, but the first model has 10"),
        (["combine", FIRST, MODELS / "hmm.mdl", EGS], "hmm.mdl: it has 0 components"),
        (["combine", FIRST, "ark:/dev/null"], "there are no examples"),
        (["combine", MODELS / "hmm.mdl", EGS], "the example has dimension"),
    ],
)
def test_bad_input_keeps_the_output(tmp_path, capfd, arguments, message):
    (tmp_path / "out").write_text("precious")
    assert message in the_error(capfd, *arguments, tmp_path / "out")
    assert (tmp_path / "out").read_text() == "precious"


def test_statistics_of_another_size_are_not_averaged(tmp_path, capfd):
    (tmp_path / "config").write_text("component name=norm type=BatchNormComponent dim=24 block-dim=12")
    written(tmp_path, "init", SECOND, tmp_path / "config")
    error = the_error(capfd, "average", FIRST, tmp_path / "out", tmp_path / "mean")
    assert "component 'norm': its stats_mean has 12 elements" in error


def test_components_of_another_type_are_not_averaged(tmp_path, capfd):
    written(tmp_path, "copy", "--edits=convert-to-fixed-affine", SECOND)
    assert "component 'top' is a FixedAffine" in the_error(capfd, "average", FIRST, tmp_path / "out", tmp_path / "mean")


@pytest.mark.parametrize(
    "option", ["--dropout-test-mode=false", "--max-objective-evaluations=2", "--batchnorm-test-mode"]
)
def test_combination_is_kaldis(kaldi, iterations, tmp_path, capfd, option):
    arguments = [option, "--use-gpu=no", *iterations, EGS]
    log = kaldi("nnet3-combine", *arguments, tmp_path / "kaldi").stderr
    written(tmp_path, "combine", *arguments)
    assert_same_log(capfd.readouterr().err, log, "Read|objective function|Combining|Recomputing|Overall|Done")
    ours, theirs = (read_model(str(tmp_path / name)).network for name in ("out", "kaldi"))
    np.testing.assert_allclose(parameters_of(ours), parameters_of(theirs), atol=1e-6)
    for name in ("cnn.norm", "norm"):
        for field in ("count", "stats_mean", "stats_var"):
            np.testing.assert_allclose(*(getattr(own.components[name], field) for own in (ours, theirs)), 1e-4, 1e-6)


def test_progress_is_kaldis(kaldi, capfd):
    arguments = ["--verbose=1", "--num-segments=2", "--use-gpu=no", FIRST, SECOND, EGS]
    succeed("show-progress", *arguments)
    assert_same_log(
        capfd.readouterr().err, kaldi("nnet3-show-progress", *arguments).stderr, PROGRESS, rtol=1e-3, atol=1e-5
    )


@pytest.mark.parametrize("seed", range(3))
def test_recurrent_networks_progress_and_combine_as_in_kaldi(kaldi, tmp_path, capfd, seed):
    network = network_of(random_recurrent_network(seed, deterministic=True, second_output=seed % 2).config, seed)
    old, new, random = tmp_path / "old", tmp_path / "new", np.random.default_rng(seed)
    write_network(network, str(old))
    egs = write_examples(tmp_path / "egs", [random_example(network, random) for _ in range(2)])
    kaldi("nnet3-train", "--use-gpu=no", old, egs, new)
    arguments = [
        "--use-gpu=no",
        "--compute-accuracy=false",
        *["--optimization.min-deriv-time=1"] * (seed % 2),
        old,
        new,
        egs,
    ]
    succeed("show-progress", *arguments)
    log = kaldi("nnet3-show-progress", *arguments).stderr
    assert_same_log(capfd.readouterr().err, log, "At position|Total objf", rtol=2e-3, atol=1e-5)
    written(tmp_path, "combine", "--use-gpu=no", old, new, egs)
    log = kaldi("nnet3-combine", "--use-gpu=no", old, new, egs, "-").stderr
    assert_same_log(capfd.readouterr().err, log, "Combining")


def test_the_progress_of_a_composite_is_that_of_its_members(kaldi, tmp_path, capfd):
    layer = "type=AffineComponent input-dim=3 output-dim=3"
    config = f"""input-node name=input dim=3
    component name=c type=CompositeComponent num-components=2 component1='{layer}' component2='{layer}'
    component-node name=c component=c input=input
    output-node name=output input=c objective=quadratic"""
    for seed in range(2):
        write_network(network := network_of(config, seed), str(tmp_path / str(seed)))
    egs = write_examples(tmp_path / "egs", [random_example(network, np.random.default_rng(0))])
    arguments = [tmp_path / "0", tmp_path / "1", egs]
    succeed("show-progress", *arguments)
    assert_same_log(capfd.readouterr().err, kaldi("nnet3-show-progress", *arguments).stderr, PROGRESS)


def test_every_components_progress_is_kaldis(kaldi, every_component, capfd):
    succeed("show-progress", *every_component[1:])
    assert_same_log(capfd.readouterr().err, kaldi("nnet3-show-progress", *every_component[1:]).stderr, PROGRESS)


def test_the_difference_is_described_as_in_kaldi(kaldi, iterations, capfd):
    arguments = ["--verbose=2", iterations[1], iterations[0]]
    succeed("show-progress", *arguments)
    logs = (capfd.readouterr().err, kaldi("nnet3-show-progress", *arguments).stderr.decode())
    ours, theirs = ([line for line in log.splitlines() if "linear-params" in line] for log in logs)
    assert_same_words("\n".join(ours), "\n".join(theirs), rtol=0.02, atol=1e-4)


def test_the_changes_add_up_to_the_change_in_the_objective(capfd):
    succeed("show-progress", "--num-segments=3", FIRST, SECOND, EGS)
    for model in (FIRST, SECOND):
        succeed("compute-prob", "--batchnorm-test-mode=false", model, EGS)
    log = capfd.readouterr().err
    before, after = (float(line.split()[5]) for line in messages(log, "Overall log-likelihood")[-2:])
    changes = [float(word.split(":")[1]) for word in messages(log, "Total objf")[0].split() if ":" in word]
    assert sum(changes) == pytest.approx(after - before, rel=0.02)


def test_models_of_different_sizes_only_get_a_warning(capfd):
    succeed("show-progress", FIRST, MODELS / "hmm.mdl")
    assert "Parameter-dim mismatch, cannot show progress." in capfd.readouterr().err
