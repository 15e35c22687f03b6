"""Components whose output is one trainable vector."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnet.components import summaries
from nnet.components.base import UpdatableComponent
from nnet.components.config_line import ConfigLine
from nnet.components.fields import DIMENSION, NON_EMPTY, Array, boolean, integer, vector
from nnet.components.preconditioning import Estimate, Preconditioning
from nnet.components.scope import Scope
from nnet.components.weights import configured_dim, random_vector
from nnet.tensor.expression import Tensor


# Kaldi can write the options in `without`, but cannot read them back.
class ConstantComponent(UpdatableComponent, without=["l2_regularize"]):
    """y = output, at every frame. It reads no input."""

    output = vector(allowed=NON_EMPTY)
    is_updatable = boolean(True)
    use_natural_gradient = boolean(True)

    own_entries = "output-dim is-updatable use-natural-gradient"
    examples = (
        "output-dim=4 output-stddev=1",
        "output-dim=5 output-mean=0.5 use-natural-gradient=false max-change=0.01",
        "output-dim=3 output-mean=2 is-updatable=false",
    )

    @property
    def input_dim(self) -> int:
        return self.output_dim

    @property
    def output_dim(self) -> int:
        return len(self.output)

    @property
    def time_offsets(self) -> tuple[int, ...]:
        return ()

    def forward(self, scope: Scope) -> Tensor:
        t, n = scope.frame_indexes()
        return scope.per_row("output", (len(t), n.shape[1], self.output_dim))

    def parameters(self) -> dict[str, Array]:
        return {"output": self.output} if self.is_updatable else {}

    def preconditioning(self) -> Sequence[Preconditioning]:
        # Kaldi pools the uses of only those components that read their own frame.
        return [
            Preconditioning(("output",), Estimate(), pools_uses=bool(self.time_offsets))
        ] * self.use_natural_gradient

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        self.output = random_vector(line, random, "output", configured_dim(line, "output-dim"), mean=0.0)

    def describe(self, singular_values: bool) -> list[str]:
        return [
            *self.entries(self.info_entries),
            type(self).__name__,
            *self.entries(self.own_entries),
            summaries.moments("output", self.output),
        ]


class ConstantFunctionComponent(ConstantComponent, without=["max_change"]):
    """y = output, at the frames where the input exists."""

    input_dim = integer(allowed=DIMENSION)
    output = vector(allowed=NON_EMPTY)
    is_updatable = boolean(True)
    use_natural_gradient = boolean(True)

    own_entries = f"input-dim {ConstantComponent.own_entries}"
    examples = (
        "input-dim=3 output-dim=4 output-stddev=1",
        "input-dim=4 output-dim=4 output-mean=0.5 use-natural-gradient=false learning-rate-factor=2",
        "input-dim=2 output-dim=3 output-mean=2 is-updatable=false",
    )

    @property
    def time_offsets(self) -> tuple[int, ...]:
        return (0,)

    def forward(self, scope: Scope) -> Tensor:
        # The layers before it were computed, so they are owed a gradient.
        value, output = scope.input(), super().forward(scope)
        return output.with_gradient(
            (output, lambda gradient: gradient), (value, lambda gradient: gradient.constant(0).broadcast(value.shape))
        )
