"""How far a run has come, and what it has measured on the way."""

import math
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Any, Self

from nnet.training.fit.plot import Metric
from nnet.training.objectives import Score

Scores = dict[str, Score]  # by output


@dataclass
class Progress:
    """The fields are part of the checkpoint format. None depends on the clock."""

    step: int = 0  # how many are done or skipped
    interval_scores: Scores = field(default_factory=dict)  # since the last line of the metrics
    epoch_scores: Scores = field(default_factory=dict)
    first_objective: float | None = None  # the size of the first step's
    skipped: list[int] = field(default_factory=list)
    averaged: int = 0  # models
    metrics: list[Metric] = field(default_factory=list)
    finished: bool = False
    distances: list[dict[str, Any]] = field(default_factory=list)  # from the start, after each epoch

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        scores: dict[str, Any] = {
            key: {name: Score(*own) for name, own in stored[key].items()} for key in stored if "_scores" in key
        }
        return cls(**(stored | scores))

    def copy(self) -> Self:
        """The lines of the metrics never change, so they are shared."""
        return type(self)(**{key: copy(own) for key, own in vars(self).items()})

    def add(self, scores: Scores) -> None:
        for totals in (self.interval_scores, self.epoch_scores):
            for name, score in scores.items():
                totals[name] = totals.get(name, Score()).plus(score)


def averages(scores: Mapping[str, Score]) -> dict[str, float | None]:
    """For JSON, which has no NaN."""
    return {name: rounded(score.average) for name, score in scores.items()}


def rounded(value: float) -> float | None:
    return float(f"{value:.6g}") if math.isfinite(value) else None


def describe(metric: Metric) -> str:
    """Its objectives and accuracies."""
    parts = [
        f"{measure} for '{name}' is {'not finite' if value is None else value}"
        for measure in ("objective", "accuracy")
        for name, value in metric.get(measure, {}).items()
    ]
    return ", ".join(parts)
