"""nnet-info --check."""

import numpy as np
import pytest

from nnet.cli.main import run
from nnet.model.files import read_model, write_model
from tests.model.inspection.views import described, view
from tests.model.kaldi_models import FIXTURES, example_config, train_in_kaldi
from tests.random_data import network_of, random_example, succeed, write_examples

STUCK = {
    "RectifiedLinearComponent dim=6": [("dead", "", [1]), ("saturated", "", [2])],
    "SigmoidComponent dim=6": [("saturated", "", [1, 2])],
    "TanhComponent dim=6": [("saturated", "", [1, 2])],
    "LstmNonlinearityComponent cell-dim=4 param-stddev=0": [("saturated", "i_t_sigmoid", [1, 2])],
}


def stuck_network(options, units=(1, 2)):
    network = network_of(example_config([f"type={options}"]))
    before = network.components["before0"]
    before.bias[:] = 0
    before.weights -= before.weights.mean(axis=1, keepdims=True)
    before.bias[list(units)] = -30, 30
    return network


def trained(folder, network):
    view(folder, network)
    examples = [random_example(network, np.random.default_rng(seed), 4, range(20)) for seed in range(2)]
    succeed("train", folder / "viewed.raw", write_examples(folder / "egs", examples), folder / "1.raw")
    return read_model(str(folder / "1.raw")).network


def findings(folder, network, status, *flags):
    found = described(folder, network, "--check", *flags, status=status)["findings"]
    return [(own["kind"], own["part"], own["units"]) for own in found]


@pytest.mark.parametrize("options", STUCK)
def test_stuck_units_are_found_after_training(tmp_path, options):
    assert findings(tmp_path, trained(tmp_path, stuck_network(options)), 2) == STUCK[options]


def test_stuck_units_of_a_gru(tmp_path):
    network = stuck_network("OutputGruNonlinearityComponent cell-dim=4 param-stddev=0", units=(4, 7))
    assert findings(tmp_path, trained(tmp_path, network), 2) == [("saturated", "", [0, 3])]


@pytest.mark.parametrize("options", STUCK)
def test_kaldis_statistics_give_the_same_findings(tmp_path, kaldi, options):
    view(tmp_path, stuck_network(options))
    train_in_kaldi(kaldi, tmp_path / "viewed.raw", tmp_path / "1.raw", steps=12, context=0)
    assert findings(tmp_path, read_model(str(tmp_path / "1.raw")).network, 2) == STUCK[options]


def relu_with(slopes, options=""):
    network = network_of(example_config([f"type=RectifiedLinearComponent dim={len(slopes)} {options}"]))
    relu = network.components["tested0"]
    relu.count, relu.value_avg, relu.deriv_avg = 1000.0, np.ones(len(slopes)), np.array(slopes)
    return network


def test_a_few_quiet_units_are_only_a_note(tmp_path):
    network = relu_with([0.5] * 39 + [0.005])
    assert view(tmp_path, network, "--check").splitlines() == [
        "note: tested0: 1 of 40 units are dead (on in under 1% of frames): 39",
        "Errors: 0. Warnings: 0. Notes: 1. Units checked: 40.",
    ]
    assert findings(tmp_path, network, 0, "--unit-threshold=0.001") == []
    assert findings(tmp_path, relu_with([0.5] * 39 + [0]), 2) == [("dead", "", [39])]
    assert findings(tmp_path, relu_with([0.5] * 38 + [0.005] * 2), 2) == [("dead", "", [38, 39])]


def test_a_filter_is_dead_only_if_it_is_so_at_all_heights(tmp_path):
    assert findings(tmp_path, relu_with([0, 0, 0.5, 0], "block-dim=2"), 2) == [("dead", "", [1])]


def test_a_new_model_has_no_dead_units_but_lacks_statistics(tmp_path):
    network = network_of(example_config(["type=RectifiedLinearComponent dim=4", "type=BatchNormComponent dim=4"]))
    assert view(tmp_path, network, "--check", status=3).splitlines() == [
        "error: tested1: batch norm has no statistics, which inference needs",
        "Errors: 1. Warnings: 0. Notes: 0. Units checked: 0. Nonlinearities with no statistics to check: 1.",
    ]
    assert len(described(tmp_path, network)["findings"]) == 1
    assert "Errors: 0" in view(tmp_path, trained(tmp_path, stuck_network("BatchNormComponent dim=4")), "--check")


@pytest.mark.parametrize(("forward", "status"), [("true", 3), ("false", 0)])
def test_a_member_needs_statistics_only_if_it_is_on(tmp_path, forward, status):
    chain = f"type=CompositeComponent num-components=1 component1='type=BatchNormComponent dim=4 forward={forward}'"
    assert ("tested0/1" in view(tmp_path, example_config([chain]), "--check", status=status)) == bool(status)


@pytest.mark.parametrize(
    ("options", "array"),
    [
        ("AffineComponent input-dim=3 output-dim=2", "bias"),
        ("FixedAffineComponent input-dim=3 output-dim=2", "weights"),
        ("BatchNormComponent dim=3", "stats_var"),
    ],
)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_values_that_are_not_finite(tmp_path, options, array, value):
    network = network_of(example_config([f"type={options}"]), statistics=True)
    getattr(network.components["tested0"], array).flat[1] = value
    assert findings(tmp_path, network, 3) == [("non-finite", array, [])]


def test_priors_that_are_not_finite_and_a_file_that_is_missing(tmp_path, capfd):
    model = read_model(str(FIXTURES / "hmm.mdl"))
    write_model(model._replace(priors=np.full(model.network.dim("output"), np.nan)), str(tmp_path / "0.mdl"))
    assert run(["info", "--check", str(tmp_path / "0.mdl")]) == 3
    assert "error: priors: " in capfd.readouterr().out
    assert run(["info", "--check", str(tmp_path / "none")]) == 1
