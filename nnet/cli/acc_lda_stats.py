"""nnet-acc-lda-stats"""

import logging
from typing import TYPE_CHECKING, Any

from nnet.cli.groups import group
from nnet.cli.program import argument, option, program, progress
from nnet.errors import NnetError, located

if TYPE_CHECKING:
    from nnet.data.examples import Example
    from nnet.io.codecs import Codec

logger = logging.getLogger(__name__)

lda_parameters = group(
    option("binary", True, "Write in binary form."),
    option(
        "rand-prune",
        0.0,
        "Raise each smaller weight to this or drop it, at random, keeping its mean. 4 uses a quarter of the frames.",
        minimum=0,
        maximum=1e30,
    ),
    option("srand", 0, "Seed for --rand-prune."),
    argument("model-in"),
    argument("egs-rspecifier"),
    argument("stats-out"),
)


@program("nnet-acc-lda-stats --rand-prune=4 init.raw ark:train.egs 1.acc")
@lda_parameters
def command(**given: Any) -> None:
    """Accumulate the statistics for an LDA-like transform of a network's output, with the examples' labels as classes.

    The network usually only splices its input. Kaldi's sum-lda-accs, nnet-get-feature-transform and est-lda read the
    result. This runs on one CPU thread.
    """
    from nnet.data.examples import EXAMPLE

    accumulate(EXAMPLE, **given)


def accumulate(
    codec: "Codec[Example]",
    model_in: str,
    egs_rspecifier: str,
    stats_out: str,
    binary: bool,
    rand_prune: float,
    srand: int,
) -> None:
    from nnet.backends.selection import select_backend
    from nnet.data.chain import ChainSupervision
    from nnet.data.records import record_codec
    from nnet.io.files import check_output_folder
    from nnet.io.tables import read_table
    from nnet.model.files import read_model
    from nnet.training.lda import ChainLabeller, LdaStatistics
    from nnet.training.outputs import OutputComputer

    check_output_folder(stats_out)
    network, backend = read_model(model_in).network, select_backend("no", 1)
    with located(model_in):
        computer = OutputComputer(network, backend)
    statistics = LdaStatistics(rand_prune, srand)
    labeller = ChainLabeller(backend)
    count = 0
    for batch in computer.batches(
        progress(read_table(egs_rspecifier, record_codec(codec)), "examples"), egs_rspecifier
    ):
        with located(egs_rspecifier):
            targets = batch.targets()
            with located(f"key '{batch.keys[0]}'"):
                if isinstance(targets, ChainSupervision):
                    targets = labeller.labels(targets, len(batch.keys))
                statistics.add(batch.outputs.reshape(-1, batch.outputs.shape[-1]), targets)
        count += len(batch.keys)
    if not count:
        raise NnetError(f"there are no examples in {egs_rspecifier}")
    logger.info("Processed %d examples.", count)
    statistics.write(stats_out, binary)
