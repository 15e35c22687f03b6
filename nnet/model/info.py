"""The text that nnet-info and nnet-am-info print."""

import logging

from nnet.errors import NnetError
from nnet.model.config import node_line
from nnet.model.files import Model
from nnet.model.frames import simple_context
from nnet.model.network import Network
from nnet.model.priors import single_precision_sum

logger = logging.getLogger(__name__)


def info_lines(network: Network, singular_values: bool = False) -> list[str]:
    lines = []
    if network.is_simple:
        try:
            left, right = simple_context(network)
            lines += [f"left-context: {left}", f"right-context: {right}"]
        except NnetError as error:  # the rest is what one needs to find out why
            logger.warning("The network has no left and right context: %s", error)
    lines += [f"num-parameters: {network.num_parameters}", f"modulus: {network.modulus}"]
    lines += [node_line(network, name, with_dims=True) for name in network.nodes]
    for name, component in network.components.items():
        lines.append(f"component name={name} type={component.info(singular_values)}")
    return lines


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
