"""A whole LSTM layer as one component, which can attend to a memory with its cell state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from nnet.components.additive_attention import AttendingComponent, no_matrix
from nnet.components.config_line import ConfigLine, parse_boolean
from nnet.components.fields import (
    DIMENSION,
    MAX_DIM,
    NON_NEGATIVE,
    Allowed,
    boolean,
    empty,
    integer,
    matrix,
    real,
    vector,
)
from nnet.components.scope import Scope
from nnet.components.sequences import Runs, product
from nnet.errors import NnetError
from nnet.tensor.expression import Tensor
from nnet.tensor.scan import Scan

_OPTIONAL_DIMENSION = Allowed(f"between 0 and {MAX_DIM}", lambda value: 0 <= value <= MAX_DIM)
_CLOCKWORK_FORGET_BIAS = 5.0


class AttentionLstmComponent(AttendingComponent):
    """From the input x, the previous h' and c', and the context z that the query c' finds in the memory:

        (i, f, o, g) = W_x x + b + k (W_h h' + W_c z),
        c = k sigmoid(f) c' + sigmoid(i) tanh(g),    h = sigmoid(o) tanh(c).

    The output is h, or W_d h + b_d. A `memory_dim` of 0 leaves z out. k is 1, or with `use_resets` a last column of
    the input. Each run of consecutive frames starts from h' = c' = 0 and k = 1.
    """

    feature_dim = integer(allowed=DIMENSION, option="input-dim", token="<InputDim>")
    cell_dim = integer(allowed=DIMENSION)
    memory_dim = integer(0, allowed=_OPTIONAL_DIMENSION)
    attention_dim = integer(lambda self: self.cell_dim if self.memory_dim else 0, allowed=_OPTIONAL_DIMENSION)
    projection_dim = integer(0, allowed=_OPTIONAL_DIMENSION)
    use_resets = boolean(False)
    reverse = boolean(False)
    clipping_threshold = real(0.0, allowed=NON_NEGATIVE)
    input_weights = matrix()
    recurrent_weights = matrix()
    bias = vector()
    projection_weights = matrix(no_matrix)
    projection_bias = vector(empty)
    context_weights = matrix(no_matrix)

    info_entries = (
        "cell-dim memory-dim? attention-dim? projection-dim? use-mask? use-resets? reverse? clipping-threshold?"
    )
    examples = (
        "input-dim=3 cell-dim=4 memory-dim=5",
        "input-dim=4 cell-dim=3 memory-dim=2 attention-dim=6 projection-dim=5 use-mask=true use-resets=true"
        " clipping-threshold=1000 clockwork-forget-bias=true rank-in=2 rank-out=3",
        "input-dim=2 cell-dim=3 reverse=true use-natural-gradient=false",
    )

    @property
    def input_dim(self) -> int:
        return self.feature_dim + self.use_resets

    @property
    def output_dim(self) -> int:
        return self.projection_dim or self.cell_dim

    @property
    def direction(self) -> int:
        return -1 if self.reverse else 1

    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        size, outputs = self.cell_dim, self.projection_dim
        shapes: dict[str, tuple[int, ...]] = {"input_weights": (4 * size, self.feature_dim)}
        shapes |= {"recurrent_weights": (4 * size, size), "bias": (4 * size,)}
        if outputs:
            shapes |= {"projection_weights": (outputs, size), "projection_bias": (outputs,)}
        if self.memory_dim:
            shapes |= {"context_weights": (4 * size, self.memory_dim), **self.attention_shapes(size)}
        return shapes

    def layers(self) -> Sequence[tuple[str, ...]]:
        gates = ("input_weights", "recurrent_weights", *["context_weights"] * bool(self.memory_dim), "bias")
        projection = [("projection_weights", "projection_bias")] * bool(self.projection_dim)
        return [gates, *projection, *(super().layers() if self.memory_dim else ())]

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        line.require("input-dim", str)
        self.require(line, "cell_dim")
        vars(self).setdefault("attention_dim", self.fields["attention_dim"].default_for(self))
        self._check_options()
        self.fill(line, random)
        if line.get("clockwork-forget-bias", parse_boolean, False):
            self.bias[self.cell_dim : 2 * self.cell_dim] = _CLOCKWORK_FORGET_BIAS

    def check(self) -> None:
        self._check_options()
        super().check()

    def _check_options(self) -> None:
        if self.memory_dim:
            DIMENSION.check("attention-dim", self.attention_dim)
        elif self.attention_dim or self.use_mask:
            raise NnetError("attention-dim and use-mask need a memory-dim")

    def forward(self, scope: Scope) -> Tensor:
        t, n = (index[:, 0] for index in np.broadcast_arrays(*scope.frame_indexes()))
        runs, size = Runs.of(t, scope.x_indexes(), n, self.direction), self.cell_dim
        x = runs.spread(scope.input())
        steps, width, _ = x.shape
        # A scan's gradient flows if that of anything in it does.
        read = [x, scope.parameter("bias"), *([scope.memory()[0]] if self.memory_dim else [])]
        scan = Scan(x.graph, steps, self.reverse, any(value.tracked for value in read))

        def previous(name: str) -> Tensor:
            if steps > 1:
                return scan.delayed(name, (steps, width, size), self.direction)
            return scope.carried(name, (1, width, size)) or x.constant(np.zeros((1, width, size)))

        cell, keep = previous("cell"), self._keep(scope, x)
        driven = product(scope, x.slice(-1, range(self.feature_dim)), "input_weights") + scope.parameter("bias")
        fed_back = product(scope, previous("hidden"), "recurrent_weights")
        if self.memory_dim:
            context = self.attend(scope, cell, n[runs.rows.max(axis=0)][None])
            fed_back += product(scope, context, "context_weights")
        gates = self._clipped(driven + fed_back * keep)
        i, f, o, g = (gates.slice(-1, range(start, start + size)) for start in range(0, 4 * size, size))
        cell = f.sigmoid() * cell * keep + i.sigmoid() * g.tanh()
        state = {"cell": cell, "hidden": o.sigmoid() * cell.tanh()}
        scan.close(state)
        for name, value in state.items():
            scope.expose(name, value)
        output = runs.collect(state["hidden"])
        if self.projection_dim:
            return product(scope, output, "projection_weights") + scope.parameter("projection_bias")
        return output

    def _keep(self, scope: Scope, x: Tensor) -> Tensor | float:
        """k. At the start of a run there is no state to drop, and a k of 0 would only keep the context out."""
        if not self.use_resets:
            return 1.0
        steps, width, _ = x.shape
        has_started = np.arange(steps)[:: self.direction, None, None] > 0
        scope.expose("started", x.constant(1).broadcast((1, width, 1)))
        started = scope.carried("started", (1, width, 1)) or x.constant(has_started)
        return started.choose(x.slice(-1, range(self.feature_dim, self.input_dim)), 1)

    def _clipped(self, gates: Tensor) -> Tensor:
        if not (limit := self.clipping_threshold):
            return gates
        return gates.with_gradient((gates, lambda gradient: gradient.maximum(-limit).minimum(limit)))
