"""Products, as the MatMul and Conv with constant weights that runtimes pack and quantise."""

from functools import reduce

from nnet.export.matching import IndexMap
from nnet.export.sizes import Size, Sizes, elements, least
from nnet.export.values import Value, apply, constant, cut, expand, reshape, transpose, with_rank


def product(left: Value, right: Value, shape: Sizes) -> Value:
    """The sum of `left * right` over the axes that `shape` lacks."""
    if left.array is not None and right.array is None:
        left, right = right, left
    rank = max(len(left.shape), len(right.shape))
    left, right = with_rank(left, rank), with_rank(right, rank)
    kept, summed = range(len(shape)), list(range(len(shape), rank))
    depth = tuple([left.shape[axis] if left.shape[axis] != 1 else right.shape[axis] for axis in summed])
    left, right = (expand(side, side.shape[: len(shape)] + depth) for side in (left, right))
    rows = [axis for axis in kept if right.shape[axis] == 1]
    columns = [axis for axis in kept if axis not in rows and left.shape[axis] == 1]
    shared = [axis for axis in kept if axis not in rows + columns]
    batch, row_dims, column_dims = (tuple([shape[axis] for axis in axes]) for axes in (shared, rows, columns))
    # With one matrix on the right, the rows can keep their axes.
    flat_rows = row_dims if row_dims and not shared else (elements(row_dims),)
    left = reshape(transpose(left, shared + rows + columns + summed), (*batch, *flat_rows, elements(depth)))
    right = transpose(right, shared + rows + summed + columns)
    result = _times(left, reshape(right, (*batch, elements(depth), elements(column_dims))))
    order = shared + rows + columns
    return transpose(reshape(result, batch + row_dims + column_dims), [order.index(axis) for axis in kept])


def _times(left: Value, right: Value) -> Value:
    shape = (*left.shape[:-1], right.shape[-1])
    return _after_transform(left, right, shape) or apply("MatMul", shape, left, right)


def _after_transform(left: Value, right: Value, shape: Sizes) -> Value | None:
    """An affine transform that narrows nothing, such as LDA, folds into the weights that follow it."""
    if left.operator != "Add" or left.inputs[0].operator != "MatMul":
        return None
    source, weights = left.inputs[0].inputs
    first, bias, second = weights.array, left.inputs[1].array, right.array
    if first is None or bias is None or second is None or (first.ndim, bias.ndim, second.ndim) != (2, 1, 2):
        return None
    if not len(first) <= first.shape[1] == len(bias) or left.shape != left.inputs[0].shape:
        return None
    return apply("Add", shape, apply("MatMul", shape, source, constant(first @ second)), constant(bias @ second))


def windowed_product(source: Value, dims: Sizes, window: IndexMap, weights: Value) -> Value | None:
    """`Block.times` without building its patches, a view of `source` with these `dims`. None if there is no gain."""
    count = len(source.shape) - 1
    is_block = window.axes == tuple(range(count + 1)) * 2 and weights.shape[1:] == dims[count + 1 :]
    if not is_block or weights.array is None or count not in (2, 3):
        return None
    # Sequences and features must be read whole.
    if (dims[1], dims[count], dims[count + 2], dims[-1]) != (source.shape[1], 1, 1, source.shape[-1]):
        return None
    units, taps = weights.array.shape[:2]
    if count == 3 and min(map(least, window.steps)) >= 0 and elements(weights.shape[1:-1]) != 1:
        return _convolution(source, dims, window, weights)
    if count == 2 and taps > 1 and window.steps[0] == 1 and units < weights.array.shape[-1]:
        return _shifted_sum(source, dims[0], window, weights)
    return None


def _convolution(source: Value, dims: Sizes, window: IndexMap, weights: Value) -> Value:
    """From [frames, sequences, heights, filters] to the same axes."""
    axes = (0, 2)
    strides, dilations = ([max(least(window.steps[axis + shift]), 1) for axis in axes] for shift in (0, 4))
    source, before = _without_zeros(source, 2)
    extents: dict[int, tuple[Size, Size, Size]] = {0: (window.starts[0], _span(dims, 0, strides[0], dilations[0]), 1)}
    # The heights that are read, counted from the first that is not padding.
    start = least(window.starts[2]) - before
    stop, heights = start + least(_span(dims, 2, strides[1], dilations[1])), least(source.shape[2])
    extents[2] = (max(start, 0), min(stop, heights) - max(start, 0), 1)
    units, time_taps, _, height_taps, filters = weights.shape
    result = apply(
        "Conv",
        (dims[1], units, dims[0], dims[2]),
        transpose(cut(source, extents), (1, 3, 0, 2)),
        transpose(reshape(weights, (units, time_taps, height_taps, filters)), (0, 3, 1, 2)),
        strides=strides,
        dilations=dilations,
        pads=[0, max(-start, 0), 0, max(stop - heights, 0)],
    )
    return transpose(result, (2, 0, 3, 1))


def _span(dims: Sizes, axis: int, stride: int, dilation: int) -> Size:
    return (dims[axis] - 1) * stride + (dims[axis + 4] - 1) * dilation + 1


def _without_zeros(value: Value, axis: int) -> tuple[Value, int]:
    """The value inside any padding on this axis, and how much of that came before it."""
    if value.operator == "Concat" and value.attributes["axis"] == axis:
        filled = [part for part in value.inputs if not (part.operator == "Expand" and part.inputs[0].is_scalar(0))]
        if len(filled) == 1:
            return filled[0], sum(least(part.shape[axis]) for part in value.inputs[: value.inputs.index(filled[0])])
    return value, 0


def _shifted_sum(source: Value, outputs: Size, window: IndexMap, weights: Value) -> Value:
    """Multiplies each frame by every tap's weights, and shifts the results, which are narrower than the frames."""
    units, taps, _, features = weights.shape
    results = _times(source, reshape(transpose(weights, (3, 2, 1, 0)), (features, taps * units)))
    terms = [
        cut(results, {0: (window.starts[0] + window.steps[3] * tap, outputs, 1), 2: (units * tap, units, 1)})
        for tap in range(least(taps))
    ]
    return reduce(lambda total, term: apply("Add", total.shape, total, term), terms)
