"""nnet-am-copy."""

import logging

from nnet.cli.editing import edit, editing_options
from nnet.cli.program import argument, option, program
from nnet.components.config_line import single_precision
from nnet.errors import located
from nnet.io.files import input_name
from nnet.model import collapse
from nnet.model.config import read_config
from nnet.model.edits import repeated_to_block
from nnet.model.files import Model, check_acoustic, read_acoustic_model, read_model, write_model

logger = logging.getLogger(__name__)


@program(
    "nnet-am-copy --binary=false 1.mdl text.mdl",
    "nnet-am-copy --raw=true --learning-rate=0.001 1.mdl 1.raw",
    "nnet-am-copy --set-raw-nnet=2.raw 1.mdl 2.mdl",
)
@option("binary", True, "Write in binary form.")
@option("raw", False, "Write only the network, without the transition model and priors.")
@option("set-raw-nnet", "", "Model whose network replaces this one's.")
@editing_options("nnet-config")
@option("convert-repeated-to-block", False, "Turn each repeated affine component into a BlockAffineComponent.")
@editing_options("learning-rate", "edits-config", "edits", "scale", "prepare-for-test")
@argument("model-in")
@argument("model-out")
def command(
    binary: bool,
    raw: bool,
    set_raw_nnet: str,
    nnet_config: str,
    convert_repeated_to_block: bool,
    learning_rate: float,
    edits_config: str,
    edits: str,
    scale: float,
    prepare_for_test: bool,
    model_in: str,
    model_out: str,
) -> None:
    """Copy a .mdl with its transition model and priors. Changes are applied in the order of the options below."""
    network, transition_model, priors = read_acoustic_model(model_in)
    if set_raw_nnet:
        network = read_model(set_raw_nnet).network
        with located(input_name(set_raw_nnet)):
            check_acoustic(network)
        if priors is not None and len(priors) != network.dim("output"):
            line = "Removing priors since there is a dimension mismatch after changing the nnet: %d vs. %d"
            logger.warning(line, len(priors), network.dim("output"))
            priors = None
    if nnet_config:
        network = read_config(nnet_config, existing=network)
    if convert_repeated_to_block:
        repeated_to_block(network)
    if learning_rate >= 0:
        network.set_learning_rate(learning_rate)
    edit(network, edits_config, edits)
    network.scale(single_precision(scale))
    if prepare_for_test:
        collapse.prepare_for_test(network)
    write_model(Model(network) if raw else Model(network, transition_model, priors), model_out, binary)
    logger.info("Copied neural net from %s to %s%s", model_in, "raw format as " * raw, model_out)
