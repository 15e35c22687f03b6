"""The text that nnet-info prints."""

import logging

from nnet.errors import NnetError
from nnet.model.config import node_line
from nnet.model.frames import simple_context
from nnet.model.network import Network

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
