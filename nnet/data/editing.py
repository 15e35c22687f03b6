"""Changes to single examples: fewer frames, shifted times, a weighted or renamed output."""

import logging
import random
from dataclasses import replace

import numpy as np

from nnet.data.examples import Example, ExampleIo
from nnet.data.records import Layout, Record, pack, unpack
from nnet.data.sparse import SparseMatrix
from nnet.errors import NnetError

logger = logging.getLogger(__name__)

_MOST_LAYOUTS = 512


class Trimmer:
    """Keeps one output frame (`frame` is a t, or "random"), or less context, or both. None leaves a thing alone."""

    def __init__(
        self, frame: int | str | None, left_context: int | None, right_context: int | None, generator: random.Random
    ) -> None:
        self._frame = frame
        self._contexts = {"left": left_context, "right": right_context}
        self._generator = generator
        self._warned: set[str] = set()

    def trim(self, example: Example) -> Example | None:
        """None if the example does not have the frame."""
        if any(part.indexes[:, 0].any() for part in example.io):
            raise NnetError("frames and context cannot be selected from an example that is already merged")
        inputs, outputs = (_find(example, name).indexes[:, 1].tolist() for name in ("input", "output"))
        first, last = min(outputs), max(outputs)
        if isinstance(self._frame, int):
            if self._frame not in outputs:
                return None
            first = last = self._frame
        elif self._frame == "random":
            first = last = self._generator.choice(outputs)
        left, right = self._context("left", first - min(inputs)), self._context("right", max(inputs) - last)
        spans = {"input": (first - left, last + right), "output": (first, last)}
        return Example([_keep_times(part, *spans[part.name]) if part.name in spans else part for part in example.io])

    def _context(self, side: str, available: int) -> int:
        wanted = self._contexts[side]
        if wanted is None:
            return available
        if wanted > available and side not in self._warned:
            self._warned.add(side)
            logger.warning("--%s-context=%d, but an example has only %d (there may be more)", side, wanted, available)
        return wanted


class Relabeller:
    """Shifts times and renames the output. Both change only a record's layout, so each layout is changed once."""

    def __init__(self, frame_shift: int) -> None:
        self._frame_shift = frame_shift
        self._layouts: dict[tuple[Layout, str | None], Layout] = {}

    def apply(self, record: Record, output_name: str | None) -> Record:
        if not self._frame_shift and output_name is None:
            return record
        key = record[0], output_name
        if key not in self._layouts:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            example = shift_times(unpack(record), self._frame_shift)
            if output_name is not None:
                example = _with_output(example, replace(_find(example, "output"), name=output_name))
            self._layouts[key], _ = pack(example)
        return self._layouts[key], record[1]


def shift_times(example: Example, shift: int) -> Example:
    """I-vectors stay where they are, since networks read them at t = 0."""
    change = np.array([0, shift, 0], np.int32)
    return Example(
        [part if part.name == "ivector" else replace(part, indexes=part.indexes + change) for part in example.io]
    )


def weight_output(example: Example, weight: float) -> Example:
    output = _find(example, "output")
    features = output.features
    scaled = features * np.float32(weight) if isinstance(features, np.ndarray) else features.scaled(weight)
    return _with_output(example, replace(output, features=scaled))


def _find(example: Example, name: str) -> ExampleIo:
    for part in example.io:
        if part.name == name:
            return part
    raise NnetError(f"the example has nothing named '{name}', only {', '.join(part.name for part in example.io)}")


def _with_output(example: Example, output: ExampleIo) -> Example:
    return Example([output if part.name == "output" else part for part in example.io])


def _keep_times(part: ExampleIo, first: int, last: int) -> ExampleIo:
    times = part.indexes[:, 1]
    rows = np.flatnonzero((times >= first) & (times <= last))
    if len(rows) == len(times):
        return part
    if not len(rows):
        raise NnetError(f"'{part.name}' has no frame from t={first} to t={last}")
    features = part.features.take_rows(rows) if isinstance(part.features, SparseMatrix) else part.dense()[rows]
    return ExampleIo(part.name, part.indexes[rows], features)
