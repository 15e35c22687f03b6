"""Exports agree with our own programs, from one frame up."""

import numpy as np
import pytest

from nnet.backends.selection import select_backend
from nnet.components.base import Component
from nnet.errors import NnetError
from nnet.export.framing import Embedding, Frames, is_embedding
from nnet.export.model import build_model
from nnet.export.runtime import check_model
from nnet.inference.forward import InferenceOptions
from tests.conftest import ROOT
from tests.export.comparison import TOLERANCE, embedding_error, frames_error
from tests.inference.test_xvectors import CUT, WHOLE
from tests.random_data import network_of
from tests.random_networks import random_network
from tests.recurrent_networks import KINDS, random_recurrent_network

LENGTHS = [1, 2, 3, 7, 20, 41]


def standard_network(name):
    network = network_of((ROOT / "tools" / "networks" / f"{name}.config").read_text(), statistics=True)
    random = np.random.default_rng(0)
    for component in network.components.values():
        for array in component.parameters().values():
            if not array.any():
                array[...] = random.standard_normal(array.shape, np.float32) * array.shape[-1] ** -0.5
    return network


@pytest.mark.parametrize("name", ["tdnnf-small", "tdnnf-large", "cnn-tdnnf", "tdnn-lstm"])
def test_standard_networks(name):
    error = frames_error(standard_network(name), [1, 5, 61], select_backend("no", 1), frame_subsampling_factor=3)
    assert error < TOLERANCE


def test_the_standard_xvector():
    assert embedding_error(standard_network("xvector"), [1, 30, 157], 100, select_backend("no", 1)) < TOLERANCE


def options_for(seed):
    return {
        "frame_subsampling_factor": 1 + seed % 3,
        "extra_left_context": 4 * (seed % 2),
        "extra_right_context": 3 * (seed % 5 == 0),
    }


# Seed 90 has a Const term in a convolution's optional tap.
@pytest.mark.parametrize("seed", [*range(12), 90])
@pytest.mark.parametrize("chunk_dependent", [False, True])
def test_random_feed_forward_networks(seed, chunk_dependent):
    config = random_network(seed, chunk_dependent=chunk_dependent, ivector=seed % 4 == 0).config
    assert frames_error(network_of(config, statistics=True), LENGTHS, **options_for(seed)) < TOLERANCE


@pytest.mark.parametrize(("seed", "kind"), list(enumerate([*KINDS, "bidirectional", "bidirectional"])))
def test_recurrences_pooling_and_attention(seed, kind):
    config = random_recurrent_network(seed, kinds=[kind], layers=1, ivector=seed % 4 == 0).config
    assert frames_error(network_of(config, statistics=True), LENGTHS, **options_for(seed)) < TOLERANCE


@pytest.mark.parametrize("name", sorted((CUT | WHOLE).keys() - {"recurrent", "two-windows"}))
def test_embeddings(name):
    lengths = [3, 22, 23, 31, 64, 950] + [10100] * (name in ("usual", "two-pools"))
    assert embedding_error((CUT | WHOLE)[name](), lengths, 22) < TOLERANCE


def test_only_pooling_over_the_utterance_makes_an_embedding():
    assert is_embedding(CUT["usual"]()) and is_embedding(CUT["two-pools"]())
    assert not any(is_embedding((CUT | WHOLE)[name]()) for name in ("short-window", "bypass", "no-pooling"))


class Custom(Component, abstract=True):
    """Stands for a component that a user adds."""

    input_dim = 3

    def __init__(self, forward):
        self.forward = forward


def network_with(forward):
    network = network_of("""
        input-node name=input dim=3
        component name=own type=NoOpComponent dim=3
        component-node name=mine component=own input=Offset(input, 1)
        output-node name=output input=mine""")
    network.components["own"] = Custom(forward)
    return network


def export(network):
    framing = Frames(network, InferenceOptions(), None)
    return check_model(build_model(framing), framing)


def test_a_new_component_needs_no_export_code():
    def forward(scope):
        x = scope.input()
        return (x > 0.1).choose(x * x.sigmoid(), x.exp() - 1).minimum(x.max(-1).floor() + 1)

    assert frames_error(network_with(forward), LENGTHS) < TOLERANCE


@pytest.mark.parametrize(
    ("forward", "complaint"),
    [
        (lambda scope: scope.input() * scope.random(), "node 'mine': it reads the variable 'seed'"),
        (lambda scope: scope.input().hash(1), "node 'mine': ONNX has no form of the operation 'hash'"),
        (lambda scope: scope.input() - scope.input().mean(0), "node 'mine': its computation follows no one pattern"),
        (lambda scope: scope.input() - scope.input().max(0), "onnxruntime differs from nnet-compute"),
        (lambda scope: scope.input().log(), "output is not finite"),
    ],
)
def test_what_cannot_be_exported_is_refused(forward, complaint):
    with pytest.raises(NnetError, match=complaint):
        export(network_with(forward))


def test_wide_pooling_is_refused_except_at_one_frame_of_a_feed_forward_embedding():
    with pytest.raises(NnetError, match="node 'pool': it reads 10001 frames"):
        export(CUT["usual"]())
    with pytest.raises(NnetError, match="node 'pool': it reads 10001 frames"):
        Embedding(WHOLE["recurrent"](), 22)
    with pytest.raises(NnetError, match="node 'pool': its computation follows no one pattern"):
        build_model(Embedding(WHOLE["two-windows"](), 22))
