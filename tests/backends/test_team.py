"""Finding the launcher, and a rank's share of the machine."""

import pytest

from nnet.backends import selection
from nnet.backends.team import Team, find_launch


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, (0, 1)),
        ({"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "8"}, (2, 8)),
        ({"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8"}, (5, 8)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, (0, 1)),  # a batch script, outside srun
        ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "PMI_RANK": "6", "PMI_SIZE": "8"}, (6, 8)),
        ({"PMI_RANK": "", "PMI_SIZE": "many"}, (0, 1)),
    ],
)
def test_launchers(environment, expected):
    assert find_launch(environment) == expected


@pytest.mark.parametrize(("neighbours", "requested", "threads"), [(1, "", 8), (3, "", 2), (16, "", 1), (2, "3", 3)])
def test_ranks_divide_the_cores_that_they_share(monkeypatch, neighbours, requested, threads):
    monkeypatch.setattr(selection, "usable_cores", lambda: set(range(8)))
    monkeypatch.setenv("OMP_NUM_THREADS", requested)
    team = Team()
    team.neighbours = neighbours
    assert selection.default_threads(team) == threads
