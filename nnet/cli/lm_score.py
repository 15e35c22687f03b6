"""nnet-lm-score."""

import logging

from nnet.cli.computing import computing_options
from nnet.cli.get_lm_egs import unknown_word_option
from nnet.cli.program import argument, option, program
from nnet.errors import NnetError, located

_log = logging.getLogger(__name__)


@program(
    "nnet-lm-score final.raw words.txt <<< 'and god said let there be light'",
    "nnet-lm-score --unknown-word='<unk>' final.raw words.txt test.txt test.scores",
)
@unknown_word_option
@option("per-word", False, "After each total, give the log-probability of each word and of the sentence's end.")
@computing_options()
@argument("model-in")
@argument("symbol-table")
@argument("text", optional=True)
@argument("scores-out", optional=True)
def command(
    unknown_word: str,
    per_word: bool,
    use_gpu: str,
    num_threads: int,
    model_in: str,
    symbol_table: str,
    text: str | None,
    scores_out: str | None,
) -> None:
    """Write the natural logarithm of each sentence's probability under an n-gram model, and log the perplexity.

    The text and the scores have one sentence a line, and are by default standard input and output. A line is answered
    without waiting for the next.
    """
    import numpy as np

    from nnet.backends.selection import select_backend
    from nnet.data.ngrams import NgramMaker
    from nnet.data.symbols import SymbolTable, arriving_sentences
    from nnet.inference.language_model import LanguageModel
    from nnet.io.files import input_name, open_output
    from nnet.model.files import read_model

    network, table = read_model(model_in).network, SymbolTable.read(symbol_table)
    backend = select_backend(use_gpu, num_threads)
    with located(model_in):
        model = LanguageModel(network, table, backend)
    maker, total, count = NgramMaker(table, model.order, unknown_word), 0.0, 0
    with open_output(scores_out or "-") as stream:
        for sentences in arriving_sentences(text or "-"):
            ngrams = maker.make(sentences)
            with located(model_in):
                scores = model.log_probabilities(ngrams)
            for own in np.split(scores, ngrams.first_rows[1:]):
                shown = [own.sum(), *own] if per_word else [own.sum()]
                stream.write(b" ".join(b"%.4f" % value for value in shown) + b"\n")
            stream.flush()
            total, count = total + scores.sum(), count + len(scores)
        if not count:
            raise NnetError(f"{input_name(text or '-')} holds no sentences")
    _log.info("Perplexity is %g over %d words and sentence ends.", np.exp(-total / count), count)
