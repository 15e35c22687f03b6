"""Updates stored statistics in the form that files hold them: averages, and the count of rows behind them."""

from nnet.components.scope import Scope
from nnet.tensor.expression import Tensor
from nnet.tensor.pattern import Shape

# Self-repair acts on this share of the minibatches, and more strongly to make up for it.
REPAIR_PROBABILITY = 0.5


def add_to_count(scope: Scope, name: str, amount: Tensor | float) -> None:
    count, variable = scope.statistic(name)
    (count + amount).store(variable)


def count_rows(scope: Scope, name: str, value: Tensor) -> None:
    add_to_count(scope, name, _rows(scope, value))


def count_events(scope: Scope, **events: Tensor) -> None:
    """Add to the count of each name the ones in a tensor [frames, sequences, 1]."""
    for name, happened in events.items():
        add_to_count(scope, name, scope.counted(happened).total())


def _rows(scope: Scope, value: Tensor) -> int:
    frames, sequences, *_ = scope.counted(value.detach()).shape
    return frames * sequences


class RunningAverages:
    """Adds the rows of `value`, each `blocks` times, to the count of this name. `share` is their weight in averages."""

    def __init__(self, scope: Scope, count_name: str, value: Tensor, blocks: int = 1) -> None:
        self._scope, rows = scope, _rows(scope, value) * blocks
        self.share = rows / (scope.statistic(count_name)[0] + rows)
        add_to_count(scope, count_name, rows)

    def mean(self, value: Tensor, *other_axes: int) -> Tensor:
        """Over the rows that count."""
        return self._scope.counted(value.detach()).mean(0, 1, *other_axes)

    def read(self, name: str, shape: Shape) -> Tensor:
        return self._scope.statistic(name, *shape)[0]

    def mix(self, name: str, average: Tensor, shape: Shape) -> None:
        old, variable = self._scope.statistic(name, *shape)
        (old * (1 - self.share) + average * self.share).store(variable)

    def mix_squares(self, name: str, mean_square: Tensor, shape: Shape) -> None:
        """For a statistic that is a root mean square."""
        old, variable = self._scope.statistic(name, *shape)
        (old.square() * (1 - self.share) + mean_square * self.share).sqrt().store(variable)
