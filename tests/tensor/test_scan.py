"""Scans and their derivatives, against plain loops in NumPy."""

import numpy as np
import pytest

from nnet.errors import NnetError
from nnet.tensor.expression import differentiate
from nnet.tensor.program import Loop, Product
from nnet.tensor.scan import Scan
from nnet.tensor.windows import Block, Spliced
from tests.backends.evaluation import evaluate, program_of
from tests.every_backend import BACKENDS, make_backend

FRAMES, SEQUENCES, DIM = 12, 3, 5


def recurrence(width, shifts):
    def function(x, input_weights, weights, gradient):
        scan = Scan(x.graph, FRAMES // width, shifts[0] < 0, tracked=True)
        total = Spliced([Block.of_rows(x)]).times(input_weights)
        for shift in shifts:
            total += Spliced([Block.of_rows(scan.delayed("y", x.shape, shift))]).times(weights)
        y = total.tanh()
        scan.close({"y": y})
        gradients = differentiate([(y, gradient)])
        return [y, *(gradients[value] for value in (x, input_weights, weights))]

    return function


def by_hand(shifts, x, input_weights, weights):
    y = np.zeros_like(x)
    for t in range(FRAMES)[:: np.sign(shifts[0])]:
        y[t] = np.tanh(x[t] @ input_weights.T + sum(y[t - s] @ weights.T for s in shifts if 0 <= t - s < FRAMES))
    return y


def random_arguments():
    random = np.random.default_rng(0)
    shapes = [(FRAMES, SEQUENCES, DIM), (DIM, DIM), (DIM, DIM), (FRAMES, SEQUENCES, DIM)]
    return [random.standard_normal(shape) / 2 for shape in shapes]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("width", "shifts"), [(1, [1]), (3, [3]), (2, [-2]), (2, [2, 5]), (1, [-3, -1]), (6, [7])])
def test_values_and_gradients(backend, width, shifts):
    *arguments, gradient = random_arguments()
    y, *gradients = evaluate(make_backend(backend, np.float64), recurrence(width, shifts), *arguments, gradient)
    np.testing.assert_allclose(y, by_hand(shifts, *arguments), atol=1e-12)
    for number, actual in enumerate(gradients):
        direction = np.random.default_rng(number).standard_normal(actual.shape) * 1e-6
        moved = [[a + sign * direction if at == number else a for at, a in enumerate(arguments)] for sign in (1, -1)]
        change = ((by_hand(shifts, *moved[0]) - by_hand(shifts, *moved[1])) * gradient).sum() / 2
        assert (actual * direction).sum() == pytest.approx(change, rel=1e-6)


def test_only_the_recurrent_product_is_inside_each_loop():
    program, _ = program_of(recurrence(3, [3]), random_arguments())
    loops = [instruction for instruction in program.instructions if isinstance(instruction, Loop)]
    assert [(loop.steps, sum(isinstance(work, Product) for work in loop.body)) for loop in loops] == [(4, 1), (4, 1)]


def test_a_cycle_through_a_sum_over_frames_is_refused():
    def function(x):
        scan = Scan(x.graph, FRAMES, is_reversed=False, tracked=False)
        y = x + scan.delayed("y", x.shape, 1).sum(0)
        scan.close({"y": y})

    with pytest.raises(NnetError, match="all of its frames at once"):
        program_of(function, random_arguments()[:1])
