"""nnet-get-egs"""

from typing import Any

from nnet.cli.extracting import extract, extraction_options
from nnet.cli.program import argument, option, program


@program(
    "nnet-get-egs --num-pdfs=2658 --left-context=12 --right-context=9 --num-frames=8 \\\n"
    "scp:feats.scp ark:labels.post ark:train.egs"
)
@option("num-pdfs", None, "Number of labels.", type=int, minimum=1, required=True)
@extraction_options
@argument("features-rspecifier")
@argument("posteriors-rspecifier")
@argument("egs-wspecifier")
def command(
    features_rspecifier: str, posteriors_rspecifier: str, egs_wspecifier: str, num_pdfs: int, **settings: Any
) -> None:
    """Cut features and their frame-level labels (posteriors) into training examples."""
    extract(features_rspecifier, posteriors_rspecifier, egs_wspecifier, dense=False, target_dim=num_pdfs, **settings)
