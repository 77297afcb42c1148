"""Exact solutions of the selfish-mining decision process, from its transition tables."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from whyrl.tasks.selfish_mining import ACTIVE


class ActionModel(NamedTuple):
    """One action's dynamics. Rows are in the order of `MiningModel.states`, and zero where it is illegal."""

    is_legal: np.ndarray  # (states,)
    probabilities: sparse.csr_array  # (states, next states)
    expected_blocks: np.ndarray  # (states, 2): the attacker's and the honest miners'


class MiningModel:
    """The tabular form of `env`, a SelfishMining. A policy is an array with one action for each state."""

    def __init__(self, env):
        self.env = env
        lengths = range(env.max_fork + 1)
        self.states = [
            (private, public, fork)
            for private in lengths
            for public in lengths
            for fork in range(3)
            if fork != ACTIVE or private >= public > 0
        ]
        self.action_models = [self._build_action_model(action) for action in range(env.action_space.n)]

    def tabulate_policy(self, agent):
        """Return the policy of a whyrl agent."""
        masks = np.column_stack([model.is_legal for model in self.action_models])
        states = np.array(self.states)
        return np.array([agent.act(state, mask=mask)[0] for state, mask in zip(states, masks, strict=True)])

    def compute_revenue(self, policy):
        """Return the attacker's long-run fraction of accepted blocks, from the stationary distribution."""
        probabilities = 0
        expected_blocks = 0
        for action, model in enumerate(self.action_models):
            assert model.is_legal[policy == action].all()
            row_selector = sparse.diags_array((policy == action).astype(float))
            probabilities = probabilities + row_selector @ model.probabilities
            expected_blocks = expected_blocks + row_selector @ model.expected_blocks
        transposed = probabilities.T.tocsr()
        distribution = np.eye(1, len(policy))[0]
        for _ in range(4000):  # the averaging makes a periodic chain converge
            distribution = (distribution + transposed @ distribution) / 2
        attacker_blocks, honest_blocks = distribution @ expected_blocks
        return attacker_blocks / (attacker_blocks + honest_blocks)

    def compute_optimal_policy(self):
        """Return the policy with the highest revenue.

        Revenue is a ratio. Each round subtracts the current revenue from the reward of every accepted block,
        and solves that linear problem by relative value iteration.
        """
        revenue = self.env.alpha
        values = np.zeros(len(self.states))
        for _ in range(4):
            rewards = [
                np.where(model.is_legal, model.expected_blocks @ [1 - revenue, -revenue], -np.inf)
                for model in self.action_models
            ]
            for _ in range(600):
                q_values = np.add(rewards, [model.probabilities @ values for model in self.action_models])
                values = q_values.max(axis=0)
                values -= values[0]
            policy = q_values.argmax(axis=0)
            revenue = self.compute_revenue(policy)
        return policy

    def _build_action_model(self, action):
        state_count = len(self.states)
        indices = {state: index for index, state in enumerate(self.states)}
        is_legal = np.array([self.env.get_action_mask(state)[action] for state in self.states])
        transitions = [
            (source, *transition)
            for source in np.flatnonzero(is_legal)
            for transition in self.env.list_transitions(self.states[source], action)
        ]
        sources, probabilities, next_states, *block_counts = zip(*transitions, strict=True)
        targets = [indices[state] for state in next_states]
        matrix = sparse.csr_array((probabilities, (sources, targets)), (state_count, state_count))
        blocks = [
            np.bincount(sources, np.multiply(probabilities, counts), state_count) for counts in block_counts
        ]
        return ActionModel(is_legal, matrix, np.column_stack(blocks))
