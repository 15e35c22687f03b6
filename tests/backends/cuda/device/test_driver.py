"""Choosing a card, with a stand-in for the driver."""

import os
import subprocess
import sys
from typing import NamedTuple

import pytest

from nnet.backends.cuda.device.driver import SIGNATURES, Driver
from nnet.backends.selection import GpuBusyError, NoGpuError
from tests.backends.cuda.emulated_cublas import Entry
from tests.conftest import ROOT

SHARED, PROHIBITED, EXCLUSIVE = 0, 2, 3
OUT_OF_MEMORY, UNAVAILABLE, NO_DEVICE = 2, 46, 100
FIRST_HANDLE = 70


class Card(NamedTuple):
    free_bytes: int = 1
    mode: int = SHARED
    status: int = 0  # of making a context


class StandInDriver:
    """`held` lists the cards on which the process has a context."""

    def __init__(self, *cards):
        self.held, self.current = [], []

        def give(result, value):
            result.value = value

        def retain(context, handle):
            if not cards[handle - FIRST_HANDLE].status:
                self.held.append(handle - FIRST_HANDLE)
                context.value = handle
            return cards[handle - FIRST_HANDLE].status

        functions = {
            "cuInit": lambda flags: 0 if cards else NO_DEVICE,
            "cuGetErrorString": lambda status, text: give(text, b"status %d" % status),
            "cuDeviceGetCount": lambda count: give(count, len(cards)),
            "cuDeviceGet": lambda handle, number: give(handle, FIRST_HANDLE + number),
            "cuDeviceGetAttribute": lambda mode, attribute, handle: give(mode, cards[handle - FIRST_HANDLE].mode),
            "cuDevicePrimaryCtxRetain": retain,
            "cuDevicePrimaryCtxRelease_v2": lambda handle: self.held.remove(handle - FIRST_HANDLE),
            "cuCtxPushCurrent_v2": lambda context: self.current.append(context.value),
            "cuCtxPopCurrent_v2": lambda context: give(context, self.current.pop()),
            "cuMemGetInfo_v2": lambda free, total: give(free, cards[self.current[-1] - FIRST_HANDLE].free_bytes),
        }
        vars(self).update({name: Entry(functions[name]) for name in SIGNATURES})


@pytest.mark.parametrize(
    ("cards", "chosen"),
    [
        ([Card(5 << 30), Card(70 << 30), Card(9 << 30)], 1),
        ([Card(7), Card(7)], 0),
        ([Card(9, status=OUT_OF_MEMORY), Card(9, PROHIBITED, UNAVAILABLE), Card(1)], 2),
        ([Card(9, EXCLUSIVE, UNAVAILABLE), Card(8, EXCLUSIVE), Card(9, EXCLUSIVE)], 1),
    ],
)
def test_only_the_chosen_card_stays_held(cards, chosen):
    library = StandInDriver(*cards)
    assert Driver(library).claim_card() == chosen
    assert (library.held, library.current) == ([chosen], [])


@pytest.mark.parametrize(
    ("cards", "kind", "reason"),
    [
        ([], NoGpuError, "status 100"),
        ([Card(1, PROHIBITED, UNAVAILABLE)], NoGpuError, "GPU 0: .* status 46"),
        ([Card(1, EXCLUSIVE, UNAVAILABLE)] * 2, GpuBusyError, "exclusive mode"),
    ],
)
def test_no_usable_card(cards, kind, reason):
    with pytest.raises(NoGpuError, match=reason) as caught:
        Driver(StandInDriver(*cards)).claim_card()
    assert caught.type is kind


@pytest.mark.parametrize(("local_rank", "chosen"), [(0, 0), (1, 1), (2, 2), (4, 1)])
def test_ranks_take_the_cards_in_turn(local_rank, chosen):
    library = StandInDriver(Card(1, EXCLUSIVE), Card(2), Card(9))
    assert Driver(library).claim_card(local_rank) == chosen
    assert library.held == [chosen]


def test_without_a_card_cupy_is_never_imported(checkout_environment):
    script = "import sys; from nnet.backends.selection import *; select_backend(); print('cupy' in sys.modules)"
    environment = {**checkout_environment(), "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert result.stdout == "False\n"


def test_the_gpu_check_fails_without_a_card():
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, ROOT / "tools" / "gpu-check"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert result.stderr.endswith("there is no usable GPU\n")
