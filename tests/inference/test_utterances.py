"""Inference on every backend, with no Kaldi installed."""

import numpy as np
import pytest

from nnet.backends.reference import ReferenceBackend
from nnet.inference.forward import ChunkShape, ForwardPass, InferenceOptions, Utterance
from nnet.inference.utterances import compute_utterances
from nnet.model.files import read_model
from tests.every_backend import BACKENDS, make_backend
from tests.random_data import network_of, read_matrices, relative_error
from tests.random_networks import random_network
from tests.training.small_network import FIXTURES


def kaldis_case():
    forward = ForwardPass(read_model(str(FIXTURES / "1.raw")).network, InferenceOptions(frame_subsampling_factor=3))
    return forward, [Utterance(*entry) for entry in read_matrices(FIXTURES / "feats").items()]


@pytest.mark.parametrize("name", BACKENDS)
def test_kaldis_output(name):
    forward, utterances = kaldis_case()
    outputs, expected = (
        dict(compute_utterances(forward, make_backend(name), utterances)),
        read_matrices(FIXTURES / "output"),
    )
    assert list(outputs) == list(expected)
    for key, output in outputs.items():
        assert relative_error(output, expected[key]) < 1e-4


def test_without_read_ahead_each_output_comes_before_the_next_input():
    forward, utterances = kaldis_case()
    remaining = iter(utterances)
    assert next(compute_utterances(forward, ReferenceBackend(), remaining, read_ahead=False))[0] == utterances[0].key
    assert next(remaining) is utterances[1]


@pytest.mark.parametrize("seed", range(10, 20))
def test_a_stream_of_utterances_equals_each_one_alone(seed):
    network = network_of(random_network(seed, chunk_dependent=False).config, statistics=True)
    random, subsampling = np.random.default_rng(seed), 1 + seed % 3
    forward, backend = ForwardPass(network, InferenceOptions(subsampling)), ReferenceBackend()
    lengths = random.choice([1, 2, 5, 17, 300, 2000], 12)
    utterances = [
        Utterance(str(n), random.standard_normal((size, network.dim("input")))) for n, size in enumerate(lengths)
    ]
    outputs = list(compute_utterances(forward, backend, utterances))
    for utterance, (key, output) in zip(utterances, outputs, strict=True):
        shape = ChunkShape(-(-len(utterance.features) // subsampling), 60, 60)
        padded = utterance.features.take(shape.input_times(subsampling), 0, mode="clip")
        assert key == utterance.key
        assert relative_error(output, forward.run(backend, shape, padded[:, None])[:, 0]) < 1e-5
