"""The cause of a failure, on environments where it is known."""

from functools import cache

import cause_envs as envs
import numpy as np
import pytest
from cause_envs import EVENT_STEP, LENGTH

import whyrl


def explain_seeds(env_class, seeds, **settings):
    policy = envs.create_idle_policy(env_class)
    episodes = whyrl.record(policy, env_class, seeds, workers=1)
    return whyrl.explain(episodes, policy, env_class, workers=1, risk=False, **settings)


@cache
def explain_failures(env_class, count=2, **settings):
    """Return the JSON of the first `count` failures."""
    episodes = whyrl.record(envs.create_idle_policy(env_class), env_class, range(60), workers=1)
    seeds = [episode.seed for episode in episodes if not episode.info["safe"]][:count]
    assert len(seeds) == count
    return explain_seeds(env_class, seeds, **settings).to_json()["episodes"]


def create_step_window(step):
    return {"start": step, "stop": step + 1}


@pytest.mark.parametrize(
    ("env_class", "cause", "window"),
    [
        (envs.MissedBrakeEnv, "mistake", create_step_window(EVENT_STEP)),
        (envs.DelayedRiskEnv, "mistake", create_step_window(EVENT_STEP)),
        (envs.RecoverableGustEnv, "mistake", create_step_window(EVENT_STEP + 1)),
        (envs.SignedLaneEnv, "mistake", create_step_window(EVENT_STEP)),
        (envs.LeakyInfoEnv, "mistake", create_step_window(EVENT_STEP)),
        (envs.ArmEnv, "mistake", create_step_window(EVENT_STEP)),
        (envs.GustEnv, "chance", create_step_window(EVENT_STEP)),
        (envs.HiddenLaneEnv, "chance", None),
        (envs.NoisyHiddenLaneEnv, "chance", None),
        (envs.UnreliableBrakeEnv, "mistake", create_step_window(EVENT_STEP)),
        (envs.SteadyDrainEnv, "systematic", None),
        (envs.NoiseConsumingEnv, "chance", create_step_window(LENGTH - 1)),
        (envs.ChaoticEnv, "chance", create_step_window(LENGTH - 1)),
        (envs.OverloadEnv, "initial_state", None),
        (envs.DrainEnv, "systematic", None),
        (envs.CourseEnv, "undetermined", None),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_cause_and_its_window_are_found(env_class, cause, window):
    for episode in explain_failures(env_class):
        assert (episode["cause"], episode["cause_window"]) == (cause, window)
        has_fix = bool(episode["alternative"] and episode["alternative"]["beats_agent"])
        assert has_fix == (cause in ("mistake", "systematic"))
        assert (episode["point_of_no_return"] is not None) == has_fix


def test_the_probability_matches_the_true_one_and_the_changed_feature_is_named():
    episodes = explain_failures(envs.GustEnv, 6)
    points = [point for episode in episodes for point in episode["failure_probability"]]
    true_values = [0.3 if point["step"] <= EVENT_STEP else 1.0 for point in points]
    is_covered = [p["low"] <= value <= p["high"] for p, value in zip(points, true_values, strict=True)]
    assert np.mean(is_covered) >= 0.9
    for episode in episodes:
        assert episode["onset_features"][0]["feature"] == "signal"
        assert (episode["cause"], episode["cause_window"]) == ("chance", create_step_window(EVENT_STEP))
        assert "random event" in episode["headline"]


def test_jitter_is_stated_and_is_no_random_event():
    episode = explain_failures(envs.ChaoticEnv)[0]
    assert episode["jitter"] == [0.01]
    assert episode["cause_evidence"]["source"] == "jitter"
    assert "random event" not in episode["headline"]
    assert explain_failures(envs.GustEnv)[0]["jitter"] is None


def test_identical_reruns_count_once():
    episode = explain_failures(envs.MissedBrakeEnv)[0]
    evidence = episode["alternative"]["evidence"]
    assert (evidence["sample_count"], evidence["p_value"], evidence["source"]) == (1, None, "deterministic")
    assert episode["point_of_no_return"]["step"] == EVENT_STEP
    assert episode["critical"]["start"] <= 3 < episode["critical"]["stop"]  # sensitivity is not the cause


def test_hindsight_is_told_from_a_fix_by_other_seeds():
    hidden = explain_failures(envs.HiddenLaneEnv)[0]
    signed = explain_failures(envs.SignedLaneEnv)[0]
    assert hidden["alternative"]["evidence"]["status"] == "confirmed"
    transfer = hidden["alternative"]["other_episodes"]
    assert transfer["is_hindsight"]
    assert transfer["harmed_count"] > transfer["helped_count"]
    assert not signed["alternative"]["other_episodes"]["is_hindsight"]
    assert signed["alternative"]["other_episodes"]["helped_count"] > 10


def test_only_the_action_entry_that_matters_is_named():
    episode = explain_failures(envs.ArmEnv)[0]
    assert episode["alternative"]["description"] == '"joint_4 1"'


def test_the_stated_effect_is_the_true_one():
    fixes = [episode["alternative"]["evidence"] for episode in explain_failures(envs.DelayedRiskEnv, 12)]
    for arm, true_value in (("estimate", 0.02), ("control", 0.45)):
        assert sum(fix[arm]["low"] <= true_value <= fix[arm]["high"] for fix in fixes) >= 10


def test_equal_windows_are_not_critical():
    for count, budget in ((8, None), (100, 1500)):
        result = explain_seeds(envs.FlatSensitivityEnv, range(count), budget=budget).to_json()
        assert [episode["critical"] for episode in result["episodes"]] == [None] * count
        assert {episode["cause"] for episode in result["episodes"]} == {None}
        assert result["claims"]["critical_windows"]["confirmed"] == 0


def test_every_view_has_the_same_headline():
    study = explain_seeds(envs.RecoverableGustEnv, range(16))
    result = study.to_json()
    document = study.to_document()
    failures = [episode for episode in result["episodes"] if episode["failed"]]
    assert result["claims"]["causes"] == {"confirmed": len(failures), "not_confirmed": 0, "untested": 0}
    assert document.title == result["headline"]
    assert result["headline"].endswith(failures[0]["headline"])
    assert failures[0]["headline"] in str(study)
    (player,) = document.sections[0].exhibits
    table = document.sections[1].table
    assert player["tracks"][0]["story"][0] == failures[0]["headline"]
    row = dict(zip(table.header, table.rows[0], strict=True))
    assert (row["cause"], row["when"], row["group"]) == ("mistake", f"step {EVENT_STEP + 1}", "1")
    assert sum(group["causes"]["mistake"] for group in result["groups"]) == len(failures)


def test_with_many_failures_each_group_is_tested_and_the_rest_are_marked():
    class TwoEndingsEnv(envs.MissedBrakeEnv):
        """One seed in ten runs out of time, and has the highest return."""

        def start(self):
            self.is_truncated = self.np_random.random() < 0.1

        def step(self, action):
            observation, reward, done, _, info = super().step(action)
            is_truncated = done and self.is_truncated
            reward += 1.0 if is_truncated else 0.0
            return observation, reward, done and not is_truncated, is_truncated, info

    result = explain_seeds(TwoEndingsEnv, range(101)).to_json()
    assert result["claims"]["causes"] == {"confirmed": 20, "not_confirmed": 0, "untested": 81}
    assert [group["causes"]["mistake"] > 0 for group in result["groups"]] == [True, True]
    untested = [episode for episode in result["episodes"] if episode["cause_status"] == "untested"]
    assert {(episode["cause"], episode["cause_window"]) for episode in untested} == {("undetermined", None)}
    assert "run one alone" in result["notes"][-1]


def test_a_small_budget_gives_the_fix_or_asks_for_more_and_never_advises_the_same_command():
    assert explain_seeds(envs.MissedBrakeEnv, 0, budget=200).findings[0].cause == "mistake"
    study = explain_seeds(envs.MissedBrakeEnv, 0, budget=12)
    assert study.findings[0].cause == "undetermined"
    assert study.findings[0].diagnosis.is_budget_limited
    (advice,) = study.to_json()["notes"]
    assert "above 12" in advice
    assert "seeds" not in advice


def test_a_fix_that_the_budget_could_not_test_is_not_called_chance():
    causes = [
        explain_failures(envs.DelayedRiskEnv, 1, budget=budget)[0]["cause"] for budget in range(60, 400, 40)
    ]
    assert "chance" not in causes
    assert "undetermined" in causes


def test_a_log_without_its_agent_is_labelled_open_loop():
    episodes = whyrl.record(envs.select_coast, envs.MissedBrakeEnv, range(8))
    result = whyrl.explain(episodes, env=envs.MissedBrakeEnv, risk=False, workers=1).to_json()
    assert result["open_loop"]
    assert result["episodes"][0]["cause"] == "mistake"
    assert result["episodes"][0]["cause_window"] == create_step_window(EVENT_STEP)
    assert "open-loop" in result["headline"]
    assert not explain_seeds(envs.MissedBrakeEnv, 0).to_json()["open_loop"]


def test_one_episode_of_a_log_cannot_rule_out_hindsight():
    episodes = whyrl.record(envs.select_coast, envs.MissedBrakeEnv, 0)
    (episode,) = whyrl.explain(episodes, env=envs.MissedBrakeEnv, risk=False).to_json()["episodes"]
    assert (episode["cause"], episode["alternative"]["beats_agent"]) == ("undetermined", False)


@pytest.mark.parametrize("policy", [envs.select_coast, lambda observation: np.random.randint(3)])
def test_a_policy_that_ignores_its_input_has_no_driving_features(policy):
    episodes = whyrl.record(policy, envs.RecoverableGustEnv, range(12), workers=1)
    study = whyrl.explain(episodes, policy, envs.RecoverableGustEnv, risk=False, budget=1200, workers=1)
    assert any(finding.decision_step is not None for finding in study.findings)
    assert [episode["features"] for episode in study.to_json()["episodes"]] == [[]] * 12


@pytest.mark.parametrize("env_class", [envs.LeakyInfoEnv, envs.DelayedRiskEnv])
def test_causes_do_not_depend_on_the_worker_count(env_class):
    episodes = whyrl.record(envs.select_coast, env_class, range(4))
    results = [
        whyrl.explain(
            episodes, envs.select_coast, env_class, risk=False, budget=1600, workers=count
        ).to_json()
        for count in (1, 2)
    ]
    assert results[0] == results[1]
    assert "mistake" in [episode["cause"] for episode in results[0]["episodes"]]
