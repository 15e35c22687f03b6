"""The graph that tensor expressions build, and that the compiler turns into a `Program`.

Equal expressions are one node. Nodes are numbered as they are made, and that order is the order of effects: a
read of a variable sees the writes made before it.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from nnet.errors import NnetError
from nnet.tensor.operations import ELEMENTWISE, REDUCTIONS, Array
from nnet.tensor.pattern import Pattern, Shape, broadcast_shape
from nnet.tensor.program import Buffer, Check, Operand, Origin

Region = tuple[range, ...]  # the indexes kept on each axis

_MOST_SEPARATE_PARTS = 8


class View(NamedTuple):
    """An affine index map. A step on axis a of the view moves `steps[a]` along axis `axes[a]` of its source."""

    dims: Shape
    axes: Shape
    steps: Shape
    starts: Shape  # the source's index at the view's origin

    @classmethod
    def of_region(cls, region: Region) -> "View":
        steps, starts = tuple([kept.step for kept in region]), tuple([kept.start for kept in region])
        return cls(tuple(map(len, region)), tuple(range(len(region))), steps, starts)

    def apply(self, source: Pattern) -> Pattern:
        strides = source.strides or (0,)
        offset = source.offset + sum([start * stride for start, stride in zip(self.starts, strides, strict=False)])
        steps = [step * strides[axis] for axis, step in zip(self.axes, self.steps, strict=True)]
        return Pattern.strided(self.dims, steps, offset)


class Node:
    """An operation in ELEMENTWISE or REDUCTIONS, or one of these (with its attribute):

    scalar (a float), buffer (a Buffer; its sources are the writes that gave it this value), view (a View),
    reshape, product, indexed (the reduction, and which of the factors and the result have a table), write (an
    Operand, and a flag or None), host (a function, the variables it writes, and a flag), fold (a reduction, the
    variable whose rows it changes, and no flag).
    """

    __slots__ = ("attribute", "number", "operation", "origin", "shape", "sources")

    def __init__(self, number: int, operation: str, sources: tuple["Node", ...], shape: Shape, attribute: Any) -> None:
        self.number, self.operation, self.sources = number, operation, sources
        self.shape, self.attribute = shape, attribute
        self.origin: Origin


class Cycle(NamedTuple):
    """Nodes that are computed in `steps` equal parts of their first axis. `writes` feed later steps."""

    steps: int
    is_reversed: bool
    writes: tuple[Node, ...]


class Graph:
    def __init__(self, dtype: DTypeLike = np.float32) -> None:
        self.dtype = np.dtype(dtype)
        self.nodes: list[Node] = []
        self.effects: list[Node] = []
        # The write that replaces each value of a variable.
        self.replaced_by: dict[Node, Node] = {}
        # The nodes of one cycle are adjacent.
        self.cycles: dict[Node, Cycle] = {}
        # Nodes from this number on run as early as their inputs allow, not in the order they were made.
        self.side_work_start: int | None = None
        self.checks: list[Check] = []
        self.origin = Origin()  # of the nodes that are being made
        self._ranks: dict[str, int] = {}
        self._known: dict[object, Node] = {}
        self._values: dict[Buffer, Node] = {}
        # Activations that were joined side by side. Work on them is done on their parts, so most are never built.
        self._columns: dict[Node, list[tuple[range, Node]]] = {}

    def start_side_work(self) -> None:
        """What follows uses values of the main computation: run it while they are in cache, so they can be freed."""
        self.side_work_start = len(self.nodes)

    @contextmanager
    def within(self, layer: str, phase: str = "forward") -> Iterator[None]:
        """A profile charges what is made inside to this layer."""
        outer, self.origin = self.origin, Origin(layer, phase, self._ranks.setdefault(layer, len(self._ranks)))
        try:
            yield
        finally:
            self.origin = outer

    def _new(self, operation: str, sources: tuple[Node, ...], shape: Shape, attribute: Any = None) -> Node:
        node = Node(len(self.nodes), operation, sources, shape, attribute)
        node.origin = self.origin
        self.nodes.append(node)
        return node

    def node(self, operation: str, sources: tuple[Node, ...], shape: Shape, attribute: Any = None) -> Node:
        key = (operation, sources, shape, attribute)
        node = self._known.get(key)
        if node is None:
            node = self._known[key] = self._new(*key)
        return node

    def scalar(self, value: float) -> Node:
        return self.node("scalar", (), (), float(value))

    def constant(self, values: Array, name: str = "constant") -> Node:
        return self.read(Buffer.holding(name, np.asarray(values, self.dtype), "constant"))

    def read(self, buffer: Buffer) -> Node:
        if buffer not in self._values:
            self._values[buffer] = self._new("buffer", (), buffer.shape, buffer)
        return self._values[buffer]

    def elementwise(self, operation: str, *sources: Node) -> Node:
        shape = broadcast_shape([source.shape for source in sources])
        arrays = [source for source in sources if source.operation != "scalar"]
        if all(source.operation == "buffer" and source.attribute.kind == "constant" for source in arrays):
            return self._fold(operation, sources, shape)
        if operation in ("add", "multiply"):
            neutral = float(operation == "multiply")
            if len(arrays) == 1 and any(s.operation == "scalar" and s.attribute == neutral for s in sources):
                return arrays[0]
        if spans := self._shared_spans(arrays):
            parts = [self.elementwise(operation, *(self._columns_of(s, span) for s in sources)) for span in spans]
            return self._side_by_side(shape, spans, parts)
        if arrays[0].operation == "reshape":
            # A reshape ends fusion, so move it outward, where it often meets its inverse.
            inner = arrays[0].sources[0].shape
            if all(s.operation == "reshape" and s.shape == shape and s.sources[0].shape == inner for s in arrays):
                unwrapped = [source.sources[0] if source.sources else source for source in sources]
                return self.reshape(self.elementwise(operation, *unwrapped), shape)
        return self.node(operation, sources, shape)

    def _fold(self, operation: str, sources: Sequence[Node], shape: Shape) -> Node:
        values = [s.attribute if s.operation == "scalar" else s.attribute.initial for s in sources]
        with np.errstate(all="ignore"):
            result = ELEMENTWISE[operation](*(np.asarray(value, self.dtype) for value in values))
        return self.constant(result) if shape else self.scalar(float(result))

    def _shared_spans(self, sources: Sequence[Node]) -> list[range]:
        """Ranges of columns that straddle no two parts of any source. Empty if there are no parts, or too many."""
        edges = {edge for s in sources for span, _ in self._columns.get(s, ()) for edge in (span.start, span.stop)}
        return [range(*pair) for pair in pairwise(sorted(edges))] if len(edges) <= _MOST_SEPARATE_PARTS + 1 else []

    def _columns_of(self, source: Node, span: range) -> Node:
        """The result may have to be broadcast."""
        if source.shape[-1:] in ((), (1,)):
            return source
        if source not in self._columns:
            return self.region(source, (*map(range, source.shape[:-1]), span))
        spans, parts = [], []
        for own, part in self._columns[source]:
            if kept := range(max(own.start, span.start), min(own.stop, span.stop)):
                spans.append(range(kept.start - span.start, kept.stop - span.start))
                parts.append(self._columns_of(part, range(kept.start - own.start, kept.stop - own.start)))
        return parts[0] if len(parts) == 1 else self._side_by_side((*source.shape[:-1], len(span)), spans, parts)

    def _side_by_side(self, shape: Shape, spans: Sequence[range], parts: Sequence[Node]) -> Node:
        rows = tuple(map(range, shape[:-1]))
        return self.assemble(shape, [((*rows, span), part) for span, part in zip(spans, parts, strict=True)])

    def broadcast(self, source: Node, shape: Shape) -> Node:
        return source if source.shape == shape else self.node("copy", (source,), shape)

    def view(self, source: Node, view: View) -> Node:
        return self.node("view", (source,), view.dims, view)

    def region(self, source: Node, region: Region) -> Node:
        if source in self._columns and region[-1].step == 1 and (width := len(region[-1])) < source.shape[-1]:
            source = self.broadcast(self._columns_of(source, region[-1]), (*source.shape[:-1], width))
            region = (*region[:-1], range(width))
        return source if region == tuple(map(range, source.shape)) else self.view(source, View.of_region(region))

    def contiguous(self, source: Node) -> Node:
        return self.node("copy", (source,), source.shape) if source.operation == "view" else source

    def reshape(self, source: Node, shape: Shape) -> Node:
        if source.operation == "reshape":
            source = source.sources[0]
        if source.shape == shape:
            return source
        if prod(shape) != prod(source.shape):
            raise ValueError(f"cannot reshape {source.shape} to {shape}")
        if source.operation == "view" and (split := _split_axes(source.shape, shape)):
            return self.view(source, split)
        return self.node("reshape", (self.contiguous(source),), shape)

    def reduce(self, reduction: str, source: Node, shape: Shape) -> Node:
        """`shape` has the source's rank, with 1 on the axes to fold."""
        if shape == source.shape:
            return source
        if spans := self._shared_spans([source]):
            rows, folds = tuple(map(range, source.shape[:-1])), shape[-1] == 1
            pieces = [self.region(source, (*rows, span)) for span in spans]
            parts = [self.reduce(reduction, p, shape if folds else (*shape[:-1], p.shape[-1])) for p in pieces]
            combine = functools.partial(self.elementwise, REDUCTIONS[reduction][0])
            return functools.reduce(combine, parts) if folds else self._side_by_side(shape, spans, parts)
        if len(shape) >= 3 and shape[:2] == (1, 1) and min(source.shape[:2]) > 1:
            # Fold [time, sequence, ...] over sequences first. Time is then free to be split among threads without
            # changing the result, rounding errors stay small, and all of a layer's statistics fit one kernel.
            source = self.node(reduction, (source,), (source.shape[0], 1, *source.shape[2:]))
        return self.node(reduction, (source,), shape)

    def product(self, left: Node, right: Node, summed: int) -> Node:
        """The sum of `left * right` over their last `summed` axes, which are dropped."""
        return self.node("product", (left, right), broadcast_shape([left.shape, right.shape])[:-summed])

    def indexed(self, reduction: str, factors: Sequence[Node], tables: Sequence[Node | None], rows: int) -> Node:
        """An `IndexedSum`. The result has `rows` rows if it has a table."""
        sources = (*factors, *filter(None, tables))
        outer, inner, width = broadcast_shape([(*source.shape[:2], source.shape[3]) for source in sources])
        shape = (outer, inner, rows if tables[-1] else (tables[0] or factors[0]).shape[2], width)
        return self.node("indexed", sources, shape, (reduction, tuple([table is not None for table in tables])))

    def gather(self, source: Node, rows: Array) -> Node:
        """Rows of the first axis; -1 gives zeros."""
        picked = self.indexed("sum", [self._as_rows(source)], [self._table(rows), None], 0)
        return self.reshape(picked, (len(rows), *source.shape[1:]))

    def scatter(self, source: Node, rows: Array, length: int) -> Node:
        """The transpose of `gather`: adds each row into the one that `rows` names, of `length`."""
        order = np.argsort(rows, kind="stable")
        tables = [self._table(order), self._table(rows[order])]
        return self.reshape(self.indexed("sum", [self._as_rows(source)], tables, length), (length, *source.shape[1:]))

    def _as_rows(self, source: Node) -> Node:
        return self.reshape(source, (1, 1, source.shape[0], prod(source.shape[1:])))

    def _table(self, rows: Array) -> Node:
        key = ("table", rows.astype(np.int32).tobytes())
        if key not in self._known:
            self._known[key] = self.constant(rows.reshape(1, 1, -1, 1), "rows")
        return self._known[key]

    def assemble(self, shape: Shape, parts: Sequence[tuple[Region, Node]]) -> Node:
        """A tensor made of parts whose regions cover it exactly once. A part may broadcast to its region."""
        if len(parts) == 1:
            return self.broadcast(parts[0][1], shape)
        key = ("assemble", shape, tuple(parts))
        if key not in self._known:
            buffer, layout = Buffer("", shape, "scratch"), Pattern.contiguous(shape)
            targets = [(Operand(buffer, View.of_region(region).apply(layout)), part) for region, part in parts]
            self._known[key] = whole = self.written(buffer, [self.write(*target) for target in targets])
            if len(shape) >= 3 and all(tuple(map(len, at[:-1])) == shape[:-1] and at[-1].step == 1 for at, _ in parts):
                columns = [(at[-1], self._lasting(part)) for at, part in parts]
                self._columns[whole] = sorted(columns, key=lambda pair: pair[0].start)
        return self._known[key]

    def _lasting(self, value: Node) -> Node:
        """The value in a form that can be used after variables have been written."""
        root = value
        while root.operation in ("view", "reshape"):
            root = root.sources[0]
        is_variable = root.operation == "buffer" and root.attribute.kind == "variable"
        return self.node("copy", (value,), value.shape) if is_variable else value

    def write(self, target: Operand, value: Node) -> Node:
        """Into scratch memory."""
        return self._new("write", (value,), target.pattern.dims, (target, None))

    def written(self, buffer: Buffer, writes: Sequence[Node]) -> Node:
        return self._new("buffer", tuple(writes), buffer.shape, buffer)

    def close_cycles(self, start: int, feedback: dict[Node, Node], steps: int, is_reversed: bool) -> None:
        """`feedback` has the write that fills each of some buffers while they are being read.

        The nodes from number `start` on are put in order: those that can precede the cycles, the cycles, the rest.
        """
        recent, effects = self.nodes[start:], set(self.effects)
        late, needed = set(feedback), set(feedback.values())
        for node in recent:
            if node in effects or not late.isdisjoint(node.sources):
                late.add(node)
        for node in reversed(recent):
            if node in needed:
                needed.update(node.sources)
        # Every delayed value is a part of the loop, even if it is fed from outside or read only outside.
        inside = late & needed | feedback.keys() | set(feedback.values())
        if any(node in effects or (node.shape or (1,))[0] % steps for node in inside - feedback.keys()):
            raise NnetError("a recurrence depends on all of its frames at once")
        self.nodes[start:] = sorted(recent, key=lambda node: 1 if node in inside else 2 if node in late else 0)
        for number, node in enumerate(self.nodes[start:], start):
            node.number = number
        self.cycles |= dict.fromkeys(inside, Cycle(steps, is_reversed, tuple(feedback.values())))

    def embed(self, source: Node, shape: Shape, region: Region) -> Node:
        """Zeros of this shape, with `source` in `region`."""
        if source.operation == "multiply" and source.sources[1].operation == "scalar":
            # The unscaled value is usually stored anyway, and can be stored in place here.
            return self.elementwise("multiply", self.embed(source.sources[0], shape, region), source.sources[1])
        parts = [(region, source)]
        for axis, kept in enumerate(region):
            between = [range(kept.start + phase, kept[-1], kept.step) for phase in range(1, kept.step)]
            for gap in filter(None, [range(kept.start), *between, range(kept[-1] + 1, shape[axis])]):
                parts.append(((*region[:axis], gap, *map(range, shape[axis + 1 :])), self.scalar(0)))
        return self.assemble(shape, parts)

    def assign(self, variable: Buffer, value: Node, when: str | None = None) -> None:
        """Overwrite a variable; with `when`, only in runs that have this flag."""
        if prod(broadcast_shape([value.shape, variable.shape])) != variable.size:
            raise ValueError(f"cannot assign {value.shape} to {variable.name} of shape {variable.shape}")
        self._record(self._new("write", (value,), variable.shape, (Operand.whole(variable), when)), [variable])

    def fold_into(self, variable: Buffer, reduction: str, terms: Node, table: Node) -> None:
        """An `IndexedSum` in place, of terms [1, 1, terms, width] into a variable [rows, width]."""
        self._record(self._new("fold", (terms, table), (), (reduction, variable, None)), [variable])

    def host(
        self, function: Callable[..., Sequence[Array]], inputs: Sequence[Node], outputs: Sequence[Buffer], when: str
    ) -> None:
        """In runs that have the flag, overwrite variables with what Python computes from the inputs."""
        sources = tuple(map(self.contiguous, inputs))
        self._record(self._new("host", sources, (), (function, tuple(outputs), when)), outputs)

    def _record(self, effect: Node, variables: Sequence[Buffer]) -> None:
        self.effects.append(effect)
        for variable in variables:
            if variable in self._values:
                self.replaced_by[self._values[variable]] = effect
            self._values[variable] = self._new("buffer", (effect,), variable.shape, variable)


def _split_axes(old: Shape, new: Shape) -> View | None:
    """The reshape as a view, if it only splits axes."""
    axes, steps = [], []
    axis, remaining = -1, 1
    for dim in new:
        while remaining == 1 and dim != 1:
            axis += 1
            remaining = old[axis]
        if remaining % dim:
            return None
        remaining //= dim
        axes.append(max(axis, 0))
        steps.append(remaining)
    return View(new, tuple(axes), tuple(steps), ())
