"""Random orders, from a 32-bit seed."""

import random
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

import numpy as np

T = TypeVar("T")

_WORD = 1 << 32
_STATE_WORDS = 624
_RAND_MAX = 2**31 - 1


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


def sampled(items: Iterable[T], size: int, seed: int) -> tuple[list[T], int]:
    """A uniform sample, which is all that is ever held, and the number of items. Seed 0 gives Kaldi's sample."""
    items = iter(items)
    sample = list(islice(items, size))
    count = len(sample)
    draws = _c_random(seed % (_RAND_MAX - 1) + 1)
    for item in items:
        count += 1
        if _happens(float(np.float32(size / count)), draws):
            sample[next(draws) % size if size > 1 else 0] = item
    return sample, count


def _c_random(seed: int) -> Iterator[int]:
    """The values of glibc's `rand()` after `srand(seed)`: each word is the sum of those 3 and 31 before it."""
    words = deque((seed * 16807**place % _RAND_MAX for place in range(31)), maxlen=31)
    words.rotate(-3)

    def values() -> Iterator[int]:
        while True:
            words.append(word := (words[0] + words[-3]) % _WORD)
            yield word >> 1

    return islice(values(), 310, None)


def _happens(probability: float, draws: Iterator[int]) -> bool:
    """A probability too small for one draw to resolve takes several."""
    if probability * _RAND_MAX < 128:
        return probability > 0 and next(draws) < _RAND_MAX // 128 and _happens(probability * 128, draws)
    return next(draws) < probability * (_RAND_MAX + 1)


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
