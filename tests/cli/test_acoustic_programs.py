"""The nnet-am-* programs, and what the other programs do with a .mdl or with another kind of model."""

import pytest

from nnet.model.files import read_model
from tests.cli.outcomes import assert_same_words, messages, the_error, written
from tests.conftest import ROOT
from tests.model.kaldi_models import FIXTURES as MODELS
from tests.model.kaldi_systems import FIXTURES, TOPOLOGIES, make_tree
from tests.random_data import succeed
from tests.training.small_network import FIXTURES as TRAINING

RAW, MDL = TRAINING / "1.raw", MODELS / "chain.mdl"
SHARED = ROOT.parent / "shared"
FORMS = ("--binary=true", "--binary=false")


@pytest.fixture
def model(tmp_path):
    """A trained network with priors."""
    (tmp_path / "counts").write_text("[ 1 2 3 4 5 6 7 8 9.5 ]")
    succeed("am-init", MDL, RAW, tmp_path / "0.mdl")
    succeed("am-adjust-priors", tmp_path / "0.mdl", tmp_path / "counts", tmp_path / "1.mdl")
    return tmp_path / "1.mdl"


@pytest.mark.parametrize("name", ["hmm", "chain"])
def test_an_mdl_is_copied_as_kaldi_did(tmp_path, name):
    binary, text = MODELS / f"{name}.mdl", MODELS / f"{name}-text.mdl"
    assert written(tmp_path, "am-copy", binary) == binary.read_bytes()
    for source in (binary, text):
        assert written(tmp_path, "am-copy", "--binary=false", source) == text.read_bytes()


def test_a_tree_gives_the_transition_model_that_kaldi_made(tmp_path):
    expected = FIXTURES / "nnet3.mdl"
    assert written(tmp_path, "am-init", FIXTURES / "tree", FIXTURES / "topo", expected) == expected.read_bytes()


@pytest.mark.parametrize("topology", TOPOLOGIES)
@pytest.mark.parametrize(("width", "center"), [(1, 0), (2, 1), (3, 1), (4, 2)])
def test_trained_trees_give_kaldis_transition_model(kaldi, tmp_path, topology, width, center):
    make_tree(kaldi, tmp_path, topology, width, center, leaves=70)
    kaldi("copy-tree", "--binary=false", tmp_path / "tree", tmp_path / "tree.txt")
    for tree, form in zip(("tree", "tree.txt"), FORMS, strict=True):
        arguments = [form, tmp_path / tree, tmp_path / "topo", RAW]
        assert written(tmp_path, "am-init", *arguments) == kaldi("nnet3-am-init", *arguments, "-").stdout


def test_a_full_biphone_tree_gives_kaldis_transition_model(kaldi, tmp_path):
    kaldi("gmm-init-biphone", "--ci-phones=1", FIXTURES / "topo", 2, tmp_path / "gmm", tmp_path / "tree")
    arguments = [tmp_path / "tree", FIXTURES / "topo", RAW]
    assert written(tmp_path, "am-init", *arguments) == kaldi("nnet3-am-init", *arguments, "-").stdout


@pytest.mark.parametrize("source", ["GMM.mdl", "GMM.mdl.txt", "nnet1.mdl", "nnet2.mdl", "nnet3.mdl"])
def test_any_model_can_give_the_transitions(kaldi, tmp_path, source):
    expected = kaldi("nnet3-am-init", FIXTURES / source, RAW, "-").stdout
    assert written(tmp_path, "am-init", f"cat '{FIXTURES / source}' |", RAW) == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<State> 1", "<State> 2", "numbered in order"),
        ("1 2 3", "1 1 3", "each of them once"),
        ("1 2 3", "0 2 3", "between 1 and"),
        ("0.7", "0", "positive probabilities"),
        ("<Transition> 1", "<Transition> 2", "transitions to different states"),
        ("<Transition> 1 0.3", "", "no transition leads to state 1"),
        ("<SelfLoopPdfClass> 1", "<SelfLoopPdfClass> 2", "no gaps"),
        ("<State> 1", "<State> 1 <PdfClass> 0", "the last state"),
    ],
)
def test_a_bad_topology_is_explained(tmp_path, capfd, old, new, message):
    (tmp_path / "topo").write_text(TOPOLOGIES["chain"].replace(old, new))
    error = the_error(capfd, "am-init", FIXTURES / "tree", tmp_path / "topo", RAW, tmp_path / "out")
    assert message in error
    assert str(tmp_path / "topo") in error


def test_a_tree_must_cover_the_topology(tmp_path, capfd):
    (tmp_path / "tree").write_text("ContextDependency 1 0 ToPdf TE 0 2 ( NULL CE 0 ) EndContextDependency")
    error = the_error(capfd, "am-init", tmp_path / "tree", FIXTURES / "topo", RAW, tmp_path / "out")
    assert "no pdf for state 0 of the topology's phone 2" in error


def test_a_truncated_tree_is_an_error(tmp_path, capfd):
    data = (FIXTURES / "tree").read_bytes()
    for length in range(0, len(data) - 2, 97):
        (tmp_path / "cut").write_bytes(data[:length])
        assert "cut" in the_error(capfd, "am-init", tmp_path / "cut", FIXTURES / "topo", RAW, tmp_path / "out")


@pytest.mark.parametrize(
    "options",
    [
        "--binary=false",
        "--raw=true --learning-rate=0.03 --scale=0.9",
        f"--set-raw-nnet={TRAINING / '0.raw'}",
        f"--set-raw-nnet={MDL}",  # of another dimension, so the priors go
        "--prepare-for-test=true",
        "--edits=convert-to-fixed-affine --scale=2",  # the order matters
    ],
)
def test_am_copy_writes_kaldis_bytes(kaldi, model, tmp_path, options):
    arguments = [*options.split(), model]
    assert written(tmp_path, "am-copy", *arguments) == kaldi("nnet3-am-copy", *arguments, "-").stdout


def test_a_config_changes_the_context_of_an_mdl(kaldi, model, tmp_path):
    (tmp_path / "config").write_text("output-node name=output input=Offset(softmax, 2)\n")
    arguments = [f"--nnet-config={tmp_path}/config", model]
    assert written(tmp_path, "am-copy", *arguments) == kaldi("nnet3-am-copy", *arguments, "-").stdout


def test_am_info_prints_kaldis_lines(kaldi, model, capfd):
    for path in (model, model.with_name("0.mdl")):
        succeed("am-info", path)
        assert_same_words(capfd.readouterr().out, kaldi("nnet3-am-info", path).stdout, rtol=1e-3)


def test_priors_are_kaldis(kaldi, model, tmp_path, capfd):
    (tmp_path / "counts").write_text("[ 0.3 20 31 4e3 5 6.7 77 8 1 ]")
    arguments = [model, tmp_path / "counts"]
    expected = kaldi("nnet3-am-adjust-priors", *arguments, "-")
    assert written(tmp_path, "am-adjust-priors", *arguments) == expected.stdout
    assert_same_words(*("\n".join(messages(log, "Adjusting")) for log in (capfd.readouterr().err, expected.stderr)))


def test_priors_have_a_floor(tmp_path):
    (tmp_path / "counts").write_text("[ 0 1 1 2 ]")
    written(tmp_path, "am-adjust-priors", "--prior-floor=0.125", MDL, tmp_path / "counts")
    assert read_model(str(tmp_path / "out")).priors.tolist() == [0.125, 0.25, 0.25, 0.5]


@pytest.mark.parametrize("counts", ["1 2 3", "0 0 0 0", "1 -1 2 3", "1 nan 1 1", "1 inf 1 1"])
def test_bad_counts_are_refused(tmp_path, capfd, counts):
    (tmp_path / "vector").write_text(f"[ {counts} ]")
    assert "vector: the" in the_error(capfd, "am-adjust-priors", MDL, tmp_path / "vector", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("program", ["copy", "init", "average", "combine"])
def test_only_a_file_named_mdl_keeps_the_transitions_and_priors(model, tmp_path, program):
    (tmp_path / "config").write_text("output-node name=extra input=top\n")
    more = {"copy": [], "init": [tmp_path / "config"], "average": [RAW], "combine": [RAW, f"ark:{TRAINING / 'egs'}"]}
    raw = written(tmp_path, program, model, *more[program], name="out.raw")
    assert raw.startswith(b"\0B<Nnet3>")
    whole = written(tmp_path, program, model, *more[program], name="out.mdl")
    head, tail = model.read_bytes().split(b"<Nnet3>")[0], model.read_bytes().split(b"</Nnet3> ")[1]
    assert whole == head + raw[2:] + tail


def test_a_network_that_an_mdl_cannot_hold(model, tmp_path, capfd):
    edit = "--edits=rename-node old-name=output new-name=other"
    assert "needs the output node 'output'" in the_error(capfd, "am-copy", edit, model, tmp_path / "out.mdl")
    assert written(tmp_path, "copy", edit, model, name="out.mdl").startswith(b"\0B<Nnet3>")
    assert "as a raw model" in capfd.readouterr().err


def test_mistaken_arguments_are_explained(tmp_path, capfd):
    assert "this is a raw model" in the_error(capfd, "am-info", RAW)
    assert "must be its topology" in the_error(capfd, "am-init", FIXTURES / "tree", RAW, tmp_path / "out")
    assert "too many arguments" in the_error(capfd, "am-init", *"abcde")
    assert "this is a decision tree" in the_error(capfd, "info", FIXTURES / "tree")


READERS = [
    "info MODEL",
    "copy MODEL OUT",
    "init MODEL /dev/null OUT",
    "am-init MDL MODEL OUT",
    "am-info MODEL",
    "am-copy MODEL OUT",
    "am-copy --set-raw-nnet=MODEL MDL OUT",
    "am-adjust-priors MODEL /dev/null OUT",
    "average MDL MODEL OUT",
    "combine MODEL ark:/dev/null OUT",
    "show-progress MDL MODEL",
    "train MODEL ark:/dev/null OUT",
    "compute MODEL ark:/dev/null ark:OUT",
    "compute-prob MODEL ark:/dev/null",
    "compute-from-egs MODEL ark:/dev/null ark:OUT",
    "xvector-compute MODEL ark:/dev/null ark:OUT",
    "acc-lda-stats MODEL ark:/dev/null OUT",
    "xconfig --existing-model=MODEL /dev/null OUT",
]


@pytest.mark.parametrize("command", READERS)
def test_other_kinds_of_model_are_named(tmp_path, capfd, command):
    (tmp_path / "unknown").write_bytes(RAW.read_bytes().replace(b"TanhComponent>", b"WaveletComponent>"))
    causes = {tmp_path / "unknown": "unknown component type 'WaveletComponent'"}
    causes |= {path: f" {kind} " for kind in ("GMM", "nnet1", "nnet2") for path in FIXTURES.glob(f"{kind}.*")}
    assert len(causes) == 11
    for path, cause in causes.items():
        paths = {"MODEL": path, "MDL": MDL, "OUT": tmp_path / "out"}
        words = [
            next((word.replace(key, str(own)) for key, own in paths.items() if key in word), word)
            for word in command.split()
        ]
        assert cause in the_error(capfd, *words).partition(f"{path}: ")[2]
    assert not (tmp_path / "out").exists()


@pytest.mark.shared
@pytest.mark.parametrize("path", ["digits/xent/final.mdl", "digits/chain/final.mdl", "public-cases/kaldi/final.mdl"])
def test_real_models_agree_with_kaldi(kaldi, tmp_path, path):
    if not (SHARED / path).exists():
        pytest.skip(f"{path} is absent")
    for form in FORMS:
        assert (
            written(tmp_path, "am-copy", form, SHARED / path) == kaldi("nnet3-am-copy", form, SHARED / path, "-").stdout
        )
    arguments = ["--binary=false", "--prepare-for-test=true", SHARED / path]
    assert_same_words(
        written(tmp_path, "am-copy", *arguments), kaldi("nnet3-am-copy", *arguments, "-").stdout, atol=1e-5
    )
