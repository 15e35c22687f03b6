"""Kaldi's nnet3 networks, compiled for CPUs and GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nnet.api.model import Model, load
    from nnet.api.parameters import Parameters
    from nnet.api.running import Stream
    from nnet.errors import NnetError
    from nnet.linear import add, add_product, add_to, copy, matmul
    from nnet.tensor.pattern import Pattern, compress_patterns, normalize_signs, remove_trivial_axes, sort_tuple_axes

__all__ = [
    "Model",
    "NnetError",
    "Parameters",
    "Pattern",
    "Stream",
    "add",
    "add_product",
    "add_to",
    "compress_patterns",
    "copy",
    "load",
    "matmul",
    "normalize_signs",
    "remove_trivial_axes",
    "sort_tuple_axes",
]
_HOMES = {"Model": "api.model", "load": "api.model", "Parameters": "api.parameters", "Stream": "api.running"}
_HOMES |= {"NnetError": "errors"} | dict.fromkeys(("add", "add_product", "add_to", "copy", "matmul"), "linear")


def __getattr__(name: str) -> object:
    # Every program imports this package, so nothing is loaded until it is asked for.
    if name in __all__:
        globals()[name] = value = getattr(import_module(f"nnet.{_HOMES.get(name, 'tensor.pattern')}"), name)
        return value
    raise AttributeError(f"module 'nnet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
