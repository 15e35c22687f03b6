"""The compiled encoder and decoder step of a sequence-to-sequence network, and the state between steps."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from nnet.backends.base import Backend
from nnet.compiler.lowering import lower
from nnet.compiler.node_scope import START
from nnet.compiler.state import NetworkState
from nnet.compiler.tracing import Request, Trace
from nnet.components.additive_attention import WEIGHTS
from nnet.components.scope import TEST_MODE
from nnet.data.parallel_text import OUTPUT, PREVIOUS, SOURCE, Sentence
from nnet.errors import NnetError, located
from nnet.inference.stepping import FIRST_FRAME, SplitNetwork
from nnet.model.frame_keys import Keys, pack, times
from nnet.tensor.graph import Graph
from nnet.tensor.operations import Array
from nnet.tensor.program import Buffer, Program
from nnet.tensor.sizes import power_of_two

_MOST_CACHED_PROGRAMS = 64
_SHORTEST_MEMORY = 8


class _Encoder(NamedTuple):
    program: Program
    source: Buffer | None
    outputs: dict[str, Buffer]
    frames: dict[str, Keys]


class _Step(NamedTuple):
    program: Program
    inputs: dict[str, Buffer]
    output: Buffer
    weights: Buffer | None
    feedback: list[tuple[Buffer, dict[int, Buffer]]]  # a result, and by delay the variables that take it


class Decoder:
    """Runs `batch` sources at once, with `beam` hypotheses each. `watched` is the node whose attention is returned.

    There is an encoder program for each length of source, and a step program for each of a few padded lengths.
    """

    def __init__(self, split: SplitNetwork, backend: Backend, batch: int, beam: int, watched: str | None) -> None:
        self._split, self._backend, self._batch, self._beam, self._watched = split, backend, batch, beam, watched
        self._states = NetworkState(split.encoder), NetworkState(split.decoder)
        self._encoder = lru_cache(_MOST_CACHED_PROGRAMS)(self._compile_encoder)
        self._stepper = lru_cache(_MOST_CACHED_PROGRAMS)(self._compile_step)
        self._histories: list[Array] = []  # for each of `feedback`: [delay - 1, hypotheses, columns]

    def start(self, sources: Sequence[Sentence]) -> list[Keys]:
        """Encode up to `batch` sources, sorted by length. Returns the t of each frame of their watched memories."""
        backend, split = self._backend, self._split
        encoded: dict[str, list[Array]] = {name: [] for name in (*split.memories.values(), *split.summaries)}
        attended: list[Keys] = []
        for length, run in groupby(sources, lambda source: len(source.numbers)):
            group = list(run)
            with located(group[0].place):
                encoder = self._encoder(length)
            try:
                self._encode(encoder, group)
            except NnetError:
                for source in group:
                    with located(source.place):
                        self._encode(encoder, [source])
                raise
            for name, variable in encoder.outputs.items():
                encoded[name].append(backend.read(variable)[:, : len(group)].copy())
            if self._watched:
                attended += [times(encoder.frames[split.memories[self._watched]])] * len(group)
        longest = max((len(part) for parts in encoded.values() for part in parts), default=1)
        self._step = self._stepper(max(_SHORTEST_MEMORY, power_of_two(longest)))
        for name, parts in encoded.items():
            frames, _, columns = self._step.inputs[name].shape
            padded, first = np.zeros((frames, self._batch, self._beam, columns), backend.dtype), 0
            for part in parts:
                padded[: len(part), first : first + part.shape[1]] = part[:, :, None]
                first += part.shape[1]
            backend.write(self._step.inputs[name], padded)
        self._histories = [np.zeros((max(past), *now.shape[1:]), backend.dtype) for now, past in self._step.feedback]
        self._flags = frozenset([START])
        return attended

    def step(self, parents: Array, symbols: Array) -> tuple[Array, Array | None]:
        """Each hypothesis continues one of the step before, of the same source, with a symbol.

        Returns [hypotheses, symbols] of log-probabilities, valid until the next step, and the attention weights.
        """
        backend, step = self._backend, self._step
        histories = [history[:, parents] for history in self._histories]
        for history, (_, past) in zip(histories, step.feedback, strict=True):
            for delay, variable in past.items():
                backend.write(variable, history[delay - 1])
        if PREVIOUS in step.inputs:
            backend.write(step.inputs[PREVIOUS], symbols)
        backend.run(step.program, self._flags)
        self._flags = frozenset()
        self._histories = [
            np.concatenate([backend.read(now), history[:-1]])
            for history, (now, _) in zip(histories, step.feedback, strict=True)
        ]
        return backend.read(step.output)[0], backend.read(step.weights)[0, :, :, 0].T.copy() if step.weights else None

    def _encode(self, encoder: _Encoder, sources: Sequence[Sentence]) -> None:
        if encoder.source:
            numbers = np.array([source.numbers for source in sources])
            self._backend.write(encoder.source, np.resize(numbers, (self._batch, numbers.shape[1])).T)
        self._backend.run(encoder.program)

    def _compile_encoder(self, length: int) -> _Encoder:
        graph, source = Graph(self._backend.dtype), pack(np.arange(length))
        frames = self._split.encoder_frames(source)
        trace = Trace(graph, self._states[0], Request({SOURCE: source}, frames, self._batch), TEST_MODE)
        outputs = {name: value.export(name) for name, value in trace.outputs.items()}
        return _Encoder(lower(graph), trace.inputs.get(SOURCE), outputs, frames)

    def _compile_step(self, positions: int) -> _Step:
        graph, split = Graph(self._backend.dtype), self._split
        inputs = dict.fromkeys(split.decoder.input_names, FIRST_FRAME)
        inputs |= dict.fromkeys(split.memories.values(), pack(np.arange(positions)))
        outputs = dict.fromkeys(split.decoder.output_names, FIRST_FRAME)
        request = Request(inputs, outputs, self._batch * self._beam, is_step=True)
        trace = Trace(graph, self._states[1], request, TEST_MODE)
        feedback = [(trace.exposed[key].export(own.name), {1: own}) for key, own in (trace.carried or {}).items()]
        feedback += [
            (trace.outputs[name].export(name), {delay: trace.inputs[past] for delay, past in pasts.items()})
            for name, pasts in split.delays.items()
        ]
        weights = None
        if self._watched:
            weights = trace.exposed[list(split.decoder.nodes).index(self._watched), WEIGHTS].export(WEIGHTS)
        output = trace.outputs[OUTPUT].export(OUTPUT)
        return _Step(lower(graph), trace.inputs, output, weights, feedback)
