import runpy
import subprocess
import sys
from types import SimpleNamespace

import click
import numpy as np
import pytest

from nnet.io.codecs import MATRIX
from nnet.io.tables import TableWriter
from tests.conftest import ROOT

SCRIPT = ROOT / "tools" / "benchmark"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark pins processes to cores")

NETWORK = """
input-node name=input dim=8
component name=hidden type=TdnnComponent input-dim=8 output-dim=16 time-offsets=-1,0,2
component-node name=hidden component=hidden input=input
component name=norm type=BatchNormComponent dim=16
component-node name=norm component=norm input=hidden
component name=chain type=AffineComponent input-dim=16 output-dim=5
component-node name=chain component=chain input=norm
output-node name=output input=chain
component name=xent type=AffineComponent input-dim=16 output-dim=7
component-node name=xent component=xent input=norm
component name=softmax type=LogSoftmaxComponent dim=7
component-node name=softmax component=softmax input=xent
output-node name=output-xent input=softmax
"""
POOLING = """
input-node name=input dim=8
component name=sums type=StatisticsExtractionComponent input-dim=8 include-variance=false
component-node name=sums component=sums input=input
component name=mean type=StatisticsPoolingComponent input-dim=9 left-context=0 right-context=10000
component-node name=mean component=mean input=sums
component name=affine type=AffineComponent input-dim=8 output-dim=7
component-node name=affine component=affine input=mean
output-node name=output input=affine
"""


@pytest.fixture(scope="module")
def benchmark():
    return SimpleNamespace(**runpy.run_path(str(SCRIPT)))


@pytest.fixture
def table(tmp_path):
    """The cells of each task's row, from a very short run."""

    def run(*options, network=NETWORK):
        (tmp_path / "tiny.config").write_text(network)
        command = [sys.executable, SCRIPT, "--network=tiny.config", "--minibatches=2", "--minutes=0.1", *options]
        result = subprocess.run([*command, "--work=my work"], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in result.stdout.splitlines()[2:]]
        return {row[1] + " in batches" * ("batch" in row[-1]): dict(zip(rows[0], row, strict=True)) for row in rows[2:]}

    return run


def test_runs_beside_kaldi(table, kaldi_bin):
    rows = table(f"--kaldi-bin={kaldi_bin}")
    assert list(rows) == ["training", "inference", "inference in batches", "info"]
    assert all(row["Ratio"].endswith("x") for row in rows.values())
    assert "Kaldi's" in rows["training"]["Check"]
    assert "outputs differ by" in rows["inference"]["Check"]


def test_a_network_that_pools_extracts_xvectors(table, kaldi_bin):
    rows = table(f"--kaldi-bin={kaldi_bin}", "--task=training", "--task=inference", network=POOLING)
    assert list(rows) == ["training", "extraction"]
    assert "outputs differ by" in rows["extraction"]["Check"]


def test_runs_without_kaldi(table):
    rows = table("--no-kaldi", "--task=training", "--task=inference")
    assert list(rows) == ["training", "inference"]
    assert all(row["Ratio"] == "-" and float(row["nnet, s"]) > 0 for row in rows.values())


def test_keeps_only_the_cross_entropy_head(benchmark):
    expected = [line.replace("output-xent", "output") for line in NETWORK.splitlines() if line and "chain" not in line]
    assert benchmark.cross_entropy_network(NETWORK).splitlines() == expected


def test_peak_memory_is_the_programs_own(benchmark, tmp_path):
    ballast = np.ones(200_000_000, np.uint8)
    run = benchmark.measure([sys.executable, "-c", "b'x' * 50_000_000"], tmp_path / "out")
    assert 50 < run.megabytes < ballast.nbytes / 2e6


def test_a_failing_program_is_reported(benchmark, tmp_path):
    with pytest.raises(click.ClickException, match="the reason"):
        benchmark.measure([sys.executable, "-c", "raise SystemExit('the ' + 'reason')"], tmp_path / "out")


def test_notices_outputs_that_differ(benchmark, tmp_path):
    def archive(name, **matrices):
        with TableWriter(f"ark:{tmp_path / name}", MATRIX) as writer:
            for key, matrix in matrices.items():
                writer.write(key, matrix)
        return SimpleNamespace(stdout=tmp_path / name)

    matrix = np.float32([[-9, -7], [-7, -9]])
    peer = archive("peer", a=matrix, b=matrix)
    assert benchmark.output_difference(archive("ours", a=matrix + 0.5, b=matrix - 0.5), peer) == 0.5
    assert benchmark.output_difference(archive("ours", a=matrix), peer) == np.inf
    assert benchmark.output_difference(archive("ours", a=matrix, b=matrix[:1]), peer) == np.inf
