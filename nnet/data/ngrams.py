"""Text as the n-grams that a continuous-space language model reads and predicts."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnet.data.examples import Example, ExampleIo, SparseMatrix
from nnet.data.symbols import SymbolTable

Sentence = tuple[str, list[str]]  # its place in a file, and its words


class Ngrams(NamedTuple):
    """One row for each word and each sentence's end."""

    histories: NDArray[np.float32]  # [rows, order - 1], oldest first; -1 before the start of the sentence
    words: NDArray[np.int32]  # [rows]
    first_rows: NDArray[np.int64]  # [sentences]


class NgramMaker:
    """A word that the table lacks becomes `unknown_word`, or is an error if that is empty."""

    def __init__(self, table: SymbolTable, order: int, unknown_word: str = "") -> None:
        self._table, self._order = table, order
        self._start, self._end = table.marks()
        self._unknown = table.number(unknown_word) if unknown_word else None

    def make(self, sentences: Sequence[Sentence]) -> Ngrams:
        padding = [-1] * (self._order - 2) + [self._start]
        encoded = [self._encode(*sentence) for sentence in sentences]
        text = np.fromiter(chain.from_iterable([*padding, *words, self._end] for words in encoded), np.int32)
        predicted = np.flatnonzero((text >= 0) & (text != self._start))
        histories = text.astype(np.float32)[predicted[:, None] + np.arange(1 - self._order, 0)]
        return Ngrams(histories, text[predicted], np.flatnonzero(histories[:, -1] == self._start))

    def _encode(self, place: str, words: list[str]) -> list[int]:
        numbers = self._table.encode(words, place, self._unknown)
        self._table.check_unmarked(numbers, place)
        return numbers


def ngram_examples(ngrams: Ngrams, num_symbols: int, rows_per_example: int, seed: int) -> Iterator[Example]:
    """Each n-gram once, in random order. An example's rows are unrelated, and have t = 0, 1, 2 and so on."""
    order = np.random.default_rng(seed % 2**32).permutation(len(ngrams.words))
    for start in range(0, len(order), rows_per_example):
        rows = order[start : start + rows_per_example]
        indexes = np.zeros((len(rows), 3), np.int32)
        indexes[:, 1] = np.arange(len(rows))
        labels = SparseMatrix(num_symbols, np.arange(len(rows) + 1), ngrams.words[rows], np.ones(len(rows), np.float32))
        yield Example([ExampleIo("input", indexes, ngrams.histories[rows]), ExampleIo("output", indexes, labels)])
