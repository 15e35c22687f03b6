"""nnet-compute-prob."""

from nnet.cli.computing import computing_options
from nnet.cli.program import argument, no_effect, option, program, progress
from nnet.errors import NnetError, located


@program("nnet-compute-prob 1.raw 'ark:nnet-merge-egs --minibatch-size=1:64 ark:valid.egs ark:- |'")
@option("batchnorm-test-mode", True, "Normalise with the stored statistics, not those of each minibatch.")
@option("dropout-test-mode", True, "Switch dropout off.")
@option("compute-accuracy", True, "Also report how often the best class is the target's.")
@option("compute-per-dim-accuracy", False, "Also report that for each class.")
@computing_options()
@no_effect("collapse-model")
@argument("model-in")
@argument("examples")
def command(
    model_in: str,
    examples: str,
    batchnorm_test_mode: bool,
    dropout_test_mode: bool,
    compute_accuracy: bool,
    compute_per_dim_accuracy: bool,
    use_gpu: str,
    num_threads: int,
) -> None:
    """Log a network's average objective and accuracy on examples."""
    from nnet.backends.selection import select_backend
    from nnet.components.scope import Mode
    from nnet.data.examples import EXAMPLE
    from nnet.io.tables import read_table
    from nnet.model.files import read_model
    from nnet.training.diagnostics import Evaluator

    network = read_model(model_in).network
    mode = Mode(batch_norm_test_mode=batchnorm_test_mode, dropout_test_mode=dropout_test_mode)
    evaluator = Evaluator(network, select_backend(use_gpu, num_threads), mode, compute_accuracy)
    for key, example in progress(read_table(examples, EXAMPLE), "minibatches"):
        with located(f"{examples}: example '{key}'"):
            evaluator.add(example)
    if not any(score.weight > 0 for score in evaluator.objectives.values()):
        raise NnetError(f"{examples}: there are no frames to evaluate")
    evaluator.log(compute_per_dim_accuracy)
