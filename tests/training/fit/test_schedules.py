"""Schedules, and the plot."""

from xml.etree import ElementTree

import numpy as np
import pytest

from nnet.backends.reference import ReferenceBackend
from nnet.errors import NnetError
from nnet.training.fit.plot import plot_metrics
from nnet.training.fit.resumable import ResumableTrainer
from nnet.training.fit.schedules import DropoutSchedule, learning_rate
from nnet.training.trainer import TrainingOptions
from tests.random_data import network_of
from tests.training.fit.runs import CONFIG, examples_for

DROPOUT = "type=GeneralDropoutComponent dim=5 dropout-proportion=0 continuous=true"
TWO_DROPOUTS = network_of(f"{CONFIG}component name=lstm1.mask type=DropoutMaskComponent output-dim=3").components


def test_learning_rates():
    assert [learning_rate(0.1, 0.001, 0, step, 3) for step in range(3)] == pytest.approx([0.1, 0.01, 0.001])
    assert [learning_rate(1, 1, 0.5, step, 8) for step in range(5)] == [0.25, 0.5, 0.75, 1, 1]


@pytest.mark.parametrize(
    ("text", "done", "expected"),
    [
        ("0,0@0.2,0.5@0.5,0", 0.35, [0.25, 0.25]),
        ("0.1,0.5,0.3", 0.75, [0.4, 0.4]),
        ("0,0.2@0.5,0.4@0.5,0.4", 0.5, [0.4, 0.4]),
        ("*=0,0.5,0  lstm*=0,0.3@0.75,0", 0.5, [0.5, 0.2]),
        ("low=0.1,0.3", 1, [0.3]),
    ],
)
def test_dropout_schedules(text, done, expected):
    assert list(DropoutSchedule(text, TWO_DROPOUTS).proportions(done).values()) == pytest.approx(expected)


@pytest.mark.parametrize("text", ["0.1", "0,x", "0,2", "0,nan", "0,0.1@0.6,0.2,0", "0@0.1,0", "0,1@2,0", "top=0,0"])
def test_bad_dropout_schedules(text):
    with pytest.raises(NnetError, match="--dropout-schedule"):
        DropoutSchedule(text, TWO_DROPOUTS)


@pytest.mark.parametrize(
    "kind",
    [
        "DropoutComponent dim=5",
        "GeneralDropoutComponent dim=5",
        "GeneralDropoutComponent dim=5 continuous=true",
        "DropoutMaskComponent output-dim=5",
        "DropoutMaskComponent output-dim=5 test-mode=true",
    ],
)
@pytest.mark.parametrize("proportion", [0, 0.25])
def test_a_scheduled_proportion_acts_like_a_fixed_one(kind, proportion):
    results = []
    for fixed, scheduled in ((proportion, {}), (0.5, {"low.dropout": proportion})):
        config = CONFIG.replace(DROPOUT, f"type={kind} dropout-proportion={fixed}")
        network = network_of(config.replace("input=low.dropout", "input=Sum(low.dropout, low.norm)"))
        network.components["low.dropout"].is_scheduled = bool(scheduled)
        trainer = ResumableTrainer(network, ReferenceBackend(), TrainingOptions())
        (outcome,) = trainer.take_step(0, examples_for(network, 1, lengths=[12])[0], 1, scheduled)
        results.append(outcome.scores["output"].total)
    assert results[0] == pytest.approx(results[1], rel=1e-5)


@pytest.mark.parametrize("values", [[], [0.0], [-1.0, -1.0], [None, -3e30, -2.0], list(-1 / np.arange(1, 4000))])
def test_the_plot_is_well_formed(values):
    metrics = [
        {"event": "train", "epoch": (number + 1) / 7, "learning_rate": 0.001, "objective": {"<a>": value}}
        for number, value in enumerate(values)
    ]
    picture = plot_metrics(metrics)
    texts = [element.text for element in ElementTree.fromstring(picture).findall(".//{*}text")]
    assert ("objective of '<a>'" in texts) == bool(values)
    assert "nan" not in picture
    assert len(picture) < 100_000
