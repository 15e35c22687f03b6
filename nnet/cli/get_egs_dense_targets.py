"""nnet-get-egs-dense-targets"""

from typing import Any

from nnet.cli.extracting import extract, extraction_options
from nnet.cli.program import argument, option, program


@program(
    "nnet-get-egs-dense-targets --num-targets=26 --left-context=12 --right-context=9 --num-frames=8 \\\n"
    "scp:feats.scp scp:targets.scp ark:train.egs"
)
@option("num-targets", -1, "If not negative, the dimension that the targets must have.")
@extraction_options
@argument("features-rspecifier")
@argument("targets-rspecifier")
@argument("egs-wspecifier")
def command(
    features_rspecifier: str, targets_rspecifier: str, egs_wspecifier: str, num_targets: int, **settings: Any
) -> None:
    """Cut features and matrices of real-valued targets into training examples, as for a quadratic objective.

    The targets have a row for each output frame. Where they end early, their last row is repeated.
    """
    extract(features_rspecifier, targets_rspecifier, egs_wspecifier, dense=True, target_dim=num_targets, **settings)
