"""nnet-subset-egs"""

import logging
from typing import TYPE_CHECKING, Any

from nnet.cli.groups import group
from nnet.cli.program import argument, option, program, progress
from nnet.errors import NnetError

if TYPE_CHECKING:
    from nnet.data.examples import Example
    from nnet.io.codecs import Codec

logger = logging.getLogger(__name__)

subset_parameters = group(
    option("n", 1000, "Number of examples to keep. If there are fewer, all are kept.", minimum=0),
    option("srand", 0, "Seed for the choice and the order."),
    option("randomize-order", True, "Shuffle the subset."),
    argument("egs-rspecifier"),
    argument("egs-wspecifier"),
)


@program("nnet-subset-egs --n=1000 ark:train.egs ark:subset.egs")
@subset_parameters
def command(**given: Any) -> None:
    """Copy a random subset of the examples. Only the subset is held in memory."""
    from nnet.data.examples import EXAMPLE

    copy_subset(EXAMPLE, **given)


def copy_subset(
    codec: "Codec[Example]", egs_rspecifier: str, egs_wspecifier: str, n: int, srand: int, randomize_order: bool
) -> None:
    from nnet.data.records import record_codec
    from nnet.data.shuffling import sampled, shuffled
    from nnet.io.tables import TableWriter, read_table

    with TableWriter(egs_wspecifier, record_codec(codec)) as writer:
        subset, count = sampled(progress(read_table(egs_rspecifier, record_codec(codec)), "examples"), n, srand)
        if not count:
            raise NnetError(f"there are no examples in {egs_rspecifier}")
        for key, record in shuffled(subset, srand) if randomize_order else subset:
            writer.write(key, record)
    logger.info("Selected a subset of %d out of %d examples", len(subset), count)
