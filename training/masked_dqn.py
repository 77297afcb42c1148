"""Double DQN with action masks, which Stable-Baselines3's DQN lacks."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from whyrl.policies.network import Layer, NetworkAgent
from whyrl.policies.signature import Signature

FIRST_TRAINING_SEED = 10**7
BATCH_SIZE = 128
CHECKPOINT_COUNT = 20
WARM_UP_STEPS = 1000
TRAIN_INTERVAL = 4
TARGET_UPDATE_INTERVAL = 400


class InputScaling(NamedTuple):
    """The network's input is (observation - center) / scale. Each is a number or one value per feature."""

    center: Any = 0
    scale: Any = 1

    def apply(self, observations):
        return ((observations - self.center) / self.scale).astype(np.float32)


NO_SCALING = InputScaling()


def train_dqn(
    env,
    *,
    steps,
    hidden_size,
    discount,
    shape_reward,
    learning_rate=1e-3,
    epsilon=0.1,
    scaling=NO_SCALING,
    seed=0,
):
    """Yield CHECKPOINT_COUNT greedy agents, evenly spaced over training.

    Args:
        env: An environment with an `action_masks` method.
        steps: The number of environment steps.
        hidden_size: The width of both hidden layers.
        discount: The discount factor.
        shape_reward: Maps (reward, info) to the reward to learn from.
        learning_rate: The initial rate, which decays linearly to zero.
        epsilon: The final probability of a random action.
        scaling: The input scaling.
        seed: Seeds the network, the exploration and the environment.
    """
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    feature_count = env.observation_space.shape[0]
    action_count = env.action_space.n
    network = build_q_network(feature_count, hidden_size, action_count)
    target_network = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), learning_rate, fused=True)
    get_mask = env.unwrapped.action_masks
    replay_buffer = {
        "state": np.zeros((steps, feature_count), np.float32),
        "action": np.zeros((steps, 1), int),
        "reward": np.zeros(steps, np.float32),
        "next_state": np.zeros((steps, feature_count), np.float32),
        "next_mask": np.zeros((steps, action_count), bool),
        "is_nonterminal": np.zeros(steps, np.float32),
    }

    state = scaling.apply(env.reset(seed=FIRST_TRAINING_SEED + seed)[0])
    for step in range(steps):
        if rng.random() < max(epsilon, 1 - 5 * step / steps):
            action = rng.choice(np.flatnonzero(get_mask()))
        else:
            with torch.no_grad():
                action = np.where(get_mask(), network(torch.from_numpy(state)).numpy(), -np.inf).argmax()
        observation, reward, terminated, truncated, info = env.step(int(action))
        next_state = scaling.apply(observation)
        transition = (state, action, shape_reward(reward, info), next_state, get_mask(), not terminated)
        for column, value in zip(replay_buffer.values(), transition, strict=True):
            column[step] = value
        state = scaling.apply(env.reset()[0]) if terminated or truncated else next_state

        if step >= WARM_UP_STEPS and step % TRAIN_INTERVAL == 0:
            indices = rng.integers(step, size=BATCH_SIZE)
            batch = {name: torch.from_numpy(column[indices]) for name, column in replay_buffer.items()}
            with torch.no_grad():
                next_values = compute_next_values(
                    network, target_network, batch["next_state"], batch["next_mask"]
                )
                targets = batch["reward"] + discount * batch["is_nonterminal"] * next_values
            values = network(batch["state"]).gather(1, batch["action"])[:, 0]
            update_weights(optimizer, values, targets, learning_rate * (1 - step / steps))
        if step % TARGET_UPDATE_INTERVAL == 0:
            target_network.load_state_dict(network.state_dict())
        if (step + 1) % (steps // CHECKPOINT_COUNT) == 0:
            yield convert_to_agent(network, (env.observation_space, env.action_space), scaling)


def build_q_network(feature_count, hidden_size, action_count):
    return nn.Sequential(
        nn.Linear(feature_count, hidden_size),
        nn.ReLU(),
        nn.Linear(hidden_size, hidden_size),
        nn.ReLU(),
        nn.Linear(hidden_size, action_count),
    )


def compute_next_values(network, target_network, states, masks):
    """Return the `target_network` value of the best legal action under `network` (double Q-learning)."""
    best_actions = network(states).masked_fill(~masks, -torch.inf).argmax(-1, keepdim=True)
    return target_network(states).gather(-1, best_actions)[..., 0]


def update_weights(optimizer, values, targets, learning_rate):
    """Take one gradient step on the mean squared error."""
    optimizer.param_groups[0]["lr"] = learning_rate
    optimizer.zero_grad()
    nn.functional.mse_loss(values, targets).backward()
    optimizer.step()


def convert_to_agent(network, spaces, scaling):
    """Return `network` as an agent for `spaces` (observations, actions), with `scaling` folded into it."""
    layers = [
        Layer(layer.weight.detach().numpy().copy(), layer.bias.detach().numpy().copy(), activation)
        for layer, activation in zip(network[::2], ("ReLU", "ReLU", "Identity"), strict=True)
    ]
    weight = (layers[0].weight / scaling.scale).astype(np.float32)
    bias = (layers[0].bias - (weight * scaling.center).sum(axis=1)).astype(np.float32)
    layers[0] = Layer(weight, bias, "ReLU")
    return NetworkAgent(
        layers, *map(Signature.create, spaces), uses_masks=True, value_based=True, description="bundled DQN"
    )
