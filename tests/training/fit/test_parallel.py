"""Rounds and averaging, with ranks that are threads."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from nnet.backends.cuda.backend import CudaBackend
from nnet.data.examples import EXAMPLE
from nnet.data.merging import SizeRule
from nnet.data.store import ExampleStore
from nnet.data.stored_epochs import StoredEpochs
from nnet.model.files import read_model
from nnet.tensor.program import Buffer
from nnet.training.fit.folder import Command, RunFolder, UnseenFolder
from nnet.training.fit.parallel import Averager, plan_rounds, tuning_for
from nnet.training.fit.resumable import ResumableTrainer
from nnet.training.fit.run import FitOptions, Run, Task
from nnet.training.trainer import TrainingOptions
from tests.backends.cuda.emulation import EmulatedDevice
from tests.backends.threads import on_threads
from tests.every_backend import make_backend
from tests.random_data import network_of, parameters_of, relative_error
from tests.training.fit.runs import examples_for, metrics_of, write_inputs
from tests.training.fit.test_divergence import QUADRATIC, UNBOUNDED


def fit(folder, inputs, ranks, backend="reference", size=2, shuffle=False, **options):
    def work(team):
        store = ExampleStore([inputs[1]], EXAMPLE, str(folder.parent))
        with (
            closing(StoredEpochs("egs", store, SizeRule(str(size)), (), shuffle, shifts=False)) as data,
            closing((RunFolder if team.leads else UnseenFolder)(str(folder))) as own,
        ):
            task = Task(read_model(str(inputs[0])), data, options=FitOptions(**{"num_epochs": 1, **options}))
            Run(task, Command({}, {}), own, backends[team.rank], team).complete()

    backends = [make_backend(backend) for _ in range(ranks)]
    on_threads(ranks, work)
    return parameters_of(folder / "final.raw") - parameters_of(inputs[0])


@pytest.mark.parametrize("seed", range(20))
def test_each_minibatch_goes_to_one_rank_and_the_loads_are_even(seed):
    random = np.random.default_rng(seed)
    costs, ranks = random.integers(1, 100, random.integers(1, 60)).tolist(), int(random.integers(1, 7))
    start, length = int(random.integers(len(costs))), ranks * int(random.integers(1, 5))
    plans = [plan_rounds(costs, start, length, SimpleNamespace(rank=rank, size=ranks)) for rank in range(ranks)]
    assert [number for turn in plans[0] for number in turn.numbers] == list(range(start, len(costs)))
    for turns in zip(*plans, strict=True):
        numbers, loads = turns[0].numbers, [sum(costs[number] for number in turn.share) for turn in turns]
        assert sorted(number for turn in turns for number in turn.share) == list(numbers)
        assert numbers.stop % length == 0 or numbers.stop == len(costs)
        assert max(loads) - min(loads) <= max(costs[number] for number in numbers)
        assert {turn.workers for turn in turns} == {sum(turn.counts for turn in turns)}


@pytest.mark.parametrize(("ranks", "interval"), [(2, 1), (3, 2), (5, 4), (13, 1)])
def test_at_a_small_rate_each_minibatch_has_the_effect_that_it_has_on_one_rank(tmp_path, ranks, interval):
    """With a short last round, and with more ranks than minibatches."""
    inputs, options = write_inputs(tmp_path, QUADRATIC), {"initial_learning_rate": 1e-4, "num_averaged_models": 1}
    alone = fit(tmp_path / "alone", inputs, 1, **options)
    assert relative_error(fit(tmp_path / "team", inputs, ranks, averaging_interval=interval, **options), alone) < 0.01
    assert metrics_of(tmp_path / "team", "epoch")[0]["frames"] == {"output": 22 * 4}


@pytest.mark.parametrize("limit", [0.001, 1000.0])
def test_a_tuned_step_is_one_with_those_settings(limit):
    config = QUADRATIC.replace("output-dim=2", "output-dim=2 l2-regularize=0.5")
    (example,), changes = examples_for(network_of(config), 1), []
    plain = TrainingOptions(max_param_change=limit * 0.5**0.5, l2_regularize_factor=0.25)
    for options, settings in ((TrainingOptions(limit), (0.01, {}, tuning_for(4, 0))), (plain, (0.04, {}))):
        trainer = ResumableTrainer(network_of(config), make_backend("reference", np.float64), options)
        before = trainer.model_arrays()
        trainer.take_step(0, example, *settings)
        changes.append(np.concatenate([(own - before[key]).ravel() for key, own in trainer.model_arrays().items()]))
    assert relative_error(*changes) < 1e-6
    assert tuning_for(4, 0.5) == (4, 0.25, 1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("config", "spoil"),
    [
        (UNBOUNDED, {0: np.nan, 9: np.nan, 11: np.inf}),
        (UNBOUNDED, dict.fromkeys([2, 9, 21], 1e22)),
        (QUADRATIC, dict.fromkeys([9, 11, 13], 1e10)),
    ],
    ids=["data", "statistics", "objective"],
)
def test_steps_that_diverge_on_any_rank_are_skipped(tmp_path, config, spoil):
    inputs = write_inputs(tmp_path, config, spoil)
    alone, team = (fit(tmp_path / str(ranks), inputs, ranks, averaging_interval=2) for ranks in (1, 2))
    assert np.abs(team).max() < 2 * np.abs(alone).max()
    assert [line["step"] for line in metrics_of(tmp_path / "2", "skip")] == [number // 2 + 1 for number in spoil]
    assert metrics_of(tmp_path / "2", "epoch")[0]["frames"] == metrics_of(tmp_path / "1", "epoch")[0]["frames"]


def test_a_run_on_cards_agrees_with_the_reference(tmp_path):
    inputs = write_inputs(tmp_path, QUADRATIC, count=8)
    assert relative_error(*(fit(tmp_path / name, inputs, 2, name) for name in ("cuda-emulated", "reference"))) < 1e-3


@pytest.mark.parametrize("obstacle", [None, "no NCCL", "one card", "a rank on the CPU"])
def test_cards_average_without_the_host_if_all_can(caplog, obstacle):
    devices = [EmulatedDevice(), EmulatedDevice()]
    if obstacle in ("no NCCL", "one card"):
        devices[1].place = devices[0].place if obstacle == "one card" else lambda: ""
    backends = [CudaBackend(own) for own in devices]
    if obstacle == "a rank on the CPU":
        backends[1] = make_backend("cpu")
    values = np.random.default_rng(0).normal(size=(2, 4, 3))

    def work(team):
        backend, own = backends[team.rank], values[team.rank]
        variables = [Buffer.holding("weights", own[:3]), Buffer.holding("bias", own[3])]
        averager = Averager(variables, backend, team)
        averager.offer(0.5)
        averager.average()
        assert (devices[0].counts["download"] == 0) == (obstacle is None) or not team.leads
        return np.vstack([backend.read(variable) for variable in variables])

    np.testing.assert_allclose(on_threads(2, work), [values.mean(0)] * 2, atol=1e-6)
    assert ("averaged in host memory" in caplog.text) == bool(obstacle)
    assert devices[0].counts["sum"] == (obstacle is None)
