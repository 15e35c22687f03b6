"""Computes whole utterances, with the result that Kaldi's chunk-by-chunk evaluation gives."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from nnet.backends.base import Backend
from nnet.errors import NnetError
from nnet.inference.forward import ChunkShape, ForwardPass, Utterance
from nnet.tensor.operations import Array
from nnet.tensor.sizes import power_of_two

# Tiles overlap by the network's context. At this many contexts to a tile, about 2% of the work is done twice.
_CONTEXTS_PER_TILE = 24
# A network with a wider layer than this gets shorter tiles, which bounds their memory.
_WIDEST_FULL_TILE = 8192
# Utterances wait for batches to fill until they hold this much memory.
_MOST_HELD_BYTES = 128 << 20
# Each step of a recurrence reads all of its weights, so it wants this many chunks, within a limit on their frames.
_RECURRENT_BATCH, _MOST_RECURRENT_FRAMES = 36, 16384
_SHORTEST_PADDED_CHUNK = 32
# How far past the last online i-vector a chunk may lie, in frames.
_IVECTOR_MARGIN = 50


def compute_utterances(
    forward: ForwardPass, backend: Backend, utterances: Iterable[Utterance], read_ahead: bool = True
) -> Iterator[tuple[str, Array]]:
    """Each utterance's key and output, in order. Without `read_ahead`, each is given before the next is read."""
    by_chunks = "ivector" in forward.network.input_names or forward.depends_on_chunking
    compute = _Chunker(forward, backend).compute if by_chunks else _Stream(forward, backend).compute
    for group in [utterances] if read_ahead else ([utterance] for utterance in utterances):
        yield from compute(group)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class _Method:
    def __init__(self, forward: ForwardPass, backend: Backend) -> None:
        self._forward, self._backend = forward, backend
        self._subsampling = forward.options.frame_subsampling_factor
        # A chunk or an utterance may start at any multiple of this many input frames.
        self._period = math.lcm(self._subsampling, forward.network.modulus)

    def _empty_output(self, utterance: Utterance) -> Array:
        return np.empty((-(-len(utterance.features) // self._subsampling), self._forward.output_dim), np.float32)


class _Stream(_Method):
    """For networks whose result cannot depend on chunking.

    The utterances, each with its edge frames repeated as context, are laid end to end and computed as one long
    sequence, in tiles of one shape. The outputs that fall between two utterances are dropped.
    """

    def __init__(self, forward: ForwardPass, backend: Backend) -> None:
        super().__init__(forward, backend)
        self._left, self._right = forward.left_context, forward.right_context
        frames = max(backend.batch_frames, min(_CONTEXTS_PER_TILE * (self._left + self._right), 8192))
        widest = max(map(forward.network.dim, forward.network.nodes))
        affordable = max(backend.batch_frames * _WIDEST_FULL_TILE // widest, 2 * (self._left + self._right), 1)
        self._tile_frames = _round_up(min(frames, affordable), self._period)

    def compute(self, utterances: Iterable[Utterance]) -> Iterator[tuple[str, Array]]:
        subsampling, context = self._subsampling, self._left + self._right
        # Each has the row of the next tile's output at which it starts, which is negative once it has begun.
        waiting: deque[tuple[str, Array, int]] = deque()
        frames = np.zeros((0, self._forward.network.dim("input")), np.float32)  # from the next tile's left context on
        has_full_tile = False
        for utterance in utterances:
            output = self._empty_output(utterance)
            waiting.append((utterance.key, output, len(frames) // subsampling))
            span = _round_up((len(output) - 1) * subsampling + 1 + context, self._period)
            frames = np.concatenate([frames, utterance.features.take(np.arange(span) - self._left, 0, mode="clip")])
            while len(frames) >= self._tile_frames + context:
                yield from self._run_tile(self._tile_frames, frames, waiting)
                frames, has_full_tile = frames[self._tile_frames :], True
        if waiting:
            # Running the program at hand once more is cheaper than compiling a shorter one.
            needed = (waiting[-1][2] + len(waiting[-1][1])) * subsampling
            # Four sizes to an octave, so that calls on single utterances share a few programs.
            step = self._period << max(3, (needed // self._period).bit_length() - 3)
            size = self._tile_frames if has_full_tile else min(self._tile_frames, _round_up(needed, step))
            while waiting:
                yield from self._run_tile(size, frames, waiting)
                frames = frames[size:]

    def _run_tile(self, size: int, frames: Array, waiting: deque[tuple[str, Array, int]]) -> list[tuple[str, Array]]:
        shape = ChunkShape(size // self._subsampling, self._left, self._right)
        features = frames.take(shape.input_times(self._subsampling) + self._left, 0, mode="clip")
        tile = self._forward.run(self._backend, shape, features[:, None])[:, 0]
        finished = []
        for key, output, start in [waiting.popleft() for _ in range(len(waiting))]:
            first, last = max(start, 0), min(start + len(output), len(tile))
            if first < last:
                output[first - start : last - start] = tile[first:last]
            if start + len(output) <= len(tile):
                finished.append((key, output))
            else:
                waiting.append((key, output, start - len(tile)))
        return finished


class _Result:
    """An utterance's output, and how many of its chunks of each shape have yet to be computed."""

    def __init__(self, utterance: Utterance, output: Array) -> None:
        self.key, self.output, self.size = utterance.key, output, utterance.features.nbytes + output.nbytes
        self.missing: Counter[ChunkShape] = Counter()


class _Chunk(NamedTuple):
    features: Array
    ivector: Array | None
    result: _Result
    rows: Array  # those of the result to fill


class _Chunker(_Method):
    """Cuts utterances where Kaldi does, and computes chunks of one shape together."""

    def __init__(self, forward: ForwardPass, backend: Backend) -> None:
        super().__init__(forward, backend)
        self._queues: defaultdict[ChunkShape, list[_Chunk]] = defaultdict(list)
        self._batch_sizes: defaultdict[ChunkShape, set[int]] = defaultdict(set)  # of the programs so far

    def compute(self, utterances: Iterable[Utterance]) -> Iterator[tuple[str, Array]]:
        waiting: deque[_Result] = deque()
        held = 0
        for utterance in utterances:
            waiting.append(result := _Result(utterance, self._empty_output(utterance)))
            held += result.size
            for shape, chunk in self._cut(utterance, result):
                result.missing[shape] += 1
                self._queues[shape].append(chunk)
                if len(self._queues[shape]) == self._full_batch(len(chunk.features)):
                    self._run(shape)
            while waiting and (held > _MOST_HELD_BYTES or not waiting[0].missing.total()):
                held -= waiting[0].size
                yield self._finished(waiting.popleft())
        yield from map(self._finished, waiting)

    def _finished(self, result: _Result) -> tuple[str, Array]:
        for shape in +result.missing:
            self._run(shape)
        return result.key, result.output

    def _full_batch(self, frames: int) -> int:
        count = self._backend.batch_frames // frames
        if self._forward.is_recurrent:
            count = max(count, min(_RECURRENT_BATCH, _MOST_RECURRENT_FRAMES // frames))
        return max(count, 1)

    def _cut(self, utterance: Utterance, result: _Result) -> Iterator[tuple[ChunkShape, _Chunk]]:
        forward, options, subsampling = self._forward, self._forward.options, self._subsampling
        frames = options.frames_per_chunk
        if not forward.depends_on_chunking and utterance.ivectors is not None and utterance.ivectors.ndim == 1:
            # Nothing depends on where the cuts are, and longer chunks repeat less context.
            frames = 4 * (forward.left_context + forward.right_context + 10)
        size = _round_up(frames, self._period) // subsampling
        for start in range(0, len(result.output), size):
            rows, left, right = result.output[start : start + size], 0, 0
            if forward.depends_on_chunking:
                is_special = start == 0 and options.extra_left_context_initial >= 0
                left = options.extra_left_context_initial if is_special else options.extra_left_context
            # Where it changes nothing, a short chunk is padded, so that there are few programs.
            outputs = min(size, max(_SHORTEST_PADDED_CHUNK, power_of_two(len(rows))))
            if forward.sees_end_of_chunk:
                is_special = start + size >= len(result.output) and options.extra_right_context_final >= 0
                right = options.extra_right_context_final if is_special else options.extra_right_context
                outputs = len(rows)
            shape = ChunkShape(outputs, forward.left_context + left, forward.right_context + right)
            features = utterance.features.take(start * subsampling + shape.input_times(subsampling), 0, mode="clip")
            middle = start * subsampling + (len(rows) - 1) * subsampling // 2
            yield shape, _Chunk(features, self._ivector(utterance, middle), result, rows)

    def _ivector(self, utterance: Utterance, frame: int) -> Array | None:
        ivectors, period = utterance.ivectors, self._forward.options.online_ivector_period
        if ivectors is None or ivectors.ndim == 1:
            return ivectors
        if (frame // period - len(ivectors) + 1) * period > _IVECTOR_MARGIN:
            raise NnetError(
                f"utterance '{utterance.key}' has {len(utterance.features)} frames, but its {len(ivectors)} "
                f"i-vectors cover only {len(ivectors) * period} with --online-ivector-period={period}"
            )
        return np.asarray(ivectors[min(frame // period, len(ivectors) - 1)])

    def _run(self, shape: ChunkShape) -> None:
        """Empties a queue. Filling up the batch of a program at hand is often cheaper than compiling another."""
        chunks, sizes = self._queues.pop(shape), self._batch_sizes[shape]
        frames, needed = len(chunks[0].features), len(chunks)
        count = min((size for size in sizes if size >= needed), default=None)
        if count is None or (count > 2 * needed and (count - needed) * frames > self._backend.batch_frames):
            sizes.add(count := min(self._full_batch(frames), power_of_two(needed)) if sizes else needed)
        batch = chunks + chunks[:1] * (count - needed)
        features = np.stack([chunk.features for chunk in batch], axis=1)
        ivectors = [chunk.ivector for chunk in batch if chunk.ivector is not None]
        output = self._forward.run(self._backend, shape, features, np.array(ivectors) if ivectors else None)
        for number, chunk in enumerate(chunks):
            chunk.rows[:] = output[: len(chunk.rows), number]
            chunk.result.missing[shape] -= 1
