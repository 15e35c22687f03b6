"""nnet-shuffle-egs"""

import logging
from typing import TYPE_CHECKING, Any

from nnet.cli.groups import group
from nnet.cli.program import argument, option, program, progress
from nnet.errors import NnetError

if TYPE_CHECKING:
    from nnet.data.examples import Example
    from nnet.io.codecs import Codec

logger = logging.getLogger(__name__)

shuffling_parameters = group(
    option("srand", 0, "Seed for the order."),
    option("buffer-size", 0, "Hold only this many examples, and shuffle partly; 0 holds them all.", minimum=0),
    argument("egs-rspecifier"),
    argument("egs-wspecifier"),
)


@program("nnet-shuffle-egs --srand=1 ark:train.egs ark:shuffled.egs")
@shuffling_parameters
def command(**given: Any) -> None:
    """Copy examples in a random order."""
    from nnet.data.examples import EXAMPLE

    shuffle(EXAMPLE, **given)


def shuffle(codec: "Codec[Example]", egs_rspecifier: str, egs_wspecifier: str, srand: int, buffer_size: int) -> None:
    from nnet.data.records import record_codec
    from nnet.data.shuffling import shuffled, shuffled_in_buffer
    from nnet.io.tables import TableWriter, read_table

    count = 0
    with TableWriter(egs_wspecifier, record_codec(codec)) as writer:
        entries = progress(read_table(egs_rspecifier, record_codec(codec)), "examples")
        for key, record in shuffled_in_buffer(entries, srand, buffer_size) if buffer_size else shuffled(entries, srand):
            writer.write(key, record)
            count += 1
        if not count:
            raise NnetError(f"there are no examples in {egs_rspecifier}")
    logger.info("Shuffled %d examples%s", count, f" in a buffer of {buffer_size}" if buffer_size else "")
