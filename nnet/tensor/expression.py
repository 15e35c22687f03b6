"""`Tensor`: the language that components and update rules are written in, with reverse-mode derivatives."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, count
from math import inf, prod
from typing import TypeAlias

import numpy as np

from nnet.tensor.graph import Graph, Node, Region, View
from nnet.tensor.operations import Array
from nnet.tensor.pattern import Shape
from nnet.tensor.program import Buffer, Check

Value: TypeAlias = "Tensor | float"
Rule = Callable[["Tensor"], "Tensor"]  # from the gradient of a result to the gradient of one argument

_serials = count()


class Tensor:
    """A value in a graph. Operations broadcast as in NumPy, and reductions keep their axes.

    A tensor is `tracked` if gradients flow to it; `parents` then says where they flow next.
    """

    __slots__ = ("graph", "layer", "node", "parents", "serial", "tracked")

    def __init__(self, graph: Graph, node: Node, parents: Iterable[tuple["Tensor", Rule]] = ()) -> None:
        self.graph, self.node, self.serial, self.layer = graph, node, next(_serials), graph.origin.layer
        self.parents = [(parent, rule) for parent, rule in parents if parent.tracked]
        self.tracked: bool = bool(self.parents)

    @classmethod
    def read(cls, graph: Graph, buffer: Buffer, tracked: bool = False) -> "Tensor":
        tensor = cls(graph, graph.read(buffer))
        tensor.tracked = tracked
        return tensor

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def size(self) -> int:
        return prod(self.node.shape)

    def constant(self, values: Array | float) -> "Tensor":
        """A constant in the same graph."""
        graph = self.graph
        return Tensor(graph, graph.constant(values) if isinstance(values, np.ndarray) else graph.scalar(values))

    def detach(self) -> "Tensor":
        return Tensor(self.graph, self.node) if self.tracked else self

    def with_gradient(self, *parents: tuple["Tensor", Rule]) -> "Tensor":
        """This value, with gradients flowing by these rules and no others."""
        return Tensor(self.graph, self.node, parents)

    def snapshot(self) -> "Tensor":
        """A variable's present value, which can still be used after the variable has been written."""
        return Tensor(self.graph, self.graph.node("copy", (self.node,), self.shape))

    def store(self, variable: Buffer, when: str | None = None) -> None:
        self.graph.assign(variable, self.node, when)

    def export(self, name: str) -> Buffer:
        """A new variable that receives this value on every run."""
        variable = Buffer(name, self.shape)
        self.store(variable)
        return variable

    def require(self, is_valid: "Tensor", complaint: Callable[[float], str]) -> None:
        """Make a run fail, once it has ended, if an element is not valid. The complaint gets the largest such one.

        It gets inf for any that is not finite.
        """
        offenders = is_valid.choose(-inf, self.is_finite().choose(self, inf))
        self.graph.checks.append(Check(offenders.max().export("offender"), complaint))

    # Elementwise

    def _lift(self, value: Value) -> "Tensor":
        return value if isinstance(value, Tensor) else self.constant(value)

    def _apply(self, operation: str, *others: Value) -> "Tensor":
        graph = self.graph
        nodes = [other.node if isinstance(other, Tensor) else graph.scalar(other) for other in others]
        result = Tensor(graph, graph.elementwise(operation, self.node, *nodes))
        if not self.tracked and not any(isinstance(other, Tensor) and other.tracked for other in others):
            return result
        arguments = [self, *map(self._lift, others)]
        values = [argument.detach() for argument in arguments]

        def rule(derivative: Callable[..., Tensor], shape: Shape) -> Rule:
            return lambda gradient: derivative(gradient, result, *values).sum_to(shape)

        pairs = zip(arguments, _DERIVATIVES[operation], strict=True)
        return result.with_gradient(*((value, rule(slope, value.shape)) for value, slope in pairs if slope))

    def __add__(self, other: Value) -> "Tensor":
        return self._apply("add", other)

    def __sub__(self, other: Value) -> "Tensor":
        return self._apply("subtract", other)

    def __mul__(self, other: Value) -> "Tensor":
        return self._apply("multiply", other)

    def __truediv__(self, other: Value) -> "Tensor":
        return self._apply("divide", other) if isinstance(other, Tensor) else self * (1 / other)

    def __radd__(self, other: float) -> "Tensor":
        return self + other

    def __rmul__(self, other: float) -> "Tensor":
        return self * other

    def __rsub__(self, other: float) -> "Tensor":
        return self.constant(other) - self

    def __rtruediv__(self, other: float) -> "Tensor":
        return self.constant(other) / self

    def __neg__(self) -> "Tensor":
        return self * -1

    def __gt__(self, other: Value) -> "Tensor":
        return self._apply("greater", other)

    def __lt__(self, other: Value) -> "Tensor":
        return self._lift(other) > self

    def equals(self, other: Value) -> "Tensor":
        return self._apply("equal", other)

    def is_finite(self) -> "Tensor":
        return (self - self).equals(0)

    def maximum(self, other: Value) -> "Tensor":
        return self._apply("maximum", other)

    def minimum(self, other: Value) -> "Tensor":
        return self._apply("minimum", other)

    def choose(self, if_nonzero: Value, if_zero: Value) -> "Tensor":
        return self._apply("where", if_nonzero, if_zero)

    def floor(self) -> "Tensor":
        return self._apply("floor")

    def sqrt(self) -> "Tensor":
        return self._apply("sqrt")

    def exp(self) -> "Tensor":
        return self._apply("exp")

    def log(self) -> "Tensor":
        return self._apply("log")

    def tanh(self) -> "Tensor":
        return self._apply("tanh")

    def square(self) -> "Tensor":
        value = self.detach()
        return (value * value).with_gradient((self, lambda gradient: gradient * 2 * value))

    def sigmoid(self) -> "Tensor":
        result = 1 / (1 + (-self.detach()).exp())
        return result.with_gradient((self, lambda gradient: gradient * result * (1 - result)))

    def hash(self, other: Value) -> "Tensor":
        """A pseudo-random number in [0, 1) that depends only on the two values, on every backend."""
        return self._apply("hash", other)

    # Reductions

    def _folded(self, axes: Sequence[int]) -> Shape:
        folded = [axis % len(self.shape) for axis in axes]
        return tuple([1 if axis in folded or not axes else dim for axis, dim in enumerate(self.shape)])

    def sum(self, *axes: int) -> "Tensor":
        """Over the given axes, or over all."""
        node = self.graph.reduce("sum", self.node, self._folded(axes))
        return Tensor(self.graph, node, [(self, lambda gradient: gradient.broadcast(self.shape))])

    def mean(self, *axes: int) -> "Tensor":
        total = self.sum(*axes)
        return total * (total.size / self.size)

    def max(self, *axes: int) -> "Tensor":
        """No gradient flows through this."""
        return Tensor(self.graph, self.graph.reduce("max", self.node, self._folded(axes)))

    def total(self) -> "Tensor":
        """The sum of all elements, with no axes."""
        return self.sum().reshape()

    def sum_to(self, shape: Shape) -> "Tensor":
        """The inverse of broadcasting."""
        if shape == self.shape:
            return self
        padded = (1,) * (len(self.shape) - len(shape)) + shape
        return self.sum(*(axis for axis, dim in enumerate(padded) if dim == 1)).reshape(*shape)

    # Layout

    def broadcast(self, shape: Shape) -> "Tensor":
        node = self.graph.broadcast(self.node, shape)
        return Tensor(self.graph, node, [(self, lambda gradient: gradient.sum_to(self.shape))])

    def reshape(self, *shape: int) -> "Tensor":
        """One dim may be -1."""
        shape = tuple([dim if dim != -1 else self.size // -prod(shape) for dim in shape])
        node = self.graph.reshape(self.node, shape)
        return Tensor(self.graph, node, [(self, lambda gradient: gradient.reshape(*self.shape))])

    def transpose(self, *axes: int) -> "Tensor":
        """With no arguments, swaps the two axes of a matrix."""
        axes = axes or (1, 0)
        view = View(tuple([self.shape[axis] for axis in axes]), axes, (1,) * len(axes), ())
        inverse = sorted(range(len(axes)), key=axes.__getitem__)
        node = self.graph.view(self.node, view)
        return Tensor(self.graph, node, [(self, lambda gradient: gradient.transpose(*inverse))])

    def slice(self, axis: int, kept: range) -> "Tensor":
        region = _region(self.shape, axis, kept)
        node = self.graph.region(self.node, region)
        return Tensor(self.graph, node, [(self, lambda gradient: gradient.embed(self.shape, region))])

    def embed(self, shape: Shape, region: Region) -> "Tensor":
        """Zeros, with this tensor in `region`."""
        graph = self.graph
        node = graph.embed(self.node, shape, region)
        return Tensor(graph, node, [(self, lambda gradient: Tensor(graph, graph.region(gradient.node, region)))])

    def rows(self, rows: Array) -> "Tensor":
        """Picks along the first axis; -1 gives zeros. An arithmetic progression is a view, anything else a copy."""
        first, shape = int(rows[0]), (len(rows), *self.shape[1:])
        step = int(rows[1]) - first if len(rows) > 1 else 1
        if first >= 0 and step >= 0 and (np.diff(rows) == step).all():
            if step == 0:
                return self.slice(0, range(first, first + 1)).broadcast(shape)
            return self.slice(0, range(first, int(rows[-1]) + 1, step))

        def rule(gradient: Tensor) -> Tensor:
            return Tensor(self.graph, self.graph.scatter(gradient.node, rows, self.shape[0]))

        return Tensor(self.graph, self.graph.gather(self.node, rows), [(self, rule)])

    def __matmul__(self, other: "Tensor") -> "Tensor":
        """For matrices."""
        graph, left, right = self.graph, self.detach(), other.detach()
        columns = right.transpose()
        node = graph.product(graph.reshape(left.node, (self.shape[0], 1, self.shape[1])), columns.node, 1)
        rules = [(self, lambda gradient: gradient @ columns), (other, lambda gradient: left.transpose() @ gradient)]
        return Tensor(graph, node, rules)


# For each argument: its gradient from (the result's gradient, the result, the arguments). Rules prefer the result
# to the arguments, since the result is stored for the next layer anyway.
_DERIVATIVES: dict[str, tuple[Callable[..., Tensor] | None, ...]] = {
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "subtract": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "multiply": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "divide": (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g * y / b)),
    "maximum": (lambda g, y, a, b: g * (y > b), lambda g, y, a, b: g * y.equals(b)),
    "minimum": (lambda g, y, a, b: g * (y < b), lambda g, y, a, b: g * y.equals(b)),
    "greater": (None, None),
    "equal": (None, None),
    "hash": (None, None),
    "floor": (None,),
    "where": (None, lambda g, y, c, a, b: c.choose(g, 0), lambda g, y, c, a, b: c.choose(0, g)),
    "sqrt": (lambda g, y, a: g * 0.5 / y,),
    "exp": (lambda g, y, a: g * y,),
    "log": (lambda g, y, a: g / a,),
    "tanh": (lambda g, y, a: g * (1 - y * y),),
}


def _region(shape: Shape, axis: int, kept: range) -> Region:
    region = list(map(range, shape))
    region[axis] = kept
    return tuple(region)


def concatenate(parts: Sequence[Tensor], axis: int = -1) -> Tensor:
    graph, dims = parts[0].graph, list(parts[0].shape)
    ends = list(accumulate(part.shape[axis] for part in parts))
    dims[axis] = ends[-1]
    spans = [range(end - part.shape[axis], end) for part, end in zip(parts, ends, strict=True)]
    regions = [(_region(tuple(dims), axis, span), part.node) for part, span in zip(parts, spans, strict=True)]

    def rule(span: range) -> Rule:
        return lambda gradient: gradient.slice(axis, span)

    return Tensor(graph, graph.assemble(tuple(dims), regions), zip(parts, map(rule, spans), strict=True))


def add_all(terms: Iterable[Tensor]) -> Tensor:
    first, *others = terms
    return sum(others, first)


class _Gradients(dict[Tensor, Tensor]):
    def __missing__(self, tensor: Tensor) -> Tensor:
        """No gradient reaches it."""
        return tensor.constant(0).broadcast(tensor.shape)


def differentiate(seeds: Iterable[tuple[Tensor, Tensor]]) -> dict[Tensor, Tensor]:
    """From the gradients of some tensors, the gradient of every tracked tensor that they depend on."""
    gradients = _Gradients()

    def accumulate_into(tensor: Tensor, gradient: Tensor) -> None:
        gradients[tensor] = gradients[tensor] + gradient if tensor in gradients else gradient

    for tensor, gradient in seeds:
        if tensor.tracked:
            accumulate_into(tensor, gradient.detach())
    reached, frontier = set(gradients), list(gradients)
    while frontier:
        for parent, _ in frontier.pop().parents:
            if parent not in reached:
                reached.add(parent)
                frontier.append(parent)
    for tensor in sorted(reached, key=lambda tensor: -tensor.serial):
        with tensor.graph.within(tensor.layer, "backward"):
            for parent, rule in tensor.parents:
                # Only the marker that opens the derivative of a scan has no gradient yet, and its rules take none.
                accumulate_into(parent, rule(gradients.get(tensor, tensor)))
    return gradients
