"""The processes that work on one job. Each is a rank, and rank 0 leads."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from nnet.errors import NnetError

if TYPE_CHECKING:
    from nnet.tensor.operations import Array

T = TypeVar("T")

# The rank and the number of ranks under Open MPI, MPICH and its relatives, and srun. SLURM_NTASKS would not do, since a
# batch script has it too.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class Launch(NamedTuple):
    rank: int = 0
    size: int = 1


class TeamError(NnetError):
    """A rank has failed, and all ranks know it."""


class Team:
    """Of one process. In a larger team, all ranks must make the same calls in the same order, and any call can raise
    TeamError.
    """

    rank, size = 0, 1
    machine = ""
    local_rank: int | None = None  # among the ranks on this machine
    neighbours = 1  # the ranks that may run on this one's cores, itself included

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        return [value]

    def collect(self, value: T) -> list[T]:
        """The same, but only the leader gets them."""
        return [value]

    def distribute(self, values: Sequence[T]) -> T:
        """The leader gives a value for each rank."""
        return values[0]

    def sum(self, values: "Array") -> "Array":
        """Over the ranks, of flat arrays of one size. It must come straight after `gather`."""
        return values


ALONE = Team()


def find_launch(environment: Mapping[str, str] = os.environ) -> Launch:
    """What a launcher has told this process."""
    for names in _LAUNCHERS:
        values = [environment.get(name, "") for name in names]
        if all(value.isdecimal() for value in values):
            return Launch(*map(int, values))
    return Launch()
