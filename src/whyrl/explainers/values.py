"""Two baselines that score a step by the gap between the agent's action values, over the legal actions."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Protocol, Self, runtime_checkable

import numpy as np

from whyrl.core.branch import Branch, BranchRunner
from whyrl.core.episode import Episode, Episodes, Window
from whyrl.core.errors import InputError, require_count
from whyrl.core.intervention import RandomActions
from whyrl.core.seeding import Stream
from whyrl.core.spaces import sample_actions
from whyrl.explainers.step_filter import StepScorer


@runtime_checkable
class ActionValueSource(Protocol):
    """What these methods need of a simulator, beyond branching."""

    def action_values(self, states: np.ndarray, episode: Episode | None = None) -> np.ndarray | None:
        """Return the agent's values, of shape (states, actions), or None if it has none."""


class _AdvantageModel:
    """Extra trees that predict the change in return from taking an action once.

    It replaces the action values of an agent that has none: a gap does not depend on the state's value.
    """

    def __init__(self, episodes: Episodes, runner: BranchRunner, branch_count: int, seed: int) -> None:
        from sklearn.ensemble import ExtraTreesRegressor  # slow to import

        rng = np.random.default_rng(seed)
        actions = sample_actions(episodes.action, episodes[0].actions, rng, episodes.action.is_choice)
        self._actions = actions.reshape(len(actions), -1)
        intervention = RandomActions(seed, Stream.SEARCH)
        branches = []
        for index in rng.integers(len(episodes), size=branch_count):
            step = int(rng.integers(episodes[index].length))
            branches.append(Branch(episodes[index], Window(step, step + 1), intervention))

        inputs = []
        advantages = []
        for branch, result in zip(branches, runner.run_branches(branches), strict=True):
            episode = branch.episode
            step = branch.window.start
            inputs.append(np.append(episode.states[step], result.actions[0]))
            advantages.append(result.ending.total_reward - episode.total_reward)
            inputs.append(np.append(episode.states[step], episode.actions[step]))
            advantages.append(0)
        self._forest = ExtraTreesRegressor(50, min_samples_leaf=5, random_state=seed).fit(inputs, advantages)

    def predict(self, episode: Episode) -> np.ndarray:
        """Return the advantages, of shape (steps, candidate actions)."""
        states = np.repeat(episode.states, len(self._actions), axis=0)
        actions = np.tile(self._actions, (episode.length, 1))
        return self._forest.predict(np.hstack([states, actions])).reshape(episode.length, -1)


@dataclass(eq=False)
class ValueGapScorer(StepScorer):
    """Scores a step by the best action value minus a reference value.

    Args:
        branches: The one-step branches from which values are learned, if the agent has none.
    """

    branches: int = 1000

    def fit(self, episodes: Episodes, simulator: BranchRunner | None = None) -> Self:
        require_count("branches", self.branches)
        super().fit(episodes, simulator)
        runner = self._require_simulator(simulator)
        advantage_model = None
        if self._require_value_source(runner).action_values(episodes[0].states[:1]) is None:
            advantage_model = _AdvantageModel(episodes, runner, self.branches, self.random_state)
        self._advantage_model = advantage_model
        return self

    def score_steps(self, episodes: Episodes, simulator: BranchRunner | None = None) -> list[np.ndarray]:
        self._require_fitted("_advantage_model")
        source = self._require_value_source(simulator)
        gaps = []
        for episode in episodes:
            if self._advantage_model is None:
                values = np.asarray(source.action_values(episode.states, episode))
            else:
                values = self._advantage_model.predict(episode)
            if episode.masks is not None and episodes.action.is_choice:
                values = np.where(episode.masks, values, np.nan)
            gaps.append(np.nanmax(values, axis=1) - self._compute_reference(values))
        return gaps

    @abstractmethod
    def _compute_reference(self, values: np.ndarray) -> np.ndarray:
        """Reduce `values` of shape (steps, actions), in which illegal actions are NaN, to (steps,)."""

    def _require_value_source(self, simulator: BranchRunner | None) -> ActionValueSource:
        runner = self._require_simulator(simulator)
        if not isinstance(runner, ActionValueSource):
            raise InputError(
                f"{type(self).__name__} reads the agent's action values, so `simulator` must be a "
                f"whyrl.Simulator, not {type(runner).__name__}."
            )
        return runner


class Highlights(ValueGapScorer):
    """The best action value minus the worst (Amir and Amir, 2018)."""

    def _compute_reference(self, values: np.ndarray) -> np.ndarray:
        return np.nanmin(values, axis=1)


class Trust(ValueGapScorer):
    """The best action value minus the mean (Huang et al., 2018)."""

    def _compute_reference(self, values: np.ndarray) -> np.ndarray:
        return np.nanmean(values, axis=1)
