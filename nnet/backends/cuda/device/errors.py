"""Failures of a card that is in use."""

from nnet.errors import NnetError


class GpuError(NnetError):
    """A call to CUDA failed."""


class GpuMemoryError(GpuError):
    def __init__(self, message: str = "the GPU is out of memory; try a smaller minibatch size") -> None:
        super().__init__(message)
