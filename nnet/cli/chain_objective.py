"""The options of the chain objective."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nnet.cli.groups import F, group
from nnet.cli.program import no_effect, option, refused

if TYPE_CHECKING:
    from nnet.training.objectives import Criterion

_NO_LWF = "there is no learning-without-forgetting term"


def chain_options_with(leaky_hmm_coefficient: float, xent_regularize: float | None) -> Callable[[F], F]:
    """With these defaults."""
    return group(
        option(
            "leaky-hmm-coefficient",
            leaky_hmm_coefficient,
            "Share of the denominator that starts afresh at each frame.",
            minimum=0,
            maximum=1,
        ),
        option(
            "xent-regularize",
            xent_regularize,
            "Weight of a cross-entropy objective on each output's NAME-xent"
            + (": 0.1 if there is one." if xent_regularize is None else "."),
            type=float,
            minimum=0,
            maximum=1e6,
        ),
        option("l2-regularize", 0.0, "Weight of a penalty on the squares of the outputs.", minimum=0, maximum=1e6),
        option(
            "out-of-range-regularize",
            0.01,
            "The same, for the part of an output beyond 30 or -30.",
            minimum=0,
            maximum=1e6,
        ),
        refused("lwf-scale", 0.0, _NO_LWF),
        refused("lwf-den-scale", 0.0, _NO_LWF),
        no_effect("numerator-graph-threads"),
    )


chain_options: Callable[[Any], Any] = chain_options_with(1e-5, 0.0)
derivative_weights_option = option("apply-deriv-weights", True, "Scale each frame's derivative as its example says.")


def chain_criterion(den_fst: str, given: dict[str, Any]) -> "Criterion":
    """Takes the options that it uses out of `given`."""
    from nnet.training.chain import ChainCriterion, ChainOptions
    from nnet.training.forward_backward import Denominator

    options = ChainOptions(**{name: given.pop(name) for name in ChainOptions._fields if name in given})
    return ChainCriterion(Denominator.read(den_fst), options)
