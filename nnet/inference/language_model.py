"""The probabilities that a continuous-space n-gram model gives to words."""

from functools import cache
from typing import NamedTuple

import numpy as np

from nnet.backends.base import Backend
from nnet.compiler.lowering import lower
from nnet.compiler.state import NetworkState
from nnet.compiler.tracing import Request, Trace
from nnet.components.scope import TEST_MODE
from nnet.data.ngrams import Ngrams
from nnet.data.symbols import SymbolTable
from nnet.errors import NnetError
from nnet.model.context import depends_on_chunking, simple_context
from nnet.model.frame_keys import pack
from nnet.model.network import Network
from nnet.tensor.expression import Tensor
from nnet.tensor.graph import Graph
from nnet.tensor.operations import Array
from nnet.tensor.program import Buffer, Program

# Rows computed at once: for about one sentence, and for a text.
_FEW_ROWS, _MANY_ROWS = 32, 256


class _Pass(NamedTuple):
    program: Program
    histories: Buffer
    words: Buffer
    scores: Buffer


class LanguageModel:
    """A network from the numbers of `order - 1` words to the log-probabilities of the next."""

    def __init__(self, network: Network, table: SymbolTable, backend: Backend) -> None:
        if network.input_names != ["input"] or any(simple_context(network)) or depends_on_chunking(network, "output"):
            raise NnetError("an n-gram model computes each row of 'output' from one row of 'input', and nothing else")
        if (outputs := network.dim("output")) != table.size:
            raise NnetError(f"the network has {outputs} outputs, but {table.name} has {table.size} symbols")
        self.order = network.dim("input") + 1
        self._state, self._backend = NetworkState(network), backend
        self._pass_for = cache(self._compile)

    def log_probabilities(self, ngrams: Ngrams) -> Array:
        """Natural logarithms, one for each n-gram."""
        backend, count = self._backend, len(ngrams.words)
        rows = _FEW_ROWS if count < _MANY_ROWS // 2 else _MANY_ROWS
        program, histories, words, scores = self._pass_for(rows)
        result = np.empty(count)
        for start in range(0, count, rows):
            picked = np.arange(start, start + rows).clip(max=count - 1)
            backend.write(histories, ngrams.histories[picked])
            backend.write(words, ngrams.words[picked])
            backend.run(program)
            result[picked] = backend.read(scores).ravel()
        return result

    def _compile(self, rows: int) -> _Pass:
        graph, frames, words = Graph(self._backend.dtype), pack([0]), Buffer("words", (1, rows, 1))
        trace = Trace(graph, self._state, Request({"input": frames}, {"output": frames}, rows), TEST_MODE)
        output = trace.outputs["output"]
        total = output.exp().sum(-1)
        total.require(
            (total > 0.99) * (total < 1.01),
            lambda found: f"the outputs are not log-probabilities: their exponentials add up to {found:g}",
        )
        is_word = output.constant(np.arange(output.shape[-1])).equals(Tensor.read(graph, words))
        scores = is_word.choose(output, 0).sum(-1).export("scores")
        return _Pass(lower(graph), trace.inputs["input"], words, scores)
