"""Combining the last models of a training run, by whatever objective they were trained with."""

import logging
import math
from collections.abc import Callable, Sequence
from copy import deepcopy

from nnet.components.config_line import single_precision
from nnet.components.normalization import BatchNormComponent
from nnet.components.scope import Mode
from nnet.errors import NnetError, located
from nnet.model.arithmetic import add_network
from nnet.model.network import Network, with_members

_log = logging.getLogger(__name__)

# A network's objective per frame on some fixed data; higher is better.
# If the mode has `store_statistics`, it must add what it counts to the network's statistics.
Objective = Callable[[Network, Mode], float]


def combine(
    last: Network,
    earlier: Sequence[str],
    read: Callable[[str], Network],
    objective: Objective,
    mode: Mode,
    most_evaluations: int = 30,
) -> Network:
    """The best average of the last n models, with fresh batch-norm statistics.

    `earlier` names the models before `last`, latest first. Each is read when it is needed. `last` is used up.
    """

    def evaluate(network: Network) -> float:
        value = objective(network, mode)
        return value if math.isfinite(value) else -math.inf

    average, total = last, 1 + len(earlier)
    best, best_count = deepcopy(average), 1
    best_value = first_value = evaluate(average)
    _log.info("objective function using the last model is %g", first_value)
    stride = -(-total // most_evaluations)
    for count, name in enumerate(earlier, start=2):
        network = read(name)
        average.scale(single_precision((count - 1) / count))
        with located(name):
            add_network(average, network, 1 / count)
        del network
        if (count - 1) % stride == 0 or count == total:
            value = evaluate(average)
            _log.info("Combining last %d models, objective function is %g", count, value)
            if value > best_value:
                best, best_count, best_value = deepcopy(average), count, value
    _log.info("Combining %d nnets, objective function changed from %g to %g", best_count, first_value, best_value)
    if best_value == -math.inf:
        raise NnetError("no average of the models has a finite objective")
    refresh_statistics(best, objective)
    return best


def refresh_statistics(network: Network, objective: Objective) -> None:
    """If there is batch norm, count all statistics afresh: those of an average do not describe its activations.

    Dropout is on, as it was in training.
    """
    parts = (part for component in network.components.values() for part in with_members(component))
    if any(isinstance(part, BatchNormComponent) for part in parts):
        _log.info("Recomputing stats on nnet (affects batch-norm)")
        network.zero_statistics()
        objective(network, Mode(store_statistics=True))
        _log.info("Done recomputing stats.")
