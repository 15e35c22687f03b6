import runpy
import subprocess
import sys
from itertools import product

import pytest

from tests.conftest import ROOT

RECIPE = ROOT / "egs" / "g2p"


@pytest.fixture
def recipe(tmp_path, checkout_environment):
    def run(*arguments):
        environment = {**checkout_environment(), "VIRTUAL_ENV": sys.prefix}
        command = [RECIPE / "run.sh", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_learns_a_regular_spelling_from_any_folder(recipe, tmp_path):
    words = ["".join(letters) for letters in product("abcdefghijk", repeat=3)]
    lines = [f"{word} {' '.join(word.upper())}" for word in words] + ["aaj(2) A J", "aab(2) A B"]
    (tmp_path / "words").write_text("\n".join(lines))
    result = recipe("--dictionary=words", "--dir", "it's $my dir", "--epochs=6")
    assert result.returncode == 0, result.stderr
    rates = dict(word.split("=") for word in result.stdout.splitlines()[-1].split())
    assert list(rates) == ["wer", "per"]
    assert float(rates["wer"]) <= 20
    train, valid, test, lexicon = (
        [line.split()[0] for line in (tmp_path / "it's $my dir" / name).read_text().splitlines()]
        for name in ("train.phones", "valid.phones", "test.phones", "test.lexicon")
    )
    assert lexicon == words[9::10]
    assert (test[:2], train[1:3]) == (["aaj", "aaj"], ["aab", "aab"])
    assert sum(len(set(part)) for part in (train, valid, test)) == len({*train, *valid, *test}) == len(words)


def test_a_word_is_scored_against_its_nearest_pronunciation():
    error_rates = runpy.run_path(str(RECIPE / "local" / "score.py"))["error_rates"]
    references = {"right": ["ABC", "AB"], "wrong": ["XYZ", "ABCD"], "missing": ["AB"], "longer": ["AB"]}
    assert error_rates(references, {"right": "AB", "wrong": "BCE", "longer": "ACB"}) == (75, 100 * 5 / 10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dictionary=missing"], "Debian's package pocketsphinx-en-us"),
        (["--dictionary=words"], "words: line 2: 'b' has no pronunciation"),
        (["--epochs=0"], "positive integer"),
        (["--corpus", "."], "unknown argument"),
    ],
)
def test_bad_arguments(recipe, tmp_path, arguments, message):
    (tmp_path / "words").write_text("a A\nb\n")
    result = recipe("--dir=exp", *arguments)
    assert result.returncode != 0
    assert message in result.stderr
    assert not (tmp_path / "exp").exists()
