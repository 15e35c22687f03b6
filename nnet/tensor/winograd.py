"""A window of three taps with about half the multiplications: Winograd's minimal filtering F(m, 3).

It runs along the last window only, which for a convolution is the height, so frames stay independent of each other.
That axis is cut into tiles of m outputs, which read m + 2 inputs. Fixed sums of those inputs, and of the 3 taps'
weights, give m + 2 points. Each point is one product under the other windows, and fixed sums of the results are the
outputs. Rounding errors grow with m, in single precision from 7e-7 of the result at m = 4 to 4e-6 at m = 7.
"""

from collections.abc import Sequence
from functools import cache
from math import prod

import numpy as np

from nnet.tensor.expression import Tensor, add_all
from nnet.tensor.graph import View
from nnet.tensor.operations import Array
from nnet.tensor.windows import Block, Window, padded

# Where polynomials are evaluated, besides infinity. These are exact in binary, and their powers stay moderate.
_PLACES = np.array([0, 1, -1, 0.5, -2, 2, -0.5, 4])
_TILE_SIZES = range(2, len(_PLACES))
_AXIS = -2

# Multiplications that must be saved: for each element of the points, whose sums are passes over memory; and in all,
# since there are several times as many products to compile and to launch.
LEAST_SAVING_PER_ELEMENT = 24
LEAST_SAVING = 20_000_000


def saves_work(block: Block, units: int) -> bool:
    """Whether `times` applies, and is faster than the plain product."""
    *others, window = block.windows
    if (window.taps, window.step, window.dilation) != (3, 1, 1):
        return False
    features, points = block.source.shape[-1], _points(window.outputs, _tile_size(window.outputs))
    rows = prod(other.outputs for other in others)
    saving = rows * (3 * window.outputs - points) * prod(other.taps for other in others) * features * units
    return saving >= max(LEAST_SAVING, LEAST_SAVING_PER_ELEMENT * rows * points * (features + units))


def times(block: Block, weights: Tensor) -> Tensor:
    """`Spliced([block]).times(weights)`."""
    *others, window = block.windows
    source, units = block.source, weights.shape[0]
    size = _tile_size(window.outputs)
    outputs = Window(-(-window.outputs // size), size, 0, size)
    inputs = outputs._replace(taps=size + 2, start=window.start)
    of_inputs, of_taps, of_outputs = _factors(size)
    filters, taps = weights.detach().reshape(units, *block.column_shape), Window(1, 3, 0, 3)
    blocks = [Block(point, (*others, Window(inputs.outputs))) for point in _to_points(source, inputs, of_inputs)]
    pairs = list(zip(blocks, _to_points(filters, taps, of_taps), strict=True))

    def weights_gradient(gradient: Tensor) -> Tensor:
        slopes = zip(pairs, _to_points(gradient, outputs, of_outputs), strict=True)
        points = [own.correlated(slope).reshape(*share.shape) for (own, share), slope in slopes]
        return _from_points(points, taps, of_taps, 3).reshape(*weights.shape)

    def source_gradient(gradient: Tensor) -> Tensor:
        slopes = zip(pairs, _to_points(gradient, outputs, of_outputs), strict=True)
        points = [own.source_gradient(slope, share) for (own, share), slope in slopes]
        return _from_points(points, inputs, of_inputs, source.shape[_AXIS])

    result = _from_points([own.times(share) for own, share in pairs], outputs, of_outputs, window.outputs)
    return result.with_gradient((weights, weights_gradient), (source, source_gradient))


def _points(length: int, size: int) -> int:
    return -(-length // size) * (size + 2)


def _tile_size(length: int) -> int:
    return min(_TILE_SIZES, key=lambda size: _points(length, size))


@cache
def _factors(size: int) -> tuple[Array, Array, Array]:
    """Those of the inputs, the taps and the outputs, each with a row for each point.

    Multiplying two polynomials is evaluating both, and interpolating the products. A correlation is its transpose.
    """
    places = _PLACES[: size + 1]
    others = [np.delete(places, number) for number in range(len(places))]
    interpolation = [np.append(np.poly(roots)[::-1], 0) for roots in others] + [np.poly(places)[::-1]]
    divisors = [np.prod(place - roots) for place, roots in zip(places, others, strict=True)] + [1]
    taps, outputs = (np.vstack([np.vander(places, count, True), np.eye(count)[-1]]) for count in (3, size))
    return np.array(interpolation), taps / np.array(divisors)[:, None], outputs


def _to_points(value: Tensor, window: Window, factors: Array) -> list[Tensor]:
    """For each row of `factors`, that sum of the window's taps."""
    taps = _read(value.detach(), [window.read_by(tap) for tap in range(window.taps)])
    return [_total([tap * float(factor) for factor, tap in zip(row, taps, strict=True) if factor]) for row in factors]


def _from_points(points: Sequence[Tensor], window: Window, factors: Array, length: int) -> Tensor:
    """The transpose of `_to_points`, for an axis of this length."""
    whole = -(-length // window.step) * window.step  # so that all phases have one shape, and share a kernel
    phases, graph = window.phases(whole), points[0].graph
    terms: dict[range, list[Tensor]] = {indexes: [] for indexes, _, _ in phases}
    for row, point in zip(factors, points, strict=True):
        uses = [
            (indexes, float(factor), own.read_by(tap))
            for indexes, taps, own in phases
            for tap, factor in enumerate(row[taps])
            if factor
        ]
        for (indexes, factor, _), part in zip(uses, _read(point, [span for *_, span in uses]), strict=True):
            terms[indexes].append(part * factor)
    *leading, _, features = points[0].shape
    parts = [((*map(range, leading), indexes, range(features)), _total(own).node) for indexes, own in terms.items()]
    return Tensor(graph, graph.assemble((*leading, whole, features), parts)).slice(_AXIS, range(length))


def _read(value: Tensor, spans: Sequence[range]) -> list[Tensor]:
    """These indexes of the axis, with zeros outside it."""
    leading, graph = tuple(map(range, value.shape[:_AXIS])), value.graph
    hull = range(min(span[0] for span in spans), max(span[-1] for span in spans) + 1)
    value, (*_, shift) = padded(value, [*leading, hull])
    moved = (range(span.start + shift, span.stop + shift, span.step) for span in spans)
    # Even the whole of a product is read through a view, or each sum would become the epilogue of a different one.
    views = (View.of_region((*leading, span, range(value.shape[-1]))) for span in moved)
    return [Tensor(graph, graph.view(value.node, view)) for view in views]


def _total(terms: Sequence[Tensor]) -> Tensor:
    """Last term first: several sums begin alike, and a shared beginning would take one of a kernel's few outputs."""
    return add_all(reversed(terms))
