"""Components that mask their input at random while training."""

from nnet.components.base import Component
from nnet.components.fields import DIMENSION, NON_NEGATIVE, POSITIVE, PROPORTION, InFile, boolean, flag, integer, real
from nnet.errors import NnetError


class RandomComponent(Component, abstract=True):
    """Draws no random numbers in test mode."""

    dim = integer(allowed=DIMENSION)

    dropout_proportion: float
    test_mode: bool

    @property
    def input_dim(self) -> int:
        return self.dim


class DropoutComponent(RandomComponent):
    """Zeroes elements, or whole frames, and does not rescale the rest. Test mode scales by 1 - proportion."""

    dropout_proportion = real(allowed=PROPORTION)
    dropout_per_frame = boolean(False, in_file=InFile.NEWER)
    test_mode = boolean(False, in_file=InFile.NEWER)

    info_entries = "dim dropout-proportion dropout-per-frame"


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

    def check(self) -> None:
        self.check_blocks(self.block_dim)
        if not self.specaugment_max_proportion:
            self.specaugment_max_regions = 1  # Kaldi cannot read the regions without the proportion
        elif self.continuous:
            raise NnetError("continuous=true cannot be combined with specaugment-max-proportion")

    def describe(self, singular_values: bool) -> list[str]:
        specaugment = "specaugment-max-proportion specaugment-max-regions" if self.specaugment_max_proportion else ""
        return self.entries(f"dim block-dim dropout-proportion continuous? {specaugment} time-period?")
