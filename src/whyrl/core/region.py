"""An axis-aligned region of the state space, which reads as a short rule over named features."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from whyrl.core.spaces import SpaceSpec

_THRESHOLD_QUANTILES = np.linspace(0, 1, 33)
_MIN_GAIN = 0.04
_MAX_ROW_COUNT = 2000
_MAX_TERM_COUNT = 3


class Term(NamedTuple):
    """The condition `low <= state[feature] <= high`."""

    feature: int
    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True)
class Region:
    """The flattened states that meet all of `terms`. With no terms, that is every state."""

    terms: tuple[Term, ...] = ()

    @classmethod
    def create(cls, terms: Iterable[Term]) -> Self:
        """Return the intersection of `terms`, with one term per feature."""
        merged: dict[int, Term] = {}
        for feature, low, high in terms:
            current = merged.get(feature, Term(feature))
            merged[feature] = Term(int(feature), float(max(low, current.low)), float(min(high, current.high)))
        return cls(tuple(merged.values()))

    @classmethod
    def from_state(cls, state: Iterable[float]) -> Self:
        """Return the region that holds only the flattened `state`."""
        return cls.create(Term(feature, value, value) for feature, value in enumerate(state))

    @classmethod
    def fit_separating(cls, inside: np.ndarray, outside: np.ndarray) -> Self:
        """Return a region of up to three terms that separates two sets of states.

        Terms are added greedily, to maximize the contained fraction of `inside` minus that of `outside`.

        Args:
            inside: The states to contain, with shape (rows, features).
            outside: The states to exclude, with shape (rows, features). It may have no rows.
        """
        inside = _limit_rows(inside)
        outside = _limit_rows(outside)
        row_weights = (1 / len(inside), 1 / max(1, len(outside)))
        thresholds = [_list_thresholds(*columns) for columns in zip(inside.T, outside.T, strict=True)]
        terms = []
        for _ in range(_MAX_TERM_COUNT):
            scored_terms = (
                _find_best_term(feature, values, inside[:, feature], outside[:, feature], row_weights)
                for feature, values in enumerate(thresholds)
            )
            gain, term = max(scored_terms, key=lambda pair: pair[0])
            if gain < _MIN_GAIN:
                break
            terms.append(term)
            half_space = cls((term,))
            inside = inside[half_space.contains(inside)]
            outside = outside[half_space.contains(outside)]
        return cls.create(terms)

    def contains(self, states: np.ndarray) -> np.ndarray:
        """Return whether each row of `states` (rows, features) is in the region."""
        is_inside = np.ones(len(states), bool)
        for feature, low, high in self.terms:
            column = states[:, feature].astype(float)
            is_inside &= (low <= column) & (column <= high)
        return is_inside

    def contains_state(self, state: np.ndarray) -> bool:
        """Return whether one `state` is in the region. This is faster than `contains` on one row."""
        return all(low <= state.item(feature) <= high for feature, low, high in self.terms)

    def describe(self, observation: SpaceSpec) -> str:
        """Return the rule as text, with the feature names of `observation`."""
        return " and ".join(_format_term(term, observation) for term in self.terms) or "any state"

    def to_json(self) -> list[list[Any]]:
        """Return [feature, low, high] for each term, with None for an infinite bound."""
        return [
            [feature, None if math.isinf(low) else low, None if math.isinf(high) else high]
            for feature, low, high in self.terms
        ]

    @classmethod
    def from_json(cls, terms: list[list[Any]]) -> Self:
        """Return the region for which `to_json` gave `terms`."""
        return cls.create(
            Term(feature, -math.inf if low is None else low, math.inf if high is None else high)
            for feature, low, high in terms
        )


def _limit_rows(states: np.ndarray) -> np.ndarray:
    return states[:: len(states) // _MAX_ROW_COUNT + 1].astype(float)


def _round_threshold(value: float) -> float:
    """Round to a few significant digits, so that the printed rule is exactly the rule that runs."""
    if float(value).is_integer():
        return float(value)
    return float(f"{value:.2g}" if abs(value) < 10 else f"{value:.4g}")


def _list_thresholds(inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """Return one feature's candidate thresholds: its quantiles if they are integers, or else midpoints."""
    quantiles = [
        np.quantile(values, _THRESHOLD_QUANTILES, method="nearest")
        for values in (inside, outside)
        if len(values)
    ]
    thresholds = np.unique(np.concatenate(quantiles))
    if len(thresholds) > 1 and (thresholds != thresholds.round()).any():
        thresholds = (thresholds[1:] + thresholds[:-1]) / 2
    return np.unique([_round_threshold(threshold) for threshold in thresholds])


def _count_excluded(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return the `values` that each threshold excludes as a lower bound (row 0) and an upper one (row 1)."""
    values = np.sort(values)
    below_counts = np.searchsorted(values, thresholds)
    above_counts = len(values) - np.searchsorted(values, thresholds, side="right")
    return np.array([below_counts, above_counts])


def _find_best_term(
    feature: int,
    thresholds: np.ndarray,
    inside: np.ndarray,
    outside: np.ndarray,
    row_weights: tuple[float, float],
) -> tuple[float, Term]:
    """Return the best one-sided term on `feature`, after its gain. The arrays hold that feature's values."""
    inside_weight, outside_weight = row_weights
    gains = outside_weight * _count_excluded(outside, thresholds) - inside_weight * _count_excluded(
        inside, thresholds
    )
    side, index = np.unravel_index(gains.argmax(), gains.shape)
    term = Term(feature, low=thresholds[index]) if side == 0 else Term(feature, high=thresholds[index])
    return gains[side, index], term


def _format_term(term: Term, observation: SpaceSpec) -> str:
    feature, low, high = term
    name = observation.get_entry_name(feature)
    if low == high or (observation.discrete[feature] and low == observation.high[feature]):
        return f"{name} = {low:.10g}"
    if observation.discrete[feature] and high == observation.low[feature]:
        return f"{name} = {high:.10g}"
    if math.isinf(high):
        return f"{name} >= {low:.10g}"
    return f"{name} <= {high:.10g}" if math.isinf(low) else f"{low:.10g} <= {name} <= {high:.10g}"
