"""Finds rules that help only in combination, by estimating a tabular model and solving it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from scipy import sparse

from whyrl.core.branch import Branch
from whyrl.core.episode import Episode, Episodes, Window
from whyrl.core.intervention import Override, create_open_window
from whyrl.core.region import Region
from whyrl.core.seeding import Stream
from whyrl.core.spaces import SpaceSpec
from whyrl.policies.patched import Rule, apply_rules
from whyrl.repairs.branching import QueryableRunner, record_branches

#: The probability of a random action in each round of exploration.
_EPSILONS = (0.4, 0.2, 0.1)
#: An action has a value only in the states where it was taken at least this often.
_MIN_VISIT_COUNT = 25
_ITERATION_COUNT = 300
#: The discount is 1 - 1 / (mean episode length), with that rate limited to this value.
_MAX_DISCOUNT_RATE = 0.1
_MAX_RULE_COUNT = 24


@dataclass(frozen=True, eq=False)
class EpsilonGreedyRules:
    """Takes a random legal action with probability `epsilon`, and otherwise follows `rules`.

    `entropy` is added to the episode's seed to seed the random actions.
    """

    rules: Sequence[Rule]
    epsilon: float
    entropy: tuple[int, ...]

    def create_override(self, space: spaces.Space, seed: int, window: Window) -> Override:
        assert isinstance(space, spaces.Discrete)
        rng = np.random.default_rng((Stream.SEARCH, seed, *self.entropy))
        all_actions = space.start + np.arange(space.n)

        def select_action(step: int, agent_action: Any, mask: np.ndarray | None, state: np.ndarray) -> Any:
            # One draw decides both whether to explore and which action to take.
            draw = rng.random() / self.epsilon
            if draw < 1:
                legal_actions = all_actions if mask is None else all_actions[mask]
                return int(legal_actions[int(draw * len(legal_actions))])
            return apply_rules(self.rules, space, state, mask, agent_action)

        return select_action


class _Transitions(NamedTuple):
    """The steps of several runs. Every array but `states` has one row for each step, in order."""

    states: np.ndarray  # (distinct states, features)
    sources: np.ndarray  # indices into `states`
    targets: np.ndarray
    action_indices: np.ndarray
    rewards: np.ndarray
    is_nonterminal: np.ndarray


def plan_rules(episodes: Episodes, runner: QueryableRunner, random_state: int) -> list[Rule]:
    """Return a rule for each state in which the agent's action is not the best, the costliest first.

    Args:
        episodes: Recorded episodes with discrete actions and few distinct states.
        runner: Reruns the episodes with exploration, and gives the agent's action in each state.
        random_state: Seeds the exploration.
    """
    runs = list(episodes)
    rules: list[Rule] = []
    for index, epsilon in enumerate(_EPSILONS):
        intervention = EpsilonGreedyRules(rules, epsilon, (random_state, index))
        noise = (Stream.SEARCH, index)
        branches = [Branch(episode, create_open_window(0), intervention, noise) for episode in episodes]
        new_runs = record_branches(runner, branches)
        runs += new_runs
        rules = _derive_rules(runs, sum(run.length for run in new_runs), episodes.action, runner)
    return rules


def _derive_rules(
    runs: Sequence[Episode], recent_step_count: int, action: SpaceSpec, runner: QueryableRunner
) -> list[Rule]:
    """Rank states by the agent's regret times their visits in the last `recent_step_count` steps."""
    first_action = int(action.low[0])
    transitions = _collect_transitions(runs, first_action)
    states, sources = transitions.states, transitions.sources
    discount = 1 - min(_MAX_DISCOUNT_RATE, len(runs) / len(sources))
    q_values = _compute_q_values(transitions, action.choices, discount)
    known_states = np.flatnonzero(np.isfinite(q_values).any(axis=1))
    if not len(known_states):
        return []

    masks = None
    if runs[0].masks is not None:
        masks = np.zeros(q_values.shape, bool)
        masks[sources] = np.concatenate([np.asarray(run.masks) for run in runs])
        masks = masks[known_states]
    agent_values = q_values[known_states, runner.predict_actions(states[known_states], masks) - first_action]
    regrets = np.where(np.isfinite(agent_values), q_values[known_states].max(axis=1) - agent_values, 0)
    costs = regrets * np.bincount(sources[-recent_step_count:], minlength=len(states))[known_states]
    rule_count = min(_MAX_RULE_COUNT, np.count_nonzero(costs))
    return [
        Rule(Region.from_state(states[index]), np.array(first_action + q_values[index].argmax()))
        for index in known_states[np.argsort(-costs, kind="stable")[:rule_count]]
    ]


def _collect_transitions(runs: Sequence[Episode], first_action: int) -> _Transitions:
    observations = np.concatenate([run.observations.reshape(run.length + 1, -1) for run in runs])
    states, state_indices = np.unique(observations, axis=0, return_inverse=True)
    has_action = np.concatenate([np.arange(run.length + 1) < run.length for run in runs])
    return _Transitions(
        states=states,
        sources=state_indices.ravel()[has_action],
        targets=state_indices.ravel()[np.roll(has_action, 1)],
        action_indices=np.concatenate([run.actions for run in runs]) - first_action,
        rewards=np.concatenate([run.rewards for run in runs]),
        is_nonterminal=np.concatenate(
            [np.arange(run.length) < run.length - int(run.terminated) for run in runs]
        ),
    )


def _compute_q_values(transitions: _Transitions, action_count: int, discount: float) -> np.ndarray:
    """Return Q-values of shape (states, actions) by value iteration. Rarely taken actions have -inf."""
    state_count = len(transitions.states)
    pair_count = state_count * action_count
    pairs = transitions.sources * action_count + transitions.action_indices
    visit_counts = np.bincount(pairs, minlength=pair_count)
    is_known = (visit_counts >= _MIN_VISIT_COUNT).reshape(-1, action_count)
    if not is_known.any():
        return np.full(is_known.shape, -np.inf)

    mean_rewards = np.bincount(pairs, transitions.rewards, pair_count) / visit_counts.clip(1)
    weights = transitions.is_nonterminal / visit_counts[pairs]
    probabilities = sparse.csr_array((weights, (pairs, transitions.targets)), (pair_count, state_count))
    has_known_action = is_known.any(axis=1)
    values = np.zeros(state_count)
    for _ in range(_ITERATION_COUNT):
        backups = mean_rewards + discount * (probabilities @ values)
        q_values = np.where(is_known, backups.reshape(-1, action_count), -np.inf)
        best_values = q_values.max(axis=1)
        values = np.where(has_known_action, best_values, np.median(best_values[has_known_action]))
    return q_values
