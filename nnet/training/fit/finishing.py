"""From the end of training to the final model: the average of the last models, with fresh statistics and priors."""

import logging
import math
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from copy import deepcopy
from itertools import islice
from typing import NamedTuple

import numpy as np

from nnet.compiler.state import NetworkState
from nnet.data.epochs import Minibatch
from nnet.model.chains import synchronize
from nnet.model.files import Model
from nnet.model.network import Network
from nnet.model.priors import log_change, priors_from_counts
from nnet.tensor.operations import Array
from nnet.training.fit.probe import Probe
from nnet.training.fit.progress import Scores
from nnet.training.fit.resumable import PARAMETER, STATISTIC, Arrays, counted_statistics, of_kind, split_key
from nnet.training.minibatch import NotFiniteError
from nnet.training.objectives import Score

_log = logging.getLogger(__name__)

AVERAGE = "average"
_AVERAGED_SHARE = 0.1  # of a run, at most
_PRIOR_FLOOR = 1e-15


def averaged_steps(steps: int, steps_per_epoch: int, models: int) -> set[int]:
    """The step counts at which a model joins the average. They span the last epoch, or less in a short run."""
    span = min(steps_per_epoch, int(steps * _AVERAGED_SHARE))
    return {steps - span * number // models for number in range(models)}


def with_model_added(average: Arrays, count: int, arrays: Arrays) -> Arrays:
    """The average of `count` models. A parameter that never changes keeps every bit."""
    own = {AVERAGE + key.removeprefix(PARAMETER): array for key, array in of_kind(arrays, PARAMETER).items()}
    return {key: average[key] + (array - average[key]) / count for key, array in own.items()} if average else own


def as_parameters(average: Arrays) -> Arrays:
    return {PARAMETER + key.removeprefix(AVERAGE): array for key, array in average.items()}


class Refreshed(NamedTuple):
    arrays: Arrays
    objective: float  # per frame, over the main outputs; -inf if it could not be measured
    weight: float
    posteriors: Array | None


def refresh(
    probe: Probe,
    arrays: Arrays,
    dropout: Mapping[str, float],
    sample: Callable[[], Generator[Minibatch, None, None]],
    size: int,
    fault: Callable[[Scores], str],
) -> Refreshed:
    """Count the statistics afresh on the first `size` minibatches. Components that they do not reach keep theirs.

    If one has a `fault` or spoils the statistics, the count starts again without it, and looks after each.
    """
    cleared = arrays | {key: np.zeros_like(array) for key, array in of_kind(arrays, STATISTIC).items()}
    spoilers: set[int] = set()

    def count(careful: bool) -> bool:
        probe.start(cleared, dropout)
        with closing(sample()) as minibatches:
            for number, minibatch in enumerate(islice(minibatches, size)):
                if number in spoilers:
                    continue
                try:
                    is_bad = bool(fault(probe.measure(minibatch)))
                except NotFiniteError:
                    is_bad = True
                if is_bad or (careful and not all_finite(probe.arrays())):
                    spoilers.add(number)
                    return False
        return all_finite(probe.arrays())

    is_done = count(careful=False)
    while not is_done and len(spoilers) <= size // 2 and all_finite(cleared):
        is_done = count(careful=True)
    # A chain model's cross-entropy outputs only regularize it.
    scores = {name: own for name, own in probe.objectives.items() if not _regularizes(name, probe.objectives)}
    if not is_done or not (weight := sum(score.weight for score in scores.values())) > 0:
        return Refreshed(arrays, -math.inf, 0, None)
    objective = sum(score.total + score.penalty for score in scores.values()) / weight
    return Refreshed(
        arrays | counted_statistics(probe.arrays()), objective, scores.get("output", Score()).weight, probe.posteriors()
    )


def _regularizes(output: str, scores: Scores) -> bool:
    return output.endswith("-xent") and output.removesuffix("-xent") in scores


def all_finite(arrays: Arrays) -> bool:
    return all(np.isfinite(array).all() for array in arrays.values())


def network_with(network: Network, arrays: Arrays) -> Network:
    """A copy, with these parameters and statistics."""
    copy = deepcopy(network)
    components = NetworkState(copy).components
    for key, array in (of_kind(arrays, PARAMETER) | counted_statistics(arrays)).items():
        kind, name, attribute = split_key(key)
        value = array.astype(np.float32)
        setattr(
            components[name], attribute, value if kind == PARAMETER else value.ravel() if value.ndim else float(value)
        )
    synchronize(copy)
    return copy


def with_priors(model: Model, refreshed: Refreshed) -> Model:
    posteriors = refreshed.posteriors
    if posteriors is None:
        return model
    if not (refreshed.weight and abs(posteriors.sum() / refreshed.weight - 1) < 0.01):
        _log.warning("The priors stay as they were, since 'output' gave no log-probabilities.")
        return model
    priors = priors_from_counts(posteriors.astype(np.float32), len(posteriors), _PRIOR_FLOOR)
    log_change(model.priors, priors)
    return model._replace(priors=priors)
