"""The chain programs, beside Kaldi's and its fixtures."""

from dataclasses import replace

import numpy as np
import pytest

from nnet.data.examples import CHAIN_EXAMPLE, Example
from nnet.data.merging import merge
from nnet.data.records import pack
from nnet.io.fst import format_fst, parse_fst
from nnet.model.files import read_model, write_network
from nnet.training.chain import ChainCriterion, ChainOptions
from nnet.training.forward_backward import Denominator
from nnet.training.trainer import Trainer, TrainingOptions
from tests.chain_data import CONFIG, FIXTURES, FLAGS, KINDS, PDFS, random_chain_example, random_graph
from tests.cli.outcomes import assert_same_words, messages, the_error, written
from tests.data.test_chain import examples_in
from tests.every_backend import BACKENDS, make_backend
from tests.random_data import network_of, parameters_of, relative_error, succeed, write_table

MODEL, DEN_FST = FIXTURES / "0.raw", FIXTURES / "den.fst"
OPTIONS = ChainOptions(leaky_hmm_coefficient=0.1, xent_regularize=0.1, l2_regularize=0.01)


def table(name):
    return f"ark:{FIXTURES}/{name}.cegs"


def change(network, examples, options=OPTIONS, backend="reference"):
    start = parameters_of(network)
    criterion = ChainCriterion(Denominator.read(str(DEN_FST)), options)
    trainer = Trainer(network, make_backend(backend), TrainingOptions(), criterion)
    outcomes = [trainer.train(example)[0] for example in examples]
    trainer.save()
    return parameters_of(network) - start, outcomes


def with_supervision(example, **changes):
    first, output = example.io
    return Example([first, replace(output, features=replace(output.features, **changes))])


def assert_same_messages(ours, theirs, pattern):
    assert_same_words(*("\n".join(sorted(messages(log, pattern))) for log in (ours, theirs)), atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_training_on_minibatches_merged_in_memory_gives_kaldis_model(kind, backend):
    records = list(map(pack, examples_in(FIXTURES / f"{kind}.cegs")))
    ours, _ = change(read_model(str(MODEL)).network, [merge(records[:4]), merge(records[4:])], backend=backend)
    assert relative_error(ours, parameters_of(FIXTURES / f"{kind}.raw") - parameters_of(MODEL)) < 1e-3


@pytest.mark.parametrize(
    ("kind", "shape", "flags"),
    [
        ("constrained", {}, ""),
        ("constrained", {"weight": 0.4}, "--xent-regularize=0.2 --l2-regularize=0.1 --momentum=0.5"),
        ("end-to-end", {}, "--apply-deriv-weights=false --leaky-hmm-coefficient=0.3 --print-interval=2"),
        ("end-to-end", {"names": ("output", "output-1")}, "--xent-regularize=0.1"),
        ("constrained", {}, "--xent-regularize=0.1 --backstitch-training-scale=0.3"),
    ],
)
def test_training_and_evaluation_beside_kaldi(kaldi, tmp_path, capfd, kind, shape, flags):
    random = np.random.default_rng(0)
    examples = [random_chain_example(random, kind, 6, **shape) for _ in range(4)]
    egs, flags = write_table(tmp_path / "egs", examples, CHAIN_EXAMPLE), flags.split()
    log = kaldi("nnet3-chain-train", "--use-gpu=no", *flags, MODEL, DEN_FST, egs, tmp_path / "kaldi.raw").stderr
    succeed("chain-train", "--use-gpu=no", *flags, MODEL, DEN_FST, egs, tmp_path / "ours.raw")
    assert_same_messages(capfd.readouterr().err, log, "Overall|Average")
    start, ours, theirs = map(parameters_of, (MODEL, tmp_path / "ours.raw", tmp_path / "kaldi.raw"))
    assert relative_error(ours - start, theirs - start) < 1e-3

    arguments = [
        *(flag for flag in flags if "regularize" in flag or "leaky" in flag),
        tmp_path / "kaldi.raw",
        DEN_FST,
        egs,
    ]
    succeed("chain-compute-prob", "--use-gpu=no", *arguments)
    assert_same_messages(capfd.readouterr().err, kaldi("nnet3-chain-compute-prob", *arguments).stderr, "Overall")


@pytest.mark.parametrize("flags", [(), FLAGS])
def test_combination_beside_kaldi(kaldi, tmp_path, capfd, flags):
    models = [FIXTURES / f"{name}.raw" for name in ("end-to-end", "constrained", "0")]
    arguments = ["--use-gpu=no", *flags, DEN_FST, *models, table("constrained.merged")]
    log = kaldi("nnet3-chain-combine", *arguments, tmp_path / "kaldi.raw").stderr
    succeed("chain-combine", *arguments, tmp_path / "ours.raw")
    assert_same_messages(capfd.readouterr().err, log, "Combining|Overall")
    ours, theirs = (read_model(str(tmp_path / name)).network for name in ("ours.raw", "kaldi.raw"))
    assert relative_error(parameters_of(ours), parameters_of(theirs)) < 1e-6
    assert relative_error(*(own.components["xent.norm"].stats_mean for own in (ours, theirs))) < 1e-4


@pytest.mark.parametrize(
    "flags",
    [
        "--frame-shift=1",
        "--frame-shift=-2",
        "--frame-shift=1 --left-context=1 --right-context=2",
        "--weights --outputs",
    ],
)
def test_copying_beside_kaldi(kaldi, tmp_path, flags):
    for name, value in (("weights", "0.5"), ("outputs", "output-1")):
        (tmp_path / name).write_text("".join(f"key{number} {value}\n" for number in range(8)))
        flags = flags.replace(f"--{name}", f"--{name}=ark:{tmp_path / name}")
    succeed("chain-copy-egs", *flags.split(), table("end-to-end"), f"ark:{tmp_path}/ours")
    theirs = kaldi("nnet3-chain-copy-egs", *flags.split(), table("end-to-end"), "ark:-").stdout
    assert (tmp_path / "ours").read_bytes() == theirs


@pytest.mark.parametrize("kind", KINDS)
def test_kaldi_trains_alike_on_what_we_merge(kaldi, tmp_path, kind):
    succeed("chain-merge-egs", "--minibatch-size=4", table(kind), merged := f"ark:{tmp_path}/merged")
    kaldi("nnet3-chain-train", "--use-gpu=no", *FLAGS, MODEL, DEN_FST, merged, tmp_path / "1.raw")
    start, ours, theirs = map(parameters_of, (MODEL, tmp_path / "1.raw", FIXTURES / f"{kind}.raw"))
    assert relative_error(ours - start, theirs - start) < 1e-3


def test_shuffling_and_subsets_keep_examples_whole(tmp_path):
    succeed("chain-shuffle-egs", table("constrained"), f"ark:{tmp_path}/shuffled")
    succeed("chain-subset-egs", "--n=3", table("constrained"), f"ark:{tmp_path}/subset")
    paths = (FIXTURES / "constrained.cegs", tmp_path / "shuffled", tmp_path / "subset")
    original, shuffled, subset = (path.read_bytes().split(b"</Nnet3ChainEg> ")[:-1] for path in paths)
    assert sorted(shuffled) == original != shuffled
    assert len(set(subset) & set(original)) == 3


@pytest.mark.parametrize("kind", KINDS)
def test_lda_statistics_beside_kaldi(kaldi, tmp_path, kind):
    config = "input-node name=input dim=5\noutput-node name=output input=Append(Offset(input, -1), input)"
    write_network(network_of(config), str(tmp_path / "init.raw"))
    arguments = ["--binary=false", tmp_path / "init.raw", table(kind)]
    theirs = kaldi("nnet3-chain-acc-lda-stats", *arguments, "-").stdout
    assert_same_words(written(tmp_path, "chain-acc-lda-stats", *arguments), theirs, atol=1e-4)


def test_graphs_that_outgrow_their_tables_get_larger_ones():
    random = np.random.default_rng(0)
    small = with_supervision(random_chain_example(random, "end-to-end"), fsts=[random_graph(random, 2)])
    large = with_supervision(small, fsts=[random_graph(random, 40)])
    unweighted = with_supervision(small, weights=np.zeros(1, np.float32))
    config = CONFIG.replace("l2-regularize=0.01", "")
    (_, [alone]), (_, [_, later]) = (change(network_of(config), own) for own in ([large], [unweighted, large]))
    assert later.scores == alone.scores


def test_the_penalty_on_outputs_beyond_the_range():
    config = f"""
    input-node name=input dim=5
    component name=top type=AffineComponent input-dim=5 output-dim={PDFS} param-stddev=0 learning-rate=0.01
    component-node name=top component=top input=input
    output-node name=output input=top"""
    example, changes = random_chain_example(np.random.default_rng(0), "constrained"), []
    for penalty in (0, 0.1):
        network = network_of(config)
        network.components["top"].bias[:3] = [40, -35, 29]
        options = ChainOptions(out_of_range_regularize=penalty, apply_deriv_weights=False)
        changes.append(change(network, [example], options)[0][-PDFS:])
    np.testing.assert_allclose(changes[1] - changes[0], 0.01 * 0.1 * 6 * np.array([-10, 5] + [0] * 7), atol=1e-5)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_minibatch_with_no_path_is_reported_and_gives_no_derivative(caplog, backend):
    example = random_chain_example(np.random.default_rng(0), "end-to-end", 2)
    example = with_supervision(example, fsts=[example.io[1].features.fsts[0], parse_fst(b"0 1 1 1\n1")])
    moved, [outcome] = change(network_of(CONFIG.replace("l2-regularize=0.01", "")), [example], backend=backend)
    assert not moved.any()
    assert (outcome.scores["output"].average, outcome.scores["output"].failures) == (-10, 1)
    assert "setting objective function to -10 per frame" in caplog.text


@pytest.mark.parametrize(
    ("den_pdfs", "egs_pdfs", "flags", "message"),
    [
        (12, PDFS, [], "den.txt has 12 pdfs, but the network's 'output' has dimension 9"),
        (4, PDFS, [], "den.txt has 4 pdfs, but 'output' has dimension 9"),
        (PDFS, 7, [], "the example has dimension 7, but the network has 9"),
        (PDFS, PDFS, ["--xent-regularize=0.1"], "needs an output 'output-xent'"),
        (PDFS, PDFS, ["--lwf-scale=0.1"], "not supported"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, capfd, den_pdfs, egs_pdfs, flags, message):
    random = np.random.default_rng(0)
    write_network(network_of(CONFIG.replace("name=output-xent ", "name=spare ")), str(tmp_path / "0.raw"))
    (tmp_path / "den.txt").write_bytes(format_fst(random_graph(random, 6, den_pdfs)))
    egs = write_table(tmp_path / "egs", [random_chain_example(random, "constrained", 2, pdfs=egs_pdfs)], CHAIN_EXAMPLE)
    arguments = ["--use-gpu=no", *flags, tmp_path / "0.raw", tmp_path / "den.txt", egs]
    assert message in the_error(capfd, "chain-train", *arguments, tmp_path / "1.raw")
    assert message in the_error(capfd, "chain-compute-prob", *arguments)
    assert not (tmp_path / "1.raw").exists()


def test_unequal_weights_cannot_be_stored_in_one_minibatch(tmp_path, capfd):
    random = np.random.default_rng(0)
    examples = [random_chain_example(random, "end-to-end", weight=weight) for weight in (1, 0.5)]
    egs = write_table(tmp_path / "egs", examples, CHAIN_EXAMPLE)
    assert "weights from 0.5 to 1" in the_error(capfd, "chain-merge-egs", egs, f"ark:{tmp_path}/out")


def test_models_that_fail_on_every_minibatch_are_not_combined(tmp_path, capfd):
    network = read_model(str(MODEL)).network
    network.components["top"].bias[0] = np.nan
    write_network(network, str(tmp_path / "nan.raw"))
    arguments = ["--use-gpu=no", *FLAGS, DEN_FST, tmp_path / "nan.raw", MODEL, table("constrained.merged")]
    assert "has a finite objective" in the_error(capfd, "chain-combine", *arguments, tmp_path / "out.raw")
