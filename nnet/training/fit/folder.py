"""The files of a run. Each is replaced whole, so a run may be killed at any moment."""

import fcntl
import json
import logging
import os
import re
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import numpy as np

from nnet.errors import NnetError
from nnet.io.files import open_output
from nnet.training.fit.plot import Metric, plot_metrics

_log = logging.getLogger(__name__)

VERSION = 1
START = "checkpoint-start.raw"  # the network before the first step, for nnet-report
_FORMAT = "nnet-fit checkpoint"
_HEADER = "header.json"
_QUOTED = "quoted "  # no key starts with this
_LEFTOVER = re.compile(
    r"\.(checkpoint\.npz|metrics\.(jsonl|svg)|(checkpoint-start|final|last-good)\.(mdl|raw))\.[0-9a-f]{12}\.tmp"
)


class Command(NamedTuple):
    """All that decides a run's result: the value of each option, and the digest of each input."""

    options: Mapping[str, Any]
    inputs: Mapping[str, str]

    def differences(self, earlier: "Command") -> list[str]:
        """An option that an earlier release did not have is no difference."""
        options, earlier_options = json.loads(json.dumps([self.options, earlier.options]))
        found = [
            f"--{name} was {json.dumps(before)} and is now {json.dumps(options[name])}"
            for name, before in earlier_options.items()
            if options.get(name, before) != before
        ]
        for name in {**earlier.inputs, **self.inputs}:
            if (before := earlier.inputs.get(name)) != (now := self.inputs.get(name)):
                found.append(f"{name} {'has other content' if before and now else 'is new' if now else 'is missing'}")
        return found


class Checkpoint(NamedTuple):
    command: Command
    progress: dict[str, Any]
    arrays: dict[str, np.ndarray[Any, Any]]


class RunFolder:
    """Only one process at a time can have it open."""

    def __init__(self, path: str) -> None:
        self.path, self.checkpoint_path = path, os.path.join(path, "checkpoint.npz")
        self.scratch = self._open(path)

    def _open(self, path: str) -> str:
        """Gives the folder for temporary copies of the data."""
        try:
            os.makedirs(path, exist_ok=True)
            self._lock = os.open(self.file(".lock"), os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise NnetError(f"cannot use {path} as the run's folder: {error.strerror}") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise NnetError(f"another run is using {path}") from None
        except OSError as error:
            _log.warning("Cannot lock %s (%s), so start no second run in it.", path, error.strerror)
        for name in filter(_LEFTOVER.fullmatch, os.listdir(path)):
            os.unlink(self.file(name))
        return path

    def close(self) -> None:
        os.close(self._lock)

    def file(self, name: str) -> str:
        """Never one that would be taken for a command."""
        return os.path.join("." if self.path.startswith("|") else "", self.path, name)

    def resume(self, command: Command) -> Checkpoint | None:
        """None if no run has begun here."""
        if not os.path.exists(self.checkpoint_path):
            for name in ("final.mdl", "final.raw", "metrics.jsonl"):
                if os.path.lexists(self.file(name)):
                    raise NnetError(f"{self.path} has a {name} but no checkpoint; give another folder, or remove it")
            return None
        checkpoint = read_checkpoint(self.checkpoint_path)
        if differences := command.differences(checkpoint.command):
            raise NnetError(f"{self.path} holds a different run: {'; '.join(differences)}. Give another folder")
        return checkpoint

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        header = {
            "format": _FORMAT,
            "version": VERSION,
            **checkpoint.command._asdict(),
            "progress": checkpoint.progress,
        }
        with open_output(self.file("checkpoint.npz"), durable=True) as stream, zipfile.ZipFile(stream, "w") as archive:
            archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header))
            for key, array in checkpoint.arrays.items():
                with archive.open(zipfile.ZipInfo(_member_name(key)), "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)

    def write_metrics(self, metrics: Sequence[Metric]) -> None:
        lines = "".join(json.dumps(metric) + "\n" for metric in metrics)
        for name, text in (("metrics.jsonl", lines), ("metrics.svg", plot_metrics(metrics))):
            with open_output(self.file(name)) as stream:
                stream.write(text.encode())


class UnseenFolder(RunFolder):
    """For a rank that does not lead. It knows the names of the files, and needs no access to them."""

    def _open(self, path: str) -> str:
        return tempfile.gettempdir()

    def close(self) -> None:
        """It holds no lock."""


def _member_name(key: str) -> str:
    """A component's name may have any bytes, but a zip file's names are UTF-8 with no zero byte."""
    return (key if key.isprintable() else _QUOTED + quote(key, ":", errors="surrogateescape")) + ".npy"


def _key_of(member_name: str) -> str:
    key = member_name.removesuffix(".npy")
    return unquote(key.removeprefix(_QUOTED), errors="surrogateescape") if key.startswith(_QUOTED) else key


def read_checkpoint(path: str) -> Checkpoint:
    try:
        with zipfile.ZipFile(path) as archive:
            header = json.loads(archive.read(_HEADER))
            if header["format"] != _FORMAT:
                raise ValueError("it is another kind of file")
            if header["version"] > VERSION:
                raise NnetError(f"{path} has format version {header['version']}, and needs a later release")
            arrays = {}
            for name in archive.namelist():
                if name.endswith(".npy"):
                    with archive.open(name) as member:
                        arrays[_key_of(name)] = np.lib.format.read_array(member, allow_pickle=False)
            return Checkpoint(Command(header["options"], header["inputs"]), header["progress"], arrays)
    except (zipfile.BadZipFile, EOFError, KeyError, NotImplementedError, OSError, TypeError, ValueError) as error:
        raise NnetError(f"{path} is damaged: {error}") from None
