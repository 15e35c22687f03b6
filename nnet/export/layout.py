"""Views, concatenations and picked rows."""

from collections.abc import Sequence
from itertools import pairwise

from nnet.errors import NnetError
from nnet.export.matching import IndexMap, Region
from nnet.export.sizes import Size, Sizes, elements, least
from nnet.export.values import Value, apply, as_integers, concatenate, cut, expand, gather, reshape, transpose, zeros


def view(source: Value, dims: Sizes, index_map: IndexMap) -> Value:
    """Slices, reshapes and transposes. Windows that overlap become a slice for each tap."""
    axes, steps, starts = index_map
    moving = [axis for axis, dim in enumerate(dims) if dim != 1 and steps[axis] != 0]
    ranges: dict[int, tuple[Size, Size, Size]] = {}
    order: list[int] = []
    for number, start in enumerate(starts):
        own = sorted([axis for axis in moving if axes[axis] == number], key=lambda axis: -least(steps[axis]))
        step = steps[own[-1]] if own else 1
        if least(step) < 0 or any(steps[outer] != steps[inner] * dims[inner] for outer, inner in pairwise(own)):
            return _tap_by_tap(source, dims, index_map, own)
        ranges[number] = (start, elements([dims[axis] for axis in own]), step)
        order += own
    kept = reshape(cut(source, ranges), tuple([dims[axis] for axis in order]))
    ordered = transpose(kept, [order.index(axis) for axis in moving])
    return expand(reshape(ordered, tuple([dim if axis in moving else 1 for axis, dim in enumerate(dims)])), dims)


def _tap_by_tap(source: Value, dims: Sizes, index_map: IndexMap, overlapping: Sequence[int]) -> Value:
    fixed = [(dim, axis) for axis in overlapping if isinstance(dim := dims[axis], int)]
    if not fixed:
        raise NnetError("its window grows with the input")
    (taps, axis), (axes, steps, starts) = min(fixed), index_map
    parts = []
    for tap in range(taps):
        moved = [start + steps[axis] * tap if own == axes[axis] else start for own, start in enumerate(starts)]
        parts.append(view(source, (*dims[:axis], 1, *dims[axis + 1 :]), IndexMap(axes, steps, tuple(moved))))
    return concatenate(parts, axis)


def assemble(parts: Sequence[tuple[Region, Value]]) -> Value:
    """Splits the parts along an axis on which no two ranges partly overlap, and so on within each range."""
    if len(parts) == 1:
        return expand(parts[0][1], parts[0][0].dims)
    for axis in range(len(parts[0][0].dims)):
        spans = {(region.starts[axis], region.dims[axis]) for region, _ in parts}
        ordered = sorted(spans, key=lambda span: least(span[0]))
        if len(spans) > 1 and all(start + dim == following for (start, dim), (following, _) in pairwise(ordered)):
            groups = [[part for part in parts if part[0].starts[axis] == start] for start, _ in ordered]
            return concatenate(list(map(assemble, groups)), axis)
    raise NnetError("its parts cannot be concatenated")


def pick_rows(source: Value, rows: Value, has_gaps: bool) -> Value:
    """[outer, inner, terms, width], as in an `IndexedSum`. If the table `has_gaps`, its -1 reads an added zero row."""
    outer, inner, _, width = source.shape
    if has_gaps:
        source = concatenate([source, zeros((outer, inner, 1, width))], 2)
    rows = as_integers(rows)
    if rows.shape[:2] == (1, 1):
        return gather(source, reshape(rows, rows.shape[2:3]), 2)
    if (outer, inner) == (1, 1):
        return gather(reshape(source, source.shape[2:]), reshape(rows, rows.shape[:3]), 0)
    shape = (*(dim if dim != 1 else other for dim, other in zip(source.shape[:2], rows.shape, strict=False)),)
    source, rows = expand(source, shape + source.shape[2:]), expand(rows, (*shape, rows.shape[2], width))
    return apply("GatherElements", rows.shape, source, rows, axis=2)


def sum_into_rows(terms: Value, rows: Value, count: Size) -> Value:
    """Adds each of the terms to its row of `count`. Those with -1 go to an added row, which is dropped."""
    if rows.array is not None and isinstance(count, int) and rows.array.ravel().tolist() == list(range(count)):
        return terms
    shape = (*terms.shape[:2], count + 1, terms.shape[3])
    indexes = expand(as_integers(rows), terms.shape)
    return cut(
        apply("ScatterElements", shape, zeros(shape), indexes, terms, axis=2, reduction="add"), {2: (0, count, 1)}
    )
