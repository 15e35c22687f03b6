"""Config lines: building a network from them, and printing a network's nodes as them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from nnet.components.base import Component
from nnet.components.config_line import ConfigLine, parse_integer, parse_name, quoted, suggestion
from nnet.components.fields import DIMENSION, NON_NEGATIVE, Allowed
from nnet.components.registry import component_type
from nnet.errors import NnetError, located
from nnet.io.files import input_name, read_lines
from nnet.model.descriptors import parse_descriptor
from nnet.model.network import ComponentNode, DimRangeNode, InputNode, Network, Node, OutputNode

_KEYWORDS = ("component", "component-node", "input-node", "output-node", "dim-range-node")
_OBJECTIVE = Allowed("linear or quadratic", lambda value: value in ("linear", "quadratic"))


def config_lines(lines: Iterable[str]) -> Iterator[tuple[str, ConfigLine]]:
    """Each line that is more than a comment, with its place for error messages."""
    for number, text in enumerate(lines, start=1):
        if content := text.partition("#")[0].strip():
            place = f"line {number}"
            with located(place):
                line = ConfigLine(content)
            yield place, line


def read_config(rxfilename: str, seed: int = 0, existing: Network | None = None) -> Network:
    lines = read_lines(rxfilename)
    with located(input_name(rxfilename)):
        return build_network(lines, seed, existing)


def build_network(lines: Iterable[str], seed: int = 0, existing: Network | None = None) -> Network:
    """The network that a config describes. Its lines add to `existing`, or replace what has the same name there.

    A replaced node moves to the end, and a replaced component keeps its place. The other components are shared.
    """
    nodes = dict(existing.nodes) if existing else {}
    components = dict(existing.components) if existing else {}
    node_places: dict[str, str] = {}
    component_places: dict[str, str] = {}
    for place, line in config_lines(lines):
        with located(place):
            if line.keyword == "input" or line.keyword.endswith("-layer"):
                raise NnetError(f"{quoted(line.keyword)} starts a line of an xconfig, which nnet-xconfig must expand")
            if line.keyword not in _KEYWORDS:
                hint = suggestion(line.keyword, _KEYWORDS)
                raise NnetError(f"a line starts with one of {', '.join(_KEYWORDS)}, not {quoted(line.keyword)}{hint}")
            name = line.require("name", parse_name)
            places = component_places if line.keyword == "component" else node_places
            if places.setdefault(name, place) != place:
                raise NnetError(f"'{name}' is already defined on {places[name]}")
            if line.keyword == "component":
                with located(f"component '{name}'"):
                    components[name] = _parse_component(line, seed, len(component_places))
            else:
                nodes.pop(name, None)
                nodes[name] = _parse_node(line)
    network = Network(nodes, components)
    network.check(node_places)
    network.warn_of_orphans()
    return network


def _parse_component(line: ConfigLine, seed: int, position: int) -> Component:
    # Made here, so that reading a model does not pay for importing numpy.random.
    random = np.random.default_rng([seed % 2**64, position])
    return component_type(line.require("type", str)).from_config(line, random)


def _parse_node(line: ConfigLine) -> Node:
    node: Node
    if line.keyword == "component-node":
        component, memory = line.require("component", parse_name), line.get("memory", parse_descriptor, None)
        node = ComponentNode(component, line.require("input", parse_descriptor), memory)
    elif line.keyword == "output-node":
        objective = _OBJECTIVE.check("objective", line.get("objective", str, "linear"))
        node = OutputNode(line.require("input", parse_descriptor), objective)
    else:
        dim = DIMENSION.check("dim", line.require("dim", parse_integer))
        if line.keyword == "input-node":
            node = InputNode(dim)
        else:
            offset = NON_NEGATIVE.check("dim-offset", line.require("dim-offset", parse_integer))
            node = DimRangeNode(line.require("input-node", parse_name), offset, dim)
    line.finish()
    return node


def node_line(network: Network, name: str, with_dims: bool = False) -> str:
    """A node as a model file holds it, or, `with_dims`, as nnet-info prints it."""
    node = network.nodes[name]
    if isinstance(node, InputNode):
        return f"input-node name={name} dim={node.dim}"
    if isinstance(node, DimRangeNode):
        return f"dim-range-node name={name} input-node={node.source} dim-offset={node.offset} dim={node.dim}"
    if isinstance(node, OutputNode):
        dims = f" dim={network.dim(name)}" if with_dims else ""
        return f"output-node name={name} input={node.input}{dims} objective={node.objective}"
    component = network.components[node.component]
    dims = f" input-dim={component.input_dim} output-dim={component.output_dim}" if with_dims else ""
    memory = f" memory={node.memory}" if node.memory else ""
    return f"component-node name={name} component={node.component} input={node.input}{memory}{dims}"
