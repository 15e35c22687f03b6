"""A network: named nodes that form a graph, and the named components that they apply."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from nnet.components.base import Component, UpdatableComponent
from nnet.components.config_line import suggestion
from nnet.components.normalization import BatchNormComponent
from nnet.components.sequences import SequenceComponent
from nnet.errors import NnetError, located
from nnet.model.descriptors import FORMS, NODE, Descriptor

logger = logging.getLogger(__name__)


class InputNode(NamedTuple):
    dim: int


class ComponentNode(NamedTuple):
    """`memory` is for a component that attends: each frame reads all of its frames that have the same n."""

    component: str
    input: Descriptor
    memory: Descriptor | None = None


class DimRangeNode(NamedTuple):
    """Columns `offset` to `offset + dim` of an input or component node."""

    source: str
    offset: int
    dim: int


class OutputNode(NamedTuple):
    input: Descriptor
    objective: str  # "linear" or "quadratic"


Node = InputNode | ComponentNode | DimRangeNode | OutputNode


def descriptors(node: Node) -> dict[str, Descriptor]:
    """By the name of the field that holds each."""
    return {field: value for field, value in node._asdict().items() if isinstance(value, Descriptor)}


def sources(node: Node) -> tuple[str, ...]:
    """The nodes that this one reads."""
    if isinstance(node, DimRangeNode):
        return (node.source,)
    return tuple(dict.fromkeys(source for descriptor in descriptors(node).values() for source in descriptor.sources))


def with_sources_renamed(node: Node, names: Mapping[str, str]) -> Node:
    """The same node, reading `names[source]` in place of each source that is listed."""

    def renamed(descriptor: Descriptor) -> Descriptor:
        if descriptor.form != NODE:
            return descriptor
        return descriptor._replace(name=names.get(descriptor.name, descriptor.name))

    if isinstance(node, DimRangeNode):
        return node._replace(source=names.get(node.source, node.source))
    if isinstance(node, ComponentNode) and node.memory:
        node = node._replace(memory=node.memory.map(renamed))
    return node if isinstance(node, InputNode) else node._replace(input=node.input.map(renamed))


def with_members(component: Component) -> Iterator[Component]:
    """A component, and all those inside it."""
    yield component
    for member in component.members():
        yield from with_members(member)


class Network:
    """Both dictionaries are in file order. Several nodes may share a component."""

    def __init__(self, nodes: dict[str, Node], components: dict[str, Component]) -> None:
        self.nodes = nodes
        self.components = components

    @property
    def input_names(self) -> list[str]:
        return [name for name, node in self.nodes.items() if isinstance(node, InputNode)]

    @property
    def output_names(self) -> list[str]:
        return [name for name, node in self.nodes.items() if isinstance(node, OutputNode)]

    @property
    def is_simple(self) -> bool:
        """Whether it maps `input`, and `ivector` if there are more inputs, to `output`."""
        inputs = self.input_names
        return "output" in self.output_names and "input" in inputs and (len(inputs) == 1 or "ivector" in inputs)

    @property
    def modulus(self) -> int:
        """Shifting t by a multiple of this shifts the whole computation."""
        return math.lcm(*(own.modulus for node in self.nodes.values() for own in descriptors(node).values()))

    @property
    def num_parameters(self) -> int:
        return sum(component.num_parameters for component in self.components.values())

    def dim(self, name: str) -> int:
        """The number of columns that a node gives."""
        node = self.nodes[name]
        if isinstance(node, ComponentNode):
            return self.components[node.component].output_dim
        return node.input.dim(self.dim) if isinstance(node, OutputNode) else node.dim

    @property
    def updatable_components(self) -> dict[str, UpdatableComponent]:
        """Those that have something to train."""
        return {
            name: component
            for name, component in self.components.items()
            if isinstance(component, UpdatableComponent) and component.num_parameters
        }

    def scale(self, factor: float) -> None:
        if factor != 1:
            for component in self.components.values():
                component.scale(factor)

    def zero_statistics(self) -> None:
        for component in self.components.values():
            component.zero_statistics()

    def set_learning_rate(self, rate: float) -> None:
        """Each component multiplies it by its own factor."""
        for component in self.updatable_components.values():
            component.set_learning_rate(rate)

    def set_batchnorm_test_mode(self, test_mode: bool) -> None:
        for component in self.components.values():
            if isinstance(component, BatchNormComponent):
                component.test_mode = test_mode

    def share_parameters(self, donor: "Network") -> list[str]:
        """Take the donor's own arrays for the parameters that have the same component, name and shape.

        The components keep their own options. Returns what was taken, as `component.parameter`.
        """
        shared = []
        for name, component in self.components.items():
            theirs = with_members(donor.components[name]) if name in donor.components else ()
            for own, other in zip(with_members(component), theirs, strict=False):
                for attribute, array in own.parameters().items():
                    if (given := other.parameters().get(attribute)) is None:
                        continue
                    if given.shape != array.shape:
                        shapes = (" x ".join(map(str, either.shape)) for either in (array, given))
                        logger.warning("Not sharing %s.%s, which is %s here and %s there.", name, attribute, *shapes)
                        continue
                    setattr(own, attribute, given)
                    shared.append(f"{name}.{attribute}")
        return shared

    def ancestors(self, names: Iterable[str]) -> list[str]:
        """These nodes and all that they depend on, in file order."""
        found = set(names)
        pending = list(found)
        while pending:
            new = set(sources(self.nodes[pending.pop()])) - found
            found |= new
            pending += new
        return [name for name in self.nodes if name in found]

    def orphan_nodes(self) -> list[str]:
        used = set(self.ancestors(self.output_names))
        return [name for name in self.nodes if name not in used]

    def orphan_components(self) -> list[str]:
        used = {node.component for node in self.nodes.values() if isinstance(node, ComponentNode)}
        return [name for name in self.components if name not in used]

    def remove_orphan_nodes(self, inputs_too: bool = False) -> None:
        names = [name for name in self.orphan_nodes() if inputs_too or not isinstance(self.nodes[name], InputNode)]
        for name in names:
            del self.nodes[name]
        logger.info("Removed %d orphan nodes.", len(names))

    def remove_orphan_components(self) -> None:
        names = self.orphan_components()
        for name in names:
            del self.components[name]
        logger.info("Removing %d orphan components.", len(names))

    def warn_of_orphans(self) -> None:
        for name in self.orphan_components():
            logger.warning("Component %s is never used by any node.", name)
        for name in self.orphan_nodes():
            logger.warning("Node %s is never used to compute any output.", name)

    def check(self, places: dict[str, str] | None = None) -> None:
        """Refuse a network whose names or dimensions do not fit. `places` says where nodes were defined."""
        for check_node in (self._check_names, self._check_dims):
            for name, node in self.nodes.items():
                with located(f"{places[name]}: node '{name}'" if places and name in places else f"node '{name}'"):
                    check_node(name, node)
        if not self.input_names or not self.output_names:
            raise NnetError("a network needs at least one input-node and one output-node")

    def _check_names(self, name: str, node: Node) -> None:
        if name in FORMS:
            raise NnetError("this name is reserved for descriptors")
        if isinstance(node, ComponentNode):
            if node.component not in self.components:
                hint = suggestion(node.component, self.components)
                raise NnetError(f"there is no component '{node.component}'{hint}")
            if f"{name}_input" in self.nodes:
                raise NnetError(f"Kaldi reserves the name '{name}_input' for this node's input")
        for source in sources(node):
            if source not in self.nodes:
                raise NnetError(f"there is no node '{source}'{suggestion(source, self.nodes)}")
            if isinstance(self.nodes[source], OutputNode):
                raise NnetError(f"the output node '{source}' cannot be read")
            if isinstance(node, DimRangeNode) and isinstance(self.nodes[source], DimRangeNode):
                raise NnetError(f"a dim-range node cannot read another, '{source}'")

    def _check_dims(self, name: str, node: Node) -> None:
        if isinstance(node, DimRangeNode):
            end, available = node.offset + node.dim, self.dim(node.source)
            if end > available:
                raise NnetError(f"dim-offset + dim is {end}, but '{node.source}' has dimension {available}")
        elif not isinstance(node, InputNode):
            given = node.input.dim(self.dim)
            if isinstance(node, ComponentNode) and given != (taken := self.components[node.component].input_dim):
                raise NnetError(f"its input has dimension {given}, but component '{node.component}' takes {taken}")
            if isinstance(node, ComponentNode):
                self._check_memory(node)

    def _check_memory(self, node: ComponentNode) -> None:
        component, *members = with_members(self.components[node.component])
        for member in members:
            if isinstance(member, SequenceComponent):
                raise NnetError(f"a {type(member).__name__} needs a node of its own, and cannot be part of a composite")
        taken = component.memory_columns if isinstance(component, SequenceComponent) else 0
        if node.memory is None:
            if taken:
                raise NnetError(f"component '{node.component}' attends, so the node needs memory=<descriptor>")
        elif (given := node.memory.dim(self.dim)) != taken:
            raise NnetError(
                f"its memory has dimension {given}, but component '{node.component}' takes {taken or 'none'}"
            )
