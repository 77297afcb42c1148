"""The failure probability from logs alone, and in `Monitor`."""

import cause_envs as envs
import gymnasium as gym
import numpy as np
import pytest
from cause_envs import EVENT_STEP

import whyrl


def explain_log(env_class, count=200, policy=envs.select_coast, **settings):
    episodes = whyrl.record(policy, env_class, range(count), workers=1)
    return whyrl.explain(episodes, **{"method": "pca-linear", "risk": False} | settings)


def test_a_visible_disturbance_gives_its_onset():
    result = explain_log(envs.GustEnv).to_json()
    failures = [episode for episode in result["episodes"] if episode["failed"]]
    onsets = [
        episode["onset"] and (episode["onset"]["start"], episode["onset"]["stop"]) for episode in failures
    ]
    assert result["failure_model"]["status"] == "confirmed"
    assert onsets.count((EVENT_STEP, EVENT_STEP + 1)) >= 0.8 * len(failures)
    early = [point["value"] for episode in failures for point in episode["failure_probability"][:EVENT_STEP]]
    assert np.mean(early) == pytest.approx(0.3, abs=0.1)
    assert {(episode["cause"], episode["cause_status"]) for episode in failures} == {
        ("undetermined", "untested")
    }


@pytest.mark.parametrize(("env_class", "count"), [(envs.HiddenGustEnv, 200), (envs.GustEnv, 10)])
def test_no_onset_is_given_where_the_check_fails_or_episodes_are_few(env_class, count):
    result = explain_log(env_class, count).to_json()
    assert not any(episode["onset"] or episode["failure_probability"] for episode in result["episodes"])
    assert any(note.startswith("No onset is given") for note in result["notes"])


def test_the_length_of_an_episode_alone_gives_no_onset():
    class LateFailureEnv(envs.HiddenGustEnv):
        def step(self, action):
            observation, reward, done, _, info = super().step(action)
            return observation, reward, done or (self.is_safe and self.step_index == 25), False, info

    assert not any(finding.diagnosis.onset for finding in explain_log(LateFailureEnv).findings)


def test_no_window_is_critical_from_logs_of_continuous_actions():
    def select_random_torque(observation):
        return np.random.uniform(-2, 2, 1)

    study = whyrl.explain(
        whyrl.record(select_random_torque, "Pendulum-v1", range(40), max_steps=30), risk=False
    )
    assert any(finding.explanation.critical for finding in study.findings)
    assert not any(finding.critical for finding in study.findings)


@pytest.mark.parametrize(("env_class", "is_predictable"), [(envs.GustEnv, True), (envs.HiddenGustEnv, False)])
def test_the_monitor_warns_only_where_failure_is_predictable(env_class, is_predictable):
    study = explain_log(env_class, policy=lambda observation: int(observation[2] > 0), risk=True)
    env = whyrl.Monitor(env_class(), study)
    assert env.bet is study.bet
    probabilities = {True: [], False: []}
    for seed in range(1000, 1060):
        env.reset(seed=seed)
        for _ in range(EVENT_STEP + 3):
            *_, info = env.step(0)
        assert info["predicts_failure"] == is_predictable
        probabilities[info["safe"]].append(info["failure_probability"])
    gap = np.mean(probabilities[False]) - np.mean(probabilities[True])
    assert gap > 0.7 if is_predictable else gap == pytest.approx(0)


def test_the_monitor_refuses_a_study_that_does_not_fit():
    study = explain_log(envs.GustEnv, 10)
    with pytest.raises(whyrl.InputError, match=r"`study` must be a Study.* not Episodes"):
        whyrl.Monitor(envs.GustEnv(), study.episodes)
    with pytest.raises(whyrl.InputError, match="4 features in `env`, and 3 in `study`"):
        whyrl.Monitor(gym.make("CartPole-v1"), study)
