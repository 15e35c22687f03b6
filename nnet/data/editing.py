"""Changes to single examples: fewer frames, shifted times, a weighted or renamed output."""

import logging
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from nnet.data.chain import ChainSupervision
from nnet.data.examples import Example, ExampleIo
from nnet.data.records import Field, Layout, Record, pack, payload_of, unpack
from nnet.data.sparse import SparseMatrix, encode_blocks
from nnet.errors import NnetError, located

logger = logging.getLogger(__name__)

_MOST_LAYOUTS = 512


@dataclass(frozen=True, eq=False)
class Trim:
    """How to trim the records of one layout."""

    layout: Layout  # of the result
    kept: list[NDArray[np.int64] | None]  # the rows of each field; None for all


class Trimmer:
    """Keeps one output frame (`frame` is a t, or "random"), or less context, or both. None leaves a thing alone."""

    def __init__(
        self, frame: int | str | None, left_context: int | None, right_context: int | None, generator: random.Random
    ) -> None:
        self._frame = frame
        self._contexts = {"left": left_context, "right": right_context}
        self._generator = generator
        self._warned: set[str] = set()
        self._trims: dict[Layout, list[Trim]] = {}

    def choose(self, record: Record) -> Trim | None:
        """None if the example does not have the frame."""
        if record[0] not in self._trims:
            if len(self._trims) >= _MOST_LAYOUTS:
                self._trims.clear()
            self._trims[record[0]] = self._possible_trims(unpack(record))
        trims = self._trims[record[0]]
        return self._generator.choice(trims) if trims else None

    def _possible_trims(self, example: Example) -> list[Trim]:
        if any(part.indexes[:, 0].any() for part in example.io):
            raise NnetError("frames and context cannot be selected from an example that is already merged")
        times = np.unique(_find(example, "output").indexes[:, 1]).tolist()
        if self._frame is None:
            return [self._trim(example, times[0], times[-1])]
        return [self._trim(example, time, time) for time in times if self._frame in ("random", time)]

    def _trim(self, example: Example, first: int, last: int) -> Trim:
        times = _find(example, "input").indexes[:, 1].tolist()
        left, right = self._context("left", first - min(times)), self._context("right", max(times) - last)
        spans = {"input": (first - left, last + right), "output": (first, last)}
        kept = [_rows_between(part, *spans[part.name]) if part.name in spans else None for part in example.io]
        layout, _ = pack(Example([_take_rows(part, rows) for part, rows in zip(example.io, kept, strict=True)]))
        return Trim(layout, kept)

    def _context(self, side: str, available: int) -> int:
        wanted = self._contexts[side]
        if wanted is None:
            return available
        if wanted > available and side not in self._warned:
            self._warned.add(side)
            logger.warning("--%s-context=%d, but an example has only %d (there may be more)", side, wanted, available)
        return wanted


def apply_trims(chosen: Sequence[tuple[Record, Trim]]) -> list[Record]:
    """The trimmed records, in order. Those that share a trim are decoded together."""
    groups: dict[Trim, list[Record]] = defaultdict(list)
    for record, trim in chosen:
        groups[trim].append(record)
    results = {}
    for trim, records in groups.items():
        by_field = zip(*(payloads for _, payloads in records), strict=True)
        results[trim] = zip(*map(_trim_payloads, records[0][0].fields, by_field, trim.kept), strict=True)
    return [(trim.layout, next(results[trim])) for _, trim in chosen]


class Relabeller:
    """Shifts times and renames the output. Both change only a record's layout, so each layout is changed once."""

    def __init__(self, frame_shift: int) -> None:
        self._frame_shift = frame_shift
        self._layouts: dict[tuple[Layout, str | None], Layout] = {}

    def shifted(self, entries: Iterable[tuple[str, Record]]) -> Iterator[tuple[str, Record]]:
        for key, record in entries:
            with located(f"key '{key}'"):
                moved = self.apply(record, None)
            yield key, moved

    def apply(self, record: Record, output_name: str | None) -> Record:
        if not self._frame_shift and output_name is None:
            return record
        key = record[0], output_name
        if key not in self._layouts:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            example = shift_times(unpack(record), self._frame_shift)
            if output_name is not None:
                output = _find(example, "output")
                example = Example([replace(part, name=output_name) if part is output else part for part in example.io])
            self._layouts[key], _ = pack(example)
        return self._layouts[key], record[1]


def shift_times(example: Example, shift: int) -> Example:
    return Example([replace(part, indexes=part.indexes + _time_change(part, shift)) for part in example.io])


def _time_change(part: ExampleIo, shift: int) -> NDArray[np.int32]:
    """I-vectors stay, since networks read them at t = 0. Chain outputs move by the nearest whole number of frames."""
    if part.name == "ivector":
        shift = 0
    elif shift and isinstance(part.features, ChainSupervision):
        if part.features.frames == 1:
            raise NnetError(f"'{part.name}' cannot be shifted: it has one frame, so its frame rate is unknown")
        step = int(part.indexes[part.features.sequences, 1] - part.indexes[0, 1])
        shift = (2 * shift + step) // (2 * step) * step
    return np.array([0, shift, 0], np.int32)


def weight_output(record: Record, weight: float) -> Record:
    layout, payloads = record
    output = _find(unpack(record), "output").features
    scaled = output * np.float32(weight) if isinstance(output, np.ndarray) else output.scaled(weight)
    parts = zip(layout.fields, payloads, strict=True)
    return layout, tuple(payload_of(scaled) if field.name == "output" else payload for field, payload in parts)


def _find(example: Example, name: str) -> ExampleIo:
    for part in example.io:
        if part.name == name:
            return part
    raise NnetError(f"the example has nothing named '{name}', only {', '.join(part.name for part in example.io)}")


def _rows_between(part: ExampleIo, first: int, last: int) -> NDArray[np.int64] | None:
    times = part.indexes[:, 1]
    rows = np.flatnonzero((times >= first) & (times <= last))
    if not len(rows):
        raise NnetError(f"'{part.name}' has no frame from t={first} to t={last}")
    return rows if len(rows) < len(times) else None


def _take_rows(part: ExampleIo, rows: NDArray[np.int64] | None) -> ExampleIo:
    """Compressed features that lose rows are written uncompressed, as Kaldi writes them."""
    if rows is None:
        return part
    features = part.features.take_rows(rows) if isinstance(part.features, SparseMatrix) else part.dense()[rows]
    return ExampleIo(part.name, part.indexes[rows], features)


def _trim_payloads(field: Field, payloads: Sequence[bytes], rows: NDArray[np.int64] | None) -> Sequence[bytes]:
    if rows is None:
        return payloads
    stacked_rows = field.shape[0] * np.arange(len(payloads))[:, None] + rows
    if field.token == "SM":
        return encode_blocks(field.sparse(payloads).take_rows(stacked_rows.ravel()), len(rows))
    return [matrix.tobytes() for matrix in field.dense(payloads)[stacked_rows]]
