"""The elementwise operations and reductions of the expression language, defined by their NumPy form."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# `hash(a, b)` mixes the float32 bits of its arguments: start from a + b * HASH_SPREAD, then for each round
# xor with the value shifted right, and multiply. The top 24 bits are the result, scaled into [0, 1).
HASH_SPREAD = 0x9E3779B9
HASH_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 0x27D4EB2F))


_where: Callable[[Array, Array, Array], Array] = np.where


def _hash(first: Array, second: Array) -> Array:
    bits = [np.asarray(value, np.float32).view(np.uint32) for value in (first, second)]
    state = np.add(bits[0], np.multiply(bits[1], np.uint32(HASH_SPREAD)))
    for shift, factor in HASH_ROUNDS:
        state = np.multiply(state ^ (state >> np.uint32(shift)), np.uint32(factor))
    return np.asarray((state >> np.uint32(8)) * 2.0**-24, np.result_type(first, second))


# Comparisons give 0 or 1. `maximum` and `minimum` keep a NaN in their first argument.
ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "copy": lambda a: a,
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "maximum": lambda a, b: _where(a < b, b, a),
    "minimum": lambda a, b: _where(a > b, b, a),
    "greater": lambda a, b: (a > b).astype(np.result_type(a, b)),
    "equal": lambda a, b: (a == b).astype(np.result_type(a, b)),
    "where": lambda condition, a, b: _where(condition != 0, a, b),
    "floor": np.floor,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "hash": _hash,
}

# Operations that cost more than reading their result back from memory.
COSTLY = frozenset({"exp", "log", "tanh", "hash", "sqrt", "divide"})

# Each reduction's elementwise operation, and the value it starts from. Whether "max" keeps a NaN is left open.
REDUCTIONS = {"sum": ("add", 0.0), "max": ("maximum", -np.inf)}
