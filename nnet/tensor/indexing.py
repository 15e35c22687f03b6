"""Sums over rows that tables pick: lookups, scatters, and products with a sparse graph.

Tensors here are [outer, inner, rows, width], and tables [outer, inner, terms, 1]. Any axis but the third may be 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnet.tensor.expression import Rule, Tensor
from nnet.tensor.operations import Array
from nnet.tensor.program import Buffer


class Picked(NamedTuple):
    """Term k reads row `table[k]` of `value`, or row k if there is no table. A negative entry drops the term."""

    value: Tensor
    table: Tensor | None = None


def indexed_sum(factors: Sequence[Picked], table: Tensor | None = None, rows: int = 0) -> Tensor:
    """Each term is the product of its factors, and is added to its row of the result, which has `rows` rows.

    Without a table, term k is row k. The derivative is the same sum, with the result and a factor exchanged.
    """

    def rule(number: int) -> Rule:
        value, own = factors[number]
        others = [Picked(other.value.detach(), other.table) for at, other in enumerate(factors) if at != number]
        return lambda gradient: indexed_sum([Picked(gradient, table), *others], own, value.shape[2]).sum_to(value.shape)

    result = _folded("sum", factors, table, rows)
    return result.with_gradient(*((factor.value, rule(number)) for number, factor in enumerate(factors)))


def indexed_max(value: Tensor, table: Tensor, rows: int) -> Tensor:
    """The largest of the rows of `value` that the table sends to each row, or -inf. No gradient flows through it."""
    return _folded("max", [Picked(value)], table, rows)


def take(value: Tensor, table: Tensor) -> Tensor:
    return indexed_sum([Picked(value, table)])


class Lookup(NamedTuple):
    """`rows` [..., width] are those of a matrix that `table` [1, 1, terms, 1] names."""

    rows: Tensor
    table: Tensor


def look_up(matrix: Tensor, numbers: Tensor, owner: str) -> Lookup:
    """For numbers of any shape that come from outside. One that is neither -1 nor a row's makes the run fail."""
    (count, width), numbers = matrix.shape, numbers.detach()
    is_valid = numbers.floor().equals(numbers) * (numbers > -2) * (numbers < count)
    numbers.require(is_valid, lambda bad: f"{owner} takes whole numbers from -1 to {count - 1}, but got {bad:.8g}")
    safe = is_valid.choose(numbers, -1)
    table = safe.reshape(1, 1, -1, 1)

    def rule(gradient: Tensor) -> Tensor:
        return indexed_sum([Picked(gradient.reshape(1, 1, -1, width))], table, count).reshape(count, width)

    # The first axis stays apart, as a recurrence needs.
    rows = take(matrix.detach().reshape(1, 1, count, width), safe.reshape(numbers.shape[0], 1, -1, 1))
    return Lookup(rows.reshape(*numbers.shape, width).with_gradient((matrix, rule)), table)


def add_to_rows(matrix: Buffer, terms: Tensor, table: Tensor) -> None:
    """Add each of the terms [1, 1, terms, width] to its row of a variable, and touch no other row."""
    terms.graph.fold_into(matrix, "sum", terms.node, table.node)


def merge_repeats(terms: Tensor, table: Tensor, notes: Buffer) -> Tensor:
    """The terms, with all those of one row added into the last of them, and zeros in the place of the others.

    `notes` is a variable [rows, 1] to work in. Its contents do not matter, so it is never cleared.
    """
    count = terms.shape[2]
    terms.graph.fold_into(notes, "last", terms.constant(np.arange(count).reshape(table.shape)).node, table.node)
    lasts = take(Tensor.read(terms.graph, notes).reshape(1, 1, -1, 1), table)
    return indexed_sum([Picked(terms)], (table < 0).choose(-1, lasts), count)


def _folded(reduction: str, factors: Sequence[Picked], table: Tensor | None, rows: int) -> Tensor:
    graph = factors[0].value.graph
    tables = [own.node if own else None for own in (*(factor.table for factor in factors), table)]
    return Tensor(graph, graph.indexed(reduction, [factor.value.node for factor in factors], tables, rows))


class SparseForm:
    """Σ weight[k] a[first[k]] b[second[k]] c[third[k]], for tables that never change, such as a graph's arcs.

    The terms are kept in the order of each table, since a sum into rows that are in order runs in parallel on a GPU.
    """

    def __init__(self, tables: Sequence[Array], sizes: Sequence[int], weights: Array) -> None:
        self._sizes = sizes
        orders = [np.lexsort((tables[side - 1], tables[side])) for side in range(len(tables))]
        self._sorted = [[own[order].reshape(1, 1, -1, 1) for own in (*tables, weights)] for order in orders]

    def contract(self, *values: Tensor | None) -> Tensor:
        """Sums over the sides that are given, which leaves the one that is None."""
        free = next(side for side, value in enumerate(values) if value is None)
        given = {side: value for side, value in enumerate(values) if value}
        *tables, weights = map(next(iter(given.values())).constant, self._sorted[free])

        def rule(side: int) -> Rule:
            others = [value.detach() if value and at != side else None for at, value in enumerate(values)]
            return lambda gradient: self.contract(*others[:free], gradient, *others[free + 1 :])

        factors = [Picked(weights), *(Picked(value, tables[side]) for side, value in given.items())]
        result = _folded("sum", factors, tables[free], self._sizes[free])
        return result.with_gradient(*((value, rule(side)) for side, value in given.items()))
