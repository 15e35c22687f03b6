"""nnet-report, on runs in every state."""

import shutil
from html.parser import HTMLParser

import numpy as np
import pytest

from nnet.cli.main import run
from nnet.model.files import read_model, write_network
from nnet.training.fit.folder import START, read_checkpoint
from tests.cli.outcomes import the_error
from tests.model.inspection.views import MARKUP, with_markup
from tests.random_data import succeed
from tests.training.fit.runs import FIXTURES, before_each_step, interrupt, results_of, write_inputs

FLAGS = ("--num-epochs=3", "--minibatch-size=4", "--initial-learning-rate=0.05")
TAGS = """html head meta style title body header main section h1 h2 p b dl dt dd div ul li details summary table thead
tbody tr th td figure figcaption svg g path rect text polyline circle"""


class Page(HTMLParser):
    """It must be well nested, and made only of elements and attributes that load and run nothing."""

    def __init__(self, path):
        super().__init__()
        self.open, self.texts, self.rows, self.curves = [], [], [], []
        self.feed(path.read_text("utf-8"))
        assert not self.open
        self.text = "".join(self.texts)

    def handle_starttag(self, tag, attributes):
        assert tag in TAGS.split()
        assert not [name for name, _ in attributes if name.startswith(("on", "src", "href", "style"))]
        self.open += [tag] * (tag != "meta")
        if tag == "tr":
            self.rows.append([])
        if tag == "polyline":
            self.curves.append(np.array([own.split(",") for own in dict(attributes)["points"].split()], float))

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        self.texts.append(data)
        if "td" in self.open:
            self.rows[-1].append(data)

    def row(self, name):
        return next(row[1:] for row in self.rows if row[:1] == [name])


def reported(folder, *flags):
    succeed("report", *flags, folder)
    return Page(folder / "report.html")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    model, egs = write_inputs(folder := tmp_path_factory.mktemp("finished"))
    succeed("fit", *FLAGS, f"--valid-egs={egs}", model, egs, folder / "run")
    return folder


def test_a_finished_run(finished):
    page = reported(finished / "run")
    for text in ("Finished.", "3 of 3", "Objective of 'output'", "Accuracy of 'output'", "affine tanh norm dropout"):
        assert text in page.text
    before, after = (read_model(str(finished / name)).network.components for name in ("0.raw", "run/final.raw"))
    old, new = (np.append(own["top"].weights, own["top"].bias) for own in (before, after))
    share, *norms = page.row("top")
    expected = np.linalg.norm([old, new, new - old], axis=1)
    assert list(map(float, norms)) == pytest.approx(expected, 1e-3)
    assert float(share[:-1]) == pytest.approx(100 * expected[2] / expected[:2].max(), 0.005)
    slopes = [float(own) for own in page.row("low.tanh")[3].split("/")]
    assert slopes == pytest.approx(np.percentile(after["low.tanh"].deriv_avg, [5, 50, 95]), abs=0.0051)
    assert [len(own) for own in page.curves[-2:]] == [4, 4]  # each layer's start, and three epochs
    assert all(np.isfinite(own).all() for own in page.curves)


def test_the_checkpoint_has_the_distances_of_each_epoch(finished):
    _, progress, arrays = read_checkpoint(f"{finished}/run/checkpoint.npz")
    start = read_model(str(finished / "0.raw")).network.components["low.affine"].weights
    assert [own["step"] for own in progress["distances"]] == [6, 12, 18]
    distance = np.linalg.norm(arrays["parameter:low.affine:weights"] - start)
    assert progress["distances"][-1]["distances"]["low.affine"] == pytest.approx(distance, 1e-5)


@pytest.mark.parametrize("step", [1, 8])
def test_a_killed_run_is_shown_and_ends_as_if_it_never_stopped(tmp_path, finished, step):
    egs = f"ark:{finished}/egs"
    arguments = (*FLAGS, f"--valid-egs={egs}", finished / "0.raw", egs, tmp_path)
    interrupt(step, *arguments)
    page = reported(tmp_path)
    assert "Running or interrupted" in page.text
    assert f"checkpoint.npz, after step {min(step, 6)}." in page.text
    assert float(page.row("low")[-1]) > 0
    (tmp_path / START).unlink()
    succeed("fit", *arguments)
    assert results_of(tmp_path) == results_of(finished / "run")
    for name in ("checkpoint.npz", START):
        assert (tmp_path / name).read_bytes() == (finished / "run" / name).read_bytes()


def test_a_running_run_is_not_disturbed(tmp_path, finished):
    egs, pages = f"ark:{finished}/egs", []
    with before_each_step(lambda _, step: step == 13 and pages.append(reported(tmp_path))):
        succeed("fit", *FLAGS, f"--valid-egs={egs}", finished / "0.raw", egs, tmp_path)
    assert "2 of 3" in pages[0].text
    assert results_of(tmp_path) == results_of(finished / "run")


def test_a_run_that_gave_up(tmp_path):
    model, egs = write_inputs(tmp_path, spoil=dict.fromkeys(range(2, 22), np.nan))
    assert run(["fit", "--minibatch-size=1", "--shuffle=false", str(model), egs, str(tmp_path / "run")]) == 1
    page = reported(tmp_path / "run")
    assert "Diverged." in page.text
    assert "Steps skipped: 10" in page.text


def test_a_model_that_is_not_finite(tmp_path, finished):
    folder = shutil.copytree(finished / "run", tmp_path / "run")
    network = read_model(str(folder / "final.raw")).network
    network.components["top"].bias[0] = network.components["low.norm"].stats_var[0] = np.inf
    network.components["low.tanh"].deriv_avg[0] = np.nan
    write_network(network, str(folder / "final.raw"))
    assert "top bias: 1 of 2 values are NaN or infinite" in reported(folder).text


def test_a_run_of_an_earlier_release_needs_its_model_for_the_whole_page(tmp_path, finished, capfd):
    folder = shutil.copytree(FIXTURES / "version-1", tmp_path / "run")
    page = reported(folder)
    assert "Objective of 'output'" in page.text
    assert "--model" in page.text
    assert float(reported(folder, f"--model={folder}/0.raw").row("top")[-1]) > 0
    assert "is not the model that" in the_error(capfd, "report", f"--model={finished}/run/final.raw", folder)


def test_names_paths_and_options_stay_text(tmp_path, monkeypatch):
    model, egs = write_inputs(tmp_path)
    write_network(with_markup(read_model(str(model)).network, MARKUP), str(model))
    monkeypatch.chdir(tmp_path)
    folder = "|<b onload='x'>\"&amp;; touch touched #"
    succeed("fit", *FLAGS, f"--freeze={MARKUP[0]}", model, egs, "run")
    metrics = (tmp_path / "run").rename(folder) / "metrics.jsonl"
    metrics.write_text(metrics.read_text().replace('"output"', r'"\"><i>"'))
    succeed("report", folder)
    page = Page(tmp_path / folder / "report.html")
    assert page.texts.count(folder) == 1
    assert all(page.row(name)[0] == "0%" for name in MARKUP)
    assert page.row("--freeze") == [MARKUP[0]]
    assert "Objective of '\"><i>'" in page.texts
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metrics.jsonl", '\n{"event": "train", "step": 1}\n', "metrics.jsonl: line 2"),
        ("metrics.jsonl", '{"event": "valid", "step": 1, "epoch": 1, "objective": {"a": ""}}', "line 1"),
        ("checkpoint.npz", "none", "is damaged"),
        ("checkpoint.npz", None, "has no checkpoint.npz"),
        (START, "none", START),
    ],
)
def test_a_damaged_run_leaves_the_old_page(tmp_path, finished, capfd, name, content, message):
    folder = shutil.copytree(finished / "run", tmp_path / "run")
    (folder / "report.html").write_text("old")
    (folder / name).write_text(content) if content else (folder / name).unlink()
    assert message in the_error(capfd, "report", folder)
    assert (folder / "report.html").read_text() == "old"
