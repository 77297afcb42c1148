"""Risk: the probability that observation noise changes a decision (Liu et al., 2024, section 5)."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit

from whyrl.surrogates.state_space import StateSpace

if TYPE_CHECKING:
    from whyrl.surrogates.bet import BET

_DRAW_COUNT = 16
_TAIL_LOG_ODDS = -4  # below this, log-odds are compressed


class Confusion(NamedTuple):
    """How noise changes decisions. Each array has one entry per state.

    Attributes:
        risk: The probability that the decision changes.
        rivals: The action that it most probably changes to, or the same action if there is no other.
        severity: The sum over other actions of the probability of changing to each, times one plus the
            log-odds against it in the noise-free state.
    """

    risk: np.ndarray
    rivals: np.ndarray
    severity: np.ndarray


class Calibration(NamedTuple):
    """Platt scaling, from the model's probability of a changed decision to the measured one."""

    slope: float
    intercept: float

    def __call__(self, raw_risk: np.ndarray) -> np.ndarray:
        return expit(self.slope * _compute_log_odds(raw_risk) + self.intercept)


def fit_calibration(raw_risk: np.ndarray, is_flipped: np.ndarray) -> Calibration:
    """Fit Platt scaling from `raw_risk` to whether noise changed each decision. Both have shape (states,)."""
    log_odds = _compute_log_odds(raw_risk)
    signs = np.where(is_flipped, 1, -1)

    def compute_loss(parameters: np.ndarray) -> float:
        slope, intercept = parameters
        penalty = np.sum((parameters - [1, 0]) ** 2)  # with few flips, stay near the identity
        return float(penalty - log_expit(signs * (slope * log_odds + intercept)).sum())

    result = minimize(compute_loss, [1.0, 0.0], bounds=[(0.05, None), (None, None)])
    return Calibration(*result.x.tolist())


def create_noise_offsets(feature_count: int, noise: float) -> np.ndarray:
    """Return fixed antithetic draws of shape (16, feature_count), with standard deviation `noise`.

    Every state gets the same draws, so that its risk does not depend on the other states in a batch.
    """
    draws = np.random.default_rng(0).normal(size=(_DRAW_COUNT // 2, feature_count))
    return np.vstack([draws, -draws]) * noise / np.sqrt(np.mean(draws**2, axis=0))


def compute_raw_confusion(
    posterior: Callable[[np.ndarray], np.ndarray],
    space: StateSpace,
    noise: float,
    states: np.ndarray,
    taken: np.ndarray | None = None,
) -> Confusion:
    """Return the uncalibrated confusion, with actions as class indices.

    Args:
        posterior: Maps (states, features) to (states, actions) probabilities.
        space: Adds the noise.
        noise: Its standard deviation, as a fraction of each feature's.
        states: Of shape (states, features).
        taken: The action in each state that is excluded from `rivals`. Default: the most probable one.
    """
    clean = posterior(states)
    all_offsets = create_noise_offsets(states.shape[1], noise)
    noisy = sum(posterior(space.add_noise(states, offsets)) for offsets in all_offsets) / _DRAW_COUNT
    classes = np.arange(clean.shape[1])
    predicted = clean.argmax(axis=1)
    flip_probabilities = np.where(classes == predicted[:, None], 0, noisy)
    weights = 1 + np.log(clean.max(axis=1, keepdims=True)) - np.log(clean + 1e-40)
    is_excluded = classes == (predicted if taken is None else taken)[:, None]
    # The smallest positive score still outranks an illegal action, whose probability is 0.
    rivals = np.where(is_excluded, np.finfo(float).tiny, noisy).argmax(axis=1)
    return Confusion(flip_probabilities.sum(axis=1), rivals, (flip_probabilities * weights).sum(axis=1))


class LiveRisk:
    """The risk of a fitted, refined `bet` for one state at a time, with low latency."""

    def __init__(self, bet: BET) -> None:
        self._bet = bet
        noise_offsets = create_noise_offsets(bet.n_features_in_, bet.noise)
        self._offsets = np.vstack([np.zeros(bet.n_features_in_), noise_offsets])  # row 0 is noise-free
        self._is_tabular = bool(bet.space_.discrete.all())
        self._cache: dict[bytes, float] = {}
        # The calibration, as a lookup table over the logarithm of the raw risk.
        self._log_risk_grid = np.concatenate([np.linspace(-700, -20, 200), np.linspace(-20, 0, 2000)])
        self._calibrated_grid = bet.calibration_(np.exp(self._log_risk_grid))

    def __call__(self, state: np.ndarray, mask: np.ndarray | None) -> float:
        """Return the risk in `state` (features,), whose legal actions are `mask` (actions,)."""
        if self._is_tabular:
            return self._get_cached_risk(state, mask)
        bet = self._bet
        masks = None if mask is None else mask[None].repeat(len(self._offsets), axis=0)
        points = bet.space_.standardize(bet.space_.move_states(state, self._offsets))
        posterior = bet.root_.compute_posterior(points, bet.select_class_masks(masks))
        posterior[1:, posterior[0].argmax()] = 0
        log_risk = math.log(posterior[1:].sum() / _DRAW_COUNT + 1e-300)
        return float(np.interp(log_risk, self._log_risk_grid, self._calibrated_grid))

    def _get_cached_risk(self, state: np.ndarray, mask: np.ndarray | None) -> float:
        """The neighbours of a discrete state are slow to find, and the same states recur."""
        key = state.tobytes() + (b"" if mask is None else mask.tobytes())
        if key not in self._cache:
            self._cache[key] = float(self._bet.risk(state[None], None if mask is None else mask[None])[0])
        return self._cache[key]


def _compute_log_odds(raw_risk: np.ndarray) -> np.ndarray:
    """Return the log-odds with a compressed lower tail, which ranks states but has little leverage."""
    log_odds = logit(raw_risk.clip(1e-300, 1 - 1 / _DRAW_COUNT))
    compressed = _TAIL_LOG_ODDS - np.log1p(np.abs(log_odds - _TAIL_LOG_ODDS))
    return np.where(log_odds < _TAIL_LOG_ODDS, compressed, log_odds)
