"""The directives of `nnet-copy --edits` that change chains. `name` is one chain: a component, or a member as `a/2`."""

from collections.abc import Callable
from copy import deepcopy
from zlib import crc32

import numpy as np

from nnet.components.base import Component
from nnet.components.composite import CompositeComponent, Link, parse_member
from nnet.components.config_line import ConfigLine, parse_boolean, parse_integer, parse_name
from nnet.errors import NnetError, located
from nnet.model.chains import clone, find_chain, parts_of, ties
from nnet.model.network import Network

Directive = Callable[[Network, ConfigLine], None]


def _on_chain(edit: Callable[[Network, ConfigLine, CompositeComponent], None]) -> Directive:
    def directive(network: Network, line: ConfigLine) -> None:
        name = line.require("name", str)
        chain = find_chain(network, name)
        with located(f"component '{name}'"):
            edit(network, line, chain)

    return directive


def _cloned(network: Network, line: ConfigLine, option: str) -> Component:
    return clone(network, line.require(option, str), line.get("share-parameters", parse_boolean, False))


def _insert_at(network: Network, line: ConfigLine, chain: CompositeComponent, position: int) -> None:
    link = Link.from_config(line)
    if line.has("component"):
        member = _cloned(network, line, "component")
    else:
        seeds = line.get("srand", parse_integer, 0) % 2**32, crc32(line.require("name", str).encode()), len(chain.chain)
        member = parse_member(line, np.random.default_rng(seeds))
    if not link.share_id:
        return chain.insert(position, member, link)
    # A new member takes the parameters of those that it is tied to, even if it comes before them.
    tied = (part.component for part in parts_of(network.components) if part.link.share_id == link.share_id)
    source = next(tied, member)
    chain.insert(position, member, link)
    ties(network)
    vars(member).update(deepcopy(vars(source)))


def _insert_member(network: Network, line: ConfigLine, chain: CompositeComponent) -> None:
    _insert_at(network, line, chain, line.require("position", parse_integer))


def _append_member(network: Network, line: ConfigLine, chain: CompositeComponent) -> None:
    _insert_at(network, line, chain, len(chain.chain) + 1)


def _delete_last_member(network: Network, line: ConfigLine, chain: CompositeComponent) -> None:
    chain.delete_last()


def _activate_member(network: Network, line: ConfigLine, chain: CompositeComponent) -> None:
    passes = (line.get(name, parse_boolean, True) for name in ("forward", "backward"))
    chain.activate(line.require("position", parse_integer), *passes)


def _clone_component(network: Network, line: ConfigLine) -> None:
    name = line.require("new-name", parse_name)
    if name in network.components:
        raise NnetError(f"there is already a component '{name}'")
    network.components[name] = _cloned(network, line, "name")


CHAIN_DIRECTIVES: dict[str, Directive] = {
    "activate-member": _on_chain(_activate_member),
    "append-member": _on_chain(_append_member),
    "clone-component": _clone_component,
    "delete-last-member": _on_chain(_delete_last_member),
    "insert-member": _on_chain(_insert_member),
}
