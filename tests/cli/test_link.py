import os
import shutil
import subprocess
import sys

import pytest

from nnet.cli.kaldi_names import NAMESAKES
from nnet.cli.main import PROGRAMS
from tests.cli.outcomes import the_error
from tests.conftest import ROOT
from tests.random_data import succeed

TRAINING = ROOT / "tests" / "fixtures" / "training"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_only_programs_that_compute_are_linked_by_default(tmp_path):
    succeed("link", tmp_path / "new" / "links")
    names = set(contents(tmp_path / "new" / "links"))
    assert {"cuda-compiled", "nnet3-train", "nnet3-chain-train", "nnet3-compute-prob", "nnet3-compute"} <= names
    assert not {"nnet3-copy", "nnet3-info", "nnet3-merge-egs", "nnet3-show-progress"} & names


def test_all_is_every_namesake(tmp_path, kaldi_bin):
    succeed("link", "--all", tmp_path)
    ours = {"cuda-compiled", *(f"nnet3-{name}" for name in PROGRAMS)}
    assert set(contents(tmp_path)) == {name for name in ours if (kaldi_bin / name).exists()}
    assert set(NAMESAKES) <= set(PROGRAMS)


def test_the_last_run_decides_and_other_files_stay(tmp_path):
    (tmp_path / "notes").write_text("mine")
    succeed("link", tmp_path)
    first = contents(tmp_path)
    succeed("link", "--all", tmp_path)
    assert first.items() < contents(tmp_path).items()
    (tmp_path / "nnet3-copy").write_text("mine too")
    succeed("link", tmp_path)
    assert contents(tmp_path) == {**first, "nnet3-copy": b"mine too"}


@pytest.mark.parametrize("kind", ["file", "folder", "broken link", "link to one of ours"])
def test_a_name_that_is_taken_stops_everything(kind, tmp_path, capfd):
    succeed("link", tmp_path / "other")
    (tmp_path / "links").mkdir()
    taken = tmp_path / "links" / "nnet3-compute"
    {
        "file": lambda: taken.write_text("#!/bin/sh\n"),
        "folder": taken.mkdir,
        "broken link": lambda: taken.symlink_to("nowhere"),
        "link to one of ours": lambda: taken.symlink_to(tmp_path / "other" / "nnet3-train"),
    }[kind]()
    assert f"{taken} was not made by nnet link" in the_error(capfd, "link", taken.parent)
    assert list(taken.parent.iterdir()) == [taken]


@pytest.mark.parametrize(("name", "cause"), [("a:b", "cannot be on PATH"), ("file", "is not a folder"), ("", "empty")])
def test_a_bad_folder(name, cause, tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert cause in the_error(capfd, "link", name)
    assert contents(tmp_path) == {"file": b""}


def test_links_keep_their_python_and_package_wherever_they_run(tmp_path):
    checkout, links, recipe = (tmp_path / f"it's $a {name}" for name in ("checkout", "links", "recipe"))
    for name in ("nnet", "bin"):
        shutil.copytree(ROOT / name, checkout / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    (checkout / "nnet" / "__init__.py").write_text("print('the copy')")
    subprocess.run([sys.executable, checkout / "bin" / "nnet", "link", "--all", links], check=True)
    recipe.mkdir()
    (recipe / "click.py").write_text("raise SystemExit('the current folder was imported from')")
    shutil.copy(TRAINING / "0.raw", recipe / "a $model")
    command = ["/bin/sh", "-c", "cuda-compiled && nnet3-copy 'a $model' /dev/null"]
    environment = {**os.environ, "PATH": str(links)}
    result = subprocess.run(command, cwd=recipe, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "the copy\n"), result.stderr
    assert result.stderr.startswith("nnet3-copy 'a $model' /dev/null \nLOG (nnet3-copy:")
