import runpy
import subprocess
import sys

import pytest

from tests.conftest import ROOT

RECIPE = ROOT / "egs" / "digits"


@pytest.fixture
def recipe(tmp_path, checkout_environment):
    def run(*arguments):
        command = [RECIPE / "run.sh", *arguments]
        environment = {**checkout_environment(), "VIRTUAL_ENV": sys.prefix}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_learns_digits_from_any_folder(recipe, tmp_path):
    result = recipe("--dir", "it's $my dir", "--epochs-per-stage=1")
    assert result.returncode == 0, result.stderr
    name, accuracy = result.stdout.splitlines()[-1].split("=")
    assert name == "accuracy"
    assert float(accuracy) >= 90
    assert "Test set: log-probability -0." in result.stdout
    assert (tmp_path / "it's $my dir" / "final.raw").exists()


def test_the_corpus_is_small_and_holds_out_its_test_voices():
    assert sum(path.stat().st_size for path in (RECIPE / "corpus").glob("*/*")) <= 3_000_000
    train, test = ({path.name for path in (RECIPE / "corpus" / part).glob("*.ogg")} for part in ("train", "test"))
    assert train and test and not train & test


def test_the_real_corpus_has_its_official_split(tmp_path):
    (tmp_path / "recordings").mkdir()
    for name in ("7_a_0.wav", "7_a_4.wav", "7_a_5.wav", "7_a_40.wav", "notes.wav"):
        (tmp_path / "recordings" / name).touch()
    recordings = runpy.run_path(str(RECIPE / "local" / "prepare_data.py"))["find_recordings"](tmp_path)
    assert {part: [path.stem for path in paths] for part, paths in recordings.items()} == {
        "train": ["7_a_40", "7_a_5"],
        "test": ["7_a_0", "7_a_4"],
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--corpus", "."], "needs recordings/"),
        (["--corpus", "missing"], "does not exist"),
        (["--corpus"], "needs a value"),
        (["--epochs-per-stage=0"], "positive integer"),
        (["--corpse", "."], "unknown argument"),
    ],
)
def test_bad_arguments(recipe, tmp_path, arguments, message):
    result = recipe("--dir=exp", *arguments)
    assert result.returncode != 0
    assert message in result.stderr
    assert not (tmp_path / "exp").exists()


def test_a_failing_step_shows_its_error(recipe, tmp_path):
    for name in ("7_a_0.wav", "7_a_5.wav"):
        (tmp_path / name).write_text("not audio")
    result = recipe("--dir=exp", "--corpus=.")
    assert result.returncode != 0
    assert "7_a_5.wav: cannot decode" in result.stderr
    assert "step feats.train failed" in result.stderr
