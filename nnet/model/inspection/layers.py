"""A network's nodes, grouped into layers by their names: `tdnn1.affine` and `tdnn1.relu` are the layer `tdnn1`."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from graphlib import TopologicalSorter
from typing import NamedTuple

from nnet.components.base import Component
from nnet.components.sequences import SequenceComponent
from nnet.model.chains import parts_of, ties
from nnet.model.cycles import Group, ordered_groups
from nnet.model.network import ComponentNode, InputNode, Network, OutputNode, sources, with_members


class Layer(NamedTuple):
    """A component that no node applies is a layer of its own, with no nodes."""

    name: str
    nodes: list[str]
    result: str | None  # the last of the nodes that other layers read, or else the last
    dim: int
    sources: list[str]  # the other layers that it reads
    components: dict[str, Component]  # those that its nodes apply
    owned: dict[str, Component]  # the components and members whose parameters no earlier layer has
    is_recurrent: bool
    is_used: bool  # by some output

    @property
    def num_parameters(self) -> int:
        return count_own_parameters(self.owned.values())


def count_own_parameters(components: Iterable[Component]) -> int:
    """Without those of their members."""
    return sum(array.size for component in components for array in component.parameters().values())


def layer_name(node: str) -> str:
    return node.partition(".")[0]


def layers_of(network: Network) -> list[Layer]:
    """In the order of computation. Every node is in one layer, and every parameter is owned by one."""
    groups = _in_file_order(network)
    on_cycle = {name for group in groups if group.is_cycle for name in group.names}
    members: dict[str, list[str]] = {}
    for name in (name for group in groups for name in group.names):
        members[layer_name(name)] = [*members.pop(layer_name(name), []), name]  # A layer stands at its last node.
    crossings: defaultdict[str, list[str]] = defaultdict(list)
    for name, node in network.nodes.items():
        crossings[layer_name(name)] += [own for own in sources(node) if layer_name(own) != layer_name(name)]
    exits = {source for read in crossings.values() for source in read} | set(network.output_names)
    used, tied = set(network.ancestors(network.output_names)), ties(network)
    counted: set[str] = set()

    def take(components: dict[str, Component]) -> dict[str, Component]:
        parts = [tied.get(part.name, part) for part in parts_of(components)]
        owned = {part.name: part.component for part in parts if part.name not in counted}
        counted.update(owned)
        return owned

    layers = []
    for name, names in members.items():
        nodes = [network.nodes[own] for own in names]
        applied = {own.component: network.components[own.component] for own in nodes if isinstance(own, ComponentNode)}
        result = next((own for own in reversed(names) if own in exits), names[-1])
        read = list(dict.fromkeys(map(layer_name, crossings[name])))
        is_recurrent = not on_cycle.isdisjoint(names) or any(
            isinstance(own, SequenceComponent) and own.direction for own in applied.values()
        )
        is_used = not used.isdisjoint(names)
        layers.append(
            Layer(name, names, result, network.dim(result), read, applied, take(applied), is_recurrent, is_used)
        )
    for name in network.orphan_components():
        alone = {name: network.components[name]}
        layers.append(Layer(name, [], None, alone[name].output_dim, [], alone, take(alone), False, False))
    return layers


def _in_file_order(network: Network) -> list[Group]:
    """Each after those that it reads, and otherwise as in the file."""
    reads = {name: sources(node) for name, node in network.nodes.items()}
    places = {name: place for place, name in enumerate(reads)}
    groups = {places[group.names[0]]: group for group in ordered_groups(reads)}
    group_of = {name: place for place, group in groups.items() for name in group.names}
    sorter = TopologicalSorter(
        {
            place: {group_of[source] for name in group.names for source in reads[name]} - {place}
            for place, group in groups.items()
        }
    )
    sorter.prepare()
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return [groups[place] for place in order]


def type_name(component: Component) -> str:
    return type(component).__name__.removesuffix("Component")


def contents(network: Network, layer: Layer) -> str:
    """In a few words: the type of a lone component, or else what the nodes are called within the layer."""
    if len(layer.components) == 1:
        return type_name(*layer.components.values())
    if not layer.components:
        node = network.nodes[layer.nodes[-1]]
        return "input" if isinstance(node, InputNode) else "output" if isinstance(node, OutputNode) else "columns"
    names = [name for name in layer.nodes if isinstance(network.nodes[name], ComponentNode)]
    return " ".join(name.partition(".")[2] or name for name in names)


def shares_parameters(layer: Layer) -> bool:
    every = (member for component in layer.components.values() for member in with_members(component))
    return count_own_parameters(every) > layer.num_parameters


def printable(text: str, longest: int | None = None) -> str:
    """A name in a file may hold any bytes. Control characters, and bytes that are not UTF-8, become escapes."""
    text = "".join(own if own.isprintable() else ascii(own)[1:-1] for own in text)
    return text if longest is None or len(text) <= longest else text[: longest - 3] + "..."
