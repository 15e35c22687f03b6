"""nnet-chain-subset-egs"""

from typing import Any

from nnet.cli.program import program
from nnet.cli.subset_egs import copy_subset, subset_parameters


@program("nnet-chain-subset-egs --n=1000 ark:train.cegs ark:subset.cegs")
@subset_parameters
def command(**given: Any) -> None:
    """Copy a random subset of the chain examples. Only the subset is held in memory."""
    from nnet.data.examples import CHAIN_EXAMPLE

    copy_subset(CHAIN_EXAMPLE, **given)
