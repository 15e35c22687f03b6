"""The options of the chain objective."""

from typing import TYPE_CHECKING, Any

from nnet.cli.groups import group
from nnet.cli.program import no_effect, option, refused

if TYPE_CHECKING:
    from nnet.training.objectives import Criterion

_NO_LWF = "there is no learning-without-forgetting term"

chain_options = group(
    option(
        "leaky-hmm-coefficient",
        1e-5,
        "Share of the denominator that starts afresh at each frame.",
        minimum=0,
        maximum=1,
    ),
    option(
        "xent-regularize",
        0.0,
        "Weight of a cross-entropy objective on each output's NAME-xent.",
        minimum=0,
        maximum=1e6,
    ),
    option("l2-regularize", 0.0, "Weight of a penalty on the squares of the outputs.", minimum=0, maximum=1e6),
    option(
        "out-of-range-regularize", 0.01, "The same, for the part of an output beyond 30 or -30.", minimum=0, maximum=1e6
    ),
    refused("lwf-scale", 0.0, _NO_LWF),
    refused("lwf-den-scale", 0.0, _NO_LWF),
    no_effect("numerator-graph-threads"),
)
derivative_weights_option = option("apply-deriv-weights", True, "Scale each frame's derivative as its example says.")


def chain_criterion(den_fst: str, given: dict[str, Any]) -> "Criterion":
    """Takes the options that it uses out of `given`."""
    from nnet.training.chain import ChainCriterion, ChainOptions
    from nnet.training.forward_backward import Denominator

    options = ChainOptions(**{name: given.pop(name) for name in ChainOptions._fields if name in given})
    return ChainCriterion(Denominator.read(den_fst), options)
