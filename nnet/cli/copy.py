"""nnet-copy."""

import logging

from nnet.cli.program import argument, option, program, refused
from nnet.components.config_line import single_precision
from nnet.errors import located
from nnet.io.files import input_name, read_lines
from nnet.model.config import read_config
from nnet.model.edits import apply_edits
from nnet.model.files import read_model, write_network

logger = logging.getLogger(__name__)


@program(
    "nnet-copy --binary=false 0.raw 0.txt",
    "nnet-copy --edits='remove-output-nodes name=output-xent; remove-orphans' final.mdl final.raw",
)
@option("binary", True, "Write in binary form.")
@option("nnet-config", "", "Config file that adds or replaces nodes and components.")
@option("learning-rate", -1.0, "Unless negative, every component's learning rate, before its own factor.")
@option("scale", 1.0, "Factor on the parameters, and on the counts of the stored statistics.")
@option("edits-config", "", "File of edit directives, one a line.")
@option("edits", "", "Edit directives, separated by semicolons.")
@option("batchnorm-test-mode", False, "The test mode that every batch norm is given.")
@refused("prepare-for-test", False, "nnet-compute sets test mode and folds layers together by itself")
@argument("model-in")
@argument("raw-model-out")
def command(
    binary: bool,
    nnet_config: str,
    learning_rate: float,
    scale: float,
    edits_config: str,
    edits: str,
    batchnorm_test_mode: bool,
    model_in: str,
    raw_model_out: str,
) -> None:
    """Copy a model as a raw model. Changes are applied in the order of the options below."""
    network = read_model(model_in).network
    if nnet_config:
        network = read_config(nnet_config, existing=network)
    if learning_rate >= 0:
        network.set_learning_rate(learning_rate)
    network.scale(single_precision(scale))
    if edits_config:
        lines = read_lines(edits_config)
        with located(input_name(edits_config)):
            apply_edits(network, lines)
    with located("--edits"):
        apply_edits(network, edits.replace(";", "\n").splitlines())
    network.set_batchnorm_test_mode(batchnorm_test_mode)
    write_network(network, raw_model_out, binary)
    logger.info("Copied raw neural net from %s to %s", model_in, raw_model_out)
