"""cuBLAS through ctypes, since CuPy's own wrappers refuse to run while a graph is being captured."""

from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_double, c_float, c_int, c_longlong, c_size_t, c_void_p
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nnet.backends.cuda.device.errors import GpuError, GpuMemoryError

WORKSPACE_BYTES = 32 << 20  # what the manual asks for on Hopper, and more than on earlier cards

_HEAD = [c_void_p, c_int, c_int, c_int, c_int, c_int, c_void_p]  # handle, two transpositions, m, n, k, alpha
_MATRIX = [c_void_p, c_int, c_int]  # address, type, leading dimension
_BATCH = [*_MATRIX, c_longlong]  # and the stride between matrices
SIGNATURES: dict[str, list[Any]] = {
    "cublasCreate_v2": [POINTER(c_void_p)],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmEx": [*_HEAD, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int],
    "cublasGemmStridedBatchedEx": [*_HEAD, *_BATCH, *_BATCH, c_void_p, *_BATCH, c_int, c_int, c_int],
    "cublasGetStatusString": [c_int],
}

CUBLAS_STATUS_ALLOC_FAILED = 3
CUBLAS_GEMM_DEFAULT = -1
CUDA_R_32F, CUDA_R_64F = 0, 1
CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F = 68, 70  # neither allows tensor cores to round the operands
_TYPES = {4: (c_float, CUDA_R_32F, CUBLAS_COMPUTE_32F), 8: (c_double, CUDA_R_64F, CUBLAS_COMPUTE_64F)}


class Layout(NamedTuple):
    """Of a batch of column-major matrices, in elements."""

    transposed: bool
    leading: int
    batch_stride: int


class GemmShape(NamedTuple):
    """C [m, n] from A [m, k] and B [k, n], `batch` times. C is never transposed."""

    m: int
    n: int
    k: int
    batch: int
    layouts: tuple[Layout, ...]  # of A, B and C


class Blas:
    """A handle on one stream. With a workspace of its own it allocates nothing, so its calls can be captured."""

    def __init__(self, library: Any, stream: int, workspace: int) -> None:
        for name, argument_types in SIGNATURES.items():
            getattr(library, name).argtypes = argument_types
        library.cublasGetStatusString.restype = c_char_p
        self._library, self._handle = library, c_void_p()
        self._call("cublasCreate_v2", self._handle)
        # In this order, because setting the stream discards the workspace.
        self._call("cublasSetStream_v2", self._handle, stream)
        self._call("cublasSetWorkspace_v2", self._handle, workspace, WORKSPACE_BYTES)

    def bind(
        self, shape: GemmShape, addresses: list[int], alpha: float, beta: float, dtype: np.dtype[Any]
    ) -> Callable[[], None]:
        """A call that sets C = alpha A B + beta C. With `beta` 0, C is not read."""
        scalar, element_type, compute_type = _TYPES[dtype.itemsize]
        batched = shape.batch > 1
        a, b, c = (
            [address, element_type, layout.leading, *[layout.batch_stride] * batched]
            for address, layout in zip(addresses, shape.layouts, strict=True)
        )
        transpositions = [int(layout.transposed) for layout in shape.layouts[:2]]
        arguments = [*transpositions, shape.m, shape.n, shape.k, byref(scalar(alpha)), *a, *b, byref(scalar(beta)), *c]
        arguments += [*[shape.batch] * batched, compute_type, CUBLAS_GEMM_DEFAULT]
        name = "cublasGemmStridedBatchedEx" if batched else "cublasGemmEx"
        return partial(self._call, name, self._handle, *arguments)

    def _call(self, name: str, *arguments: Any) -> None:
        status = getattr(self._library, name)(*arguments)
        if status == CUBLAS_STATUS_ALLOC_FAILED:
            raise GpuMemoryError
        if status:
            raise GpuError(f"{name} failed: {self._library.cublasGetStatusString(status).decode()}")
