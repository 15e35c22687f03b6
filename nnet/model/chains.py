"""The chains in a network: the names of their members, the members that are one layer, and cloning."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from itertools import count
from typing import NamedTuple

from nnet.components.base import Component
from nnet.components.composite import CompositeComponent, Link, outline
from nnet.components.config_line import quoted, suggestion
from nnet.errors import NnetError, located
from nnet.model.network import Network, with_members


class Part(NamedTuple):
    """A component of a network, or a member at some depth."""

    name: str
    component: Component
    link: Link = Link()


def member_name(chain: str, position: int) -> str:
    """Positions count from 1. No component's own name has a slash."""
    return f"{chain}/{position}"


def parts_of(components: Mapping[str, Component]) -> Iterator[Part]:
    """Each chain is followed by its members."""

    def expanded(part: Part) -> Iterator[Part]:
        yield part
        if isinstance(chain := part.component, CompositeComponent):
            for position, (member, link) in enumerate(zip(chain.chain, chain.links, strict=True), start=1):
                yield from expanded(Part(member_name(part.name, position), member, link))

    for name, component in components.items():
        yield from expanded(Part(name, component))


def find_part(network: Network, name: str) -> Component:
    parts = {part.name: part.component for part in parts_of(network.components)}
    if name not in parts:
        raise NnetError(f"there is no component {quoted(name)}{suggestion(name, parts)}")
    return parts[name]


def find_chain(network: Network, name: str) -> CompositeComponent:
    chain = find_part(network, name)
    if not isinstance(chain, CompositeComponent):
        raise NnetError(f"'{name}' is {outline(chain)}, not a CompositeComponent")
    return chain


def ties(network: Network) -> dict[str, Part]:
    """For each member that has the share-id of an earlier one, the first of those, which stands for them all."""
    firsts: dict[int, Part] = {}
    tied = {}
    for part in parts_of(network.components):
        if part.link.share_id and (first := firsts.setdefault(part.link.share_id, part)) is not part:
            if (own := _form(part.component)) != (expected := _form(first.component)):
                raise NnetError(
                    f"share-id={part.link.share_id} ties '{first.name}', {expected}, to '{part.name}', {own}"
                )
            tied[part.name] = first
    return tied


def _form(component: Component) -> str:
    sizes = (" x ".join(map(str, array.shape)) for array in component.parameters().values())
    return f"{outline(component)} [{', '.join(sizes)}]"


def synchronize(network: Network) -> None:
    """Make each tied member a copy of the one that stands for it, so that it stays right if that one goes."""
    for name, first in ties(network).items():
        vars(find_part(network, name)).update(deepcopy(vars(first.component)))


def count_parameters(network: Network, within: str | None = None) -> int:
    """Those of the network, or of the part with this name. Shared ones count once."""
    components = network.components if within is None else {within: find_part(network, within)}
    layers = {link.share_id or name: component for name, component, link in parts_of(components)}
    return sum(array.size for layer in layers.values() for array in layer.parameters().values())


def check_chains(network: Network) -> None:
    for name, component, _ in parts_of(network.components):
        if isinstance(component, CompositeComponent):
            with located(f"component '{name}'"):
                component.check()
    ties(network)


def clone(network: Network, name: str, share_parameters: bool = False) -> Component:
    """A copy of a component or member, to put into the same network. A chain keeps its switches.

    With `share_parameters`, a chain's members are tied to the original's. Otherwise they keep only their ties to one
    another.
    """
    synchronize(network)
    unused = count(1 + max(part.link.share_id for part in parts_of(network.components)))
    if share_parameters:
        for chain in _chains_in(find_chain(network, name)):
            chain.links = tuple(
                link._replace(share_id=link.share_id or next(unused)) if member.parameters() else link
                for member, link in zip(chain.chain, chain.links, strict=True)
            )
        return deepcopy(find_chain(network, name))
    copy = deepcopy(find_part(network, name))
    old = [link.share_id for chain in _chains_in(copy) for link in chain.links if link.share_id]
    new = {share_id: next(unused) for share_id in sorted(set(old)) if old.count(share_id) > 1}
    for chain in _chains_in(copy):
        chain.links = tuple(link._replace(share_id=new.get(link.share_id, 0)) for link in chain.links)
    return copy


def _chains_in(component: Component) -> list[CompositeComponent]:
    return [part for part in with_members(component) if isinstance(part, CompositeComponent)]
