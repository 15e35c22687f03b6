"""What Kaldi's scripts need of the programs under Kaldi's names."""

import json
import os
import re
import subprocess
import sys
from contextlib import redirect_stderr
from pathlib import Path

import pytest

from nnet.backends import selection
from nnet.backends.cuda.device import driver
from nnet.cli import kaldi_names
from nnet.cli.main import run
from tests.conftest import ROOT

TRAINING, CHAIN = (ROOT / "tests" / "fixtures" / name for name in ("training", "chain"))
COMPUTE_PROB = ["compute-prob", f"{TRAINING}/1.raw", f"ark:{TRAINING}/egs"]
NUMBER = r"-?[0-9.]+(?:e-[0-9]+)?"

# Prints what the scripts' own parsers find in the folder that it is given.
PARSE = """
import json, sys
from libs.nnet3.report import log_parse
from libs.nnet3.train import common
folder, key = sys.argv[1:]
print(json.dumps({
    "best": common.get_successful_models(2, folder + "/log/train.0.%.log", 0)[1],
    "objectives": log_parse.parse_prob_logs(folder, key),
    "changes": log_parse.parse_progress_logs_for_param_diff(folder, "Relative parameter differences"),
}))
"""


@pytest.fixture(scope="module", params=["nnet3", "chain"])
def experiment(request, tmp_path_factory):
    """A folder with the logs of one iteration. The second job starts from the first one's model, so it is better."""
    folder = tmp_path_factory.mktemp(request.param, numbered=False)
    (folder / "log").mkdir()
    if request.param == "chain":
        prefix, start, egs = "chain-", CHAIN / "0.raw", f"ark:{CHAIN}/constrained.merged.cegs"
        options, graph = ["--l2-regularize=0.001", "--xent-regularize=0.1"], [CHAIN / "den.fst"]
    else:
        prefix, start, egs, options, graph = "", TRAINING / "0.raw", f"ark:{TRAINING}/egs", [], []
    first, second = folder / "1.raw", folder / "2.raw"
    jobs = {
        "train.0.1": [f"{prefix}train", *options, start, *graph, egs, first],
        "train.0.2": [f"{prefix}train", *options, first, *graph, egs, second],
        "compute_prob_train.0": [f"{prefix}compute-prob", *options, second, *graph, egs],
        "compute_prob_valid.0": [f"{prefix}compute-prob", *options, first, *graph, egs],
        "progress.0": ["show-progress", first, second],
        "combine": [f"{prefix}combine", *options, *graph, second, first, egs, folder / "final.raw"],
    }
    for name, arguments in jobs.items():
        with open(folder / "log" / f"{name}.log", "w") as log, redirect_stderr(log):
            assert run([str(argument) for argument in arguments], as_kaldi=True) == 0
    # The parsers need grep to name the file, which it does only if there are several.
    for name in ("compute_prob_train", "compute_prob_valid", "progress"):
        (folder / "log" / f"{name}.1.log").touch()
    return folder


def found(experiment, log, pattern):
    return re.findall(f"^LOG {pattern}$", (experiment / "log" / f"{log}.log").read_text(), re.MULTILINE)


def test_the_lines_that_scripts_read(experiment):
    chain = experiment.name == "chain"
    prefix, penalty = ("chain-", rf" \+ {NUMBER} = {NUMBER}") if chain else ("", "")
    objective = rf"\(nnet3-{prefix}train:\S+\) Overall average objective function for 'output' is {NUMBER}{penalty}"
    assert len(found(experiment, "train.0.1", rf"{objective} over {NUMBER} frames\.")) == 1
    place = rf"\(nnet3-{prefix}compute-prob:PrintTotalStats\(\):nnet-{prefix}diagnostics\.cc:\d+\)"
    totals = rf"{place} Overall (\S+) for 'output' is {NUMBER}{penalty} per frame, over {NUMBER} frames\."
    measures = ["log-probability"] if chain else ["log-likelihood", "accuracy"]
    assert found(experiment, "compute_prob_valid.0", totals) == measures
    assert found(
        experiment, "combine", rf"\S+ Combining \d nnets, objective function changed from {NUMBER} to {NUMBER}"
    )
    assert found(experiment, "progress.0", r"\S+ Relative parameter differences per layer are \[ (?:\S+:\S+ )+\]")


@pytest.mark.shared
def test_the_scripts_own_parsers(experiment):
    if not os.environ.get("KALDI_ROOT"):
        pytest.skip("KALDI_ROOT does not name a checkout of Kaldi")
    steps = Path(os.environ["KALDI_ROOT"]) / "egs" / "wsj" / "s5" / "steps"
    key = "log-probability" if experiment.name == "chain" else "log-likelihood"
    parsed = json.loads(subprocess.check_output([sys.executable, "-B", "-c", PARSE, experiment, key], cwd=steps))
    assert parsed["best"] == 2
    values = [
        float(found(experiment, f"compute_prob_{part}.0", rf"\S+ Overall {key} for 'output' is (\S+) .*")[0])
        for part in ("train", "valid")
    ]
    assert parsed["objectives"] == [[0, *values]]
    assert parsed["changes"]["progress_per_component"]
    summary = subprocess.check_output([steps / "info" / f"{experiment.name}_dir_info.pl", experiment], text=True)
    assert re.search(r"nj=2\.\.2 combine=\S+ \(over \d\) .*log(prob|like):train/valid\[0", summary)


def test_our_own_names_keep_their_logs(capfd):
    assert run(COMPUTE_PROB) == 0
    assert re.search(r"LOG \(nnet-compute-prob:\w+\(\):\w+\.py:\d+\) Overall", capfd.readouterr().err)


@pytest.fixture
def requests(monkeypatch):
    """The (use_gpu, threads) of each backend that is asked for. All get the CPU."""
    asked, select = [], selection.select_backend
    monkeypatch.setattr(selection, "select_backend", lambda *request: asked.append(request) or select("no", 1))
    return asked


@pytest.mark.parametrize(
    ("as_kaldi", "variable", "options", "threads"),
    [(True, "", [], 1), (True, "4", [], 0), (True, "", ["--num-threads=0"], 0), (False, "", [], 0)],
)
def test_a_job_has_one_thread_unless_told_otherwise(as_kaldi, variable, options, threads, requests, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert run([COMPUTE_PROB[0], *options, *COMPUTE_PROB[1:]], as_kaldi) == 0
    assert requests == [("optional", threads)]


@pytest.mark.parametrize("use_gpu", ["yes", "wait"])
@pytest.mark.parametrize(
    ("as_kaldi", "missing", "falls_back"),
    [(True, "driver", True), (True, "extra", True), (True, None, False), (False, "driver", False)],
)
def test_the_cpu_stands_in_only_where_cuda_is_absent(
    use_gpu, as_kaldi, missing, falls_back, requests, monkeypatch, capfd
):
    def load_driver():
        if missing == "driver":
            raise selection.NoGpuError("there is no driver")

    monkeypatch.setattr(driver, "load_driver", load_driver)
    monkeypatch.setattr(kaldi_names, "find_spec", lambda _: missing != "extra")
    assert run([COMPUTE_PROB[0], f"--use-gpu={use_gpu}", *COMPUTE_PROB[1:]], as_kaldi) == 0
    assert requests[0][0] == ("no" if falls_back else use_gpu)
    assert bool(re.search(f"WARNING .* Using the CPU despite .*{missing}", capfd.readouterr().err)) == falls_back
