"""Device memory for the emulation: NumPy arrays, laid out so that a stray access shows."""

import weakref
from bisect import bisect_right, insort

import numpy as np

from nnet.backends.cuda.device.errors import GpuMemoryError

POISON = 0xFF  # NaN in either float type
MARGIN_BYTES = 1024
ALIGNMENT = 256


def address_of(array):
    return array.__array_interface__["data"][0]


class Memory:
    """Each array has poisoned margins. A freed one is poisoned and never reused, as stale addresses may remain."""

    def __init__(self, capacity):
        self.capacity, self.used = capacity, 0
        self._blocks = []  # (address, bytes) of live arrays, in order
        self._margins = []
        self._freed = []

    def allocate(self, size, dtype):
        count = size * np.dtype(dtype).itemsize
        if self.used + count > self.capacity:
            raise GpuMemoryError
        # Arithmetic keeps the bits of a NaN, so each array's margins hold a NaN of their own.
        marker = np.uint32(0xFFFF0000 + len(self._margins) % 0xFFFF)
        whole = np.full((count + 2 * MARGIN_BYTES + ALIGNMENT) // 4 + 1, marker).view(np.uint8)
        start = MARGIN_BYTES + -address_of(whole) % ALIGNMENT
        address, contents = address_of(whole) + start, whole[start : start + count]
        contents[...] = 0
        # Views of this array keep it alive, since a memoryview hides its owner from NumPy.
        array = np.frombuffer(memoryview(contents), dtype)
        self.used += count
        insort(self._blocks, (address, count))
        self._margins += [(margin, margin.tobytes()) for margin in (whole[:start], whole[start + count :])]
        weakref.finalize(array, Memory._free, weakref.ref(self), address, contents).atexit = False
        return array

    @staticmethod
    def _free(reference, address, contents):
        contents[...] = POISON
        if (self := reference()) is not None:
            self.used -= contents.size
            self._blocks.remove((address, contents.size))
            self._freed.append(contents)

    def adopt(self, array):
        """Counts a caller's array as device memory."""
        if not self.holds(address_of(array), array.nbytes):
            insort(self._blocks, (address_of(array), array.nbytes))

    def holds(self, address, count):
        earlier = self._blocks[: bisect_right(self._blocks, (address, np.inf))]
        return any(address + count <= start + size for start, size in reversed(earlier))

    def check_margins(self):
        assert all(margin.tobytes() == old for margin, old in self._margins), "a kernel wrote outside its array"
