"""Agents besides the dense Stable-Baselines3 archives."""

from itertools import pairwise

import gymnasium as gym
import numpy as np
import pytest
import safetensors.torch
import torch
import toys
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_helpers import SampledEnv, create_box, randomize_weights
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack
from torch import nn

import whyrl
from whyrl.core.branch import Branch
from whyrl.core.episode import Window
from whyrl.core.intervention import RandomActions
from whyrl.core.seeding import Stream

LANDER = "LunarLander-v3"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def create_mlp(*sizes, activation=nn.ReLU):
    torch.manual_seed(0)
    layers = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1]).eval()


def assert_same_episodes(agent, reference, env=LANDER):
    episodes = whyrl.record(agent, env, range(2), max_steps=60, workers=1)
    expected_episodes = whyrl.record(reference, env, range(2), max_steps=60, workers=1)
    for actual, expected in zip(episodes, expected_episodes, strict=True):
        np.testing.assert_allclose(actual.actions, expected.actions, atol=1e-4)


def export_onnx(module, inputs, path, **names):
    pytest.importorskip("onnxruntime")
    torch.onnx.export(module, inputs, path, dynamo=False, **names)
    return path


@pytest.mark.parametrize("batch", [1, 4])
def test_onnx_with_a_fixed_batch(tmp_path, batch):
    module = create_mlp(8, 16, 4, activation=nn.Tanh)
    assert_same_episodes(export_onnx(module, (torch.zeros(batch, 8),), tmp_path / "policy.onnx"), module)
    with pytest.raises(whyrl.InputError, match="does not match"):
        whyrl.load_agent(tmp_path / "policy.onnx", "CartPole-v1")


def test_onnx_with_memory(tmp_path):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = nn.LSTMCell(8, 5), nn.Linear(5, 2)

        def forward(self, observation, hidden, cell):
            hidden, cell = self.cell(observation, (hidden, cell))
            return self.head(hidden), hidden, cell

    class Reference(whyrl.Agent):
        def act(self, observation, memory=None, mask=None, rng=None):
            action, *memory = module(torch.tensor(observation)[None], *(memory or torch.zeros(2, 1, 5)))
            return action[0].detach().numpy(), memory

    module = Recurrent()
    path = export_onnx(
        module, (torch.zeros(1, 8), torch.zeros(1, 5), torch.zeros(1, 5)), tmp_path / "policy.onnx"
    )
    assert_same_episodes(path, Reference(), "LunarLanderContinuous-v3")


def test_the_public_onnx_and_state_dict(samples):
    env = SampledEnv(create_box(12), gym.spaces.Discrete(6))
    assert len(set(whyrl.record(samples / "agents/rllib_slimevolley.onnx", env, 0)[0].actions)) > 1
    path = samples / "agents/xrlbench_dqn_LunarLander.pth"
    with pytest.raises(whyrl.InputError, match="`activation"):
        whyrl.load_agent(path)
    assert whyrl.record(path, LANDER, activation="relu", workers=1).returns.mean() == pytest.approx(
        227.1, abs=0.06
    )


def test_weights_are_found_in_every_torch_format(tmp_path):
    module, example = create_mlp(8, 16, 16, 4), (torch.zeros(1, 8),)
    optimizer = torch.optim.Adam(module.parameters()).state_dict()
    torch.save({"step": 3, "model": module.state_dict(), "optimizer": optimizer}, tmp_path / "checkpoint.pt")
    safetensors.torch.save_file(module.state_dict(), tmp_path / "weights.safetensors")
    torch.export.save(program := torch.export.export(module, example), tmp_path / "program.pt2")
    for name in ("checkpoint.pt", "weights.safetensors"):
        assert_same_episodes(whyrl.load_agent(tmp_path / name, activation="ReLU"), module)
    for source in (tmp_path / "program.pt2", program):
        assert_same_episodes(source, module)


def test_ambiguous_weights_name_the_missing_option(tmp_path):
    online = create_mlp(8, 16, 2)
    torch.save(
        nn.ModuleDict(
            {"critic": create_mlp(8, 16, 1), "online": online, "target": create_mlp(8, 16, 2)}
        ).state_dict(),
        path := tmp_path / "both.pt",
    )
    env = "LunarLanderContinuous-v3"
    with pytest.raises(whyrl.InputError, match="`layers"):
        whyrl.load_agent(path, env, activation="relu")
    with pytest.raises(whyrl.InputError, match="relu,tanh"):
        whyrl.load_agent(path, env, activation="relu", layers="online")
    assert_same_episodes(
        whyrl.load_agent(path, activation="relu,tanh", layers="online"), nn.Sequential(online, nn.Tanh()), env
    )
    torch.save(nn.Sequential(nn.LayerNorm(8), online).state_dict(), path)
    with pytest.raises(whyrl.InputError, match="no dense layer"):
        whyrl.load_agent(path, activation="relu")
    torch.save(online, path)
    with pytest.raises(whyrl.InputError, match="never runs"):
        whyrl.load_agent(path, activation="relu")


class PredictAgent(whyrl.Agent):
    def __init__(self, model):
        self.model = model

    def act(self, observation, memory=None, mask=None, rng=None):
        return self.model.predict(observation, memory, deterministic=True)


@pytest.mark.parametrize(
    ("algorithm", "policy", "env", "settings"),
    [
        (
            RecurrentPPO,
            "MlpLstmPolicy",
            "Pendulum-v1",
            {"policy_kwargs": {"lstm_hidden_size": 8, "n_lstm_layers": 2}},
        ),
        (PPO, "CnnPolicy", toys.ImageEnv, {}),
        (DQN, "CnnPolicy", toys.ImageEnv, {"buffer_size": 1}),
        (PPO, "MlpPolicy", toys.ImageEnv, {}),
    ],
)
def test_recurrent_and_convolutional_archives(tmp_path, algorithm, policy, env, settings):
    model = randomize_weights(
        algorithm(policy, env if isinstance(env, str) else env(), device="cpu", seed=0, **settings)
    )
    model.save(tmp_path / "model")
    assert_same_episodes(tmp_path / "model.zip", PredictAgent(model), env)


def test_a_branch_restores_memory_and_a_sampling_agents_stream(tmp_path):
    randomize_weights(RecurrentPPO("MlpLstmPolicy", LANDER, policy_kwargs={"lstm_hidden_size": 8})).save(
        tmp_path / "model"
    )
    agent = whyrl.load_agent(tmp_path / "model.zip", stochastic=True)
    with whyrl.Simulator(agent, LANDER, workers=1) as simulator:
        episodes = simulator.record(range(3))
        assert not simulator.measure_effects([Branch(episode, Window(30, 30)) for episode in episodes]).any()
    assert (
        whyrl.record(tmp_path / "model.zip", LANDER, range(3), workers=1).returns != episodes.returns
    ).any()


def test_sampled_actions_follow_the_policys_probabilities():
    model = randomize_weights(PPO("MlpPolicy", LANDER, device="cpu", seed=0))
    agent = whyrl.load_agent(model, LANDER, stochastic=True)
    rng = np.random.default_rng(0)
    state = np.full(8, 0.1, np.float32)
    frequencies = np.bincount([agent.act(state, rng=rng)[0] for _ in range(5000)], minlength=4) / 5000
    expected = model.policy.get_distribution(torch.tensor(state)[None]).distribution.probs[0].detach()
    np.testing.assert_allclose(frequencies, expected, atol=0.025)


def test_a_masked_archive_is_never_given_an_illegal_action(tmp_path):
    randomize_weights(MaskablePPO("MlpPolicy", toys.MaskedEnv(), device="cpu")).save(tmp_path / "model")
    with whyrl.Simulator(whyrl.load_agent(tmp_path / "model.zip"), toys.MaskedEnv, workers=1) as simulator:
        (episode,) = simulator.record(0)
        (outcome,) = simulator.run_branches(
            [Branch(episode, Window(3, 30), RandomActions(0, Stream.SEARCH), keep=True)]
        )
    assert outcome.episode.masks[np.arange(40), outcome.episode.actions].all()


def test_a_frame_stack_is_what_stable_baselines_builds(tmp_path):
    vector_env = VecFrameStack(DummyVecEnv([lambda: gym.make("Pendulum-v1")]), 3)
    model = randomize_weights(PPO("MlpPolicy", vector_env, device="cpu"))
    model.save(tmp_path / "model")
    with pytest.raises(whyrl.InputError, match="`frame_stack=3`"):
        whyrl.load_agent(tmp_path / "model.zip", "Pendulum-v1")
    (episode,) = whyrl.record(tmp_path / "model.zip", "Pendulum-v1", 4, max_steps=10, frame_stack=3)
    vector_env.seed(4)
    observations = vector_env.reset()
    for action in episode.actions:
        np.testing.assert_allclose(model.predict(observations, deterministic=True)[0][0], action, atol=1e-5)
        observations = vector_env.step(action[None])[0]
