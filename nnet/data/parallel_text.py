"""Examples for sequence-to-sequence training, from two texts whose lines are a key and its symbols."""

from collections.abc import Iterator
from functools import cache
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from nnet.data.examples import Example, ExampleIo, SparseMatrix
from nnet.data.indexes import time_indexes
from nnet.data.symbols import SymbolTable, read_sentences
from nnet.errors import NnetError
from nnet.io.files import input_name

SOURCE, PREVIOUS, OUTPUT = "source", "input", "output"  # the nodes of a sequence-to-sequence network


class Sentence(NamedTuple):
    place: str
    key: str
    numbers: list[int]


def read_sources(rxfilename: str, symbols: SymbolTable) -> list[Sentence]:
    sentences = _read_keyed(rxfilename, symbols)
    for place, key, numbers in sentences:
        if not numbers:
            raise NnetError(f"{place}: the key '{key}' is followed by no symbols")
    return sentences


def _read_keyed(rxfilename: str, symbols: SymbolTable) -> list[Sentence]:
    lines = read_sentences(rxfilename)
    if not lines:
        raise NnetError(f"{input_name(rxfilename)} holds no text")
    return [Sentence(place, key, symbols.encode(words, place)) for place, (key, *words) in lines]


def parallel_examples(
    source_text: str, target_text: str, source_symbols: SymbolTable, target_symbols: SymbolTable, multiple: int = 1
) -> Iterator[tuple[str, Example]]:
    """Each target is padded to a multiple of `multiple` frames, with frames of weight 0."""
    begin, end = target_symbols.marks()
    pairs = list(zip_longest(read_sources(source_text, source_symbols), _read_keyed(target_text, target_symbols)))
    for source, target in pairs:
        if not (source and target):
            place, key, _ = source or target
            raise NnetError(f"{place}: {input_name(target_text if source else source_text)} ends before '{key}'")
        if source.key != target.key:
            raise NnetError(f"{target.place}: the key is '{target.key}', but it is '{source.key}' at {source.place}")
        target_symbols.check_unmarked(target.numbers, target.place)
    indexes, columns = cache(lambda count: time_indexes(0, count)), target_symbols.size

    def column(name: str, numbers: list[int]) -> ExampleIo:
        return ExampleIo(name, indexes(len(numbers)), np.array(numbers, np.float32)[:, None])

    for source, (_, key, numbers) in pairs:
        padding = -(len(numbers) + 1) % multiple
        labels = np.array([*numbers, *[end] * (1 + padding)], np.int32)
        weights = np.array([1] * (len(numbers) + 1) + [0] * padding, np.float32)
        targets = SparseMatrix(columns, np.arange(len(labels) + 1), labels, weights)
        inputs = column(SOURCE, source.numbers), column(PREVIOUS, [begin, *numbers, *[end] * padding])
        yield key, Example([*inputs, ExampleIo(OUTPUT, indexes(len(labels)), targets)])
