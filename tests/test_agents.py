"""Stable-Baselines3 archives, live objects, batched actions and the loader registry."""

import base64
import json
import pickle
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from exported_models import sample_observations
from gymnasium import spaces
from sb3_contrib import QRDQN, TQC, MaskablePPO, RecurrentPPO
from sb3_helpers import SampledEnv, assert_same_actions, create_box, randomize_weights
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import whyrl
from whyrl.policies.activations import ACTIVATIONS
from whyrl.policies.live import FunctionAgent
from whyrl.policies.loaders import registry
from whyrl.policies.loaders.file_loader import FileLoader, read_header

DISCRETE = "LunarLander-v3"
CONTINUOUS = "Pendulum-v1"
SMALL_BUFFER = {"buffer_size": 100}


def assert_matches_predict(agent, predict, env_id):
    """Compare `agent` with the function `predict` on seeded samples of the environment's observations."""
    observations = sample_observations(gym.make(env_id).observation_space, 100)
    actual = [agent.act(observation)[0] for observation in observations]
    assert_same_actions(actual, [predict(observation) for observation in observations])


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        (DQN, DISCRETE, SMALL_BUFFER),
        (DQN, "FrozenLake-v1", SMALL_BUFFER),
        (DQN, DISCRETE, {**SMALL_BUFFER, "policy_kwargs": {"net_arch": [], "activation_fn": torch.nn.Tanh}}),
        (QRDQN, DISCRETE, SMALL_BUFFER),
        (PPO, DISCRETE, {}),
        (
            PPO,
            DISCRETE,
            {"policy_kwargs": {"net_arch": {"pi": [16, 8, 8], "vf": [4]}, "activation_fn": torch.nn.ELU}},
        ),
        (PPO, CONTINUOUS, {}),
        (PPO, CONTINUOUS, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        (A2C, DISCRETE, {}),
        (A2C, "LunarLanderContinuous-v3", {}),
        (SAC, CONTINUOUS, SMALL_BUFFER),
        (SAC, CONTINUOUS, {**SMALL_BUFFER, "use_sde": True}),
        (TD3, CONTINUOUS, SMALL_BUFFER),
        (DDPG, CONTINUOUS, SMALL_BUFFER),
        (TQC, CONTINUOUS, SMALL_BUFFER),
    ],
)
def test_archives_and_live_models_act_as_stable_baselines_does(tmp_path, algorithm, env, settings):
    model = randomize_weights(algorithm("MlpPolicy", env, device="cpu", **settings))
    model.save(tmp_path / "model")
    whyrl.load_agent(tmp_path / "model.zip").save(tmp_path / "converted")
    observations = sample_observations(model.observation_space, 200)
    expected = model.predict(np.array(observations), deterministic=True)[0]
    for source in (tmp_path / "model.zip", tmp_path / "model", tmp_path, tmp_path / "converted", model):
        agent = whyrl.load_agent(source, env)
        assert_same_actions([agent.act(observation)[0] for observation in observations], expected)
        assert_same_actions(agent.act_batch(observations), expected)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_match_torch(name):
    x = np.linspace(-30, 30, 601, dtype=np.float32)
    np.testing.assert_allclose(ACTIVATIONS[name](x), getattr(torch.nn, name)()(torch.tensor(x)), atol=1e-5)


@pytest.fixture
def normalized_model(tmp_path):
    env = VecNormalize(DummyVecEnv([lambda: gym.make(CONTINUOUS)]), clip_obs=2)
    model = randomize_weights(PPO("MlpPolicy", env, n_steps=64, n_epochs=1, device="cpu", seed=0).learn(64))
    model.save(tmp_path / "model")
    env.save(tmp_path / "vecnormalize.pkl")
    return model, lambda observation: model.predict(env.normalize_obs(observation), deterministic=True)[0]


def test_normalisation_is_found_and_frozen(tmp_path, normalized_model):
    model, predict = normalized_model
    for source in (tmp_path / "model.zip", model):
        assert_matches_predict(whyrl.load_agent(source, CONTINUOUS), predict, CONTINUOUS)


def test_missing_or_ambiguous_statistics_are_refused(tmp_path, normalized_model):
    statistics = (tmp_path / "vecnormalize.pkl").rename(tmp_path / "moved")
    with pytest.raises(whyrl.InputError, match="trained under VecNormalize"):
        whyrl.load_agent(tmp_path / "model.zip")
    agent = whyrl.load_agent(tmp_path / "model.zip", CONTINUOUS, normalize=statistics)
    assert_matches_predict(agent, normalized_model[1], CONTINUOUS)
    for name in ("a.pkl", "b.pkl"):
        shutil.copy(statistics, tmp_path / name)
    with pytest.raises(whyrl.InputError, match="Several VecNormalize files"):
        whyrl.load_agent(tmp_path / "model.zip")


def test_no_pickle_in_or_beside_an_archive_is_run(tmp_path):
    marker = tmp_path / "ran"

    class FileCreator:
        def __reduce__(self):
            return open, (str(marker), "w")

    PPO("MlpPolicy", DISCRETE, device="cpu").save(tmp_path / "original")
    with zipfile.ZipFile(tmp_path / "original.zip") as original:
        data, weights = json.loads(original.read("data")), original.read("policy.pth")
    for field in data.values():
        if isinstance(field, dict) and ":serialized:" in field:
            field[":serialized:"] = base64.b64encode(pickle.dumps(FileCreator())).decode()
    torch.save({"weights": FileCreator()}, tmp_path / "code.pth")
    for name, policy_bytes in (
        ("fields.zip", weights),
        ("weights.zip", (tmp_path / "code.pth").read_bytes()),
    ):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("data", json.dumps(data))
            archive.writestr("policy.pth", policy_bytes)
    (tmp_path / "statistics").write_bytes(pickle.dumps(FileCreator()))

    assert whyrl.load_agent(tmp_path / "fields.zip", DISCRETE).act(np.zeros(8))[0] in range(4)
    with pytest.raises(whyrl.InputError, match="contain code"):
        whyrl.load_agent(tmp_path / "weights.zip")
    with pytest.raises(whyrl.InputError, match="VecNormalize statistics"):
        whyrl.load_agent(tmp_path / "fields.zip", normalize=tmp_path / "statistics")
    assert not marker.exists()


def test_a_torch_module_runs_in_eval_mode_and_is_not_changed():
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(8, 4))
    agent = whyrl.load_agent(module, DISCRETE)
    assert_matches_predict(
        agent, lambda observation: module[1](torch.tensor(observation)).argmax().item(), DISCRETE
    )
    assert module.training
    assert agent.action_values(np.zeros(8)).tolist() == module[1].bias.tolist()


@pytest.mark.parametrize(
    ("archive", "env", "env_args", "mean", "crash_count"),
    [
        ("dqn/LunarLander-v2_1/LunarLander-v2.zip", DISCRETE, {}, 179.6, 2),
        ("ppo/LunarLander-v2_1/LunarLander-v2.zip", DISCRETE, {}, 245.8, None),
        ("ppo/LunarLander-v2_1/LunarLander-v2.zip", DISCRETE, {"enable_wind": True}, 120.2, 7),
        ("ppo/LunarLanderContinuous-v2_1", "LunarLanderContinuous-v3", {}, 271.7, None),
        ("ppo/MountainCar-v0_1", "MountainCar-v0", {}, -102.9, None),
        ("sac/Pendulum-v1_1", CONTINUOUS, {}, -142.6, None),
    ],
)
def test_public_archives_give_their_known_returns(samples, archive, env, env_args, mean, crash_count):
    episodes = whyrl.record(samples / "agents/zoo" / archive, env, range(20), env_args=env_args, workers=1)
    assert episodes.returns.mean() == pytest.approx(mean, abs=0.06)
    assert crash_count in (None, sum(episode.rewards[-1] == -100 for episode in episodes))


def test_a_stored_network_of_version_2_opens():
    agent = whyrl.load_agent(Path(__file__).parent / "stored/network-2.safetensors", "CartPole-v1")
    assert agent.requires_masks
    assert agent.actions.starts == (0,)
    assert [wrapper.name for wrapper in agent.env_setup.wrappers] == ["TimeFeatureWrapper"]
    # The scores are -x and x, for x = (observation[2] - 1) / 2 clipped to [-3, 3].
    assert agent.action_values(np.array([0, 0, 5, 0, 1])).tolist() == [-2, 2]
    assert agent.action_values(np.array([0, 0, -99, 0, 1])).tolist() == [3, -3]
    assert agent.act(np.array([0, 0, 5, 0, 1]), mask=np.array([True, False]))[0] == 0


def assert_batch_matches_act(agent, observations, masks=None):
    """Compare the actions, and the random generator's state after them."""
    rng = np.random.default_rng(0)
    batch_rng = np.random.default_rng(0)
    expected = [
        agent.act(observation, None, None if masks is None else masks[index], rng)[0]
        for index, observation in enumerate(observations)
    ]
    assert_same_actions(agent.act_batch(observations, masks, batch_rng), expected)
    assert batch_rng.random() == rng.random()
    assert agent.act_batch([]) == []


def sample_masks(count, size):
    """Return masks that each forbid one action."""
    return np.arange(size) != np.random.default_rng(1).integers(size, size=(count, 1))


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "policy", "observation_space", "action_space", "mask_size"),
    [
        (MaskablePPO, "MlpPolicy", create_box(), spaces.Discrete(4), 4),
        (MaskablePPO, "MlpPolicy", spaces.Discrete(9), spaces.MultiDiscrete([3, 2]), 5),
        (PPO, "MultiInputPolicy", spaces.Dict(a=create_box(), b=spaces.Discrete(3)), create_box(2), None),
        (PPO, "MlpPolicy", spaces.Box(0, 255, (3, 8, 8), np.uint8), spaces.MultiBinary(3), None),
        (RecurrentPPO, "MlpLstmPolicy", create_box(), create_box(2), None),
    ],
)
def test_act_batch_of_a_network(algorithm, policy, observation_space, action_space, mask_size, stochastic):
    env = SampledEnv(observation_space, action_space)
    settings = {"lstm_hidden_size": 8} if algorithm is RecurrentPPO else {}
    model = algorithm(policy, env, n_steps=4, batch_size=4, policy_kwargs=settings, device="cpu")
    agent = whyrl.load_agent(randomize_weights(model), stochastic=stochastic)
    masks = sample_masks(40, mask_size) if mask_size else None
    observations = sample_observations(observation_space, 40)
    assert_batch_matches_act(agent.bind_spaces(observation_space, action_space), observations, masks)
    if isinstance(action_space, spaces.Discrete):
        exploring_agent = replace(agent, exploration=0.5).bind_spaces(observation_space, action_space)
        assert_batch_matches_act(exploring_agent, observations, masks)


def test_act_batch_adapts_a_subclass():
    class RandomAgent(whyrl.Agent):
        def act(self, observation, memory=None, mask=None, rng=None):
            assert memory is None
            return int(observation + rng.choice(np.flatnonzero(mask))), "memory"

    assert_batch_matches_act(RandomAgent(), np.arange(20), sample_masks(20, 3))
    with pytest.raises(whyrl.InputError, match="`masks` has 2 entries"):
        RandomAgent().act_batch(np.arange(20), sample_masks(2, 3))


@pytest.mark.parametrize("action_space", [spaces.Discrete(4, start=-1), create_box(4)])
@pytest.mark.parametrize("observation_space", [create_box(6), spaces.Discrete(6)])
def test_act_batch_of_a_torch_module(observation_space, action_space):
    torch.manual_seed(0)
    module = torch.nn.Linear(6, 4)
    batch_sizes = []
    module.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    agent = whyrl.load_agent(module, SampledEnv(observation_space, action_space))
    masks = sample_masks(40, 4) if isinstance(action_space, spaces.Discrete) else None
    assert_batch_matches_act(agent, sample_observations(observation_space, 40), masks)
    assert batch_sizes.count(40) == 1


def test_act_batch_of_a_program_with_a_fixed_batch_size():
    torch.manual_seed(0)
    program = torch.export.export(torch.nn.Linear(3, 2), (torch.zeros(1, 3),))
    agent = whyrl.load_agent(program, SampledEnv(create_box(), create_box(2)))
    assert_batch_matches_act(agent, sample_observations(create_box()))


@pytest.mark.parametrize("first_layer", [torch.nn.Softmax(0), torch.nn.Flatten(0)])
def test_act_batch_refuses_a_module_that_mixes_observations(first_layer):
    torch.manual_seed(0)
    module = torch.nn.Sequential(first_layer, torch.nn.Linear(3, 2))
    agent = whyrl.load_agent(module, SampledEnv(create_box(), create_box(2)))
    with pytest.raises(whyrl.InputError, match="Call act for each observation"):
        agent.act_batch(sample_observations(create_box()))


def test_a_registered_loader_receives_its_options_and_no_others(tmp_path, monkeypatch):
    loader = FileLoader(
        description="a constant policy",
        is_match=lambda path: read_header(path, 8) == b"CONSTANT",
        load=lambda path, action_output: FunctionAgent(lambda observation: int(action_output)),
        option_names=("action_output",),
    )
    path = tmp_path / "policy.constant"
    path.write_bytes(b"CONSTANT")
    with pytest.raises(whyrl.InputError, match="not a kind of file"):
        whyrl.load_agent(path)
    monkeypatch.setattr(registry, "LOADERS", [*registry.LOADERS, loader])
    assert set(whyrl.record(path, "CartPole-v1", 0, action_output="1")[0].actions) == {1}
    with pytest.raises(whyrl.InputError, match="`layers='actor'` does not apply to a constant policy"):
        whyrl.load_agent(path, layers="actor")
