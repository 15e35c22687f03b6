"""The options that all programs which run a network share."""

from collections.abc import Callable
from typing import Any, TypeVar

from nnet.cli.program import no_effect, option, refused

F = TypeVar("F", bound=Callable[..., Any])

_OPTIMIZATIONS = """allocate-from-other allow-left-merge allow-right-merge backprop-in-place consolidate-model-update
convert-addition extend-matrices initialize-undefined memory-compression-level move-sizing-commands optimize
optimize-row-ops propagate-in-place remove-assignments snip-row-ops split-row-ops"""
_INTERNALS = """compiler.cache-capacity compiler.use-shortcut computation.debug debug-computation cuda-cache-memory
cuda-memory-proportion cuda-use-tensor-cores cuda-use-tf32-compute"""
_DERIVATIVE_TIMES = {"min-deriv-time": -(2**31), "max-deriv-time": 2**31 - 1, "max-deriv-time-relative": 2**31 - 1}


def computing_options(trains: bool = False) -> Callable[[F], F]:
    """Passes `use_gpu` and `num_threads`. The limits on derivative times matter only to a program that trains."""
    decorators: list[Callable[[F], F]] = [
        option("use-gpu", "optional", "Whether to use a GPU.", choices=("yes", "no", "optional", "wait")),
        option(
            "num-threads",
            0,
            "CPU threads; 0 means all that may be used, within OMP_NUM_THREADS.",
            minimum=0,
            maximum=1024,
        ),
        no_effect(*_INTERNALS.split(), *(f"optimization.{name}" for name in _OPTIMIZATIONS.split())),
        *(
            refused(f"optimization.{name}", default) if trains else no_effect(f"optimization.{name}")
            for name, default in _DERIVATIVE_TIMES.items()
        ),
    ]

    def declare(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return declare
