"""What a run has left in its folder. Nothing is locked or written, so the run may be going on."""

import json
import logging
import math
import os
from typing import NamedTuple

from nnet.errors import NnetError, located
from nnet.io.files import read_lines
from nnet.io.spool import read_with_digest
from nnet.model.files import Model, read_model
from nnet.model.network import Network
from nnet.training.distances import parameters_of
from nnet.training.fit.finishing import network_with
from nnet.training.fit.folder import START, Checkpoint, Command, read_checkpoint
from nnet.training.fit.plot import Metric
from nnet.training.fit.progress import Progress

_log = logging.getLogger(__name__)


class Records(NamedTuple):
    """`model` is the final one, or else that of the checkpoint. A run of an earlier release has no `start`."""

    folder: str
    command: Command
    progress: Progress  # at the checkpoint
    metrics: list[Metric]  # which may be newer
    updated: float  # when the run last wrote anything, in seconds since 1970
    has_given_up: bool
    start: Network | None
    model: Model | None
    model_file: str


def path_in(folder: str, name: str) -> str:
    """Never one that would be taken for a command."""
    return os.path.join("." if folder.startswith("|") else "", folder, name)


def read_records(folder: str, start_rxfilename: str = "") -> Records:
    def existing(*names: str) -> list[str]:
        return [path for name in names if os.path.isfile(path := path_in(folder, name))]

    if not os.path.isdir(folder):
        raise NnetError(f"{folder} is not a folder")
    if not existing("checkpoint.npz"):
        raise NnetError(f"{folder} has no checkpoint.npz, which nnet-fit writes after its first step")
    path = path_in(folder, "checkpoint.npz")
    checkpoint = read_checkpoint(path)
    start = _start(checkpoint, start_rxfilename, existing(START))
    try:
        progress = Progress.from_json(checkpoint.progress)
        finals = existing("final.mdl", "final.raw") if progress.finished else []
        model = read_model(finals[0]) if finals else Model(network_with(start, checkpoint.arrays)) if start else None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise NnetError(f"{path} is damaged, or is not of this model: {error!r}") from None
    if start and model and _shapes(start) != _shapes(model.network):
        raise NnetError(f"the model in {(finals or [path])[0]} has other parameters than the run started with")
    if not start:
        _log.warning("%s has no %s, so some of the page is missing. Give the run's MODEL as --model.", folder, START)
    metrics = _read_metrics(*files) if (files := existing("metrics.jsonl")) else progress.metrics
    updated = max(map(os.path.getmtime, [path, *files]))
    # A run that gives up writes its last good model after its last checkpoint.
    has_given_up = not progress.finished and any(
        os.path.getmtime(own) >= os.path.getmtime(path) for own in existing("last-good.mdl", "last-good.raw")
    )
    model_file = os.path.basename((finals or [path])[0])
    return Records(folder, checkpoint.command, progress, metrics, updated, has_given_up, start, model, model_file)


def _start(checkpoint: Checkpoint, rxfilename: str, recorded: list[str]) -> Network | None:
    if not rxfilename:
        return read_model(*recorded).network if recorded else None
    model, digest = read_with_digest(rxfilename, read_model)
    if digest != checkpoint.command.inputs.get("MODEL"):
        raise NnetError(f"--model: {rxfilename} is not the model that this run started from")
    return model.network


def _shapes(network: Network) -> dict[tuple[str, str], tuple[int, ...]]:
    return {key: array.shape for key, array in parameters_of(network).items()}


def _read_metrics(path: str) -> list[Metric]:
    metrics = []
    for number, line in enumerate(read_lines(path), start=1):
        if line.strip():
            with located(f"{path}: line {number}"):
                metrics.append(_parse_metric(line))
    return metrics


def _parse_metric(line: str) -> Metric:
    try:
        metric: Metric = json.loads(line)
        numbers = [metric["step"], metric["epoch"], *([metric["learning_rate"]] if metric["event"] == "train" else [])]
        measures = [value for key in ("objective", "accuracy") for value in metric.get(key, {}).values()]
        numbers += [value for value in measures if value is not None]
        if isinstance(metric["event"], str) and all(map(math.isfinite, numbers)):
            return metric
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        pass
    raise NnetError("this is not a line that nnet-fit writes")
