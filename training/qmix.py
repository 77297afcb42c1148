"""QMIX (Rashid et al., 2018) with one shared feed-forward network, double Q-learning and n-step returns.

With one team member the mixer is the identity, and the algorithm is DQN.
"""

import copy
from collections import deque

import numpy as np
import torch
from masked_dqn import (
    BATCH_SIZE,
    NO_SCALING,
    build_q_network,
    compute_next_values,
    convert_to_agent,
    update_weights,
)
from torch import nn

CHECKPOINT_COUNT = 40
REPLAY_CAPACITY = 300_000  # transitions
TARGET_UPDATE_INTERVAL = 200


class Mixer(nn.Module):
    """Combines the members' values monotonically, with weights that depend on all their observations."""

    def __init__(self, member_count, feature_count, width=16):
        super().__init__()
        self.output_sizes = [member_count * width, width, width, 1]
        self.hypernetwork = nn.Sequential(
            nn.Linear(member_count * feature_count, 64), nn.ReLU(), nn.Linear(64, sum(self.output_sizes))
        )

    def forward(self, values, observations):
        """Map values (batch, members) and observations (batch, members, features) to shape (batch,)."""
        if values.shape[1] == 1:
            return values[:, 0]
        parameters = self.hypernetwork(observations.flatten(1))
        hidden_weight, hidden_bias, output_weight, output_bias = parameters.split(self.output_sizes, dim=1)
        hidden_weight = hidden_weight.abs().view(*values.shape, -1)
        hidden = nn.functional.elu((values[..., None] * hidden_weight).sum(1) + hidden_bias)
        return (hidden * output_weight.abs()).sum(1) + output_bias[:, 0]


def train_qmix(
    envs, *, updates, hidden_size, discount, learning_rate=1e-3, scaling=NO_SCALING, n_steps=3, epsilon=0.03
):
    """Yield CHECKPOINT_COUNT greedy agents, evenly spaced over training.

    Args:
        envs: A batch of environments that reset themselves when they end. `spaces` is one member's
            observation and action space. `reset()` and `step(actions)` return observations (envs, members,
            features), masks (envs, members, actions), team rewards (envs,) and done flags (envs,).
        updates: The number of gradient steps. Each environment takes one step for each.
        hidden_size: The width of both hidden layers.
        discount: The discount factor.
        learning_rate: The initial rate, which decays linearly to zero.
        scaling: The input scaling.
        n_steps: The number of rewards in each target.
        epsilon: The final probability of a random action.
    """
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    observations, masks, *_ = envs.reset()
    env_count, member_count, feature_count = observations.shape
    network = build_q_network(feature_count, hidden_size, masks.shape[-1])
    mixer = Mixer(member_count, feature_count)
    online_modules = nn.ModuleList([network, mixer])
    target_modules = copy.deepcopy(online_modules)
    target_network, target_mixer = target_modules
    optimizer = torch.optim.Adam(online_modules.parameters(), learning_rate, fused=True)
    capacity = REPLAY_CAPACITY // env_count
    recent_steps = deque(maxlen=n_steps)
    replay_buffer = {}

    states = scaling.apply(observations)
    for update in range(updates):
        with torch.no_grad():
            q_values = network(torch.from_numpy(states)).numpy()
        is_random = rng.random((env_count, member_count, 1)) < max(epsilon, 0.7 - 5 * update / updates)
        scores = np.where(is_random, rng.random(masks.shape), q_values)
        actions = np.where(masks, scores, -np.inf).argmax(-1)
        observations, masks, rewards, dones = envs.step(actions)
        recent_steps.append((states, actions, rewards, dones))
        states = scaling.apply(observations)

        transition = build_n_step_transition(recent_steps, discount) | {
            "next_state": states,
            "next_mask": masks,
        }
        for name, value in transition.items():
            if name not in replay_buffer:
                replay_buffer[name] = np.zeros((capacity, *value.shape), value.dtype)
            replay_buffer[name][update % capacity] = value

        rows = rng.integers(min(update + 1, capacity), size=BATCH_SIZE)
        env_indices = rng.integers(env_count, size=BATCH_SIZE)
        batch = {name: torch.from_numpy(column[rows, env_indices]) for name, column in replay_buffer.items()}
        with torch.no_grad():
            next_values = compute_next_values(
                network, target_network, batch["next_state"], batch["next_mask"]
            )
            targets = batch["return"] + batch["discount"] * target_mixer(next_values, batch["next_state"])
        member_values = network(batch["state"]).gather(-1, batch["action"][..., None])[..., 0]
        team_values = mixer(member_values, batch["state"])
        update_weights(optimizer, team_values, targets, learning_rate * (1 - update / updates))
        if update % TARGET_UPDATE_INTERVAL == 0:
            target_modules.load_state_dict(online_modules.state_dict())
        if (update + 1) % (updates // CHECKPOINT_COUNT) == 0:
            yield convert_to_agent(network, envs.spaces, scaling)


def build_n_step_transition(steps, discount):
    """Return the first state and action of `steps`, their discounted return, and the bootstrap discount."""
    states, actions, _, _ = steps[0]
    returns = np.zeros(len(states), np.float32)
    discounts = np.ones(len(states), np.float32)
    for _, _, rewards, dones in steps:
        returns = returns + discounts * rewards
        discounts = discounts * discount * ~dones
    return {
        "state": states,
        "action": actions,
        "return": returns.astype(np.float32),
        "discount": discounts.astype(np.float32),
    }
