"""The similarity of one method's explanations across random seeds (AIRS section 6.1.2)."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from whyrl.core.evidence import Estimate
from whyrl.explainers.base import Explanation
from whyrl.stats.intervals import bootstrap_mean


class Stability(NamedTuple):
    """Means over pairs of runs. The intervals resample the episodes.

    Attributes:
        distance: The mean absolute difference per step between importances scaled to a maximum of 1.
        overlap: The fraction of the selected window that both runs selected.
    """

    distance: Estimate
    overlap: Estimate


def measure_stability(runs: Sequence[Sequence[Explanation]]) -> Stability | None:
    """Return the stability of `runs`, which each explain the same episodes, or None for a single run."""
    if len(runs) < 2:
        return None
    distances = []
    overlaps = []
    for explanations in zip(*runs, strict=True):
        pairs = list(combinations(explanations, 2))
        distances.append(np.mean([_compute_distance(*pair) for pair in pairs]))
        overlaps.append(np.mean([_compute_overlap(*pair) for pair in pairs]))
    return Stability(bootstrap_mean(np.array(distances)), bootstrap_mean(np.array(overlaps)))


def _compute_distance(first: Explanation, second: Explanation) -> float:
    return np.abs(_normalize_importance(first) - _normalize_importance(second)).mean()


def _normalize_importance(explanation: Explanation) -> np.ndarray:
    return explanation.importance / (explanation.importance.max() or 1)


def _compute_overlap(first: Explanation, second: Explanation) -> float:
    width = first.window.stop - first.window.start
    return max(0, 1 - abs(first.window.start - second.window.start) / width)
