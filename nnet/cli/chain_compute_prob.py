"""nnet-chain-compute-prob"""

from typing import Any

from nnet.cli.chain_objective import chain_criterion, chain_options
from nnet.cli.compute_prob import evaluate, evaluation_options
from nnet.cli.program import argument, no_effect, program


@program("nnet-chain-compute-prob 1.raw den.fst 'ark:nnet-chain-merge-egs ark:valid.cegs ark:- |'")
@chain_options
@no_effect("compute-accuracy", "compute-per-dim-accuracy")
@evaluation_options
@argument("model-in")
@argument("den-fst")
@argument("examples")
def command(den_fst: str, **given: Any) -> None:
    """Log a network's average chain objective on examples."""
    criterion = chain_criterion(den_fst, given)
    evaluate(criterion, **given)
