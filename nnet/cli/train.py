"""nnet-train."""

import logging
from typing import TYPE_CHECKING, Any

from nnet.cli.computing import computing_options
from nnet.cli.groups import group
from nnet.cli.program import argument, no_effect, option, program, progress
from nnet.errors import NnetError, located

if TYPE_CHECKING:
    from nnet.training.objectives import Criterion

_log = logging.getLogger(__name__)

training_options = group(
    option("binary", True, "Write the model in binary form."),
    option("srand", 0, "Seed for dropout, self-repair and the orthonormal constraint."),
    option("max-param-change", 2.0, "Limit on the norm of one minibatch's change; 0 for none.", minimum=0),
    option("momentum", 0.0, "Momentum. The effective learning rate stays the same.", minimum=0, maximum=0.999999),
    option("l2-regularize-factor", 1.0, "Factor on each component's l2-regularize.", minimum=0),
    option("backstitch-training-scale", 0.0, "Size of the backward step of backstitch; 0 for none.", minimum=0),
    option("backstitch-training-interval", 1, "Use backstitch on one in this many minibatches.", minimum=1),
    option("batchnorm-stats-scale", 0.8, "Factor on batch-norm statistics after each minibatch.", minimum=0, maximum=1),
    option("store-component-stats", True, "Gather the statistics of batch norm and of nonlinearities."),
    option("zero-component-stats", True, "Clear those statistics first."),
    option("print-interval", 100, "Minibatches between reports of the objective.", minimum=1),
    computing_options(trains=True),
    no_effect("read-cache", "write-cache", "binary-write-cache"),
)


@program("nnet-train 0.raw 'ark:nnet-merge-egs --minibatch-size=64 ark:train.egs ark:- |' 1.raw")
@training_options
@argument("model-in")
@argument("examples")
@argument("model-out")
def command(**given: Any) -> None:
    """Train a network on minibatches, such as nnet-merge-egs makes, and write it as a raw model, or as a .mdl."""
    from nnet.training.objectives import FRAME_TARGETS

    train(FRAME_TARGETS, **given)


def train(
    criterion: "Criterion",
    model_in: str,
    examples: str,
    model_out: str,
    binary: bool,
    print_interval: int,
    use_gpu: str,
    num_threads: int,
    **options: Any,
) -> None:
    from nnet.backends.selection import select_backend
    from nnet.io.files import check_output_folder
    from nnet.io.tables import read_table
    from nnet.model.files import read_model, write_as_named
    from nnet.training.report import TrainingReport
    from nnet.training.trainer import Trainer, TrainingOptions

    check_output_folder(model_out)
    model = read_model(model_in)
    trainer = Trainer(model.network, select_backend(use_gpu, num_threads), TrainingOptions(**options), criterion)
    report = TrainingReport(print_interval)
    for key, example in progress(read_table(examples, criterion.codec), "minibatches"):
        with located(f"{examples}: example '{key}'"):
            report.add(trainer.train(example))
    if not any(score.weight for score in report.totals.values()):
        raise NnetError(f"{examples}: there are no frames to train on")
    report.finish()
    trainer.save()
    write_as_named(model, model_out, binary)
    _log.info("Wrote model to %s", model_out)
