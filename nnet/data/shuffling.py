"""Random orders, from a 32-bit seed."""

import random
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_WORD = 1 << 32
_STATE_WORDS = 624


def seeded(seed: int) -> random.Random:
    """A Mersenne Twister in the state of C++'s `mt19937(seed)`. Unlike `Random(seed)`, it tells -1 from 1."""
    state = [seed % _WORD]
    for place in range(1, _STATE_WORDS):
        state.append((1812433253 * (state[-1] ^ state[-1] >> 30) + place) % _WORD)
    generator = random.Random(0)
    generator.setstate((3, (*state, _STATE_WORDS), None))
    return generator


def shuffled(items: Iterable[T], seed: int) -> list[T]:
    """All the items, in the order that Kaldi gives when it is built with GCC 11 or later."""
    result = list(items)
    for place, other in enumerate(_swaps(len(result), seeded(seed)), 1):
        result[place], result[other] = result[other], result[place]
    return result


def shuffled_in_buffer(items: Iterable[T], seed: int, buffer_size: int) -> Iterator[T]:
    """A partial shuffle: each item takes a random place in a buffer, and pushes out the one that was there."""
    generator = seeded(seed)
    buffer: dict[int, T] = {}
    for item in items:
        place = _below(buffer_size, generator)
        if place in buffer:
            yield buffer[place]
        buffer[place] = item
    for place in sorted(buffer):
        yield buffer[place]


def _swaps(count: int, generator: random.Random) -> Iterator[int]:
    """For each place from 1 on, a place up to it. Where two choices fit in one word, they come from one draw."""
    paired = count * count < _WORD
    place = 1
    while place < count:
        if paired and (count - place) % 2 == 0:
            yield from divmod(_below((place + 1) * (place + 2), generator), place + 2)
            place += 2
        else:
            yield _below(place + 1, generator)
            place += 1


def _below(bound: int, generator: random.Random) -> int:
    """Uniform in [0, bound), by Lemire's multiply-and-reject method."""
    while (product := generator.getrandbits(32) * bound) % _WORD < _WORD % bound:
        pass
    return product >> 32
