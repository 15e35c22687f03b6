"""The directives of `nnet-copy --edits`. Each takes its options from a config line, and changes the network."""

import logging
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import TypeVar

from nnet.components.affine import AffineComponent, FixedAffineComponent
from nnet.components.base import Component, UpdatableComponent
from nnet.components.config_line import ConfigLine, parse_boolean, parse_name, parse_real, quoted, suggestion
from nnet.components.dropout import RandomComponent
from nnet.components.fields import NON_NEGATIVE, PROPORTION
from nnet.errors import NnetError, located
from nnet.model.config import config_lines
from nnet.model.descriptors import NODE, Descriptor
from nnet.model.network import DimRangeNode, InputNode, Network, Node

logger = logging.getLogger(__name__)

C = TypeVar("C", bound=Component)


def apply_edits(network: Network, lines: Iterable[str]) -> None:
    for place, line in config_lines(lines):
        with located(place):
            if line.keyword in ("apply-svd", "reduce-rank"):
                raise NnetError(f"the directive {line.keyword} is not supported")
            if line.keyword not in _DIRECTIVES:
                raise NnetError(f"unknown directive {quoted(line.keyword)}{suggestion(line.keyword, _DIRECTIVES)}")
            _DIRECTIVES[line.keyword](network, line)
            line.finish()
            network.check()


def _matching(names: Iterable[str], pattern: str, what: str) -> list[str]:
    """Only `*` is special in a pattern. Recipes rely on a pattern that matches nothing being no error."""
    escaped = re.sub(r"[?\[]", r"[\g<0>]", pattern)
    matches = [name for name in names if fnmatchcase(name, escaped)]
    if not matches:
        logger.warning("name=%s matches no %s.", pattern, what)
    return matches


def _components(network: Network, line: ConfigLine, kind: type[C]) -> dict[str, C]:
    """The components of this kind that the line's `name` selects."""
    candidates = {name: component for name, component in network.components.items() if isinstance(component, kind)}
    names = _matching(candidates, line.get("name", str, "*"), f"component that {line.keyword} applies to")
    return {name: candidates[name] for name in names}


def _set_learning_rate(network: Network, line: ConfigLine) -> None:
    rate = NON_NEGATIVE.check("learning-rate", line.require("learning-rate", parse_real))
    selected = _components(network, line, UpdatableComponent)
    for component in selected.values():
        component.set_learning_rate(rate)
    logger.info("Set learning rates for %d components.", len(selected))


def _set_learning_rate_factor(network: Network, line: ConfigLine) -> None:
    factor = NON_NEGATIVE.check("learning-rate-factor", line.require("learning-rate-factor", parse_real))
    selected = _components(network, line, UpdatableComponent)
    for component in selected.values():
        component.learning_rate_factor = factor
    logger.info("Set learning rate factors for %d components.", len(selected))


def _set_dropout_proportion(network: Network, line: ConfigLine) -> None:
    proportion = PROPORTION.check("proportion", line.require("proportion", parse_real))
    selected = _components(network, line, RandomComponent)
    for component in selected.values():
        component.dropout_proportion = proportion
    logger.info("Set dropout proportions for %d components.", len(selected))


def _convert_to_fixed_affine(network: Network, line: ConfigLine) -> None:
    selected = _components(network, line, AffineComponent)
    for name, component in selected.items():
        network.components[name] = FixedAffineComponent.from_affine(component)
    logger.info("Converted %d components to FixedAffineComponent.", len(selected))


def _rename_node(network: Network, line: ConfigLine) -> None:
    old, new = line.require("old-name", str), line.require("new-name", parse_name)
    if old not in network.nodes:
        raise NnetError(f"there is no node {quoted(old)}{suggestion(old, network.nodes)}")
    if new in network.nodes:
        raise NnetError(f"there is already a node '{new}'")

    def in_descriptor(descriptor: Descriptor) -> Descriptor:
        return descriptor._replace(name=new) if descriptor.form == NODE and descriptor.name == old else descriptor

    def in_node(node: Node) -> Node:
        if isinstance(node, DimRangeNode):
            return node._replace(source=new) if node.source == old else node
        return node if isinstance(node, InputNode) else node._replace(input=node.input.map(in_descriptor))

    network.nodes = {new if name == old else name: in_node(node) for name, node in network.nodes.items()}


def _remove_output_nodes(network: Network, line: ConfigLine) -> None:
    names = _matching(network.output_names, line.require("name", str), "output node")
    if names == network.output_names:
        raise NnetError("this would remove every output node")
    for name in names:
        del network.nodes[name]
    logger.info("Removing %d output nodes.", len(names))


def _remove_orphan_nodes(network: Network, line: ConfigLine) -> None:
    kept = [] if line.get("remove-orphan-inputs", parse_boolean, False) else network.input_names
    names = [name for name in network.orphan_nodes() if name not in kept]
    for name in names:
        del network.nodes[name]
    logger.info("Removed %d orphan nodes.", len(names))


def _remove_orphan_components(network: Network, line: ConfigLine) -> None:
    names = network.orphan_components()
    for name in names:
        del network.components[name]
    logger.info("Removing %d orphan components.", len(names))


def _remove_orphans(network: Network, line: ConfigLine) -> None:
    _remove_orphan_nodes(network, line)
    _remove_orphan_components(network, line)


_DIRECTIVES: dict[str, Callable[[Network, ConfigLine], None]] = {
    "convert-to-fixed-affine": _convert_to_fixed_affine,
    "remove-orphan-components": _remove_orphan_components,
    "remove-orphan-nodes": _remove_orphan_nodes,
    "remove-orphans": _remove_orphans,
    "remove-output-nodes": _remove_output_nodes,
    "rename-node": _rename_node,
    "set-dropout-proportion": _set_dropout_proportion,
    "set-learning-rate": _set_learning_rate,
    "set-learning-rate-factor": _set_learning_rate_factor,
}
