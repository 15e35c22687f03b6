"""Checks and converts what callers pass: options, filenames, text and arrays."""

import io
import os
import sys
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np

from nnet.backends.base import Backend, DeviceArray
from nnet.components.config_line import suggestion
from nnet.errors import NnetError
from nnet.tensor.operations import Array
from nnet.tensor.program import Buffer, Program

T = TypeVar("T")
Filename = str | os.PathLike[str]
Option = bool | int | float | str
Limits = Mapping[str, tuple[float | None, float | None]]

_KINDS: dict[type, tuple[Any, str]] = {
    bool: (bool | np.bool_, "True or False"),
    int: (Integral, "an integer"),
    float: (Real, "a number"),
}


def checked_options(given: Mapping[str, Any], defaults: Mapping[str, Any], limits: Limits) -> dict[str, Any]:
    """The defaults, with the given values in their place. Each has its default's type."""
    options = dict(defaults)
    for name, value in given.items():
        if name not in defaults:
            raise NnetError(f"there is no option '{name}'{suggestion(name, defaults)}")
        kind = type(defaults[name])
        accepted, wanted = _KINDS.get(kind, (str, "a string"))
        if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool) or value != value:
            raise NnetError(f"{name} must be {wanted}, not {value!r}")
        least, most = limits.get(name, (None, None))
        if least is not None and value < least:
            raise NnetError(f"{name} must be at least {least}, not {value}")
        if most is not None and value > most:
            raise NnetError(f"{name} must be at most {most}, not {value}")
        options[name] = kind(value)
    return options


def chosen(kind: Callable[..., T], options: Mapping[str, Any]) -> T:
    """A named tuple, from those of the options that are its fields."""
    return kind(**{name: options[name] for name in vars(kind)["_fields"]})


def filename(name: Filename) -> str:
    """A string is one of Kaldi's extended filenames. A path is never taken for a command or a standard stream."""
    if isinstance(name, str):
        return name
    if not isinstance(name, os.PathLike):
        raise NnetError(f"expected a filename, got {type(name).__name__}")
    path = os.fsdecode(name)
    if path.rstrip().endswith("|"):
        raise NnetError(f"the path {path!r} would be taken for a command")
    return os.path.join(os.curdir, path)


def lines_of(text: str) -> list[str]:
    if not isinstance(text, str):
        raise NnetError(f"expected the text itself, got {type(text).__name__}")
    return [line.rstrip("\n") for line in io.StringIO(text.removeprefix("\ufeff"), newline=None)]


def is_on_gpu(values: object) -> bool:
    return "cupy" in sys.modules and isinstance(values, sys.modules["cupy"].ndarray)


def on_host(values: Any, name: str) -> Array:
    """Real numbers of any type, from a CuPy array or from whatever NumPy can convert."""
    try:
        array = np.asarray(values.get() if is_on_gpu(values) else values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise NnetError(f"{name} cannot be made an array: {error}") from None
    if array.dtype.kind not in "fiub":
        raise NnetError(f"{name} must be an array of real numbers, not {type(values).__name__} of {array.dtype}")
    return array


def floats(values: Any, name: str, *ranks: int) -> Array:
    """In single precision, on the host, with one of these numbers of axes."""
    array = on_host(values, name)
    if array.ndim not in ranks:
        raise NnetError(f"{name} must have {' or '.join(map(str, ranks))} axes, but the shape is {array.shape}")
    if array.dtype == np.float32:
        return array
    with np.errstate(over="ignore"):  # which the check for infinities reports
        return array.astype(np.float32)


def on_device(values: Array, backend: Backend) -> DeviceArray:
    """A new array in the backend's memory."""
    array, _ = backend.locate(Buffer.holding("result", values if values.size else np.zeros(1)), Program([]))
    return array[: values.size].reshape(values.shape)
