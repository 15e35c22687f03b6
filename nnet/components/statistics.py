"""Updates stored statistics in the form that files hold them: averages, and the count of rows behind them."""

from nnet.components.scope import Scope
from nnet.tensor.expression import Tensor
from nnet.tensor.pattern import Shape


class RunningAverages:
    """Adds a minibatch of `rows` rows to the count of this name. `share` is its weight in the new averages."""

    def __init__(self, scope: Scope, count_name: str, rows: int) -> None:
        self._scope = scope
        count, variable = scope.statistic(count_name)
        self.share = rows / (count + rows)
        (count + rows).store(variable)

    def read(self, name: str, shape: Shape) -> Tensor:
        return self._scope.statistic(name, *shape)[0]

    def mix(self, name: str, average: Tensor, shape: Shape) -> None:
        old, variable = self._scope.statistic(name, *shape)
        (old * (1 - self.share) + average * self.share).store(variable)

    def mix_squares(self, name: str, mean_square: Tensor, shape: Shape) -> None:
        """For a statistic that is a root mean square."""
        old, variable = self._scope.statistic(name, *shape)
        (old.square() * (1 - self.share) + mean_square * self.share).sqrt().store(variable)
