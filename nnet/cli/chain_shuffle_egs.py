"""nnet-chain-shuffle-egs"""

from typing import Any

from nnet.cli.program import program
from nnet.cli.shuffle_egs import shuffle, shuffling_parameters


@program("nnet-chain-shuffle-egs --srand=1 ark:train.cegs ark:shuffled.cegs")
@shuffling_parameters
def command(**given: Any) -> None:
    """Copy chain examples in a random order."""
    from nnet.data.examples import CHAIN_EXAMPLE

    shuffle(CHAIN_EXAMPLE, **given)
