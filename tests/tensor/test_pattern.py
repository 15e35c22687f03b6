"""Patterns, checked by listing their addresses, and the cases that Kaldi10's draft of them gets wrong."""

from itertools import pairwise, permutations

import numpy as np
import pytest

from nnet import NnetError, Pattern, compress_patterns, normalize_signs, remove_trivial_axes, sort_tuple_axes


def listed(pattern):
    """The definition, one index at a time."""
    flat = [pattern.offset + sum(map(int.__mul__, index, pattern.strides)) for index in np.ndindex(pattern.dims)]
    return np.reshape(flat, pattern.dims)


def address_tuples(patterns):
    return sorted(zip(*(array.ravel() for array in np.broadcast_arrays(*map(listed, patterns))), strict=True))


def random_pattern(random, dims, order):
    """Valid, with some gaps and some reversed axes. `order` lists the axes from the densest."""
    strides, step, offset = [0] * len(dims), int(random.choice([1, 1, 2])), int(random.integers(3))
    for axis in order:
        if dims[axis] > 1:
            strides[axis] = step if random.random() < 0.8 else -step
            offset += (dims[axis] - 1) * step * (strides[axis] < 0)
            step = step * dims[axis] + int(random.random() < 0.2)
    return Pattern(tuple(dims), tuple(strides), offset)


def random_tuple(seed):
    """Patterns that broadcast together, and often share an order in memory so that axes can be combined."""
    random = np.random.default_rng(seed)
    shape = random.integers(1, 4, seed % 7).tolist()
    shared, patterns = random.permutation(len(shape)), []
    for _ in range(random.integers(1, 4)):
        dims = [dim if random.random() < 0.85 else 1 for dim in shape]
        pattern = random_pattern(random, dims, shared if random.random() < 0.7 else random.permutation(len(shape)))
        patterns.append(pattern.select(0, 0) if dims[:1] == [1] else pattern)
    return patterns


TUPLES = [random_tuple(seed) for seed in range(140)]
PATTERNS = [patterns[0] for patterns in TUPLES]


def assert_addresses(pattern, expected):
    assert pattern.is_valid()
    np.testing.assert_array_equal(listed(pattern), expected, strict=True)


def test_addresses_their_number_and_their_range():
    for pattern in PATTERNS:
        addresses = listed(pattern)
        assert_addresses(pattern, pattern.addresses())
        assert pattern.num_elements == len(np.unique(addresses))
        assert pattern.address_range() == (addresses.min(), addresses.max())
        assert pattern.is_contiguous() == (np.diff(addresses.ravel()) == 1).all()


def test_the_code_describes_the_steps_between_addresses():
    for pattern in PATTERNS:
        steps = [np.diff(listed(pattern), axis=-1 - raxis) for raxis in range(pattern.rank)]
        bits = sum(2**raxis for raxis, step in enumerate(steps) if step.size)
        unit = sum(1 + raxis for raxis, step in enumerate(steps) if (step == 1).any())
        assert pattern.code == bits + 256 * unit + 2048 * any((step < 0).any() for step in steps)


def test_no_valid_pattern_repeats_an_address_or_has_a_negative_one():
    random = np.random.default_rng(0)
    candidates = [Pattern.strided(*random.integers([[1], [-7]], [[4], [8]], (2, 3)).tolist(), 9) for _ in range(600)]
    valid = [pattern for pattern in candidates if pattern.is_valid()]
    assert 50 < len(valid) < 550
    for pattern in valid:
        assert len(np.unique(listed(pattern))) == pattern.num_elements and listed(pattern).min() >= 0


@pytest.mark.parametrize(
    "pattern",
    [
        Pattern.contiguous((2,) * 7),
        Pattern((0,), (1,)),
        Pattern((1,), (1,)),
        Pattern((2,), (0,)),
        Pattern((3,), (-1,), 1),
        Pattern((2, 3), (2, 1)),
        Pattern((2, 3), (1,)),
    ],
    ids=repr,
)
def test_each_invariant_is_checked(pattern):
    assert not pattern.is_valid()


def test_transposes():
    for pattern in PATTERNS:
        addresses, rank = listed(pattern), pattern.rank
        for first, second in zip(range(-rank, rank), np.roll(range(-rank, rank), 2), strict=True):
            assert_addresses(pattern.transpose(first, second), addresses.swapaxes(first, second))
        for raxis in range(rank):
            assert_addresses(pattern.transpose_r(0, raxis), addresses.swapaxes(-1, -1 - raxis))
        assert_addresses(pattern.transpose_r(5, 1, grow=True), np.array(addresses, ndmin=6).swapaxes(0, 4))


def test_slices_and_selections():
    for pattern in PATTERNS[:70]:
        addresses = listed(pattern)
        for axis in range(-pattern.rank, pattern.rank):
            for start in range(pattern.dims[axis]):
                assert_addresses(pattern.select(axis, start), addresses.take(start, axis))
                for end in range(start + 1, pattern.dims[axis] + 1):
                    assert_addresses(pattern.slice(axis, start, end), addresses.take(range(start, end), axis))


def test_unsqueezing():
    for pattern in PATTERNS:
        for raxis in range(pattern.rank + 1) if pattern.rank < 6 else ():
            assert_addresses(pattern.unsqueeze_r(raxis), np.expand_dims(listed(pattern), -1 - raxis))


def test_axes_are_combinable_if_their_addresses_form_one_progression():
    for pattern in PATTERNS:
        for inner, outer in permutations([axis for axis, dim in enumerate(pattern.dims) if dim > 1], 2):
            addresses = np.moveaxis(listed(pattern), (outer, inner), (-2, -1))
            joined = addresses.reshape(*addresses.shape[:-2], 1, -1)
            assert pattern.combinable(inner, outer) == (len(np.unique(np.diff(joined))) == 1)
            if pattern.combinable(inner, outer):
                assert_addresses(pattern.combine_axes(inner, outer), np.moveaxis(joined, (-2, -1), (outer, inner)))


@pytest.mark.parametrize("rewrite", [normalize_signs, remove_trivial_axes, sort_tuple_axes, compress_patterns])
def test_rewrites_keep_the_address_tuples(rewrite):
    for patterns in TUPLES:
        result = rewrite(patterns)
        assert address_tuples(result) == address_tuples(patterns)
        assert all(pattern.is_valid() and pattern.rank == result[0].rank for pattern in result)
        assert rewrite(result) == result


def axes_of(patterns):
    """For each axis, its strides in all the patterns."""
    return list(zip(*(pattern.strides for pattern in patterns), strict=True))


def test_rewrites_reach_their_normal_forms():
    for patterns in TUPLES:
        assert all(strides >= (0,) * len(patterns) for strides in axes_of(normalize_signs(patterns)))
        assert all(map(any, axes_of(remove_trivial_axes(patterns))))
        sizes = [tuple(map(abs, strides)) for strides in axes_of(sort_tuple_axes(patterns))]
        assert all(outer >= inner for outer, inner in pairwise(sizes))
        compressed = compress_patterns(patterns)
        assert all(strides > (0,) * len(patterns) for strides in axes_of(compressed))
        for inner, outer in permutations(range(compressed[0].rank), 2):
            assert not all(pattern.combinable(inner, outer) for pattern in compressed)


def test_rewrites_of_one_pattern():
    for pattern in PATTERNS:
        assert_addresses(pattern.remove_trivial_axes(), listed(pattern).squeeze())
        assert address_tuples([pattern.sort_axes()]) == address_tuples([pattern])
        assert listed(pattern.compress()).ravel().tolist() == sorted(listed(pattern).ravel())
        assert (pattern.compress().rank <= 1) == (len(np.unique(np.diff(np.sort(listed(pattern), None)))) <= 1)


MATRIX, REVERSED, ROW = Pattern((2, 3), (3, 1), 5), Pattern((2, 3), (3, -1), 2), Pattern((1, 3), (0, 1))
CUBE = Pattern.contiguous((2, 3, 4))

UPSTREAM_BUGS = {
    "code: bits count from the last axis": (lambda: Pattern((4, 1, 1), (2, 0, 0)).code, 0b100),
    "code: the unit raxis is in bits 8 to 10": (lambda: Pattern((2, 3), (1, 2)).code, 0x203),
    "code: the sign is a stride's": (lambda: REVERSED.code, 0x803),
    "range: includes the offset": (MATRIX.address_range, (5, 10)),
    "signs: every pattern is flipped": (
        lambda: normalize_signs([Pattern((1,), (0,)), Pattern((3,), (-1,), 2), Pattern((3,), (2,))]),
        [Pattern((1,), (0,)), Pattern((3,), (1,)), Pattern((3,), (-2,), 4)],
    ),
    "combinable: has a direction": (lambda: (MATRIX.combinable(1, 0), MATRIX.combinable(0, 1)), (True, False)),
    "combinable: the dim fits int32": (lambda: Pattern.contiguous((2**16, 2**15)).combinable(1, 0), False),
    "combine: dims multiply, strides do not": (
        lambda: Pattern((2, 3), (6, 2)).combine_axes(1, 0),
        Pattern((1, 6), (0, 2)),
    ),
    "combine: the inner axis may be first": (
        lambda: Pattern((3, 2), (2, 6)).combine_axes(0, 1),
        Pattern((6, 1), (2, 0)),
    ),
    "compress: all patterns must agree": (lambda: compress_patterns([MATRIX, ROW]), [MATRIX, ROW]),
    "compress: no stale code hides a sign": (REVERSED.compress, Pattern((6,), (1,))),
    "trivial: the rank falls": (Pattern.contiguous((1, 2, 1, 3), 5).remove_trivial_axes, MATRIX),
    "trivial: a tuple's rank never rises": (
        lambda: remove_trivial_axes([ROW.padded(4), Pattern((), ())]),
        [Pattern((3,), (1,)), Pattern((1,), (0,))],
    ),
    "sort: two axes go by absolute stride": (Pattern((3, 2), (1, -3), 3).sort_axes, Pattern((2, 3), (-3, 1), 3)),
    "sort: equal strides go by dim": (Pattern((2, 3), (1, 1)).sort_axes, Pattern((3, 2), (1, 1))),
    "sort: a tuple follows its first pattern": (
        lambda: sort_tuple_axes([MATRIX.transpose(0, 1), Pattern.contiguous((3, 2))]),
        [MATRIX, Pattern((2, 3), (1, 2))],
    ),
    "transpose: axis -1 is the last": (lambda: CUBE.transpose(-1, -3), Pattern((4, 3, 2), (1, 4, 12))),
    "select: offsets pass 32 bits": (lambda: Pattern((9,), (2**30,)).select(0, np.int32(8)).offset, 2**33),
    "slice: may end at the dim": (lambda: MATRIX.slice(1, 1, 3), Pattern((2, 2), (3, 1), 6)),
    "slice: one index clears the stride and its bit": (lambda: MATRIX.slice(0, 1, 2).code, 0x101),
    "slice: one index clears the sign": (lambda: REVERSED.slice(1, 1, 2).code, 0x002),
    "unsqueeze: keeps the offset": (lambda: MATRIX.unsqueeze_r(1), Pattern((2, 1, 3), (3, 0, 1), 5)),
    "unsqueeze: at the last raxis": (lambda: MATRIX.unsqueeze_r(2), Pattern((1, 2, 3), (0, 3, 1), 5)),
}


@pytest.mark.parametrize("name", UPSTREAM_BUGS)
def test_upstream_bugs_are_absent(name):
    compute, expected = UPSTREAM_BUGS[name]
    assert compute() == expected


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("slice", (1, -1, 2)),
        ("slice", (1, 2, 2)),
        ("slice", (1, 0, 4)),
        ("slice", (2, 0, 1)),
        ("select", (0, 2)),
        ("select", (0, -1)),
        ("transpose", (0, -3)),
        ("transpose_r", (0, 2)),
        ("transpose_r", (-1, 0, True)),
        ("unsqueeze_r", (3,)),
        ("unsqueeze_r", (-1,)),
        ("combinable", (0, 2)),
        ("combine_axes", (0, 1)),
        ("combine_axes", (1, 1)),
    ],
    ids=str,
)
def test_bad_arguments_are_refused(method, arguments):
    with pytest.raises(NnetError):
        getattr(MATRIX, method)(*arguments)


def test_a_tuple_needs_a_pattern():
    with pytest.raises(NnetError, match="at least one"):
        compress_patterns([])
