"""Preparing a network for test: test modes, and Kaldi's merging of neighbouring affine components."""

import logging
from copy import deepcopy

import numpy as np

from nnet.components.affine import AffineComponent, FixedAffineComponent
from nnet.components.base import Component
from nnet.components.fields import Array
from nnet.components.per_element import FixedScaleComponent
from nnet.errors import NnetError
from nnet.model.descriptors import NODE, Descriptor, parse_descriptor
from nnet.model.making import make_component
from nnet.model.network import ComponentNode, Network

logger = logging.getLogger(__name__)

_MOST_PASSES = 10  # only a cycle of affine components, which cannot be computed, would go on


def prepare_for_test(network: Network) -> None:
    """The network then computes, in any program, what nnet-compute computed with it before."""
    for component in network.components.values():
        if "test_mode" in component.fields:
            component.fields["test_mode"].assign(component, True)
    original = len(network.components)
    merger = _Merger(network)
    for _ in range(_MOST_PASSES):
        if not sum(merger.bypass_source(name) for name in list(network.nodes)):
            break
    largest = len(network.components)
    network.remove_orphan_nodes()
    network.remove_orphan_components()
    if not original == largest == len(network.components):
        logger.info("Added %d components, removed %d", largest - original, largest - len(network.components))


class _Merger:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._names: dict[tuple[str, str, tuple[float, ...]], str] = {}  # of the merged components, for sharing

    def bypass_source(self, name: str) -> bool:
        """If this node reads only offsets of one affine node, make it do that node's work too."""
        nodes, components = self._network.nodes, self._network.components
        node = nodes[name]
        if not isinstance(node, ComponentNode):
            return False
        reads = [part.operands[0] if part.form == "Offset" else part for part in node.input.parts]
        if any(read.form != NODE or read.name != reads[0].name for read in reads):
            return False
        source = nodes[reads[0].name]
        if not isinstance(source, ComponentNode) or source is node:
            return False
        scales = tuple(read.value for read in reads)
        key = (source.component, node.component, scales)
        merged = None if key in self._names else _merge(components[key[0]], components[key[1]], scales)
        if (merged is None and key not in self._names) or not (descriptor := _substitute(node.input, source.input)):
            return False
        if merged is not None:
            merged_name = f"{source.component}.{node.component}"
            while merged_name in components:
                merged_name += "_"
            components[merged_name], self._names[key] = merged, merged_name
        nodes[name] = ComponentNode(self._names[key], descriptor)
        return True


def _substitute(outer: Descriptor, inner: Descriptor) -> Descriptor | None:
    """`outer` with `inner` for the node that it reads, unless no descriptor can say that."""
    try:
        return parse_descriptor(str(outer.map(lambda own: own._replace(name=str(inner)) if own.form == NODE else own)))
    except NnetError:
        return None


def _merge(first: Component, second: Component, scales: tuple[float, ...]) -> Component | None:
    """One component for `second` applied to appended outputs of `first`, each with a scale.

    The descriptor goes on scaling the inputs, so only the bias of `first` needs the scales.
    """
    if not isinstance(first, AffineComponent | FixedAffineComponent):
        return None
    bias: Array = np.outer(np.array(scales, np.float32), first.bias).ravel()
    # A bottleneck is cheaper left as it is.
    if isinstance(second, AffineComponent) and first.input_dim <= first.output_dim:
        weights = (second.weights.reshape(-1, first.output_dim) @ first.weights).reshape(second.output_dim, -1)
        return make_component(AffineComponent, weights=weights, bias=second.bias + second.weights @ bias)
    if isinstance(first, AffineComponent) and isinstance(second, FixedScaleComponent) and len(scales) == 1:
        scaled = deepcopy(first)
        scaled.weights, scaled.bias = first.weights * second.scales[:, None], bias * second.scales
        return scaled
    return None
