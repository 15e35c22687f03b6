"""nnet-chain-merge-egs"""

from typing import Any

from nnet.cli.merge_egs import SIZES_HELP, merge_table, merging_parameters
from nnet.cli.program import option, program, refused


@program("nnet-chain-merge-egs --minibatch-size=1:64 ark:shuffled.cegs ark:merged.cegs")
@option("minibatch-size", "1:64", SIZES_HELP)
@refused("multilingual-eg", False, "name the outputs with nnet-chain-copy-egs --outputs")
@merging_parameters
def command(**given: Any) -> None:
    """Merge chain examples that have the same frames into minibatches."""
    from nnet.data.examples import CHAIN_EXAMPLE

    merge_table(CHAIN_EXAMPLE, **given)
