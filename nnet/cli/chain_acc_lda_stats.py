"""nnet-chain-acc-lda-stats"""

from typing import Any

from nnet.cli.acc_lda_stats import accumulate, lda_parameters
from nnet.cli.program import program


@program("nnet-chain-acc-lda-stats --rand-prune=4 init.raw ark:train.cegs 1.acc")
@lda_parameters
def command(**given: Any) -> None:
    """Accumulate the statistics for an LDA-like transform of a network's output, from unmerged chain examples.

    The classes are the stored alignment of end-to-end supervision, or the posteriors of constrained supervision.
    """
    from nnet.data.examples import CHAIN_EXAMPLE

    accumulate(CHAIN_EXAMPLE, **given)
