"""nnet-init."""

import logging

from nnet.api.model import Model, load
from nnet.cli.program import argument, option, program
from nnet.errors import NnetError, located
from nnet.io.files import input_name, read_lines
from nnet.model.files import read_model

logger = logging.getLogger(__name__)


@program(
    "nnet-init nnet.config 0.raw",
    "nnet-init 1.raw more-layers.config 2.raw",
    "nnet-init --share-parameters=plain.raw attending.config 0.raw",
)
@option("binary", True, "Write in binary form.")
@option("srand", 0, "Seed for the random parameters.")
@option("share-parameters", "", "Model to take the parameters from that have the same component name and shape.")
@argument("existing-model-in", optional=True, many=True)  # only `many` lets click leave out a leading argument
@argument("config-in")
@argument("raw-model-out")
def command(
    binary: bool,
    srand: int,
    share_parameters: str,
    existing_model_in: tuple[str, ...],
    config_in: str,
    raw_model_out: str,
) -> None:
    """Make a raw model from a config file, or add the config's lines to an existing model."""
    if len(existing_model_in) > 1:
        raise NnetError(f"too many arguments ({len(existing_model_in) + 2}); expected 2 or 3")
    model = load(existing_model_in[0]) if existing_model_in else None
    text = "\n".join(read_lines(config_in))
    with located(input_name(config_in)):
        if model:
            model.add_config(text, srand=srand)
        else:
            model = Model.from_config(text, srand=srand)
    if share_parameters:
        with model.changing() as network:
            shared = network.share_parameters(read_model(share_parameters).network)
        if not shared:
            raise NnetError(f"{share_parameters} has no parameter with the name and shape of one in the new model")
        logger.info("Took from %s: %s", share_parameters, " ".join(shared))
    model.save(raw_model_out, binary=binary)
    logger.info("Initialized raw neural net and wrote it to %s", raw_model_out)
