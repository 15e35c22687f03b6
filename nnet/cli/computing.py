"""The options that all programs which run a network share."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any

from nnet.cli.groups import F, group
from nnet.cli.program import no_effect, option

_log = logging.getLogger(__name__)

_OPTIMIZATIONS = """allocate-from-other allow-left-merge allow-right-merge backprop-in-place consolidate-model-update
convert-addition extend-matrices initialize-undefined memory-compression-level move-sizing-commands optimize
optimize-row-ops propagate-in-place remove-assignments snip-row-ops split-row-ops"""
_INTERNALS = """compiler.cache-capacity compiler.use-shortcut computation.debug debug-computation cuda-cache-memory
cuda-memory-proportion cuda-use-tensor-cores cuda-use-tf32-compute"""
_FIRST_TIME, _LAST_TIME = -(2**31), 2**31 - 1
_DERIVATIVE_TIMES = {
    "min-deriv-time": (_FIRST_TIME, "No gradient passes through frames before this t."),
    "max-deriv-time": (_LAST_TIME, "No gradient passes through frames after this t."),
    "max-deriv-time-relative": (_LAST_TIME, "The same, counted from the last output frame."),
}


def computing_options(trains: bool = False) -> Callable[[F], F]:
    """Passes `use_gpu` and `num_threads`. A program that trains also gets the limits on derivative times."""
    return group(
        option("use-gpu", "optional", "Whether to use a GPU.", choices=("yes", "no", "optional", "wait")),
        option(
            "num-threads",
            0,
            "CPU threads; 0 means all that may be used, within OMP_NUM_THREADS.",
            minimum=0,
            maximum=1024,
        ),
        option("profile", False, "At the end, log the passes and times of each layer or fused group."),
        _profiled,
        no_effect(*_INTERNALS.split(), *(f"optimization.{name}" for name in _OPTIMIZATIONS.split())),
        *(
            option(f"optimization.{name}", *meaning) if trains else no_effect(f"optimization.{name}")
            for name, meaning in _DERIVATIVE_TIMES.items()
        ),
    )


def _profiled(program: Callable[..., None]) -> Callable[..., None]:
    @wraps(program)
    def run(profile: bool, **given: Any) -> None:
        if not profile:
            return program(**given)
        from nnet.backends.base import Backend
        from nnet.backends.profile import Profile

        Backend.profile = measured = Profile()
        try:
            program(**given)
        finally:
            Backend.profile = None
        _log.info("Profile:\n%s", "\n".join(measured.lines()) if measured.seconds else "nothing was computed")

    return run
