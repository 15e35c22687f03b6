"""Arrays in brief, as Kaldi's info lines print them."""

import numpy as np

from nnet.components.fields import Array

_PERCENTILE_GROUPS = ((0, 1, 2, 5), (10, 20, 50, 80, 90), (95, 98, 99, 100))


def _brief(value: float) -> str:
    size = abs(value)
    if 10 <= size < 10000:
        return f"{value:.0f}"
    if size >= 0.995:
        return f"{value:.1f}"
    return f"{value:.2f}" if size >= 0.01 else f"{value:.1g}"


# Sums are single-precision BLAS dot products, as Kaldi's are. The standard deviation of nearly equal values is
# mostly their rounding error, so any other way of adding would print other digits.
def _mean_square(values: Array) -> np.float32:
    return np.float32(np.vecdot(values, values).sum() / np.float32(values.size))


def _mean_and_stddev(values: Array) -> tuple[float, float]:
    strided_ones = np.ones(2 * len(values), np.float32)[::2]
    mean = np.vecdot(values, strided_ones) / np.float32(len(values))
    return float(mean), float(np.sqrt(np.maximum(_mean_square(values) - mean * mean, 0)))


def distribution(name: str, values: Array) -> str:
    """Every value of a short vector; percentiles, mean and standard deviation of a longer one."""
    values = values.astype(np.float32)
    if len(values) < 10:
        return f"{name}=[ {''.join(_brief(value) + ' ' for value in values.tolist())}]"
    ranked = np.sort(values)
    heading = " ".join(",".join(map(str, group)) for group in _PERCENTILE_GROUPS)
    percentiles = " ".join(
        ",".join(_brief(float(ranked[(len(values) - 1) * percent // 100])) for percent in group)
        for group in _PERCENTILE_GROUPS
    )
    mean, stddev = _mean_and_stddev(values)
    return f"{name}=[percentiles({heading})=({percentiles}), mean={mean:.3g}, stddev={stddev:.3g}]"


def moments(name: str, values: Array) -> str:
    mean, stddev = _mean_and_stddev(values)
    return f"{name}-{{mean,stddev}}={mean:.4g},{stddev:.4g}"


def extremes(name: str, values: Array) -> list[str]:
    return [f"{name}-min={values.min():g}", f"{name}-max={values.max():g}"]


def rms(name: str, values: Array) -> str:
    return f"{name}-rms={np.sqrt(_mean_square(values)):.4g}"


def norms(name: str, weights: Array, singular_values: bool) -> list[str]:
    """The size of a matrix as a whole, by row and by column."""
    entries = [
        rms(name, weights),
        distribution(f"{name}-row-norms", np.sqrt(np.vecdot(weights, weights))),
        distribution(f"{name}-col-norms", np.sqrt(np.vecdot(weights.T, weights.T))),
    ]
    if singular_values and np.isfinite(weights).all():
        entries.append(distribution(f"{name}-singular-values", np.linalg.svd(weights, compute_uv=False)))
    return entries
