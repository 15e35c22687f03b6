"""nnet-get-text-egs."""

import logging

from nnet.cli.program import argument, option, program, progress

_log = logging.getLogger(__name__)


@program("nnet-get-text-egs letters.txt phones.txt train.letters train.phones ark:train.egs")
@option(
    "pad-to-multiple",
    4,
    "Pad each target to a multiple of this many frames, with weights of 0, so that fewer shapes are compiled.",
    minimum=1,
    maximum=10000,
)
@argument("source-symbols")
@argument("target-symbols")
@argument("source-text")
@argument("target-text")
@argument("egs-wspecifier")
def command(
    pad_to_multiple: int,
    source_symbols: str,
    target_symbols: str,
    source_text: str,
    target_text: str,
    egs_wspecifier: str,
) -> None:
    """Make an example for sequence-to-sequence training from each pair of lines in two texts.

    A line is a key and its symbols, and both texts have the same keys in the same order. The example's `source` holds
    the source's symbol numbers, `input` holds <s> and the target's, and `output` the target's and </s>.
    """
    from nnet.data.examples import EXAMPLE
    from nnet.data.parallel_text import parallel_examples
    from nnet.data.symbols import SymbolTable
    from nnet.io.tables import TableWriter

    tables = SymbolTable.read(source_symbols), SymbolTable.read(target_symbols)
    count = 0
    with TableWriter(egs_wspecifier, EXAMPLE) as writer:
        for key, example in progress(parallel_examples(source_text, target_text, *tables, pad_to_multiple), "examples"):
            writer.write(key, example)
            count += 1
    _log.info("Wrote %d examples", count)
