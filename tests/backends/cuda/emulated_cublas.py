"""cuBLAS in NumPy. It takes the raw arguments of the C functions, and holds them to the rules of cuBLAS's manual."""

import ctypes
from functools import partial

import numpy as np

HANDLE = 0xB1A5
# Element type and compute type, by their values in library_types.h and cublas_api.h.
TYPES = {(0, 68): ctypes.c_float, (1, 70): ctypes.c_double}


class Entry:
    """Like a function of a ctypes library, it converts its arguments by `argtypes`, and here refuses any that wrap."""

    def __init__(self, function):
        self.function, self.argtypes = function, None

    def __call__(self, *arguments):
        for kind, value in zip(self.argtypes, arguments, strict=True):
            kind.from_param(value)
            assert not isinstance(value, int) or (kind(value).value or 0) == value, f"{value} overflows {kind}"
        return self.function(*arguments) or 0


class EmulatedCublas:
    def __init__(self, memory, submit):
        """`submit(kind, work)` puts work on the stream."""
        self._memory, self._submit = memory, submit
        self.stream = self.workspace = None
        self.cublasCreate_v2 = Entry(lambda handle: setattr(handle, "value", HANDLE))
        self.cublasSetStream_v2 = Entry(self._set_stream)
        self.cublasSetWorkspace_v2 = Entry(self._set_workspace)
        self.cublasGemmEx = Entry(self._gemm)
        self.cublasGemmStridedBatchedEx = Entry(self._batched_gemm)
        self.cublasGetStatusString = Entry(lambda status: b"status %d" % status)

    def _set_stream(self, handle, stream):
        self.stream, self.workspace = stream, None

    def _set_workspace(self, handle, address, size):
        assert address % 256 == 0
        self.workspace = address

    def _gemm(self, *arguments):
        head, a, b, beta, c, tail = (arguments[start:end] for start, end in _spans(7, 3, 3, 1, 3, 2))
        self._batched_gemm(*head, *a, 0, *b, 0, *beta, *c, 0, 1, *tail)

    def _batched_gemm(self, *arguments):
        head, a, b, (beta,), c, tail = (arguments[start:end] for start, end in _spans(7, 4, 4, 1, 4, 3))
        (handle, transpose_a, transpose_b, m, n, k, alpha), (batch, compute_type, algorithm) = head, tail
        assert handle.value == HANDLE and self.stream and self.workspace
        assert a[1] == b[1] == c[1] and algorithm == -1 and min(m, n, k, batch) >= 1
        scalar = TYPES[c[1], compute_type]
        # Scalars on the host are read now, even during a capture.
        alpha, beta = (ctypes.cast(pointer, ctypes.POINTER(scalar))[0] for pointer in (alpha, beta))
        matrices = partial(self._matrices, scalar, batch)

        def multiply():
            left, right, result = matrices(a, m, k, transpose_a), matrices(b, k, n, transpose_b), matrices(c, m, n, 0)
            assert not np.shares_memory(left, result) and not np.shares_memory(right, result)
            assert batch == 1 or not np.shares_memory(result[:1], result[1:]), "the results of a batch overlap"
            with np.errstate(all="ignore"):
                result[...] = (alpha * (left @ right) if alpha else 0) + (beta * result if beta else 0)

        self._submit("gemm", multiply)

    def _matrices(self, scalar, batch, description, rows, columns, operation):
        """[batch, rows, columns], after the operation."""
        address, _, leading, stride = description
        size = ctypes.sizeof(scalar)
        assert operation in (0, 1) and address % size == 0 and stride >= 0
        stored = (columns, rows) if operation else (rows, columns)
        assert leading >= stored[0], f"a leading dimension of {leading} for {stored[0]} rows"
        count = (batch - 1) * stride + (stored[1] - 1) * leading + stored[0]
        assert self._memory.holds(address, count * size), "a matrix lies outside device memory"
        memory = (scalar * count).from_address(address)
        array = np.ndarray((batch, *stored), scalar, memory, 0, (stride * size, size, leading * size))
        return array.swapaxes(1, 2) if operation else array


def _spans(*lengths):
    ends = np.cumsum(lengths).tolist()
    return zip([0, *ends], ends, strict=False)
