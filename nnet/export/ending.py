"""Moves the end of the input from a network's plan into its values.

A model computes a padded length, so that one graph serves all. IfDefined, Failover, optional taps and backward
recurrences would then see frames that should not exist. So each node gets a shadow of one column, which is positive at
the frames that would be missing without the padding, and each of those reads goes through a gate that the shadow works.
"""

import numpy as np

from nnet.components.base import Component
from nnet.components.pooling import StatisticsExtractionComponent
from nnet.components.scope import Scope
from nnet.errors import NnetError
from nnet.export.matching import place
from nnet.model.descriptors import NODE, Descriptor
from nnet.model.network import ComponentNode, DimRangeNode, InputNode, Network, OutputNode
from nnet.model.reads import NodeReader
from nnet.tensor.expression import Tensor, add_all, concatenate
from nnet.tensor.operations import Array
from nnet.tensor.sliding import sum_rows

_NEVER = Descriptor("Const", value=0.0, numbers=(1,))


def shadow(name: str) -> str:
    """No node's own name has a space."""
    return f"{name} missing"


def with_shadows(network: Network) -> Network:
    """The network with another input for each of its own, which is 1 at the frames that are only padding."""
    return _Rewriter(network).result


class _Shadow(Component, abstract=True):
    """Missing where any of these time offsets is."""

    def __init__(self, offsets: tuple[int, ...]) -> None:
        self._offsets = offsets

    @property
    def input_dim(self) -> int:
        return 1

    @property
    def time_offsets(self) -> tuple[int, ...]:
        return self._offsets

    def forward(self, scope: Scope) -> Tensor:
        missing = scope.input()
        return add_all(missing.rows(rows) for rows in scope.taps().T)


class _Like(Component, abstract=True):
    """Reads and gives the frames that another component does."""

    def __init__(self, original: Component, output_dim: int) -> None:
        self._original, self._output_dim = original, output_dim

    @property
    def output_dim(self) -> int:
        return self._output_dim

    def input_indexes(self, t: Array, x: Array) -> tuple[Array, Array]:
        return self._original.input_indexes(t, x)

    def can_compute(self, t: Array, present: Array) -> Array:
        return self._original.can_compute(t, present)


class _ShadowOfAny(_Like, abstract=True):
    """Missing where all of its taps are."""

    def forward(self, scope: Scope) -> Tensor:
        return sum_rows(scope.input().equals(0), scope.taps()).equals(0)


class _Extraction(_Like, abstract=True):
    """Extracts statistics from its input, which has its shadow appended, and counts no frame that is missing."""

    def forward(self, scope: Scope) -> Tensor:
        values, missing = _split(scope.input())
        kept = missing.choose(0, values)
        powers = [missing.equals(0), kept, *([kept.square()] if self.output_dim > kept.shape[-1] + 1 else [])]
        return concatenate([sum_rows(power, scope.taps()) for power in powers])


class _Gate(Component, abstract=True):
    """From a value, its replacement and a shadow side by side: the replacement where the shadow is positive."""

    def __init__(self, dim: int) -> None:
        self._dim = dim

    @property
    def output_dim(self) -> int:
        return self._dim

    def forward(self, scope: Scope) -> Tensor:
        both, missing = _split(scope.input())
        return missing.choose(both.slice(-1, range(self._dim, 2 * self._dim)), both.slice(-1, range(self._dim)))


def _split(value: Tensor) -> tuple[Tensor, Tensor]:
    last = value.shape[-1] - 1
    return value.slice(-1, range(last)), value.slice(-1, range(last, last + 1))


def _node(name: str) -> Descriptor:
    return Descriptor(NODE, name=name)


def _filled(value: float, dim: int) -> Descriptor:
    return Descriptor("Const", value=value, numbers=(dim,))


def _append(*descriptors: Descriptor) -> Descriptor:
    return Descriptor("Append", tuple([part for descriptor in descriptors for part in descriptor.parts]))


class _Rewriter:
    def __init__(self, network: Network) -> None:
        self.result = Network({}, dict(network.components))
        self._network, self._nodes = network, self.result.nodes
        self._shadows: dict[Descriptor, Descriptor] = {}
        for self._name, node in network.nodes.items():
            self._nodes[self._name] = node
            if isinstance(node, InputNode):
                self._nodes[shadow(self._name)] = InputNode(1)
            elif isinstance(node, OutputNode):
                self._nodes[self._name] = node._replace(input=self._gated(node.input))
            elif isinstance(node, ComponentNode):
                self._rewrite(node, NodeReader(network, self._name))

    def _add(self, component: Component, descriptor: Descriptor, name: str = "") -> Descriptor:
        name = name or f"{self._name} gate {len(self._nodes)}"
        self.result.components[name], self._nodes[name] = component, ComponentNode(name, descriptor)
        return _node(name)

    def _rewrite(self, node: ComponentNode, reader: NodeReader) -> None:
        if reader.direction or reader.memory:
            raise NnetError(f"{place(self._name)}: it reads a whole sequence, and the padding would be part of it")
        component, value, missing = reader.component, self._gated(node.input), self._missing(node.input)
        if not reader.has_plain_taps:
            self._add(_ShadowOfAny(component, 1), missing, shadow(self._name))
        elif component.required_time_offsets:
            self._add(_Shadow(component.required_time_offsets), missing, shadow(self._name))
        else:
            self._add(_Shadow((0,)), _NEVER, shadow(self._name))
        if isinstance(component, StatisticsExtractionComponent):
            self.result.components[own := f"{self._name} extraction"] = _Extraction(component, component.output_dim)
            self._nodes[self._name] = ComponentNode(own, _append(value, missing))
            return
        if not reader.needs_every_tap and reader.taps(np.zeros(1, np.int64)).size > 1:
            pairs = zip(node.input.parts, value.parts, strict=True)
            value = _append(*(self._optional_tap(*pair, missing, reader.has_plain_taps) for pair in pairs))
        self._nodes[self._name] = node._replace(input=value)

    def _optional_tap(self, original: Descriptor, part: Descriptor, missing: Descriptor, is_window: bool) -> Descriptor:
        """In a window, a tap that is absent still holds the Const terms, so they pass outside the gate."""
        dim, constant = original.dim(self._network.dim), original.constant * is_window
        terms = Descriptor("Sum", (part, _filled(-constant, dim)))
        return Descriptor(
            "Sum", (self._add(_Gate(dim), _append(terms, _filled(0, dim), missing)), _filled(constant, dim))
        )

    def _gated(self, descriptor: Descriptor) -> Descriptor:
        operands = tuple(map(self._gated, descriptor.operands))
        if descriptor.form in ("IfDefined", "Failover"):
            first, others = descriptor.operands[0], operands[1:]
            dim = first.dim(self._network.dim)
            replacement = Descriptor("IfDefined", others) if others else _filled(0, dim)
            operands = (self._add(_Gate(dim), _append(operands[0], replacement, self._missing(first))), *others)
        return descriptor._replace(operands=operands)

    def _missing(self, descriptor: Descriptor) -> Descriptor:
        """One column, which can be computed wherever the descriptor can."""
        if descriptor.form in ("IfDefined", "Const"):
            return _NEVER
        if descriptor.form == NODE:
            node = self._network.nodes[descriptor.name]
            return _node(shadow(node.source if isinstance(node, DimRangeNode) else descriptor.name))
        operands = tuple(map(self._missing, descriptor.operands))
        if descriptor.form in ("Append", "Sum"):
            total, *terms = [own for own in dict.fromkeys(operands) if own != _NEVER] or [_NEVER]
            for term in terms:
                total = Descriptor("Sum", (total, term))
            return total
        if descriptor.form != "Failover":
            return descriptor._replace(operands=operands)
        if _NEVER in operands:
            return _NEVER
        if descriptor not in self._shadows:
            # Where only one of the two exists, each of these is that one.
            first, second = Descriptor("Failover", operands), Descriptor("Failover", operands[::-1])
            self._shadows[descriptor] = self._add(_Gate(1), _append(_NEVER, second, first))
        return self._shadows[descriptor]
