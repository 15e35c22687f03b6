"""What every backend offers: buffers, and running programs over them."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import DTypeLike

from nnet.backends.team import Team
from nnet.errors import NnetError
from nnet.tensor.operations import Array
from nnet.tensor.pattern import Pattern
from nnet.tensor.program import Buffer, Host, Operand, Program

if TYPE_CHECKING:
    from nnet.backends.profile import Profile

# Gives the calls that run the instructions that the flags select. It must not refer to its Program, or that is never
# freed.
Executable = Callable[[frozenset[str]], Sequence[Callable[[], None]]]
DeviceArray = Any  # a flat array in the backend's memory

_FENCE = Buffer("fence", ())

_log = logging.getLogger(__name__)


def call_each(calls: Sequence[Callable[[], None]]) -> None:
    for call in calls:
        call()


class Backend(ABC):
    """Holds the variables of any number of programs of one number type, and one arena that they all share."""

    # About how many frames to compute at once, when that is free to choose.
    batch_frames = 32768
    # While this is set, it times the runs of all backends.
    profile: ClassVar["Profile | None"] = None

    def __init__(self, dtype: DTypeLike = np.float32) -> None:
        self.dtype = np.dtype(dtype)
        self._arrays: WeakKeyDictionary[Buffer, DeviceArray] = WeakKeyDictionary()
        self._executables: WeakKeyDictionary[Program, Executable] = WeakKeyDictionary()
        self._arena: DeviceArray = None
        self._arena_size = -1

    @abstractmethod
    def _allocate(self, size: int) -> DeviceArray:
        """Zeros."""

    @abstractmethod
    def _upload(self, array: DeviceArray, values: Array) -> None:
        """`values` is flat, of the array's size, and of any number type."""

    @abstractmethod
    def _download(self, array: DeviceArray) -> Array: ...

    @abstractmethod
    def _flat_view(self, array: DeviceArray, size: int) -> DeviceArray:
        """`size` consecutive elements of memory, from the first element of an array of any shape."""

    @abstractmethod
    def _link(self, program: Program) -> Executable:
        """Prepare a program to run at the addresses that `locate` gives now."""

    def run(self, program: Program, flags: frozenset[str] = frozenset()) -> None:
        if program.arena_size > self._arena_size:
            # Linked programs hold addresses in the old arena.
            self._executables.clear()
            self._arena, self._arena_size = None, -1
            self._arena, self._arena_size = self._allocate(program.arena_size), program.arena_size
        if self.profile and program.origins:
            self.profile.run(program, flags, self._timed)
        else:
            call_each(self._calls(program, flags))
        for variable, complaint in program.checks:
            if (value := self.read(variable).item()) != -np.inf:
                raise NnetError(complaint(value))

    def _calls(self, program: Program, flags: frozenset[str]) -> Sequence[Callable[[], None]]:
        if program not in self._executables:
            self._executables[program] = self._link(program)
        return self._executables[program](flags)

    def _timed(self, program: Program, flags: frozenset[str]) -> float:
        """The seconds of a run, without compiling. A read waits for all the work that was queued."""
        calls = self._calls(program, flags)
        self.read(_FENCE)
        start = time.perf_counter()
        call_each(calls)
        self.read(_FENCE)
        return time.perf_counter() - start

    def write(self, variable: Buffer, values: Array | float) -> None:
        self._upload(self._array(variable), np.reshape(values, variable.size))

    def read(self, variable: Buffer) -> Array:
        """The result may share the variable's memory: copy it to keep it past the next run or write."""
        return self._download(self._array(variable)).reshape(variable.shape)

    def connect(self, team: Team) -> Callable[[Buffer], None]:
        """Gives a function that replaces a variable by its sum over the team. All ranks call both together."""
        cards = team.gather(self._card(team))
        if all(cards) and len(set(cards)) == team.size:
            return self._connect_cards(team)
        if any(card is not None for card in cards):
            _log.warning("Models are averaged in host memory, since not every rank has NCCL and a GPU of its own.")
        return lambda variable: self.write(variable, team.sum(self.read(variable).reshape(-1)))

    def _card(self, team: Team) -> str | None:
        """A name that no other card has. It is empty if the card cannot reach others, and None if there is no card."""
        return None

    def _connect_cards(self, team: Team) -> Callable[[Buffer], None]:
        """For a backend that gives a `_card`."""
        raise NotImplementedError

    def borrow(self, array: DeviceArray) -> Buffer:
        """A variable whose memory is this array, which may have any strides that are whole elements."""
        pattern = Pattern.strided(array.shape, [stride // array.itemsize for stride in array.strides])
        lowest, highest = pattern.address_range()
        variable = Buffer("array", pattern.dims)
        variable.layout = pattern._replace(offset=-lowest)
        ascending = array[(..., *(slice(None, None, -1 if stride < 0 else 1) for stride in pattern.strides))]
        self._arrays[variable] = self._flat_view(ascending, highest - lowest + 1)
        return variable

    def locate(self, buffer: Buffer, program: Program) -> tuple[DeviceArray, int]:
        """The array that holds a buffer, and the element at which the buffer starts."""
        return (self._arena, program.offsets[buffer]) if buffer.kind == "scratch" else (self._array(buffer), 0)

    def _array(self, buffer: Buffer) -> DeviceArray:
        array = self._arrays.get(buffer)
        if array is None:
            array = self._arrays[buffer] = self._create(buffer)
        return array

    def _create(self, buffer: Buffer) -> DeviceArray:
        array = self._allocate(buffer.size)
        if buffer.initial is not None:
            self._upload(array, buffer.initial.reshape(-1))
        return array

    def _link_host(self, instruction: Host, program: Program) -> Callable[[], None]:
        def span(operand: Operand) -> DeviceArray:
            array, start = self.locate(operand.buffer, program)
            start += operand.pattern.offset
            return array[start : start + operand.pattern.num_elements]

        inputs = [(span(operand), operand.pattern.dims) for operand in instruction.inputs]

        def call() -> None:
            values = instruction.function(*(self._download(array).reshape(dims).copy() for array, dims in inputs))
            for variable, value in zip(instruction.outputs, values, strict=True):
                self.write(variable, value)

        return call


class HostBackend(Backend):
    """A backend whose memory is NumPy's."""

    batch_frames = 1536  # so that a layer's input and output stay in cache

    def _allocate(self, size: int) -> Array:
        cache_line = 64
        memory = np.zeros(size * self.dtype.itemsize + cache_line, np.uint8)
        start = -memory.ctypes.data % cache_line
        return memory[start : start + size * self.dtype.itemsize].view(self.dtype)

    def _create(self, buffer: Buffer) -> DeviceArray:
        if buffer.kind == "constant":  # a model's weights need no second copy
            return np.require(buffer.initial, self.dtype, ["C", "A"]).reshape(-1)
        return super()._create(buffer)

    def _upload(self, array: Array, values: Array) -> None:
        array[...] = values

    def _download(self, array: Array) -> Array:
        return array

    def _flat_view(self, array: Array, size: int) -> Array:
        return np.lib.stride_tricks.as_strided(array, (size,), (array.itemsize,))
