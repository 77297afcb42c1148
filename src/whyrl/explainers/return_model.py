"""The base class of explainers that learn to predict an episode's return. It imports torch only on use."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from whyrl.core.branch import BranchRunner
from whyrl.core.episode import Episodes
from whyrl.core.errors import InputError, needs_extra, require_count
from whyrl.core.spaces import SpaceSpec
from whyrl.explainers.step_filter import StepScorer

if TYPE_CHECKING:
    from whyrl.explainers.recurrent import ReturnNetwork
    from whyrl.explainers.return_regressor import ReturnRegressor


@dataclass(eq=False)
class ReturnModel(StepScorer):
    """Fits a recurrent network to the returns, and reads each step's score from it.

    `AIRS` documents the settings. A subclass implements `_create_network`.
    """

    tuning_candidates = ({}, {"hidden": 16}, {"learning_rate": 3e-3})

    hidden: int = 32
    layers: int = 1
    heads: Sequence[int] = (32, 8)
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float = 1e-2
    anneal: bool = True
    validation: float = 0.2
    device: str = "cpu"

    @property
    def model_(self) -> ReturnNetwork:
        """The fitted torch module."""
        return self._regressor.network

    def fit(self, episodes: Episodes, simulator: BranchRunner | None = None) -> Self:
        """Train on `episodes` (at least 10), set `quality_`, and return self. `simulator` is not used."""
        self._validate_settings()
        super().fit(episodes, simulator)
        regressor = self._create_regressor(episodes.observation)
        self.quality_ = regressor.fit(
            episodes,
            epochs=self.epochs,
            learning_rate=self.learning_rate,
            anneal=self.anneal,
            validation_fraction=self.validation,
        )
        self._regressor = regressor
        return self

    def predict(self, episodes: Episodes) -> np.ndarray:
        """Return the predicted return of each of `episodes`, of shape (episodes,)."""
        self._require_fitted("_regressor")
        return self._regressor.predict(episodes)

    def score_steps(self, episodes: Episodes, simulator: BranchRunner | None = None) -> list[np.ndarray]:
        self._require_fitted("_regressor")
        return self._regressor.score_steps(episodes)

    @abstractmethod
    def _create_network(self, observation_spec: SpaceSpec) -> ReturnNetwork:
        """Return a newly initialised network."""

    def _create_regressor(self, observation_spec: SpaceSpec) -> ReturnRegressor:
        with needs_extra("torch", type(self).__name__):
            from whyrl.explainers.return_regressor import ReturnRegressor

        return ReturnRegressor(
            self._create_network,
            observation_spec,
            name=type(self).__name__,
            batch_size=self.batch_size,
            device=self.device,
            random_state=self.random_state,
        )

    def _validate_settings(self) -> None:
        for name in ("hidden", "layers", "epochs", "batch_size"):
            if (value := getattr(self, name)) is not None:
                require_count(name, value)
        if not 0 < self.validation < 1:
            raise InputError(f"`validation` must be between 0 and 1, not {self.validation!r}.")
        if not self.learning_rate > 0:
            raise InputError(f"`learning_rate` must be above 0, not {self.learning_rate!r}.")
