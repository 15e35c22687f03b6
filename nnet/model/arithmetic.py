"""Networks of one structure as vectors: sums, averages and dot products. `Network.scale` is the other operation."""

import logging
from copy import deepcopy

import numpy as np

from nnet.components.base import Component
from nnet.components.fields import AVERAGE, COUNT, Array
from nnet.errors import NnetError, located
from nnet.model.network import Network, with_members

logger = logging.getLogger(__name__)


def _parameter_arrays(component: Component) -> list[Array]:
    """Its own and its members', in Kaldi's order."""
    return [array for part in with_members(component) for array in part.parameters().values()]


def vectorize(component: Component) -> Array:
    """The parameters of an updatable component as one vector."""
    return np.concatenate([array.ravel() for array in _parameter_arrays(component)])


def dot_product(first: Array, second: Array) -> float:
    """Of two parameter vectors. Short single-precision sums are added in double, so long vectors lose no digits."""
    whole = len(first) // 256 * 256
    sums = np.vecdot(first[:whole].reshape(-1, 256), second[:whole].reshape(-1, 256))
    return float(sums.sum(dtype=np.float64) + first[whole:] @ second[whole:])


def check_alike(first: Network, second: Network) -> None:
    """Refuse networks whose components, taken in order, differ in type or size."""

    def outline(component: Component) -> str:
        sizes = [" x ".join(map(str, array.shape)) for array in _parameter_arrays(component)]
        types = "/".join(type(part).__name__ for part in with_members(component))
        return f"a {types} from {component.input_dim} to {component.output_dim} [{', '.join(sizes)}]"

    if len(first.components) != len(second.components):
        raise NnetError(f"it has {len(second.components)} components, but the first model has {len(first.components)}")
    for expected, (name, found) in zip(first.components.values(), second.components.items(), strict=True):
        if outline(found) != outline(expected):
            raise NnetError(f"component '{name}' is {outline(found)}, but in the first model it is {outline(expected)}")
    if list(first.components) != list(second.components):
        logger.warning("The models' components have different names, and are paired by their order.")


def add_network(target: Network, source: Network, factor: float) -> None:
    """target += factor × source. Statistics are pooled, with the source's counts scaled. Fixed weights stay."""
    check_alike(target, source)
    factor = float(np.float32(factor))
    with np.errstate(all="ignore"):  # a diverged model stays diverged
        for own, (name, other) in zip(target.components.values(), source.components.items(), strict=True):
            for array, addend in zip(_parameter_arrays(own), _parameter_arrays(other), strict=True):
                array += addend * np.float32(factor)
            for own_part, other_part in zip(with_members(own), with_members(other), strict=True):
                with located(f"component '{name}'"):
                    _pool_statistics(own_part, other_part, factor)


def interpolate(start: Network, end: Network, position: float) -> Network:
    """A new network, which is `start` at position 0 and `end` at 1."""
    between = deepcopy(end)
    between.scale(position)
    add_network(between, start, 1 - position)
    return between


def _count_name(component: Component, average: str) -> str:
    """The count behind an average: `oderiv_count` for `oderiv_rms`, and `count` if it has none of its own."""
    own = f"{average.partition('_')[0]}_count"
    return own if own in component.fields else "count"


def _sums(component: Component) -> dict[str, Array]:
    """Each stored average as a sum over frames, which is what can be added. Files hold roots and variances."""
    sums = {}
    for name in component.statistic_names(AVERAGE):
        mean = np.asarray(getattr(component, name), np.float64)
        if name.endswith("_rms"):
            mean = np.square(mean)
        elif name.endswith("_var"):
            mean = mean + np.square(getattr(component, name.replace("_var", "_mean")), dtype=np.float64)
        sums[name] = mean * getattr(component, _count_name(component, name))
    return sums


def _pool_statistics(target: Component, source: Component, factor: float) -> None:
    sums, addends = _sums(target), _sums(source)
    for name in target.statistic_names(COUNT):
        setattr(target, name, getattr(target, name) + factor * getattr(source, name))
    for name, total in sums.items():  # a mean comes before its variance
        if addends[name].size:  # an average is empty until something has been counted
            if total.size not in (0, addends[name].size):
                raise NnetError(f"its {name} has {addends[name].size} elements, but the first model's has {total.size}")
            total = factor * addends[name] + (total if total.size else 0)
        count = getattr(target, _count_name(target, name))
        mean = total / count if count else np.zeros_like(total)
        if name.endswith("_rms"):
            mean = np.sqrt(np.abs(mean))
        elif name.endswith("_var"):
            mean -= np.square(getattr(target, name.replace("_var", "_mean")))
        setattr(target, name, mean)
