"""How a network changed between two iterations, in the log lines that Kaldi's scripts parse."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import TYPE_CHECKING

import numpy as np

from nnet.components.fields import Array
from nnet.components.scope import Mode
from nnet.errors import NnetError
from nnet.model.arithmetic import add_network, dot_product, interpolate, vectorize
from nnet.model.info import info_lines
from nnet.model.network import Network

if TYPE_CHECKING:
    from nnet.training.example_set import ExampleSet
    from nnet.training.trainer import TrainingOptions

_log = logging.getLogger(__name__)


def _vectors(network: Network) -> Iterator[Array]:
    return map(vectorize, network.updatable_components.values())


def _by_component(network: Network, values: Iterable[float]) -> str:
    entries = (f"{name}:{value:g} " for name, value in zip(network.updatable_components, values, strict=True))
    return f"[ {''.join(entries)}]"


def log_objective_change(
    old: Network,
    new: Network,
    examples: ExampleSet,
    options: TrainingOptions,
    segments: int,
    with_accuracy: bool,
    per_class: bool,
) -> None:
    """Each component's share of the change, by integrating the gradient along the line from `old` to `new`."""
    changes = np.zeros(len(old.updatable_components))
    for segment in range(segments):
        position = (segment + 0.5) / segments
        network = interpolate(old, new, position)
        evaluator = examples.evaluate(network, Mode(), with_accuracy)
        if not (score := evaluator.objectives.get("output")) or not score.weight:
            raise NnetError("the examples have no targets for 'output'")
        evaluator.log(per_class)
        _log.info("At position %g, objf per frame is %g", position, score.average)
        vectors = zip(_vectors(examples.gradient(network, options)), _vectors(old), _vectors(new), strict=True)
        slopes = np.array([dot_product(gradient, after - before) for gradient, before, after in vectors])
        changes += slopes / (score.weight * segments)
        _log.debug("By segment %d, objf change is %s", segment, _by_component(old, changes))
    _log.info("Total objf change per component is %s", _by_component(old, changes))


def log_parameter_change(old: Network, new: Network, singular_values: bool = False) -> None:
    if _log.isEnabledFor(logging.DEBUG):
        difference = deepcopy(old)
        add_network(difference, new, -1)
        info = "\n".join(info_lines(difference, singular_values))
        _log.debug("Printing info for the difference between the neural nets: %s\n", info)
    with np.errstate(all="ignore"):
        squares = [
            [dot_product(vector, vector) for vector in (after - before, before, after)]
            for before, after in zip(_vectors(old), _vectors(new), strict=True)
        ]
        changes, old_norms, new_norms = np.sqrt(squares).reshape(-1, 3).T
        _log.info("Parameter differences per layer are %s", _by_component(old, changes))
        _log.info("Norms of parameter matrices from <new-nnet-in> are %s", _by_component(new, new_norms))
        _log.info("Relative parameter differences per layer are %s", _by_component(old, changes / old_norms))
