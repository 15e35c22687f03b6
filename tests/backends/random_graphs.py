"""Seeded random tensor graphs, each with a plain NumPy evaluation that shares no code with the compiler."""

import math
from typing import NamedTuple

import numpy as np

from nnet.tensor.expression import Tensor, concatenate
from nnet.tensor.graph import Graph
from nnet.tensor.operations import ELEMENTWISE
from nnet.tensor.program import Buffer

FLAGS = ("first", "second")
DIMS = (1, 2, 3, 4, 4, 5, 8, 8, 12, 17)
MOST_ELEMENTS = 20000

# Each is written for tensors, then for NumPy.
ARITHMETIC = [
    (lambda a, b: a + b, np.add),
    (lambda a, b: a - b, np.subtract),
    (lambda a, b: a * b, np.multiply),
    (lambda a, b: a / (b * b + 1), lambda a, b: a / (b * b + 1)),
    (Tensor.maximum, np.maximum),
    (Tensor.minimum, np.minimum),
    (lambda a, b: 0.25 - a * 1.5, lambda a, b: 0.25 - a * 1.5),
    (lambda a, b: a * 0.5, lambda a, b: a * 0.5),
    (lambda a, b: (a.square() + 1).sqrt(), lambda a, b: np.sqrt(a * a + 1)),
]
TRANSCENDENTAL = [
    (lambda a, b: a.minimum(2).exp(), lambda a, b: np.exp(np.minimum(a, 2))),
    (lambda a, b: (a * a + 0.5).log(), lambda a, b: np.log(a * a + 0.5)),
    (lambda a, b: a.tanh() * b, lambda a, b: np.tanh(a) * b),
    (lambda a, b: a.sigmoid(), lambda a, b: 1 / (1 + np.exp(-a))),
]
DISCONTINUOUS = [
    (lambda a, b: a > b, lambda a, b: a > b),
    (lambda a, b: a.floor().equals(b.floor()), lambda a, b: np.floor(a) == np.floor(b)),
    (lambda a, b: (a < 0.5).choose(b, a), lambda a, b: np.where(a < 0.5, b, a)),
    # Adding 3 removes any negative zero, whose bits differ.
    (lambda a, b: (a + 3).hash(b + 3), lambda a, b: ELEMENTWISE["hash"](a + 3, b + 3)),
]


def clipped_difference(a, b):
    return np.clip(a - b, -2, 2)


class Value(NamedTuple):
    """An `exact` value has the same bits on every backend, so it may go into a discontinuous function."""

    tensor: Tensor
    number: int
    exact: bool


class RandomGraph:
    """`expected` holds NumPy's value of every variable, and `advance` moves it on by one run."""

    def __init__(self, seed, dtype, size=40):
        self.graph, self.expected = Graph(dtype), {}
        self._random, self._dtype = np.random.default_rng(seed), dtype
        self._tape, self._values, self._state = [], [], []
        self._samples, self._sample_variables = [], {}
        for _ in range(2):
            self._new_state(self._shape())
        moves = [self._elementwise] * 6 + [self._reduce, self._view, self._overwrite] * 2
        moves += [self._gather, self._assemble, self._multiply, self._host, self._reshape, self._output]
        for _ in range(size):
            self._pick(moves)(self._operand())
        for value in self._values[-6:]:
            self._output(value)

    def advance(self, flags):
        results = []
        for function, numbers in self._tape:
            results.append(function(self.expected, flags, *(results[number] for number in numbers)))

    def _pick(self, options):
        return options[self._random.integers(len(options))]

    def _shape(self):
        return tuple(self._pick(DIMS) for _ in range(self._random.integers(1, 5)))

    def _operand(self):
        """Recent values are likelier, which makes chains for the compiler to fuse."""
        return self._values[-min(self._random.geometric(0.3), len(self._values))]

    def _record(self, function, sources):
        """`function(variables, flags, *arrays)`. A sample run tells how large each value is."""
        self._tape.append((function, [source.number for source in sources]))
        self._samples.append(function(self._sample_variables, FLAGS, *(self._samples[s.number] for s in sources)))
        return len(self._tape) - 1

    def _keep(self, tensor, number, exact):
        assert tensor.shape == self._samples[number].shape
        value = Value(tensor, number, exact)
        if (largest := np.abs(self._samples[number]).max()) > 8:
            scale = 2.0 ** -math.ceil(math.log2(largest))
            return self._derive(tensor * scale, lambda a: a * scale, value)
        self._values.append(value)
        return value

    def _derive(self, tensor, function, *sources, exact=True):
        number = self._record(lambda _, __, *arrays: np.asarray(function(*arrays), self._dtype), sources)
        return self._keep(tensor, number, exact and all(source.exact for source in sources))

    def _read(self, buffer, exact):
        return self._keep(Tensor.read(self.graph, buffer), self._record(lambda known, _: known[buffer], []), exact)

    def _variable(self, shape, kind="variable"):
        buffer = Buffer.holding(f"v{len(self.expected)}", self._random.normal(size=shape).astype(self._dtype), kind)
        self.expected[buffer] = self._sample_variables[buffer] = buffer.initial
        return buffer

    def _input(self, shape):
        return self._read(self._variable(shape, self._pick(["variable"] * 3 + ["constant"])), exact=True)

    def _new_state(self, shape):
        self._state.append(self._variable(shape))
        self._read(self._state[-1], exact=False)

    def _partner(self, shape, exact=False):
        """A value that broadcasts to the shape."""
        fitting = [
            value
            for value in self._values
            if len(value.tensor.shape) <= len(shape)
            and all(dim in (1, whole) for dim, whole in zip(value.tensor.shape[::-1], shape[::-1], strict=False))
            and (value.exact or not exact)
        ]
        if fitting and self._random.random() < 0.75:
            return self._pick(fitting[-5:])
        return self._input(tuple(self._pick([1, dim, dim]) for dim in shape))

    def _elementwise(self, a):
        family = self._pick([ARITHMETIC, ARITHMETIC, TRANSCENDENTAL, DISCONTINUOUS])
        if family is DISCONTINUOUS and not a.exact:
            a = self._input(a.tensor.shape)
        b = self._partner(a.tensor.shape, exact=family is DISCONTINUOUS)
        a, b = self._pick([(a, b), (a, b), (b, a)])
        ours, theirs = self._pick(family)
        self._derive(ours(a.tensor, b.tensor), theirs, a, b, exact=family is not TRANSCENDENTAL)

    def _reduce(self, a):
        rank, name = len(a.tensor.shape), self._pick(["sum", "sum", "mean", "max"])
        axes = tuple(sorted(self._random.choice(rank, self._random.integers(1, rank + 1), replace=False).tolist()))
        tensor = getattr(a.tensor, name)(*axes)
        total = self._derive(tensor, lambda x: getattr(x, name)(axes, keepdims=True), a, exact=name == "max")
        if self._random.random() < 0.7:
            self._derive(a.tensor - total.tensor, np.subtract, a, total)

    def _view(self, a):
        shape = a.tensor.shape
        if self._random.random() < 0.4:
            order = self._random.permutation(len(shape)).tolist()
            self._derive(a.tensor.transpose(*order), lambda x: x.transpose(order), a)
        else:
            axis = int(self._random.integers(len(shape)))
            kept = range(self._random.integers((shape[axis] + 1) // 2), shape[axis], self._pick([1, 1, 2]))
            kept = self._pick([kept, kept, kept[::-1]])
            self._derive(a.tensor.slice(axis, kept), lambda x: x.take(kept, axis), a)

    def _reshape(self, a):
        size = a.tensor.size
        if size * 4 <= MOST_ELEMENTS and len(a.tensor.shape) < 4 and self._random.random() < 0.5:
            shape = (4, *a.tensor.shape)
            self._derive(a.tensor.broadcast(shape), lambda x: np.broadcast_to(x, shape), a)
        else:
            rows = self._pick([rows for rows in range(1, 20) if size % rows == 0])
            self._derive(a.tensor.reshape(rows, -1), lambda x: x.reshape(rows, -1), a)

    def _gather(self, a):
        rows = self._random.integers(-1, a.tensor.shape[0], self._random.integers(1, a.tensor.shape[0] + 3))
        self._derive(a.tensor.rows(rows), lambda x: np.concatenate([x, np.zeros_like(x[:1])])[rows], a)

    def _assemble(self, a):
        shape = a.tensor.shape
        if a.tensor.size * 4 > MOST_ELEMENTS:
            return
        axis = int(self._random.integers(len(shape)))
        if self._random.random() < 0.5:
            b = self._pick([value for value in self._values if value.tensor.shape == shape])
            self._derive(concatenate([a.tensor, b.tensor], axis), lambda *both: np.concatenate(both, axis), a, b)
            return
        start, step = self._pick([0, 1, 4]), self._pick([1, 1, 2])
        region = [*map(range, shape)]
        region[axis] = range(start, start + step * shape[axis], step)
        whole = (*shape[:axis], region[axis].stop + self._pick([0, 1]), *shape[axis + 1 :])

        def embed(x):
            result = np.zeros(whole)
            result[np.ix_(*region)] = x
            return result

        self._derive(a.tensor.embed(whole, tuple(region)), embed, a)

    def _multiply(self, a):
        depth = a.tensor.shape[-1]
        if a.tensor.size // depth * max(DIMS) > MOST_ELEMENTS:
            return
        a = self._derive(a.tensor.reshape(-1, depth), lambda x: x.reshape(-1, depth), a)
        matrices = [value for value in self._values if value.tensor.shape[1:] == (depth,)]
        b = self._pick([self._input((self._pick(DIMS), depth)), *(v for v in matrices if v.tensor.shape[0] < 20)])
        self._derive(a.tensor @ b.tensor.transpose() * (1 / depth), lambda x, y: x @ y.T / depth, a, b, exact=False)

    def _write(self, variable, flag, function, source):
        def write(known, flags, array):
            if flag is None or flag in flags:
                known[variable] = np.broadcast_to(function(array), variable.shape)

        self._record(write, [source])

    def _output(self, a):
        variable, flag = self._variable(a.tensor.shape), self._pick([None, None, *FLAGS])
        a.tensor.store(variable, flag)
        self._write(variable, flag, lambda x: x, a)

    def _overwrite(self, a):
        if self._random.random() < 0.4:
            self._new_state(a.tensor.shape)
            return
        variable, flag = self._pick(self._state), self._pick([None, None, *FLAGS])
        old, other = self._read(variable, exact=False), self._partner(variable.shape)
        new = self._derive((old.tensor - other.tensor).minimum(2).maximum(-2), clipped_difference, old, other)
        new.tensor.store(variable, flag)
        self._write(variable, flag, lambda x: x, new)
        self._replace(variable)

    def _host(self, a):
        variable, flag = self._pick(self._state), self._pick(FLAGS)

        def function(array):
            return np.resize(np.sort(array, axis=None), variable.shape)

        a = self._derive(a.tensor.tanh(), np.tanh, a, exact=False)
        self.graph.host(lambda array: [function(array)], [a.tensor.node], [variable], flag)
        self._write(variable, flag, function, a)
        self._replace(variable)

    def _replace(self, variable):
        """The old value of a variable, and views of it, may not be used again. What was computed from it may."""

        def is_stale(node):
            return is_stale(node.sources[0]) if node.operation in ("view", "reshape") else node.attribute is variable

        self._values = [value for value in self._values if not is_stale(value.tensor.node)]
        self._read(variable, exact=False)
