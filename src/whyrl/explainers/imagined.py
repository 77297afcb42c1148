"""The effect explainer, run in a world model that is learned from logs."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from whyrl.core.branch import BranchRunner
from whyrl.core.episode import Episode, Episodes
from whyrl.core.errors import InputError
from whyrl.core.limits import MAX_FEATURE_COUNT
from whyrl.core.progress import show_progress
from whyrl.explainers.base import Explainer, Explanation
from whyrl.explainers.effect import Effect
from whyrl.explainers.step_filter import require_training_episodes
from whyrl.runners.world_model import WorldModel
from whyrl.runners.world_model_runner import WorldModelRunner

_TOTAL_BRANCH_COUNT = 80_000
_BRANCHES_PER_EPISODE_RANGE = (20, 200)
_DENSE_BRANCH_COUNT = 80  # with this many per episode, the effect model is unnecessary
_MAX_BATCH_STEPS = 1_000_000
_MIN_MULTI_STEP_FRACTION = 0.9  # of the episodes


@dataclass
class Imagined(Explainer):
    """Branches episodes in a learned model of the dynamics. It needs no simulator, and is unverified.

    Args:
        window: The steps in a window. Default: 5% of each episode.
        random_state: The seed of the world model and the search.

    Attributes:
        model_: The fitted world model.
        support_: How well the validation episodes support it.
    """

    window: int | None = None
    random_state: int = 0

    def fit(self, episodes: Episodes, simulator: BranchRunner | None = None) -> Self:
        require_training_episodes(episodes, "Explaining from logs")
        if reason := find_unsupported_reason(episodes):
            raise InputError(reason)
        self.model_ = WorldModel(episodes, self.random_state)
        self.support_ = self.model_.support
        return self

    def explain(self, episodes: Episodes, simulator: BranchRunner | None = None) -> list[Explanation]:
        self._require_fitted("model_")
        branch_count = int(np.clip(_TOTAL_BRANCH_COUNT // len(episodes), *_BRANCHES_PER_EPISODE_RANGE))
        batch_ids = np.cumsum([episode.length for episode in episodes]) // _MAX_BATCH_STEPS
        explanations = []
        with show_progress("Imagining branches", len(episodes), "episodes") as bar:
            for batch_id in np.unique(batch_ids):
                indices = np.flatnonzero(batch_ids == batch_id).tolist()
                batch = episodes.with_items(_normalize_episode(episodes[index], index) for index in indices)
                search = Effect(
                    window=self.window,
                    budget=branch_count * len(batch),
                    random_state=self.random_state,
                    use_effect_model=branch_count < _DENSE_BRANCH_COUNT,
                )
                explanations += search.explain(batch, WorldModelRunner(self.model_))
                bar.update(len(batch))
        return explanations


def find_unsupported_reason(episodes: Episodes) -> str | None:
    """Return why no world model can be fitted on `episodes`, or None if one can."""
    if episodes.observation.size > MAX_FEATURE_COUNT:
        return f"Branches cannot be imagined in more than {MAX_FEATURE_COUNT:,} features."
    multi_step_episodes = [episode for episode in episodes if episode.length > 1]
    if len(multi_step_episodes) < _MIN_MULTI_STEP_FRACTION * len(episodes):
        return "Branches cannot be imagined in episodes of one step."
    return None


def _normalize_episode(episode: Episode, index: int) -> Episode:
    """Discard what only some log formats store: the seed, the final observation and float64 precision.

    The result then does not depend on the format. `index` replaces the seed.
    """
    observations = episode.observations.astype(np.float32)
    observations[-1] = observations[-2]
    rewards = episode.rewards.astype(np.float32).astype(float)
    return replace(episode, seed=index, observations=observations, rewards=rewards)
