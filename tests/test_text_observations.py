"""A Text entry of a Dict observation reaches the agent wherever whyrl calls it."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import whyrl
from whyrl.core.spaces import create_encoder, decode_value

COMMANDS = ("low", "high")


class CommandEnv(gym.Env):
    """The seed sets the first command, which then alternates. Disobeying it at step 4 is the failure."""

    observation_space = spaces.Dict(command=spaces.Text(4), position=spaces.Box(-1, 1, (2,)))
    action_space = spaces.Discrete(2)
    failure = "return < 0"

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.command, self.step_count = seed % 2, 0
        return self._observe(), {}

    def step(self, action):
        reward = -float(self.step_count == 4 and action != self.command)
        self.command, self.step_count = 1 - self.command, self.step_count + 1
        return self._observe(), reward, self.step_count == 8, False, {}

    def _observe(self):
        return {"command": COMMANDS[self.command], "position": self.np_random.uniform(-1, 1, 2).astype("f")}


class CommandAgent(whyrl.Agent):
    """Obeys unless the first position entry is above 0.3. Any other text raises."""

    def __init__(self, reactive=True):
        self.reactive = reactive

    def act(self, observation, memory=None, mask=None, rng=None):
        return int(self.action_values(observation).argmax()), None

    def action_values(self, observation):
        return np.eye(2)[COMMANDS.index(observation["command"]) ^ int(observation["position"][0] > 0.3)]


def ignore_valid_command(observation):
    assert observation["command"] in COMMANDS
    return int(observation["position"][0] > 0)


def test_decode_takes_text_from_the_template():
    space = spaces.Tuple(
        (spaces.Text(5), spaces.Dict(a=spaces.Text(5), b=spaces.Discrete(9)), spaces.Discrete(9))
    )
    row = create_encoder(space)(("x", {"a": "y", "b": 3}, 7))
    assert decode_value(space, row, ("p", {"a": "q", "b": 0}, 0)) == ("p", {"a": "q", "b": 3}, 7)


@pytest.mark.parametrize("reactive", [True, False])
def test_a_stored_state_gets_the_text_of_its_own_step(reactive):
    with whyrl.Simulator(CommandAgent(reactive), CommandEnv, workers=1) as simulator:
        for episode in simulator.record(range(2)):
            actions = [
                simulator.predict_actions(episode.states[[step]], at=(episode, step))[0] for step in range(8)
            ]
            assert actions == episode.actions.tolist()
            assert simulator.action_values(episode.states, episode).argmax(axis=1).tolist() == actions


def test_explain_attributes_the_decision():
    episodes = whyrl.record(CommandAgent(), CommandEnv, range(12), workers=1)
    study = whyrl.explain(episodes, CommandAgent(), CommandEnv, workers=1, risk=False, budget=2000)
    attributed = [finding for finding in study.findings if finding.attributions]
    assert attributed
    assert not any("left out" in note for note in study.notes)
    assert any("Text entries" in line for line in study.assumptions)


@pytest.mark.parametrize(("agent", "is_teacher"), [(ignore_valid_command, True), (CommandAgent(), False)])
def test_distill_asks_only_an_agent_whose_actions_do_not_depend_on_the_text(agent, is_teacher):
    episodes = whyrl.record(agent, CommandEnv, range(20), workers=1)
    result = whyrl.distill(episodes, agent, CommandEnv, workers=1, baselines=False, max_bones=4)
    assert any("recorded steps alone" in note for note in result.notes) != is_teacher


def test_minigrids_mission_is_passed_through():
    pytest.importorskip("minigrid")
    missions = []

    def turn_left(observation):
        missions.append(observation["mission"])
        return 0

    env_id = "MiniGrid-Fetch-5x5-N2-v0"
    with whyrl.Simulator(whyrl.load_agent(turn_left), env_id, max_steps=3, workers=1) as simulator:
        for episode in simulator.record(range(3)):
            simulator.predict_actions(episode.states[:1], at=(episode, 0))
    assert missions[-3:] == [gym.make(env_id).reset(seed=seed)[0]["mission"] for seed in range(3)]
    assert len(set(missions)) > 1
