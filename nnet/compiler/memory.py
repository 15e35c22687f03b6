"""Packs the scratch buffers of a program into one arena."""

from bisect import insort
from collections import defaultdict
from collections.abc import Sequence

from nnet.tensor.program import Buffer, Instruction, operands

# In elements: a cache line of a CPU is 16, and cuBLAS likes 256 bytes.
_ALIGNMENT = 64


def plan_memory(instructions: Sequence[Instruction]) -> tuple[dict[Buffer, int], int]:
    """The offset of each scratch buffer, and the arena's size. Buffers that are in use together do not overlap."""
    starts: defaultdict[int, list[Buffer]] = defaultdict(list)
    last_uses: dict[Buffer, int] = {}
    for position, instruction in enumerate(instructions):
        for buffer, _ in operands(instruction):
            if buffer.kind == "scratch":
                if buffer not in last_uses:
                    starts[position].append(buffer)
                last_uses[buffer] = position

    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end and last use, by start
    arena_size = 0
    for position, buffers in starts.items():
        live = [entry for entry in live if entry[2] >= position]
        for buffer in buffers:
            size = -(-buffer.size // _ALIGNMENT) * _ALIGNMENT
            offsets[buffer] = offset = _best_gap(live, size)
            insort(live, (offset, offset + size, last_uses[buffer]))
            arena_size = max(arena_size, offset + size)
    return offsets, arena_size


def _best_gap(live: list[tuple[int, int, int]], size: int) -> int:
    """The start of the smallest gap that fits, or else the end of the last live buffer."""
    best, best_room, previous_end = -1, 0, 0
    for start, end, _ in live:
        room = start - previous_end
        if room >= size and (best < 0 or room < best_room):
            best, best_room = previous_end, room
        previous_end = end
    return best if best >= 0 else previous_end
