"""A `BranchRunner` on a world model, for logs that have no simulator."""

from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from whyrl.core.branch import Branch, BranchResult, BranchRunner, Capabilities
from whyrl.core.spaces import SpaceSpec
from whyrl.core.threads import limit_torch_threads
from whyrl.runners.world_model import WorldModel, encode_actions

_BATCH_SIZE = 4096  # branches


class WorldModelRunner(BranchRunner):
    """Rolls out each branch's window twice in `model`: with the intervention, and with the logged actions.

    The return changes by the difference in reward and in final value. So most of the model's error cancels,
    and a branch that changes no action has no effect.
    """

    capabilities = Capabilities(exact_replay=False, reseeding=False, closed_loop=False)

    def __init__(self, model: WorldModel) -> None:
        self.model = model
        self._action_space = _create_action_space(model.action)

    @limit_torch_threads()
    def run_branches(self, branches: Sequence[Branch], label: str = "Imagining") -> list[BranchResult]:
        if not branches:
            return []
        self.capabilities.require_support(branches)
        actions = [self._apply_intervention(branch) for branch in branches]
        order = np.argsort([-len(sequence) for sequence in actions], kind="stable")
        return_changes = np.zeros(len(branches))
        for indices in np.array_split(order, len(order) // _BATCH_SIZE + 1):
            return_changes[indices] = self._predict_return_changes(
                [branches[index] for index in indices], [actions[index] for index in indices]
            )
        self.branches += len(branches)
        results = []
        for branch, change, sequence in zip(branches, return_changes.tolist(), actions, strict=True):
            ending = branch.episode.ending._replace(total_reward=branch.episode.total_reward + change)
            results.append(BranchResult(ending, sequence))
        return results

    def _apply_intervention(self, branch: Branch) -> np.ndarray:
        """Return the actions in the window. The intervention sees the logged actions, masks and states."""
        episode = branch.episode
        logged_actions = _get_logged_actions(branch)
        if branch.intervention is None:
            return logged_actions
        override = branch.intervention.create_override(self._action_space, episode.seed or 0, branch.window)
        actions = []
        for offset, logged_action in enumerate(logged_actions):
            step = branch.window.start + offset
            mask = None if episode.masks is None else episode.masks[step]
            actions.append(override(offset, logged_action, mask, episode.observations[step]))
        return np.array(actions).reshape(logged_actions.shape)

    def _predict_return_changes(
        self, branches: Sequence[Branch], actions: Sequence[np.ndarray]
    ) -> np.ndarray:
        """Return the change in return of each branch. They must be sorted by descending window width."""
        starts = np.array([branch.window.start for branch in branches])
        stops = starts + np.array([len(sequence) for sequence in actions])
        lengths = np.array([branch.episode.length for branch in branches])
        initial_states = np.array(
            [branch.episode.states[branch.window.start] for branch in branches], np.float32
        )
        # Two batches of the same shape, so that equal actions give bitwise equal results.
        states, rewards = self._simulate_windows(initial_states, actions)
        logged_actions = [_get_logged_actions(branch) for branch in branches]
        logged_states, logged_rewards = self._simulate_windows(initial_states, logged_actions)

        times = torch.tensor(stops[:, None], dtype=torch.float32)
        reward_change = (rewards - logged_rewards).numpy()
        value_difference = self.model.predict_value(states, times) - self.model.predict_value(
            logged_states, times
        )
        value_change = np.where(stops < lengths, value_difference.numpy(), 0)
        # Magnitudes are added: under a shaped reward the two terms cancel, although the state has changed.
        magnitude = abs(reward_change) + abs(value_change)
        # An early deviation has more steps in which to compound.
        time_weight = np.sqrt(1 - starts / lengths)
        return np.copysign(magnitude, reward_change + value_change) * time_weight

    def _simulate_windows(
        self, initial_states: np.ndarray, actions: Sequence[np.ndarray]
    ) -> tuple[Tensor, Tensor]:
        """Return the final state and total reward of each action sequence, the longest of which is first."""
        widths = np.array([len(sequence) for sequence in actions])
        offsets = np.cumsum(widths) - widths
        encoded_actions = encode_actions(self.model.action, np.concatenate(actions))
        states = torch.tensor(initial_states)
        total_rewards = torch.zeros(len(actions))
        for step in range(widths[0]):
            active = slice(np.count_nonzero(widths > step))
            next_states, rewards = self.model.predict_step(
                states[active], encoded_actions[offsets[active] + step]
            )
            states[active] = next_states
            total_rewards[active] += rewards
        return states, total_rewards


def _get_logged_actions(branch: Branch) -> np.ndarray:
    return branch.episode.actions[branch.window.start : branch.window.stop]


def _create_action_space(action_spec: SpaceSpec) -> spaces.Space:
    low, high = action_spec.low, action_spec.high
    if action_spec.is_choice:
        return spaces.Discrete(action_spec.choices, start=int(low[0]))
    if action_spec.discrete.all():
        return spaces.MultiDiscrete(high - low + 1, start=low.astype(int))
    return spaces.Box(low.astype(np.float32), high.astype(np.float32))
