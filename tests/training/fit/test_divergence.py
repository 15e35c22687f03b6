"""Steps that diverge are left out, and a run that keeps diverging stops."""

import numpy as np
import pytest

from nnet.model.files import read_model
from nnet.training.fit.folder import read_checkpoint
from tests.cli.outcomes import the_error
from tests.random_data import parameters_of, succeed
from tests.training.fit.runs import CONFIG, before_each_step, metrics_of, write_inputs

# Without the tanh, a large input reaches batch norm, whose variance overflows while the objective stays finite.
UNBOUNDED = CONFIG.replace("type=TanhComponent dim=5 self-repair-scale=0.001", "type=NoOpComponent dim=5")
QUADRATIC = """
input-node name=input dim=3
component name=affine type=AffineComponent input-dim=3 output-dim=2
component-node name=affine component=affine input=input
output-node name=output input=affine objective=quadratic
"""
FLAGS = ("--minibatch-size=2", "--shuffle=false", "--momentum=0.5", "--use-gpu=no")


@pytest.mark.parametrize(
    ("config", "factor"), [(CONFIG, np.nan), (UNBOUNDED, 1e22), (QUADRATIC, 1e10), (QUADRATIC, 1e30)], ids=range(4)
)
def test_a_diverging_step_changes_nothing(tmp_path, capfd, config, factor):
    states = {}
    with before_each_step(lambda trainer, number: states.update({number: trainer.snapshot()})):
        succeed("fit", *FLAGS, "--num-epochs=1", *write_inputs(tmp_path, config, {11: factor}), tmp_path / "run")
    assert [line["step"] for line in metrics_of(tmp_path / "run", "skip")] == [6]
    log = capfd.readouterr().err
    assert log.count("Skipped step 6") == 1
    assert "egs: example 12" in log
    assert states[5].keys() == states[6].keys()
    for key, before in states[5].items():
        np.testing.assert_array_equal(states[6][key], before, key)
    assert any((states[7][key] != before).any() for key, before in states[6].items())
    for component in read_model(str(tmp_path / "run/final.raw")).network.components.values():
        assert all(np.isfinite(value).all() for value in vars(component).values() if isinstance(value, np.ndarray))


def test_the_first_step_may_diverge(tmp_path):
    succeed("fit", *FLAGS, "--num-epochs=2", *write_inputs(tmp_path, UNBOUNDED, {0: 1e30}), tmp_path / "run")
    assert [line["step"] for line in metrics_of(tmp_path / "run", "skip")] == [1, 12]
    assert np.isfinite(parameters_of(tmp_path / "run/final.raw")).all()


def test_a_run_that_keeps_diverging_stops_with_its_last_good_model(tmp_path, capfd):
    model, egs = write_inputs(tmp_path, QUADRATIC)
    arguments = ["fit", *FLAGS, "--max-param-change=0", "--initial-learning-rate=3", model, egs, tmp_path / "run"]
    error, kept = the_error(capfd, *arguments), tmp_path / "run/last-good.raw"
    assert "keeps diverging in epoch 2" in error
    assert str(kept) in error
    assert np.abs(parameters_of(kept)).max() < 10
    assert not (tmp_path / "run/final.raw").exists()
    assert all(np.isfinite(own).all() for own in read_checkpoint(f"{tmp_path}/run/checkpoint.npz").arrays.values())
    before = kept.read_bytes()
    assert the_error(capfd, *arguments) == error
    assert kept.read_bytes() == before


def test_a_run_with_no_good_step_fails(tmp_path, capfd):
    inputs = write_inputs(tmp_path, spoil={0: np.inf}, count=2)
    assert "holds a NaN or an infinity" in the_error(capfd, "fit", "--num-epochs=2", *inputs, tmp_path / "run")
