import re
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.conftest import ROOT

RECIPE = ROOT / "egs" / "lm"


@pytest.fixture
def recipe(tmp_path, checkout_environment):
    def run(*arguments, **variables):
        command = [shutil.which("bash"), RECIPE / "run.sh", *arguments]
        environment = {**checkout_environment(), "VIRTUAL_ENV": sys.prefix, **variables}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.skipif(not shutil.which("irstlm"), reason="Debian's irstlm is not installed")
def test_it_learns_any_text_and_the_baseline_is_a_distribution(recipe, tmp_path):
    """A sentence is five random words, twice. Only a model that sees past four words can foretell the second half."""
    random, shares = np.random.default_rng(0), 1 / np.arange(1, 31)
    halves = random.choice([a + b for a in "bdfgé" for b in "aeiouy"], (2500, 5), p=shares / shares.sum())
    lines = [f"{' '.join(half).title()}, {' '.join(half)}!" for half in halves]
    (tmp_path / "my text").write_text("\n".join(["Once upon", "a time", *lines]), "utf-8")
    result = recipe("--text", "my text", "--dir", "it's $my dir", "--epochs=3")
    assert result.returncode == 0, result.stderr
    perplexity, ratio = re.fullmatch(r"perplexity=(\S+) ratio=(\S+)", result.stdout.splitlines()[-1]).groups()
    assert float(perplexity) > 3
    assert float(ratio) < 0.8

    folder = tmp_path / "it's $my dir"
    lengths = [len((folder / f"{part}.txt").read_bytes().splitlines()) for part in ("train", "valid", "test")]
    assert lengths == [2127, 125, 250]
    assert (folder / "train.txt").read_bytes().startswith(b"<unk> <unk>\n")
    baseline = runpy.run_path(str(RECIPE / "local" / "kneser_ney.py"))["Model"](folder / "kneser_ney.arpa")
    assert len(baseline.words) == 30 + 2
    for history in (b"<s>", b"<s> ba", b"ba ba be", b"gy <rare> fu"):
        total = sum(baseline.probability(tuple(history.split()), word) for word in baseline.words)
        assert total == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize(
    ("arguments", "programs", "message"),
    [
        ([], [], "install Debian's bible-kjv"),
        (["--text=short"], [], "install Debian's irstlm"),
        (["--text=short"], ["irstlm"], "short has 1 lines with words, and at least 20 are needed"),
        (["--text=missing"], ["irstlm"], "cannot read missing"),
        (["--epochs=0"], [], "positive integer"),
        (["--txt", "short"], [], "unknown argument"),
    ],
)
def test_it_says_what_is_missing(recipe, tmp_path, arguments, programs, message):
    (tmp_path / "short").write_text("too few words\n...\n")
    (tmp_path / "bin").mkdir()
    for name, target in {"dirname": "dirname", "cat": "cat", **dict.fromkeys(programs, "false")}.items():
        (tmp_path / "bin" / name).symlink_to(shutil.which(target))
    (tmp_path / "bin" / "python3").symlink_to(sys.executable)
    result = recipe("--dir=exp", *arguments, PATH=str(tmp_path / "bin"))
    assert result.returncode != 0
    assert message in result.stderr
    assert not (tmp_path / "exp").exists()
