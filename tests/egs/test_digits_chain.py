"""egs/digits-chain, and egs/finetune and tools/check-drivers, which start from its folder."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import soundfile

from nnet.model.arithmetic import vectorize
from nnet.model.files import read_model
from tests.conftest import ROOT

CHAIN, FINETUNE = (ROOT / "egs" / name / "run.sh" for name in ("digits-chain", "finetune"))
PREPARE = CHAIN.parent / "local" / "prepare_data.py"


@pytest.fixture(scope="module")
def script(checkout_environment, kaldi_bin):
    def run(folder, *command):
        environment = {**checkout_environment(), "VIRTUAL_ENV": sys.prefix, "KALDI_BIN": str(kaldi_bin)}
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)

    return run


def rates(result):
    assert result.returncode == 0, result.stderr
    return {name: float(value) for name, value in re.findall(r"(\w+)=(\S+)", result.stdout.splitlines()[-1])}


@pytest.fixture(scope="module")
def trained(script, tmp_path_factory):
    """The recipe's folder and word error rates, after a short run on 16 training voices."""
    folder = tmp_path_factory.mktemp("recipes")
    shutil.copytree(ROOT / "egs" / "digits" / "corpus", folder / "corpus")
    segments = folder / "corpus" / "train" / "segments"
    segments.write_text("".join(segments.read_text().splitlines(keepends=True)[: 16 * 20]))
    exp = folder / "it's $my dir"
    return exp, rates(script(folder, CHAIN, "--corpus=corpus", "--dir", exp.name, "--epochs=8"))


def test_both_recipes_learn(trained, script, tmp_path):
    exp, first = trained
    assert list(first) == ["wer_seen", "wer_unseen"]
    assert max(first.values()) < 25

    second = rates(script(tmp_path, FINETUNE, "--source", exp, "--dir=my dir", "--epochs=3", "--freeze=output*"))
    assert list(second) == ["wer_before", "wer_after"]
    assert max(second.values()) < 25
    adapt, test = ((tmp_path / "my dir" / part / "text").read_text().splitlines() for part in ("adapt", "test"))
    assert sorted(adapt + test) == (exp / "test_unseen" / "text").read_text().splitlines()
    before, after = (read_model(str(folder / "fit" / "final.mdl")).network for folder in (exp, tmp_path / "my dir"))
    unchanged = {
        name
        for name, component in before.updatable_components.items()
        if np.array_equal(vectorize(component), vectorize(after.updatable_components[name]))
    }
    assert unchanged == {"output.affine", "output-xent.affine"}


def test_each_word_is_used_once_and_one_speaker_is_held_out(tmp_path):
    # A recording is a constant, far above the noise, that tells which it is.
    names = [(digit, speaker, take) for digit in range(10) for speaker in "abc" for take in (4, 5)]
    for number, name in enumerate(names):
        soundfile.write(tmp_path / "{}_{}_{}.wav".format(*name), np.full(10, 1000 + number, np.int16), 8000)
    module = runpy.run_path(str(PREPARE))
    module["main"].callback(tmp_path, tmp_path / "exp")
    used = Counter()
    for part in module["PARTS"]:
        for utterance, *words in map(str.split, (tmp_path / "exp" / part / "text").read_text().splitlines()):
            samples, _ = soundfile.read(tmp_path / "exp" / part / "wav" / f"{utterance}.wav", dtype="int16")
            heard = [names[value - 1000] for value in samples[samples >= 1000][::10]]
            assert [module["DIGITS"][digit] for digit, _, _ in heard] == words
            used.update((part, *name) for name in heard)
    expected = {
        ("test_unseen" if speaker == "a" else "test_seen" if take == 4 else "train", digit, speaker, take): 1
        for digit, speaker, take in names
    }
    assert used == expected


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ([CHAIN, "--corpus", "."], "needs recordings/"),
        ([CHAIN, "--corpus"], "needs a value"),
        ([CHAIN, "--epochs=0"], "positive integer"),
        ([CHAIN, "--corpse", "."], "unknown argument"),
        ([FINETUNE, "--source", "."], "run egs/digits-chain/run.sh first"),
        ([ROOT / "tools" / "check-drivers", "--kaldi", "."], "must name a checkout of Kaldi"),
    ],
)
def test_bad_arguments(script, tmp_path, command, message):
    result = script(tmp_path, command[0], "--dir=exp", *command[1:])
    assert result.returncode != 0
    assert message in result.stderr
    assert not (tmp_path / "exp").exists()


def test_a_step_stops_at_its_first_failure(tmp_path):
    (tmp_path / "log").mkdir()
    lines = 'set -e; source "$1"; work() { echo broken >&2; false; touch later; }; step one work; touch later'
    command = ["bash", "-c", lines, "run.sh", ROOT / "egs" / "common.sh"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("broken\nrun.sh: step one failed")
    assert os.listdir(tmp_path) == ["log"]
