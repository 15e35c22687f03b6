"""A network's output for each example. Small examples of one shape are computed together."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from nnet.backends.base import Backend
from nnet.compiler.lowering import lower
from nnet.compiler.state import NetworkState
from nnet.compiler.tracing import Trace
from nnet.components.config_line import suggestion
from nnet.components.normalization import BatchNormComponent
from nnet.components.scope import Mode
from nnet.data import records
from nnet.data.examples import Example, ExampleIo, SparseMatrix
from nnet.data.merging import merge
from nnet.data.records import Record
from nnet.errors import NnetError, located
from nnet.model.frame_keys import pack
from nnet.model.network import Network
from nnet.tensor.graph import Graph
from nnet.tensor.operations import Array
from nnet.tensor.program import Buffer, Program
from nnet.training.minibatch import Layout, LayoutCache

# Examples wait for others of their shape until this many numbers of input and output have gone by.
_MOST_WAITING_VALUES = 1 << 25


class Batch(NamedTuple):
    """Examples of one shape. `numbers` are their places in the table."""

    numbers: tuple[int, ...]
    keys: tuple[str, ...]
    outputs: Array  # [examples, rows, dim], with the rows in each example's own order
    supervision: ExampleIo  # which may go on past the last example

    def targets(self) -> SparseMatrix | Array:
        """[examples * rows, columns]."""
        rows, features = len(self.keys) * self.outputs.shape[1], self.supervision.features
        return (
            features.take_rows(np.arange(rows))
            if isinstance(features, SparseMatrix)
            else self.supervision.dense()[:rows]
        )


class _Pass(NamedTuple):
    program: Program
    inputs: dict[str, Buffer]
    output: Buffer
    rows: Array  # for each row of the example, the row of `output`


class _Queue:
    """The waiting examples of one shape."""

    def __init__(self, limit: int, values: int) -> None:
        self.limit = limit
        self.values = values  # in one example's inputs and output
        self.compiled_size = 0  # Padding a batch to this size costs less than compiling another.
        self.entries: list[tuple[int, str, Record]] = []


class OutputComputer:
    """Components keep the modes that the model gives them. Without `read_ahead`, no example waits for another."""

    def __init__(
        self, network: Network, backend: Backend, name: str = "output", apply_exp: bool = False, read_ahead: bool = True
    ) -> None:
        if name not in network.output_names:
            raise NnetError(f"the network has no output '{name}'{suggestion(name, network.output_names)}")
        self._network, self._backend, self._name, self._apply_exp = network, backend, name, apply_exp
        self._output_dims = {output: network.dim(output) for output in network.output_names}
        self._state = NetworkState(network)
        self._passes = LayoutCache(network, self._compile)
        self._runs = 0
        components = self._state.components.values()
        mixes_rows = any(isinstance(own, BatchNormComponent) and not own.test_mode for own in components)
        self._may_batch = read_ahead and not mixes_rows

    def batches(self, entries: Iterable[tuple[str, Record]], source: str) -> Iterator[Batch]:
        """Every example once, but not in order. `source` names the table in errors."""
        queues: dict[bytes, _Queue] = {}
        values = 0
        for number, (key, record) in enumerate(entries):
            queue = queues.get(record[0].structure)
            if queue is None:
                with located(f"{source}: example '{key}'"):
                    queue = queues[record[0].structure] = self._new_queue(record[0])
            queue.entries.append((number, key, record))
            values += queue.values
            if len(queue.entries) == queue.limit:
                yield self._empty(queue, source)
            if values > _MOST_WAITING_VALUES:
                yield from (self._empty(queue, source) for queue in queues.values() if queue.entries)
                values = 0
        yield from (self._empty(queue, source) for queue in queues.values() if queue.entries)

    def _new_queue(self, layout: records.Layout) -> _Queue:
        rows = {field.name: field.shape[0] for field in layout.fields}
        if self._name not in rows:
            raise NnetError(f"it has no frames for '{self._name}', only for {', '.join(rows)}")
        values = rows[self._name] * self._output_dims[self._name]
        values += sum(field.shape[0] * field.shape[1] for field in layout.fields if field.token != "SM")
        is_merged = any(field.indexes[:, 0].any() for field in layout.fields)
        # The layers have fewer frames than the input, and more than the output.
        limit = 2 * self._backend.batch_frames // (layout.rows + rows[self._name])
        return _Queue(max(1, limit) if self._may_batch and not is_merged else 1, values)

    def _empty(self, queue: _Queue, source: str) -> Batch:
        numbers, keys, waiting = zip(*queue.entries, strict=True)
        queue.entries = []
        if len(waiting) > queue.compiled_size:
            queue.compiled_size = min(queue.limit, 1 << (len(waiting) - 1).bit_length())
        try:
            outputs, supervision = self._run(merge(waiting + waiting[-1:] * (queue.compiled_size - len(waiting))))
        except NnetError:
            for key, record in zip(keys, waiting, strict=True):  # Find the example to blame.
                with located(f"{source}: example '{key}'"):
                    self._run(merge([record]))
            raise
        outputs = outputs.reshape(queue.compiled_size, -1, outputs.shape[-1])
        return Batch(numbers, keys, outputs[: len(waiting)], supervision)

    def _run(self, example: Example) -> tuple[Array, ExampleIo]:
        backend, parts = self._backend, {part.name: part for part in example.io}
        layout, (program, inputs, output, rows) = self._passes.get(Example([*map(self._without_targets, example.io)]))
        for name, variable in inputs.items():
            backend.write(variable, layout.dense(parts[name]))
        backend.write(self._state.seed, self._runs % 2**24)
        backend.run(program)
        self._runs += 1
        return backend.read(output).reshape(len(rows), -1).take(rows, axis=0), parts[self._name]

    def _without_targets(self, part: ExampleIo) -> ExampleIo:
        """An output only names frames here, and its targets need not have the network's dimension."""
        if part.name not in self._output_dims:
            return part
        shape = len(part.indexes), self._output_dims[part.name]
        return ExampleIo(part.name, part.indexes, np.broadcast_to(np.float32(0), shape))

    def _compile(self, layout: Layout, example: Example) -> _Pass:
        """All its outputs are traced, since batch norm averages over the frames that any of them needs."""
        graph = Graph(self._backend.dtype)
        trace = Trace(graph, self._state, layout.request, Mode())
        output = trace.outputs[self._name]
        variable = (output.exp() if self._apply_exp else output).export(self._name)
        indexes = next(part.indexes for part in example.io if part.name == self._name)
        n, t, x = indexes.T
        return _Pass(lower(graph), trace.inputs, variable, np.argsort(np.argsort(pack(t, x, n))))


def in_order(batches: Iterable[Batch]) -> Iterator[tuple[str, Array]]:
    """Each example's key and output, in the order of the table."""
    early: dict[int, tuple[str, Array]] = {}
    number = 0
    for batch in batches:
        early.update(zip(batch.numbers, zip(batch.keys, batch.outputs, strict=True), strict=True))
        while number in early:
            yield early.pop(number)
            number += 1
