"""nnet-generate."""

import logging
import os
from contextlib import ExitStack
from typing import Any

from nnet.cli.computing import computing_options
from nnet.cli.program import argument, option, program, progress
from nnet.errors import NnetError, located

_log = logging.getLogger(__name__)


@program(
    "nnet-generate final.raw letters.txt phones.txt words.letters lexicon.txt",
    "echo 'cat c a t' | nnet-generate --attention-picture=cat.svg final.raw letters.txt phones.txt - -",
)
@option("beam-size", 4, "Hypotheses to keep for each source; 1 is greedy decoding.", minimum=1, maximum=1000)
@option("batch-size", 64, "Sources to decode at once.", minimum=1, maximum=10000)
@option("min-length", 0, "The fewest symbols in an output.", minimum=0, maximum=10**6)
@option("max-length", 0, "The most symbols in an output; 0 means 10 + 3 x the source's.", minimum=0, maximum=10**6)
@option("scores", "", "File to write each key and its output's log-probability to.")
@option("attention", "", "Table to write the attention weights to: a row for each output symbol and for </s>.")
@option("attention-picture", "", "SVG file to draw the attention weights in.")
@option("attention-node", "", "The node whose weights are written; by default the last that attends.")
@computing_options()
@argument("model-in")
@argument("source-symbols")
@argument("target-symbols")
@argument("source-text")
@argument("text-out")
def command(
    model_in: str,
    source_symbols: str,
    target_symbols: str,
    source_text: str,
    text_out: str,
    scores: str,
    attention: str,
    attention_picture: str,
    use_gpu: str,
    num_threads: int,
    **settings: Any,
) -> None:
    """Decode each line of a text with a sequence-to-sequence network. Lines are a key and its symbols, in and out."""
    from nnet.backends.selection import select_backend
    from nnet.data.parallel_text import read_sources
    from nnet.data.symbols import SENTENCE_END, SymbolTable
    from nnet.inference.attention_picture import Alignment, picture
    from nnet.inference.beam_search import BeamSearch, SearchOptions
    from nnet.io.codecs import MATRIX
    from nnet.io.files import open_output
    from nnet.io.tables import TableWriter
    from nnet.model.files import read_model

    options = SearchOptions(**settings)
    if 0 < options.max_length < options.min_length:
        raise NnetError(f"--min-length={options.min_length} exceeds --max-length={options.max_length}")
    _check_distinct(text_out, scores, attention, attention_picture)
    network = read_model(model_in).network
    source_table, target_table = SymbolTable.read(source_symbols), SymbolTable.read(target_symbols)
    with located(model_in):
        search = BeamSearch(network, target_table, options, with_attention=bool(attention or attention_picture))
    sources = read_sources(source_text, source_table)
    with ExitStack() as stack:
        text_file = stack.enter_context(open_output(text_out))
        score_file, picture_file = (
            stack.enter_context(open_output(name)) if name else None for name in (scores, attention_picture)
        )
        table = stack.enter_context(TableWriter(attention, MATRIX)) if attention else None
        found = dict(progress(search.decode(select_backend(use_gpu, num_threads), sources), "lines"))
        alignments = []
        for at, (_, key, given) in enumerate(sources):
            numbers, log_probability, weights, positions = found[at]
            symbols = [target_table.symbols[number] for number in numbers]
            text_file.write(f"{' '.join([key, *symbols])}\n".encode())
            if score_file:
                score_file.write(f"{key} {log_probability:g}\n".encode())
            if table and weights is not None:
                table.write(key, weights)
            if picture_file and weights is not None and positions is not None:
                attended = [source_table.symbols[given[t]] for t in positions]
                alignments.append(Alignment(key, [*symbols, SENTENCE_END], attended, weights))
        if picture_file:
            picture_file.write(picture(alignments))
    if cut := [source for at, source in enumerate(sources) if len(found[at].numbers) == options.longest(source)]:
        _log.warning("%d outputs reached the limit of --max-length, the first at %s", len(cut), cut[0].place)
    _log.info("Decoded %d lines", len(sources))


def _check_distinct(text_out: str, scores: str, attention: str, attention_picture: str) -> None:
    """Each output replaces its file, so one would be lost. Commands, devices and the standard output can be shared."""
    from nnet.io.specifiers import parse_wspecifier

    outputs = [("TEXT-OUT", text_out), ("--scores", scores), ("--attention-picture", attention_picture)]
    if attention and (table := parse_wspecifier(attention)).archive is not None:
        outputs += [("--attention", table.archive), ("the script of --attention", table.script or "")]
    roles: dict[str, str] = {}
    for role, name in outputs:
        if name in ("", "-") or "\0" in name or name.startswith(("|", "/dev/std", "/dev/null", "/dev/fd/")):
            continue
        if (other := roles.setdefault(os.path.realpath(name), role)) != role:
            raise NnetError(f"{other} and {role} would both be written to {name}")
