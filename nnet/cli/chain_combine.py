"""nnet-chain-combine"""

from typing import Any

from nnet.cli.chain_objective import chain_criterion, chain_options
from nnet.cli.combine import combination_options, combine_models
from nnet.cli.program import argument, program


@program("nnet-chain-combine den.fst 9.raw 8.raw 7.raw 'ark:nnet-chain-merge-egs ark:combine.cegs ark:- |' final.raw")
@chain_options
@combination_options
@argument("den-fst")
@argument("model-in", many=True)
@argument("examples")
@argument("model-out")
def command(den_fst: str, **given: Any) -> None:
    """Average the first n models, for the n with the best chain objective on the examples. Give the latest first.

    If there is batch norm, the statistics are then counted afresh on the examples.
    """
    criterion = chain_criterion(den_fst, given)
    combine_models(criterion, **given)
