"""What the tests of ONNX, TorchScript and torch.export files share."""

import copy

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import whyrl

VECTOR = spaces.Box(-2, 2, (6,))
WIDE_ACTIONS = spaces.Box(-100, 100, (3,))
IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)


class RandomEnv(gym.Env):
    """Draws each observation at random, for 12 steps."""

    def __init__(self, observation_space=VECTOR, action_space=WIDE_ACTIONS):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation(), {}

    def step(self, action):
        self.step_count += 1
        return self.sample_observation(), float(np.sum(action)), False, self.step_count == 12, {}

    def sample_observation(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()


class PolicyWrapper(nn.Module):
    """Calls a Stable-Baselines3 policy or actor, with one argument for each key of a Dict observation."""

    def __init__(self, policy, keys=None):
        super().__init__()
        self.policy = policy
        self.keys = keys

    def forward(self, *inputs):
        observation = dict(zip(self.keys, inputs, strict=True)) if self.keys else inputs[0]
        if type(self.policy).__module__.endswith("td3.policies"):
            return self.policy(observation)
        return self.policy(observation, deterministic=True)


def randomize_weights(module):
    """Give `module` seeded weights that are large enough for its actions to vary, and set eval mode."""
    generator = np.random.RandomState(0)  # its stream is the same in every version, as stored exports need
    with torch.no_grad():
        for parameter in module.parameters():
            scale = 1.5 / parameter[0].numel() ** 0.5 if parameter.ndim > 1 else 0.3
            parameter.copy_(scale * torch.tensor(generator.standard_normal(parameter.shape)))
    return module.eval()


def load_agent(path, observations=VECTOR, actions=WIDE_ACTIONS, **options):
    """Return the agent in `path` as a worker receives it."""
    agent = whyrl.load_agent(path, RandomEnv(observations, actions), **options)
    return cloudpickle.loads(cloudpickle.dumps(agent))


def sample_observations(space, count=12):
    space = copy.deepcopy(space)
    space.seed(1)
    return [space.sample() for _ in range(count)]


def run_agent(agent, observations):
    memory, actions = None, []
    for observation in observations:
        action, memory = agent.act(observation, memory)
        actions.append(action)
    return np.array(actions)


def run_module(module, observations):
    with torch.no_grad():
        return np.array([module(torch.tensor(observation)[None])[0].numpy() for observation in observations])


def assert_same_actions(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    assert len(np.unique(expected, axis=0)) > 1, "a constant policy would prove nothing"
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def create_sb3_export(name):
    """Return a seeded model, the module to export, its example inputs and their names."""
    from sb3_contrib import TQC
    from stable_baselines3 import A2C, DQN, PPO, SAC, TD3

    torque = spaces.Box(np.float32([-2]), np.float32([3]))
    mixed = spaces.Dict(
        goal=spaces.Discrete(5), position=spaces.Box(-1, 1, (2,)), speed=spaces.Box(-1, 1, (2,))
    )
    algorithm, observations, actions, options = {
        "ppo-box": (PPO, VECTOR, torque, {}),
        "ppo-sde": (PPO, VECTOR, torque, {"use_sde": True}),
        "ppo-discrete": (PPO, spaces.Discrete(16), spaces.Discrete(4), {}),
        "ppo-dict": (PPO, mixed, WIDE_ACTIONS, {}),
        "ppo-image": (PPO, spaces.Dict(image=IMAGE, position=VECTOR), WIDE_ACTIONS, {"n_steps": 64}),
        "a2c-multi-discrete": (A2C, spaces.MultiDiscrete([3, 4]), spaces.MultiDiscrete([3, 2, 4]), {}),
        "a2c-multi-binary": (A2C, spaces.MultiBinary(5), spaces.MultiBinary(3), {}),
        "dqn": (DQN, VECTOR, spaces.Discrete(4), {"buffer_size": 1}),
        "sac": (SAC, VECTOR, torque, {"buffer_size": 1}),
        "tqc": (TQC, mixed, torque, {"buffer_size": 1}),
        "td3": (TD3, VECTOR, torque, {"buffer_size": 1}),
    }[name]
    keys = list(observations) if isinstance(observations, spaces.Dict) else None
    model = algorithm(
        "MultiInputPolicy" if keys else "MlpPolicy",
        RandomEnv(observations, actions),
        policy_kwargs={"net_arch": [16, 16]},
        device="cpu",
        **options,
    )
    policy = randomize_weights(model.policy)
    example, _ = policy.obs_to_tensor(sample_observations(observations)[0])
    inputs = tuple(example[key] for key in keys) if keys else (example,)
    module = PolicyWrapper(getattr(policy, "actor", policy), keys).eval()
    return model, RandomEnv(observations, actions), module, inputs, keys


def assert_acts_like_sb3(path, model, env, **options):
    observations = sample_observations(env.observation_space, 24)
    agent = load_agent(path, env.observation_space, env.action_space, **options)
    expected = [model.predict(observation, deterministic=True)[0] for observation in observations]
    assert_same_actions(run_agent(agent, observations), expected)


def create_rsl_rl_model(rnn_type):
    """Return a seeded rsl_rl actor with a fitted normaliser, and a function that gives its actions."""
    from rsl_rl.models import MLPModel, RNNModel
    from tensordict import TensorDict

    def to_batch(observations):
        return TensorDict({"policy": torch.tensor(np.array(observations))}, [len(observations)])

    batch = to_batch(np.random.RandomState(0).uniform(-1, 7, (12, 6)).astype(np.float32))
    options = {"rnn_type": rnn_type, "rnn_hidden_dim": 8, "rnn_num_layers": 2} if rnn_type else {}
    model = (RNNModel if rnn_type else MLPModel)(
        batch,
        {"actor": ["policy"]},
        "actor",
        3,
        hidden_dims=[16],
        obs_normalization=True,
        distribution_cfg={"class_name": "GaussianDistribution"},
        **options,
    )
    model.update_normalization(batch)
    randomize_weights(model)

    def compute_actions(observations):
        with torch.no_grad():
            return np.array([model(to_batch([observation]))[0].numpy() for observation in observations])

    return model, compute_actions
