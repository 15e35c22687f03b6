"""The compiled forward pass of a network that maps `input`, and perhaps `ivector`, to `output`."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from nnet.backends.base import Backend
from nnet.compiler.lowering import lower
from nnet.compiler.state import NetworkState
from nnet.compiler.tracing import Request, Trace
from nnet.components.scope import TEST_MODE
from nnet.errors import NnetError
from nnet.inference.options import InferenceOptions
from nnet.model.context import depends_on_chunking, full_context, ignores_extra_right_context, simple_context
from nnet.model.demand import NodeGraph
from nnet.model.files import Model
from nnet.model.frame_keys import pack
from nnet.model.network import Network
from nnet.tensor.expression import Tensor
from nnet.tensor.graph import Graph
from nnet.tensor.operations import Array
from nnet.tensor.program import Buffer, Program

__all__ = [
    "MOST_CACHED_PROGRAMS",
    "ChunkShape",
    "Compiled",
    "ForwardPass",
    "InferenceOptions",
    "Utterance",
    "priors_to_use",
]

MOST_CACHED_PROGRAMS = 256


class Utterance(NamedTuple):
    """`ivectors` is one vector, or a matrix with a row for every `online_ivector_period` frames."""

    key: str
    features: Array
    ivectors: Array | None = None


class ChunkShape(NamedTuple):
    """How many frames a chunk gives, and how many it reads before the first and after the last."""

    outputs: int
    left: int
    right: int

    def input_times(self, subsampling: int) -> Array:
        """Counted from the first output frame."""
        return np.arange(-self.left, (self.outputs - 1) * subsampling + self.right + 1)


class Compiled(NamedTuple):
    program: Program
    inputs: dict[str, Buffer]
    output: Buffer


def priors_to_use(model: Model, options: InferenceOptions) -> Array | None:
    if options.use_priors and model.transition_model is None:
        raise NnetError("--use-priors=true needs a .mdl, but this is a raw model")
    return model.priors if options.use_priors else None


class ForwardPass:
    """Compiles a program for each shape of chunk and number of chunks. All of them share the parameters."""

    def __init__(self, network: Network, options: InferenceOptions, priors: Array | None = None) -> None:
        # As in Kaldi, a node that no output needs has no say in the modulus, and so in the size of chunks.
        kept = network.ancestors(network.output_names + network.input_names)
        network = Network({name: network.nodes[name] for name in kept}, network.components)
        self.network, self.options = network, options
        kaldis_context = simple_context(network)  # which also refuses a network that is not of this kind
        self.depends_on_chunking = depends_on_chunking(network, "output")
        self.sees_end_of_chunk = self.depends_on_chunking and not ignores_extra_right_context(network)
        self.is_recurrent = NodeGraph(network, ["output"]).has_cycle
        self.left_context, self.right_context = kaldis_context if self.depends_on_chunking else full_context(network)
        self.output_dim = network.dim("output")
        if priors is not None and (len(priors) != self.output_dim or not (priors > 0).all()):
            raise NnetError(f"the priors must be {self.output_dim} positive numbers, one for each output")
        self._priors, self.state = priors, NetworkState(network)
        self.compile = lru_cache(MOST_CACHED_PROGRAMS)(self._compile)

    def run(self, backend: Backend, shape: ChunkShape, features: Array, ivectors: Array | None = None) -> Array:
        """From [input frames, chunks, dim] to [output frames, chunks, dim], which is valid until the next run."""
        program, inputs, output = self.compile(shape, features.shape[1], backend.dtype)
        for name, values in (("input", features), ("ivector", ivectors)):
            if name in inputs and values is not None:
                backend.write(inputs[name], values)
        backend.run(program)
        return backend.read(output)

    def _compile(self, shape: ChunkShape, chunks: int = 1, dtype: DTypeLike = np.float32) -> Compiled:
        options, graph = self.options, Graph(dtype)
        inputs = {"input": pack(shape.input_times(options.frame_subsampling_factor))}
        if "ivector" in self.network.input_names:
            inputs["ivector"] = pack([0])
        outputs = {"output": pack(np.arange(shape.outputs) * options.frame_subsampling_factor)}
        trace = Trace(graph, self.state, Request(inputs, outputs, chunks), TEST_MODE)
        variable = self.finished(trace.outputs["output"])
        return Compiled(lower(graph), trace.inputs, variable)

    def finished(self, output: Tensor) -> Buffer:
        """A variable that gets the network's output after the priors, the scale and the exponential."""
        if self._priors is not None:
            output -= output.constant(self._priors).log()
        output *= self.options.acoustic_scale
        return (output.exp() if self.options.apply_exp else output).export("output")
