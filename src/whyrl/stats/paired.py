"""Intervals for a paired change whose error rate holds at small sample counts, unlike the bootstrap's."""

import math
from itertools import batched

import numpy as np

from whyrl.core.evidence import Estimate
from whyrl.stats.significance import compute_paired_p_value

#: The probability that a 95% interval lies wholly on one given side of the true value.
TAIL_PROBABILITY = 0.025
#: With fewer pairs, even a change of the same sign in all of them has a probability above 5% by chance.
MIN_PAIR_COUNT = 5
_SUBSET_COUNT = 9999
_MAX_BATCH_ENTRIES = 2**22
_QUADRATURE_POINT_COUNT = 512


def estimate_mean(values: np.ndarray, tail_probability: float = TAIL_PROBABILITY) -> Estimate:
    """Return the mean of `values`, with an interval that covers two others.

    The first inverts the sign-flip test, and is exact for symmetric values, such as the paired differences
    of two equal agents. The second is Student's with Hall's correction, which allows for skewness.

    Args:
        values: Independent samples. The interval is infinite for fewer than `MIN_PAIR_COUNT`.
        tail_probability: The error rate of each end. It cannot be less than `2 ** -len(values)`.
    """
    mean = float(values.mean())
    if len(values) < MIN_PAIR_COUNT:
        return Estimate(mean, -math.inf, math.inf)
    if np.ptp(values) == 0:
        constant = float(values[0])
        return Estimate(constant, constant, constant)
    ends = (*_invert_sign_flip_test(values, tail_probability), *_invert_hall_test(values, tail_probability))
    return Estimate(mean, min(ends), max(ends))


def compute_mean_p_value(values: np.ndarray) -> float:
    """Return the p-value that the mean of `values` is above zero, by the tests of `estimate_mean`."""
    from scipy.stats import t

    p_value = compute_paired_p_value(values)
    if np.ptp(values) == 0:
        return p_value
    standard_error, coefficient = _compute_hall_terms(values)
    statistic = values.mean() / standard_error
    corrected = statistic + coefficient * statistic**2 + coefficient**2 * statistic**3 / 3 + coefficient / 2
    return max(p_value, float(t.sf(corrected, len(values) - 1)))


def estimate_rate_change(
    rise_count: int, fall_count: int, pair_count: int, tail_probability: float = TAIL_PROBABILITY
) -> Estimate:
    """Return the change in the rate of a paired binary outcome, with a melded exact interval.

    The interval excludes zero exactly where McNemar's exact test rejects.

    Args:
        rise_count: The pairs that went from 0 to 1.
        fall_count: The pairs that went from 1 to 0.
        pair_count: All pairs, unchanged ones included.
        tail_probability: The error rate of each end.
    """
    return Estimate(
        (rise_count - fall_count) / pair_count,
        _compute_lower_rate_bound(rise_count, fall_count, pair_count, tail_probability),
        -_compute_lower_rate_bound(fall_count, rise_count, pair_count, tail_probability),
    )


def _invert_sign_flip_test(values: np.ndarray, tail_probability: float) -> tuple[float, float]:
    """Return the interval of centres that the test accepts: quantiles of the means of subsets of `values`."""
    count = len(values)
    if 2**count <= _SUBSET_COUNT:
        subsets = (np.arange(1, 2**count)[:, None] >> np.arange(count)) & 1
        means = subsets @ values / subsets.sum(axis=1)
    else:
        rng = np.random.default_rng(0)
        parts = []
        for rows in batched(range(_SUBSET_COUNT), max(1, _MAX_BATCH_ENTRIES // count), strict=False):
            subsets = rng.integers(2, size=(len(rows), count), dtype=np.uint8)
            subsets = subsets[subsets.any(axis=1)]
            parts.append(subsets @ values / subsets.sum(axis=1))
        means = np.concatenate(parts)
    means.sort()
    rank = max(1, int(tail_probability * (len(means) + 1)))
    return float(means[rank - 1]), float(means[-rank])


def _compute_hall_terms(values: np.ndarray) -> tuple[float, float]:
    """Return the standard error, and the coefficient skewness / (3 sqrt(n)) of Hall's transformation."""
    deviations = values - values.mean()
    std = float(values.std(ddof=1))
    root_count = math.sqrt(len(values))
    return std / root_count, float(np.mean((deviations / std) ** 3)) / (3 * root_count)


def _invert_hall_test(values: np.ndarray, tail_probability: float) -> tuple[float, float]:
    from scipy.stats import t

    standard_error, coefficient = _compute_hall_terms(values)
    shifted = np.array([1, -1]) * t.isf(tail_probability, len(values) - 1) - coefficient / 2
    # (root - 1) / coefficient, in a form that is defined for a coefficient of zero.
    root = np.cbrt(1 + 3 * coefficient * shifted)
    low, high = values.mean() - standard_error * 3 * shifted / (root**2 + root + 1)
    return float(low), float(high)


def _compute_lower_rate_bound(
    rise_count: int, fall_count: int, pair_count: int, tail_probability: float
) -> float:
    """The change is d * (2r - 1), where d is the rate of changed pairs and r the fraction of those that rose.
    Each factor has the beta distribution of its Clopper-Pearson bound."""
    from scipy.optimize import brentq
    from scipy.special import betainc, betaincinv

    changed_count = rise_count + fall_count
    unchanged_count = pair_count - changed_count
    if not rise_count:  # r is 0
        upper_rate = betaincinv(changed_count + 1, unchanged_count, 1 - tail_probability)
        return -float(upper_rate) if unchanged_count else -1.0
    is_positive = betainc(rise_count, fall_count + 1, 0.5) < tail_probability
    levels = (np.arange(_QUADRATURE_POINT_COUNT) + 0.5) / _QUADRATURE_POINT_COUNT
    if is_positive:
        rates = betaincinv(changed_count, unchanged_count + 1, levels)
    else:
        rates = betaincinv(changed_count + 1, unchanged_count, levels) if unchanged_count else np.ones(1)

    def compute_excess(change: float) -> float:
        fractions = np.clip((1 + change / rates) / 2, 0, 1)
        return float(betainc(rise_count, fall_count + 1, fractions).mean()) - tail_probability

    low, high = (0, 1) if is_positive else (-1, 0)
    return float(brentq(compute_excess, low, high))
