"""One embedding for each utterance: the network's `output` at t = 0, averaged over chunks.

The usual network pools frame-level layers once, and is cut in two there. Below the cut, all chunks are laid end to
end and computed in tiles of one shape, which gives each chunk's sums. The pooling component only adds up its input, so
above the cut those sums stand in for all the frames. No program then depends on a chunk's length. Any other network
gets a program for each length.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nnet.backends.base import Backend
from nnet.compiler.lowering import lower
from nnet.compiler.state import NetworkState
from nnet.compiler.tracing import Request, Trace
from nnet.components.pooling import StatisticsExtractionComponent, StatisticsPoolingComponent
from nnet.components.scope import TEST_MODE
from nnet.errors import NnetError, located
from nnet.inference.forward import Compiled, Utterance
from nnet.inference.reading import UtteranceReader
from nnet.model.context import depends_on_chunking
from nnet.model.demand import NodeGraph
from nnet.model.descriptors import NODE, Descriptor
from nnet.model.frame_keys import Keys, pack, times
from nnet.model.network import ComponentNode, InputNode, Network, Node, OutputNode
from nnet.model.reads import Demand
from nnet.tensor.expression import Tensor
from nnet.tensor.graph import Graph
from nnet.tensor.indexing import Picked, indexed_sum
from nnet.tensor.operations import Array
from nnet.tensor.program import Buffer
from nnet.tensor.sizes import power_of_two

_log = logging.getLogger(__name__)

# Utterances are gathered until they fill about this many tiles, since the last tile of a group is partly wasted.
_TILES_PER_GROUP = 64
_SMALLEST_TILE = 256
# A tile ends early at this many chunks, which is also how many the layers above the cut compute at once.
_CHUNKS_PER_RUN = 64
_MOST_CACHED_PROGRAMS = 256
_FIRST_FRAME = pack([0])


class XvectorOptions(NamedTuple):
    """Each is the flag of `nnet-xvector-compute` with the same name."""

    chunk_size: int = -1
    min_chunk_size: int = 100
    pad_input: bool = True


class _Chunk(NamedTuple):
    key: str
    features: Array
    weight: int  # its frames before padding


class XvectorExtractor:
    """`too_short` counts the utterances that were left out for being shorter than `min_chunk_size`."""

    def __init__(self, network: Network, options: XvectorOptions) -> None:
        if "output" not in network.output_names or "input" not in network.input_names:
            raise NnetError("the network needs an 'input' and an 'output'")
        self._network, self._options, self.too_short = network, options, 0
        graph = NodeGraph(network, ["output"])
        demands = {} if graph.has_cycle else graph.candidates({}, {"output": _FIRST_FRAME})
        # Longer chunks give the same result, so they can share a program.
        self._longest = max(int(times(demands["input"].frames[-1])) + 1, 1) if "input" in demands else None
        self._whole = _FirstFrame(network)
        self._pools = {name: pool for name in demands if (pool := _Pool.at(name, network, graph, demands))}
        self._top = _FirstFrame(_with_nodes(network, {name: InputNode(network.dim(name)) for name in self._pools}))
        if not set(self._top.state.network.input_names) <= self._pools.keys():
            self._pools = {}

    def reader(self, features: str) -> UtteranceReader:
        """Reads a table, and checks it against the network's `input`."""
        return UtteranceReader(_with_nodes(self._network, _output_at("input")), features)

    def compute(
        self, backend: Backend, utterances: Iterable[Utterance], read_ahead: bool = True
    ) -> Iterator[tuple[str, Array]]:
        """Each utterance's key and embedding, in order. Without `read_ahead`, each is given before the next is read."""
        group: list[list[_Chunk]] = []
        frames = 0
        for utterance in utterances:
            if chunks := self._cut(utterance):
                group.append(chunks)
                frames += sum(len(chunk.features) for chunk in chunks)
            if not read_ahead or frames >= _TILES_PER_GROUP * backend.batch_frames:
                yield from self._averages(backend, group)
                group, frames = [], 0
        yield from self._averages(backend, group)

    def _cut(self, utterance: Utterance) -> list[_Chunk]:
        (size, least, pads), (key, features, _) = self._options, utterance
        size, chunks = size if size > 0 else len(features), []
        for start in range(0, len(features), size):
            own = features[start : start + size]
            if (missing := least - len(own)) <= 0:
                chunks.append(_Chunk(key, own, len(own)))
            elif pads:
                chunks.append(_Chunk(key, own.take(np.arange(least) - missing // 2, 0, mode="clip"), len(own)))
        if not chunks:
            _log.warning("Utterance %s has %d frames, fewer than --min-chunk-size=%d", key, len(features), least)
            self.too_short += 1
        return chunks

    def _averages(self, backend: Backend, group: Sequence[Sequence[_Chunk]]) -> Iterator[tuple[str, Array]]:
        embeddings = iter(self._embed(backend, [chunk for chunks in group for chunk in chunks]))
        for chunks in group:
            own = [next(embeddings) for _ in chunks]
            yield chunks[0].key, np.average(own, 0, [chunk.weight for chunk in chunks]).astype(np.float32)

    def _embed(self, backend: Backend, chunks: Sequence[_Chunk]) -> Array:
        embeddings = np.empty((len(chunks), self._network.dim("output")), backend.dtype)
        pooled = []
        for number, (key, features, _) in enumerate(chunks):
            if self._pools and all(pool.counted(len(features)) for pool in self._pools.values()):
                pooled.append(number)
                continue
            with located(f"utterance '{key}', in a chunk of {len(features)} frames (see --min-chunk-size)"):
                inputs = {"input": features[: self._longest, None]}
                embeddings[number] = self._whole.run(backend, inputs, {"input": 0})[0]
        sums = {name: pool.sums(backend, [chunks[at].features for at in pooled]) for name, pool in self._pools.items()}
        starts = {name: pool.first_time for name, pool in self._pools.items()}
        size = min(_CHUNKS_PER_RUN, power_of_two(len(pooled)))
        for start in range(0, len(pooled), size):
            batch, numbers = np.arange(start, start + size), pooled[start : start + size]
            inputs = {name: own.take(batch, 0, mode="clip")[None] for name, own in sums.items()}
            embeddings[numbers] = self._top.run(backend, inputs, starts)[: len(numbers)]
        return embeddings


def _output_at(name: str) -> dict[str, Node]:
    return {"output": OutputNode(Descriptor(NODE, name=name), "linear")}


def _with_nodes(network: Network, replacements: Mapping[str, Node]) -> Network:
    """The network after these replacements, without the nodes that `output` does not need."""
    changed = Network(network.nodes | dict(replacements), network.components)
    return Network({name: changed.nodes[name] for name in changed.ancestors(["output"])}, dict(network.components))


class _FirstFrame:
    """Computes a network's `output` at t = 0, with a program for each shape of its inputs."""

    def __init__(self, network: Network) -> None:
        self.state = NetworkState(network)
        self._compile = lru_cache(_MOST_CACHED_PROGRAMS)(self._compile_anew)

    def run(self, backend: Backend, inputs: Mapping[str, Array], first_times: Mapping[str, int]) -> Array:
        """From [frames, chunks, dim] for each input to [chunks, dim], which is valid until the next run."""
        spans = tuple([(name, range(first_times[name], first_times[name] + len(own))) for name, own in inputs.items()])
        program, variables, output = self._compile(spans, next(iter(inputs.values())).shape[1], backend.dtype)
        for name in variables.keys() & inputs.keys():
            backend.write(variables[name], inputs[name])
        backend.run(program)
        return np.asarray(backend.read(output)[0])

    def _compile_anew(self, spans: tuple[tuple[str, range], ...], chunks: int, dtype: np.dtype[np.generic]) -> Compiled:
        graph, inputs = Graph(dtype), {name: pack(np.arange(span.start, span.stop)) for name, span in spans}
        trace = Trace(graph, self.state, Request(inputs, {"output": _FIRST_FRAME}, chunks), TEST_MODE)
        output = trace.outputs["output"].export("output")
        return Compiled(lower(graph), trace.inputs, output)


class _Pool:
    """The layers up to a statistics extraction, whose frames one frame of a pooling node adds up.

    `first_time` is a frame of the extraction that the pooling reads. `network` gives the statistics of single frames.
    Of those, `wanted` are added if they exist, and frame t exists if the chunk has the frames t + `context`.
    """

    def __init__(self, network: Network, first_time: int, wanted: range, context: range) -> None:
        self._state, self.first_time, self._wanted, self._context = NetworkState(network), first_time, wanted, context
        self._compile = lru_cache(self._compile_anew)

    @classmethod
    def at(cls, name: str, network: Network, graph: NodeGraph, demands: Mapping[str, Demand]) -> "_Pool | None":
        """None unless the network can be cut at this node."""
        node, extraction = network.nodes[name], copy(graph.readers[name].component)
        if not (isinstance(node, ComponentNode) and isinstance(extraction, StatisticsExtractionComponent)):
            return None
        user, *others = (other for other, reader in graph.readers.items() if name in reader.sources)
        pooling, wanted = graph.readers[user].component, _progression(demands[name].input_frames)
        if (
            others
            or not wanted
            or not isinstance(pooling, StatisticsPoolingComponent)
            or graph.readers[user].parts != (Descriptor(NODE, name=name),)
            or len(demands[user].frames) > 1
            or pooling.input_period % extraction.output_period  # it would count some frames twice
        ):
            return None
        extraction.input_period = extraction.output_period = 1
        # Another node may share the component. No component's own name has a space.
        below = _with_nodes(network, _output_at(name) | {name: node._replace(component="single frames")})
        below.components["single frames"] = extraction
        if below.input_names != ["input"] or below.modulus > 1 or depends_on_chunking(below, "output"):
            return None
        read = NodeGraph(below, ["output"]).candidates({}, {"output": _FIRST_FRAME})["input"].frames
        if (read != pack(times(read))).any():
            return None
        context = range(int(times(read[0])), int(times(read[-1])) + 1)
        return cls(below, int(times(demands[name].frames[0])), wanted, context)

    def counted(self, frames: int) -> range:
        """The frames whose statistics are added, for a chunk of this length."""
        wanted = self._wanted
        first, stop = (
            len(range(wanted.start, edge, wanted.step)) for edge in (-self._context[0], frames - self._context[-1])
        )
        return wanted[first:stop]

    def sums(self, backend: Backend, chunks: Sequence[Array]) -> Array:
        """[chunks, statistics]. Row r of the stream is computed from its frames from r × step on."""
        step, width = self._wanted.step, len(self._context)
        totals = np.zeros((len(chunks), self._state.network.dim("output")), backend.dtype)
        if not chunks:
            return totals
        pieces, owned = [], []
        for number, features in enumerate(chunks):
            counted = self.counted(len(features))
            rows = np.arange(len(counted) + (width - 1) // step)  # the last ones would straddle two chunks
            pieces.append(features.take(counted[0] + self._context[0] + np.arange(len(rows) * step), 0, mode="clip"))
            owned.append(np.where(rows < len(counted), number, -1))
        frames, owners = np.concatenate(pieces), np.concatenate(owned)
        ends = np.cumsum([len(rows) for rows in owned])
        size = min(max(backend.batch_frames // step, 8 * width), max(power_of_two(len(owners)), _SMALLEST_TILE))
        program, variables, output = self._compile(size, backend.dtype)
        start = 0
        while start < len(owners):
            first = int(ends.searchsorted(start, "right"))
            last = min(first + _CHUNKS_PER_RUN, len(chunks))
            slots = owners[start : min(start + size, ends[last - 1])] - first
            backend.write(variables["slots"], np.pad(slots, (0, size - len(slots)), constant_values=-1))
            tile = frames.take(start * step + np.arange((size - 1) * step + width), 0, mode="clip")
            backend.write(variables["input"], tile)
            backend.write(variables["carried"], totals[first])
            backend.run(program)
            last = int(ends.searchsorted(start + len(slots))) + 1
            totals[first:last] = backend.read(output)[0, 0, : last - first]
            start += len(slots)
            if start < len(owners) and owners[start] < 0:  # a dropped first row would lose the carried sums
                start = int(ends[last - 1])
        return totals

    def _compile_anew(self, size: int, dtype: np.dtype[np.generic]) -> Compiled:
        """`slots` says to which of the result's rows each of the `size` rows is added. A negative one drops it.

        The first row goes on from the `carried` sums of earlier tiles. A chunk's frames are then added one by one,
        as in Kaldi, wherever the tiles cut it. The deviation of a nearly constant column is mostly that rounding.
        """
        graph, t = Graph(dtype), np.arange(size) * self._wanted.step
        inputs = {"input": pack(np.arange(self._context.start, t[-1] + self._context.stop))}
        trace = Trace(graph, self._state, Request(inputs, {"output": pack(t)}), TEST_MODE)
        statistics = trace.outputs["output"]
        slots, carried = Buffer("slots", (1, 1, size, 1)), Buffer("carried", statistics.shape[-1:])
        is_first = statistics.constant(t.reshape(-1, 1, 1) == 0)
        statistics = is_first.choose(statistics + Tensor.read(graph, carried), statistics)
        sums = indexed_sum([Picked(statistics.reshape(1, 1, size, -1))], Tensor.read(graph, slots), _CHUNKS_PER_RUN)
        output = sums.export("sums")
        return Compiled(lower(graph), trace.inputs | {"slots": slots, "carried": carried}, output)


def _progression(frames: Keys) -> range:
    """The times of these frames, or no times unless they are evenly spaced and have x = 0."""
    t = times(frames)
    spaced = range(int(t[0]), int(t[-1]) + 1, max(int(t[1] - t[0]), 1) if len(t) > 1 else 1)
    return spaced if np.array_equal(pack(np.arange(spaced.start, spaced.stop, spaced.step)), frames) else range(0)
