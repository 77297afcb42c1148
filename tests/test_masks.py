"""No illegal action is taken by an agent that uses masks, or in a branch."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from sb3_helpers import SampledEnv, assert_same_actions, create_box, randomize_weights

import whyrl
from whyrl.core.branch import Branch
from whyrl.core.episode import Window
from whyrl.core.intervention import RandomActions
from whyrl.core.seeding import Stream

DISCRETE_ACTIONS = spaces.Discrete(3)


class MaskedEnv(SampledEnv):
    def __init__(self, action_space, mask):
        super().__init__(create_box(), action_space)
        self.mask = mask

    def action_masks(self):
        return self.mask


def create_model(env):
    return randomize_weights(MaskablePPO("MlpPolicy", env, n_steps=4, batch_size=4, device="cpu", seed=0))


def run_random_branch(agent, env):
    """Record seed 0, and replace all of its actions by random ones. Return those."""
    with whyrl.Simulator(whyrl.load_agent(agent), env, workers=1) as simulator:
        (episode,) = simulator.record([0])
        branch = Branch(episode, Window(0, episode.length), RandomActions(0, Stream.SEARCH), keep=True)
        return simulator.run_branches([branch])[0].episode.actions


@pytest.mark.parametrize(
    ("action_space", "mask", "legal_values"),
    [
        (DISCRETE_ACTIONS, [True, False, True], [{0, 2}]),
        (spaces.MultiDiscrete([3, 3]), [[True, False, True], [False, True, True]], [{0, 2}, {1, 2}]),
        (spaces.MultiBinary(3), np.array([1, 0, 1, 1, 0, 1]), [{0}, {0, 1}, {1}]),
    ],
)
def test_maskable_ppo_and_its_branches_take_legal_actions(tmp_path, action_space, mask, legal_values):
    env = MaskedEnv(action_space, mask)
    model = create_model(env)
    model.save(tmp_path / "model.zip")
    for source in (model, tmp_path / "model.zip"):
        (episode,) = whyrl.record(source, env, 0)
        masks = np.tile(np.ravel(mask), (episode.length, 1))
        expected = model.predict(episode.states.copy(), deterministic=True, action_masks=masks)[0]
        assert_same_actions(episode.actions, expected)
    actions = run_random_branch(model, env).reshape(episode.length, -1)
    assert [set(column) for column in actions.T.tolist()] == legal_values


def test_maskable_ppo_is_refused_without_masks():
    env = SampledEnv(create_box(), DISCRETE_ACTIONS)
    with pytest.raises(whyrl.InputError, match="trained with action masks"):
        whyrl.record(create_model(env), env, 0)


def test_a_mask_of_the_wrong_size_is_refused():
    with pytest.raises(whyrl.InputError, match=r"has 2 entries, and Discrete\(3\) needs 3"):
        whyrl.record(lambda observation: 0, MaskedEnv(DISCRETE_ACTIONS, [True, True]), 0)


def test_bare_weights_and_modules_take_the_best_legal_action(tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(3, 3))
    module[0].bias.data = torch.tensor([100.0, 50, 0])
    torch.save(module.state_dict(), tmp_path / "weights.pt")
    for agent in (module, whyrl.load_agent(tmp_path / "weights.pt", activation="relu")):
        assert set(whyrl.record(agent, MaskedEnv(DISCRETE_ACTIONS, [False, True, True]), 0)[0].actions) == {1}
        assert set(whyrl.record(agent, SampledEnv(create_box(), DISCRETE_ACTIONS), 0)[0].actions) == {0}


def create_team(other_space, has_mask=True):
    """Return a team in which "masked" may not take action 2, and "other" acts in `other_space`."""

    class TeamEnv(pytest.importorskip("pettingzoo").ParallelEnv):
        def __init__(self):
            self.metadata, self.possible_agents = {}, ["other", "masked"]

        def observation_space(self, name):
            return create_box()

        def action_space(self, name):
            return DISCRETE_ACTIONS if name == "masked" else other_space

        def reset(self, seed=None, options=None):
            self.agents, self.step_count = list(self.possible_agents), 0
            return self._get_observations()

        def step(self, actions):
            self.step_count += 1
            observations, infos = self._get_observations()
            rewards = {"masked": -float(actions["masked"] == 2)}
            return observations, rewards, dict.fromkeys(self.agents, self.step_count == 30), {}, infos

        def _get_observations(self):
            infos = {"masked": {"action_mask": np.int8([1, 1, 0])} if has_mask else {}}
            return dict.fromkeys(self.agents, np.zeros(3, np.float32)), infos

    return TeamEnv()


@pytest.mark.parametrize(
    "other_space", [spaces.Discrete(2), create_box(2), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]
)
def test_a_mixed_team_takes_legal_actions(other_space):
    model = create_model(MaskedEnv(DISCRETE_ACTIONS, [True] * 3))
    model.policy.action_net.bias.data = torch.tensor([0.0, 50, 100])
    team = {"masked": model, "other": lambda observation: np.zeros(other_space.shape, other_space.dtype)[()]}
    assert set(whyrl.record(team, create_team(other_space), 0)[0].actions[:, -1]) == {1}
    assert set(run_random_branch(team, create_team(other_space))[:, -1]) == {0, 1}
    with pytest.raises(whyrl.InputError, match="policy of masked was trained with action masks"):
        whyrl.record(team, create_team(other_space, has_mask=False), 0)
