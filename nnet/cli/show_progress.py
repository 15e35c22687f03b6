"""nnet-show-progress."""

import logging
from typing import Any

from nnet.cli.computing import computing_options
from nnet.cli.program import argument, option, program
from nnet.errors import located
from nnet.io.files import input_name
from nnet.model.arithmetic import check_alike
from nnet.model.files import read_model
from nnet.training.progress import log_objective_change, log_parameter_change

logger = logging.getLogger(__name__)


@program("nnet-show-progress 1.mdl 2.mdl", "nnet-show-progress 1.raw 2.raw 'ark:nnet-merge-egs ark:valid.egs ark:- |'")
@option("num-segments", 1, "Points between the two models at which the gradient is taken.", minimum=1)
@option("compute-accuracy", True, "Also report how often the best class is the target's.")
@option("compute-per-dim-accuracy", False, "Also report that for each class.")
@computing_options(trains=True)
@argument("old-model-in")
@argument("new-model-in")
@argument("examples", optional=True)
def command(
    old_model_in: str,
    new_model_in: str,
    examples: str | None,
    num_segments: int,
    compute_accuracy: bool,
    compute_per_dim_accuracy: bool,
    use_gpu: str,
    num_threads: int,
    verbose: int,
    **derivative_times: Any,
) -> None:
    """Log how far each component's parameters moved and, given examples, what that did to the objective.

    --verbose=1 also describes the difference as nnet-info would, and --verbose=2 adds its singular values.
    """
    old, new = read_model(old_model_in).network, read_model(new_model_in).network
    if old.num_parameters != new.num_parameters:  # recipes add layers between iterations
        logger.warning("Parameter-dim mismatch, cannot show progress.")
        return
    with located(input_name(new_model_in)):
        check_alike(old, new)
    if examples and not old.is_simple:
        logger.warning("The examples are not used, since the network does not simply map 'input' to 'output'.")
    elif examples:
        from nnet.backends.selection import select_backend
        from nnet.training.example_set import ExampleSet
        from nnet.training.trainer import TrainingOptions

        held = ExampleSet(examples, select_backend(use_gpu, num_threads))
        options = TrainingOptions(**derivative_times)
        log_objective_change(old, new, held, options, num_segments, compute_accuracy, compute_per_dim_accuracy)
    log_parameter_change(old, new, singular_values=verbose >= 2)
