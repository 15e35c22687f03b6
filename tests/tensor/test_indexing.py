"""Indexed sums on every backend, against one-hot matrices."""

import numpy as np
import pytest

from nnet.tensor.expression import differentiate
from nnet.tensor.indexing import Picked, SparseForm, indexed_max, indexed_sum
from nnet.tensor.scan import Scan
from tests.backends.evaluation import assert_close, evaluate
from tests.every_backend import BACKENDS, make_backend


def one_hot(table, rows):
    return (table == np.arange(rows)).astype(float)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("batch", "width"), [((1, 1), 1), ((3, 2), 1), ((2, 3), 7), ((1, 1), 64), ((1, 1), 1100)])
def test_tables_that_change_at_run_time(backend, batch, width):
    random, terms = np.random.default_rng(0), 70
    left, right = random.standard_normal((*batch, 5, width)), random.standard_normal((1, batch[1], terms, 1))
    gradient = random.standard_normal((*batch, 9, width))
    read, written = random.integers(-1, 5, (1, batch[1], terms, 1)), random.integers(-1, 8, (*batch, terms, 1))

    def function(left, right, gradient, read, written):
        result = indexed_sum([Picked(left, read), Picked(right)], written, 9)
        gradients = differentiate([(result, gradient)])
        return [result, gradients[left], gradients[right], indexed_max(right, written, 9).maximum(-9)]

    reading, writing = one_hot(read, 5), one_hot(written, 9)
    expected = [
        writing.swapaxes(2, 3) @ (reading @ left * right),
        reading.swapaxes(2, 3) @ (writing @ gradient * right),
        (writing @ gradient * (reading @ left)).sum((0, 3), keepdims=True),
        np.where(writing, right, -9).max(2)[..., None],
    ]
    results = evaluate(make_backend(backend), function, left, right, gradient, read, written)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_forward_algorithm_gives_posteriors_as_its_gradient(backend):
    random, (frames, states, labels, sequences) = np.random.default_rng(0), (6, 5, 4, 8)
    sources, targets, emitted = (random.integers(size, size=40) for size in (states, states, labels))
    weights, scores = random.random(40), random.random((frames, 1, labels, sequences))
    form = SparseForm([sources, targets, emitted], [states, states, labels], weights)

    def function(scores):
        scan = Scan(scores.graph, frames, is_reversed=False, tracked=True)
        start = scores.constant((np.arange(frames) == 0).reshape(-1, 1, 1, 1))
        alpha = form.contract(scan.delayed("alpha", (frames, 1, states, sequences), 1) + start, None, scores)
        scan.close({"alpha": alpha})
        total = alpha.slice(0, range(frames - 1, frames)).sum(2).log()
        return [total, differentiate([(total, total.constant(1).broadcast(total.shape))])[scores] * scores]

    alpha = np.ones((states, sequences))
    for frame in scores[:, 0]:
        alpha = one_hot(targets[:, None], states).T @ (alpha[sources] * weights[:, None] * frame[emitted])
    total, posteriors = evaluate(make_backend(backend), function, scores)
    assert_close(total.ravel(), np.log(alpha.sum(0)))
    assert_close(posteriors.sum(2), np.ones((frames, 1, sequences)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("width", [2, 16, 37, 64, 150])
def test_a_sparse_form_with_rows_that_nothing_reaches(backend, width):
    random, sizes = np.random.default_rng(width), (7, 30, 5)
    tables, weights = [random.integers(size, size=40) for size in sizes], random.random(40)
    form = SparseForm(tables, sizes, weights)
    left, right = random.standard_normal((2, 3, 7, width)), random.standard_normal((1, 3, width, 5))
    (result,) = evaluate(
        make_backend(backend), lambda a, c: [form.contract(a, None, c.transpose(0, 1, 3, 2))], left, right
    )
    terms = left[:, :, tables[0]] * weights[:, None] * right.swapaxes(2, 3)[:, :, tables[2]]
    assert_close(result, one_hot(tables[1][:, None], 30).T @ terms)
