"""How far each component's parameters have moved."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from nnet.model.chains import parts_of
from nnet.model.network import Network
from nnet.tensor.operations import Array

Parameters = dict[tuple[str, str], Array]  # by component or member, and attribute


def parameters_of(network: Network) -> Parameters:
    """The network's own arrays."""
    parts = parts_of(network.components)
    return {(name, key): array for name, component, _ in parts for key, array in component.parameters().items()}


def norm(array: Array) -> float:
    return math.sqrt(np.square(array, dtype=np.float64).sum())


def distances(start: Parameters, now: Mapping[tuple[str, str], Array]) -> dict[str, float]:
    """By component."""
    norms = defaultdict(list)
    with np.errstate(all="ignore"):
        for key, array in start.items():
            norms[key[0]].append(norm(now[key] - array))
    return {name: math.hypot(*own) for name, own in norms.items()}
