"""Online natural gradient (Povey, Zhang and Khudanpur, 2015), without forming the preconditioned rows.

An estimator tracks the covariance of the rows of X as a low-rank matrix plus a multiple of the identity, and
holds a basis W such that X - X WᵀW is X times the smoothed inverse of that covariance, up to scale. Applying
I - WᵀW to each side of a weight gradient equals applying it to the inputs and the output derivatives. The rows
of W are orthogonal, with squared norms e, so with H = X Wᵀ the norm needed for rescaling is

    |X - H W|² = |X|² - Σ (2 - e) H².

Where the basis takes away nearly everything, that difference is mostly rounding error, and the norm is measured.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from math import prod
from typing import NamedTuple

import numpy as np

from nnet.backends.base import Backend
from nnet.compiler.tracing import Use
from nnet.components.preconditioning import Estimate, Preconditioning
from nnet.tensor.expression import Tensor, add_all, concatenate
from nnet.tensor.operations import Array
from nnet.tensor.program import Buffer
from nnet.tensor.windows import Block, Spliced

# Kaldi's constants: floors on the eigenvalues, absolute and relative to the largest; the cap on the forgetting
# rate; how many first calls all update the estimate; and the passes over the first minibatch.
_SMALLEST_EIGENVALUE = 1e-10
_SMALLEST_EIGENVALUE_RATIO = 5e-4
_FASTEST_FORGETTING = 0.9
_EAGER_CALLS = 10
_INITIAL_PASSES = 3
# The norm is measured once less than this share of it remains. That happens in the gradient of a wide layer that
# has few directions, such as a new output layer on a minibatch with few classes.
_LEAST_DERIVABLE_SHARE = 0.01
_LEAST_MEASURED_DIM = 256
_LASTING = ("directions", "excess", "floor", "remaining_share", "calls")


class Samples(NamedTuple):
    """The rows of X: those of all the matrices, each followed by a 1 if `with_ones`."""

    matrices: Sequence[Spliced]
    with_ones: bool = False
    tensors: Sequence[Tensor] = ()  # the matrices again, if none is spliced

    @classmethod
    def of_rows(cls, tensors: Sequence[Tensor]) -> "Samples":
        return cls([Spliced([Block.of_rows(tensor)]) for tensor in tensors], tensors=tensors)

    @property
    def rows(self) -> int:
        return sum(prod(matrix.row_shape) for matrix in self.matrices)

    def squared_norm(self) -> Tensor:
        return add_all(matrix.squared_norm() for matrix in self.matrices) + self.rows * self.with_ones

    def project(self, basis: Tensor) -> list[Tensor]:
        """H = X Wᵀ, for each matrix."""
        if not self.with_ones:
            return [matrix.times(basis) for matrix in self.matrices]
        last = basis.shape[1] - 1
        weights, bias = basis.slice(1, range(last)), basis.slice(1, range(last, last + 1)).reshape(-1)
        return [matrix.times(weights) + bias for matrix in self.matrices]

    def remaining_norm(self, projections: Sequence[Tensor], basis: Tensor) -> Tensor:
        """|X - H W|², which needs `tensors`."""
        removed = Samples.of_rows(projections).project(basis.transpose())
        return add_all((whole - part).square().total() for whole, part in zip(self.tensors, removed, strict=True))

    def correlate(self, projections: Sequence[Tensor]) -> Tensor:
        """J = Hᵀ X."""
        parts = [add_all(matrix.correlated(own) for matrix, own in zip(self.matrices, projections, strict=True))]
        if self.with_ones:
            parts.append(add_all(own.sum(0, 1) for own in projections).reshape(-1, 1))
        return concatenate(parts)


class Estimator:
    """One side of one component. The covariance is Rᵀ diag(excess) R + floor I, where R has orthonormal rows."""

    def __init__(self, name: str, settings: Estimate, dim: int) -> None:
        self.name, self._settings, self._dim, self._alpha = name, settings, dim, settings.alpha
        self._rank = rank = min(settings.rank, dim - 1)
        self._floor, self._excess = _SMALLEST_EIGENVALUE, np.full(rank, _SMALLEST_EIGENVALUE)
        # Kaldi's starting directions: row r has the columns r, r + rank, ..., and its first is a little larger.
        directions = (np.arange(dim) % rank == np.arange(rank)[:, None]) + 0.1 * np.eye(rank, dim)
        self._directions: Array = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        self._shrinkage = self._compute_shrinkage()
        initial_values = zip(("basis", "shrinkage"), self._device_values(), strict=True)
        self._state = [Buffer.holding(f"{name}.{part}", values) for part, values in initial_values]
        self._statistics = [Buffer(f"{name}.correlation", (rank, dim)), Buffer(f"{name}.squared_norm", ())]
        self._remaining, self._remaining_share = Buffer(f"{name}.remaining", ()), 0.0
        self._can_measure = False  # whether a program has instructions for the flag that asks for it
        self._calls = 0

    def observe(self, samples: Samples, turn: int, is_last: bool) -> tuple[Tensor, Tensor]:
        """The basis, and the factor that gives the preconditioned rows the norm of the original ones.

        `turn` counts the calls in one program. The last one's update of the estimate waits until the run is over.
        """
        squared_norm = samples.squared_norm()
        graph = squared_norm.graph

        def refine_now(flag: str) -> None:
            correlation = samples.correlate(samples.project(Tensor.read(graph, self._state[0])))
            graph.host(partial(self._refine, samples.rows), [correlation.node, squared_norm.node], self._state, flag)

        if self._calls + turn == 0:
            for _ in range(_INITIAL_PASSES if samples.rows > self._rank else 1):
                refine_now(f"start:{self.name}")
        basis, shrinkage = (Tensor.read(graph, buffer) for buffer in self._state)
        projections = samples.project(basis)
        if is_last:
            for value, variable in zip((samples.correlate(projections), squared_norm), self._statistics, strict=True):
                value.store(variable, f"estimate:{self.name}:{turn}")
        else:
            basis, shrinkage = basis.snapshot(), shrinkage.snapshot()
            refine_now(f"estimate:{self.name}:{turn}")

        weights, least = shrinkage.slice(0, range(self._rank)), shrinkage.slice(0, range(self._rank, self._rank + 1))
        removed = add_all((own.square() * weights).total() for own in projections)
        # Rounding must not take the difference below what the strongest shrinkage could leave.
        remaining = (squared_norm - removed).maximum(squared_norm * least.reshape())
        if samples.tensors and self._dim >= _LEAST_MEASURED_DIM:
            self._can_measure = True
            remaining.store(self._remaining)
            samples.remaining_norm(projections, basis).store(self._remaining, f"measure:{self.name}")
            remaining = Tensor.read(graph, self._remaining).snapshot()
        return basis, (remaining > 0).choose((squared_norm / remaining).sqrt(), 1)

    def flags(self, turns: int, frozen: bool) -> list[str]:
        """Those for the next run of a program that observes `turns` times. A frozen run leaves the estimate alone."""
        due = [f"estimate:{self.name}:{turn}" for turn in range(turns) if not frozen and self._is_due(turn)]
        measures = self._can_measure and self._remaining_share < _LEAST_DERIVABLE_SHARE
        return [f"start:{self.name}"] * self.is_new + [f"measure:{self.name}"] * measures + due

    def finish(self, backend: Backend, turns: int, rows: int, frozen: bool) -> None:
        """Call after each run, with the number of rows in its last turn."""
        if not frozen and self._is_due(turns - 1):
            values = self._refine(rows, *map(backend.read, self._statistics))
            for variable, value in zip(self._state, values, strict=True):
                backend.write(variable, value)
        self._calls += turns

    @property
    def is_new(self) -> bool:
        return self._calls == 0

    def snapshot(self) -> dict[str, Array]:
        """All that lasts from run to run. Refining replaces the arrays, so they need no copy."""
        return {part: np.asarray(getattr(self, f"_{part}")) for part in _LASTING}

    def restore(self, backend: Backend, parts: Mapping[str, Array]) -> None:
        for part in _LASTING:
            setattr(self, f"_{part}", parts[part] if parts[part].ndim else parts[part].item())
        self._shrinkage = self._compute_shrinkage()
        for variable, value in zip(self._state, self._device_values(), strict=True):
            backend.write(variable, value)

    def _is_due(self, turn: int) -> bool:
        return max(self._calls + turn - _EAGER_CALLS, 0) % self._settings.update_period == 0

    def _compute_shrinkage(self) -> Array:
        smoothing = self._floor * (1 + self._alpha) + self._alpha * self._excess.sum() / self._dim
        return np.asarray(self._excess / (self._excess + smoothing))

    def _device_values(self) -> tuple[Array, Array]:
        """W; and 2 - e, followed by the least share of a squared norm that can remain."""
        shrinkage = self._shrinkage
        return self._directions * np.sqrt(shrinkage)[:, None], np.append(2 - shrinkage, (1 - shrinkage.max()) ** 2)

    def _refine(self, count: int, correlation: Array, squared_norm: Array) -> tuple[Array, Array]:
        """One step of the power method on the covariance, after mixing in that of `count` new rows."""
        settings = self._settings
        if settings.num_minibatches_history:
            rate = 1 / settings.num_minibatches_history
        else:
            rate = min(-math.expm1(-count / settings.num_samples_history), _FASTEST_FORGETTING)
        # R times the mixed covariance.
        images = self._directions * ((1 - rate) * (self._excess + self._floor))[:, None]
        images += correlation * (rate / count / np.sqrt(self._shrinkage))[:, None]
        trace = rate / count * float(squared_norm) + (1 - rate) * (self._dim * self._floor + self._excess.sum())
        gram = images @ images.T
        if not math.isfinite(trace + gram.trace()):
            return self._device_values()

        if self._can_measure:
            shrinkage = self._shrinkage
            removed = np.einsum("rd,rd->r", correlation, self._directions) @ (np.sqrt(shrinkage) * (2 - shrinkage))
            self._remaining_share = float(1 - removed / squared_norm) if squared_norm else 1.0
        squares, rotation = np.linalg.eigh(gram)  # ascending
        least_square = (self._floor * (1 - rate)) ** 2
        eigenvalues = np.sqrt(np.maximum(squares, least_square))[::-1]
        self._directions = (rotation[:, ::-1] / eigenvalues).T @ images
        if squares[0] < max(least_square, squares[-1] * 1e-10):
            # The weakest directions are mostly rounding noise, and no longer orthogonal.
            self._directions = np.linalg.qr(self._directions.T)[0].T
        floor = (trace - eigenvalues.sum()) / (self._dim - self._rank)
        least = max(_SMALLEST_EIGENVALUE, _SMALLEST_EIGENVALUE_RATIO * eigenvalues[0])
        self._floor, self._excess = max(floor, least), np.maximum(eigenvalues - floor, least)
        self._shrinkage = self._compute_shrinkage()
        return self._device_values()


# For each estimator in a program: how many times it observes, and how many rows the last time.
Observations = dict[Estimator, tuple[int, int]]
# A change for each parameter, and the factor that it still lacks.
Direction = tuple[dict[str, Tensor], Tensor]


class NaturalGradient:
    """The estimators of one `Preconditioning`. A side of dimension 1 has nothing to precondition."""

    def __init__(self, name: str, declared: Preconditioning, arrays: Mapping[str, Array]) -> None:
        self.parameters, self._pools_uses = declared.parameters, declared.pools_uses
        self._units = len(np.atleast_2d(arrays[self.parameters[0]]))
        ends = list(accumulate(arrays[parameter].size // self._units for parameter in self.parameters))
        self._spans = [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]
        self._input, self._output = (
            Estimator(f"{name}.{self.parameters[0]}.{side}", settings, dim) if settings and dim > 1 else None
            for side, settings, dim in (("in", declared.columns, ends[-1]), ("out", declared.rows, self._units))
        )

    @property
    def estimators(self) -> list[Estimator]:
        return [side for side in (self._input, self._output) if side]

    def precondition(
        self, uses: Sequence[Use], gradients: dict[Tensor, Tensor], observations: Observations
    ) -> list[Direction]:
        """The directions that add up to that of `parameters`. Notes its estimators in `observations`."""
        groups = [uses] if self._pools_uses else [[use] for use in reversed(uses)]
        directions = []
        for turn, group in enumerate(groups):
            plain = summed_gradients(group, gradients, self.parameters)
            matrix = concatenate([gradient.reshape(self._units, -1) for gradient in plain.values()])
            factor, (inputs, outputs) = matrix.constant(1), self._samples(group, gradients)
            if self._input:
                samples = inputs or _rows(matrix)
                basis, own = self._input.observe(samples, turn, group is groups[-1])
                matrix, factor = matrix - matrix @ basis.transpose() @ basis, factor * own
                observations[self._input] = (len(groups), samples.rows)
            if self._output:
                samples = outputs or _rows(matrix.transpose())
                basis, own = self._output.observe(samples, turn, group is groups[-1])
                matrix, factor = matrix - basis.transpose() @ (basis @ matrix), factor * own
                observations[self._output] = (len(groups), samples.rows)
            parts = zip(plain.items(), self._spans, strict=True)
            changes = {name: matrix.slice(1, span).reshape(*gradient.shape) for (name, gradient), span in parts}
            directions.append((changes, factor))
        return directions

    def _samples(self, uses: Sequence[Use], gradients: dict[Tensor, Tensor]) -> tuple[Samples | None, Samples | None]:
        """What each side learns from, where that is not the summed gradient."""
        if self.parameters[0] in uses[0].per_row:
            rows = [gradients[use.per_row[self.parameters[0]]] for use in uses]
            return Samples.of_rows([own.reshape(own.shape[0], -1, own.shape[-1]) for own in rows]), None
        matrices, slopes = [], []
        for use in uses:
            if use.affine:
                matrix, output = use.affine
                frames = use.frames or range(output.shape[0])
                matrices.append(matrix.narrowed(frames))
                slopes.append(gradients[output].slice(0, frames))
        if matrices:
            return Samples(matrices, with_ones=len(self.parameters) > 1), Samples.of_rows(slopes)
        return None, None


def summed_gradients(uses: Sequence[Use], gradients: dict[Tensor, Tensor], names: Sequence[str]) -> dict[str, Tensor]:
    """By parameter."""
    return {name: add_all(gradients[use.parameters[name]] for use in uses) for name in names}


def _rows(matrix: Tensor) -> Samples:
    return Samples.of_rows([matrix.reshape(1, *matrix.shape)])
