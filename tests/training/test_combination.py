import math

import numpy as np
import pytest

from nnet.components.scope import Mode
from nnet.errors import NnetError
from nnet.training.combination import combine
from tests.random_data import network_of

CONFIG = """
input-node name=input dim=1
component name=weight type=LinearComponent input-dim=1 output-dim=1
component name=norm type=BatchNormComponent dim=1
component-node name=weight component=weight input=input
component-node name=norm component=norm input=weight
output-node name=output input=norm
"""


def network_with(weight):
    network = network_of(CONFIG, statistics=True)
    network.components["weight"].weights[:] = float(weight)
    return network


def weight_of(network):
    return network.components["weight"].weights.item()


@pytest.mark.parametrize(("most_evaluations", "tried", "best"), [(30, [0, 1, 2, 3, 4], 2), (2, [0, 3, 4], 3)])
def test_any_objective_can_choose_the_average(most_evaluations, tried, best):
    weights, counts = [], []

    def objective(network, mode):
        if mode.store_statistics:
            counts.append(network.components["norm"].count)
        else:
            weights.append(weight_of(network))
        return -abs(weight_of(network) - 2) if weight_of(network) else math.nan

    combined = combine(network_with(0), ["2", "4", "6", "8"], network_with, objective, Mode(), most_evaluations)
    np.testing.assert_allclose([*weights, weight_of(combined)], [*tried, best], rtol=1e-6)
    assert counts == [0]


def test_diverged_models_are_an_error():
    with pytest.raises(NnetError, match="finite objective"):
        combine(network_with(0), ["1"], network_with, lambda network, mode: math.nan, Mode())
