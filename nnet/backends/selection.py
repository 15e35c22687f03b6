"""Chooses a backend. Each is imported only once it is chosen."""

import logging
import os
import time
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from nnet.backends.base import Backend, DeviceArray
from nnet.backends.team import ALONE, Team
from nnet.errors import NnetError

_SECONDS_BETWEEN_TRIES = 5

_log = logging.getLogger(__name__)


class NoGpuError(NnetError):
    """No GPU can be used; the message says why."""


class GpuBusyError(NoGpuError):
    """There are GPUs, but other processes hold them all."""


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def default_threads(team: Team = ALONE) -> int:
    """This rank's share of the CPUs that it may use, or fewer if OMP_NUM_THREADS says so."""
    available = max(len(usable_cores()) // team.neighbours, 1)
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(available, int(requested) or available) if requested.isdecimal() else available


def select_backend(use_gpu: str = "optional", threads: int | None = None, team: Team = ALONE) -> Backend:
    """`use_gpu` is "yes", "no", "optional" or "wait", as in Kaldi."""
    while use_gpu != "no":
        try:
            return _gpu_backend(team.local_rank)
        except NoGpuError as reason:
            if use_gpu == "optional":
                _log.debug("Using the CPU: %s", reason)
                break
            if use_gpu != "wait" or not isinstance(reason, GpuBusyError):
                raise NoGpuError(f"--use-gpu={use_gpu}, but {reason}") from None
            _log.warning("Will try again in %d seconds: %s", _SECONDS_BETWEEN_TRIES, reason)
            time.sleep(_SECONDS_BETWEEN_TRIES)
    from nnet.backends.cpu.backend import CpuBackend

    return CpuBackend(threads or default_threads(team))


def _gpu_backend(local_rank: int | None) -> Backend:
    if find_spec("cupy") is None:
        raise NoGpuError("CuPy is not installed; install this package's `cuda` extra")
    from nnet.backends.cuda.device.driver import load_driver

    load_driver()  # fails at once on most machines, before the rest of the backend is imported
    from nnet.backends.cuda.backend import open_gpu

    return open_gpu(local_rank)


def backend_of(array: DeviceArray) -> Backend:
    """The backend that computes on a NumPy or CuPy array where it lies."""
    if isinstance(array, np.ndarray):
        return _shared_cpu_backend(array.dtype)
    from nnet.backends.cuda.backend import backend_of_array

    return backend_of_array(array)


@cache
def _shared_cpu_backend(dtype: np.dtype[Any]) -> Backend:
    from nnet.backends.cpu.backend import CpuBackend

    return CpuBackend(default_threads(), dtype)
