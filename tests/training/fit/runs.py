"""Small runs of nnet-fit, and ways to stop them."""

import json
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from nnet.cli.main import run
from nnet.data.examples import Example
from nnet.model.files import write_network
from nnet.training.fit.resumable import ResumableTrainer
from tests.random_data import network_of, random_example, write_examples

FIXTURES = Path(__file__).parents[2] / "fixtures" / "fit"
FIXTURE_FLAGS = ("--num-epochs=3", "--minibatch-size=4", "--momentum=0.5", "--dropout-schedule=0,0.2,0.1")

CONFIG = """
input-node name=input dim=3
component name=low.affine type=LinearComponent input-dim=6 output-dim=5 orthonormal-constraint=-1 l2-regularize=0.01
component name=low.tanh type=TanhComponent dim=5 self-repair-scale=0.001
component name=low.norm type=BatchNormComponent dim=5
component name=low.dropout type=GeneralDropoutComponent dim=5 dropout-proportion=0 continuous=true
component name=top type=NaturalGradientAffineComponent input-dim=5 output-dim=2 learning-rate-factor=2
component name=softmax type=LogSoftmaxComponent dim=2
component-node name=low.affine component=low.affine input=Append(Offset(input, -1), input)
component-node name=low.tanh component=low.tanh input=low.affine
component-node name=low.norm component=low.norm input=low.tanh
component-node name=low.dropout component=low.dropout input=low.norm
component-node name=top component=top input=low.dropout
component-node name=softmax component=softmax input=top
output-node name=output input=softmax
"""


def examples_for(network, count=22, seed=0, lengths=(4,)):
    random = np.random.default_rng(seed)
    return [random_example(network, random, 1, range(lengths[number % len(lengths)])) for number in range(count)]


def write_inputs(folder, config=CONFIG, spoil=None, **sizes):
    """A model and its examples. `spoil` has a factor for the inputs of some examples, by number."""
    network = network_of(config)
    write_network(network, str(folder / "0.raw"))
    examples = examples_for(network, **sizes)
    for number, factor in (spoil or {}).items():
        first, *others = examples[number].io
        examples[number] = Example([replace(first, features=first.features * np.float32(factor)), *others])
    return folder / "0.raw", write_examples(folder / "egs", examples)


def metrics_of(folder, event):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["event"] == event]


def results_of(folder):
    return {path.name: path.read_bytes() for pattern in ("final.*", "metrics.*") for path in folder.glob(pattern)}


@contextmanager
def before_each_step(act):
    """Calls `act(trainer, number)`."""
    take_step = ResumableTrainer.take_step

    def watched(trainer, number, *rest):
        act(trainer, number)
        return take_step(trainer, number, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ResumableTrainer, "take_step", watched)
        yield


def interrupt(step, *arguments):
    """Run nnet-fit until this many steps are done."""

    def stop(_trainer, number):
        if number >= step:
            raise KeyboardInterrupt

    with before_each_step(stop):
        assert run(["fit", *map(str, arguments)]) < 0
