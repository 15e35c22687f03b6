"""Components that mask their input at random while training."""

from __future__ import annotations

import numpy as np

from nnet.components.base import Component
from nnet.components.config_line import ConfigLine
from nnet.components.fields import DIMENSION, NON_NEGATIVE, POSITIVE, PROPORTION, InFile, boolean, flag, integer, real
from nnet.components.scope import Scope
from nnet.errors import NnetError
from nnet.tensor.expression import Tensor, concatenate

SCHEDULED = "dropout_proportion"  # the attribute that a schedule keeps in a variable


class RandomComponent(Component, abstract=True):
    """Draws no random numbers in test mode."""

    dim = integer(allowed=DIMENSION)

    dropout_proportion: float
    test_mode: bool
    is_scheduled = False  # whether the proportion changes while the programs stay the same

    @property
    def input_dim(self) -> int:
        return self.dim

    def is_testing(self, scope: Scope) -> bool:
        return self.test_mode or scope.mode.dropout_test_mode

    @property
    def drops(self) -> bool:
        return self.is_scheduled or self.dropout_proportion > 0

    def proportion(self, scope: Scope) -> Tensor | float:
        return scope.statistic(SCHEDULED)[0] if self.is_scheduled else self.dropout_proportion


def _per_row(scope: Scope, frames: int, sequences: int) -> Tensor:
    """[frames, sequences, 1] uniform numbers."""
    seed = scope.random()
    return seed.hash(seed.constant(np.arange(frames * sequences).reshape(frames, sequences, 1)))


def _per_column(rows: Tensor, columns: int) -> Tensor:
    """From a uniform number for each row, one for each of its columns."""
    return rows.hash(rows.constant(np.arange(columns)))


def _around_one(uniform: Tensor, proportion: Tensor | float) -> Tensor:
    """A continuous mask, within twice the proportion of 1."""
    return uniform * (4 * proportion) + (1 - 2 * proportion)


def _inverse_of_rest(proportion: Tensor | float) -> Tensor | float:
    if isinstance(proportion, Tensor):
        return (proportion < 1).choose(1 / (1 - proportion), 0)
    return 1 / (1 - proportion) if proportion < 1 else 0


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
        x, proportion = scope.input(), self.proportion(scope)
        if self.is_testing(scope) or not self.drops:
            return x * (1 - proportion)
        uniform = _per_row(scope, *x.shape[:2])
        return x * ((uniform if self.dropout_per_frame else _per_column(uniform, self.dim)) > proportion)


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
        x, proportion = scope.input(self.block_dim), self.proportion(scope)
        if self.is_testing(scope) or not (self.drops or self.specaugment_max_proportion):
            return x
        t, n = scope.frame_indexes()
        uniform = scope.random()  # one for each mask
        for index in (n, t // self.time_period) if self.time_period else (n,):
            uniform = uniform.hash(x.constant(index.reshape(*index.shape, *(1,) * (len(x.shape) - 2))))
        if self.specaugment_max_proportion:
            return x * self._band_mask(uniform)
        uniform = _per_column(uniform, self.block_dim)
        if self.continuous:
            return x * _around_one(uniform, proportion)
        return x * ((uniform > proportion) * _inverse_of_rest(proportion))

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


class DropoutMaskComponent(RandomComponent):
    """Reads nothing, and gives a mask for another component to apply. Test mode gives the mask's mean.

    Two or three columns are taken for an LSTM's gates: the first two are dropped together as seldom as possible.
    """

    dim = integer(allowed=DIMENSION, token="<OutputDim>", option="output-dim")
    dropout_proportion = real(0.5, allowed=PROPORTION)
    test_mode = boolean(False, in_file=InFile.NEWER)
    continuous = flag(False, in_file=InFile.IF_SET)

    info_entries = "output-dim dropout-proportion continuous?"
    examples = (
        "output-dim=3",
        "output-dim=5 dropout-proportion=0.2 test-mode=true",
        "output-dim=4 dropout-proportion=0.3 continuous=true",
    )

    @property
    def time_offsets(self) -> tuple[int, ...]:
        return ()

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        line.require("output-dim", str)

    def forward(self, scope: Scope) -> Tensor:
        t, n = scope.frame_indexes()
        rows, proportion = (len(t), n.shape[1]), self.proportion(scope)
        if self.is_testing(scope) or not self.drops:
            mean = 1 if self.continuous else 1 - proportion
            return (mean if isinstance(mean, Tensor) else scope.random().constant(mean)).broadcast((*rows, self.dim))
        uniform = _per_column(_per_row(scope, *rows), self.dim)
        if self.continuous:
            return _around_one(uniform, proportion)
        if self.dim in (2, 3):
            first = uniform.slice(-1, range(1))
            uniform = concatenate(
                [first, 1 - first, *[uniform.slice(-1, range(self.dim - 1, self.dim))] * (self.dim - 2)]
            )
        return uniform > proportion


class SpecAugmentTimeMaskComponent(Component):
    """Cuts each sequence into runs of random length, and zeroes every other one. Test mode is the identity."""

    dim = integer(allowed=DIMENSION)
    zeroed_proportion = real(0.25, allowed=PROPORTION)
    time_mask_max_frames = integer(10, allowed=POSITIVE)
    test_mode = flag(False, in_file=InFile.IF_SET, option=None)

    info_entries = "dim zeroed-proportion time-mask-max-frames"
    examples = ("dim=4", "dim=3 zeroed-proportion=0.5 time-mask-max-frames=2")

    @property
    def input_dim(self) -> int:
        return self.dim

    def forward(self, scope: Scope) -> Tensor:
        x = scope.input()
        if self.test_mode or scope.mode.dropout_test_mode or not self.zeroed_proportion:
            return x
        _, n = scope.frame_indexes()
        if len(n) == 1:
            places = np.arange(x.shape[0])
            starts, ends = (edge.reshape(1, *edge.shape) for edge in self._zeroed_runs(scope, x.shape[1], len(places)))
        else:
            # The frames of all sequences lie on one axis.
            owners, order = n.ravel(), np.argsort(n.ravel(), kind="stable")
            places = np.argsort(order) - np.searchsorted(owners[order], owners)
            runs = self._zeroed_runs(scope, int(owners.max()) + 1, int(places.max()) + 1)
            starts, ends = (edge.rows(owners).reshape(len(owners), 1, -1) for edge in runs)
        place = x.constant(places.reshape(-1, 1, 1))
        return x * (1 - ((place < ends) - (place < starts)).sum(-1))

    def _zeroed_runs(self, scope: Scope, sequences: int, frames: int) -> tuple[Tensor, Tensor]:
        """[sequences, runs]: where each zeroed run starts, and where the kept run after it does."""
        share, longest_zeroed = self.zeroed_proportion, self.time_mask_max_frames
        longest_kept = max(int(np.float32(longest_zeroed) * np.float32(1 - share) / np.float32(share)), 1)
        # Twice the expected number and more, so that they practically always outlast the frames.
        runs = 4 * frames // (longest_zeroed + longest_kept + 2) + 16
        uniform = _per_row(scope, sequences, runs).reshape(sequences, runs)
        kept, zeroed = (
            (uniform.hash(draw) * most).floor() + 1 for draw, most in enumerate((longest_kept, longest_zeroed))
        )
        # As in Kaldi, a sequence begins with a kept run only with the probability `share`.
        kept *= uniform.hash(2) < uniform.constant(np.where(np.arange(runs) == 0, share, 1))
        ends = (kept + zeroed) @ uniform.constant(np.triu(np.ones((runs, runs))))
        return ends - zeroed, ends
