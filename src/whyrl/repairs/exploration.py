"""Collects the runs that a reward audit searches: the agent's own, random ones and reward-maximizing ones."""

import itertools
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from whyrl.core.branch import Branch
from whyrl.core.episode import Episode, Episodes, Window
from whyrl.core.intervention import Intervention, RandomActions, create_open_window
from whyrl.core.seeding import Stream
from whyrl.core.spaces import sample_actions
from whyrl.repairs.branching import StepCountingRunner, record_branches
from whyrl.repairs.scripted_actions import ActionSequence, TabularActions
from whyrl.repairs.states import StateHasher

# The fractions of the step budget for the two phases.
_RANDOM_FRACTION = 0.7
_GREEDY_FRACTION = 0.3
_RANDOM_BATCH_SIZE = 16
_MAX_RANDOM_WIDTH = 1000
#: Each greedy round plans on all runs so far, those of the previous round included.
_GREEDY_ROUND_COUNT = 4
_MIN_GREEDY_BATCH_SIZE = 8
_HORIZON = 150
_DISCOUNT = 0.98
#: Limits the greedy policy's table, which is sent to a worker with every branch.
_MAX_TABLE_SIZE = 10_000


class Explorer:
    """Runs branches that probe the reward function.

    Args:
        episodes: The agent's recorded episodes. Every run uses the seed of one of them.
        runner: Runs the branches.
        random_state: Seeds every random choice.

    Attributes:
        runs: `episodes`, followed by the runs that `collect_runs` added.
        actions: A sample of encoded actions.
        episodes_by_seed: The recorded episode of each reset seed.
    """

    def __init__(self, episodes: Episodes, runner: StepCountingRunner, random_state: int) -> None:
        self.episodes = episodes
        self.runner = runner
        self.random_state = random_state
        self._rng = np.random.default_rng(random_state)
        self.runs = list(episodes)
        self.actions = sample_actions(episodes.action, episodes[0].actions, self._rng)
        self.episodes_by_seed = {episode.seed: episode for episode in episodes}

    def collect_runs(self, step_budget: int) -> StateHasher:
        """Extend `runs` by about `step_budget` simulator steps, and return a hasher fitted on them."""
        self._collect_random_runs(_RANDOM_FRACTION * step_budget)
        hasher = StateHasher(self.runs)
        for _ in range(_GREEDY_ROUND_COUNT):
            self._collect_greedy_runs(_GREEDY_FRACTION * step_budget / _GREEDY_ROUND_COUNT, hasher)
        return hasher

    def run_from_reset(self, scripts: Sequence[tuple[Episode, Intervention]]) -> list[Episode]:
        """For each (run, intervention), return the episode of that run's seed under the intervention."""
        branches = [
            Branch(self.episodes_by_seed[run.seed], create_open_window(0), intervention)
            for run, intervention in scripts
        ]
        return record_branches(self.runner, branches)

    def _collect_random_runs(self, step_budget: float) -> None:
        """Alternate between repeating a pair of actions until the end and acting randomly in a window."""
        step_limit = self.runner.steps + step_budget
        widths = (1, 3, 10, min(self.episodes.origin["max_steps"], _MAX_RANDOM_WIDTH))
        draw_indices = itertools.count()
        while self.runner.steps < step_limit:
            branches = []
            for index in range(_RANDOM_BATCH_SIZE):
                episode, step = self._sample_step(self.episodes)
                random_actions = RandomActions(self.random_state, Stream.SEARCH, next(draw_indices))
                variant = index // 2 % len(widths)
                if index % 2:
                    branches.append(Branch(episode, Window(step, step + widths[variant]), random_actions))
                else:
                    pair = self.actions[self._rng.integers(len(self.actions), size=2)]
                    sequence = ActionSequence(np.repeat(pair, 2**variant, axis=0), repeat=True)
                    branches.append(Branch(episode, create_open_window(step), sequence))
            self.runs += record_branches(self.runner, branches)

    def _collect_greedy_runs(self, step_budget: float, hasher: StateHasher) -> None:
        """Repeat random prefixes of the runs so far, and continue each with the greedy policy."""
        actions_by_hash = _compute_greedy_policy(self.runs, hasher)
        if not actions_by_hash:
            return
        step_limit = self.runner.steps + step_budget
        while self.runner.steps < step_limit:
            affordable_count = int(step_limit - self.runner.steps) // self.episodes.origin["max_steps"]
            batch_size = max(_MIN_GREEDY_BATCH_SIZE, affordable_count)
            starts = [self._sample_step(self.runs) for _ in range(batch_size)]
            self.runs += self.run_from_reset(
                [(run, TabularActions(run.actions[:step], actions_by_hash, hasher)) for run, step in starts]
            )

    def _sample_step(self, runs: Sequence[Episode]) -> tuple[Episode, int]:
        run = runs[int(self._rng.integers(len(runs)))]
        return run, int(self._rng.integers(run.length))


def _compute_greedy_policy(runs: Sequence[Episode], hasher: StateHasher) -> dict[int, Any]:
    """Return, by state hash, the action that maximizes the return without terminating.

    This is value iteration over the observed transitions. Each transition has its lowest observed reward,
    which removes one-time rewards. The result is empty if states rarely repeat.
    """
    state_indices: dict[bytes, int] = {}
    visit_counts = Counter[int]()
    # (state, action, next state) -> (lowest reward, action)
    transitions: dict[tuple[int, bytes, int], tuple[float, np.ndarray]] = {}
    for run in runs:
        path = [
            state_indices.setdefault(state.tobytes(), len(state_indices)) for state in hasher.get_states(run)
        ]
        visit_counts.update(path)
        for step in range(run.length - 1 if run.terminated else run.length):
            key = (path[step], run.actions[step].tobytes(), path[step + 1])
            if key not in transitions or run.rewards[step] < transitions[key][0]:
                transitions[key] = (run.rewards[step], run.actions[step])
    if not transitions or 2 * len(state_indices) > sum(run.length for run in runs):
        return {}

    sources = np.array([source for source, _, _ in transitions])
    targets = np.array([target for _, _, target in transitions])
    rewards, actions = zip(*transitions.values(), strict=True)
    dead_end_value = -_HORIZON * (np.abs(rewards).max() + 1)
    values = np.zeros(len(state_indices))
    for _ in range(_HORIZON):
        transition_values = rewards + _DISCOUNT * values[targets]
        values = np.full(len(state_indices), dead_end_value)
        np.maximum.at(values, sources, transition_values)

    best_transitions = {
        sources[index]: index for index in np.flatnonzero(transition_values == values[sources])
    }
    state_bytes = list(state_indices)
    return {
        zlib.crc32(state_bytes[state]): actions[best_transitions[state]].tolist()
        for state, _ in visit_counts.most_common(_MAX_TABLE_SIZE)
        if state in best_transitions
    }
