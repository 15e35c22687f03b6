from pathlib import Path

import numpy as np
import pytest

from nnet.cli.main import run
from nnet.data.examples import Example, ExampleIo, SparseMatrix
from nnet.io.tokens import read_object
from nnet.model.files import write_network
from nnet.training import outputs
from nnet.training.lda import LdaStatistics
from tests.random_data import network_of, random_example, read_matrices, relative_error, succeed, write_examples

SPLICE = """
input-node name=input dim=3
input-node name=ivector dim=2
output-node name=output input=Append(Offset(input, -1), input, Offset(input, 2), ReplaceIndex(ivector, t, 0))
"""
LAYERS = """
input-node name=input dim=3
component name=affine type=AffineComponent input-dim=6 output-dim=5
component-node name=affine component=affine input=Append(Offset(input, -1), Offset(input, 1))
component name=norm type=BatchNormComponent dim=5 test-mode={}
component-node name=norm component=norm input=affine
output-node name=output input=norm
output-node name=other input=Append(Offset(norm, 2), input)
"""
CLASSES = 4


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def prepare(config):
    """Writes `model` and `egs`: examples of two lengths, a merged one, and a ragged one with its rows shuffled."""
    network, random = network_of(config, statistics=True), np.random.default_rng(0)
    write_network(network, "model")
    examples = [random_example(network, random, 1, range(6 if number % 4 else 3), labels=0) for number in range(21)]
    examples.insert(5, random_example(network, random, 3, labels=0))
    ragged = random_example(network, random, 3, ragged=True, labels=0)
    orders = [random.permutation(len(io.indexes)) for io in ragged.io]
    parts = zip(ragged.io, orders, strict=True)
    examples.insert(9, Example([ExampleIo(io.name, io.indexes[order], io.features[order]) for io, order in parts]))
    write_examples("egs", examples)
    return examples


def relabelled(example, labels):
    *inputs, output = example.io
    return Example([*inputs, ExampleIo("output", output.indexes, labels(len(output.indexes)))])


def random_labels(random, rows, dense=False):
    """Zero to two labels a row, a few of them negative. The last class never occurs."""
    counts = random.integers(0, 3, rows)
    classes = np.concatenate([np.sort(random.permutation(CLASSES - 1)[:count]) for count in counts]).astype(np.int32)
    weights = random.uniform(-0.1, 1, len(classes)).astype(np.float32)
    labels = SparseMatrix(CLASSES, np.r_[0, np.cumsum(counts)], classes, weights)
    return labels.dense() if dense else labels


def statistics_in(path):
    """The class weights, the class sums and the packed scatter of a binary file."""
    with read_object(path) as reader:
        reader.until(b"<ZERO_ACCS> ")
        counts = reader.vector()
        reader.expect("<FIRST_ACCS>")
        sums = reader.matrix()
        reader.until(b"FP ")
        dim = reader.integer()
        return counts, sums, reader.array(np.dtype("<f4"), dim * (dim + 1) // 2)


def assert_same_matrices(path, expected_path):
    actual, expected = read_matrices(path), read_matrices(expected_path)
    assert list(actual) == list(expected)
    assert max(relative_error(actual[key], expected[key]) for key in expected) < 1e-4


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (SPLICE, ["--binary=false"]),
        (LAYERS.format("true"), ["--apply-exp", "--output-name=other"]),
        (LAYERS.format("false"), []),
    ],
    ids=["splice", "test mode", "batch norm"],
)
def test_kaldis_outputs(config, flags, kaldi):
    prepare(config)
    succeed("compute-from-egs", *flags, "model", "ark:egs", "ark:ours")
    kaldi("nnet3-compute-from-egs", "--use-gpu=no", *flags, "model", "ark:egs", "ark:theirs")
    assert_same_matrices("ours", "theirs")


def test_batching_changes_neither_outputs_nor_their_order(monkeypatch):
    prepare(SPLICE)
    succeed("compute-from-egs", "model", "ark:egs", "ark,f:singly")
    monkeypatch.setattr(outputs, "_MOST_WAITING_VALUES", 700)
    succeed("compute-from-egs", "model", "ark:egs", "ark:batched")
    assert Path("batched").read_bytes() == Path("singly").read_bytes()


@pytest.mark.parametrize(("dense", "binary"), [(False, "true"), (True, "false")])
def test_kaldis_statistics_and_transform(dense, binary, kaldi):
    random = np.random.default_rng(1)
    write_examples("egs", [relabelled(own, lambda rows: random_labels(random, rows, dense)) for own in prepare(SPLICE)])
    succeed("acc-lda-stats", f"--binary={binary}", "model", "ark:egs", "ours")
    kaldi("nnet3-acc-lda-stats", f"--binary={binary}", "model", "ark:egs", "theirs")
    assert abs(Path("ours").stat().st_size - Path("theirs").stat().st_size) < 10
    transforms = []
    for name in ("ours", "theirs"):
        kaldi("sum-lda-accs", f"{name}.sum", name, name)
        kaldi("nnet-get-feature-transform", "--dim=2", f"{name}.mat", name)
        with read_object(f"{name}.mat") as reader:
            transform = reader.matrix()
        transforms.append(transform.T @ transform)  # The sign of each row is arbitrary.
    for actual, expected in zip(statistics_in("ours.sum"), statistics_in("theirs.sum"), strict=True):
        assert relative_error(actual, expected) < 1e-6
    assert relative_error(*transforms) < 1e-4


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize(("threshold", "tolerance"), [(0, 1e-6), (0.5, 0.03), (3, 0.1)])
def test_pruning_keeps_the_statistics_on_average(dense, threshold, tolerance):
    random = np.random.default_rng(2)
    features, labels = random.normal(2, 1, (6000, 3)), random_labels(random, 6000)
    weights = labels.dense().astype(np.float64)
    statistics = LdaStatistics(threshold)
    statistics.add(features, weights if dense else labels)
    statistics.write("stats", binary=True)
    counts, sums, scatter = statistics_in("stats")
    assert relative_error(counts, weights.sum(0)) < tolerance
    assert relative_error(sums, weights.T @ features) < tolerance
    within = np.zeros((3, 3))
    for own in weights.T[:-1]:
        centred = features - own @ features / own.sum()
        within += (centred.T * own) @ centred
    assert relative_error(scatter, within[np.tril_indices(3)]) < tolerance
    assert threshold < 1 or not (counts % threshold).any()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compute-from-egs --output-name=outptu model ark:egs ark:out", "model: the network has no output 'outptu'"),
        ("compute-from-egs model ark:empty ark:out", "no examples"),
        ("compute-from-egs model ark:nan ark:out", "key 'key002': 'input' holds a NaN"),
        ("compute-from-egs model ark:narrow ark:out", "key 'key001': 'input': the example has dimension 2"),
        ("compute-from-egs model ark:unlabelled ark:out", "key 'key000': it has no frames for 'output'"),
        ("compute-from-egs model ark:no-ivector ark:out", "ivector"),
        ("acc-lda-stats model ark:empty out", "no examples"),
        ("acc-lda-stats model ark:nan out", "key 'key002': 'input' holds a NaN"),
        ("acc-lda-stats model ark:two-widths out", "key 'key001': there are 4 classes, but earlier"),
        ("acc-lda-stats model ark:outside out", "outside: key 'key001': the label 9 is outside"),
        ("acc-lda-stats model ark:weightless out", "no statistics were accumulated"),
        ("acc-lda-stats --rand-prune=2 model ark:nan-weight out", "not finite"),
        ("acc-lda-stats --rand-prune=-1 model ark:egs out", "--rand-prune"),
    ],
)
def test_bad_input_gives_one_error_and_leaves_the_output(command, message, capsys):
    good = prepare(SPLICE)[1]
    features, *rest = good.io

    def with_input(values):
        return Example([ExampleIo("input", features.indexes, values), *rest])

    def weighing(weight):
        return relabelled(good, lambda rows: np.full((rows, CLASSES), weight, np.float32))

    def of_class(label):
        labels = SparseMatrix(CLASSES, np.arange(7), np.full(6, label, np.int32), np.ones(6, np.float32))
        return relabelled(good, lambda _: labels)

    write_examples("outside", [of_class(0), of_class(9), of_class(1)])
    write_examples("empty", [])
    write_examples("nan", [good, good, with_input(features.features * np.nan), good])
    write_examples("narrow", [good, with_input(features.features[:, :2])])
    write_examples("unlabelled", [Example(good.io[:2])])
    write_examples("no-ivector", [Example(good.io[::2])])
    write_examples("two-widths", [good, weighing(1)])
    write_examples("weightless", [weighing(0)])
    write_examples("nan-weight", [weighing(np.nan)])
    Path("out").write_text("old")
    assert run(command.split()) == 1
    (error,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("ERROR (")]
    assert message in error
    assert Path("out").read_text() == "old"
