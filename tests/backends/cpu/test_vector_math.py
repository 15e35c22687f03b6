"""The float32 exp, log and tanh, against float64."""

import numpy as np
import pytest

from nnet.backends.cpu.backend import CpuBackend
from tests.backends.cpu.targets import on_each_runnable_target
from tests.backends.evaluation import evaluate

LARGEST, SMALLEST = np.finfo(np.float32).max, np.finfo(np.float32).tiny
# The range of arguments, and the greatest error in units in the last place.
BOUNDS = {"exp": (-86, 88.72, 1.5), "log": (SMALLEST, LARGEST, 3), "tanh": (-LARGEST, LARGEST, 9)}


def computed(name, values, target):
    return evaluate(CpuBackend(target=target), lambda x: [getattr(x, name)()], values)[0]


@on_each_runnable_target
@pytest.mark.parametrize("name", BOUNDS)
def test_accuracy(name, target):
    lowest, highest, most_units = BOUNDS[name]
    normal = np.arange(0x00800000, 0x7F800000, 9973, dtype=np.int32).view(np.float32)
    values = np.concatenate([normal, -normal, np.linspace(0.125, 2, 100_001, dtype=np.float32)])
    values = values[(values >= lowest) & (values <= highest)]
    exact = getattr(np, name)(values.astype(np.float64))
    errors = np.abs(computed(name, values, target) - exact) / np.spacing(np.abs(exact).astype(np.float32))
    assert errors.max() <= most_units


SPECIAL = {
    "exp": [(0, 1), (-np.inf, 0), (-LARGEST, 0), (-86.5, 0), (88.73, np.inf), (LARGEST, np.inf), (np.inf, np.inf)],
    "log": [(1, 0), (0, -np.inf), (-0.0, -np.inf), (-SMALLEST, np.nan), (-np.inf, np.nan), (np.inf, np.inf)],
    "tanh": [(0, 0), (-0.0, -0.0), (10, 1), (-10, -1), (np.inf, 1), (-np.inf, -1)],
}


@on_each_runnable_target
@pytest.mark.parametrize("name", SPECIAL)
def test_special_values(name, target):
    values, expected = np.array([*SPECIAL[name], (np.nan, np.nan)], np.float32).T
    assert str(computed(name, values, target).tolist()) == str(expected.tolist())


def test_the_caller_still_has_denormal_numbers_afterwards():
    computed("exp", np.ones(3), None)
    assert (SMALLEST / np.float32(4)).view(np.int32) == 1 << 21
