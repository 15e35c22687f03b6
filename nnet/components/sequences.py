"""What the components that see whole sequences share: their base class, a node's memory, and runs of frames."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnet.components import summaries
from nnet.components.base import UpdatableComponent
from nnet.components.config_line import ConfigLine, parse_real
from nnet.components.fields import NON_NEGATIVE, POSITIVE, Array, boolean, integer
from nnet.components.preconditioning import Estimate, Preconditioning
from nnet.components.scope import Scope
from nnet.components.weights import gaussian
from nnet.errors import NnetError
from nnet.tensor.expression import Tensor
from nnet.tensor.windows import Block, Spliced


class SequenceComponent(UpdatableComponent, abstract=True):
    """Reads more than a fixed window: all of its node's `memory`, or every earlier frame of its input, or both.

    Its parameters are declared by `shapes`. Natural gradient learns from the summed gradient of each of `layers`.
    """

    use_natural_gradient = boolean(True)
    rank_in = integer(20, allowed=POSITIVE)
    rank_out = integer(40, allowed=POSITIVE)

    @property
    def memory_columns(self) -> int:
        """The dimension of its node's `memory`, or 0 if it takes none."""
        raise NotImplementedError

    @property
    def direction(self) -> int:
        """1 if each frame depends on the one before it, -1 if on the one after it, or 0."""
        return 0

    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The parameters that its options call for, in order. The name of a bias ends in "bias"."""
        raise NotImplementedError

    def layers(self) -> Sequence[tuple[str, ...]]:
        """The parameters that, side by side, are the matrix of one affine map."""
        raise NotImplementedError

    def parameters(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in self.shapes()}

    def preconditioning(self) -> Sequence[Preconditioning]:
        inputs, outputs = (Estimate(rank, 4, num_minibatches_history=8.0) for rank in (self.rank_in, self.rank_out))
        return [Preconditioning(layer, inputs, outputs) for layer in self.layers() if self.use_natural_gradient]

    def fill(self, line: ConfigLine, random: np.random.Generator) -> None:
        """Weights are uniform within ±√(3 / fan-in) unless `param-stddev` is given, and biases are `bias-mean`."""
        stddev = NON_NEGATIVE.check("param-stddev", line.get("param-stddev", parse_real, 0.0))
        bias = line.get("bias-mean", parse_real, 0.1)
        for name, shape in self.shapes().items():
            values = gaussian(random, shape, 0)  # which refuses a size beyond the limit
            bound = 3**0.5 * (stddev if line.has("param-stddev") else shape[-1] ** -0.5)
            values += bias if name.endswith("bias") else random.uniform(-bound, bound, shape)
            setattr(self, name, values)

    def check(self) -> None:
        shapes = self.shapes()
        for name, field in self.fields.items():
            if isinstance(array := getattr(self, name), np.ndarray):
                found, expected = (" x ".join(map(str, shape)) for shape in (array.shape, shapes.get(name, (0,))))
                if found != expected and (array.size or name in shapes):
                    raise NnetError(f"{field.tokens[0]} must have {expected} elements, not {found}")

    def describe(self, singular_values: bool) -> list[str]:
        entries = self.entries(f"{UpdatableComponent.info_entries} {self.info_entries} use-natural-gradient")
        entries += self.entries("rank-in rank-out") * self.use_natural_gradient
        return entries + [summaries.rms(name.replace("_", "-"), array) for name, array in self.parameters().items()]


def product(scope: Scope, value: Tensor, weights: str) -> Tensor:
    """`value` [frames, sequences, columns] times the transpose of a matrix parameter."""
    return Spliced([Block.of_rows(value)]).times(scope.parameter(weights))


class Runs(NamedTuple):
    """A node's frames as runs of consecutive t, side by side. A short run is padded where a scan reaches it last."""

    rows: Array  # [steps, runs]: the frame, or -1
    places: Array  # [frames]: the position in `rows`

    @classmethod
    def of(cls, t: Array, x: Array, n: Array, direction: int) -> Runs:
        order = np.lexsort((t * direction, x, n))
        starts = np.r_[True, (np.diff(t[order]) != direction) | (np.diff(x[order]) != 0) | (np.diff(n[order]) != 0)]
        run = np.cumsum(starts) - 1
        step = np.arange(len(t)) - np.flatnonzero(starts)[run]
        rows, places = np.full((step.max() + 1, run[-1] + 1), -1), np.empty_like(order)
        step = step if direction > 0 else step.max() - step
        rows[step, run], places[order] = order, step * rows.shape[1] + run
        return cls(rows, places)

    def spread(self, value: Tensor) -> Tensor:
        """From [frames, sequences, columns] to [steps, runs * sequences, columns]."""
        return value.rows(self.rows.ravel()).reshape(len(self.rows), -1, value.shape[-1])

    def collect(self, value: Tensor) -> Tensor:
        """The inverse of `spread`."""
        return value.reshape(self.rows.size, -1, value.shape[-1]).rows(self.places)
