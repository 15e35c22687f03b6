"""A team on MPI.

Every exchange starts with a `gather`, and a rank that fails sends its complaint in place of its next value. So wherever
it fails, the others hear of it the next time that they would wait for it.
"""

import math
import os
import pickle
import socket
import time
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

import mpi4py
import numpy as np

from nnet.backends.selection import usable_cores
from nnet.backends.team import Team, TeamError
from nnet.tensor.operations import Array

# Finalizing waits for all ranks, so a rank that is ending alone must not try it.
mpi4py.rc(thread_level="funneled", finalize=False)

from mpi4py import MPI  # noqa: E402
from mpi4py.util import pkl5  # noqa: E402

T = TypeVar("T")

# MPI's own waits keep a core busy. Ours sleep for this share of the time waited so far, within these seconds.
_NAP_SHARE, _SHORTEST_NAP, _LONGEST_NAP = 0.05, 2e-5, 0.02
_SECONDS_TO_BE_HEARD = 20


class MpiTeam(Team):
    def __init__(self) -> None:
        self._world = pkl5.Intracomm(MPI.COMM_WORLD)  # which has no limit of 2 GB
        self.rank, self.size, self.machine = self._world.Get_rank(), self._world.Get_size(), socket.gethostname()
        cores = usable_cores()
        places = self.gather((self.machine, cores))
        self.local_rank = sum(machine == self.machine for machine, _ in places[: self.rank])
        self.neighbours = sum(machine == self.machine and bool(cores & theirs) for machine, theirs in places)

    def gather(self, value: T) -> list[T]:
        return self._exchange(value, None, math.inf)

    def collect(self, value: T) -> list[T]:
        self.gather(None)
        return self._world.gather(value) or []

    def distribute(self, values: Sequence[T]) -> T:
        self.gather(None)
        own: T = self._world.scatter(values if self.leads else None)
        return own

    def sum(self, values: Array) -> Array:
        """Each rank adds up one slice, in the order of the ranks. MPI's own sum may round by where the ranks lie."""
        slices = np.empty((self.size, -(-values.size // self.size)), values.dtype)
        slices.flat[values.size :] = 0
        slices.reshape(-1)[: values.size] = values
        terms = np.empty_like(slices)
        _drive(self._world.Ialltoall(slices, terms))
        total = terms.sum(0)
        _drive(self._world.Iallgather(total, slices))
        return slices.reshape(-1)[: values.size]

    def fail(self, complaint: str) -> TeamError | None:
        """Tell the others, and give the error that they get. None if they are too busy to listen."""
        try:
            self._exchange(None, complaint, time.monotonic() + _SECONDS_TO_BE_HEARD)
        except TeamError as error:
            return error
        except TimeoutError:
            pass
        return None

    def leave(self) -> None:
        """Together with all the others."""
        _wait(self._world.Ibarrier(), math.inf)
        MPI.Finalize()

    def abort(self) -> NoReturn:
        self._world.Abort(1)

    def _exchange(self, value: T, complaint: str | None, deadline: float) -> list[T]:
        message = pickle.dumps((value, complaint))
        size, sizes = np.array([len(message)]), np.zeros(self.size, int)
        _wait(self._world.Iallgather(size, sizes), deadline)
        received, counts = np.empty(sizes.sum(), np.uint8), sizes.tolist()
        _drive(self._world.Iallgatherv(message, (received, counts)))
        values: Any
        values, complaints = zip(
            *(pickle.loads(own.data) for own in np.split(received, sizes.cumsum()[:-1])), strict=True
        )
        for rank, own in enumerate(complaints):
            if own is not None:
                raise TeamError(own if len(set(complaints)) == 1 else f"rank {rank}: {own}")
        return list(values)


def _wait(request: MPI.Request, deadline: float) -> None:
    """For ranks that may still be at work."""
    start = time.monotonic()
    # An exchange has several stages, and a test may take only one of them.
    while not any(request.Test() for _ in range(8)):
        if (now := time.monotonic()) > deadline:
            raise TimeoutError
        time.sleep(min(max((now - start) * _NAP_SHARE, _SHORTEST_NAP), _LONGEST_NAP))


def _drive(request: MPI.Request) -> None:
    """For a transfer that all ranks are ready for, and that moves only while it is tested."""
    while not request.Test():
        os.sched_yield()
