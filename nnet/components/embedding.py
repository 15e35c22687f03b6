"""A table of vectors for words or other symbols."""

from __future__ import annotations

import numpy as np

from nnet.components import summaries
from nnet.components.base import UpdatableComponent
from nnet.components.config_line import ConfigLine
from nnet.components.fields import DIMENSION, Array, integer, matrix
from nnet.components.scope import Scope
from nnet.components.weights import check_shapes, configured_dim, random_weights, weights_from_file
from nnet.tensor.expression import Tensor


class EmbeddingComponent(UpdatableComponent):
    """Each input column holds a symbol's number, or -1 for zeros. The output is their rows of `table`, side by side."""

    input_dim = integer(1, allowed=DIMENSION)
    table = matrix()

    examples = (
        "num-symbols=5 embedding-dim=3",
        "input-dim=3 num-symbols=7 embedding-dim=4 param-stddev=0.2 learning-rate=0.01 max-change=0.75",
    )

    @property
    def num_symbols(self) -> int:
        return len(self.table)

    @property
    def embedding_dim(self) -> int:
        return int(self.table.shape[1])

    @property
    def output_dim(self) -> int:
        return self.input_dim * self.embedding_dim

    def initialize(self, line: ConfigLine, random: np.random.Generator) -> None:
        if line.has("matrix"):
            self.table, _ = weights_from_file(line, with_bias=False, dims=("num-symbols", "embedding-dim"))
        else:
            rows, columns = configured_dim(line, "num-symbols"), configured_dim(line, "embedding-dim")
            self.table = random_weights(line, random, rows, columns)

    def check(self) -> None:
        check_shapes(self.table, None)
        DIMENSION.check("num-symbols", self.num_symbols)  # single precision holds no larger numbers exactly

    def parameters(self) -> dict[str, Array]:
        return {"table": self.table}

    def forward(self, scope: Scope) -> Tensor:
        return scope.lookup("table", scope.input())

    def describe(self, singular_values: bool) -> list[str]:
        return [*self.entries(f"{self.info_entries} num-symbols embedding-dim"), summaries.rms("table", self.table)]
