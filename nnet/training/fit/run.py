"""The loop of a run.

Since a step is a function of the state and the step's number, a diverging step needs no precaution: the run goes back
to its last snapshot, comes up to that step again with a snapshot after each, and leaves it out.

Ranks go back together, a round at a time. All keep the same progress, and so take the same decisions. For one rank, a
round is one step.
"""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple, NoReturn

from nnet.backends.base import Backend
from nnet.backends.team import ALONE, Team
from nnet.compiler.state import NetworkState
from nnet.components.dropout import RandomComponent
from nnet.components.scope import TEST_MODE, Mode
from nnet.data.epochs import Epochs, Minibatch
from nnet.errors import NnetError
from nnet.model.files import Model, check_acoustic, write_model, write_network
from nnet.model.frames import plan_frames
from nnet.training.distances import distances, parameters_of
from nnet.training.fit import finishing, parallel
from nnet.training.fit.folder import START, Checkpoint, Command, RunFolder
from nnet.training.fit.freezing import freeze
from nnet.training.fit.probe import Probe
from nnet.training.fit.progress import Progress, Scores, averages, describe, rounded
from nnet.training.fit.resumable import PARAMETER, Arrays, ResumableTrainer, check_trainable, of_kind
from nnet.training.fit.schedules import DropoutSchedule, learning_rate
from nnet.training.minibatch import Layout, NotFiniteError, check_dims
from nnet.training.objectives import FRAME_TARGETS, Criterion, is_quadratic
from nnet.training.trainer import TrainingOptions

_log = logging.getLogger(__name__)

_STEPS_BETWEEN_SNAPSHOTS = 100
_SNAPSHOTS_BETWEEN_FORGETTING = 10  # about as many steps as one of Kaldi's jobs takes
_SECONDS_BETWEEN_PLOTS = 5
_MOST_SKIPS, _SKIP_WINDOW = 10, 20
# Sizes of the objective, relative to the first step's, beyond which a model is not good, and a step has diverged.
_POOR_RATIO, _DIVERGED_RATIO = 2, 1e6
_LEAST_REFRESHING_STEPS, _MOST_REFRESHING_STEPS, _REFRESHING_SHARE = 20, 1000, 0.02


class FitOptions(NamedTuple):
    """Each is the flag of `nnet-fit` with the same name."""

    num_epochs: int = 10
    initial_learning_rate: float = 0.001
    final_learning_rate: float = 0.0001
    warmup_fraction: float = 0.0
    dropout_schedule: str = ""
    freeze: str = ""
    num_averaged_models: int = 10
    adjust_priors: bool = True
    print_interval: int = 100
    binary: bool = True
    checkpoint_interval: float = 180.0
    averaging_interval: int = 4


class Task(NamedTuple):
    """What to train, on what, and how."""

    model: Model
    data: Epochs
    validation: Epochs | None = None
    criterion: Criterion = FRAME_TARGETS
    options: FitOptions = FitOptions()
    training: TrainingOptions = TrainingOptions()


class Status(NamedTuple):
    """After a step. The scores are that step's, and empty if it was skipped."""

    step: int
    steps: int
    epoch: int  # from 1
    scores: Scores


class _Snapshot(NamedTuple):
    progress: Progress
    arrays: Arrays


class _Attempt(NamedTuple):
    """At a step."""

    number: int
    scores: Scores
    trouble: str = ""  # why it diverged
    origin: str = ""  # of its minibatch, if it is to be skipped


class Run:
    """The task's model is left as it is. `command` must stand for all in the task that can change the result."""

    def __init__(self, task: Task, command: Command, folder: RunFolder, backend: Backend, team: Team = ALONE) -> None:
        self._team = team
        self._task, self._command, self._folder, self._backend = task, command, folder, backend
        self._options = options = task.options
        self._per_epoch, self._seed = len(task.data), task.training.srand
        self._steps = self._per_epoch * options.num_epochs
        self._extension = "raw" if task.model.transition_model is None else "mdl"
        self.final_path = folder.file(f"final.{self._extension}")
        self._round_steps = options.averaging_interval * team.size if team.size > 1 else 1
        parallel.check_same_command(command, team)
        checkpoint = parallel.distribute_checkpoint(folder.resume(command) if team.leads else None, team)

        self._network = network = deepcopy(task.model.network)
        if task.model.transition_model is not None:
            check_acoustic(network)
        state = NetworkState(network)
        network.set_learning_rate(1.0)  # which leaves each component with its factor
        self._frozen = freeze(state, options.freeze)
        check_trainable(state)
        self._dropout = DropoutSchedule(options.dropout_schedule, state.components)
        for name, component in state.components.items():
            if isinstance(component, RandomComponent):
                component.is_scheduled = name in self._dropout.proportions(0)
        self._trainer = ResumableTrainer(network, backend, task.training, task.criterion)
        self._averager = parallel.Averager(self._trainer.moving_parameters(), backend, team) if team.size > 1 else None
        mode = TEST_MODE._replace(batch_norm_test_mode=task.training.store_component_stats)
        self._validator = Probe(network, backend, mode, task.criterion) if task.validation else None
        self._averaged_steps = finishing.averaged_steps(self._steps, self._per_epoch, options.num_averaged_models)

        self._progress = Progress()
        self._average: Arrays = {}
        if checkpoint:
            try:
                self._restore(_Snapshot(Progress.from_json(checkpoint.progress), checkpoint.arrays))
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise NnetError(f"{folder.checkpoint_path} is damaged: {error!r}") from None
        self._snapshot = self._take_snapshot()
        self._proven: _Snapshot | None = None  # the last from which a step went well
        self._careful_until = 0
        self._has_start = checkpoint is not None and os.path.exists(folder.file(START))
        self._plot_time = self._checkpoint_time = time.monotonic() if checkpoint else -math.inf
        self._start = time.monotonic(), self._progress.step

    def complete(self, on_step: Callable[[Status], None] = lambda _status: None) -> None:
        """Do what is left to do."""
        if self._progress.finished and self._team.gather(os.path.exists(self.final_path))[0]:
            _log.info("This run is already finished: its model is %s", self.final_path)
            return
        self._check_data()
        going_on = f", going on after step {self._progress.step}" * bool(self._progress.step)
        _log.info("Training for %d epochs of %d minibatches%s", self._options.num_epochs, self._per_epoch, going_on)
        if self._averager:
            _log.info("The models of %d ranks are averaged every %d minibatches.", self._team.size, self._round_steps)
        while self._progress.step < self._steps:
            epoch, start = divmod(self._progress.step, self._per_epoch)
            if self._averager and self._progress.first_objective is None:
                # This step is the measure of divergence. All take it, to compile and to start their estimators.
                rounds = [parallel.Round(range(start, start + 1), [start], counts=self._team.leads)]
            else:
                costs = self._task.data.costs(self._seed, epoch)
                rounds = parallel.plan_rounds(costs, start, self._round_steps, self._team)
            numbers = [number for own in rounds for number in own.share]
            with closing(self._task.data.minibatches(self._seed, epoch, numbers)) as minibatches:
                for turn in rounds:
                    if (scores := self._advance(turn, minibatches)) is None:
                        break
                    if self._team.leads:
                        on_step(Status(self._progress.step, self._steps, epoch + 1, scores))
        self._finish()

    def _check_data(self) -> None:
        for data in filter(None, (self._task.data, self._task.validation)):
            for minibatch in data.samples():
                with minibatch.blamed():
                    request = Layout(self._network, minibatch.example).request
                    check_dims(self._network, minibatch.example)
                    plan_frames(self._network, request.inputs, request.outputs)

    def _advance(self, turn: parallel.Round, minibatches: Iterator[Minibatch]) -> Scores | None:
        """One round, and all that is due after it. None if the run has gone back instead."""
        first, count = self._progress.step, turn.numbers.stop
        is_careful, ends_epoch = first < self._careful_until, count == self._per_epoch
        own = list(self._attempt(turn, minibatches, is_careful))
        if self._averager:
            self._averager.offer(turn.counts / turn.workers)
        is_late = time.monotonic() - self._checkpoint_time >= self._options.checkpoint_interval
        reports = self._team.gather((own * turn.counts, is_late))
        if self._averager:
            self._averager.average()
        attempts = sorted(attempt for own, _ in reports for attempt in own)
        is_due = ends_epoch or reports[0][1]
        ends_interval = ends_epoch or count % self._period(self._options.print_interval) == 0
        # Nothing is reported, kept or cleared until the state is known to be finite.
        is_checked = is_careful or is_due or ends_interval or count % self._period(_STEPS_BETWEEN_SNAPSHOTS) == 0
        arrays = self._trainer.snapshot() if is_checked else {}
        if not is_careful and (
            any(attempt.trouble for attempt in attempts)
            or (is_checked and not all(self._team.gather(finishing.all_finite(arrays))))
        ):
            self._restore(self._snapshot)
            self._careful_until = first + len(turn.numbers)
            return None
        progress = self._progress
        for attempt in attempts:
            self._count(attempt)
        if not self._averaged_steps.isdisjoint(range(first + 1, progress.step + 1)):
            progress.averaged += 1
            model = arrays or self._trainer.model_arrays()
            self._average = finishing.with_model_added(self._average, progress.averaged, model)
        if ends_interval:
            self._end_interval(is_logged=not ends_epoch)
        if ends_epoch:
            self._end_epoch(arrays)
        if is_checked:
            self._snapshot = _Snapshot(progress.copy(), arrays | self._average)
        if is_due and progress.first_objective is not None:  # Until a step succeeds, the folder is free for any run.
            self._write_checkpoint(self._snapshot)
        elif ends_interval and time.monotonic() - self._plot_time > _SECONDS_BETWEEN_PLOTS:
            self._write_metrics()
        return attempts[-1].scores

    def _period(self, steps: int) -> int:
        """Whole rounds, in which each rank takes at least so many steps."""
        return -(-steps * self._team.size // self._round_steps) * self._round_steps

    def _attempt(self, turn: parallel.Round, minibatches: Iterator[Minibatch], is_careful: bool) -> Iterator[_Attempt]:
        """This rank's share. With care, a step that diverges is undone. Without, it is the last."""
        before, epoch_start = self._snapshot.arrays, self._progress.step - turn.numbers.start
        period = self._period(_STEPS_BETWEEN_SNAPSHOTS) * _SNAPSHOTS_BETWEEN_FORGETTING
        if self._task.training.zero_component_stats and turn.numbers.start % period == 0:
            self._trainer.forget_statistics()
        for number in (epoch_start + own for own in turn.share):
            scores, trouble = self._try_step(number, minibatch := next(minibatches), turn.workers)
            after = self._trainer.snapshot() if is_careful and not trouble else {}
            if not finishing.all_finite(after):
                trouble = "a parameter or a statistic is no longer finite"
            if not trouble:
                before = after
                yield _Attempt(number, scores)
            elif is_careful:
                self._trainer.restore(before)
                yield _Attempt(number, {}, trouble, minibatch.origin())
            else:
                yield _Attempt(number, {}, trouble)
                return

    def _count(self, attempt: _Attempt) -> None:
        progress = self._progress
        if attempt.trouble:
            self._skip(attempt.origin, attempt.trouble)
        else:
            if not self._exceeds(_size(attempt.scores), _POOR_RATIO):
                self._proven = self._snapshot
            if progress.first_objective is None:
                progress.first_objective = _size(attempt.scores)
        progress.step += 1
        progress.add(attempt.scores)

    def _try_step(self, number: int, minibatch: Minibatch, workers: int) -> tuple[Scores, str]:
        """The scores, and why the step diverged if it did."""
        done = number / max(self._steps - 1, 1)
        dropout, tuning = self._dropout.proportions(done), parallel.tuning_for(workers, done)
        with minibatch.blamed():
            try:
                outcomes = self._trainer.take_step(number, minibatch.example, self._rate(number), dropout, tuning)
            except NotFiniteError as error:
                return {}, str(error).removeprefix("training diverged: ")
        faults = [self._fault(outcome.scores) for outcome in outcomes]
        faults += ["the change of the parameters is not finite" for own in outcomes if not own.overall_factor > 0]
        return outcomes[0].scores, next(filter(None, faults), "")

    def _fault(self, scores: Scores) -> str:
        if any(score.failures or not math.isfinite(score.total) for score in scores.values()):
            return "the objective cannot be computed"
        size = _size(scores)
        return f"the objective has reached a size of {size:g}" if self._exceeds(size, _DIVERGED_RATIO) else ""

    def _exceeds(self, size: float, ratio: float) -> bool:
        return (first := self._progress.first_objective) is not None and size > max(first, 1) * ratio

    def _rate(self, step: int) -> float:
        options = self._options
        rates = options.initial_learning_rate, options.final_learning_rate
        return learning_rate(*rates, options.warmup_fraction, step, self._steps)

    def _skip(self, origin: str, trouble: str) -> None:
        step, skipped = self._progress.step + 1, self._progress.skipped
        skipped.append(step)
        self._record("skip", step, reason=trouble)
        _log.warning("Skipped step %d, since %s. Its minibatch has %s.", step, trouble, origin)
        recent = [own for own in skipped[-_MOST_SKIPS:] if own > step - _SKIP_WINDOW]
        if len(recent) == _MOST_SKIPS or len(skipped) == self._steps:
            self._give_up(
                f"{len(recent)} of the steps from {recent[0]} to {step} were skipped, the last since {trouble}"
            )

    def _give_up(self, reason: str) -> NoReturn:
        path = self._folder.file(f"last-good.{self._extension}")
        if self._proven or not os.path.exists(path):
            self._write_model(self._model_with((self._proven or self._snapshot).arrays), path)
        self._write_metrics()
        epoch = min(self._progress.step // self._per_epoch + 1, self._options.num_epochs)
        raise NnetError(
            f"training keeps diverging in epoch {epoch}: {reason}. The last good model is {path}. "
            "Try a lower --initial-learning-rate or --max-param-change"
        )

    def _record(self, event: str, step: int, **values: Any) -> dict[str, Any]:
        metric = {"event": event, "step": step, "epoch": round(step / self._per_epoch, 4), **values}
        self._progress.metrics.append(metric)
        return metric

    def _end_interval(self, is_logged: bool) -> None:
        step, scores = self._progress.step, self._progress.interval_scores
        metric = self._record("train", step, learning_rate=rounded(self._rate(step - 1)), **_measures(scores))
        scores.clear()
        if is_logged:
            _log.info("Step %d of %d: %s. %s", step, self._steps, describe(metric), self._time_left())

    def _end_epoch(self, arrays: Arrays) -> None:
        step, scores = self._progress.step, self._progress.epoch_scores
        text = f"training {describe(self._record('epoch', step, **_measures(scores)))}"
        scores.clear()
        start = parameters_of(self._task.model.network)
        moved = distances(start, {key: arrays[":".join((PARAMETER, *key))] for key in start})
        self._progress.distances.append({"step": step, "distances": {key: rounded(own) for key, own in moved.items()}})
        if self._validator:
            text += f"; validation {describe(self._record('valid', step, **self._validate(arrays)))}"
        _log.info("Epoch %d of %d: %s. %s", step // self._per_epoch, self._options.num_epochs, text, self._time_left())

    def _time_left(self) -> str:
        (began, first), step = self._start, self._progress.step
        minutes, seconds = divmod(round((time.monotonic() - began) * (self._steps - step) / (step - first)), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left."

    def _validate(self, arrays: Arrays) -> dict[str, Any]:
        validator, data = self._validator, self._task.validation
        if not (validator and data):
            return {}
        dropout = self._dropout.proportions(self._progress.step / self._steps)
        objectives, accuracies = parallel.validate(validator, arrays, dropout, data, self._team)
        accuracies = {name: own for name, own in accuracies.items() if not is_quadratic(self._network, name)}
        return _measures(objectives) | ({"accuracy": averages(accuracies)} if accuracies else {})

    def _take_snapshot(self) -> _Snapshot:
        return _Snapshot(self._progress.copy(), self._trainer.snapshot() | self._average)

    def _restore(self, snapshot: _Snapshot) -> None:
        self._progress, self._average = snapshot.progress.copy(), of_kind(snapshot.arrays, finishing.AVERAGE)
        self._trainer.restore(snapshot.arrays)

    def _write_checkpoint(self, snapshot: _Snapshot) -> None:
        arrays = parallel.collect_arrays(snapshot.arrays, self._team)
        if self._team.leads:
            if not self._has_start:
                write_network(self._task.model.network, self._folder.file(START))
                self._has_start = True
            self._folder.write_checkpoint(Checkpoint(self._command, vars(snapshot.progress), arrays))
        self._checkpoint_time = time.monotonic()
        self._write_metrics()

    def _write_metrics(self) -> None:
        if self._team.leads and self._progress.first_objective is not None:
            self._folder.write_metrics(self._progress.metrics)
        self._plot_time = time.monotonic()

    def _finish(self) -> None:
        task, progress, last = self._task, self._progress, self._trainer.model_arrays()
        has_priors = self._options.adjust_priors and self._extension == "mdl" and task.criterion is FRAME_TARGETS
        probe = Probe(self._network, self._backend, Mode(store_statistics=True), task.criterion, has_priors)
        count = min(max(int(self._steps * _REFRESHING_SHARE), _LEAST_REFRESHING_STEPS), _MOST_REFRESHING_STEPS)
        sample = partial(task.data.minibatches, self._seed, self._options.num_epochs)
        settings = self._dropout.proportions(1), sample, min(count, self._per_epoch), self._fault
        candidates = {progress.averaged: last | finishing.as_parameters(self._average), 1: last}
        results = parallel.map_shared(
            lambda arrays: finishing.refresh(probe, arrays, *settings), candidates, self._team
        )
        models, best = max(results.items(), key=lambda item: item[1].objective)
        if best.objective == -math.inf:
            self._give_up("the last model has no usable objective")
        if self._exceeds(-best.objective, _POOR_RATIO):
            _log.warning("The model is much worse than at the first step. Try a lower --initial-learning-rate.")
        for number, own in results.items():
            name = f"the average of the last {number} models" if number > 1 else "the last model"
            _log.info(
                "On training data, %s has the objective %g%s", name, own.objective, ", and is kept" * (own is best)
            )

        progress.metrics = [metric for metric in progress.metrics if metric["event"] != "final"]
        metric = self._record("final", progress.step, averaged_models=models, **self._validate(best.arrays))
        if self._validator:
            _log.info("Final model: validation %s.", describe(metric))
        if progress.skipped:
            _log.warning("Skipped %d of %d steps, which diverged.", len(progress.skipped), self._steps)
        self._write_model(finishing.with_priors(self._model_with(best.arrays), best), self.final_path)
        self._write_metrics()
        progress.finished = True
        self._write_checkpoint(self._snapshot._replace(progress=progress))

    def _model_with(self, arrays: Arrays) -> Model:
        """It has the task's own settings, so it can be trained again with nothing frozen."""
        network = finishing.network_with(self._task.model.network, arrays)
        step = min(self._progress.step, self._steps - 1)
        network.set_learning_rate(self._rate(step))
        proportions = self._dropout.proportions(self._progress.step / self._steps)
        for name, component in NetworkState(network).components.items():
            if name in proportions and isinstance(component, RandomComponent):
                component.dropout_proportion = proportions[name]
        originals = self._task.model.network.components
        network.components |= {name: own for name, own in originals.items() if name in self._frozen}
        return self._task.model._replace(network=network)

    def _write_model(self, model: Model, path: str) -> None:
        if self._team.leads:
            write_model(model, path, self._options.binary)
            _log.info("Wrote model to %s", path)


def _size(scores: Scores) -> float:
    return max((abs(score.average) for score in scores.values() if score.weight), default=0.0)


def _measures(scores: Scores) -> dict[str, Any]:
    return {"objective": averages(scores), "frames": {name: round(own.weight, 3) for name, own in scores.items()}}
