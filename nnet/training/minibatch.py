"""From an example to a request, and from its rows to the time-major arrays that a program reads."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import numpy as np

from nnet.compiler.tracing import Request
from nnet.data.examples import Example, ExampleIo, SparseMatrix
from nnet.errors import NnetError
from nnet.model.frame_keys import Keys, describe, pack
from nnet.model.network import InputNode, Network, OutputNode
from nnet.tensor.operations import Array

Compiled = TypeVar("Compiled")

# Targets with more labels than this in some row are made dense.
_MOST_LABELS_PER_ROW = 4
MOST_CACHED_LAYOUTS = 64


class NotFiniteError(NnetError):
    """A minibatch holds a NaN or an infinity, or gives one."""


def labels_per_row(io: ExampleIo) -> int:
    """How many (label, weight) pairs each row is given as, or 0 if the rows are dense."""
    if not isinstance(io.features, SparseMatrix):
        return 0
    most = max(1, int(np.diff(io.features.row_starts).max()))
    return most if most <= _MOST_LABELS_PER_ROW else 0


class Layout:
    """Where each row of an example goes. Examples with the same indexes share a layout.

    If all sequences have the same frames, those frames are the request's. Otherwise the request has one
    sequence, whose frames carry their own n.
    """

    def __init__(self, network: Network, example: Example) -> None:
        keys, self._orders = {}, {}
        for io in example.io:
            if not isinstance(network.nodes.get(io.name), InputNode | OutputNode):
                raise NnetError(f"the network has no input or output '{io.name}'")
            if io.name in keys or len(io.indexes) == 0:
                raise NnetError(f"'{io.name}' {'occurs twice' if io.name in keys else 'has no rows'}")
            n, t, x = io.indexes.T
            unsorted = pack(t, x, n)
            self._orders[io.name] = np.argsort(unsorted, kind="stable")
            keys[io.name] = own = unsorted[self._orders[io.name]]
            if (repeated := own[1:][own[1:] == own[:-1]]).size:
                raise NnetError(f"'{io.name}' has the frame {describe(repeated[:1])} twice")
        if not keys.keys() & set(network.output_names):
            raise NnetError("it has no targets for any output of the network")
        self.num_sequences = 1 + max(int(io.indexes[:, 0].max()) for io in example.io)
        sequences = self.num_sequences if all(_is_shared(own, self.num_sequences) for own in keys.values()) else 1
        frames = {name: own[::sequences] for name, own in keys.items()}
        outputs = {name: own for name, own in frames.items() if name in network.output_names}
        self.request = Request({name: own for name, own in frames.items() if name not in outputs}, outputs, sequences)

    def dense(self, io: ExampleIo) -> Array:
        """[frames * sequences, columns]."""
        return _finite(io, io.dense())[self._orders[io.name]]

    def sparse(self, io: ExampleIo, matrix: SparseMatrix, count: int) -> tuple[Array, Array]:
        """The labels and the weights, each [count, frames * sequences]. A row with fewer has weights of 0."""
        order = self._orders[io.name]
        positions = matrix.row_starts[order] + np.arange(count)[:, None]
        positions[positions >= matrix.row_starts[order + 1]] = -1
        return np.append(matrix.indices, 0)[positions], np.append(_finite(io, matrix.values), 0)[positions]


def _is_shared(keys: Keys, sequences: int) -> bool:
    if len(keys) % sequences:
        return False
    table = keys.reshape(-1, sequences)
    return bool((table - table[:, :1] == np.arange(sequences)).all())


def _finite(io: ExampleIo, values: Array) -> Array:
    if not np.isfinite(values).all():
        raise NotFiniteError(f"'{io.name}' holds a NaN or an infinity")
    return values


def check_dims(network: Network, example: Example) -> None:
    for io in example.io:
        if (columns := io.features.shape[1]) != (dim := network.dim(io.name)):
            raise NnetError(f"'{io.name}': the example has dimension {columns}, but the network has {dim}")


class LayoutCache(Generic[Compiled]):
    """Keeps what was compiled for the most recent shapes of minibatch. It is replaced if an example does not `fit`."""

    def __init__(
        self,
        network: Network,
        compile_for: Callable[[Layout, Example], Compiled],
        fits: Callable[[Compiled, Example], bool] = lambda _compiled, _example: True,
        most: int = MOST_CACHED_LAYOUTS,
    ) -> None:
        self._network, self._compile, self._fits, self._most = network, compile_for, fits, most
        self._entries: OrderedDict[Hashable, tuple[Layout, Compiled]] = OrderedDict()

    def get(self, example: Example) -> tuple[Layout, Compiled]:
        key = tuple([(io.name, io.indexes.tobytes(), labels_per_row(io)) for io in example.io])
        layout = self._entries[key][0] if key in self._entries else Layout(self._network, example)
        check_dims(self._network, example)
        if key not in self._entries or not self._fits(self._entries[key][1], example):
            self._entries[key] = (layout, self._compile(layout, example))
            if len(self._entries) > self._most:
                self._entries.popitem(last=False)
        self._entries.move_to_end(key)
        return self._entries[key]
