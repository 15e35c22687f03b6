"""Recurrences: values that read earlier frames of themselves, and their derivatives.

A recurrence is written once, over all frames, with a placeholder for each delayed value. The nodes that turn out to
lie on a cycle are then computed a few frames at a time. All others, such as the product with the input and the
gradient of the weights, are computed once, before or after.
"""

from collections.abc import Mapping

from nnet.tensor.expression import Rule, Tensor
from nnet.tensor.graph import Graph, Node, View
from nnet.tensor.pattern import Pattern, Shape
from nnet.tensor.program import Buffer, Operand

_Key = tuple[str, int]  # the name of a value, and its shift


class _Delay:
    """Frame i of `output` is frame i - `shift` of what is fed in, or zeros. Both are views of one padded buffer."""

    def __init__(self, graph: Graph, shape: Shape, shift: int) -> None:
        self._graph = graph
        frames, length = shape[0], shape[0] + abs(shift)
        self._buffer = Buffer("", (length, *shape[1:]), "scratch")
        first, last = range(frames), range(length - frames, length)
        self._fed, read = (last, first) if shift > 0 else (first, last)
        padding = range(shift) if shift > 0 else range(frames, length)
        self.stored = graph.written(self._buffer, [graph.write(self._frames(padding), graph.scalar(0))])
        self.output = graph.region(self.stored, (read, *map(range, shape[1:])))

    def _frames(self, frames: range) -> Operand:
        shape = self._buffer.shape
        return Operand(self._buffer, View.of_region((frames, *map(range, shape[1:]))).apply(Pattern.contiguous(shape)))

    def feed(self, value: Node) -> Node:
        return self._graph.write(self._frames(self._fed), value)


class Scan:
    """Make one, write the recurrence with `delayed`, and `close` it.

    Every operation on a cycle must keep frames as its first axis, and mix none that lie in different steps.
    """

    def __init__(self, graph: Graph, steps: int, is_reversed: bool, tracked: bool) -> None:
        self._graph, self._steps, self._is_reversed, self._tracked = graph, steps, is_reversed, tracked
        self._start = len(graph.nodes)
        self._delays: dict[_Key, _Delay] = {}
        self._outputs: dict[_Key, Tensor] = {}
        # The derivative is a scan in the other direction. Gradients are taken from the newest tensor to the oldest,
        # so it is opened by a marker that is newer than the recurrence, and closed by one that is older.
        self._derivative: Scan | None = None
        self._gradients: dict[_Key, Node] = {}
        self._root = Tensor(graph, graph.scalar(0))
        self._root.tracked = tracked
        self._oldest = self._root.with_gradient((self._root, self._close_derivative))

    def delayed(self, name: str, shape: Shape, shift: int) -> Tensor:
        """The value `name`, `shift` frames earlier: at least a step's frames, and negative in a reversed scan."""
        if (name, shift) not in self._outputs:
            output = self._delay((name, shift), shape, shift)

            def note(gradient: Tensor) -> Tensor:
                self._gradients[name, shift] = gradient.node
                return self._root

            self._outputs[name, shift] = Tensor(self._graph, output, [(self._oldest, note)])
        return self._outputs[name, shift]

    def close(self, named: Mapping[str, Tensor]) -> None:
        if not self._delays:
            return
        values = {key: named[key[0]] for key in self._delays}
        self._connect({key: value.node for key, value in values.items()})
        newest = self._root.with_gradient(*((value, self._returning(key)) for key, value in values.items()))
        if self._tracked and newest.tracked:
            self._oldest.parents.append((newest, lambda gradient: gradient))

    def _delay(self, key: _Key, shape: Shape, shift: int) -> Node:
        self._delays[key] = _Delay(self._graph, shape, shift)
        return self._delays[key].output

    def _returning(self, key: _Key) -> Rule:
        """What a value gains from the later frames that read it."""

        def rule(_: Tensor) -> Tensor:
            self._derivative = self._derivative or Scan(self._graph, self._steps, not self._is_reversed, False)
            return Tensor(self._graph, self._derivative._delay(key, self._outputs[key].shape, -key[1]))

        return rule

    def _close_derivative(self, gradient: Tensor) -> Tensor:
        if derivative := self._derivative:
            derivative._connect({key: self._gradients.get(key, self._root.node) for key in derivative._delays})
        self._derivative, self._gradients = None, {}
        return gradient

    def _connect(self, values: dict[_Key, Node]) -> None:
        feedback = {delay.stored: delay.feed(values[key]) for key, delay in self._delays.items()}
        self._graph.close_cycles(self._start, feedback, self._steps, self._is_reversed)
