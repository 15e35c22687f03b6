"""A team whose ranks are threads, for tests that look inside the ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

from nnet.backends.team import Team


class ThreadTeam(Team):
    def __init__(self, rank, meeting, values):
        self.rank, self.size, self._meeting, self._values = rank, len(values), meeting, values

    def gather(self, value):
        self._values[self.rank] = value
        self._meeting.wait()
        values = deepcopy(self._values)
        self._meeting.wait()
        return values

    def collect(self, value):
        return self.gather(value) * self.leads

    def distribute(self, values):
        return self.gather(values)[0][self.rank]

    def sum(self, values):
        return sum(self.gather(values))


def on_threads(size, work):
    """What `work(team)` gives on each rank."""
    meeting, values = threading.Barrier(size, timeout=120), [None] * size

    def guarded(rank):
        try:
            return work(ThreadTeam(rank, meeting, values))
        except threading.BrokenBarrierError:
            return None
        except BaseException:
            meeting.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(guarded, range(size)))
