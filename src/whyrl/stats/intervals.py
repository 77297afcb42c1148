"""95% confidence intervals."""

import warnings

import numpy as np

from whyrl.core.evidence import Estimate

_RESAMPLE_COUNT = 2000
_MAX_BATCH_ENTRIES = 2**20
_Z_SCORE = 1.959964


def bootstrap_ratio(numerator: np.ndarray, denominator: np.ndarray, random_state: int = 0) -> Estimate | None:
    """Return the ratio of two means, with a paired percentile bootstrap interval.

    Args:
        numerator: Shape (samples,).
        denominator: Shape (samples,). Resamples in which it sums to zero are left out.
        random_state: Seeds the resampling.

    Returns:
        None if `denominator` is all zero.
    """
    from scipy.stats import DegenerateDataWarning, bootstrap

    if not denominator.any():
        return None
    ratio = float(numerator.sum() / denominator.sum())
    if len(numerator) == 1:
        return Estimate(ratio, ratio, ratio)
    with warnings.catch_warnings(action="ignore", category=DegenerateDataWarning):
        ratios = bootstrap(
            (numerator, denominator),
            _compute_sum_ratio,
            n_resamples=_RESAMPLE_COUNT,
            batch=max(1, _MAX_BATCH_ENTRIES // len(numerator)),
            paired=True,
            method="percentile",
            rng=np.random.default_rng(random_state),
        ).bootstrap_distribution
    low, high = np.nanpercentile(ratios, [2.5, 97.5])
    return Estimate(ratio, float(low), float(high))


def bootstrap_mean(values: np.ndarray, random_state: int = 0) -> Estimate:
    """Return the mean of `values`, with a percentile bootstrap interval.

    Args:
        values: Shape (samples,), not empty.
        random_state: Seeds the resampling.
    """
    estimate = bootstrap_ratio(values, np.ones(len(values)), random_state)
    assert estimate is not None
    return estimate


def compute_wilson_interval(event_count: float, trial_count: int) -> Estimate:
    """Return the proportion `event_count / trial_count`, with Wilson's score interval.

    Args:
        event_count: The number of events. It may be a fractional expectation, which SciPy's `binomtest`
            does not accept.
        trial_count: The number of trials, at least 1.
    """
    fraction = event_count / trial_count
    correction = _Z_SCORE**2 / trial_count
    center = (fraction + correction / 2) / (1 + correction)
    variance = fraction * (1 - fraction) / trial_count + correction / (4 * trial_count)
    radius = _Z_SCORE * variance**0.5 / (1 + correction)
    low = 0.0 if fraction == 0 else float(center - radius)
    high = 1.0 if fraction == 1 else float(center + radius)
    return Estimate(float(fraction), low, high)


def _compute_sum_ratio(numerator: np.ndarray, denominator: np.ndarray, axis: int) -> np.ndarray:
    """Return the ratio of the sums along `axis`, or NaN where the denominator's is zero."""
    totals = denominator.sum(axis=axis)
    return numerator.sum(axis=axis) / np.where(totals == 0, np.nan, totals)
