"""nnet-average."""

import logging

import numpy as np

from nnet.cli.program import argument, no_effect, option, program
from nnet.components.config_line import parse_real
from nnet.errors import NnetError, located
from nnet.io.files import input_name
from nnet.model.arithmetic import add_network
from nnet.model.files import read_model, write_as_named

logger = logging.getLogger(__name__)


@program("nnet-average 1.1.raw 1.2.raw 1.3.raw - | nnet-am-copy --set-raw-nnet=- 1.mdl 2.mdl")
@option("binary", True, "Write in binary form.")
@option("weights", "", "One weight for each model, separated by colons. They are scaled to sum to one.")
@no_effect("num-threads")
@argument("model-in", many=True)
@argument("model-out")
def command(binary: bool, weights: str, model_in: tuple[str, ...], model_out: str) -> None:
    """Average the parameters and statistics of models. All else comes from the first."""
    with located("--weights"):
        shares = _shares(weights, len(model_in))
    model = read_model(model_in[0])
    model.network.scale(shares[0])
    for name, share in zip(model_in[1:], shares[1:], strict=True):
        network = read_model(name).network
        with located(input_name(name)):
            add_network(model.network, network, share)
        del network  # before the next is read
    write_as_named(model, model_out, binary)
    logger.info("Averaged parameters of %d neural nets, and wrote to %s", len(model_in), model_out)


def _shares(text: str, count: int) -> list[float]:
    """In single precision, as Kaldi's are."""
    weights = np.array([parse_real(word) for word in text.split(":") if word] if text else [1 / count] * count, "f4")
    if len(weights) != count:
        raise NnetError(f"there are {len(weights)} weights for {count} models")
    with np.errstate(all="ignore"):
        total = weights.cumsum()[-1]
        shares: list[float] = (weights / total).tolist()
    if not np.isfinite([total, *shares]).all():
        raise NnetError(f"the weights cannot be scaled to sum to one, since their sum is {total:g}")
    if abs(total - 1) > 0.01:
        logger.warning("Normalizing weights to sum to one, sum was %g", total)
    return shares
