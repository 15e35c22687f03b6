"""What the CUDA backend needs from a card."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from nnet.backends.base import DeviceArray
from nnet.backends.cuda.device.cublas import Blas
from nnet.tensor.operations import Array

Call = Callable[[], None]
Function = Any  # a loaded kernel


class Device(ABC):
    """One card and one stream, on which all work runs in the order it was given. Use it only while it is `active`."""

    name: str
    target: str  # all that compiled code depends on, apart from its source
    blas: Blas

    @abstractmethod
    def active(self) -> AbstractContextManager[None]:
        """Work given inside follows the caller's earlier work on the card, and precedes its later work. May nest."""

    @abstractmethod
    def allocate(self, size: int, dtype: np.dtype[Any]) -> DeviceArray:
        """Zeros, aligned to 256 bytes. Raises GpuMemoryError."""

    @abstractmethod
    def address(self, array: DeviceArray) -> int: ...

    @abstractmethod
    def flat_view(self, array: DeviceArray, size: int) -> DeviceArray: ...

    @abstractmethod
    def upload(self, array: DeviceArray, values: Array) -> None:
        """`values` has the array's shape and type, and may be changed afterwards."""

    @abstractmethod
    def download(self, array: DeviceArray) -> Array: ...

    @abstractmethod
    def compile(self, source: str) -> bytes:
        """A module."""

    @abstractmethod
    def load(self, module: bytes) -> Callable[[str], Function]:
        """Finds the module's kernels by name."""

    @abstractmethod
    def bind(self, function: Function, grid: tuple[int, int], threads: int, argument: bytes) -> Call:
        """A launch of a kernel whose one parameter is a structure with these bytes."""

    @abstractmethod
    def capture(self, work: Call) -> Call:
        """Records the launches of `work` as a graph, without running them. They must all have run before."""

    @abstractmethod
    def place(self) -> str:
        """Where the card sits in its machine. Empty if it cannot `join`."""

    @abstractmethod
    def new_ticket(self) -> bytes:
        """One rank makes it, and all `join` with it."""

    @abstractmethod
    def join(self, ticket: bytes, rank: int, ranks: int) -> Callable[[DeviceArray], None]:
        """Waits for the other ranks. Gives a call that queues the replacing of an array by its sum over all of them."""
