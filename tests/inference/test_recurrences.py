"""Recurrences, pooling, attention and the x index in nnet-compute, beside nnet3-compute."""

import numpy as np
import pytest

from nnet.cli.main import run
from nnet.inference.forward import ForwardPass, InferenceOptions, Utterance
from nnet.inference.utterances import compute_utterances
from nnet.model.files import write_network
from tests.every_backend import BACKENDS, make_backend
from tests.inference.test_against_kaldi import compare
from tests.random_data import network_of, relative_error, write_table
from tests.recurrent_networks import KINDS, random_recurrent_network

CHOICES = {
    "frames-per-chunk": [7, 20, 50, 1000],
    "frame-subsampling-factor": [1, 1, 2, 3],
    "extra-left-context": [0, 5, 12],
    "extra-right-context": [0, 3, 10],
    "extra-left-context-initial": [-1, 0, 2],
    "extra-right-context-final": [-1, 0, 7],
}


def check(kaldi, folder, seed, **switches):
    network, random = (
        network_of(random_recurrent_network(seed, **switches).config, seed, True),
        np.random.default_rng(seed),
    )
    write_network(network, str(folder / "model"))
    features = [random.standard_normal((length, network.dim("input")), np.float32) for length in (1, 7, 51, 130)]
    flags = [f"--{name}={random.choice(values)}" for name, values in CHOICES.items()]
    if "ivector" in network.input_names:
        ivectors = [
            random.standard_normal((-(-len(own) // 10), network.dim("ivector")), np.float32) for own in features
        ]
        flags += [f"--online-ivectors={write_table(folder / 'ivectors', ivectors)}", "--online-ivector-period=10"]
    compare(kaldi, folder, folder / "model", features, *flags)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_layer(kaldi, tmp_path, kind):
    check(kaldi, tmp_path, KINDS.index(kind), kinds=(kind,), layers=2)


@pytest.mark.parametrize("seed", [*range(12), 28])
def test_mixed_layers(kaldi, tmp_path, seed):
    check(kaldi, tmp_path, seed, ivector=seed % 4 == 3)


def outputs(network, backend, lengths, **options):
    random = np.random.default_rng(0)
    features = [random.standard_normal((length, network.dim("input")), np.float32) for length in lengths]
    utterances = [Utterance(str(number), own) for number, own in enumerate(features)]
    return dict(
        compute_utterances(ForwardPass(network, InferenceOptions(**options)), make_backend(backend), utterances)
    )


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("kind", ["lstm", "bidirectional", "round_cycle"])
def test_backends_agree(backend, kind):
    network = network_of(random_recurrent_network(0, kinds=(kind,), layers=1).config, statistics=True)
    actual, expected = (outputs(network, name, [9, 9], frames_per_chunk=12) for name in (backend, "reference"))
    assert relative_error(list(actual.values()), list(expected.values())) < 1e-5


def test_an_utterance_does_not_depend_on_those_batched_with_it():
    network = network_of(random_recurrent_network(0, kinds=("lstm",), layers=1).config, statistics=True)
    alone, together = (outputs(network, "cpu", lengths, frames_per_chunk=10) for lengths in ([33], [33, *range(1, 90)]))
    assert list(together) == list(map(str, range(90)))
    assert relative_error(together["0"], alone["0"]) < 1e-6


@pytest.mark.parametrize(
    ("feedback", "message"),
    [("IfDefined(a)", "no delay"), ("Sum(IfDefined(Offset(a, -1)), IfDefined(Offset(a, 1)))", "one direction")],
)
def test_a_cycle_that_cannot_be_computed_is_named(tmp_path, capsys, feedback, message):
    config = f"""
        input-node name=input dim=2
        component name=a type=AffineComponent input-dim=4 output-dim=2
        component-node name=a component=a input=Append(input, {feedback})
        output-node name=output input=a"""
    write_network(network_of(config), str(tmp_path / "model"))
    features = write_table(tmp_path / "feats", [np.ones((5, 2), np.float32)])
    assert run(["compute", str(tmp_path / "model"), features, f"ark:{tmp_path}/out"]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_node_that_no_output_needs_does_not_change_the_chunks(kaldi, tmp_path):
    unused = """
        component name=unused type=NoOpComponent dim={}
        component-node name=unused component=unused input=Round(input, 7)"""
    recurrent = random_recurrent_network(0, kinds=("rnn",), layers=1)
    network = network_of(recurrent.config + unused.format(recurrent.input_dims["input"]))
    write_network(network, str(tmp_path / "model"))
    features = [np.random.default_rng(0).standard_normal((40, network.dim("input")), np.float32)]
    compare(kaldi, tmp_path, tmp_path / "model", features, "--frames-per-chunk=10")
