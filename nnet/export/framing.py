"""What a model makes of an utterance: an output for each frame, or one embedding."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nnet.backends.base import Backend
from nnet.components.pooling import StatisticsComponent, StatisticsPoolingComponent
from nnet.errors import NnetError
from nnet.export.matching import place
from nnet.export.serialization import Port
from nnet.export.values import Value, apply, calculate, integers, reshape, transpose
from nnet.inference.forward import ChunkShape, ForwardPass, InferenceOptions, Utterance
from nnet.inference.utterances import compute_utterances
from nnet.inference.xvectors import XvectorExtractor, XvectorOptions
from nnet.model.demand import NodeGraph
from nnet.model.descriptors import Descriptor
from nnet.model.frame_keys import pack, times
from nnet.model.network import Network
from nnet.model.reads import NodeReader
from nnet.tensor.expression import Tensor
from nnet.tensor.operations import Array

# Pooling that looks at least this many frames ahead is taken to mean the whole utterance.
_WHOLE_UTTERANCE = 1000
# A trace holds a row for each tap of each frame, and must be longer than the window.
_MOST_TAPS = 2048
_SHORTEST_TRACE = 4
_ONE_CHUNK = 10**7  # frames: the most that nnet-compute takes


class Extent(NamedTuple):
    """At run time, each [1]. Row r of the padded input is frame r - `lead`, or the nearest one that the utterance has.

    The result must cover `length`. The rows from `supplied` on are not part of the chunk.
    """

    length: Value
    lead: Value
    supplied: Value


class Framing(ABC):
    """A length counts output frames, or for an embedding, input frames.

    The computation repeats every `period` of length. Its pattern has settled by the length `settled`.
    """

    subsampling = 1
    fewest_frames = 1  # that are not padded to make a chunk
    network: Network
    period: int
    shortest: int
    settled: int
    metadata: dict[str, str]

    @cached_property
    def graph(self) -> NodeGraph:
        return NodeGraph(self.network, ["output"])

    @abstractmethod
    def times(self, length: int) -> tuple[Array, Array]:
        """Of the input, and of the output."""

    @abstractmethod
    def extent(self, frames: Value) -> Extent:
        """For an utterance of this many frames."""

    @abstractmethod
    def sees_padding(self, shortest: int, period: int) -> bool:
        """Whether rounding a length up, to `shortest` and some periods, can change the result."""

    def furthest(self, shortest: int) -> int:
        """A length at which any later change of pattern shows."""
        return shortest + self.settled

    def scaled(self, output: Tensor) -> Tensor:
        return output

    @abstractmethod
    def port(self, output: Value, extent: Extent) -> Port:
        """The model's output, from the network's."""

    @abstractmethod
    def expected(self, backend: Backend, utterances: Sequence[Utterance]) -> Iterator[tuple[str, Array]]:
        """What the program that the model stands for computes."""

    def _frame_period(self) -> int:
        """Of descriptors and of statistics. A recurrence fills its last step, so its delays count too."""
        periods = [inner.modulus for reader in self.graph.readers.values() for inner in reader.expressions]
        for names, is_cycle in self.graph.groups:
            for reader in (self.graph.readers[name] for name in names):
                if isinstance(component := reader.component, StatisticsComponent):
                    periods += [component.input_period, getattr(component, "output_period", 1)]
                if is_cycle:
                    inside = [inner for inner in reader.expressions if not set(names).isdisjoint(inner.sources)]
                    periods += [inner.numbers[0] for inner in inside if inner.form == "Offset"] + list(reader.offsets)
        return math.lcm(*filter(None, periods))

    def _reach(self, with_pooling: bool) -> int:
        """A bound on how many frames lie between a node and the input that it reads, without going round a cycle."""
        total = 0
        for name, reader in self.graph.readers.items():
            if with_pooling or not isinstance(reader.component, StatisticsPoolingComponent):
                if (taps := times(reader.taps(pack([0])))).size > _MOST_TAPS:
                    raise NnetError(f"{place(name)}: it reads {taps.size} frames, and the limit is {_MOST_TAPS}")
                total += int(np.abs(taps).max(initial=0))
            total += max(map(_shift, reader.parts), default=0)
        return total


def _shift(descriptor: Descriptor) -> int:
    own = abs(descriptor.numbers[0]) if descriptor.form in ("Offset", "Round", "ReplaceIndex") else 0
    return own + max(map(_shift, descriptor.operands), default=0)


class Frames(Framing):
    """As nnet-compute, with the whole utterance as one chunk."""

    def __init__(self, network: Network, options: InferenceOptions, priors: Array | None) -> None:
        self._forward = forward = ForwardPass(network, options._replace(frames_per_chunk=_ONE_CHUNK), priors)
        self.network = forward.network
        if unknown := [name for name in self.graph.readers if name in set(network.input_names) - {"input", "ivector"}]:
            raise NnetError(f"{place(unknown[0])}: a model's only inputs are 'input' and 'ivector'")
        self.subsampling = subsampling = options.frame_subsampling_factor
        self._left = forward.left_context + options.extra_left_context * forward.depends_on_chunking
        self._right = forward.right_context + options.extra_right_context * forward.sees_end_of_chunk
        self.period = math.lcm(subsampling, self._frame_period()) // subsampling
        self.shortest, self.settled = _SHORTEST_TRACE, 2 * self._reach(with_pooling=True) // subsampling
        flags = {
            name.replace("_", "-"): str(value).lower()
            for name, value in (options._asdict() | {"use_priors": priors is not None}).items()
            if value != InferenceOptions._field_defaults.get(name, False)
        }
        if forward.depends_on_chunking:
            flags["frames-per-chunk"] = str(_ONE_CHUNK)
        self.metadata = {
            "equals": " ".join(["nnet-compute", *(f"--{name}={value}" for name, value in flags.items())]),
            "chunking": "the whole input is one chunk" if forward.depends_on_chunking else "any",
            "frame_subsampling_factor": str(subsampling),
            "left_context": str(self._left),
            "right_context": str(self._right),
        }

    def times(self, length: int) -> tuple[Array, Array]:
        shape = ChunkShape(length, self._left, self._right)
        return shape.input_times(self.subsampling), np.arange(length) * self.subsampling

    def extent(self, frames: Value) -> Extent:
        last = calculate("Div", calculate("Sub", frames, 1), self.subsampling)
        supplied = calculate("Add", calculate("Mul", last, self.subsampling), self._left + self._right + 1)
        return Extent(calculate("Add", last, 1), integers(self._left), supplied)

    def sees_padding(self, shortest: int, period: int) -> bool:
        return self._forward.sees_end_of_chunk

    def scaled(self, output: Tensor) -> Tensor:
        (write,) = output.graph.read(self._forward.finished(output)).sources
        return Tensor(output.graph, write.sources[0])

    def port(self, output: Value, extent: Extent) -> Port:
        kept = apply("Slice", output.shape, output, integers(0), extent.length, integers(0))
        frames = "time" if self.subsampling == 1 else "output_time"
        return Port(transpose(kept, (1, 0, 2)), ("batch", frames, self.network.dim("output")))

    def expected(self, backend: Backend, utterances: Sequence[Utterance]) -> Iterator[tuple[str, Array]]:
        return compute_utterances(self._forward, backend, utterances)


class Embedding(Framing):
    """As nnet-xvector-compute, with the whole utterance as one chunk."""

    def __init__(self, network: Network, min_chunk_size: int) -> None:
        self._extractor = XvectorExtractor(network, XvectorOptions(min_chunk_size=min_chunk_size))
        self.network = Network(
            {name: network.nodes[name] for name in network.ancestors(["output"])}, network.components
        )
        if self.network.input_names != ["input"]:
            raise NnetError("an x-vector must depend on 'input', and on no other input")
        self.period, self.shortest = self._frame_period(), max(min_chunk_size, 1)
        self.settled, self.fewest_frames = 2 * self._reach(with_pooling=self.graph.has_cycle), self.shortest
        # No later frame is read.
        self._longest = _ONE_CHUNK
        if not self.graph.has_cycle:
            read = self.graph.candidates({}, {"output": pack([0])})["input"].frames
            self._longest = max(int(times(read[-1])) + 1, 1)
            self.settled = max(self.settled, min(self._longest, 2 * _MOST_TAPS))
        self.metadata = {
            "equals": f"nnet-xvector-compute --min-chunk-size={min_chunk_size}",
            "chunking": "the whole input is one chunk",
        }

    def times(self, length: int) -> tuple[Array, Array]:
        return np.arange(length), np.zeros(1, np.int64)

    def extent(self, frames: Value) -> Extent:
        padded = calculate("Max", frames, self.fewest_frames)
        length = calculate("Min", padded, self._longest)
        return Extent(length, calculate("Div", calculate("Sub", padded, frames), 2), length)

    def sees_padding(self, shortest: int, period: int) -> bool:
        return shortest > self.fewest_frames or period > 1

    def furthest(self, shortest: int) -> int:
        return super().furthest(shortest) if self.graph.has_cycle else self._longest

    def port(self, output: Value, extent: Extent) -> Port:
        return Port(reshape(output, output.shape[1:]), ("batch", self.network.dim("output")))

    def expected(self, backend: Backend, utterances: Sequence[Utterance]) -> Iterator[tuple[str, Array]]:
        return self._extractor.compute(backend, utterances)


def is_embedding(network: Network) -> bool:
    """Whether `output` reads `input` only through pooling over the whole utterance."""
    if "output" not in network.output_names:
        return False
    seen, pending, has_pooling = set(), ["output"], False
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            component = (reader := NodeReader(network, name)).component
            if isinstance(component, StatisticsPoolingComponent) and component.right_context >= _WHOLE_UTTERANCE:
                has_pooling = True
            else:
                pending += reader.sources
    return has_pooling and "input" not in seen
