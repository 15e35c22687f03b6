"""Kaldi's nnet3 networks, compiled for CPUs and GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nnet.errors import NnetError
    from nnet.linear import add, add_product, add_to, copy, matmul
    from nnet.tensor.pattern import Pattern

__all__ = ["NnetError", "Pattern", "add", "add_product", "add_to", "copy", "matmul"]


def __getattr__(name: str) -> object:
    # Every program imports this package, so nothing is loaded until it is asked for.
    if name not in __all__:
        raise AttributeError(f"module 'nnet' has no attribute {name!r}")
    module = {"NnetError": "errors", "Pattern": "tensor.pattern"}.get(name, "linear")
    return getattr(import_module(f"nnet.{module}"), name)
