"""nnet-compute-prob."""

from typing import TYPE_CHECKING, Any

from nnet.cli.computing import computing_options
from nnet.cli.groups import group
from nnet.cli.program import argument, no_effect, option, program, progress
from nnet.errors import NnetError, located

if TYPE_CHECKING:
    from nnet.training.objectives import Criterion

evaluation_options = group(
    option("batchnorm-test-mode", True, "Normalise with the stored statistics, not those of each minibatch."),
    option("dropout-test-mode", True, "Switch dropout off."),
    computing_options(),
    no_effect("collapse-model"),
)


@program("nnet-compute-prob 1.raw 'ark:nnet-merge-egs --minibatch-size=1:64 ark:valid.egs ark:- |'")
@option("compute-accuracy", True, "Also report how often the best class is the target's.")
@option("compute-per-dim-accuracy", False, "Also report that for each class.")
@evaluation_options
@argument("model-in")
@argument("examples")
def command(**given: Any) -> None:
    """Log a network's average objective and accuracy on examples."""
    from nnet.training.objectives import FRAME_TARGETS

    evaluate(FRAME_TARGETS, **given)


def evaluate(
    criterion: "Criterion",
    model_in: str,
    examples: str,
    batchnorm_test_mode: bool,
    dropout_test_mode: bool,
    use_gpu: str,
    num_threads: int,
    compute_accuracy: bool = False,
    compute_per_dim_accuracy: bool = False,
) -> None:
    from nnet.backends.selection import select_backend
    from nnet.components.scope import Mode
    from nnet.io.tables import read_table
    from nnet.model.files import read_model
    from nnet.training.diagnostics import Evaluator

    network = read_model(model_in).network
    mode = Mode(batch_norm_test_mode=batchnorm_test_mode, dropout_test_mode=dropout_test_mode)
    evaluator = Evaluator(network, select_backend(use_gpu, num_threads), mode, compute_accuracy, criterion)
    for key, example in progress(read_table(examples, criterion.codec), "minibatches"):
        with located(f"{examples}: example '{key}'"):
            evaluator.add(example)
    if not any(score.weight > 0 for score in evaluator.objectives.values()):
        raise NnetError(f"{examples}: there are no frames to evaluate")
    evaluator.log(compute_per_dim_accuracy)
