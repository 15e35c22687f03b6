"""The networks are those of Kaldi's script, as tools/make-xconfig-fixtures recorded them, and Kaldi loads them."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from nnet.errors import NnetError
from nnet.io.files import read_lines
from nnet.io.tokens import read_object
from nnet.model.config import build_network, read_config
from nnet.model.xconfig.expansion import LAYER_TYPES, VARIANTS, expand_xconfig, read_xconfig, write_config
from tests.conftest import ROOT
from tests.model.xconfig.comparison import FIXTURES, canonical, digest, first_difference
from tests.model.xconfig.random_xconfigs import KINDS, SEEDS, random_xconfig

EXPECTED = sorted(path for variant in VARIANTS for path in FIXTURES.glob(f"*/{variant}.config"))


def read_matrix(path):
    with read_object(str(path)) as reader:
        return reader.matrix()


@pytest.mark.parametrize("expected", EXPECTED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_examples(expected):
    existing = expected.with_name("existing.config")
    network = read_config(str(existing)) if existing.exists() else None
    config = read_xconfig(str(expected.with_name("network.xconfig")), expected.stem, network)
    assert canonical(config.lines) == canonical(read_lines(str(expected)))


@pytest.mark.parametrize("xconfig", sorted(ROOT.glob("tools/networks/*.xconfig")), ids=lambda path: path.stem)
def test_benchmark_networks(xconfig):
    assert canonical(read_xconfig(str(xconfig)).lines) == canonical(read_lines(str(xconfig.with_suffix(".config"))))


def test_idct_matrix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_config(read_xconfig(str(FIXTURES / "factorized/network.xconfig")), "final.config")
    np.testing.assert_allclose(read_matrix("idct.mat"), read_matrix(FIXTURES / "factorized/idct.mat"), rtol=1e-6)


def test_random_xconfigs():
    """On a failure, `tools/make-xconfig-fixtures --keep` and tools/check-recipes show the lines that differ."""
    for seed, digests in zip(SEEDS, read_lines(str(FIXTURES / "random.digests")), strict=True):
        xconfig = random_xconfig(seed)
        for variant, expected in zip(VARIANTS, digests.split(), strict=True):
            if expected == "-":
                with pytest.raises(NnetError, match="there is no init variant"):
                    expand_xconfig(xconfig, variant)
            else:
                assert digest(expand_xconfig(xconfig, variant).lines) == expected, (seed, variant)


def test_random_xconfigs_use_every_option():
    used = {
        (LAYER_TYPES[line.split()[0]], label)
        for seed in SEEDS
        for line in random_xconfig(seed)
        for label in re.findall(r" ([\w-]+)=", re.sub('".*?"', "", line))
    }
    assert not {(layer, label) for layer in LAYER_TYPES.values() for label in layer.options} - used


def test_kaldi_loads_every_layer_type(kaldi, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seeds in np.array_split(SEEDS[: len(KINDS)], 8):
        lines = {}  # several networks side by side, on the same inputs
        for seed in seeds.tolist():
            xconfig = [
                re.sub(r"\b(layer|narrow|transform)(\d)", rf"\g<1>{seed}_\2", line) for line in random_xconfig(seed)
            ]
            config = expand_xconfig([*xconfig[:-1], f"output name=output{seed}"], "ref")
            write_config(config, "part.config")
            lines |= dict.fromkeys(config.lines)
        kaldi("nnet3-init", "-", "kaldi.raw", stdin="\n".join(lines))
        loaded = kaldi("nnet3-info", "kaldi.raw").stdout.decode()
        assert re.findall(r"(?m)^component name=(\S+)", loaded) == list(build_network(lines).components)


@pytest.mark.parametrize(
    ("line", "other"),
    [
        ("component name=a type=T dim=3", "component name=a type=T dim=4"),
        ("component name=a type=T dim=3", "component name=a type=T dim=3 max-change=1"),
        ("component name=a type=T alpha=1 alpha=2", "component name=a type=T alpha=2"),
        ("output-node name=a input=Append(b, c)", "output-node name=a input=Append(c, b)"),
        ("input-node name=a dim=1\ninput-node name=b dim=1", "input-node name=b dim=1\ninput-node name=a dim=1"),
        ("input-node name=a dim=1", ""),
    ],
)
def test_comparison_sees_differences(line, other):
    assert first_difference(line.split("\n"), other.split("\n"))


def test_check_recipes(kaldi_bin, checkout_environment, tmp_path):
    for name in ("good", "changed"):
        shutil.copytree(FIXTURES / "factorized", tmp_path / name)
    changed = tmp_path / "changed/ref.config"
    changed.write_text(changed.read_text().replace("time-offsets=0,3", "time-offsets=0,2"))
    command = [sys.executable, ROOT / "tools/check-recipes", "--jobs=2", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, env=checkout_environment(), check=False)
    exception, summary = result.stdout.splitlines()
    assert re.match(r"changed: nnet-xconfig --variant=ref: ours has .*time-offsets=0,3.* where", exception)
    assert summary.startswith("1 of 2 networks are Kaldi's; 1 give its output")
    assert result.returncode == 1
