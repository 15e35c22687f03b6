"""nnet-fit under a real mpirun, with all ranks on this machine."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from nnet.io.codecs import INTEGER_VECTOR
from nnet.model.files import write_network
from nnet.training.fit.folder import read_checkpoint
from tests import chain_data
from tests.cli.test_fit import PLAIN
from tests.data.image_lists import write_images
from tests.random_data import network_of, succeed, write_table
from tests.training.fit.runs import FIXTURE_FLAGS, FIXTURES, metrics_of, results_of, write_inputs
from tests.training.fit.test_divergence import QUADRATIC

FLAGS = ("--use-gpu=no", "--num-epochs=3", "--minibatch-size=2", "--averaging-interval=2")
# Rank 1 does ACT before each of its steps from STEP on.
FAULTY = """
import os, signal, sys
from nnet.cli.main import main
from nnet.errors import NnetError
from nnet.training.fit.resumable import ResumableTrainer

def take_step(trainer, number, *rest, original=ResumableTrainer.take_step):
    if os.environ["PMI_RANK"] == "1" and number >= {step}:
        {act}
    return original(trainer, number, *rest)

ResumableTrainer.take_step = take_step
main()
"""


@pytest.fixture
def mpirun(checkout_environment):
    """Gives the log. If there are several `commands`, each is one rank's."""
    pytest.importorskip("mpi4py")
    if not (launcher := Path(sys.executable).with_name("mpirun")).exists():
        pytest.skip("the `mpich` package is not installed")

    def run(ranks, *commands, script=None, fails=False):
        start = [sys.executable, *(["-c", script] if script else ["-m", "nnet"]), "fit"]
        words = [word for own in commands for word in (":", "-n", ranks // len(commands), *start, *own)][1:]
        result = subprocess.run(
            [launcher, *map(str, words)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env={**checkout_environment(), "MPIEXEC_TIMEOUT": "120"},
            check=False,
        )
        log = result.stdout + result.stderr
        assert bool(result.returncode) == fails and "TIMED OUT" not in log, log
        return log

    return run


def the_error(log):
    (error,) = [line for line in log.splitlines() if line.startswith("ERROR")]
    assert "Traceback" not in log and "BAD TERMINATION" not in log
    return error


def frames_of(folder):
    return [line.get("frames") for event in ("epoch", "valid", "final") for line in metrics_of(folder, event)]


def test_a_killed_rank_ends_the_job_which_resumes_with_any_number_of_ranks(tmp_path, mpirun):
    model, egs = write_inputs(tmp_path, count=38, lengths=(4, 4, 5))
    arguments = [*FLAGS, "--momentum=0.5", "--dropout-schedule=0,0.3,0", f"--valid-egs={egs}", model, egs]
    log = mpirun(2, [*arguments, tmp_path / "whole"])
    assert log.count("Epoch 3 of 3") == log.count("nnet-fit --use-gpu") == 1
    killing = FAULTY.format(step=28, act="os.kill(os.getpid(), signal.SIGKILL)")
    mpirun(2, ["--checkpoint-interval=0", *arguments, tmp_path / "2"], script=killing, fails=True)
    assert 19 < read_checkpoint(str(tmp_path / "2/checkpoint.npz")).progress["step"] < 32
    for ranks in (1, 3):
        shutil.copytree(tmp_path / "2", tmp_path / str(ranks))
    for ranks in (1, 2, 3):
        assert "going on after step" in mpirun(ranks, [*arguments, tmp_path / str(ranks)])
        assert frames_of(tmp_path / str(ranks)) == frames_of(tmp_path / "whole")
        ours, whole = (metrics_of(tmp_path / name, "final")[0]["objective"] for name in (str(ranks), "whole"))
        assert ours == pytest.approx(whole, abs=0.02)
    assert results_of(tmp_path / "2") == results_of(tmp_path / "whole")
    assert mpirun(2, [*arguments, tmp_path / "1"]).count("already finished") == 1


def test_a_checkpoint_of_one_rank_resumes_on_two(tmp_path, mpirun):
    stored = FIXTURES / "version-1"
    shutil.copy(stored / "checkpoint.npz", tmp_path)
    assert "going on after step 28" in mpirun(2, [*FIXTURE_FLAGS, stored / "0.raw", stored / "egs", tmp_path])
    assert frames_of(tmp_path) == frames_of(stored)


def chain_inputs(_):
    folder = chain_data.FIXTURES
    return [f"--den-fst={folder}/den.fst", folder / "0.raw", f"ark:cat {folder}/constrained.cegs |"]


def aligned_inputs(folder):
    write_network(network_of(PLAIN), str(folder / "0.raw"))
    frames = np.random.default_rng(0).standard_normal((5, 21, 3), np.float32)
    labels = write_table(folder / "ali", list((frames[..., 0] > 0).astype(np.int32)), INTEGER_VECTOR)
    return [f"--alignments={labels}", folder / "0.raw", write_table(folder / "feats", list(frames))]


def image_inputs(folder):
    write_network(network_of(PLAIN.replace("dim=3", "dim=12")), str(folder / "0.raw"))
    return ["--images", "--mean=128", "--scale=0.01", folder / "0.raw", write_images(folder, count=4)[1]]


@pytest.mark.parametrize("inputs", [chain_inputs, aligned_inputs, image_inputs])
def test_every_kind_of_data_is_used_whole(tmp_path, mpirun, inputs):
    arguments = inputs(tmp_path)
    arguments = [*FLAGS, f"--valid-egs={arguments[-1]}", *arguments]
    succeed("fit", *arguments, tmp_path / "alone")
    mpirun(3, [*arguments, tmp_path / "team"])
    assert frames_of(tmp_path / "team") == frames_of(tmp_path / "alone")
    ours, alone = (metrics_of(tmp_path / name, "final")[0]["objective"] for name in ("team", "alone"))
    assert ours == pytest.approx(alone, rel=0.1)


def test_an_error_on_one_rank_is_reported_once(tmp_path, mpirun):
    script = FAULTY.format(step=6, act="raise NnetError('the disk has gone')")
    log = mpirun(3, [*FLAGS, *write_inputs(tmp_path), tmp_path / "run"], script=script, fails=True)
    assert the_error(log).split(") ", 1)[1].startswith("rank 1: ") and "the disk has gone" in log
    assert read_checkpoint(str(tmp_path / "run/checkpoint.npz")).progress["step"] == 1


def test_a_rank_that_is_not_heard_ends_the_job_itself(tmp_path, mpirun):
    script = FAULTY.format(step=0, act="raise NnetError('the disk has gone')").replace(
        "    return original", "    signal.pause()\n    return original"
    )
    script = "import nnet.backends.mpi as mpi; mpi._SECONDS_TO_BE_HEARD = 0.1" + script
    log = mpirun(2, [*FLAGS, *write_inputs(tmp_path), tmp_path / "run"], script=script, fails=True)
    assert log.count("the disk has gone") == 1


def test_a_job_that_keeps_diverging_stops_with_its_last_good_model(tmp_path, mpirun):
    arguments = [*FLAGS, "--max-param-change=0", "--initial-learning-rate=3", *write_inputs(tmp_path, QUADRATIC)]
    assert ") training keeps diverging" in the_error(mpirun(2, [*arguments, tmp_path / "run"], fails=True))
    assert (tmp_path / "run/last-good.raw").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--nonsense"] * 2, ") there is no option --nonsense"),
        (["--valid-egs=ark:-"] * 2, "only one rank would get the standard input"),
        (["--srand=1", "--srand=2"], "rank 1 was given another run than rank 0: --srand"),
    ],
)
def test_refused_commands(tmp_path, mpirun, flags, message):
    arguments = [*write_inputs(tmp_path), tmp_path / "run"]
    assert message in the_error(mpirun(2, *([flag, *arguments] for flag in flags), fails=True))
    assert not (tmp_path / "run/checkpoint.npz").exists()


def test_without_mpi4py_no_rank_runs(tmp_path, mpirun):
    script = "import sys; sys.modules['mpi4py'] = None; from nnet.cli.main import main; main()"
    assert "`mpi` extra" in the_error(mpirun(2, [*write_inputs(tmp_path), tmp_path / "run"], script=script, fails=True))
    assert not (tmp_path / "run").exists()


def test_one_rank_needs_no_mpi4py(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setenv("PMI_RANK", "0")
    monkeypatch.setenv("PMI_SIZE", "1")
    succeed("fit", *FLAGS, *write_inputs(tmp_path), tmp_path / "run")
    assert (tmp_path / "run/final.raw").exists()
