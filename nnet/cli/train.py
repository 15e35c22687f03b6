"""nnet-train."""

import logging
from typing import Any

from nnet.cli.computing import computing_options
from nnet.cli.groups import group
from nnet.cli.program import argument, no_effect, option, program, progress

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
    train(**given)


def train(
    model_in: str, examples: str, model_out: str, binary: bool, use_gpu: str, num_threads: int, **options: Any
) -> None:
    from nnet.api.model import load
    from nnet.io.files import check_output_folder

    check_output_folder(model_out)
    model = load(model_in, use_gpu=use_gpu, num_threads=num_threads)
    model.train(examples, progress=lambda minibatches: progress(minibatches, "minibatches"), **options)
    model.save(model_out, binary=binary)
    _log.info("Wrote model to %s", model_out)
