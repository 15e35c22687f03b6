"""Replays launches as CUDA graphs."""

from collections.abc import Sequence
from weakref import WeakValueDictionary

from nnet.backends.cuda.device.base import Call, Device

_MOST_GRAPHS = 64


class Segment:
    """Launches with no host work between them. `graph` replays them, once `has_run` shows that they recur."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = calls
        self.has_run = False
        self.graph: Call | None = None

    def launch_each(self) -> None:
        for call in self._calls:
            call()


class Replayer:
    """The first run launches directly, which also loads the code that a capture needs. The second makes the graph."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._captured: WeakValueDictionary[int, Segment] = WeakValueDictionary()  # least recently run first

    def run(self, segment: Segment) -> None:
        if not segment.has_run:
            segment.launch_each()
            segment.has_run = True
            return
        if segment.graph is None:
            if len(self._captured) >= _MOST_GRAPHS:
                oldest = self._captured.pop(next(iter(self._captured)))
                oldest.graph, oldest.has_run = None, False
            segment.graph = self._device.capture(segment.launch_each)
        self._captured.pop(id(segment), None)
        self._captured[id(segment)] = segment
        segment.graph()
