"""Epochs over features and their alignments, which are cut into chunks as they are needed."""

import hashlib
import logging
from array import array
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnet.data.epochs import Batching, Minibatch, Numbers
from nnet.data.examples import Example, ExampleIo, SparseMatrix
from nnet.data.indexes import Indexes, time_indexes
from nnet.data.merging import SizeRule
from nnet.errors import NnetError, located
from nnet.io.background import in_background
from nnet.io.codecs import INTEGER_VECTOR, MATRIX
from nnet.io.spool import Spool
from nnet.io.tables import RandomAccessTable, read_table

logger = logging.getLogger(__name__)

Matrix = NDArray[np.float32]

_IVECTOR_TOLERANCE = 10  # frames, beyond one period
_LABEL_TOLERANCE = 2  # by which an alignment's length may differ from the features'
_MOST_WARNINGS = 10
_NO_LABEL = -1


class Cutting(NamedTuple):
    """`labels` are those of a chunk, and `step` the input frames for each. `dims` are the network's, by node."""

    labels: int
    step: int
    left_context: int
    right_context: int
    dims: Mapping[str, int]
    ivectors: str = ""
    ivector_period: int = 1

    @property
    def rows(self) -> int:
        return self.left_context + (self.labels - 1) * self.step + 1 + self.right_context


class AlignedEpochs:
    """An epoch has each label exactly once. The frames are copied once, without their context, to a spool."""

    def __init__(
        self, features: Sequence[str], alignments: str, cutting: Cutting, rule: SizeRule, shuffle: bool, folder: str
    ) -> None:
        self.name, self._cutting, self._spool = " ".join(features), cutting, Spool(folder)
        self._side = np.dtype(
            [("labels", "i4", (cutting.labels,)), ("ivector", "f4", (cutting.dims.get("ivector", 0),))]
        )
        self._frame_offsets, self._side_offsets = array("q"), array("q")  # by chunk
        self._hash = hashlib.sha256()
        try:
            self._read(features, alignments)
        except BaseException:
            self.close()
            raise
        self.digest = self._hash.hexdigest()
        structures = np.zeros(len(self._frame_offsets), np.int32)
        self._batching = Batching(structures, [rule.largest(cutting.rows)], shuffle, pads=True)

    def __len__(self) -> int:
        return len(self._batching)

    def minibatches(
        self, seed: int, epoch: int, numbers: Sequence[int] | None = None
    ) -> Generator[Minibatch, None, None]:
        return in_background(self._minibatch(*group) for group in self._batching.groups(seed, epoch, numbers))

    def costs(self, seed: int, epoch: int) -> list[int]:
        return [1] * len(self)

    def samples(self) -> Iterator[Minibatch]:
        yield self._minibatch(np.zeros(1, np.int64), 1)

    def close(self) -> None:
        self._spool.close()

    def _read(self, features: Sequence[str], alignments: str) -> None:
        cutting, used, skipped = self._cutting, 0, 0
        with (
            RandomAccessTable(alignments, INTEGER_VECTOR) as all_labels,
            RandomAccessTable(cutting.ivectors, MATRIX) if cutting.ivectors else nullcontext() as all_ivectors,
        ):
            for rspecifier in features:
                for utterance, frames in read_table(rspecifier, MATRIX):
                    labels = all_labels.get(utterance)
                    ivectors = None if all_ivectors is None else all_ivectors.get(utterance)
                    needed = -(-len(frames) // cutting.step)
                    if labels is None or not len(labels) or not needed:
                        reason = "it has no alignment" if needed else "it has no frames"
                    elif abs(len(labels) - needed) > _LABEL_TOLERANCE:
                        reason = f"its {len(frames)} frames need {needed} labels, and it has {len(labels)}"
                    elif cutting.ivectors and (ivectors is None or not len(ivectors)):
                        reason = "it has no i-vectors"
                    else:
                        with located(f"{rspecifier}: utterance '{utterance}'"):
                            self._add(frames, labels[:needed], ivectors)
                        used += 1
                        continue
                    if (skipped := skipped + 1) <= _MOST_WARNINGS:
                        logger.warning("Skipping utterance %s: %s", utterance, reason)
        if not used:
            raise NnetError(f"{self.name}: none of its {skipped} utterances has a fitting alignment in {alignments}")
        if skipped:
            logger.warning("Skipped %d of the %d utterances of %s", skipped, skipped + used, self.name)

    def _add(self, frames: Matrix, labels: NDArray[np.int32], ivectors: Matrix | None) -> None:
        cutting = self._cutting
        for name, values in (("input", frames), ("ivector", ivectors)):
            if values is not None and values.shape[1] != cutting.dims[name]:
                raise NnetError(
                    f"its '{name}' has dimension {values.shape[1]}, but the network has {cutting.dims[name]}"
                )
            if values is not None and not np.isfinite(values).all():
                raise NnetError(f"its '{name}' holds a NaN or an infinity")
        if (wrong := labels[(labels < 0) | (labels >= cutting.dims["output"])]).size:
            raise NnetError(
                f"its alignment has the label {wrong[0]}, but the network has {cutting.dims['output']} outputs "
                "(ali-to-pdf turns transition-ids into pdfs)"
            )
        # The last chunk moves back to end with the utterance, and leaves out the labels that it then repeats.
        starts = np.arange(0, len(labels), cutting.labels)
        firsts = np.minimum(starts, max(len(labels) - cutting.labels, 0))
        places = firsts[:, None] + np.arange(cutting.labels)
        side = np.zeros(len(starts), self._side)
        is_own = (places >= starts[:, None]) & (places < len(labels))
        side["labels"] = np.where(is_own, labels.take(places, mode="clip"), _NO_LABEL)
        if ivectors is not None:
            period, covered = cutting.ivector_period, len(ivectors) * cutting.ivector_period
            if abs(covered - len(frames)) > period + _IVECTOR_TOLERANCE:
                raise NnetError(
                    f"it has {len(frames)} frames, but its {len(ivectors)} i-vectors cover {covered} "
                    f"with --online-ivector-period={period}"
                )
            middles = (firsts + cutting.labels // 2) * cutting.step
            side["ivector"] = ivectors.take(middles // period, axis=0, mode="clip")
        padded = frames.take(np.arange(firsts[-1] * cutting.step + cutting.rows) - cutting.left_context, 0, mode="clip")
        self._hash.update(data := padded.tobytes() + side.tobytes())
        offset = self._spool.append(data)
        self._frame_offsets.extend((offset + firsts * cutting.step * padded[0].nbytes).tolist())
        self._side_offsets.extend(range(offset + padded.nbytes, offset + len(data), side.itemsize))

    def _minibatch(self, numbers: Numbers, counted: int) -> Minibatch:
        cutting, chunks, dim = self._cutting, numbers.tolist(), self._cutting.dims["input"]

        def gather(offsets: Sequence[int], size: int) -> bytearray:
            return bytearray().join([self._spool.read(offsets[chunk], size) for chunk in chunks])

        frames = np.frombuffer(gather(self._frame_offsets, 4 * dim * cutting.rows), np.float32).reshape(-1, dim)
        side = np.frombuffer(gather(self._side_offsets, self._side.itemsize), self._side)
        side["labels"][counted:] = _NO_LABEL
        labels = side["labels"].ravel()
        weights = (labels != _NO_LABEL).astype(np.float32)
        targets = SparseMatrix(cutting.dims["output"], np.arange(len(labels) + 1), np.maximum(labels, 0), weights)
        io = [
            ExampleIo("input", _indexes(len(chunks), -cutting.left_context, cutting.rows, 1), frames),
            ExampleIo("output", _indexes(len(chunks), 0, cutting.labels, cutting.step), targets),
        ]
        if cutting.ivectors:
            io.insert(1, ExampleIo("ivector", _indexes(len(chunks), 0, 1, 1), side["ivector"]))
        return Minibatch(Example(io), lambda: self.name)


@lru_cache(16)
def _indexes(sequences: int, first: int, count: int, step: int) -> Indexes:
    indexes = np.tile(time_indexes(first, count, step), (sequences, 1))
    indexes[:, 0] = np.arange(sequences).repeat(count)
    return indexes
