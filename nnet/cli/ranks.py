"""A program that mpirun or srun may start many times, as one job. Only its leader speaks."""

import io
import logging
import os
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import TYPE_CHECKING, Any, NoReturn

import click

from nnet.backends.team import ALONE, Launch, TeamError, find_launch
from nnet.cli.main import EXPECTED_ERRORS, explain
from nnet.cli.program import Program
from nnet.errors import NnetError

if TYPE_CHECKING:
    from nnet.backends.mpi import MpiTeam

_log = logging.getLogger(__name__)

_SECONDS_FOR_THE_LEADER = 2


class TeamProgram(Program):
    """The context's `obj` is the team."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if (launch := find_launch()).size < 2:
            ctx.obj = ALONE
            return super().parse_args(ctx, args)
        ctx.obj = team = _join(launch)
        with _ending_together(team), ExitStack() as silence:
            if not team.leads:
                silence.enter_context(redirect_stdout(io.StringIO()))
                silence.enter_context(redirect_stderr(io.StringIO()))
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if ctx.obj is ALONE:
            return super().invoke(ctx)
        if not ctx.obj.leads:
            logging.getLogger("nnet").setLevel(logging.ERROR)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # A launcher may leave it open, and never write to it.
        with _ending_together(ctx.obj):
            super().invoke(ctx)
            ctx.obj.gather(None)
        return ctx.obj.leave()


def _join(launch: Launch) -> "MpiTeam":
    try:
        from nnet.backends.mpi import MpiTeam
    except (ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        _refuse(launch, f"MPI cannot be loaded ({reason}); install this package's `mpi` extra and an MPI library")
    team = MpiTeam()
    if team.size != launch.size:
        _refuse(launch, f"MPI sees {team.size}; use the mpirun of mpi4py's own MPI library, or srun's --mpi option")
    return team


def _refuse(launch: Launch, reason: str) -> NoReturn:
    """A launcher may end all ranks as soon as one has failed, so the others let the leader fail first."""
    if launch.rank == 0:
        raise NnetError(f"the launcher started {launch.size} ranks, but {reason}")
    time.sleep(_SECONDS_FOR_THE_LEADER)
    raise click.exceptions.Exit(1)


@contextmanager
def _ending_together(team: "MpiTeam") -> Iterator[None]:
    """A signal passes through, and ends this rank alone. The launcher then ends the others."""
    try:
        yield
    except click.exceptions.Exit:
        team.leave()
        raise
    except Exception as error:
        if not isinstance(error, EXPECTED_ERRORS):
            traceback.print_exc()
        complaint = explain(error) if isinstance(error, EXPECTED_ERRORS) else repr(error)
        shared = error if isinstance(error, TeamError) else team.fail(complaint)
        if shared is None:
            _log.error("rank %d: %s", team.rank, complaint)
            team.abort()
        if team.leads:
            _log.error("%s", shared)
        team.leave()
        raise click.exceptions.Exit(1) from None
