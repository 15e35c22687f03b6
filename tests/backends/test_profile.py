"""--profile."""

import re

import numpy as np
import pytest

from nnet.backends.base import Backend
from nnet.backends.profile import Profile
from nnet.model.files import write_network
from nnet.training.trainer import Trainer, TrainingOptions
from tests.every_backend import BACKENDS, make_backend
from tests.random_data import network_of, parameters_of, random_example, succeed, write_examples, write_table

CONFIG = """
input-node name=input dim=3
component name=cell type=NaturalGradientAffineComponent input-dim=7 output-dim=4
component name=squash type=TanhComponent dim=4
component name=top type=CompositeComponent num-components=2 \
    component1='type=AffineComponent input-dim=4 output-dim=5' component2='type=LogSoftmaxComponent dim=5'
component-node name=cell component=cell input=Append(input, IfDefined(Offset(squash, -1)))
component-node name=squash component=squash input=cell
component-node name=top component=top input=squash
output-node name=output input=top
"""


@pytest.mark.parametrize("name", BACKENDS)
def test_it_counts_passes_and_changes_no_result(monkeypatch, name):
    results = []
    for profile in (None, Profile()):
        monkeypatch.setattr(Backend, "profile", profile)
        network, random = network_of(CONFIG), np.random.default_rng(0)
        trainer = Trainer(network, make_backend(name), TrainingOptions())
        for _ in range(3):
            trainer.train(random_example(network, random, frames=range(3)))
        trainer.save()
        results.append(parameters_of(network))
    np.testing.assert_array_equal(*results)
    for phase in ("forward", "backward"):
        counted = {layers: count for (layers, own), count in profile.passes.items() if own == phase}
        assert set().union(*counted) >= {"cell", "squash", "top/1", "top/2"}
        assert set(counted.values()) == {3}
        assert all(profile.seconds[layers, phase] > 0 for layers in counted)
    assert {"cell", "top/1"} <= set().union(*(layers for layers, phase in profile.passes if phase == "update"))


@pytest.mark.parametrize(("program", "row"), [("train", r"2 +2 +[\d.]+ +[\d.]+ +[\d.]+"), ("compute", r"1 +- +[\d.]+")])
def test_programs_log_a_table(capfd, tmp_path, program, row):
    network, random = network_of(CONFIG), np.random.default_rng(0)
    write_network(network, str(tmp_path / "model"))
    if program == "train":
        data = write_examples(tmp_path / "egs", [random_example(network, random) for _ in range(2)])
        output = tmp_path / "out"
    else:
        data = write_table(tmp_path / "features", [random.standard_normal((9, 3), np.float32)])
        output = f"ark:{tmp_path}/out"
    results = []
    for profile in ("true", "false"):
        succeed(program, "--use-gpu=no", f"--profile={profile}", tmp_path / "model", data, output)
        results.append(((tmp_path / "out").read_bytes(), capfd.readouterr().err))
    (profiled, log), (plain, quiet_log) = results
    assert profiled == plain
    assert re.search(rf"^top/1 +{row} ", log, re.MULTILINE)
    assert re.search(r"^Total .* 100\.0%$", log, re.MULTILINE)
    assert "Total" not in quiet_log
    assert Backend.profile is None
