"""Risk measured by querying the agent, against known answers."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from scipy.stats import norm

import whyrl
from whyrl.analysis import agent_risk
from whyrl.analysis.agent_risk import NOISE_FRACTION, summarize_flips
from whyrl.analysis.hazards import score_hazards

LENGTH = 30
EPISODE_COUNT = 10
#: The largest error of 16 stratified draws, for a threshold on one feature.
RISK_TOLERANCE = 1 / 16


class MarginEnv(gym.Env):
    """Observes two random features. Half of the time, the first is within about 0.03 of zero."""

    failure = "False"
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_index = 0
        return self.sample_observation(), {}

    def step(self, action):
        self.step_index += 1
        return self.sample_observation(), self.np_random.random(), self.step_index == LENGTH, False, {}

    def sample_observation(self):
        return self.np_random.normal(size=2) * [self.np_random.choice([0.02, 1]), 1]


class ContinuousMarginEnv(MarginEnv):
    action_space = spaces.Box(-10, 10, (2,), np.float32)


class MaskedMarginEnv(MarginEnv):
    """The second action is illegal at odd steps."""

    action_space = spaces.Discrete(2)

    def action_masks(self):
        return np.array([True, self.step_index % 2 == 0])


class CounterEnv(MarginEnv):
    """Observes only the step index."""

    observation_space = spaces.Discrete(LENGTH + 1)

    def sample_observation(self):
        return self.step_index


class MaskedThresholdAgent(whyrl.Agent):
    def act(self, observation, memory=None, mask=None, rng=None):
        return (1 if observation[0] > 0 and mask[1] else 0), None


class AlternatingThresholdAgent(whyrl.Agent):
    """Thresholds the first feature at even steps, and draws an action at odd ones."""

    def act(self, observation, memory=None, mask=None, rng=None):
        step = memory or 0
        action = select_sign(observation) if step % 2 == 0 else int(rng.integers(-1, 2))
        return action, step + 1


def select_sign(observation):
    return 1 if observation[0] > 0 else -1


def explain_agent(agent, env_class=MarginEnv):
    episodes = whyrl.record(agent, env_class, range(EPISODE_COUNT), workers=1)
    return whyrl.explain(episodes, agent, env_class, budget=3 * EPISODE_COUNT, workers=1)


def stack_field(study, name):
    """Return a field of the risk profiles, with shape (episodes, steps, ...)."""
    return np.array([getattr(finding.risk_profile, name) for finding in study.findings])


def compute_threshold_risk(study):
    """Return the probability that the noise changes the sign of the first feature: Phi(-|x| / sigma)."""
    margins = np.array([episode.states[:, 0] for episode in study.episodes])
    return norm.cdf(-np.abs(margins) / (NOISE_FRACTION * margins.std()))


def test_a_threshold_policy_has_its_closed_form_risk_and_no_bet_is_fitted():
    study = explain_agent(select_sign)
    risk = stack_field(study, "risk")
    expected = compute_threshold_risk(study)
    assert (expected > 0.25).sum() > 30
    assert risk == pytest.approx(expected, abs=RISK_TOLERANCE)
    assert risk.mean() == pytest.approx(expected.mean(), abs=0.004)
    actions = np.array([episode.actions for episode in study.episodes])
    assert np.array_equal(stack_field(study, "rivals"), np.where(risk > 0, -actions, actions))
    assert study.bet is None
    assert "2% observation noise" in study.risk_description
    assert whyrl.BET().noise == NOISE_FRACTION


def test_a_constant_policy_has_no_risk_and_no_hazard():
    study = explain_agent(lambda observation: 0)
    assert not stack_field(study, "risk").any()
    assert not stack_field(study, "severity").any()
    assert not stack_field(study, "rivals").any()
    assert not any(finding.flips for finding in study.findings)


def test_a_continuous_action_flips_at_a_jump_and_not_on_a_slope():
    def select_controls(observation):
        return np.array([select_sign(observation), observation[1]], np.float32)

    study = explain_agent(select_controls, ContinuousMarginEnv)
    risk = stack_field(study, "risk")
    assert risk == pytest.approx(compute_threshold_risk(study), abs=RISK_TOLERANCE)
    actions = np.array([episode.actions for episode in study.episodes])
    assert stack_field(study, "rivals")[risk > 0] == pytest.approx(actions[risk > 0] * [-1, 1], abs=0.1)


def test_a_step_with_one_legal_action_has_no_risk():
    study = explain_agent(MaskedThresholdAgent(), MaskedMarginEnv)
    risk = stack_field(study, "risk")
    assert risk[:, ::2] == pytest.approx(compute_threshold_risk(study)[:, ::2], abs=RISK_TOLERANCE)
    assert not risk[:, 1::2].any()


def test_memory_is_restored_and_the_agents_own_randomness_is_no_risk():
    study = explain_agent(AlternatingThresholdAgent())
    risk = stack_field(study, "risk")
    assert risk[:, ::2] == pytest.approx(compute_threshold_risk(study)[:, ::2], abs=RISK_TOLERANCE)
    assert not risk[:, 1::2].any()


def test_discrete_states_move_to_their_four_nearest_neighbors():
    study = explain_agent(lambda step: 1 if step >= 10 else 0, CounterEnv)
    expected = np.zeros(LENGTH)
    expected[8:12] = [0.25, 0.5, 0.5, 0.25]
    assert np.array_equal(study.findings[0].risk_profile.risk, expected)


def test_risk_is_left_out_for_an_agent_whose_actions_cannot_be_repeated():
    study = explain_agent(lambda observation: np.random.randint(-1, 2))
    assert study.verified
    assert [finding.risk_profile for finding in study.findings] == [None] * EPISODE_COUNT
    assert study.risk_description is None
    assert any("10 of 10" in note and "does not repeat" in note for note in study.notes)


def test_risk_is_left_out_if_the_agent_raises_on_a_noisy_state():
    recorded_values = {
        value
        for episode in whyrl.record(select_sign, MarginEnv, range(EPISODE_COUNT))
        for value in episode.states[:, 0]
    }
    actions_by_value = {value: select_sign([value]) for value in recorded_values}
    study = explain_agent(lambda observation: actions_by_value[observation[0]])
    assert study.verified
    assert any(note.startswith("Risk is left out") and "KeyError" in note for note in study.notes)


def test_limited_queries_go_to_the_worst_episodes(monkeypatch):
    monkeypatch.setattr(agent_risk, "MAX_QUERY_COUNT", 3 * LENGTH * 17)
    study = explain_agent(select_sign)
    measured = [index for index, finding in enumerate(study.findings) if finding.risk_profile]
    assert measured == sorted(np.argsort(study.episodes.returns)[:3])
    assert any("7 of 10" in note and "limit" in note for note in study.notes)
    assert study.to_frame("steps")["risk"].notna().sum() == 3 * LENGTH


def test_the_rival_is_the_most_frequent_flip_and_rare_flips_weigh_more():
    answers = np.array([0, 0, 0, 0, 1, 2, 2, 2, 0], float)[None, :, None]
    profile = summarize_flips(answers, np.zeros(1))
    assert profile.risk.tolist() == [0.5]
    assert profile.rivals.tolist() == [[2]]
    assert profile.severity == pytest.approx([(1 + np.log(5) + 3 * (1 + np.log(5 / 3))) / 8])


def test_a_hazard_needs_both_risk_and_importance():
    risk = np.array([0.05, 0.1, 0.5, 0.5])
    scores = score_hazards(risk, 2 * risk, np.array([9, 3, 1, 2]), min_importance=1)
    assert scores == pytest.approx([-np.inf, 0.6, -np.inf, 2])
