"""Kaldi's symbol tables, such as `words.txt`: one `symbol number` pair a line."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from io import BufferedIOBase
from itertools import chain
from typing import cast

from nnet.errors import NnetError
from nnet.io.files import input_name, open_input, open_output
from nnet.io.text import encode_word

SENTENCE_START, SENTENCE_END = "<s>", "</s>"

# Networks read symbols as single-precision numbers, which are exact below this.
_MOST_SYMBOLS = 2**24
_PIECE_BYTES = 1 << 16


class SymbolTable:
    """`numbers` maps symbols to numbers and `symbols` back. Messages call the table `name`."""

    def __init__(self, numbers: Mapping[str, int], name: str = "the symbol table") -> None:
        self.numbers, self.name = dict(numbers), name
        self.symbols = {number: symbol for symbol, number in numbers.items()}

    @classmethod
    def from_text(
        cls, sentences: Iterable[Sequence[str]], reserved: Sequence[str] = (), limit: int | None = None
    ) -> SymbolTable:
        """`reserved` from 0 on, then the text's symbols by falling count and by spelling, up to `limit` in all."""
        counts = Counter(symbol for sentence in sentences for symbol in sentence)
        ranked = sorted(counts.keys() - set(reserved), key=lambda symbol: (-counts[symbol], symbol))
        kept = [*reserved, *ranked[: None if limit is None else max(limit - len(reserved), 0)]]
        return cls({symbol: number for number, symbol in enumerate(kept)})

    @classmethod
    def read(cls, rxfilename: str) -> SymbolTable:
        table = cls({}, input_name(rxfilename))
        for place, words in read_sentences(rxfilename):
            digits = words[-1]
            if len(words) != 2 or not digits.isdecimal() or len(digits) > 8 or int(digits) >= _MOST_SYMBOLS:
                found = " ".join(words)[:60]
                raise NnetError(f"{place}: expected a symbol and a number below {_MOST_SYMBOLS}, found '{found}'")
            symbol, number = words[0], int(digits)
            if symbol in table.numbers:
                raise NnetError(f"{place}: '{symbol}' already has the number {table.numbers[symbol]}")
            if number in table.symbols:
                raise NnetError(f"{place}: {number} is already the number of '{table.symbols[number]}'")
            table.numbers[symbol], table.symbols[number] = number, symbol
        if not table.numbers:
            raise NnetError(f"{table.name} holds no symbols")
        return table

    def write(self, wxfilename: str) -> None:
        with open_output(wxfilename) as stream:
            stream.writelines(b"%b %d\n" % (encode_word(self.symbols[at]), at) for at in sorted(self.symbols))

    @property
    def size(self) -> int:
        """One more than the largest number: the rows of an embedding, or the columns of an output."""
        return max(self.symbols, default=-1) + 1

    def number(self, symbol: str) -> int:
        if symbol not in self.numbers:
            raise NnetError(f"the symbol '{symbol}' is not in {self.name}")
        return self.numbers[symbol]

    def encode(self, symbols: Sequence[str], place: str, unknown: int | None = None) -> list[int]:
        """A symbol that the table lacks gets the number `unknown`. Without one, it is an error at `place`."""
        if unknown is not None:
            return [self.numbers.get(symbol, unknown) for symbol in symbols]
        try:
            return [self.number(symbol) for symbol in symbols]
        except NnetError as error:
            raise NnetError(f"{place}: {error}") from None

    def marks(self) -> tuple[int, int]:
        """The numbers of a sentence's start and end."""
        return self.number(SENTENCE_START), self.number(SENTENCE_END)

    def check_unmarked(self, numbers: Sequence[int], place: str) -> None:
        if any(mark in numbers for mark in self.marks()):
            raise NnetError(f"{place}: {SENTENCE_START} and {SENTENCE_END} are added to each line, and cannot be in it")


def read_sentences(rxfilename: str) -> list[tuple[str, list[str]]]:
    """For each line that is not blank, its place ("text: line 3") and its symbols."""
    return list(chain.from_iterable(arriving_sentences(rxfilename)))


def arriving_sentences(rxfilename: str) -> Iterator[list[tuple[str, list[str]]]]:
    """The same in batches, each of all the lines that have arrived. No line waits for a later one."""
    name, number, unfinished = input_name(rxfilename), 0, b""
    with open_input(rxfilename) as stream:
        pieces = iter(partial(cast(BufferedIOBase, stream).read1, _PIECE_BYTES), b"")
        for piece in chain(pieces, [b"\n"]):
            finished, ending, unfinished = (unfinished + piece).rpartition(b"\n")
            batch = []
            for line in (finished + ending).splitlines():
                number += 1
                try:
                    symbols = split_symbols(line.decode("utf-8-sig"))
                except UnicodeDecodeError:
                    raise NnetError(f"{name}: line {number} is not UTF-8 text") from None
                if symbols:
                    batch.append((f"{name}: line {number}", symbols))
            if batch:
                yield batch


def split_symbols(line: str) -> list[str]:
    """As in Kaldi, only ASCII white space separates symbols."""
    return [word.decode() for word in line.encode().split()]
