"""Reads utterances and their i-vectors from tables, and checks them against a network."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Protocol

import numpy as np

from nnet.errors import NnetError, located
from nnet.inference.forward import Utterance
from nnet.io.codecs import MATRIX, TOKEN, VECTOR
from nnet.io.tables import RandomAccessTable, read_table
from nnet.tensor.operations import Array

_log = logging.getLogger(__name__)


class Dimensions(Protocol):
    """A network, or a model that holds one."""

    @property
    def input_names(self) -> list[str]: ...

    def dim(self, name: str) -> int: ...


class UtteranceReader:
    """As in Kaldi, an utterance that is empty or has no i-vector gets a warning and counts as failed."""

    def __init__(
        self, network: Dimensions, features: str, ivectors: str = "", utt2spk: str = "", online_ivectors: str = ""
    ) -> None:
        self._network, self._features = network, features
        self._ivectors, self._utt2spk, self._online_ivectors = ivectors, utt2spk, online_ivectors
        self._has_ivectors = "ivector" in self._network.input_names
        if ivectors and online_ivectors:
            raise NnetError("give either --ivectors or --online-ivectors")
        if self._has_ivectors and not (ivectors or online_ivectors):
            raise NnetError("the model needs i-vectors: give --ivectors or --online-ivectors")
        if not self._has_ivectors and (ivectors or online_ivectors):
            raise NnetError(f"{ivectors or online_ivectors}: the model takes no i-vectors")
        self.done = self.failed = self.frames = 0

    def __iter__(self) -> Iterator[Utterance]:
        with ExitStack() as tables:
            find_ivectors = self._open_ivectors(tables)
            for key, features in read_table(self._features, MATRIX):
                ivectors = find_ivectors(key)
                if len(features) == 0 or (self._has_ivectors and (ivectors is None or len(ivectors) == 0)):
                    _log.warning("Utterance %s has no %s", key, "i-vector" if len(features) else "frames")
                    self.failed += 1
                    continue
                self._check(self._features, key, features, "input")
                if ivectors is not None:
                    self._check(self._ivectors or self._online_ivectors, key, ivectors, "ivector")
                self.done, self.frames = self.done + 1, self.frames + len(features)
                yield Utterance(key, features, ivectors)

    def require_results(self, dropped: int = 0) -> None:
        """Call before the output is kept. The caller has left out `dropped` of the utterances that it was given."""
        self.done, self.failed = self.done - dropped, self.failed + dropped
        if not self.done:
            raise NnetError(f"{self._features}: there is no utterance to compute ({self.failed} failed)")

    def log_totals(self, seconds: float) -> None:
        factor = seconds * 100 / self.frames
        _log.info("Time taken %gs: real-time factor assuming 100 frames/sec is %g", seconds, factor)
        _log.info("Done %d utterances, failed for %d", self.done, self.failed)

    def _open_ivectors(self, tables: ExitStack) -> Callable[[str], Array | None]:
        if self._online_ivectors:
            return tables.enter_context(RandomAccessTable(self._online_ivectors, MATRIX)).get
        if not self._ivectors:
            return lambda key: None
        vectors = tables.enter_context(RandomAccessTable(self._ivectors, VECTOR))
        if not self._utt2spk:
            return vectors.get
        speakers = tables.enter_context(RandomAccessTable(self._utt2spk, TOKEN))
        return lambda key: vectors.get(speakers[key])

    def _check(self, table: str, key: str, values: Array, node: str) -> None:
        with located(f"{table}: utterance '{key}'"):
            check_input(self._network, node, values)


def check_input(network: Dimensions, node: str, values: Array, subject: str = "it") -> None:
    if values.shape[-1] != (dim := network.dim(node)):
        owner = "its" if subject == "it" else f"{subject}'s"
        raise NnetError(f"{owner} dimension is {values.shape[-1]}, but the model's '{node}' has dimension {dim}")
    if not np.isfinite(values).all():
        raise NnetError(f"{subject} holds a NaN or an infinity")
