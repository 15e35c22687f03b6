"""The elementwise operations, on vectors.

In float32, the errors of exp, log and tanh are below 1.5, 3 and 9 units in the last place.
"""

from collections.abc import Callable, Sequence
from math import factorial, inf, log, nan

from nnet.backends.cpu.ir import Value, element_type
from nnet.tensor.operations import HASH_ROUNDS, HASH_SPREAD

_MANTISSA_BITS = 23
# ln 2 in two parts, so that a small integer times the first is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = log(2) - _LN2_HIGH


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.intrinsic("fmuladd", x, coefficient)
    return result


def _exp(x: Value) -> Value:
    """exp(x) = 2^n exp(r), with |r| <= ln(2) / 2. Results near the denormal range become 0."""
    lowest, rounder = -86.0, 1.5 * 2**_MANTISSA_BITS  # adding `rounder` leaves an integer in the low bits
    clamped = x.maximum(lowest).minimum(89.0)
    shifted = clamped.intrinsic("fmuladd", 1 / log(2), rounder)
    n = shifted - rounder
    r = n.intrinsic("fmuladd", -_LN2_LOW, n.intrinsic("fmuladd", -_LN2_HIGH, clamped))
    # 2^128 is no float32, so the power is halved and the series doubled.
    half_power = (shifted.cast("bitcast", "i32") + 126).binary("shl", _MANTISSA_BITS).cast("bitcast", "float")
    result = _polynomial(r, [2 / factorial(order) for order in range(8)]) * half_power
    return (x < lowest).select(x.like(0), result)


def _log(x: Value) -> Value:
    """log(2^n m) = n ln 2 + 2 atanh((m - 1) / (m + 1)), with m between the square roots of 1/2 and 2."""
    bits, bits_of_root_half = x.cast("bitcast", "i32"), 0x3F3504F3
    n = (bits - bits_of_root_half).binary("ashr", _MANTISSA_BITS)
    m = (bits - n.binary("shl", _MANTISSA_BITS)).cast("bitcast", "float")
    s = (m - 1) / (m + 1)
    series = s * _polynomial(s * s, [2 / order for order in (1, 3, 5, 7, 9)])
    result = (x < inf).select(n.cast("sitofp", "float").intrinsic("fmuladd", log(2), series), x)
    return (x > 0).select(result, x.equals(0).select(x.like(-inf), nan))


def _tanh(x: Value) -> Value:
    square = x * x
    series = x * _polynomial(square, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return (square < 1 / 16).select(series, x.like(1) - x.like(2) / (_exp(x + x) + 1))


def _float32_or_library(name: str, function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x) if element_type(x.type) == "float" else x.intrinsic(name)


def _hash(first: Value, second: Value) -> Value:
    bits = [value.cast("fptrunc", "float").cast("bitcast", "i32") for value in (first, second)]
    state = bits[0] + bits[1] * _signed(HASH_SPREAD)
    for shift, factor in HASH_ROUNDS:
        state = state.binary("xor", state.binary("lshr", shift)) * _signed(factor)
    return state.binary("lshr", 8).cast("sitofp", element_type(first.type)) * 2.0**-24


def _signed(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


VECTOR_OPERATIONS: dict[str, Callable[..., Value]] = {
    "copy": lambda a: a,
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "maximum": Value.maximum,
    "minimum": Value.minimum,
    "greater": lambda a, b: (a > b).select(a.like(1), 0),
    "equal": lambda a, b: a.equals(b).select(a.like(1), 0),
    "where": lambda condition, a, b: condition.equals(0).select(b, a),
    "floor": lambda a: a.intrinsic("floor"),
    "sqrt": lambda a: a.intrinsic("sqrt"),
    "exp": _float32_or_library("exp", _exp),
    "log": _float32_or_library("log", _log),
    "tanh": _float32_or_library("tanh", _tanh),
    "hash": _hash,
}
