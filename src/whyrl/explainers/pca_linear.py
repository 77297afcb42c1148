"""The simple model of AIRS (Yu et al., 2023, equation 3): a linear regression with one input per step."""

from typing import Self

import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from whyrl.core.branch import BranchRunner
from whyrl.core.episode import Episodes
from whyrl.core.thumbnails import get_model_states
from whyrl.explainers.step_filter import StepScorer


class PCALinear(StepScorer):
    """Regresses the return on the first principal component of each step's state.

    A step's score is its absolute coefficient, which is the same in every episode.
    """

    def fit(self, episodes: Episodes, simulator: BranchRunner | None = None) -> Self:
        super().fit(episodes, simulator)
        lengths = np.array([episode.length for episode in episodes])
        step_mask = np.arange(lengths.max()) < lengths[:, None]
        components = np.zeros(step_mask.shape)
        states = np.concatenate(
            [get_model_states(episode, episodes.observation) for episode in episodes], dtype=np.float64
        )
        if np.ptp(states, axis=0).any():
            reducer = make_pipeline(StandardScaler(), PCA(1, random_state=self.random_state))
            components[step_mask] = reducer.fit_transform(states)[:, 0]
        self.coefficients_ = RidgeCV(np.logspace(-2, 4, 7)).fit(components, episodes.returns).coef_
        return self

    def score_steps(self, episodes: Episodes, simulator: BranchRunner | None = None) -> list[np.ndarray]:
        self._require_fitted("coefficients_")
        max_length = max(episode.length for episode in episodes)
        magnitudes = np.pad(np.abs(self.coefficients_), (0, max_length))
        return [magnitudes[: episode.length] for episode in episodes]
