"""How a component asks for natural gradient: `UpdatableComponent.preconditioning` returns these declarations.

What the estimates learn from follows from how `forward` took the parameters: the two sides of the product after
`scope.affine` or `scope.times`, the gradient at each row after `scope.per_row`, and otherwise the rows and then the
columns of the summed gradient.
"""

from typing import NamedTuple


class Estimate(NamedTuple):
    """The settings of one estimate of a covariance. The rank is cut to one less than the dimension."""

    rank: int = 40
    update_period: int = 1
    alpha: float = 4.0
    num_samples_history: float = 2000.0
    num_minibatches_history: float = 0.0  # if positive, it takes the place of num_samples_history


class Preconditioning(NamedTuple):
    """`parameters` side by side are one matrix: a lone vector is a row, and a vector after a matrix a column."""

    parameters: tuple[str, ...]
    columns: Estimate  # mixes the matrix's columns: the input side of a product
    rows: Estimate | None = None
    pools_uses: bool = True  # whether the nodes that share the component make one call to natural gradient, or one each
