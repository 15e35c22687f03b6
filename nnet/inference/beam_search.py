"""The most probable output of a sequence-to-sequence network for each source. A beam of 1 is greedy decoding."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nnet.backends.base import Backend
from nnet.components.config_line import suggestion
from nnet.data.parallel_text import OUTPUT, Sentence
from nnet.data.symbols import SENTENCE_START, SymbolTable
from nnet.errors import NnetError
from nnet.inference.decoder import Decoder
from nnet.inference.stepping import SplitNetwork
from nnet.model.network import Network
from nnet.tensor.operations import Array

_NEVER_GENERATED = (SENTENCE_START, "<eps>")
_MOST_LOG_TOTAL = 0.01


class SearchOptions(NamedTuple):
    """Each is the flag of `nnet-generate` with the same name."""

    beam_size: int = 4
    batch_size: int = 64
    min_length: int = 0
    max_length: int = 0
    attention_node: str = ""

    def longest(self, source: Sentence) -> int:
        return self.max_length or max(3 * len(source.numbers) + 10, self.min_length)


class Hypothesis(NamedTuple):
    """`numbers` leave out the final </s>, which the other fields include."""

    numbers: list[int]
    log_probability: float
    attention: Array | None  # [symbols + 1, frames of the memory]
    positions: Array | None  # the t of those frames


class BeamSearch:
    def __init__(self, network: Network, symbols: SymbolTable, options: SearchOptions, with_attention: bool) -> None:
        self._split, self._options = SplitNetwork(network), options
        self._begin, self._end = symbols.marks()
        if (dim := network.dim(OUTPUT)) != symbols.size:
            raise NnetError(f"'{OUTPUT}' has dimension {dim}, but {symbols.name} numbers {symbols.size} symbols")
        self._penalties = np.full(dim, -np.inf)
        self._penalties[[number for name, number in symbols.numbers.items() if name not in _NEVER_GENERATED]] = 0
        attending = [name for name in network.nodes if name in self._split.memories]
        if (named := options.attention_node) and named not in attending:
            raise NnetError(f"the decoder has no node '{named}' that attends{suggestion(named, attending)}")
        if with_attention and not attending:
            raise NnetError("there are no attention weights to write, since no node of the decoder has a memory")
        self._watched = (named or attending[-1]) if with_attention else None

    def decode(self, backend: Backend, sources: Sequence[Sentence]) -> Iterator[tuple[int, Hypothesis]]:
        """The best hypothesis for each source, with that source's position. Short sources come first."""
        batch = min(self._options.batch_size, len(sources))
        decoder = Decoder(self._split, backend, batch, self._options.beam_size, self._watched)
        order = sorted(range(len(sources)), key=lambda at: len(sources[at].numbers))
        for first in range(0, len(order), batch):
            chosen = order[first : first + batch]
            yield from zip(chosen, self._search(decoder, [sources[at] for at in chosen], batch), strict=True)

    def _search(self, decoder: Decoder, sources: Sequence[Sentence], batch: int) -> Iterator[Hypothesis]:
        """A finished hypothesis keeps its place and score. Scores only fall, so one that leads has won."""
        positions, beam, end = decoder.start(sources), self._options.beam_size, self._end
        limits = np.zeros((batch, 1), int)  # a place that no source fills ends as soon as it may
        limits[: len(sources), 0] = list(map(self._options.longest, sources))
        scores = np.where(np.arange(beam) == 0, 0, np.full((batch, beam), -np.inf))
        parents, symbols = np.arange(batch * beam), np.full((batch, beam), self._begin)
        trellis: list[tuple[Array, Array, Array | None]] = []
        while (symbols[:, 0] != end).any():
            output, weights = decoder.step(parents, symbols)
            if np.isnan(output).any():
                raise NnetError(f"{sources[0].place}: the network's output is not a number in this line's batch")
            if not trellis and abs(total := np.logaddexp.reduce(output[0])) > _MOST_LOG_TOTAL:
                raise NnetError(
                    f"'{OUTPUT}' does not give log-probabilities: the log of their exponentials' sum is {total:g}"
                )
            gains = output.reshape(batch, beam, -1) + self._penalties
            ending = gains[:, :, end] - (np.inf if len(trellis) < self._options.min_length else 0)
            gains[(symbols == end) | (len(trellis) >= np.maximum(limits, self._options.min_length))] = -np.inf
            gains[:, :, end] = np.where(symbols == end, 0, ending)
            scores, best = _largest((scores[:, :, None] + gains).reshape(batch, -1), beam)
            parents, symbols = np.divmod(best, gains.shape[2])
            symbols[scores == -np.inf] = end  # there were fewer continuations than places
            parents = (parents + np.arange(batch)[:, None] * beam).ravel()
            trellis.append((parents, symbols.ravel(), weights))

        winners, columns, rows = np.arange(len(sources)) * beam, [], []
        for parents, symbols, weights in reversed(trellis):
            columns.append(symbols[winners])
            winners = parents[winners]
            rows.append(weights[winners] if weights is not None else np.zeros((len(sources), 0)))
        attention = np.stack(rows[::-1], axis=1)
        for at, numbers in enumerate(np.stack(columns[::-1], axis=1).tolist()):
            length, score = numbers.index(end), float(scores[at, 0])
            if positions:
                yield Hypothesis(
                    numbers[:length], score, attention[at, : length + 1, : len(positions[at])], positions[at]
                )
            else:
                yield Hypothesis(numbers[:length], score, None, None)


def _largest(values: Array, count: int) -> tuple[Array, Array]:
    """In each row, the `count` largest values in falling order, and their columns."""
    columns = np.argpartition(-values, count - 1, axis=1)[:, :count]
    columns = np.take_along_axis(columns, np.argsort(-np.take_along_axis(values, columns, 1), 1, kind="stable"), 1)
    return np.take_along_axis(values, columns, 1), columns
