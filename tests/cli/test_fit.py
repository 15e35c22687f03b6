"""What nnet-fit makes of a model and its data."""

import io
import re
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from nnet.data.examples import EXAMPLE
from nnet.io.codecs import INTEGER_VECTOR
from nnet.io.tables import read_table
from nnet.model.files import read_model, write_model, write_network
from nnet.training.fit.folder import read_checkpoint
from nnet.training.trainer import Trainer
from tests import chain_data
from tests.cli.outcomes import the_error
from tests.data.image_lists import write_images
from tests.random_data import network_of, parameters_of, read_matrices, relative_error, succeed, write_table
from tests.training.fit.runs import CONFIG, before_each_step, interrupt, metrics_of, results_of, write_inputs

MDL = Path(__file__).parents[1] / "fixtures" / "systems" / "nnet3.mdl"
CHAIN = chain_data.FIXTURES
PLAIN = """
input-node name=input dim=3
component name=affine type=NaturalGradientAffineComponent input-dim=3 output-dim=4 learning-rate-factor=2
component name=softmax type=LogSoftmaxComponent dim=4
component-node name=affine component=affine input=input
component-node name=softmax component=softmax input=affine
output-node name=output input=softmax
"""


@pytest.fixture
def aligned(tmp_path):
    """The arguments for a .mdl whose label is 1 where the first feature is above 0.5."""
    write_model(read_model(str(MDL))._replace(network=network_of(CONFIG)), str(tmp_path / "0.mdl"))
    random = np.random.default_rng(0)
    frames = [random.standard_normal((length, 3), np.float32) for length in (3, 190, 207)]
    labels = write_table(tmp_path / "ali", [(own[:, 0] > 0.5).astype(np.int32) for own in frames], INTEGER_VECTOR)
    features = write_table(tmp_path / "feats", frames)
    return [f"--alignments={labels}", "--minibatch-size=10", tmp_path / "0.mdl", features]


def overall(log, measure):
    return float(re.search(rf"Overall {measure} for 'output' is (\S+)", log)[1])


@pytest.mark.parametrize("flags", [[], ["--momentum=0.5"], ["--backstitch-training-scale=0.3"]])
def test_the_steps_are_those_of_nnet_train(tmp_path, flags):
    model, egs = write_inputs(tmp_path, PLAIN, count=24)
    rates = ["--initial-learning-rate=0.01", "--final-learning-rate=0.01", "--num-averaged-models=1"]
    succeed("fit", *flags, *rates, "--num-epochs=1", "--minibatch-size=2", "--shuffle=false", model, egs, tmp_path)
    succeed("copy", "--learning-rate=0.01", model, model)
    succeed("merge-egs", "--minibatch-size=2", egs, f"ark:{tmp_path}/merged")
    succeed("train", *flags, model, f"ark:{tmp_path}/merged", tmp_path / "1.raw")
    ours, theirs = (parameters_of(tmp_path / name) - parameters_of(model) for name in ("final.raw", "1.raw"))
    assert relative_error(ours, theirs) < 1e-4


def test_schedules_compile_nothing_and_no_frame_is_dropped(tmp_path, monkeypatch):
    compiled, compile_step = [], Trainer._compile
    monkeypatch.setattr(Trainer, "_compile", lambda *given: compiled.append(1) or compile_step(*given))
    model, egs = write_inputs(tmp_path, count=23, lengths=(4, 5))
    succeed("fit", "--minibatch-size=5", "--dropout-schedule=0,0.3,0.1", model, egs, tmp_path / "run")
    assert len(compiled) == 3  # one for each structure, and one for the first step
    weight = sum(own.io[1].features.values.sum() for _, own in read_table(egs, EXAMPLE))
    assert [line["frames"]["output"] for line in metrics_of(tmp_path / "run", "epoch")] == pytest.approx(
        [weight] * 10, 1e-4
    )
    final = read_model(str(tmp_path / "run/final.raw")).network.components
    assert (final["low.dropout"].dropout_proportion, final["top"].learning_rate) == pytest.approx((0.1, 0.0002))


def test_the_average_is_of_the_last_models(tmp_path):
    model, egs = write_inputs(tmp_path, PLAIN, count=20)
    flags = ["--minibatch-size=2", "--num-averaged-models=5", "--initial-learning-rate=1", "--final-learning-rate=1"]
    biases = {}
    with before_each_step(lambda own, step: biases.update({step: own.snapshot()["parameter:affine:bias"]})):
        succeed("fit", *flags, model, egs, tmp_path)
    biases[100] = read_checkpoint(f"{tmp_path}/checkpoint.npz").arrays["parameter:affine:bias"]
    assert metrics_of(tmp_path, "final")[0]["averaged_models"] == 5
    final = read_model(str(tmp_path / "final.raw")).network.components["affine"].bias
    np.testing.assert_allclose(final, np.mean([biases[step] for step in range(92, 101, 2)], 0), atol=1e-5)


def test_features_and_alignments_give_a_mdl_with_fresh_statistics_and_priors(tmp_path, aligned):
    succeed("fit", "--initial-learning-rate=0.02", f"--valid-egs={aligned[-1]}", *aligned, tmp_path / "run")
    (final,) = metrics_of(tmp_path / "run", "final")
    assert final["frames"] == {"output": 400}
    assert final["accuracy"]["output"] > 0.95
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == sorted(
        [".lock", "checkpoint-start.raw", "checkpoint.npz", "final.mdl", "metrics.jsonl", "metrics.svg"]
    )
    succeed("compute", "--apply-exp", tmp_path / "run/final.mdl", aligned[-1], f"ark:{tmp_path}/out")
    model = read_model(str(tmp_path / "run/final.mdl"))
    posteriors = np.concatenate(list(read_matrices(tmp_path / "out").values()))
    np.testing.assert_allclose(model.priors, posteriors.mean(0), atol=0.02)
    assert model.network.components["low.norm"].count == 6 * 9 * 8  # all the rows of an epoch


def test_validation_agrees_with_kaldi(tmp_path, kaldi):
    model, egs = write_inputs(tmp_path, count=23, lengths=(4, 5))
    succeed("fit", "--minibatch-size=5", "--num-epochs=2", f"--valid-egs={egs}", model, egs, tmp_path)
    log, (final,) = (
        kaldi("nnet3-compute-prob", tmp_path / "final.raw", egs).stderr.decode(),
        metrics_of(tmp_path, "final"),
    )
    assert final["objective"]["output"] == pytest.approx(overall(log, "log-likelihood"), 1e-4)
    assert final["accuracy"]["output"] == pytest.approx(overall(log, "accuracy"), 1e-4)


def test_a_chain_run_trains_the_xent_output_and_reports_the_final_models_objective(tmp_path, capfd):
    egs, den_fst = f"ark:{CHAIN}/constrained.cegs", CHAIN / "den.fst"
    succeed("fit", f"--den-fst={den_fst}", "--minibatch-size=3", f"--valid-egs={egs}", CHAIN / "0.raw", egs, tmp_path)
    first, *_, last = metrics_of(tmp_path, "valid")
    assert all(last["objective"][name] > first["objective"][name] for name in ("output", "output-xent"))
    assert last["frames"]["output"] == 8 * 6
    capfd.readouterr()
    succeed("chain-compute-prob", "--leaky-hmm-coefficient=0.1", tmp_path / "final.raw", den_fst, egs)
    expected = overall(capfd.readouterr().err, "log-probability")
    assert metrics_of(tmp_path, "final")[0]["objective"]["output"] == pytest.approx(expected, 1e-4)


def test_frozen_layers_stay_as_they_are_and_can_be_trained_later(tmp_path, aligned):
    *flags, model, features = aligned
    layers = []
    for number, pattern in enumerate(["", "low", ""]):
        succeed("fit", "--num-epochs=2", f"--freeze={pattern}", *flags, model, features, tmp_path / str(number))
        model = tmp_path / str(number) / "final.mdl"
        layers.append({name: own.info() for name, own in read_model(str(model)).network.components.items()})
    changed = [{name for name in old if old[name] != new[name]} for old, new in pairwise(layers)]
    assert changed == [{"top"}, {"low.affine", "low.tanh", "low.norm", "top"}]
    before = read_model(str(tmp_path / "0/final.mdl")).network.components
    during = read_checkpoint(str(tmp_path / "1/checkpoint.npz")).arrays
    np.testing.assert_array_equal(during["parameter:low.affine:weights"], before["low.affine"].weights)
    assert not any(key.startswith("statistic:low.norm") for key in during)


def test_an_image_list(tmp_path, capfd):
    _, images = write_images(tmp_path, count=4)
    write_network(network_of(PLAIN.replace("dim=3", "dim=12")), str(tmp_path / "0.raw"))
    flags = ["--images", "--mean=128", "--scale=0.01", "--initial-learning-rate=0.2", f"--valid-egs={images}"]
    succeed("fit", *flags, tmp_path / "0.raw", images, tmp_path / "run")
    assert metrics_of(tmp_path / "run", "final")[0]["accuracy"] == {"output": 1}
    (tmp_path / "my image 0.png").write_bytes((tmp_path / "my image 1.png").read_bytes())
    assert "EGS has other content" in the_error(capfd, "fit", *flags, tmp_path / "0.raw", images, tmp_path / "run")


def test_a_terminal_gets_a_bar(tmp_path, monkeypatch):
    from tqdm import tqdm

    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with before_each_step(lambda *_: [bar.refresh() for bar in list(tqdm._instances)]):
        succeed("fit", *write_inputs(tmp_path), tmp_path / "run")
    assert re.search(r"epoch 5/10 +50%.* left, output -\d", terminal.getvalue())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--freeze=lwo {model} {egs}", "--freeze: 'lwo' matches no component"),
        ("--freeze=* {model} {egs}", "nothing to train"),
        ("--xent-regularize=0.1 {model} {egs}", "--xent-regularize has no effect without --den-fst"),
        ("--mirror {model} {egs}", "--mirror has no effect without --images"),
        ("--images --alignments=ark:a {model} {egs}", "cannot be combined"),
        ("--minibatch-size=0 {model} {egs}", "a size of 0"),
        ("{model} {egs} ark:/dev/null", "ark:/dev/null: there are no examples"),
        ("{model} {egs}.missing", "egs.missing: No such file"),
        ("{model} {chain}/constrained.cegs", "--den-fst selects chain training"),
        ("{chain}/0.raw {egs}", "example 1: 'input': the example has dimension 3, but the network has 5"),
        ("--valid-egs={chain}/../training/egs {model} {egs}", "has dimension 8, but the network has 3"),
    ],
)
def test_a_refused_command_leaves_the_folder_free(tmp_path, capfd, words, message):
    model, egs = write_inputs(tmp_path)
    arguments = [word.format(model=model, egs=egs, chain=CHAIN) for word in words.split()]
    assert message in the_error(capfd, "fit", *arguments, tmp_path / "run")
    assert not list(tmp_path.glob("run/[!.]*"))


def test_transition_ids_are_refused(tmp_path, capfd, aligned):
    write_table(tmp_path / "ali", [np.array([1, 2, 3], np.int32)], INTEGER_VECTOR)
    error = the_error(capfd, "fit", *aligned, tmp_path / "run")
    assert "utterance 'key000': its alignment has the label 2, but the network has 2 outputs (ali-to-pdf" in error


def test_nnet_train_keeps_what_a_mdl_holds(tmp_path):
    model, egs = write_inputs(tmp_path)
    start = read_model(str(MDL))._replace(network=read_model(str(model)).network, priors=np.float32([0.25, 0.75]))
    write_model(start, str(tmp_path / "0.mdl"))
    succeed("train", tmp_path / "0.mdl", egs, tmp_path / "1.mdl")
    np.testing.assert_array_equal(read_model(str(tmp_path / "1.mdl")).priors, start.priors)


def test_features_and_image_lists_without_their_flags_get_a_hint(tmp_path, capfd, aligned):
    _, _, model, features = aligned
    assert "--alignments for features" in the_error(capfd, "fit", model, features, tmp_path / "run")
    (tmp_path / "list.txt").write_text("cat.png 0\ndog.png 1\n")
    assert "--images for images" in the_error(capfd, "fit", model, tmp_path / "list.txt", tmp_path / "run")


@pytest.mark.parametrize("name", [b"caf\xe9%41", b"a\0b"])
def test_a_component_whose_name_is_not_text_survives_a_checkpoint(tmp_path, name):
    model, egs = write_inputs(tmp_path, PLAIN + "component name=spare type=LinearComponent input-dim=2 output-dim=2")
    model.write_bytes(model.read_bytes().replace(b"spare", name))
    arguments = ["--num-epochs=2", "--minibatch-size=11", model, egs]
    succeed("fit", *arguments, tmp_path / "whole")
    interrupt(3, *arguments, tmp_path / "resumed")
    succeed("report", tmp_path / "resumed")
    succeed("fit", *arguments, tmp_path / "resumed")
    assert results_of(tmp_path / "resumed") == results_of(tmp_path / "whole")
    assert name in (tmp_path / "resumed" / "final.raw").read_bytes()
