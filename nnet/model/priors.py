"""The priors of a .mdl, which turn the network's posteriors into scaled likelihoods."""

import logging

import numpy as np

from nnet.components.fields import Array
from nnet.errors import NnetError

logger = logging.getLogger(__name__)


def single_precision_sum(values: Array) -> np.float32:
    """Rounded as Kaldi's sum is, which is a BLAS dot product with a strided vector of ones."""
    return np.float32(np.vecdot(values, np.ones(2 * len(values), np.float32)[::2]))


def priors_from_counts(counts: Array, num_pdfs: int, floor: float) -> Array:
    if len(counts) != num_pdfs:
        raise NnetError(f"there are {len(counts)} counts, but the model has {num_pdfs} pdfs")
    with np.errstate(all="ignore"):
        priors: Array = counts * np.float32(1 / np.float64(single_precision_sum(counts)))
    if (counts < 0).any() or not np.isfinite(priors).all() or not priors.any():
        raise NnetError("the counts must be finite and not negative, with a positive sum")
    if floored := np.count_nonzero(priors < floor):
        logger.warning("Raised the priors of %d pdfs to the floor of %g.", floored, floor)
    return np.maximum(priors, np.float32(floor))


def log_change(old: Array | None, new: Array) -> None:
    """In Kaldi's words."""
    if old is None or len(old) != len(new):
        logger.info("Model did not previously have priors attached.")
        return
    pdf = int(np.abs(new - old).argmax())
    logger.info("Adjusting priors: largest absolute difference was for pdf %d, %g -> %g", pdf, old[pdf], new[pdf])
    with np.errstate(all="ignore"):
        before, after = (priors[old > 0] / priors.sum(dtype=np.float64) for priors in (old, new))
        logger.info("Adjusting priors: K-L divergence from old to new is %g", before @ np.log(before / after))
