"""The step filter of AIRS (Yu et al., 2023, section 4.4 and appendix B), and the explainers that use it.

The filter keeps the contiguous steps whose states are most correlated with the return.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from whyrl.core.branch import BranchRunner
from whyrl.core.episode import Episodes, Window
from whyrl.core.errors import InputError
from whyrl.core.thumbnails import get_model_states
from whyrl.explainers.base import Explainer, Explanation, compute_window_means, get_window_width

MIN_EPISODES = 10  # to fit a model on


@dataclass(eq=False)
class StepScorer(Explainer):
    """An explainer that scores every step, and then zeroes the scores outside the step filter.

    Args:
        window: The steps in a window. Default: 5% of each episode.
        keep: The fraction of each episode that the filter keeps. 1 disables it.
        random_state: The seed of the explainer's own random draws.

    Attributes:
        tuning_candidates: The settings that `bench` chooses among, each at three values of `keep`.
        correlations_: After `fit`, each time step's correlation with the return, of shape (max steps,).
    """

    tuning_candidates: ClassVar[Sequence[Mapping[str, Any]]] = ({},)

    window: int | None = None
    keep: float = 0.5
    random_state: int = 0

    def fit(self, episodes: Episodes, simulator: BranchRunner | None = None) -> Self:
        if not 0 < self.keep <= 1:
            raise InputError(f"`keep` must be above 0 and at most 1, not {self.keep!r}.")
        require_training_episodes(episodes, type(self).__name__)
        self.correlations_ = compute_step_correlations(episodes)
        return self

    @abstractmethod
    def score_steps(self, episodes: Episodes, simulator: BranchRunner | None = None) -> list[np.ndarray]:
        """Return the unfiltered, non-negative scores of each episode, of shape (steps,)."""

    def explain(self, episodes: Episodes, simulator: BranchRunner | None = None) -> list[Explanation]:
        self._require_fitted("correlations_")
        return [
            self.filter_scores(scores, self.keep, get_window_width(len(scores), self.window))
            for scores in self.score_steps(episodes, simulator)
        ]

    def filter_scores(self, scores: np.ndarray, keep: float, width: int) -> Explanation:
        """Keep the fraction `keep` of `scores`, and select a window of `width` steps (AIRS algorithm 2)."""
        start, stop = select_filtered_steps(self.correlations_, len(scores), keep, width)
        importance = np.zeros(len(scores))
        importance[start:stop] = scores[start:stop]
        return Explanation.from_steps(importance, width)


def require_training_episodes(episodes: Episodes, method_name: str) -> None:
    """Raise InputError, naming `method_name`, if there are too few `episodes` to fit a model."""
    if len(episodes) < MIN_EPISODES:
        raise InputError(
            f"{method_name} needs at least {MIN_EPISODES} episodes, not {len(episodes)}. Record more."
        )


def compute_step_correlations(episodes: Episodes) -> np.ndarray:
    """Return each time step's correlation with the return (AIRS equation 7), of shape (max steps,).

    It is the root mean square over the state's entries, among the n episodes that reach the step. The
    expected r² of independent variables, 1 / (n - 1), is subtracted. Otherwise late steps, which few
    episodes reach, would always have the highest correlation.
    """
    max_length = max(episode.length for episode in episodes)
    returns = episodes.returns - episodes.returns.mean()
    # Centring limits the cancellation error in the sums of squares.
    center = get_model_states(episodes[0], episodes.observation).mean(0).astype(float)
    counts, return_sums, return_squares = np.zeros((3, max_length, 1))
    state_sums, state_squares, products = np.zeros((3, max_length, len(center)))
    for episode, episode_return in zip(episodes, returns, strict=True):
        states = get_model_states(episode, episodes.observation) - center
        steps = slice(episode.length)
        counts[steps] += 1
        return_sums[steps] += episode_return
        return_squares[steps] += episode_return * episode_return
        state_sums[steps] += states
        state_squares[steps] += states * states
        products[steps] += states * episode_return

    state_scatter = state_squares - state_sums**2 / counts
    return_scatter = return_squares - return_sums**2 / counts
    cross_scatter = products - state_sums * return_sums / counts
    is_defined = (state_scatter > 1e-9 * state_squares) & (return_scatter > 1e-9 * return_squares)
    is_defined &= counts > 2
    r_squared = cross_scatter**2 / np.where(is_defined, state_scatter * return_scatter, 1)
    adjusted = np.where(is_defined, r_squared - 1 / np.maximum(counts - 1, 1), 0)
    return np.sqrt(np.maximum(adjusted.mean(axis=1), 0))


def select_filtered_steps(correlations: np.ndarray, length: int, fraction: float, min_width: int) -> Window:
    """Return the contiguous steps with the highest mean correlation.

    Args:
        correlations: By time step. Steps past its end count as 0.
        length: The steps in the episode.
        fraction: The fraction of them to keep.
        min_width: The minimum number to keep.
    """
    padded = np.pad(correlations[:length], (0, max(0, length - len(correlations))))
    width = max(math.ceil(fraction * length), min_width)
    start = int(compute_window_means(padded, width).argmax())
    return Window(start, start + width)
