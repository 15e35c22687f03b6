"""Runs one state of a model on callers' arrays, whole or piece by piece."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from threading import RLock
from typing import TYPE_CHECKING, Any

import numpy as np

from nnet.api.arguments import floats, is_on_gpu, on_device
from nnet.backends.base import Backend, DeviceArray
from nnet.backends.selection import backend_of
from nnet.errors import NnetError, located
from nnet.inference.forward import ForwardPass, Utterance, priors_to_use
from nnet.inference.options import InferenceOptions
from nnet.inference.reading import check_input
from nnet.inference.utterances import compute_utterances
from nnet.model import files
from nnet.tensor.operations import Array

if TYPE_CHECKING:
    from nnet.inference.increments import Increments
    from nnet.inference.streaming import Streamer

_MOST_OPTION_SETS = 8


class Runner:
    """Owns all programs that hold these weights. A model that changes marks it `is_stale`, and makes another.

    A backend's programs share one arena, so they run under `lock`.
    """

    def __init__(self, model: files.Model, backend: Callable[[], Backend], lock: "RLock") -> None:
        self._model, self._backend, self.lock, self.is_stale = model, backend, lock, False
        self.network = model.network
        self.forward = lru_cache(_MOST_OPTION_SETS)(self._forward)
        self.increments = lru_cache(_MOST_OPTION_SETS)(self._increments)

    def _forward(self, options: InferenceOptions) -> ForwardPass:
        return ForwardPass(self.network, options, priors_to_use(self._model, options))

    def _increments(self, options: InferenceOptions) -> "Increments":
        from nnet.inference.increments import Increments

        return Increments(self.forward(options))

    def backend(self, like: DeviceArray = None) -> Backend:
        """A CuPy array brings its own card."""
        if not is_on_gpu(like):
            return self._backend()
        if like.dtype != np.float32:
            raise NnetError(f"CuPy features must be float32, not {like.dtype}")
        return backend_of(like)

    def check_current(self) -> None:
        if self.is_stale:
            raise NnetError("the model has changed since this computation began; begin another")

    def checked(self, features: DeviceArray, ivectors: DeviceArray | None) -> tuple[Array, Array | None]:
        features = floats(features, "the features", 2)
        check_input(self.network, "input", features, "the feature matrix")
        if ivectors is not None:
            if "ivector" not in self.network.input_names:
                raise NnetError("the model takes no i-vectors")
            ivectors = floats(ivectors, "the i-vectors", 1, 2)
            check_input(self.network, "ivector", ivectors, "the i-vector")
        return features, ivectors

    def utterance(self, options: InferenceOptions, key: str, features: Any, ivectors: Any = None) -> Utterance:
        features, ivectors = self.checked(features, ivectors)
        if not len(features):
            raise NnetError("there are no frames")
        if "ivector" in self.network.input_names and (ivectors is None or not len(ivectors)):
            raise NnetError("the model needs i-vectors")
        if ivectors is not None and ivectors.ndim == 2 and not options.online_ivector_period:
            raise NnetError("a matrix of i-vectors needs online_ivector_period")
        # A chunk may wait for its batch, while the caller fills the same array again.
        return Utterance(key, features, None if ivectors is None else ivectors.copy())

    def call(self, options: InferenceOptions, features: DeviceArray, ivectors: DeviceArray | None) -> DeviceArray:
        forward, utterance = self.forward(options), self.utterance(options, "features", features, ivectors)
        with self.lock:
            backend = self.backend(features)
            ((_, output),) = compute_utterances(forward, backend, [utterance])
        return on_device(output, backend) if is_on_gpu(features) else output

    def compute(self, forward: ForwardPass, utterances: Iterable[Any], read_ahead: bool) -> Iterator[tuple[str, Array]]:
        def checked() -> Iterator[Utterance]:
            for item in utterances:
                if not isinstance(item, tuple) or len(item) not in (2, 3):
                    raise NnetError("each utterance must be (key, features) or (key, features, ivectors)")
                with located(f"utterance '{item[0]}'"):
                    utterance = self.utterance(forward.options, *item)
                yield utterance

        results = compute_utterances(forward, self.backend(), checked(), read_ahead)
        while True:
            with self.lock:
                self.check_current()
                result = next(results, None)
            if result is None:
                return
            yield result


class Stream:
    """One utterance, whose features are given piece by piece. `Model.stream` makes one."""

    def __init__(self, runner: Runner, options: InferenceOptions) -> None:
        self._runner, self._increments = runner, runner.increments(options)
        self._takes_ivectors, self._is_open = "ivector" in runner.network.input_names, True
        self._ivector: Array | None = None
        self._streamer: Streamer | None = None
        self._gpu: Backend | None = None  # if the first piece was a CuPy array

    @property
    def latency(self) -> int:
        """How many frames after its own, at most, a frame of output reads."""
        return max(self._increments.furthest, 0)

    def accept(self, features: DeviceArray, ivector: DeviceArray | None = None) -> DeviceArray:
        """From the next [frames, dim] to the outputs that they complete. Either may have no rows.

        `ivector` holds for these frames and for later ones, until another is given. A refused piece changes nothing.
        """
        self._check_open()
        frames, given = self._runner.checked(features, ivector)
        if given is not None and given.ndim != 1:
            raise NnetError(f"a piece takes one i-vector, but the shape is {given.shape}")
        current = self._ivector if given is None else given.copy()
        if self._takes_ivectors and current is None and len(frames):
            raise NnetError("the model needs an i-vector, from the first frame on")
        with self._runner.lock:
            streamer = self._started(features)
            self._ivector, self._is_open = current, False  # an interrupted piece ends the stream
            output = streamer.accept(frames, None if current is None else np.tile(current, (len(frames), 1)))
            self._is_open = True
        return on_device(output, self._gpu) if self._gpu else output

    def finish(self) -> DeviceArray:
        """The remaining outputs, for which the last frame is repeated. This ends the stream."""
        self._check_open()
        with self._runner.lock:
            self._is_open = False
            output = self._started(None).finish()
        return on_device(output, self._gpu) if self._gpu else output

    def _check_open(self) -> None:
        self._runner.check_current()
        if not self._is_open:
            raise NnetError("this stream has ended; model.stream() begins another")

    def _started(self, like: object) -> "Streamer":
        if self._streamer is None:
            from nnet.inference.streaming import Streamer

            backend = self._runner.backend(like)
            self._streamer, self._gpu = Streamer(self._increments, backend), backend if is_on_gpu(like) else None
        return self._streamer
