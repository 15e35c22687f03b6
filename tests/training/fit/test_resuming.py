"""A run that is stopped and started again gives the bytes of one that never stopped."""

import json
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import closing

import numpy as np
import pytest

from nnet.training.fit.folder import VERSION, RunFolder, read_checkpoint
from tests import chain_data
from tests.cli.outcomes import assert_same_words, the_error
from tests.random_data import parameters_of, relative_error, succeed
from tests.training.fit.runs import CONFIG, FIXTURE_FLAGS, FIXTURES, interrupt, results_of, write_inputs

FLAGS = ("--num-epochs=3", "--minibatch-size=4", "--dropout-schedule=0,0.3,0", "--print-interval=4", "--use-gpu=no")
SHARED_AND_RECURRENT = CONFIG.replace(
    "component-node name=top component=top input=low.dropout",
    """component name=loop type=NaturalGradientAffineComponent input-dim=5 output-dim=5
component-node name=once component=loop input=low.dropout
component-node name=twice component=loop input=Sum(once, IfDefined(Offset(Scale(0.3, twice), -1)))
component-node name=top component=top input=twice""",
)


def assert_resumes(tmp_path, stops, *arguments):
    succeed("fit", *arguments, tmp_path / "whole")
    for stop, interval in stops:
        interrupt(stop, f"--checkpoint-interval={interval}", *arguments, tmp_path / "parts")
    succeed("fit", "--num-threads=2", *arguments, tmp_path / "parts")
    assert len(results_of(tmp_path / "whole")) == 3
    assert results_of(tmp_path / "parts") == results_of(tmp_path / "whole")


@pytest.mark.parametrize(
    ("config", "flags", "spoil"),
    [
        (CONFIG, ["--momentum=0.5"], None),
        (CONFIG, ["--backstitch-training-scale=0.3", "--backstitch-training-interval=2"], {3: np.nan, 8: 1e38}),
        (SHARED_AND_RECURRENT, [], None),
        (CONFIG.replace("dim=5", "dim=260"), [], None),  # so wide that natural gradient measures its norms
    ],
    ids=["momentum", "backstitch and skipped steps", "shared and recurrent", "wide"],
)
def test_frame_level_runs(tmp_path, config, flags, spoil):
    model, egs = write_inputs(tmp_path, config, spoil, count=38, lengths=(4, 4, 5))
    valid = [] if spoil else [f"--valid-egs={egs}"]
    assert_resumes(tmp_path, [(2, 100), (5, 0), (13, 100), (29, 0)], *FLAGS, *flags, *valid, model, egs)


def test_a_chain_run(tmp_path):
    folder = chain_data.FIXTURES
    egs = [folder / f"{kind}.cegs" for kind in chain_data.KINDS]
    flags = ["--num-epochs=4", "--minibatch-size=3", f"--den-fst={folder}/den.fst", "--use-gpu=no"]
    assert_resumes(tmp_path, [(4, 0), (23, 0)], *flags, folder / "0.raw", *egs)


def test_real_kills(tmp_path, checkout_environment):
    arguments = [*FLAGS, "--num-epochs=12", "--momentum=0.5", *write_inputs(tmp_path, count=60)]
    succeed("fit", *arguments, tmp_path / "whole")
    folder, random, steps = tmp_path / "killed", np.random.default_rng(0), [0]
    command = [sys.executable, "-m", "nnet", "fit", "--checkpoint-interval=0", *map(str, arguments), str(folder)]

    def step():
        path = folder / "checkpoint.npz"
        return read_checkpoint(str(path)).progress["step"] if path.exists() else 0

    for target in [*sorted(random.integers(1, 150, 3)), 180]:
        with subprocess.Popen(command, env=checkout_environment(), stderr=subprocess.DEVNULL) as process:
            while step() < target and process.poll() is None:
                time.sleep(0.002)
            time.sleep(random.uniform(0, 0.005))
            process.kill()
        assert process.returncode in (0, -signal.SIGKILL)
        steps.append(step())
    assert steps[1] < steps[-1] == 180
    succeed("fit", *arguments, folder)
    assert results_of(folder) == results_of(tmp_path / "whole")
    assert not list(folder.glob(".*.tmp"))


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_version_of_the_checkpoint_resumes(tmp_path, capfd, version):
    stored = FIXTURES / f"version-{version}"
    shutil.copy(stored / "checkpoint.npz", tmp_path)
    succeed("fit", *FIXTURE_FLAGS, stored / "0.raw", stored / "egs", tmp_path)
    assert "going on after step 28" in capfd.readouterr().err
    start = read_checkpoint(str(stored / "checkpoint.npz")).arrays
    start = np.concatenate([array.ravel() for key, array in start.items() if key.startswith("parameter:")])
    ours, theirs = (parameters_of(folder / "final.raw") - start for folder in (tmp_path, stored))
    assert relative_error(ours, theirs) < 1e-2
    assert_same_words(*((folder / "metrics.jsonl").read_text() for folder in (tmp_path, stored)))


@pytest.fixture
def finished(tmp_path):
    arguments = ["fit", "--num-epochs=1", *write_inputs(tmp_path), tmp_path / "run"]
    succeed(*arguments)
    return arguments


def test_a_finished_run_says_so_and_makes_a_lost_model_again(tmp_path, capfd, finished):
    before = results_of(tmp_path / "run")
    succeed(*finished)
    assert "already finished" in capfd.readouterr().err
    (tmp_path / "run" / "final.raw").unlink()
    succeed(*finished)
    assert results_of(tmp_path / "run") == before


def test_inputs_are_known_by_their_content(tmp_path, capfd, finished):
    _, flag, model, _, folder = finished
    succeed("fit", flag, f"cat {model} |", f"ark:cat {tmp_path}/egs |", folder)
    assert "already finished" in capfd.readouterr().err
    before = results_of(folder)
    assert "--num-epochs was 1 and is now 2" in the_error(capfd, "fit", "--num-epochs=2", *finished[2:])
    assert "--valid-egs is new" in the_error(capfd, "fit", f"--valid-egs={tmp_path}/egs", *finished[1:])
    write_inputs(tmp_path, spoil={20: 1.01})
    assert "different run: EGS has other content." in the_error(capfd, *finished)
    write_inputs(tmp_path, CONFIG.replace("0.01", "0.02"))
    assert "different run: MODEL has other content." in the_error(capfd, *finished)
    assert results_of(folder) == before


def test_folders_that_are_refused(capfd, finished):
    folder = finished[-1]
    checkpoint, before = folder / "checkpoint.npz", results_of(folder)
    with closing(RunFolder(str(folder))):
        assert "another run is using" in the_error(capfd, *finished)
    checkpoint.write_bytes(checkpoint.read_bytes()[:-40])
    assert "checkpoint.npz is damaged" in the_error(capfd, *finished)
    with zipfile.ZipFile(checkpoint, "w") as archive:
        archive.writestr("header.json", json.dumps({"format": "nnet-fit checkpoint", "version": VERSION + 1}))
    assert "needs a later release" in the_error(capfd, *finished)
    checkpoint.unlink()
    assert "has a final.raw but no checkpoint" in the_error(capfd, *finished)
    assert results_of(folder) == before


def test_a_checkpoint_with_a_pickle_is_refused(capfd, finished):
    with zipfile.ZipFile(finished[-1] / "checkpoint.npz", "a") as archive, archive.open("extra.npy", "w") as member:
        np.save(member, np.array([{}]))
    assert "is damaged: Object arrays" in the_error(capfd, *finished)
