"""Evaluates the agent on given states, without stepping the environment."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from whyrl.core.episode import Episode
from whyrl.core.errors import InputError, describe_exception
from whyrl.core.seeding import Stream
from whyrl.envs.reseeding import seed_globals
from whyrl.runners.base import JobRunner
from whyrl.runners.serial import SerialRunner

_STATES_PER_QUERY = 500


@dataclass(frozen=True)
class PolicyQuery:
    """A job that returns the agent's encoded action in each state.

    Attributes:
        states: Flattened observations, of shape (n, features).
        masks: The legal actions, of shape (n, mask entries).
        history: An episode and a step. Each state replaces the observation at that step, and the agent has
            the memory of the steps before it. With None, the agent has no memory.
    """

    states: np.ndarray
    masks: np.ndarray | None
    history: tuple[Episode, int] | None

    @property
    def description(self) -> str:
        return "a state that was made up for the agent"

    def run(self, runner: SerialRunner) -> np.ndarray:
        if self.history:
            runner.decoder.load_episode(self.history[0])
        seed_globals(0)
        try:
            if self.history and not runner.agent.reactive:
                return np.array(self._predict_with_memory(runner, *self.history))
            return np.array(self._predict_without_memory(runner))
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(
                f"The agent raised {describe_exception(error)} on a state that was made up for it."
            ) from error

    def _predict_without_memory(self, runner: SerialRunner) -> list[Any]:
        rng = np.random.default_rng(Stream.AGENT)
        step = self.history[1] if self.history else None
        actions = []
        for index, state in enumerate(self.states):
            observation = runner.decoder.decode(state, step)
            action, _ = runner.agent.act(observation, None, _get_mask(self.masks, index), rng)
            actions.append(runner.encode_action(runner.validate_action(action)))
        return actions

    def _predict_with_memory(self, runner: SerialRunner, episode: Episode, step: int) -> list[Any]:
        """Every state gets the same memory and random draws, so actions differ only through the states."""
        rng = np.random.default_rng((Stream.AGENT, episode.seed or 0))
        memory = None
        for index, state in enumerate(episode.states[:step]):
            observation = runner.decoder.decode(state, index)
            seed_globals(0)
            _, memory = runner.agent.act(observation, memory, _get_mask(episode.masks, index), rng)
        actions = []
        for index, state in enumerate(self.states):
            observation = runner.decoder.decode(state, step)
            memory_copy, rng_copy = copy.deepcopy((memory, rng))
            seed_globals(0)
            action, _ = runner.agent.act(observation, memory_copy, _get_mask(self.masks, index), rng_copy)
            actions.append(runner.encode_action(runner.validate_action(action)))
        return actions


def predict_actions(
    runner: JobRunner, states: np.ndarray, masks: np.ndarray | None, history: tuple[Episode, int] | None
) -> np.ndarray:
    """Return the agent's action in each state. The other arguments are the fields of `PolicyQuery`."""
    queries = []
    for start in range(0, len(states), _STATES_PER_QUERY):
        rows = slice(start, start + _STATES_PER_QUERY)
        queries.append(PolicyQuery(states[rows], None if masks is None else masks[rows], history))
    return np.concatenate(runner.run_jobs(queries, "Asking the agent"))


def compute_action_values(
    runner: SerialRunner, states: np.ndarray, episode: Episode | None
) -> np.ndarray | None:
    """Return the agent's scores, of shape (n, actions), or None if it has none.

    Args:
        runner: Holds the agent.
        states: Flattened observations, of shape (n, features).
        episode: The episode whose states these are, which supplies their Text entries.
    """
    if episode:
        runner.decoder.load_episode(episode)
    values = []
    for step, state in enumerate(states):
        observation = runner.decoder.decode(state, step if episode else None)
        values.append(runner.agent.action_values(observation))
    return None if values[0] is None else np.array(values)


def _get_mask(masks: np.ndarray | None, index: int) -> np.ndarray | None:
    return None if masks is None else masks[index]
