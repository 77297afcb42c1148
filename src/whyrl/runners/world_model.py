"""A model of an environment, learned from logs: one-step dynamics and reward, and a value function."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from sklearn.neighbors import NearestNeighbors
from torch import Tensor, nn

from whyrl.core.episode import Episodes
from whyrl.core.spaces import SpaceSpec
from whyrl.core.threads import limit_torch_threads
from whyrl.runners.model_training import compute_decay_factor, seed_torch, split_episodes

_MAX_STEP_COUNT = 400_000
_VALIDATION_FRACTION = 0.15
_HIDDEN_SIZE = 96
_UPDATE_COUNT_RANGE = (300, 1500)
_BATCH_SIZE = 256
_LEARNING_RATE = 5e-3
_VALUE_ENSEMBLE_SIZE = 2
_DISCOUNT = 0.96
_MAX_TD_STEPS = 5
_NEIGHBOR_COUNT = 5
_MAX_QUERY_STATES = 1000
_MAX_REFERENCE_STATES = 30_000

#: (network, the rows of a minibatch) -> loss
_LossFunction = Callable[[nn.Module, Tensor], Tensor]


class Support(NamedTuple):
    """How well the logs support a world model, measured on validation episodes.

    Attributes:
        action_diversity: The mean action difference between nearby states, divided by that between any two.
            Near 0, the logs do not show what other actions would do.
        dynamics_score: 1 minus the relative absolute error of the predicted state change and reward.
        validation_episodes: The number of episodes measured on.
    """

    action_diversity: float
    dynamics_score: float
    validation_episodes: int


class _Transitions(NamedTuple):
    states: Tensor  # (steps, features)
    actions: Tensor  # (steps, encoded action size)
    times: Tensor  # (steps, 1): the index of each step in its episode
    returns_to_go: Tensor  # (steps, 1)
    targets: Tensor  # (steps, features + 1): the change of state, and then the reward
    has_next: Tensor  # (steps,): False on an episode's last step, whose change of state is invalid

    @property
    def rewards(self) -> Tensor:
        return self.targets[:, -1]


class _Scaler:
    """Standardises the columns of `rows`. `is_robust` uses the mean absolute deviation for their scale."""

    def __init__(self, rows: Tensor, is_robust: bool = False) -> None:
        self.mean = rows.mean(0)
        deviations = (rows - self.mean).abs()
        scale = deviations.mean(0) if is_robust else rows.std(0, correction=0)
        min_scale = deviations.amax(0) / 30  # bounds the scaled outliers
        self.scale = torch.where(scale > 1e-8, torch.maximum(scale, min_scale), 1.0)

    def transform(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) / self.scale

    def invert(self, rows: Tensor) -> Tensor:
        return rows * self.scale + self.mean


class WorldModel:
    """Fitted on construction.

    It reads values as float32 and ignores final observations, which some logs lack. So the same episodes
    give the same model in every log format.

    Args:
        episodes: The logs, at least 10 episodes.
        random_state: The seed of the validation split, the initial weights and the minibatches.

    Attributes:
        action: The action space.
        support: How well the logs support the model.
    """

    @limit_torch_threads()
    @torch.enable_grad()
    def __init__(self, episodes: Episodes, random_state: int) -> None:
        self.action = episodes.action
        self._rng = np.random.default_rng(random_state)
        training_episodes, validation_episodes = split_episodes(
            episodes, _VALIDATION_FRACTION, _MAX_STEP_COUNT, self._rng
        )
        training = _collect_transitions(training_episodes)
        validation = _collect_transitions(validation_episodes)

        self._state_bounds = (training.states.amin(0), training.states.amax(0))
        self._state_scaler = _Scaler(training.states)
        self._action_scaler = _Scaler(training.actions)
        self._time_scaler = _Scaler(training.times)
        self._return_scaler = _Scaler(training.returns_to_go)
        self._target_scaler = _Scaler(training.targets[training.has_next], is_robust=True)
        self._has_terminal_reward = _is_reward_terminal(training)

        fit_value = self._fit_monte_carlo_value if self._has_terminal_reward else self._fit_td_value
        with seed_torch(random_state):
            self._dynamics = self._fit_dynamics(training)
            self._value_networks = [fit_value(training) for _ in range(_VALUE_ENSEMBLE_SIZE)]
        self.support = Support(
            self._measure_action_diversity(training, validation),
            self._score_dynamics(training, validation),
            len(validation_episodes),
        )

    @torch.no_grad()
    def predict_step(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next states (batch, features) and rewards (batch,), for `encode_actions` actions."""
        targets = self._target_scaler.invert(self._dynamics(self._build_dynamics_inputs(states, actions)))
        next_states = (states + targets[:, :-1]).clamp(*self._state_bounds)
        return next_states, targets[:, -1]

    @torch.no_grad()
    def predict_value(self, states: Tensor, times: Tensor) -> Tensor:
        """Return the value (batch,) of `states` at step indices `times` (batch, 1), up to a constant."""
        inputs = self._build_value_inputs(states, times)
        total = sum(network(inputs)[:, 0] for network in self._value_networks)
        return total * self._return_scaler.scale / len(self._value_networks)

    def _build_dynamics_inputs(self, states: Tensor, actions: Tensor) -> Tensor:
        return torch.cat([self._state_scaler.transform(states), self._action_scaler.transform(actions)], 1)

    def _build_value_inputs(self, states: Tensor, times: Tensor) -> Tensor:
        """Only the undiscounted return depends on the time."""
        times = self._time_scaler.transform(times) if self._has_terminal_reward else torch.zeros_like(times)
        return torch.cat([self._state_scaler.transform(states), times], 1)

    def _build_dynamics_dataset(self, transitions: _Transitions) -> tuple[Tensor, Tensor]:
        inputs = self._build_dynamics_inputs(transitions.states, transitions.actions)
        targets = self._target_scaler.transform(transitions.targets)
        return inputs[transitions.has_next], targets[transitions.has_next]

    def _fit_dynamics(self, training: _Transitions) -> nn.Module:
        inputs, targets = self._build_dynamics_dataset(training)

        def compute_loss(network: nn.Module, rows: Tensor) -> Tensor:
            return nn.functional.smooth_l1_loss(network(inputs[rows]), targets[rows], beta=0.3)

        return self._train_network(inputs, targets.shape[1], compute_loss)

    @torch.no_grad()
    def _score_dynamics(self, training: _Transitions, validation: _Transitions) -> float:
        """Return `Support.dynamics_score`, over the outputs that vary in the training data."""
        _, training_targets = self._build_dynamics_dataset(training)
        is_variable = training_targets.amax(0) > training_targets.amin(0)
        inputs, targets = self._build_dynamics_dataset(validation)
        if not (is_variable.any() and len(targets)):
            return 0.0
        errors = (self._dynamics(inputs) - targets).abs().mean(0) / targets.abs().mean(0).clamp(1e-6)
        return float(1 - errors[is_variable].clamp(max=1).mean())

    def _fit_monte_carlo_value(self, training: _Transitions) -> nn.Module:
        """Regress on the undiscounted return-to-go, for rewards that come at the end of an episode."""
        inputs = self._build_value_inputs(training.states, training.times)
        targets = self._return_scaler.transform(training.returns_to_go)

        def compute_loss(network: nn.Module, rows: Tensor) -> Tensor:
            return (network(inputs[rows]) - targets[rows]).square().mean()

        return self._train_network(inputs, 1, compute_loss)

    def _fit_td_value(self, training: _Transitions) -> nn.Module:
        """Learn the discounted return by n-step temporal differences.

        With dense rewards, it depends on the state far more closely than the Monte Carlo return does.
        """
        inputs = self._build_value_inputs(training.states, training.times)
        steps = torch.arange(len(inputs))
        episode_ends = torch.nonzero(~training.has_next)[:, 0]
        last_steps = episode_ends[torch.searchsorted(episode_ends, steps)]
        rewards = training.rewards / self._return_scaler.scale
        mean_length = len(steps) / len(episode_ends)
        horizon = int(np.clip(mean_length / 10, 1, _MAX_TD_STEPS))

        reward_sums = torch.zeros(len(steps))
        for offset in range(horizon):
            discounted = _DISCOUNT**offset * rewards[(steps + offset).minimum(last_steps)]
            reward_sums += torch.where(steps + offset <= last_steps, discounted, 0.0)
        bootstrap_inputs = inputs[(steps + horizon).minimum(last_steps)]
        bootstrap_weights = torch.where(steps + horizon <= last_steps, _DISCOUNT**horizon, 0.0)

        def compute_loss(network: nn.Module, rows: Tensor) -> Tensor:
            with torch.no_grad():
                targets = reward_sums[rows] + bootstrap_weights[rows] * network(bootstrap_inputs[rows])[:, 0]
            return (network(inputs[rows])[:, 0] - targets).square().mean()

        return self._train_network(inputs, 1, compute_loss)

    def _train_network(self, inputs: Tensor, output_size: int, compute_loss: _LossFunction) -> nn.Module:
        network = nn.Sequential(
            nn.Linear(inputs.shape[1], _HIDDEN_SIZE),
            nn.SiLU(),
            nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE),
            nn.SiLU(),
            nn.Linear(_HIDDEN_SIZE, output_size),
        )
        optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
        update_count = int(np.clip(len(inputs) // 5, *_UPDATE_COUNT_RANGE))
        for update in range(update_count):
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * compute_decay_factor(update, update_count)
            optimizer.zero_grad()
            rows = torch.from_numpy(self._rng.integers(len(inputs), size=_BATCH_SIZE))
            compute_loss(network, rows).backward()
            optimizer.step()
        return network

    def _measure_action_diversity(self, training: _Transitions, validation: _Transitions) -> float:
        """Return `Support.action_diversity`."""
        sample_rows = self._rng.permutation(len(training.states))[:_MAX_REFERENCE_STATES]
        query_rows = self._rng.permutation(len(validation.states))[:_MAX_QUERY_STATES]
        # Without deduplication, the neighbours of a frequent state would all be that state.
        _, unique_indices = np.unique(training.states[sample_rows].numpy(), axis=0, return_index=True)
        reference_rows = sample_rows[unique_indices]
        index = NearestNeighbors(n_neighbors=min(_NEIGHBOR_COUNT, len(reference_rows)))
        index.fit(self._state_scaler.transform(training.states[reference_rows]))
        queries = self._state_scaler.transform(validation.states[query_rows])
        neighbor_actions = training.actions[reference_rows][index.kneighbors(queries, return_distance=False)]

        query_actions = validation.actions[query_rows, None]
        local_difference = (query_actions - neighbor_actions).abs().mean()
        global_difference = (query_actions - training.actions[sample_rows[:200]]).abs().mean()
        return float(local_difference / global_difference) if global_difference else 0.0


def encode_actions(action_spec: SpaceSpec, actions: np.ndarray) -> Tensor:
    """Return `actions` with each discrete entry one-hot encoded, of shape (steps, encoded size)."""
    blocks = []
    for index, values in enumerate(actions.reshape(len(actions), -1).T):
        block = values[:, None]
        if action_spec.discrete[index]:
            block = block == np.arange(action_spec.low[index], action_spec.high[index] + 1)
        blocks.append(block)
    return torch.tensor(np.hstack(blocks), dtype=torch.float32)


def _collect_transitions(episodes: Episodes) -> _Transitions:
    states = np.concatenate([episode.states for episode in episodes], dtype=np.float32)
    actions = np.concatenate([episode.actions for episode in episodes])
    times = np.concatenate([np.arange(episode.length) for episode in episodes])
    episode_rewards = [episode.rewards.astype(np.float32) for episode in episodes]
    returns_to_go = np.concatenate([rewards[::-1].cumsum(dtype=float)[::-1] for rewards in episode_rewards])
    targets = np.column_stack([np.roll(states, -1, axis=0) - states, np.concatenate(episode_rewards)])
    return _Transitions(
        states=torch.tensor(states),
        actions=encode_actions(episodes.action, actions),
        times=torch.tensor(times[:, None], dtype=torch.float32),
        returns_to_go=torch.tensor(returns_to_go[:, None], dtype=torch.float32),
        targets=torch.tensor(targets),
        has_next=torch.tensor(np.roll(times, -1) > 0),
    )


def _is_reward_terminal(transitions: _Transitions) -> bool:
    """Return whether last steps account for over half of the rewards' deviation from their median."""
    deviations = (transitions.rewards - transitions.rewards.median()).abs()
    return bool(deviations[~transitions.has_next].sum() > deviations.sum() / 2)
