"""Kaldi's nnet3 networks, compiled for CPUs and GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nnet.errors import NnetError
    from nnet.linear import add, add_product, add_to, copy, matmul
    from nnet.tensor.pattern import Pattern, compress_patterns, normalize_signs, remove_trivial_axes, sort_tuple_axes

__all__ = [
    "NnetError",
    "Pattern",
    "add",
    "add_product",
    "add_to",
    "compress_patterns",
    "copy",
    "matmul",
    "normalize_signs",
    "remove_trivial_axes",
    "sort_tuple_axes",
]


def __getattr__(name: str) -> object:
    # Every program imports this package, so nothing is loaded until it is asked for.
    if name in __all__:
        for module in ("errors", "tensor.pattern", "linear"):
            if value := getattr(import_module(f"nnet.{module}"), name, None):
                globals()[name] = value
                return value
    raise AttributeError(f"module 'nnet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
