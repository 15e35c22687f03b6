"""The numerator and the denominator on every backend, against a plain forward-backward in double precision."""

import numpy as np
import pytest

from nnet.data.trellis import concatenated, trellis_of
from nnet.io.fst import Arcs, arcs_of
from nnet.training.forward_backward import IMPOSSIBLE, Capacity, Denominator, Numerator
from tests.backends.evaluation import evaluate
from tests.chain_data import KINDS, PDFS, forward_backward, random_fsts, random_graph
from tests.every_backend import BACKENDS, make_backend


def both_results(likelihood):
    return [likelihood.log, likelihood.posteriors()]


def numerator_results(backend, fsts, kind, output, capacity=None):
    frames, sequences, columns = output.shape
    trellis = trellis_of(fsts, kind == "end-to-end", frames, sequences, columns)
    numerator = Numerator("output", frames, sequences, capacity or Capacity.of(trellis))
    numerator.write(backend, trellis)
    return evaluate(backend, lambda own: both_results(numerator.likelihood(own)), output)


def assert_agree(results, expected):
    logs, posteriors = zip(*expected, strict=True)
    np.testing.assert_allclose(results[0].ravel(), logs, rtol=2e-6, atol=1e-5)
    np.testing.assert_allclose(results[1], np.stack(posteriors, 1), atol=5e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("frames", "sequences", "states", "leak", "size"),
    [(1, 1, 3, 0.1, 1), (7, 3, 5, 1e-5, 3), (5, 70, 11, 0.3, 25), (40, 16, 4, 0, 2)],
)
def test_denominator(backend, frames, sequences, states, leak, size):
    """Outputs beyond 30 are clamped, and the last column is one that the graph never uses."""
    random = np.random.default_rng(frames)
    fst, output = random_graph(random, states), size * random.standard_normal((frames, sequences, PDFS + 1))
    denominator = Denominator(arcs_of([fst])[0], fst.start)
    results = evaluate(make_backend(backend), lambda own: both_results(denominator.likelihood(own, leak)), output)
    scores = output.clip(-30, 30).swapaxes(0, 1)
    assert_agree(results, [forward_backward(fst, own, denominator.initial, leak) for own in scores])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("frames", "sequences", "size"), [(1, 1, 1), (6, 5, 2), (30, 2, 40)])
def test_numerator(backend, kind, frames, sequences, size):
    """The largest outputs give likelihoods far outside the range of single precision."""
    random = np.random.default_rng(frames)
    fsts, output = random_fsts(random, kind, sequences, frames), random.normal(0, size, (frames, sequences, PDFS))
    results = numerator_results(make_backend(backend), fsts, kind, output)
    assert_agree(results, list(map(forward_backward, fsts, output.swapaxes(0, 1))))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_capacity_changes_no_bit(backend, kind):
    random = np.random.default_rng(0)
    fsts, output = random_fsts(random, kind, 4, 9), random.normal(0, 3, (9, 4, PDFS))
    trellis = trellis_of(fsts, kind == "end-to-end", 9, 4, PDFS)
    tight, roomy = (
        numerator_results(make_backend(backend), fsts, kind, output, Capacity(trellis.layers, *sizes))
        for sizes in ((trellis.most_arcs, trellis.most_states), (256, 64))
    )
    assert [result.tobytes() for result in tight] == [result.tobytes() for result in roomy]


@pytest.mark.parametrize("seed", range(12))
def test_sequences_that_were_joined_are_cut_apart_again(seed):
    """A constant may move from one sequence to the next, but the total and the posteriors stay."""
    random = np.random.default_rng(seed)
    frames, sequences = random.integers(1, 7), random.integers(3, 7)
    fsts, output = random_fsts(random, "constrained", sequences, frames), random.normal(0, 2, (frames, sequences, PDFS))
    joined = [concatenated(fsts[:2]), concatenated(fsts[2:])] if seed % 2 else [concatenated(fsts)]
    logs, posteriors = numerator_results(make_backend("reference"), joined, "constrained", output)
    expected_logs, expected = zip(*map(forward_backward, fsts, output.swapaxes(0, 1)), strict=True)
    assert logs.sum() == pytest.approx(sum(expected_logs), abs=1e-4)
    np.testing.assert_allclose(posteriors, np.stack(expected, 1), atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("length", [2, 5])
def test_a_graph_with_no_path_of_the_right_length_is_impossible(backend, length):
    states = np.arange(length)
    line = Arcs(states, states + 1, states + 1, np.zeros(length), np.append(np.full(length, np.inf), 0)).packed()
    logs, _ = numerator_results(make_backend(backend), [line], "end-to-end", np.ones((4, 1, PDFS)))
    assert logs.item() < IMPOSSIBLE / 2
