"""Converts a NetworkAgent to a Stable-Baselines3 model, and back. Importing it needs the `sb3` extra."""

import io
import json
import zipfile
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from whyrl.core.episode import Episodes
from whyrl.core.errors import needs_extra
from whyrl.core.spaces import decode_value
from whyrl.io.files import ARCHIVE_MARK
from whyrl.policies.env_setup import EnvSetup
from whyrl.policies.loaders.sb3_archive import ENV_SETUP_ENTRY
from whyrl.policies.network import NetworkAgent

with needs_extra("sb3", "Retraining"):
    import torch
    from sb3_contrib import MaskablePPO
    from stable_baselines3 import DQN, PPO

#: For each dense layer, its weight of shape (outputs, inputs) and its bias of shape (outputs,).
LayerWeights = list[tuple[np.ndarray, np.ndarray]]

_MAX_SAMPLE_SIZE = 5000
#: The mean probability of the best action, in a softmax policy that is made from Q-values.
_GREEDY_PROBABILITY = 0.85
#: Replaces an infinite action bound, which Stable-Baselines3 rejects.
_LARGE_BOUND = 1e9


class SB3ModelAdapter:
    """Creates a trainable model that acts as `agent` does, and exports its weights after training.

    The model trains on standardized inputs. On export, the standardization and the agent's own
    normalization are folded into the first layer, so the result takes raw observations.

    Args:
        agent: The agent to start from.
        env: Its environment.
        episodes: Its recorded episodes, from which the input statistics are estimated.

    Attributes:
        algorithm: MaskablePPO for an agent with action masks, DQN for a Q-network, and otherwise PPO.
        action_space: The environment's action space, with finite bounds.
        input_size: The length of the vector that `encode_observation` returns.
    """

    def __init__(self, agent: NetworkAgent, env: gym.Env, episodes: Episodes) -> None:
        self._agent = agent
        self._env = env
        self._episodes = episodes
        self.algorithm: Any
        if agent.uses_masks and episodes[0].masks is not None:
            self.algorithm = MaskablePPO
        else:
            self.algorithm = DQN if agent.value_based else PPO
        self.action_space = _replace_infinite_bounds(env.action_space)

        states = np.concatenate([episode.states for episode in episodes])
        stride = len(states) // _MAX_SAMPLE_SIZE + 1
        self._observations = [decode_value(env.observation_space, state) for state in states[::stride]]
        self._folded_agent = agent.fold_normalizer(env.observation_space, env.action_space)
        inputs = np.array(
            [self._folded_agent.encode_observation(observation) for observation in self._observations]
        )
        std = inputs.std(axis=0)
        # Dividing a rare binary feature by its standard deviation would magnify it.
        is_unscaled = (std < 1e-6) | np.isin(inputs, (0, 1)).all(axis=0)
        self._mean = inputs.mean(axis=0)
        self._scale = np.where(is_unscaled, 1, std).astype(np.float32)
        self.input_size = len(self._scale)

    def encode_observation(self, observation: Any) -> np.ndarray:
        """Return the standardized input, of shape (input_size,)."""
        return (self._folded_agent.encode_observation(observation) - self._mean) / self._scale

    def create_model(self, env: Any, **hyperparameters: Any) -> Any:
        """Return a model that takes standardized inputs and acts as the agent does.

        Args:
            env: The training environment, whose observations come from `encode_observation`.
            **hyperparameters: Passed to the constructor of `algorithm`.
        """
        layers = [(layer.weight, layer.bias) for layer in self._folded_agent.layers]
        weight, bias = layers[0]
        layers[0] = (weight * self._scale, bias + weight @ self._mean)
        if self._agent.value_based and self.algorithm is not DQN:
            weight, bias = layers[-1]
            inverse_temperature = self._fit_inverse_temperature()
            layers[-1] = (weight * inverse_temperature, bias * inverse_temperature)
        if self._agent.rescale and not self._is_squashed:  # the mapping to the action bounds is linear
            weight, bias = layers[-1]
            scale = self._action_scale
            layers[-1] = (weight * scale[:, None], self._episodes.action.low + (bias + 1) * scale)
        model = self._build_model(env, **hyperparameters)
        self._load_weights(model, layers)
        return model

    def extract_weights(self, model: Any) -> LayerWeights:
        """Return a copy of the weights of a model from `create_model`, converted to take raw observations."""
        layers = [
            (layer.weight.detach().numpy().copy(), layer.bias.detach().numpy().copy())
            for layer in self.get_policy_layers(model)
        ]
        weight, bias = layers[0]
        layers[0] = (weight / self._scale, bias - weight / self._scale @ self._mean)
        return layers

    def export_model(self, weights: LayerWeights) -> Any:
        """Return a model in the environment's own spaces, with `weights` from `extract_weights`."""
        bounded_env: gym.Env = gym.Wrapper(self._env)
        bounded_env.action_space = self.action_space
        model = self._build_model(bounded_env)
        model.action_space = model.policy.action_space = self._env.action_space
        self._load_weights(model, weights)
        return model

    def get_policy_layers(self, model: Any) -> list[torch.nn.Linear]:
        """Return the dense layers between the observation and the action, without the critic's."""
        if self.algorithm is DQN:
            networks = [model.policy.q_net.q_net]
        else:
            networks = [model.policy.mlp_extractor.policy_net, model.policy.action_net]
        return [
            layer for network in networks for layer in network.modules() if isinstance(layer, torch.nn.Linear)
        ]

    @property
    def _is_squashed(self) -> bool:
        return self._agent.layers[-1].activation == "Tanh"

    @property
    def _action_scale(self) -> np.ndarray:
        """The change in each action entry per unit of the agent's output."""
        action = self._episodes.action
        return (action.high - action.low) / 2 if self._agent.rescale else np.ones(action.size)

    def _compute_action_std(self) -> np.ndarray:
        """Return the exploration noise: the agent's own, or else a tenth of each entry's range."""
        if self._agent.deviations:
            return self._agent.deviations * self._action_scale
        action = self._episodes.action
        recorded = np.concatenate([episode.actions for episode in self._episodes]).reshape(-1, action.size)
        declared_ranges = action.high - action.low
        ranges = np.where(np.isfinite(declared_ranges), declared_ranges, np.ptp(recorded, 0))
        return np.where(ranges > 0, np.minimum(0.1 * ranges, 1), 1)

    def _build_model(self, env: Any, **hyperparameters: Any) -> Any:
        """Return a randomly initialized model with the agent's architecture."""
        hidden_layers = self._agent.layers[:-1]
        sizes = [len(layer.bias) for layer in hidden_layers]
        policy_kwargs: dict[str, Any] = {
            "net_arch": sizes if self.algorithm is DQN else {"pi": sizes, "vf": [64, 64]},
            "activation_fn": getattr(torch.nn, hidden_layers[0].activation if hidden_layers else "Tanh"),
        }
        if self._is_squashed:  # PPO squashes its actions only under gSDE
            policy_kwargs |= {"squash_output": True, "log_std_init": -3}
            hyperparameters |= {"use_sde": True, "sde_sample_freq": 8}
        policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
        return self.algorithm(policy, env, policy_kwargs=policy_kwargs, device="cpu", **hyperparameters)

    @torch.no_grad()
    def _load_weights(self, model: Any, weights: LayerWeights) -> None:
        for layer, (weight, bias) in zip(self.get_policy_layers(model), weights, strict=True):
            layer.weight.copy_(torch.tensor(weight))
            layer.bias.copy_(torch.tensor(bias))
        if self.algorithm is DQN:
            model.q_net_target.load_state_dict(model.q_net.state_dict())
        elif isinstance(self.action_space, spaces.Box) and not model.use_sde:
            model.policy.log_std.copy_(torch.tensor(np.log(self._compute_action_std())))

    def _fit_inverse_temperature(self) -> float:
        """Return the factor on the Q-values at which their softmax is closest to `_GREEDY_PROBABILITY`."""
        q_values = np.array([self._agent.action_values(observation) for observation in self._observations])
        advantages = q_values - q_values.max(axis=1, keepdims=True)
        factors = np.logspace(-3, 5, 33)
        probabilities = np.array([np.mean(1 / np.exp(factor * advantages).sum(axis=1)) for factor in factors])
        return float(factors[np.abs(probabilities - _GREEDY_PROBABILITY).argmin()])


def _replace_infinite_bounds(space: spaces.Space) -> spaces.Space:
    if not isinstance(space, spaces.Box) or space.is_bounded():
        return space
    low = np.clip(space.low, -_LARGE_BOUND, _LARGE_BOUND)
    high = np.clip(space.high, -_LARGE_BOUND, _LARGE_BOUND)
    return spaces.Box(low, high, dtype=low.dtype.type)


def build_archive(model: Any, env_setup: EnvSetup) -> bytes:
    """Return `model` as a Stable-Baselines3 archive that also records the `env_setup` it was trained in."""
    buffer = io.BytesIO()
    model.save(buffer)
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.writestr(
            ARCHIVE_MARK, "Retrained by whyrl. It takes observations as the environment gives them."
        )
        archive.writestr(ENV_SETUP_ENTRY, json.dumps(env_setup.to_json()))
    return buffer.getvalue()
