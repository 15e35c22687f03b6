"""The backends that a test can be run on: `@pytest.mark.parametrize("name", BACKENDS)`, then `make_backend(name)`."""

import os

import numpy as np
import pytest

from nnet.backends.reference import ReferenceBackend
from nnet.backends.selection import NoGpuError

CUDA_BACKENDS = ["cuda-emulated", pytest.param("cuda", marks=pytest.mark.gpu)]
BACKENDS = ["reference", "cpu", *CUDA_BACKENDS]


def make_backend(name, dtype=np.float32):
    """A new backend. Skips the test if the emulation lacks its compilers, or "cuda" a card."""
    if name == "reference":
        return ReferenceBackend(dtype)
    if name == "cpu":
        from nnet.backends.cpu.backend import CpuBackend

        return CpuBackend(2, dtype)

    from nnet.backends.cuda.backend import CudaBackend, open_gpu
    from tests.backends.cuda.emulation import EmulatedDevice

    if name == "cuda-emulated":
        return CudaBackend(EmulatedDevice(), dtype)
    try:
        return CudaBackend(open_gpu().device, dtype)
    except NoGpuError as reason:
        if os.environ.get("NNET_REQUIRE_GPU") == "1":
            raise
        pytest.skip(str(reason))
