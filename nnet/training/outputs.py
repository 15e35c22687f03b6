"""A network's output for each example. Small examples of one shape are computed together."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from nnet.backends.base import Backend
from nnet.compiler.lowering import lower
from nnet.compiler.state import NetworkState
from nnet.compiler.tracing import Request, Trace
from nnet.components.config_line import suggestion
from nnet.components.normalization import BatchNormComponent
from nnet.components.scope import Mode
from nnet.data.chain import ChainSupervision
from nnet.data.examples import Example, ExampleIo, SparseMatrix
from nnet.data.merging import stacked_features
from nnet.data.records import Layout, Record, all_at_once
from nnet.errors import NnetError, located
from nnet.model.frame_keys import pack
from nnet.model.network import Network
from nnet.tensor.graph import Graph
from nnet.tensor.operations import Array
from nnet.tensor.program import Buffer, Program
from nnet.tensor.sizes import power_of_two
from nnet.training.minibatch import LayoutCache

# Examples wait for others of their shape until this many numbers of input and output have gone by.
_MOST_WAITING_VALUES = 1 << 25


class Batch(NamedTuple):
    """Examples of one shape. `numbers` are their places in the table."""

    numbers: tuple[int, ...]
    keys: tuple[str, ...]
    outputs: Array  # [examples, rows, dim], with the rows in each example's own order
    records: tuple[Record, ...]

    def targets(self, name: str = "output") -> SparseMatrix | ChainSupervision | Array:
        """[examples * rows, columns]."""
        place = [field.name for field in self.records[0][0].fields].index(name)
        return all_at_once(partial(stacked_features, place=place), self.keys, self.records)


class _Pass(NamedTuple):
    program: Program
    inputs: dict[str, Buffer]
    output: Buffer


class _Queue:
    """The waiting examples of one shape."""

    def __init__(self, outline: Example, limit: int) -> None:
        self.outline = outline  # has their indexes and dimensions
        self.limit = limit
        self.values = sum(part.features.shape[0] * part.features.shape[1] for part in outline.io)
        self.entries: list[tuple[int, str, Record]] = []


class OutputComputer:
    """Components keep the modes that the model gives them. Without `read_ahead`, no example waits for another."""

    def __init__(
        self,
        network: Network,
        backend: Backend,
        name: str = "output",
        *,
        apply_exp: bool = False,
        read_ahead: bool = True,
    ) -> None:
        if name not in network.output_names:
            raise NnetError(f"the network has no output '{name}'{suggestion(name, network.output_names)}")
        self._network, self._backend, self._name, self._apply_exp = network, backend, name, apply_exp
        self._read_ahead = read_ahead
        self._state = NetworkState(network)
        # For each shape, the programs by the number of examples that they take.
        self._passes: LayoutCache[dict[int, _Pass]] = LayoutCache(network, lambda _layout, _example: {})
        self._runs = 0
        components = self._state.components.values()
        self._mixes_rows = any(isinstance(own, BatchNormComponent) and not own.test_mode for own in components)

    def batches(self, entries: Iterable[tuple[str, Record]], source: str) -> Iterator[Batch]:
        """Every example once, but not in order. `source` names the table in errors."""
        queues: dict[bytes, _Queue] = {}
        values = 0
        for number, (key, record) in enumerate(entries):
            queue = queues.get(record[0].structure)
            if queue is None:
                with located(f"{source}: key '{key}'"):
                    queue = queues[record[0].structure] = self._new_queue(record[0])
            queue.entries.append((number, key, record))
            values += queue.values
            if len(queue.entries) == queue.limit:
                yield self._empty(queue, source)
            if values > _MOST_WAITING_VALUES:
                yield from (self._empty(queue, source) for queue in queues.values() if queue.entries)
                queues, values = {}, 0
        yield from (self._empty(queue, source) for queue in queues.values() if queue.entries)

    def _new_queue(self, layout: Layout) -> _Queue:
        rows = {field.name: field.shape[0] for field in layout.fields}
        if self._name not in rows:
            raise NnetError(f"it has no frames for '{self._name}', only for {', '.join(rows)}")
        outline = []
        for name, indexes, (_, dim) in ((field.name, field.indexes, field.shape) for field in layout.fields):
            # An output only names frames here, and its targets need not have the network's dimension.
            shape = len(indexes), self._network.dim(name) if name in self._network.output_names else dim
            outline.append(ExampleIo(name, indexes, np.broadcast_to(np.float32(0), shape)))
        # The layers have fewer frames than the input, and more than the output.
        limit = 2 * self._backend.batch_frames // (layout.rows + rows[self._name])
        is_merged = any(field.indexes[:, 0].any() for field in layout.fields)
        return _Queue(Example(outline), max(1, limit) if self._read_ahead and not is_merged else 1)

    def _empty(self, queue: _Queue, source: str) -> Batch:
        numbers, keys, waiting = zip(*queue.entries, strict=True)
        queue.entries = []
        with located(source):
            return Batch(numbers, keys, all_at_once(partial(self._compute, queue), keys, waiting), waiting)

    def _compute(self, queue: _Queue, waiting: Sequence[Record]) -> Array:
        backend, count = self._backend, len(waiting)
        layout, passes = self._passes.get(queue.outline)
        # Padding a batch costs less than compiling a smaller one.
        together = 1 if self._mixes_rows else max(min(queue.limit, power_of_two(count)), *passes, 1)
        if together not in passes:
            passes[together] = self._compile(layout.request._replace(sequences=layout.request.sequences * together))
        program, variables, output = passes[together]

        inputs = {}  # each input is [rows, examples, dim]
        for place, part in enumerate(queue.outline.io):
            if part.name in variables:
                stacked = _dense(stacked_features(waiting, place)).reshape(count, len(part.indexes), -1)
                values = layout.dense(ExampleIo(part.name, part.indexes, stacked.transpose(1, 0, 2)))
                inputs[variables[part.name]] = (
                    values.take(range(together), 1, mode="clip") if together > count else values
                )
        n, t, x = next(part.indexes for part in queue.outline.io if part.name == self._name).T
        order = np.argsort(pack(t, x, n))
        outputs = np.empty((count, len(order), output.shape[-1]), np.float32)
        for start in range(0, count, together):
            for variable, values in inputs.items():
                backend.write(variable, values[:, start : start + together])
            backend.write(self._state.seed, self._runs % 2**24)
            backend.run(program)
            self._runs += 1
            computed = backend.read(output).reshape(len(order), together, -1)
            outputs[start : start + together, order] = computed[:, :count].transpose(1, 0, 2)
        return outputs

    def _compile(self, request: Request) -> _Pass:
        """All its outputs are traced, since batch norm averages over the frames that any of them needs."""
        graph = Graph(self._backend.dtype)
        trace = Trace(graph, self._state, request, Mode())
        output = trace.outputs[self._name]
        variable = (output.exp() if self._apply_exp else output).export(self._name)
        return _Pass(lower(graph), trace.inputs, variable)


def _dense(features: SparseMatrix | ChainSupervision | Array) -> Array:
    return features if isinstance(features, np.ndarray) else features.dense()


def in_order(batches: Iterable[Batch]) -> Iterator[tuple[str, Array]]:
    """Each example's key and output, in the order of the table."""
    early: dict[int, tuple[str, Array]] = {}
    number = 0
    for batch in batches:
        early.update(zip(batch.numbers, zip(batch.keys, batch.outputs, strict=True), strict=True))
        while number in early:
            yield early.pop(number)
            number += 1
