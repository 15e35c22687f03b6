"""nnet-combine."""

import logging
from typing import TYPE_CHECKING, Any

from nnet.cli.computing import computing_options
from nnet.cli.groups import group
from nnet.cli.program import argument, option, program

if TYPE_CHECKING:
    from nnet.training.objectives import Criterion

logger = logging.getLogger(__name__)

combination_options = group(
    option("binary", True, "Write in binary form."),
    option("max-objective-evaluations", 30, "With more models than this, several are added at a time.", minimum=1),
    option("batchnorm-test-mode", False, "Evaluate with the stored statistics, not those of each minibatch."),
    option("dropout-test-mode", True, "Evaluate with dropout off."),
    computing_options(),
)


@program("nnet-combine 9.raw 8.raw 7.raw 'ark:nnet-merge-egs --minibatch-size=1:64 ark:combine.egs ark:- |' final.raw")
@combination_options
@argument("model-in", many=True)
@argument("examples")
@argument("model-out")
def command(**given: Any) -> None:
    """Average the first n models, for the n that does best on the examples. Give the latest model first.

    If there is batch norm, the statistics are then counted afresh on the examples.
    """
    from nnet.training.objectives import FRAME_TARGETS

    combine_models(FRAME_TARGETS, **given)


def combine_models(
    criterion: "Criterion",
    model_in: tuple[str, ...],
    examples: str,
    model_out: str,
    binary: bool,
    max_objective_evaluations: int,
    batchnorm_test_mode: bool,
    dropout_test_mode: bool,
    use_gpu: str,
    num_threads: int,
) -> None:
    from nnet.backends.selection import select_backend
    from nnet.components.scope import Mode
    from nnet.io.files import check_output_folder
    from nnet.model.files import read_model, write_as_named
    from nnet.training.combination import combine
    from nnet.training.example_set import ExampleSet

    check_output_folder(model_out)
    model = read_model(model_in[0])
    held = ExampleSet(examples, select_backend(use_gpu, num_threads), criterion)
    logger.info("Read %d examples.", len(held))
    mode = Mode(batch_norm_test_mode=batchnorm_test_mode, dropout_test_mode=dropout_test_mode)
    best = combine(
        model.network,
        model_in[1:],
        lambda name: read_model(name).network,
        held.objective,
        mode,
        max_objective_evaluations,
    )
    write_as_named(model._replace(network=best), model_out, binary)
    logger.info("Finished combining neural nets, wrote model to %s", model_out)
