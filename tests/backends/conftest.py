import numpy as np
import pytest

from tests.every_backend import BACKENDS, CUDA_BACKENDS


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(params=BACKENDS)
def backend_name(request):
    return request.param


@pytest.fixture(params=CUDA_BACKENDS)
def cuda_name(request):
    """The emulation, then a real card."""
    return request.param
