"""nnet-am-adjust-priors."""

import logging

from nnet.cli.program import argument, option, program
from nnet.io.tokens import read_object
from nnet.model.files import read_acoustic_model, write_model
from nnet.model.priors import log_change, priors_from_counts

logger = logging.getLogger(__name__)


@program("nnet-am-adjust-priors combined.mdl counts.vec final.mdl")
@option("binary", True, "Write in binary form.")
@option("prior-floor", 1e-15, "The smallest prior. A prior of 0 makes a likelihood infinite.", minimum=0, maximum=1)
@argument("model-in")
@argument("counts-in")
@argument("model-out")
def command(binary: bool, prior_floor: float, model_in: str, counts_in: str, model_out: str) -> None:
    """Set a .mdl's priors from a vector with a count for each pdf, such as the sum of the network's posteriors."""
    model = read_acoustic_model(model_in)
    with read_object(counts_in) as reader:
        priors = priors_from_counts(reader.vector(), model.network.dim("output"), prior_floor)
    log_change(model.priors, priors)
    write_model(model._replace(priors=priors), model_out, binary)
    logger.info("Modified priors of neural network model and wrote it to %s", model_out)
