"""nnet-copy."""

import logging

from nnet.cli.editing import edit, editing_options
from nnet.cli.program import argument, option, program
from nnet.components.config_line import single_precision
from nnet.model import collapse
from nnet.model.config import read_config
from nnet.model.files import read_model, write_as_named

logger = logging.getLogger(__name__)


@program(
    "nnet-copy --binary=false 0.raw 0.txt",
    "nnet-copy --edits='remove-output-nodes name=output-xent; remove-orphans' final.mdl final.raw",
)
@option("binary", True, "Write in binary form.")
@editing_options("nnet-config", "learning-rate", "scale", "edits-config", "edits", "prepare-for-test")
@option("batchnorm-test-mode", False, "The test mode that every batch norm is given, without --prepare-for-test.")
@argument("model-in")
@argument("model-out")
def command(
    binary: bool,
    nnet_config: str,
    learning_rate: float,
    scale: float,
    edits_config: str,
    edits: str,
    prepare_for_test: bool,
    batchnorm_test_mode: bool,
    model_in: str,
    model_out: str,
) -> None:
    """Copy a model, with changes in the order of the options below. The copy is raw, unless a .mdl goes to *.mdl."""
    model = read_model(model_in)
    network = read_config(nnet_config, existing=model.network) if nnet_config else model.network
    if learning_rate >= 0:
        network.set_learning_rate(learning_rate)
    network.scale(single_precision(scale))
    edit(network, edits_config, edits)
    if prepare_for_test:
        collapse.prepare_for_test(network)
    else:
        network.set_batchnorm_test_mode(batchnorm_test_mode)
    write_as_named(model._replace(network=network), model_out, binary)
    logger.info("Copied raw neural net from %s to %s", model_in, model_out)
