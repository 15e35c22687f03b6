"""The directives of `nnet-copy --edits`. Each takes its options from a config line, and changes the network."""

import logging
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import zip_longest
from typing import TypeVar

import numpy as np

from nnet.components.affine import AffineComponent, FixedAffineComponent
from nnet.components.base import Component, UpdatableComponent
from nnet.components.blocks import BlockAffineComponent, RepeatedAffineComponent
from nnet.components.composite import CompositeComponent
from nnet.components.config_line import (
    ConfigLine,
    parse_boolean,
    parse_integer,
    parse_name,
    parse_real,
    quoted,
    suggestion,
)
from nnet.components.fields import NON_NEGATIVE, POSITIVE, PROPORTION, Allowed
from nnet.components.weights import MatrixComponent
from nnet.errors import NnetError, located
from nnet.model.chain_edits import CHAIN_DIRECTIVES, Directive
from nnet.model.chains import check_chains, parts_of, synchronize, ties
from nnet.model.config import config_lines
from nnet.model.low_rank import apply_svd, reduce_rank
from nnet.model.making import make_component, training_options
from nnet.model.network import Network, with_sources_renamed

logger = logging.getLogger(__name__)

C = TypeVar("C", bound=Component)

_AT_MOST_ONE = Allowed("at most 1", lambda value: value <= 1)


def apply_edits(network: Network, lines: Iterable[str]) -> None:
    """Between two edits of chains, a chain may be empty or not fit its neighbours."""
    synchronize(network)
    directives = list(config_lines(lines))
    for (place, line), following in zip_longest(directives, (line.keyword for _, line in directives[1:])):
        with located(place):
            if line.keyword not in _DIRECTIVES:
                raise NnetError(f"unknown directive {quoted(line.keyword)}{suggestion(line.keyword, _DIRECTIVES)}")
            _DIRECTIVES[line.keyword](network, line)
            line.finish()
            synchronize(network)
            if line.keyword not in CHAIN_DIRECTIVES or following not in CHAIN_DIRECTIVES:
                check_chains(network)
                network.check()


def repeated_to_block(network: Network) -> None:
    """Give each block of a repeated affine component its own copy of the parameters."""
    network.components = {name: _as_block(component) for name, component in network.components.items()}


def _as_block(component: Component) -> Component:
    if isinstance(component, CompositeComponent):
        component.chain = tuple(map(_as_block, component.chain))
    if not isinstance(component, RepeatedAffineComponent):
        return component
    blocks = component.num_repeats
    weights, bias = np.tile(component.weights, (blocks, 1)), np.tile(component.bias, blocks)
    options = training_options(component)
    return make_component(BlockAffineComponent, num_blocks=blocks, weights=weights, bias=bias, **options)


def _matching(names: Iterable[str], pattern: str, what: str) -> list[str]:
    """Only `*` is special in a pattern. Recipes rely on a pattern that matches nothing being no error."""
    escaped = re.sub(r"[?\[]", r"[\g<0>]", pattern)
    matches = [name for name in names if fnmatchcase(name, escaped)]
    if not matches:
        logger.warning("name=%s matches no %s.", pattern, what)
    return matches


def _components(network: Network, line: ConfigLine, kind: type[C], field: str | None = None) -> dict[str, C]:
    """The components of this kind, and with this field, that the line's `name` selects."""
    candidates = {
        name: component
        for name, component in network.components.items()
        if isinstance(component, kind) and (field is None or field in component.fields)
    }
    names = _matching(candidates, line.get("name", str, "*"), f"component that {line.keyword} applies to")
    return {name: candidates[name] for name in names}


def _layers(network: Network, line: ConfigLine, kind: type[C], always_members: bool = False) -> list[C]:
    """The same, but a pattern with a slash selects members too. For a tied one, it gives the one that stands for it."""
    pattern, tied = line.get("name", str, "*"), ties(network)
    candidates = {
        name: tied[name].component if name in tied else component
        for name, component, _ in parts_of(network.components)
        if always_members or "/" in pattern or name in network.components
    }
    layers = {name: layer for name, layer in candidates.items() if isinstance(layer, kind)}
    return [layers[name] for name in _matching(layers, pattern, f"component that {line.keyword} applies to")]


def _set_learning_rate(network: Network, line: ConfigLine) -> None:
    rate = NON_NEGATIVE.check("learning-rate", line.require("learning-rate", parse_real))
    selected = _layers(network, line, UpdatableComponent)
    for component in selected:
        component.set_learning_rate(rate)
    logger.info("Set learning rates for %d components.", len(selected))


def _set_learning_rate_factor(network: Network, line: ConfigLine) -> None:
    factor = NON_NEGATIVE.check("learning-rate-factor", line.require("learning-rate-factor", parse_real))
    selected = _layers(network, line, UpdatableComponent)
    for component in selected:
        component.learning_rate_factor = factor
    logger.info("Set learning rate factors for %d components.", len(selected))


def _set_weight_decay(network: Network, line: ConfigLine) -> None:
    decay = NON_NEGATIVE.check("weight-decay", line.require("weight-decay", parse_real))
    selected = _layers(network, line, MatrixComponent, always_members=True)
    for component in selected:
        component.weight_decay = decay
    logger.info("Set weight decay for %d components.", len(selected))


def _set_dropout_proportion(network: Network, line: ConfigLine) -> None:
    proportion = PROPORTION.check("proportion", line.require("proportion", parse_real))
    selected = _components(network, line, Component, "dropout_proportion")
    for component in selected.values():
        component.fields["dropout_proportion"].assign(component, proportion)
    logger.info("Set dropout proportions for %d components.", len(selected))


def _convert_to_fixed_affine(network: Network, line: ConfigLine) -> None:
    selected = _components(network, line, AffineComponent)
    for name, component in selected.items():
        network.components[name] = FixedAffineComponent.from_affine(component)
    logger.info("Converted %d components to FixedAffineComponent.", len(selected))


def _apply_svd(network: Network, line: ConfigLine) -> None:
    line.require("name", str)
    rank = line.get("bottleneck-dim", parse_integer, -1)
    energy_share = _AT_MOST_ONE.check("energy-threshold", line.get("energy-threshold", parse_real, -1.0))
    largest_ratio = POSITIVE.check("shrinkage-threshold", line.get("shrinkage-threshold", parse_real, 1.0))
    line.finish()  # before the slow part
    if rank <= 0 and energy_share <= 0:
        raise NnetError("apply-svd needs a positive bottleneck-dim or energy-threshold")
    apply_svd(network, _components(network, line, AffineComponent), rank, energy_share, largest_ratio)


def _reduce_rank(network: Network, line: ConfigLine) -> None:
    line.require("name", str)
    rank = POSITIVE.check("rank", line.require("rank", parse_integer))
    reduce_rank(_components(network, line, AffineComponent), rank)


def _rename_node(network: Network, line: ConfigLine) -> None:
    old, new = line.require("old-name", str), line.require("new-name", parse_name)
    if old not in network.nodes:
        raise NnetError(f"there is no node {quoted(old)}{suggestion(old, network.nodes)}")
    if new in network.nodes:
        raise NnetError(f"there is already a node '{new}'")
    names = {old: new}
    network.nodes = {names.get(name, name): with_sources_renamed(node, names) for name, node in network.nodes.items()}


def _remove_output_nodes(network: Network, line: ConfigLine) -> None:
    names = _matching(network.output_names, line.require("name", str), "output node")
    if names == network.output_names:
        raise NnetError("this would remove every output node")
    for name in names:
        del network.nodes[name]
    logger.info("Removing %d output nodes.", len(names))


def _remove_orphan_nodes(network: Network, line: ConfigLine) -> None:
    network.remove_orphan_nodes(line.get("remove-orphan-inputs", parse_boolean, False))


def _remove_orphan_components(network: Network, line: ConfigLine) -> None:
    network.remove_orphan_components()


def _remove_orphans(network: Network, line: ConfigLine) -> None:
    _remove_orphan_nodes(network, line)
    _remove_orphan_components(network, line)


_DIRECTIVES: dict[str, Directive] = {
    **CHAIN_DIRECTIVES,
    "apply-svd": _apply_svd,
    "convert-to-fixed-affine": _convert_to_fixed_affine,
    "reduce-rank": _reduce_rank,
    "remove-orphan-components": _remove_orphan_components,
    "remove-orphan-nodes": _remove_orphan_nodes,
    "remove-orphans": _remove_orphans,
    "remove-output-nodes": _remove_output_nodes,
    "rename-node": _rename_node,
    "set-dropout-proportion": _set_dropout_proportion,
    "set-learning-rate": _set_learning_rate,
    "set-learning-rate-factor": _set_learning_rate_factor,
    "set-weight-decay": _set_weight_decay,
}
