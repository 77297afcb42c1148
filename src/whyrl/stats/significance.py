"""One-sided significance tests, and corrections for multiple testing."""

from collections.abc import Sequence

import numpy as np

_PERMUTATION_COUNT = 10_000
_MAX_PERMUTED_COUNT = 500
FALSE_DISCOVERY_RATE = 0.05
_MAX_LEVEL = 0.01


def compute_paired_p_value(differences: np.ndarray, random_state: int = 0) -> float:
    """Return the p-value of a sign-flip test that the paired `differences` are above zero.

    Where all nonzero differences have one size, as for binary outcomes, the test is exact (McNemar's).

    Args:
        differences: Shape (pairs,).
        random_state: Seeds the sign flips.
    """
    from scipy.stats import binom, norm

    nonzero = differences[differences != 0]
    if len(np.unique(np.abs(nonzero))) <= 1:
        return float(binom.sf((nonzero > 0).sum() - 1, len(nonzero), 0.5))
    if len(nonzero) > _MAX_PERMUTED_COUNT:  # the permutation distribution is then close to normal
        return float(norm.sf(nonzero.sum() / np.sqrt(np.sum(nonzero**2))))
    signs = np.random.default_rng(random_state).choice([-1.0, 1.0], (_PERMUTATION_COUNT, len(differences)))
    tolerance = 1e-9 * np.abs(differences).sum()
    return float((1 + np.sum(signs @ differences >= differences.sum() - tolerance)) / (1 + len(signs)))


def compute_unpaired_p_value(higher: np.ndarray, lower: np.ndarray) -> float:
    """Return the p-value of Fisher's exact test that one binary sample has the higher mean.

    Args:
        higher: The sample whose mean is higher under the alternative hypothesis, with shape (samples,).
        lower: The other sample, of any length.
    """
    from scipy.stats import fisher_exact

    table = [[int(samples.sum()), int(len(samples) - samples.sum())] for samples in (higher, lower)]
    return float(fisher_exact(table, alternative="greater").pvalue)


def compute_significance_level(claim_count: int) -> float:
    """Return a level at which any of `claim_count` null claims is confirmed with probability 5% at most."""
    return min(_MAX_LEVEL, FALSE_DISCOVERY_RATE / max(1, claim_count))


def select_discoveries(p_values: Sequence[float]) -> list[bool]:
    """Return which tests pass the Benjamini-Hochberg procedure at a false discovery rate of 5%."""
    from scipy.stats import false_discovery_control

    return (false_discovery_control(p_values) <= FALSE_DISCOVERY_RATE).tolist() if p_values else []
