"""A frame as one int64, t * 2³⁶ + x * 2²⁰ + n, so that sorting keys sorts by t, then x, then n.

n is 0 when all the sequences of a minibatch share their frames.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnet.errors import NnetError

Keys = NDArray[np.int64]

_T_SHIFT = 36
_X_SHIFT = 20
# t uses half of its bits' range, which leaves room for the offsets of one node between two range checks.
T_RANGE = range(-(2**26), 2**26)
X_RANGE = range(-(2**15), 2**15)
N_RANGE = range(2**20)
NO_FRAMES: Keys = np.zeros(0, np.int64)


def _in_range(axis: str, values: ArrayLike, allowed: range) -> Keys:
    array = np.asarray(values, np.int64)
    for extreme in (int(array.min()), int(array.max())) if array.size else ():
        if extreme not in allowed:
            raise NnetError(f"frame index {axis}={extreme} is outside {allowed.start}..{allowed.stop - 1}")
    return array


def pack(t: ArrayLike, x: ArrayLike = 0, n: ArrayLike = 0) -> Keys:
    """The keys of frames; the three arguments broadcast."""
    return (
        (_in_range("t", t, T_RANGE) << _T_SHIFT) + (_in_range("x", x, X_RANGE) << _X_SHIFT) + _in_range("n", n, N_RANGE)
    )


def times(keys: Keys) -> Keys:
    # A negative x borrows from t, which rounding to the nearest undoes.
    return (keys + (1 << (_T_SHIFT - 1))) >> _T_SHIFT


def unpack(keys: Keys) -> tuple[Keys, Keys, Keys]:
    """(t, x, n)."""
    t = times(keys)
    return t, (keys - (t << _T_SHIFT)) >> _X_SHIFT, keys & (N_RANGE.stop - 1)


def shift_time(keys: Keys, offset: int | Keys) -> Keys:
    """The frames `offset` later. The result is not range-checked."""
    return keys + (offset << _T_SHIFT)


def check_times(sorted_keys: Keys) -> None:
    if len(sorted_keys):
        _in_range("t", times(sorted_keys[[0, -1]]), T_RANGE)


def union(groups: Sequence[Keys]) -> Keys:
    """Every key that is in any group, once, sorted."""
    if not groups:
        return NO_FRAMES
    keys = np.concatenate(groups, dtype=np.int64)
    keys.sort(kind="stable")  # merges sorted runs in linear time
    first = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=first[1:])
    return keys[first]


def lookup(sorted_keys: Keys, keys: Keys) -> Keys:
    """The position of each key in `sorted_keys`, or -1 where it is absent."""
    if len(sorted_keys) == 0:
        return np.full(keys.shape, -1, np.int64)
    positions = sorted_keys.searchsorted(keys)
    return np.where(sorted_keys.take(positions, mode="clip") == keys, positions, -1)


def contains(sorted_keys: Keys, keys: Keys) -> NDArray[np.bool_]:
    if len(sorted_keys) == 0:
        return np.zeros(keys.shape, bool)
    return np.equal(sorted_keys.take(sorted_keys.searchsorted(keys), mode="clip"), keys)


def describe(sorted_keys: Keys, max_runs: int = 4) -> str:
    """Frames for a message, such as `t=-3..-1, t=20 (x=1)`."""
    t, x, n = unpack(sorted_keys)
    order = np.lexsort((t, x, n))
    t, x, n = t[order], x[order], n[order]
    starts = np.flatnonzero(np.r_[True, (np.diff(t) != 1) | (np.diff(x) != 0) | (np.diff(n) != 0)])
    ends = np.r_[starts[1:], len(t)] - 1
    runs = []
    for start, end in zip(starts[:max_runs], ends[:max_runs], strict=True):
        others = ", ".join(f"{axis}={values[start]}" for axis, values in (("x", x), ("n", n)) if values[start])
        runs.append(f"t={t[start]}" + (f"..{t[end]}" if end > start else "") + (f" ({others})" if others else ""))
    return ", ".join(runs) + (f" and {len(t) - starts[max_runs]} more" if len(starts) > max_runs else "")
