"""nnet-get-lm-egs."""

import logging

from nnet.cli.program import argument, option, program, progress
from nnet.errors import NnetError

_log = logging.getLogger(__name__)

unknown_word_option = option("unknown-word", "", "Stands for words that the table lacks. Without it they are errors.")


@program("nnet-get-lm-egs --order=4 --unknown-word='<unk>' words.txt train.txt ark:train.egs")
@option("order", 4, "The n of the n-grams. The network's input has n - 1 columns.", minimum=2, maximum=1000)
@option("ngrams-per-eg", 16, "N-grams in each example, drawn from all over the text.", minimum=1, maximum=10**5)
@unknown_word_option
@option("srand", 0, "Seed for the order of the n-grams.")
@argument("symbol-table")
@argument("text")
@argument("egs-wspecifier")
def command(
    order: int, ngrams_per_eg: int, unknown_word: str, srand: int, symbol_table: str, text: str, egs_wspecifier: str
) -> None:
    """Make examples for an n-gram language model from a text with one sentence a line.

    Each row of `input` holds the numbers of the n - 1 words before the word that `output` names. Every sentence gets
    <s> and </s>, which must be in the table, and places before its start hold -1.
    """
    from nnet.data.examples import EXAMPLE
    from nnet.data.ngrams import NgramMaker, ngram_examples
    from nnet.data.symbols import SymbolTable, read_sentences
    from nnet.io.files import input_name
    from nnet.io.tables import TableWriter

    table = SymbolTable.read(symbol_table)
    maker, sentences = NgramMaker(table, order, unknown_word), read_sentences(text)
    if not sentences:
        raise NnetError(f"{input_name(text)} holds no sentences")
    ngrams = maker.make(sentences)
    with TableWriter(egs_wspecifier, EXAMPLE) as writer:
        for number, example in enumerate(progress(ngram_examples(ngrams, table.size, ngrams_per_eg, srand), "egs")):
            writer.write(f"ngrams-{number}", example)
    _log.info("Wrote %d n-grams from %d sentences.", len(ngrams.words), len(sentences))
