"""A network's derivatives as a program, and their check against finite differences."""

from typing import NamedTuple

import numpy as np
import pytest

from nnet.backends.reference import ReferenceBackend
from nnet.compiler.lowering import lower
from nnet.compiler.state import NetworkState
from nnet.compiler.tracing import Request, Trace
from nnet.components.scope import Mode
from nnet.model.context import simple_context
from nnet.model.frame_keys import pack
from nnet.tensor.expression import Tensor, differentiate
from nnet.tensor.graph import Graph
from nnet.tensor.program import Buffer
from nnet.training.natural_gradient import summed_gradients
from tests.random_data import network_of

TRAINING = Mode(training=True)


class Compiled(NamedTuple):
    program: object
    objective: Buffer
    output: Buffer
    gradients: dict  # by the parameter's variable


def compile_with_gradients(config, backend, mode=TRAINING, frames=(0, 1, 2, 4, 7), sequences=3):
    """The objective is a fixed random combination of the outputs."""
    network, random = network_of(config, statistics=True), np.random.default_rng(0)
    state, graph = NetworkState(network, trainable=True), Graph(backend.dtype)
    left, right = simple_context(network)
    inputs = {"input": pack(np.arange(-left - 2, frames[-1] + right + 3))}
    trace = Trace(graph, state, Request(inputs, {"output": pack(frames)}, sequences), mode)
    backend.write(trace.inputs["input"], random.standard_normal(trace.inputs["input"].shape))
    output = trace.outputs["output"]
    weights = Tensor.read(graph, Buffer.holding("weights", random.standard_normal(output.shape)))
    objective = (output.detach() * weights).total().export("objective")
    gradients = differentiate([(output, weights)])
    exported = {
        state.parameter(component, name): gradient.export(name)
        for component, uses in trace.uses.items()
        if uses
        for name, gradient in summed_gradients(uses, gradients, list(state.components[component].parameters())).items()
    }
    stored = output.export("output")
    return Compiled(lower(graph), objective, stored, exported)


def live_units(gradient):
    """Which units of an affine layer to check. A few may feed inputs that have no derivative, such as a mask."""
    live = gradient.reshape(len(gradient), -1).any(axis=1)
    return live | (live.mean() <= 0.75)


def check_finite_differences(config, mode=TRAINING, probe=None, probe_scale=1):
    """Returns how many parameter arrays it checked.

    `probe` names an affine layer that stands for the input of what follows it. Its gradient is `probe_scale` times
    the derivative, and only its `live_units` are moved.
    """
    backend, random, step = ReferenceBackend(np.float64), np.random.default_rng(1), 1e-6
    program, objective, _, gradients = compile_with_gradients(config, backend, mode)
    backend.run(program)
    analytic = {variable: backend.read(gradient).copy() for variable, gradient in gradients.items()}
    for variable, gradient in analytic.items():
        start, direction, values = backend.read(variable).copy(), random.standard_normal(variable.shape), []
        is_probe = variable.name.startswith(f"{probe}.")
        if is_probe:
            direction[~live_units(gradient)] = 0
        for sign in (1, -1, 0):
            backend.write(variable, start + sign * step * direction)
            backend.run(program)
            values.append(float(backend.read(objective)))
        numeric = (values[0] - values[1]) / (2 * step) * (probe_scale if is_probe else 1)
        assert np.vdot(gradient, direction) == pytest.approx(numeric, rel=1e-5, abs=1e-6), variable.name
    return len(analytic)
