"""Bad input to nnet-train, nnet-compute and nnet-compute-prob: one clear error, and the old output stays."""

import numpy as np
import pytest

from nnet.backends import selection
from nnet.cli.main import run
from nnet.data.examples import Example, ExampleIo
from tests.random_data import network_of, random_example, read_matrices, succeed, write_examples, write_table
from tests.training.small_network import CONFIG, FIXTURES

MODEL, EGS, FEATURES = FIXTURES / "1.raw", f"ark:{FIXTURES}/egs", f"ark:{FIXTURES}/feats"


@pytest.fixture
def error_of(tmp_path, capsys):
    """Runs a program whose last argument, `out` or `ark:out`, exists already."""

    def failing(name, *arguments):
        output = tmp_path / "out"
        output.write_text("precious")
        before = set(tmp_path.iterdir())
        last = {"train": [output], "compute": [f"ark:{output}"], "compute-prob": []}[name]
        assert run([name, "--print-args=false", *map(str, (*arguments, *last))]) == 1
        assert output.read_text() == "precious"
        assert set(tmp_path.iterdir()) == before
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith(f"ERROR (nnet-{name}")
        return line

    return failing


@pytest.mark.parametrize(("name", "data"), [("train", EGS), ("compute", FEATURES), ("compute-prob", EGS)])
class TestEveryProgram:
    def test_truncated_model(self, error_of, tmp_path, name, data):
        (tmp_path / "cut.raw").write_bytes(MODEL.read_bytes()[:2500])
        assert "cut.raw: component " in error_of(name, tmp_path / "cut.raw", data)

    def test_truncated_data(self, error_of, tmp_path, name, data):
        with open(data.removeprefix("ark:"), "rb") as whole:
            (tmp_path / "cut").write_bytes(whole.read()[:-100])
        assert "cut: key 'key0" in error_of(name, MODEL, f"ark:{tmp_path}/cut")

    def test_no_data(self, error_of, name, data):
        assert "ark:/dev/null: there" in error_of(name, MODEL, "ark:/dev/null")

    def test_misspelt_option(self, error_of, name, data):
        assert "did you mean --use-gpu?" in error_of(name, "--use-gup=no", MODEL, data)

    def test_no_gpu(self, error_of, monkeypatch, name, data):
        def refuse(_local_rank):
            raise selection.NoGpuError("there is no driver")

        monkeypatch.setattr(selection, "_gpu_backend", refuse)
        assert error_of(name, "--use-gpu=yes", MODEL, data).endswith("--use-gpu=yes, but there is no driver")


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (np.ones((5, 7)), "its dimension is 7, but the model's 'input' has dimension 8"),
        (np.full((5, 8), np.nan), "it holds a NaN or an infinity"),
    ],
)
def test_bad_features(error_of, tmp_path, features, message):
    table = write_table(tmp_path / "feats", [np.ones((3000, 8)), features])
    assert error_of("compute", MODEL, table).endswith(f"{table}: utterance 'key001': {message}")


def test_a_missing_output_folder_is_found_before_training(tmp_path, capsys):
    assert run(["train", str(MODEL), "ark:no-such-egs", f"{tmp_path}/absent/1.raw"]) == 1
    assert "absent/1.raw: its folder does not exist" in capsys.readouterr().err


def test_priors_need_an_acoustic_model(error_of):
    assert "needs a .mdl" in error_of("compute", "--use-priors", MODEL, FEATURES)


def test_an_empty_utterance_is_skipped_with_a_warning(tmp_path, capsys):
    succeed(
        "compute", MODEL, write_table(tmp_path / "feats", [np.ones((0, 0)), np.ones((2, 8))]), f"ark:{tmp_path}/out"
    )
    assert list(read_matrices(tmp_path / "out")) == ["key001"]
    assert "Utterance key000 has no frames" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["train", "compute-prob"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda i, o: [ExampleIo("input", i.indexes, i.features[:, :7]), o], "has dimension 7, but the network has 8"),
        (lambda i, o: [i, ExampleIo("output", o.indexes, o.dense()[:, :5])], "has dimension 5, but the network has 9"),
        (lambda i, o: [ExampleIo("input", i.indexes, i.features * np.inf), o], "'input' holds a NaN or an infinity"),
        (
            lambda i, o: [ExampleIo("input", i.indexes + np.int32([0, 4, 0]), i.features), o],
            "missing input 'input' at t=",
        ),
        (lambda i, o: [ExampleIo("input", i.indexes * 0, i.features), o], "'input' has the frame t=0 twice"),
        (lambda i, o: [i, ExampleIo("outptu", o.indexes, o.features)], "no input or output 'outptu'"),
        (lambda i, o: [i], "no targets"),
    ],
)
def test_bad_example(error_of, tmp_path, name, damage, message):
    good = random_example(network_of(CONFIG), np.random.default_rng(0))
    line = error_of(name, MODEL, write_examples(tmp_path / "egs", [good, Example(damage(*good.io))]))
    assert "egs: example 'key001': " in line
    assert message in line


def test_flags_for_kaldis_internals_change_nothing(tmp_path):
    flags = ["--read-cache=none", "--optimization.memory-compression-level=2", "--compiler.cache-capacity=9"]
    for name, own in (("plain", []), ("tuned", flags)):
        succeed("train", *own, MODEL, EGS, tmp_path / name)
    assert (tmp_path / "plain").read_bytes() == (tmp_path / "tuned").read_bytes() != MODEL.read_bytes()


@pytest.mark.parametrize(("setting", "threads"), [(None, 6), ("2", 2), ("3,1", 3), ("64", 6), ("0", 6), ("many", 6)])
def test_default_threads(monkeypatch, setting, threads):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: set(range(6)), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", setting or "")
    assert selection.default_threads() == threads
