"""The text that nnet-info and nnet-am-info print."""

import logging
from collections import Counter

from nnet.components.base import Component
from nnet.errors import NnetError
from nnet.model.chains import count_parameters, parts_of, ties
from nnet.model.config import node_line
from nnet.model.context import simple_context
from nnet.model.files import Model
from nnet.model.network import ComponentNode, Network
from nnet.model.priors import single_precision_sum
from nnet.tensor.listing import aligned

logger = logging.getLogger(__name__)

_MEGABYTES_PER_PARAMETER = 4e-6


def info_lines(network: Network, singular_values: bool = False) -> list[str]:
    lines = []
    if network.is_simple:
        try:
            left, right = simple_context(network)
            lines += [f"left-context: {left}", f"right-context: {right}"]
        except NnetError as error:  # the rest is what one needs to find out why
            logger.warning("The network has no left and right context: %s", error)
    lines += [f"num-parameters: {count_parameters(network)}", f"modulus: {network.modulus}"]
    lines += [node_line(network, name, with_dims=True) for name in network.nodes]
    for name, component in network.components.items():
        lines.append(f"component name={name} type={component.info(singular_values)}")
    return lines


def tree_lines(network: Network) -> list[str]:
    """A table of the components, with the members of chains indented under them."""
    tied = ties(network)
    uses = Counter(node.component for node in network.nodes.values() if isinstance(node, ComponentNode))

    def size(components: dict[str, Component]) -> list[object]:
        count = count_parameters(Network({}, components))
        return [count, f"{count * _MEGABYTES_PER_PARAMETER:.3f}"]

    rows: list[tuple[list[str], list[str]]] = [(["Component", "Type", "Input", "Output", "Parameters", "MB"], [])]
    for name, component, link in parts_of(network.components):
        notes = [f"{len(component.members())} members"] * bool(component.members()) + link.entries()
        if name in tied:
            notes.append(f"counted as {tied[name].name}")
        if name in network.components and uses[name] != 1:
            notes.append(f"in {uses[name]} nodes")
        cells = ["  " * name.count("/") + name, type(component).__name__, component.input_dim, component.output_dim]
        rows.append(([str(cell) for cell in cells + size({name: component})], notes))
    rows.append((["Total", "", "", "", *map(str, size(network.components))], []))
    lines = aligned([cells for cells, _ in rows], text_columns=2)
    return [f"{line}  {', '.join(notes)}".rstrip() for line, (_, notes) in zip(lines, rows, strict=True)]


def acoustic_info_lines(model: Model, singular_values: bool = False) -> list[str]:
    network, _, priors = model
    lines = [
        f"input-dim: {network.dim('input')}",
        f"ivector-dim: {network.dim('ivector') if 'ivector' in network.input_names else -1}",
        f"num-pdfs: {network.dim('output')}",
        f"prior-dimension: {0 if priors is None else len(priors)}",
    ]
    if priors is not None:
        summary = {"sum": single_precision_sum(priors), "min": priors.min(), "max": priors.max()}
        lines += [f"prior-{label}: {value:g}" for label, value in summary.items()]
    return [*lines, "# Nnet info follows.", *info_lines(network, singular_values)]
