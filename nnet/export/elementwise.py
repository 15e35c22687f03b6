"""Elementwise operations and reductions. Activations that ONNX has an operator for are recognised by their form."""

from collections.abc import Sequence

from nnet.errors import NnetError
from nnet.export.sizes import Sizes
from nnet.export.values import Value, apply, as_reals, as_truths, constant, expand, integers

_OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "maximum": "Max",
    "minimum": "Min",
    "floor": "Floor",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "log": "Log",
    "tanh": "Tanh",
}
_COMPARISONS = {"greater": "Greater", "equal": "Equal"}


def elementwise(name: str, shape: Sizes, sources: Sequence[Value]) -> Value:
    if name == "copy":
        return expand(sources[0], shape)
    if name == "where":
        return apply("Where", shape, as_truths(sources[0]), *sources[1:])
    if name in _COMPARISONS:
        return as_reals(apply(_COMPARISONS[name], shape, *sources))
    if name not in _OPERATORS:
        raise NnetError(f"ONNX has no form of the operation '{name}'")
    value = apply(_OPERATORS[name], shape, *sources)
    return _one_offset(value) or _relu(value) or _sigmoid(value) or _log_softmax(value) or value


def reduction(name: str, shape: Sizes, source: Value) -> Value:
    axes = [axis for axis, dim in enumerate(shape) if dim != source.shape[axis]]
    if name == "sum":
        return apply("ReduceSum", shape, source, integers(*axes))
    return apply("ReduceMax", shape, source, axes=axes)


def _under(value: Value | None, operator: str, scalar: float | None = None) -> Value | None:
    """The first input of the value, if it has this operator, and this scalar as its second input."""
    if value is None or value.operator != operator or not (scalar is None or value.inputs[1].is_scalar(scalar)):
        return None
    return value.inputs[0]


def _one_offset(value: Value) -> Value | None:
    if (inner := _under(value, "Add")) is None or (argument := _under(inner, "Add")) is None:
        return None
    first, second = inner.inputs[1].array, value.inputs[1].array
    return None if first is None or second is None else apply("Add", value.shape, argument, constant(first + second))


def _relu(value: Value) -> Value | None:
    argument = _under(value, "Max", 0)
    return argument and apply("Relu", value.shape, argument)


def _sigmoid(value: Value) -> Value | None:
    if value.operator != "Div" or not value.inputs[0].is_scalar(1):
        return None
    argument = _under(_under(_under(value.inputs[1], "Add", 1), "Exp"), "Mul", -1)
    return argument and apply("Sigmoid", value.shape, argument)


def _log_softmax(value: Value) -> Value | None:
    if value.operator != "Sub":
        return None
    (shifted, normalizer), row_shape = value.inputs, (*value.shape[:-1], 1)
    if normalizer.shape != row_shape or _under(_under(_under(normalizer, "Log"), "ReduceSum"), "Exp") is not shifted:
        return None
    # A shift of each whole row changes nothing.
    argument = _under(shifted, "Sub")
    if not argument or argument.shape != value.shape or shifted.inputs[1].shape != row_shape:
        argument = shifted
    return apply("LogSoftmax", value.shape, argument, axis=-1)
