"""Cutting utterances and their labels into examples."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, repeat

import numpy as np
from numpy.typing import NDArray

from nnet.data.chunking import Chunks, Splitter
from nnet.data.examples import AnyMatrix
from nnet.data.records import Form, Layouts, Record
from nnet.data.shuffling import seeded
from nnet.data.sparse import SparseMatrix, encode_blocks
from nnet.errors import NnetError, located
from nnet.io.compressed import CompressedMatrix, compress_stack
from nnet.io.posteriors import Posterior
from nnet.io.tables import RandomAccessTable

logger = logging.getLogger(__name__)

Matrix = NDArray[np.float32]

_VALUES_AT_ONCE = 1 << 20  # Context repeats each frame many times, so a long utterance is cut a part at a time.


@dataclass(frozen=True)
class ExtractionOptions:
    """The options of nnet-get-egs, under the same names. An empty `num_frames` means whole utterances."""

    target_dim: int  # --num-pdfs or --num-targets. Dense targets may leave it open, as -1.
    num_frames: Sequence[int] = (1,)
    num_frames_overlap: int = 0
    frame_subsampling_factor: int = 1
    left_context: int = 0
    right_context: int = 0
    left_context_initial: int = -1
    right_context_final: int = -1
    compress: bool = True
    online_ivector_period: int = 1
    length_tolerance: int = 100
    targets_length_tolerance: int = 2
    srand: int = 0


class _Skipped(Exception):
    """Why an utterance gives no examples. Some always do, for instance those that failed to align."""


class Extractor:
    def __init__(
        self,
        options: ExtractionOptions,
        targets: RandomAccessTable[Posterior] | RandomAccessTable[Matrix],
        ivectors: RandomAccessTable[Matrix] | None = None,
    ) -> None:
        self._options = options
        self._targets = targets
        self._ivectors = ivectors
        self._generator = seeded(options.srand)
        self._splitter = Splitter(
            options.num_frames, options.num_frames_overlap, options.frame_subsampling_factor, self._generator
        )
        self._layouts = Layouts()
        self._chunk_sizes: Counter[int] = Counter()
        self._utterances = self._frames = self._skipped = 0

    def examples(self, utterance: str, features: Matrix | CompressedMatrix) -> Iterator[tuple[str, Record]]:
        """An utterance's examples, keyed by its name and their first frames."""
        try:
            targets = self._find_targets(utterance, len(features))
            ivectors = self._find_ivectors(utterance, len(features))
            chunks = self._splitter.chunks(len(features))
            if not chunks.sizes:
                raise _Skipped(f"it is too short, at {len(features)} frames")
        except _Skipped as reason:
            logger.warning("Skipping utterance %s: %s", utterance, reason)
            self._skipped += 1
            return
        self._utterances += 1
        self._frames += len(features)
        self._chunk_sizes.update(chunks.sizes)
        with located(f"utterance '{utterance}'"):
            weights = targets.values if isinstance(targets, Posterior) else targets
            for what, values in (("features", features), ("i-vectors", ivectors), ("targets", weights)):
                if isinstance(values, np.ndarray) and not np.isfinite(values).all():
                    raise NnetError(f"the {what} hold NaN or infinity")
            records = self._cut(chunks, features, ivectors, self._prepare(targets, chunks))
            yield from zip([f"{utterance}-{first}" for first in chunks.firsts.tolist()], records, strict=True)

    def report(self) -> None:
        """Log what was done. Having made nothing is an error."""
        if not self._chunk_sizes:
            raise NnetError(f"no example was made: {self._skipped} utterances were read, and none could be used")
        covered = sum(size * count for size, count in self._chunk_sizes.items())
        sizes = ", ".join(f"{count} of {size} frames" for size, count in sorted(self._chunk_sizes.items()))
        logger.info(
            "Split %d utterances of %d frames in all into %d chunks (%s), %.4g%% of the input's length",
            *(self._utterances, self._frames, self._chunk_sizes.total(), sizes, 100 * covered / self._frames),
        )
        if self._skipped:
            logger.warning("Skipped %d of %d utterances", self._skipped, self._skipped + self._utterances)

    def _find_targets(self, utterance: str, length: int) -> Posterior | Matrix:
        targets = self._targets.get(utterance)
        if targets is None or (isinstance(targets, np.ndarray) and targets.size == 0):
            raise _Skipped("it has no labels")
        expected = -(-length // self._options.frame_subsampling_factor)
        if abs(len(targets) - expected) > self._options.targets_length_tolerance:
            raise _Skipped(f"its {length} frames need {expected} labels, and it has {len(targets)}")
        return targets

    def _find_ivectors(self, utterance: str, length: int) -> Matrix | None:
        if self._ivectors is None:
            return None
        ivectors = self._ivectors.get(utterance)
        if ivectors is None or ivectors.size == 0:
            raise _Skipped("it has no i-vectors")
        spanned = len(ivectors) * self._options.online_ivector_period
        if abs(length - spanned) > self._options.length_tolerance:
            raise _Skipped(f"it has {length} frames, and its i-vectors span {spanned}")
        return ivectors

    def _prepare(self, targets: Posterior | Matrix, chunks: Chunks) -> SparseMatrix | Matrix:
        """A label's weight is shared among the chunks that hold its frame. Dense targets stay as they are."""
        dim, step = self._options.target_dim, self._options.frame_subsampling_factor
        if isinstance(targets, np.ndarray):
            if dim >= 0 and targets.shape[1] != dim:
                raise NnetError(f"the targets have dimension {targets.shape[1]}, but --num-targets={dim}")
            return targets
        labels = SparseMatrix.of(targets, dim)
        starts, stops = chunks.firsts // step, (chunks.firsts + chunks.sizes) // step
        if (starts[1:] < stops[:-1]).any():
            length = max(stops.max(), len(labels)) + 1
            holders = np.cumsum(np.bincount(starts, minlength=length) - np.bincount(stops, minlength=length))
            labels = labels.scaled(1.0 / np.maximum(holders[: len(labels)], 1))
        return labels.canonical()

    def _cut(
        self,
        chunks: Chunks,
        features: Matrix | CompressedMatrix,
        ivectors: Matrix | None,
        targets: SparseMatrix | Matrix,
    ) -> Iterator[Record]:
        """Neighbouring chunks of one size and context are cut together."""
        options = self._options
        step = options.frame_subsampling_factor
        lefts, rights = [options.left_context] * len(chunks.sizes), [options.right_context] * len(chunks.sizes)
        if options.left_context_initial >= 0:
            lefts[0] = options.left_context_initial
        if options.right_context_final >= 0:
            rights[-1] = options.right_context_final
        shapes = zip(lefts, chunks.sizes, rights, strict=True)
        done = 0
        for (left, frames, right), run in groupby(shapes):
            stop = done + len(list(run))
            at_once = 1 + _VALUES_AT_ONCE // ((left + frames + right) * max(1, features.shape[1]))
            for start in range(done, stop, at_once):
                firsts = chunks.firsts[start : min(stop, start + at_once)]
                parts = [self._take("input", -left, 1, features, firsts[:, None] + np.arange(-left, frames + right))]
                if ivectors is not None:
                    # Kaldi draws the frame from a span as long as the utterance, starting at the chunk's input.
                    drawn = np.array([first - left + self._generator.randrange(len(features)) for first in firsts])
                    parts.append(self._take("ivector", 0, 1, ivectors, drawn[:, None] // options.online_ivector_period))
                parts.append(
                    self._take("output", 0, step, targets, firsts[:, None] // step + np.arange(frames // step))
                )
                forms, payloads = zip(*parts, strict=True)
                layout = self._layouts.get(forms, [own[0] for own in payloads])
                yield from zip(repeat(layout), zip(*payloads, strict=True))
            done = stop

    def _take(
        self, name: str, first_time: int, step: int, matrix: AnyMatrix, rows: NDArray[np.int64]
    ) -> tuple[Form, list[bytes]]:
        """A payload for each row of `rows`. Beyond the ends, labels are empty and a matrix repeats its edge."""
        shape = rows.shape[1], matrix.shape[1]
        if isinstance(matrix, SparseMatrix):
            return Form(name, "SM", shape, first_time, step), encode_blocks(matrix.take_rows(rows.ravel()), shape[0])
        rows = np.minimum(np.maximum(rows, 0), len(matrix) - 1)
        if isinstance(matrix, np.ndarray) and not self._options.compress:
            return Form(name, "FM", shape, first_time, step), [block.tobytes() for block in matrix[rows]]
        blocks = matrix.take_rows(rows) if isinstance(matrix, CompressedMatrix) else compress_stack(matrix[rows])
        return Form(name, blocks.token, shape, first_time, step), blocks.payloads
