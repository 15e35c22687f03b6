"""Components that mask their input at random while training."""

import numpy as np

from nnet.components.base import Component
from nnet.components.fields import DIMENSION, NON_NEGATIVE, POSITIVE, PROPORTION, InFile, boolean, flag, integer, real
from nnet.components.scope import Scope
from nnet.errors import NnetError
from nnet.tensor.expression import Tensor


class RandomComponent(Component, abstract=True):
    """Draws no random numbers in test mode."""

    dim = integer(allowed=DIMENSION)

    dropout_proportion: float
    test_mode: bool

    @property
    def input_dim(self) -> int:
        return self.dim

    def is_testing(self, scope: Scope) -> bool:
        return self.test_mode or scope.mode.dropout_test_mode


def _per_column(rows: Tensor, columns: int) -> Tensor:
    """From a uniform number for each row, one for each of its columns."""
    return rows.hash(rows.constant(np.arange(columns)))


class DropoutComponent(RandomComponent):
    """Zeroes elements, or whole frames, and does not rescale the rest. Test mode scales by 1 - proportion."""

    dropout_proportion = real(allowed=PROPORTION)
    dropout_per_frame = boolean(False, in_file=InFile.NEWER)
    test_mode = boolean(False, in_file=InFile.NEWER)

    info_entries = "dim dropout-proportion dropout-per-frame"
    examples = (
        "dim=6 dropout-proportion=0.25",
        "dim=5 dropout-proportion=0.5 dropout-per-frame=true",
        "dim=5 dropout-proportion=0.1 test-mode=true",
    )

    def forward(self, scope: Scope) -> Tensor:
        x = scope.input()
        if self.is_testing(scope) or not self.dropout_proportion:
            return x * (1 - self.dropout_proportion)
        uniform = scope.random().hash(x.constant(np.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], 1)))
        return x * ((uniform if self.dropout_per_frame else _per_column(uniform, self.dim)) > self.dropout_proportion)


class GeneralDropoutComponent(RandomComponent):
    """One mask of `block_dim` columns for each sequence (and each `time_period` frames). Test mode is the identity."""

    block_dim = integer(lambda self: self.dim, allowed=DIMENSION)
    time_period = integer(0, allowed=NON_NEGATIVE)
    dropout_proportion = real(0.5, allowed=PROPORTION)
    specaugment_max_proportion = real(
        0.0, allowed=PROPORTION, token="<SpecAugmentMaxProportion>", in_file=InFile.IF_SET
    )
    specaugment_max_regions = integer(1, allowed=POSITIVE, token="<SpecAugmentMaxRegions>", in_file=InFile.IF_SET)
    test_mode = flag(False, in_file=InFile.IF_SET)
    continuous = flag(False, in_file=InFile.IF_SET)

    examples = (
        "dim=6",
        "dim=12 block-dim=4 time-period=3 dropout-proportion=0.2 continuous=true",
        "dim=10 specaugment-max-proportion=0.5 specaugment-max-regions=2",
        "dim=4 test-mode=true",
    )

    def forward(self, scope: Scope) -> Tensor:
        x, proportion = scope.input(self.block_dim), self.dropout_proportion
        if self.is_testing(scope) or not (proportion or self.specaugment_max_proportion):
            return x
        t, n = scope.frame_indexes()
        uniform = scope.random()  # one for each mask
        for index in (n, t // self.time_period) if self.time_period else (n,):
            uniform = uniform.hash(x.constant(index.reshape(*index.shape, *(1,) * (len(x.shape) - 2))))
        if self.specaugment_max_proportion:
            return x * self._band_mask(uniform)
        uniform = _per_column(uniform, self.block_dim)
        if self.continuous:
            return x * (uniform * (4 * proportion) + (1 - 2 * proportion))
        return x * ((uniform > proportion) * (1 / (1 - proportion) if proportion < 1 else 0))

    def _band_mask(self, uniform: Tensor) -> Tensor:
        """Zeroes one band of columns, which wraps around. Each further region comes from mirroring half the circle."""
        size, half = self.block_dim, self.block_dim // 2

        def below(limit: int, draw: int) -> Tensor:
            return (uniform.hash(draw) * limit).floor()

        def around(columns: Tensor) -> Tensor:
            return columns + (columns < 0) * size

        columns = uniform.constant(np.arange(size))
        for region in range(1, self.specaugment_max_regions):
            # Where a column lies matters only relative to the next random start, so it is kept relative.
            columns = around(columns - below(size, 1 + region))
            columns = (columns > half).choose(columns, half - columns)
        width = below(int(size * self.specaugment_max_proportion + 0.5) + 1, 0)
        return around(columns - below(size, 1)) > width - 1

    def check(self) -> None:
        self.check_blocks(self.block_dim)
        if not self.specaugment_max_proportion:
            self.specaugment_max_regions = 1  # Kaldi cannot read the regions without the proportion
        elif self.continuous:
            raise NnetError("continuous=true cannot be combined with specaugment-max-proportion")

    def describe(self, singular_values: bool) -> list[str]:
        specaugment = "specaugment-max-proportion specaugment-max-regions" if self.specaugment_max_proportion else ""
        return self.entries(f"dim block-dim dropout-proportion continuous? {specaugment} time-period?")
