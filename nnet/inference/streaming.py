"""Computes one utterance as its features arrive."""

import numpy as np

from nnet.backends.base import Backend
from nnet.inference.increments import Increments
from nnet.tensor.operations import Array

# Each run reads all the weights, so a short piece gets a program of its own size. A longer one is cut at powers of two.
_LONGEST_EXACT = 32


class Streamer:
    """Each frame has an i-vector of its own, if the network takes any. The arrays given must have been checked."""

    def __init__(self, increments: Increments, backend: Backend) -> None:
        self._increments, self._backend, self._situation = increments, backend, increments.start
        self._subsampling = increments.forward.options.frame_subsampling_factor
        self._longest = max(backend.batch_frames // self._subsampling, 1)
        self._held: dict[str, Array] = {}  # the latest frames of each input, from t = `_first` on
        self._kept: Array = np.zeros(0)
        self._first = self._frames = self._outputs = 0

    def accept(self, features: Array, ivectors: Array | None = None) -> Array:
        """The outputs that these frames complete."""
        for name, values in (("input", features), ("ivector", ivectors)):
            if values is not None:
                self._held[name] = np.concatenate([self._held.get(name, values[:0]), values])
        self._frames += len(features)
        output = self._advance(self._ready() - self._outputs)
        next_output, first_input, first_ivector, _ = self._situation
        wanted = self._outputs * self._subsampling - next_output + min(first_input, first_ivector)
        wanted = min(wanted, self._frames - 1)  # the last frame may become the padding
        if wanted > self._first:
            self._held = {name: values[wanted - self._first :].copy() for name, values in self._held.items()}
            self._first = wanted
        return output

    def finish(self) -> Array:
        """The remaining outputs, for which the last frame is repeated."""
        return self._advance(self._total() - self._outputs, self._increments.sees_end)

    def _total(self) -> int:
        return -(-self._frames // self._subsampling)

    def _ready(self) -> int:
        """How many outputs there are that no further input can change."""
        increments, step, total = self._increments, self._subsampling, self._total()
        # If the utterance ends here, nothing exists beyond the right context of its last output.
        last = min(self._frames - 1, (total - 1) * step + increments.forward.right_context)
        ready, ahead = (
            min(max((last - increments.furthest) // step + 1, self._outputs), total),
            increments.lookahead.ahead,
        )
        while ready < total and ready * step + ahead[ready * step % len(ahead)] <= last:
            ready += 1
        return ready

    def _advance(self, count: int, is_last: bool = False) -> Array:
        output, done = np.empty((count, self._increments.forward.output_dim), self._backend.dtype), 0
        while size := count - done:
            if size > _LONGEST_EXACT and not is_last:
                size = 1 << (min(size, self._longest).bit_length() - 1)
            output[done : done + size] = self._run(size, is_last)
            done += size
        return output

    def _run(self, count: int, is_last: bool) -> Array:
        backend = self._backend
        increment = self._increments.compile(self._situation, count, is_last, backend.dtype)
        row = self._outputs * self._subsampling - self._first
        for name, (variable, times) in increment.inputs.items():
            backend.write(variable, self._held[name].take(times + row, 0, mode="clip"))
        if increment.recalled:
            backend.write(increment.recalled, self._kept)
        for program in increment.programs:
            backend.run(program)
        if increment.remembered:
            self._kept = backend.read(increment.remembered).copy()
        self._situation, self._outputs = increment.after, self._outputs + count
        return backend.read(increment.output)[:, 0]
