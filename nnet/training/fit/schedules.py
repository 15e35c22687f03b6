"""What changes over a run, as a function of the share of it that is done."""

from collections.abc import Mapping

import numpy as np

from nnet.components.base import Component
from nnet.components.config_line import quoted
from nnet.components.dropout import RandomComponent
from nnet.errors import NnetError, located
from nnet.training.fit.patterns import matching


def learning_rate(initial: float, final: float, warmup: float, step: int, steps: int) -> float:
    """Geometric from the first step to the last, times a linear rise over the share `warmup` of the steps."""
    rate = initial * (final / initial) ** (step / max(steps - 1, 1))
    return float(rate * min(1, (step + 1) / max(warmup * steps, 1)))


class DropoutSchedule:
    """`0,0@0.2,0.5@0.5,0`, or several such as `*=0,0.2,0 lstm*=0,0.3@0.75,0`, where the last match holds."""

    def __init__(self, text: str, components: Mapping[str, Component]) -> None:
        candidates = [name for name, component in components.items() if isinstance(component, RandomComponent)]
        self._corners: dict[str, tuple[list[float], list[float]]] = {}
        with located("--dropout-schedule"):
            for word in text.split():
                pattern, _, function = word.rpartition("=")
                corners = _parse_corners(function)
                self._corners |= dict.fromkeys(matching(pattern or "*", candidates, "dropout component"), corners)

    def proportions(self, done: float) -> dict[str, float]:
        """By component."""
        return {name: float(np.interp(done, *corners)) for name, corners in self._corners.items()}


def _parse_corners(function: str) -> tuple[list[float], list[float]]:
    """The shares of the run, and the proportion at each. A corner in the middle is at 0.5 unless it says otherwise."""
    try:
        first, *middle, last = function.split(",")
        corners = [(0.0, float(first))]
        for corner in middle:
            proportion, at, share = corner.partition("@")
            corners.append((float(share) if at else 0.5, float(proportion)))
        shares, proportions = map(list, zip(*corners, (1.0, float(last)), strict=True))
    except ValueError:
        raise NnetError(f"{quoted(function)} is not of a form such as 0,0.2,0 or 0,0@0.2,0.5@0.5,0") from None
    if not all(0 <= value <= 1 for value in shares + proportions) or shares != sorted(shares):
        raise NnetError(f"{quoted(function)} needs numbers from 0 to 1, and those after @ in rising order")
    return shares, proportions
