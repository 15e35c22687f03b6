"""The log lines of a training run, in Kaldi's words."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence

from nnet.training.objectives import Score
from nnet.training.trainer import Outcome

_log = logging.getLogger(__name__)


class TrainingReport:
    """Logs the objectives every `print_interval` minibatches, and the totals on `finish`."""

    def __init__(self, print_interval: int) -> None:
        self._print_interval = print_interval
        self._minibatches = self._passes = self._limited_overall = 0
        self._limited: Counter[str] = Counter()
        self._recent: defaultdict[str, Score] = defaultdict(Score)
        self.totals: defaultdict[str, Score] = defaultdict(Score)

    def add(self, outcomes: Sequence[Outcome]) -> None:
        """The passes over one minibatch."""
        if self._minibatches % self._print_interval == 0:
            span = f"{self._minibatches - self._print_interval}-{self._minibatches - 1}"
            for name, score in self._recent.items():
                _log.info("Average objective function for '%s' for minibatches %s is %s.", name, span, _over(score))
            self._recent.clear()
        for suffix, outcome in zip(("", "_backstitch"), outcomes, strict=False):
            for name, score in outcome.scores.items():
                for scores in (self._recent, self.totals):
                    scores[name + suffix] = scores[name + suffix].plus(score)
            self._add_limits(outcome)
        self._minibatches += 1

    def _add_limits(self, outcome: Outcome) -> None:
        self._passes += 1
        if outcome.overall_factor == 0:
            _log.warning("Infinite parameter change in minibatch %d, will not apply.", self._minibatches)
            return
        limited = [name for name, factor in outcome.component_factors.items() if factor < 1]
        self._limited.update(limited)
        self._limited_overall += outcome.overall_factor < 1
        _log.debug("Max-change limited %d components; the global factor was %g.", len(limited), outcome.overall_factor)

    def finish(self) -> None:
        for name, score in sorted(self.totals.items()):
            _log.info("Overall average objective function for '%s' is %s.", name, _over(score))
            _log.info("[this line is to be parsed by a script:] log-prob-per-frame=%g", score.average)
        for name, count in self._limited.items():
            _log.info(
                "For %s, per-component max-change was enforced %g %% of the time.", name, 100 * count / self._passes
            )
        if self._limited_overall:
            _log.info(
                "The global max-change was enforced %g %% of the time.", 100 * self._limited_overall / self._passes
            )


def _over(score: Score) -> str:
    return f"{score.describe()} over {score.weight:g} frames"
