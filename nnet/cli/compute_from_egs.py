"""nnet-compute-from-egs"""

import logging

from nnet.cli.computing import computing_options
from nnet.cli.program import argument, no_effect, option, program, progress
from nnet.errors import NnetError, located

logger = logging.getLogger(__name__)


@program("nnet-compute-from-egs --apply-exp=true final.raw ark:subset.egs ark:- | matrix-sum-rows ark:- ark:sums.ark")
@option("apply-exp", False, "Give the exponential of the output.")
@option("output-name", "output", "The output node to compute. The examples must have frames for it.")
@computing_options()
@no_effect("binary")
@argument("model-in")
@argument("egs-rspecifier")
@argument("matrix-wspecifier")
def command(
    model_in: str,
    egs_rspecifier: str,
    matrix_wspecifier: str,
    apply_exp: bool,
    output_name: str,
    use_gpu: str,
    num_threads: int,
) -> None:
    """Run a network on examples, merged or not, and write a matrix for each, with a row for each output index.

    As in Kaldi, test mode is not switched on: batch norm uses each example's own statistics and dropout is random,
    unless the model went through nnet-copy --prepare-for-test.
    """
    from nnet.backends.selection import select_backend
    from nnet.data.records import record_codec
    from nnet.io.codecs import MATRIX
    from nnet.io.specifiers import parse_wspecifier
    from nnet.io.tables import TableWriter, read_table
    from nnet.model.files import read_model
    from nnet.training.outputs import OutputComputer, in_order

    network = read_model(model_in).network
    backend = select_backend(use_gpu, num_threads)
    with located(model_in):
        # Whoever asks for each output to be flushed may be waiting for it before sending more input.
        read_ahead = not parse_wspecifier(matrix_wspecifier).flush
        computer = OutputComputer(network, backend, output_name, apply_exp=apply_exp, read_ahead=read_ahead)
    count = 0
    with TableWriter(matrix_wspecifier, MATRIX) as writer:
        entries = progress(read_table(egs_rspecifier, record_codec()), "examples")
        for key, matrix in in_order(computer.batches(entries, egs_rspecifier)):
            writer.write(key, matrix)
            count += 1
        if not count:
            raise NnetError(f"there are no examples in {egs_rspecifier}")
    logger.info("Processed %d examples.", count)
