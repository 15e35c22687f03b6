"""nnet-chain-train"""

from typing import Any

from nnet.cli.chain_objective import chain_options, derivative_weights_option
from nnet.cli.program import argument, program
from nnet.cli.train import train, training_options


@program("nnet-chain-train --xent-regularize=0.1 0.raw den.fst 'ark:nnet-chain-merge-egs ark:1.cegs ark:- |' 1.raw")
@chain_options
@derivative_weights_option
@training_options
@argument("model-in")
@argument("den-fst")
@argument("examples")
@argument("model-out")
def command(den_fst: str, **given: Any) -> None:
    """Train a network with the chain objective on minibatches, and write it as a raw model, or as a .mdl."""
    train(den_fst=den_fst or "-", **given)  # both name standard input
