"""Chooses a card through the CUDA driver itself, so that a machine without one never pays for importing CuPy."""

import sys
from ctypes import CDLL, POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from nnet.backends.selection import GpuBusyError, NoGpuError

SIGNATURES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuDevicePrimaryCtxRelease_v2": [c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuMemGetInfo_v2": [POINTER(c_size_t), POINTER(c_size_t)],
}

CU_DEVICE_ATTRIBUTE_COMPUTE_MODE = 20
CU_COMPUTEMODE_EXCLUSIVE_PROCESS = 3


def load_driver() -> "Driver":
    try:
        return Driver(CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"))
    except OSError:
        raise NoGpuError("no NVIDIA driver is installed") from None
    except AttributeError:
        raise NoGpuError("the NVIDIA driver is too old") from None


class Driver:
    def __init__(self, library: Any) -> None:
        for name, argument_types in SIGNATURES.items():
            getattr(library, name).argtypes = argument_types
        self._library = library

    def claim_card(self, local_rank: int | None = None) -> int:
        """The number of the card with the most free memory. The process keeps a context on it, and on no other.

        The ranks on one machine would all choose the same, so they take the cards in turn.
        """
        self._call("cuInit", 0)
        free_bytes: dict[int, int] = {}
        failures, busy = [], False
        numbers = range(self._integer("cuDeviceGetCount"))
        for number in numbers if local_rank is None or not numbers else [local_rank % len(numbers)]:
            card = self._integer("cuDeviceGet", number)
            mode = self._integer("cuDeviceGetAttribute", CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, card)
            exclusive = mode == CU_COMPUTEMODE_EXCLUSIVE_PROCESS
            try:
                free_bytes[number] = self._retain(card)
            except NoGpuError as reason:
                failures.append(f"GPU {number}: {reason}")
                busy |= exclusive
                continue
            if exclusive:
                break  # This one is all ours, and a look at the next would lock other jobs out of it.
        if not free_bytes:
            if busy:
                raise GpuBusyError(f"other processes hold the GPUs in exclusive mode ({'; '.join(failures)})")
            raise NoGpuError("; ".join(failures) or "the NVIDIA driver found no GPU")
        best = max(free_bytes, key=free_bytes.__getitem__)
        for number in free_bytes.keys() - {best}:
            self._call("cuDevicePrimaryCtxRelease_v2", self._integer("cuDeviceGet", number))
        return best

    def _retain(self, card: int) -> int:
        """Holds the context that CuPy will use on this card, and returns the card's free bytes."""
        context, free, total = c_void_p(), c_size_t(), c_size_t()
        self._call("cuDevicePrimaryCtxRetain", context, card)
        self._call("cuCtxPushCurrent_v2", context)
        self._call("cuMemGetInfo_v2", free, total)
        self._call("cuCtxPopCurrent_v2", context)
        return free.value

    def _integer(self, name: str, *arguments: int) -> int:
        result = c_int()
        self._call(name, result, *arguments)
        return result.value

    def _call(self, name: str, *arguments: Any) -> None:
        status = getattr(self._library, name)(*arguments)
        if status:
            text = c_char_p()
            self._library.cuGetErrorString(status, text)
            raise NoGpuError(f"the NVIDIA driver reports: {text.value.decode() if text.value else f'error {status}'}")
