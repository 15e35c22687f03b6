"""Low-rank approximation of affine components: the directives apply-svd and reduce-rank."""

import logging
from collections.abc import Mapping

import numpy as np

from nnet.components.affine import AffineComponent, LinearComponent, NaturalGradientAffineComponent
from nnet.components.base import Component
from nnet.components.fields import Array
from nnet.errors import NnetError
from nnet.model.descriptors import NODE, Descriptor
from nnet.model.making import make_component, training_options
from nnet.model.network import ComponentNode, InputNode, Network, Node, with_sources_renamed

logger = logging.getLogger(__name__)


class _Spectrum:
    """A weight matrix's singular values, largest first, and its best factors of any rank.

    They come from the smaller Gram matrix. In double precision that is exact enough, and quicker than an SVD.
    """

    def __init__(self, name: str, weights: Array) -> None:
        if not np.isfinite(weights).all():
            raise NnetError(f"component '{name}' has weights that are not finite")
        self._is_tall = weights.shape[0] > weights.shape[1]
        self._wide = (weights.T if self._is_tall else weights).astype(np.float64)
        energies, vectors = np.linalg.eigh(self._wide @ self._wide.T)
        self.values: Array = np.sqrt(np.maximum(energies[::-1], 0))
        self._vectors = vectors[:, ::-1]

    def factors(self, rank: int) -> tuple[Array, Array]:
        """[outputs, rank] and [rank, inputs]. Each has the square root of each singular value."""
        basis = np.ascontiguousarray(self._vectors[:, :rank])
        roots = np.sqrt(self.values[:rank])
        left = basis * roots
        right = basis.T @ self._wide * np.divide(1, roots, out=np.zeros(rank), where=roots > 0)[:, None]
        left, right = (right.T, left.T) if self._is_tall else (left, right)
        return np.ascontiguousarray(left, np.float32), np.ascontiguousarray(right, np.float32)


def _exceeds_rank(name: str, affine: AffineComponent, rank: int, action: str) -> bool:
    if min(affine.weights.shape) <= rank:
        line = "Not %s component %s with SVD to rank %d because its dimension is %d -> %d"
        logger.warning(line, action, name, rank, affine.input_dim, affine.output_dim)
    return bool(min(affine.weights.shape) > rank)


def reduce_rank(selected: Mapping[str, AffineComponent], rank: int) -> None:
    """Replace each weight matrix by the nearest one of this rank."""
    changed = [name for name, affine in selected.items() if _exceeds_rank(name, affine, rank, "reducing rank of")]
    for name in changed:
        spectrum = _Spectrum(name, selected[name].weights)
        left, right = spectrum.factors(rank)
        selected[name].weights = left @ right
        before, after = spectrum.values.sum(), spectrum.values[:rank].sum()
        line = "For component %s singular value sum changed by reduce-rank command %g (from %g to %g)"
        logger.info(line, name, before - after, before, after)
    logger.info("Reduced rank of parameters of %d components.", len(changed))


def apply_svd(
    network: Network, selected: Mapping[str, AffineComponent], rank: int, energy_share: float, largest_ratio: float
) -> None:
    """Split each component X into a linear X_a and an affine X_b, unless that keeps over `largest_ratio` of its size.

    A positive `energy_share` chooses each rank: the lowest that keeps this share of the squared singular values.
    """
    halves: dict[str, tuple[Component, Component]] = {}
    for name, affine in selected.items():
        # As in Kaldi, a rank that was chosen by energy is still in force for this test of the next component.
        if not _exceeds_rank(name, affine, rank, "decomposing"):
            continue
        spectrum = _Spectrum(name, affine.weights)
        energies = np.cumsum(np.square(spectrum.values))
        if energy_share > 0:
            rank = int(np.searchsorted(energies, energy_share * energies[-1])) + 1
        inputs, outputs = affine.input_dim, affine.output_dim
        ratio = float(np.float32(rank * (inputs + outputs)) / np.float32(inputs * outputs))
        if ratio > largest_ratio:
            line = "Shrinkage ratio %g greater than threshold : %g Skipping SVD for this layer."
            logger.info(line, ratio, largest_ratio)
            continue
        line = "For component %s singular value squared sum changed by %g (from %g to %g)"
        logger.info(line, name, energies[-1] - energies[rank - 1], energies[-1], energies[rank - 1])
        line = "For component %s dimension reduced from  (%d,%d) to [(%d,%d), (%d,%d)]"
        logger.info(line, name, inputs, outputs, inputs, rank, rank, outputs)
        logger.info("shrinkage ratio : %g", ratio)
        left, right = spectrum.factors(rank)
        options = training_options(affine) | {"rank_out": 80}
        halves[name] = (
            make_component(LinearComponent, weights=right, rank_in=40, **options),
            make_component(NaturalGradientAffineComponent, weights=left, bias=affine.bias, rank_in=20, **options),
        )
    if halves:
        _split(network, halves)
    logger.info("Decomposed %d components with SVD dimension %d", len(halves), rank)


def _split(network: Network, halves: Mapping[str, tuple[Component, Component]]) -> None:
    """Each node X that applies one of these becomes X_a and X_b. Input nodes move to the front, as in Kaldi."""
    split = {
        name: f"{name}_b"
        for name, node in network.nodes.items()
        if isinstance(node, ComponentNode) and node.component in halves
    }
    for what, names, existing in (("component", halves, network.components), ("node", split, network.nodes)):
        if taken := [new for name in names for new in (f"{name}_a", f"{name}_b") if new in existing]:
            raise NnetError(f"there is already a {what} '{taken[0]}'")
    for name, (first, second) in halves.items():
        network.components |= {f"{name}_a": first, f"{name}_b": second}
    nodes: dict[str, Node] = {name: node for name, node in network.nodes.items() if isinstance(node, InputNode)}
    for name, old in network.nodes.items():
        node = with_sources_renamed(old, split)
        if isinstance(node, ComponentNode) and name in split:
            nodes[f"{name}_a"] = ComponentNode(f"{node.component}_a", node.input)
            nodes[f"{name}_b"] = ComponentNode(f"{node.component}_b", Descriptor(NODE, name=f"{name}_a"))
        else:
            nodes[name] = node
    network.nodes = nodes
    network.remove_orphan_nodes()
    network.remove_orphan_components()
