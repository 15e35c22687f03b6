"""nnet-acc-lda-stats"""

import logging

from nnet.cli.program import argument, option, program, progress
from nnet.errors import NnetError, located

logger = logging.getLogger(__name__)


@program("nnet-acc-lda-stats --rand-prune=4 init.raw ark:train.egs 1.acc")
@option("binary", True, "Write in binary form.")
@option(
    "rand-prune",
    0.0,
    "Raise each smaller weight to this or drop it, at random, keeping its mean. 4 uses a quarter of the frames.",
    minimum=0,
    maximum=1e30,
)
@option("srand", 0, "Seed for --rand-prune.")
@argument("model-in")
@argument("egs-rspecifier")
@argument("stats-out")
def command(model_in: str, egs_rspecifier: str, stats_out: str, binary: bool, rand_prune: float, srand: int) -> None:
    """Accumulate the statistics for an LDA-like transform of a network's output, with the examples' labels as classes.

    The network usually only splices its input. Kaldi's sum-lda-accs, nnet-get-feature-transform and est-lda read the
    result. This runs on one CPU thread.
    """
    from nnet.backends.selection import select_backend
    from nnet.data.records import record_codec
    from nnet.io.files import check_output_folder
    from nnet.io.tables import read_table
    from nnet.model.files import read_model
    from nnet.training.lda import LdaStatistics
    from nnet.training.outputs import OutputComputer

    check_output_folder(stats_out)
    network = read_model(model_in).network
    with located(model_in):
        computer = OutputComputer(network, select_backend("no", 1))
    statistics = LdaStatistics(rand_prune, srand)
    count = 0
    for batch in computer.batches(progress(read_table(egs_rspecifier, record_codec()), "examples"), egs_rspecifier):
        with located(egs_rspecifier):
            targets = batch.targets()
            with located(f"key '{batch.keys[0]}'"):
                statistics.add(batch.outputs.reshape(-1, batch.outputs.shape[-1]), targets)
        count += len(batch.keys)
    if not count:
        raise NnetError(f"there are no examples in {egs_rspecifier}")
    logger.info("Processed %d examples.", count)
    statistics.write(stats_out, binary)
