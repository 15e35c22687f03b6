"""nnet-chain-copy-egs"""

from typing import Any

from nnet.cli.copy_egs import copy_examples, copying_parameters
from nnet.cli.program import option, program


@program("nnet-chain-copy-egs ark:train.cegs ark,t:-", "nnet-chain-copy-egs --frame-shift=1 ark:train.cegs ark:-")
@option("frame-shift", 0, "Add this to every t but the i-vector's, before trimming. Outputs move by whole frames.")
@copying_parameters
def command(frame_shift: int, **given: Any) -> None:
    """Copy chain examples to one or more tables, converting, subsampling or trimming them on the way."""
    from nnet.data.examples import CHAIN_EXAMPLE

    copy_examples(CHAIN_EXAMPLE, early_shift=frame_shift, **given)
