import gzip
import struct
import subprocess
import sys

import numpy as np
import pytest

from tests.conftest import ROOT


@pytest.fixture
def recipe(tmp_path, checkout_environment):
    def run(*arguments):
        command = [ROOT / "egs" / "images" / "run.sh", *arguments]
        environment = {**checkout_environment(), "VIRTUAL_ENV": sys.prefix}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def write_corpus(folder):
    """In Fashion-MNIST's format. Each class is a texture that looks the same in a mirror, under noise."""
    random = np.random.default_rng(0)
    textures = np.tile(random.integers(200, size=(10, 4, 2))[:, :, [0, 1, 1, 0]], (1, 7, 7))
    for part, count in (("train", 768), ("t10k", 50)):
        labels = np.arange(count) % 10
        images = textures[labels] + random.integers(56, size=(count, 28, 28))
        for kind, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">hbb{array.ndim}i", 0, 8, array.ndim, *array.shape)
            (folder / f"{part}-{kind}-ubyte.gz").write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))


def test_learns_from_any_folder(recipe, tmp_path):
    write_corpus(tmp_path)
    result = recipe("--corpus=.", "--dir", "it's $my dir", "--epochs=2")
    assert result.returncode == 0, result.stderr
    name, accuracy = result.stdout.splitlines()[-1].split("=")
    assert name == "accuracy"
    assert float(accuracy) >= 90
    lists = [
        (tmp_path / "it's $my dir" / f"{part}.list").read_text().splitlines() for part in ("train", "valid", "test")
    ]
    assert list(map(len, lists)) == [704, 64, 50]
    assert len(set().union(*lists)) == 768 + 50
    assert lists[0][9] == "train/ankle boot/9.png 9"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--corpus", "missing"], "install Debian's package dataset-fashion-mnist"),
        (["--corpus", "."], "cannot read train-images-idx3-ubyte.gz"),
        (["--epochs=0"], "positive integer"),
        (["--corpse", "."], "unknown argument"),
    ],
)
def test_bad_arguments(recipe, tmp_path, arguments, message):
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(b"\0\0\x08\x01\0\0\0\x09short"))
    result = recipe("--dir=exp", *arguments)
    assert result.returncode != 0
    assert message in result.stderr and "Traceback" not in result.stderr
    assert not (tmp_path / "exp").exists()
