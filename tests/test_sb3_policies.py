"""Models that Stable-Baselines3 and sb3-contrib made and saved act as their own `predict` does."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, RecurrentPPO
from sb3_helpers import SampledEnv, assert_same_actions, create_box, randomize_weights
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

import whyrl
from whyrl.policies.network import Layer, NetworkAgent
from whyrl.policies.signature import Signature

BOX, CHOICE = create_box(), spaces.Discrete(4)
CONTROL = spaces.Box(np.float32([-1, 0]), np.float32([3, 0.3]))
MIXED = spaces.Dict(
    [
        ("z", BOX),
        ("a", spaces.Discrete(3)),
        ("m", spaces.MultiBinary((2, 2))),
        ("d", spaces.MultiDiscrete([2, 3])),
    ]
)
NARROW = {"net_arch": [16, 8]}


def create_image(*shape, high=255):
    return spaces.Box(0, high, shape, np.uint8)


IMAGES = spaces.Dict(camera=create_image(36, 40, 1), grid=create_image(3, 3, 2, high=10), speed=BOX)
CASES = {
    "trpo": (TRPO, "MlpPolicy", BOX, CONTROL, {}),
    "ars": (ARS, "MlpPolicy", BOX, CONTROL, {}),
    "ars_discrete": (ARS, "MlpPolicy", BOX, CHOICE, {"activation_fn": torch.nn.Tanh}),
    "ars_no_layers": (ARS, "MlpPolicy", BOX, CONTROL, {"net_arch": []}),
    "ars_clipped": (ARS, "MlpPolicy", BOX, CONTROL, {"squash_output": False, "with_bias": False}),
    "ars_linear": (ARS, "LinearPolicy", BOX, CONTROL, {}),
    "ars_linear_squashed": (ARS, "LinearPolicy", BOX, CONTROL, {"squash_output": True, "with_bias": True}),
    "crossq": (CrossQ, "MlpPolicy", BOX, CONTROL, NARROW),
    "crossq_epsilon": (CrossQ, "MlpPolicy", BOX, CONTROL, NARROW | {"batch_norm_eps": 0.5}),
    "crossq_no_norm": (CrossQ, "MlpPolicy", BOX, CONTROL, NARROW | {"batch_norm": False}),
    "crossq_sde": (CrossQ, "MlpPolicy", BOX, CONTROL, NARROW | {"clip_mean": 0.7}),
    "sac_sde": (SAC, "MlpPolicy", BOX, CONTROL, NARROW | {"clip_mean": 0.3}),
    "tqc_unclipped_sde": (TQC, "MlpPolicy", BOX, CONTROL, NARROW | {"clip_mean": 0.0}),
    "ppo_sde": (PPO, "MlpPolicy", BOX, CONTROL, {}),
    "multi_binary": (PPO, "MlpPolicy", spaces.MultiBinary(5), spaces.MultiBinary(3), {}),
    "multi_discrete": (A2C, "MlpPolicy", spaces.MultiDiscrete([3, 4]), spaces.MultiDiscrete([3, 2]), {}),
    "unsorted_dict": (PPO, "MultiInputPolicy", MIXED, CONTROL, {}),
    "dict_with_images": (PPO, "MultiInputPolicy", IMAGES, CONTROL, {}),
    "dict_with_images_off_policy": (DDPG, "MultiInputPolicy", IMAGES, CONTROL, NARROW),
    "dict_recurrent": (RecurrentPPO, "MultiInputLstmPolicy", IMAGES, CONTROL, {"lstm_hidden_size": 8}),
    "unscaled_image": (PPO, "CnnPolicy", create_image(40, 36, 3), CONTROL, {"normalize_images": False}),
    "float_image": (PPO, "CnnPolicy", spaces.Box(0, 1, (1, 36, 36)), CONTROL, {"normalize_images": False}),
    "sac_image": (SAC, "CnnPolicy", create_image(36, 40, 1), CONTROL, NARROW),
    "unshared_image": (
        PPO,
        "CnnPolicy",
        create_image(1, 36, 36),
        CONTROL,
        {"share_features_extractor": False},
    ),
    "flattened_image": (PPO, "MlpPolicy", create_image(5, 4, 3), CONTROL, {}),
    "uint8_grid": (PPO, "MlpPolicy", create_image(5, 5, 3, high=10), CHOICE, {}),
    "large_uint8_grid": (QRDQN, "MlpPolicy", create_image(20, 20, 3, high=10), CHOICE, NARROW),
    "matrix_actions": (PPO, "MlpPolicy", BOX, spaces.Box(-1, 1, (2, 2)), {}),
    "float64": (
        TD3,
        "MlpPolicy",
        spaces.Box(-1, 1, (3,), np.float64),
        spaces.Box(-2, 1, (2,), np.float64),
        {},
    ),
    "discrete_start": (PPO, "MlpPolicy", BOX, spaces.Discrete(3, start=-1), {}),
    "discrete_start_dqn": (DQN, "MlpPolicy", BOX, spaces.Discrete(3, start=1), {}),
    "multi_discrete_start": (A2C, "MlpPolicy", BOX, spaces.MultiDiscrete([3, 2], start=[-1, 5]), {}),
}


def create_model(algorithm, policy, env, **settings):
    if algorithm in (DQN, QRDQN, SAC, TQC, TD3, DDPG, CrossQ):
        settings["buffer_size"] = 10
    elif algorithm in (PPO, TRPO, RecurrentPPO):
        settings |= {"n_steps": 4, "batch_size": 4}
    return randomize_weights(algorithm(policy, env, device="cpu", seed=0, **settings))


def assert_env_receives_predictions(source, model, env):
    whyrl.record(source, env, seeds=0)
    expected, state = [], None
    for observation in env.observations[:-1]:
        action, state = model.predict(observation, state, np.array([state is None]), deterministic=True)
        expected.append(action)
    assert_same_actions(env.actions, expected)


@pytest.mark.parametrize("name", CASES)
def test_the_environment_receives_the_actions_of_predict(tmp_path, name):
    algorithm, policy, observation_space, action_space, policy_kwargs = CASES[name]
    env = SampledEnv(observation_space, action_space)
    settings = {"use_sde": True} if name.endswith("_sde") else {}
    model = create_model(algorithm, policy, env, policy_kwargs=dict(policy_kwargs), **settings)
    model.save(tmp_path / "model.zip")
    sources = [tmp_path / "model.zip", model]
    if (agent := whyrl.load_agent(model)).to_stored():
        agent.save(tmp_path / "converted")
        sources.append(tmp_path / "converted")
    for source in sources:
        assert_env_receives_predictions(source, model, env)


def test_a_hindsight_replay_model_acts_as_predict(tmp_path):
    env = BitFlippingEnv(4, continuous=True)
    model = create_model(SAC, "MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer)
    model.save(tmp_path / "model.zip")
    assert_env_receives_predictions(
        tmp_path / "model.zip", model, SampledEnv(env.observation_space, env.action_space)
    )


def test_a_discrete_observation_is_encoded_without_its_start():
    env = SampledEnv(spaces.Discrete(6, start=1), CONTROL)
    model = create_model(PPO, "MlpPolicy", env)
    agent = whyrl.load_agent(model, env)
    assert_same_actions(
        [agent.act(value)[0] for value in range(1, 6)],
        [model.predict(value, deterministic=True)[0] for value in range(1, 6)],
    )
    with pytest.raises(whyrl.InputError, match="cannot take 6"):
        agent.act(6)


def test_an_environment_with_another_start_is_refused():
    model = create_model(PPO, "MlpPolicy", SampledEnv(BOX, spaces.Discrete(3)))
    with pytest.raises(whyrl.InputError, match=r"actions start at \[0\], and the environment's at \[-1\]"):
        whyrl.load_agent(model, SampledEnv(BOX, spaces.Discrete(3, start=-1)))


@pytest.mark.parametrize("high", [10, 255])
def test_only_an_image_is_stacked_on_its_first_axis(high):
    env = SampledEnv(create_image(1, 5, 5, high=high), CONTROL)
    stacked = VecFrameStack(DummyVecEnv([lambda: env]), 3)
    model = create_model(PPO, "MlpPolicy", stacked)
    stacked.seed(0)
    observation, expected = stacked.reset(), []
    for _ in range(10):
        expected.append(model.predict(observation, deterministic=True)[0][0])
        observation = stacked.step(expected[-1:])[0]
    assert_same_actions(whyrl.record(model, env, 0, frame_stack=3)[0].actions[:10], expected)


class DoublingExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, observation_space.shape[0])

    def forward(self, observations):
        return 2 * observations


def test_a_custom_extractor_is_refused_in_an_archive_and_run_in_a_live_model(tmp_path):
    env = SampledEnv(BOX, spaces.Discrete(3, start=-1))
    model = create_model(PPO, "MlpPolicy", env, policy_kwargs={"features_extractor_class": DoublingExtractor})
    model.save(tmp_path / "model.zip")
    with pytest.raises(whyrl.InputError, match="DoublingExtractor"):
        whyrl.load_agent(tmp_path / "model.zip")
    assert_env_receives_predictions(model, model, env)


def test_a_network_takes_a_tuple_as_gymnasium_flattens_it():
    env = gym.make("Blackjack-v1")
    weight = np.random.default_rng(0).normal(size=(2, 45)).astype(np.float32)
    signatures = Signature.create(env.observation_space), Signature.create(env.action_space)
    agent = whyrl.load_agent(NetworkAgent([Layer(weight, np.zeros(2, np.float32))], *signatures), env)
    observations = [env.reset(seed=seed)[0] for seed in range(20)]
    assert_same_actions(
        [agent.action_values(observation) for observation in observations],
        [weight @ spaces.flatten(env.observation_space, observation) for observation in observations],
    )
