"""Sizes that depend on the length and the batch, known from their values in a few traces."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnet.errors import NnetError


class IrregularError(NnetError):
    """The traces follow no one rule. Longer ones still may."""

    def __init__(self, message: str = "its computation follows no one pattern as the input grows") -> None:
        super().__init__(message)


class Probe(NamedTuple):
    """A trace of `batch` sequences, which are `periods` longer than the shortest that the model computes."""

    periods: int
    batch: int


# A trace allocates nothing, so batches can be primes that no dimension is likely to equal.
_FIRST_BATCH, _SECOND_BATCH, _THIRD_BATCH = 1009, 1013, 1031
NEAR_PROBES = tuple(Probe(periods, _FIRST_BATCH) for periods in range(3)) + tuple(
    Probe(periods, _SECOND_BATCH) for periods in range(2)
)


def probes_up_to(periods: int) -> tuple[Probe, ...]:
    """Rules are fitted to the near probes. The last one only checks them."""
    return (*NEAR_PROBES, Probe(periods, _THIRD_BATCH))


@dataclass(frozen=True)
class Varying:
    """An integer with a value at each probe. Arithmetic gives a plain int where they all agree."""

    values: tuple[int, ...]
    probes: tuple[Probe, ...]

    def _combine(self, operation: Callable[[int, int], int], other: "Size") -> "Size":
        others = other.values if isinstance(other, Varying) else (other,) * len(self.values)
        return size_from(list(map(operation, self.values, others)), self.probes)

    def __add__(self, other: "Size") -> "Size":
        return self._combine(operator.add, other)

    def __sub__(self, other: "Size") -> "Size":
        return self._combine(operator.sub, other)

    def __mul__(self, other: "Size") -> "Size":
        return self._combine(operator.mul, other)

    def __floordiv__(self, other: "Size") -> "Size":
        return self._combine(operator.floordiv, other)

    def __rsub__(self, other: int) -> "Size":
        return self * -1 + other

    def __rfloordiv__(self, other: int) -> "Size":
        return self._combine(lambda own, given: given // own, other)

    __radd__, __rmul__ = __add__, __mul__

    def coefficients(self) -> tuple[int, int, int, int]:
        """Of 1, periods, batch and periods × batch."""
        shortest, longer, _, wider, both = self.values[: len(NEAR_PROBES)]
        of_batch = (wider - shortest) // (_SECOND_BATCH - _FIRST_BATCH)
        of_both = (both - wider - longer + shortest) // (_SECOND_BATCH - _FIRST_BATCH)
        of_one, of_periods = shortest - of_batch * _FIRST_BATCH, longer - shortest - of_both * _FIRST_BATCH
        for (periods, batch), value in zip(self.probes, self.values, strict=True):
            if of_one + of_periods * periods + (of_batch + of_both * periods) * batch != value:
                raise IrregularError
        return of_one, of_periods, of_batch, of_both


Size = int | Varying
Sizes = tuple[Size, ...]


def size_from(values: Sequence[int], probes: tuple[Probe, ...]) -> Size:
    return int(values[0]) if len(set(values)) == 1 else Varying(tuple(map(int, values)), probes)


def least(size: Size) -> int:
    """Its value at the shortest probe, by which sizes can be put in order."""
    return size if isinstance(size, int) else size.values[0]


def grows(size: Size) -> bool:
    """Whether it depends on the length."""
    return isinstance(size, Varying) and size.values[0] != size.values[1]


def elements(sizes: Sequence[Size]) -> Size:
    return sizes[0] * elements(sizes[1:]) if sizes else 1
