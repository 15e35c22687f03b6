"""Decoding a frame at a time, against the network's forward pass over whole sequences."""

from itertools import product

import numpy as np
import pytest

from nnet.data.parallel_text import Sentence
from nnet.errors import NnetError
from nnet.inference import decoder
from nnet.inference.beam_search import BeamSearch, SearchOptions
from tests.every_backend import BACKENDS, make_backend
from tests.random_data import network_of
from tests.sequence_networks import DECODERS, PHONES, layer, sequence_config, teacher_forced

BEGIN, END, X, Y = 1, 2, 3, 4
SOURCES = [[3, 1, 2], [2], [1, 1, 3, 2, 2, 1, 3, 3, 2], [2, 3, 3], [1, 2]]


def decode(network, sources=SOURCES, backend="reference", with_attention=False, **options):
    search = BeamSearch(network, PHONES, SearchOptions(**options), with_attention)
    sentences = [Sentence(f"line {at}", "key", numbers) for at, numbers in enumerate(sources, 1)]
    found = dict(search.decode(make_backend(backend, np.float64), sentences))
    return [found[at] for at in range(len(sources))]


@pytest.mark.parametrize("kind", DECODERS)
def test_a_beam_that_holds_everything_finds_the_best_sequence(kind):
    network = network_of(sequence_config(*DECODERS[kind]))
    previous = np.array([[BEGIN, *symbols] for symbols in product((X, Y), repeat=4)]).T
    found = decode(network, beam_size=32, batch_size=3, min_length=2, max_length=4)
    for source, hypothesis in zip(SOURCES, found, strict=True):
        output, _ = teacher_forced(network, source, previous)
        totals = np.take_along_axis(output[:-1], previous[1:, :, None], 2)[:, :, 0].cumsum(0)[1:] + output[2:, :, END]
        length, best = np.unravel_index(totals.argmax(), totals.shape)
        assert hypothesis.numbers == previous[1 : length + 3, best].tolist()
        assert hypothesis.log_probability == pytest.approx(totals.max())


@pytest.mark.parametrize("kind", DECODERS)
def test_greedy_decoding_takes_the_best_symbol_each_time(kind):
    network = network_of(sequence_config(*DECODERS[kind]), seed=1)
    found = decode(network, beam_size=1, batch_size=2, max_length=6)
    assert any(hypothesis.numbers for hypothesis in found)
    for source, (numbers, *_) in zip(SOURCES, found, strict=True):
        output, _ = teacher_forced(network, source, np.array([[BEGIN, *numbers]]).T)
        assert (output[:, 0, END:].argmax(1) + END).tolist()[:6] == [*numbers, END][:6]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("node", ["", "lower"])
def test_the_weights_are_those_of_the_winner(backend, node):
    network = network_of(sequence_config(*DECODERS["stacked, with resets and a mask"]))
    sources = SOURCES[::3]
    found = decode(network, sources, backend, True, beam_size=3, min_length=3, max_length=5, attention_node=node)
    for source, hypothesis in zip(sources, found, strict=True):
        _, weights = teacher_forced(network, source, np.array([[BEGIN, *hypothesis.numbers]]).T)
        np.testing.assert_allclose(hypothesis.attention, weights[node or "top"][:, :, 0], atol=1e-12)
        assert hypothesis.positions.tolist() == list(range(len(source)))


def test_lengths_share_their_step_programs(monkeypatch):
    programs = []
    monkeypatch.setattr(decoder, "lower", lambda graph, lower=decoder.lower: programs.append(graph) or lower(graph))
    sources = [[1] * length for length in (1, 2, 3, 4, 5, 6) for _ in range(3)]
    decode(network_of(sequence_config(*DECODERS["plain"])), sources, batch_size=2, max_length=3)
    assert len(programs) == 6 + 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (layer("top", "Tanh", "dim=16", "input=Sum(phones, encoder)"), "reads other frames"),
        (layer("top", "Tanh", "dim=16", "input=Sum(phones, letters)"), "reads it at the frames of 'output'"),
        (layer("top", "Tanh", "dim=16", "input=IfDefined(Offset(phones, 1))"), r"it reads IfDefined\(Offset"),
        (layer("top", "Tanh", "dim=16", "input=Round(phones, 2)"), "it reads Round"),
        (layer("top", "AdditiveAttention", "input-dim=16 memory-dim=16", "input=phones memory=phones"), "on 'input'"),
        (
            layer("late", "Tanh", "dim=16", "input=IfDefined(Offset(phones, -1))")
            + "\n"
            + layer("top", "Tanh", "dim=16", "input=IfDefined(Offset(late, -1))"),
            "frames before t=0",
        ),
    ],
)
def test_a_decoder_that_cannot_be_stepped_is_refused(line, message):
    with pytest.raises(NnetError, match=f"cannot be computed a frame at a time: .*{message}"):
        decode(network_of(sequence_config(line)))


def test_a_source_too_short_for_the_encoder_is_named():
    wiring = "input=phones memory=Sum(encoder, Offset(encoder, 1))"
    network = network_of(sequence_config(layer("top", "AdditiveAttention", "input-dim=16 memory-dim=16", wiring)))
    assert decode(network, SOURCES[:1], with_attention=True)[0].positions.tolist() == [0, 1]
    with pytest.raises(NnetError, match=r"line 2: cannot compute .* its memory \(encoder\) has none"):
        decode(network)


def test_a_diverged_model_is_refused():
    network = network_of(sequence_config(*DECODERS["plain"]))
    network.components["logits"].bias[0] = np.nan
    with pytest.raises(NnetError, match="not a number"):
        decode(network)
