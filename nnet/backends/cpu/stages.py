"""What an instruction becomes on the CPU: stages of independent calls to compiled code."""

import struct
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, cast

import numpy as np

from nnet.backends.cpu.ir import WORD
from nnet.backends.cpu.target import Vectors
from nnet.tensor.operations import Array
from nnet.tensor.program import Operand

SCRATCH_BYTES = 3 << 20  # private to each thread


class Stage(NamedTuple):
    """Each task is one call `code(arguments, task, scratch)`, where `task` points to its four words.

    The tasks of a stage may run at once, after all earlier stages have finished.
    """

    code: int
    arguments: int  # in the body of a loop, an array with one for each step
    tasks: Sequence[tuple[int, int, int, int]] | Array


class Repeated(NamedTuple):
    """Stages that run `steps` times over."""

    steps: int
    stages: Sequence[Stage]


class Linker:
    """Gives out the addresses that one program's code is called with, and keeps their memory alive."""

    def __init__(
        self,
        vectors: Vectors,
        threads: int,
        code: Callable[..., int],
        address: Callable[[Operand], int],
        packed: Callable[[Operand, Hashable, int, Callable[[Array], Stage]], tuple[Array, list[Stage]]],
    ) -> None:
        self.vectors, self.threads, self.code, self.address, self.packed = vectors, threads, code, address, packed
        self._kept: list[Array] = []
        self._known: dict[Hashable, int] = {}

    def keep(self, array: Array) -> int:
        self._kept.append(array)
        return int(array.__array_interface__["data"][0])

    def table(self, words: Sequence[int], scalars: Sequence[float] = ()) -> int:
        """64-bit integers, then doubles. Words that are arrays give a table for each element, and their addresses."""
        if steps := [np.size(word) for word in words if isinstance(word, np.ndarray)]:
            tables = np.empty((steps[0], len(words) + len(scalars)), f"i{WORD}")
            for column, word in enumerate([*words, *np.array(scalars, np.float64).view(tables.dtype)]):
                tables[:, column] = word
            return cast(int, self.keep(tables) + np.arange(len(tables)) * tables.strides[0])
        return self.keep(np.frombuffer(struct.pack(f"{len(words)}q{len(scalars)}d", *words, *scalars), f"i{WORD}"))

    def shared(self, make: Callable[..., Array], *key: Hashable) -> int:
        """The address of `make(*key)`, which is made once for the program."""
        if (make, key) not in self._known:
            self._known[make, key] = self.keep(make(*key))
        return self._known[make, key]
