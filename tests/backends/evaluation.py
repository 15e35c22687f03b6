"""Runs tensor expressions on a backend, and compares the results."""

import numpy as np

from nnet.compiler.lowering import lower
from nnet.tensor.expression import Tensor
from nnet.tensor.graph import Graph
from nnet.tensor.program import Buffer


def program_of(function, arrays, dtype=np.float32):
    """The program that stores each tensor of `function(*tensors)`, and the variables that receive them."""
    graph = Graph(dtype)
    inputs = [Buffer.holding(f"input{number}", np.asarray(array, dtype)) for number, array in enumerate(arrays)]
    results = function(*(Tensor.read(graph, buffer, tracked=True) for buffer in inputs))
    # NaN, so that an element that is not written shows, and so does one that is read first.
    outputs = [Buffer.holding("output", np.full(result.shape, np.nan)) for result in results]
    for result, output in zip(results, outputs, strict=True):
        result.store(output)
    return lower(graph), outputs


def evaluate(backend, function, *arrays):
    program, outputs = program_of(function, arrays, backend.dtype)
    backend.run(program)
    return [backend.read(output).copy() for output in outputs]


def assert_close(actual, expected):
    """Up to the rounding of sums whose terms are about as large as the largest result."""
    assert actual.shape == np.shape(expected)
    tolerance = 200 * np.finfo(actual.dtype).eps * max(1, np.abs(expected).max())
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)
