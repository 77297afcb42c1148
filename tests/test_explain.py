"""`explain` with the agent and its environment."""

import gymnasium as gym
import numpy as np
import pytest
import toys

import whyrl
from whyrl.analysis.finding import Verdict
from whyrl.core.failure import create_failure_rule


def explain_seeds(env, agent=toys.select_wait, seeds=range(20), env_args=None, **settings):
    options = {"env_args": env_args, "workers": 1}
    return whyrl.explain(
        whyrl.record(agent, env, seeds, **options), agent, env, risk=False, **options, **settings
    )


def compute_hit_rate(study, length=40):
    """Return the fraction of episodes whose critical window holds the planted step."""
    steps = [
        toys.PlantedStepEnv.get_critical_step(finding.episode.seed, length) for finding in study.findings
    ]
    windows = [finding.critical or (0, 0) for finding in study.findings]
    return np.mean([start <= step < stop for step, (start, stop) in zip(steps, windows, strict=True)])


@pytest.mark.parametrize("window", [None, 1])
@pytest.mark.parametrize(
    ("count", "length", "cue"),
    [(1, 40, False), (10, 40, False), (8, 200, False), (150, 40, True), (500, 40, False)],
)
def test_the_planted_step_is_found_and_not_the_decoy(count, length, cue, window):
    budget = 15 * count if count >= 150 else None
    env_args = {"length": length, "cue": cue}
    study = explain_seeds(
        toys.PlantedStepEnv,
        toys.select_occasional_jump,
        range(count),
        env_args,
        window=window,
        budget=budget,
        fail="False",
    )
    assert study.verified
    assert compute_hit_rate(study, length) >= 0.95


def test_the_verdict_names_the_action_that_works_and_the_point_of_no_return():
    study = explain_seeds(toys.PlantedStepEnv, seeds=[3], window=1)
    (finding,) = study.findings
    step = toys.PlantedStepEnv.get_critical_step(3)
    (fields,) = study.to_json()["episodes"]
    assert finding.critical == finding.cause_window == (step, step + 1)
    assert finding.verdict is Verdict.BETTER_ACTION
    assert fields["point_of_no_return"]["step"] == step
    assert (fields["alternative"]["value"], fields["own_actions"]["value"]) == (1, 0)
    assert fields["proof"]["critical"]["value"] == 10  # half of the other actions gain 20
    assert finding.episode.actions[step] == toys.PlantedStepEnv.action_names.index("wait")
    assert fields["alternative"]["description"] == '"jump"'
    assert "cue 1" in fields["summary"]


def test_continuous_actions_get_an_alternative():
    (finding,) = explain_seeds(toys.SteeringEnv, toys.select_idle, [3]).findings
    assert finding.critical.start <= toys.PlantedStepEnv.get_critical_step(3) < finding.critical.stop
    assert finding.verdict is Verdict.BETTER_ACTION
    assert finding.diagnosis.fix.candidate.actions.tolist() == [[1.0]]


def test_without_a_failure_rule_the_alternative_raises_the_return():
    class NoFailureRuleEnv(toys.PlantedStepEnv):
        failure = None

    study = explain_seeds(NoFailureRuleEnv, seeds=[3])
    (finding,) = study.findings
    assert not finding.failed
    evidence = finding.diagnosis.confirmed_fix.evidence
    assert evidence.estimate.value - evidence.control.value == pytest.approx(20)
    assert finding.cause is None
    assert finding.verdict is Verdict.BETTER_ACTION


def test_where_actions_do_nothing_no_step_is_critical_and_failure_is_luck():
    study = explain_seeds(toys.CoinFlipEnv, seeds=range(8))
    assert all(finding.critical is None for finding in study.findings)
    assert all(not finding.explanation.importance.any() for finding in study.findings)
    assert {finding.verdict for finding in study.findings if finding.failed} == {Verdict.LUCK}
    assert {finding.verdict for finding in study.findings if not finding.failed} == {Verdict.NO_STEP}
    assert {finding.cause for finding in study.findings if finding.failed} == {"chance"}


def test_an_action_that_only_reshuffles_the_noise_is_not_called_better():
    episodes = whyrl.record(toys.select_wait, toys.ActionConsumesNoiseEnv, range(50), workers=1)
    rule = create_failure_rule(None, episodes)
    seeds = [episode.seed for episode in episodes if rule(episode.ending)][:6]
    study = explain_seeds(toys.ActionConsumesNoiseEnv, seeds=seeds)
    assert [finding.verdict for finding in study.findings] == [Verdict.LUCK] * 6


@pytest.mark.parametrize("env", [toys.PlantedStepEnv, toys.CoinFlipEnv, toys.ActionConsumesNoiseEnv])
@pytest.mark.parametrize("budget", [30, 47, 150, 700])
def test_the_budget_is_never_exceeded(env, budget):
    assert 10 < explain_seeds(env, seeds=range(10), budget=budget).branches <= budget


def test_a_budget_too_small_is_refused():
    with pytest.raises(whyrl.InputError, match="`budget=40` is too small: each episode needs 3"):
        explain_seeds(toys.PlantedStepEnv, budget=40)


def test_an_environment_that_does_not_replay_gives_an_unverified_result():
    study = explain_seeds(toys.UnseededEnv, seeds=[5])
    assert (study.verified, study.method) == (False, "airs")
    assert "seed 5 diverged at step 4" in study.notes[0]
    assert len(study.findings[0].explanation.importance) == 40
    assert not study.to_json()["verified"]


@pytest.mark.usefixtures("use_linear_log_method")
def test_changed_settings_are_named_when_the_replay_diverges():
    episodes = whyrl.record(toys.select_wait, toys.PlantedStepEnv, range(3), env_args={"length": 30})
    study = whyrl.explain(episodes, toys.select_wait, toys.PlantedStepEnv)
    assert not study.verified
    assert "recorded with env_args {'length': '30'}" in study.notes[0]


def test_one_step_episodes_are_explained():
    episodes = whyrl.record(lambda observation: 0, "Blackjack-v1", range(12))
    study = whyrl.explain(episodes, lambda observation: 0, "Blackjack-v1", budget=1200, workers=1)
    assert study.verified
    assert not any(finding.critical for finding in study.findings)  # one window differs from no other
    assert any(finding.explanation.importance.any() for finding in study.findings)


def test_a_single_step_is_enough():
    study = whyrl.explain(whyrl.record(toys.select_wait, "Blackjack-v1", 0), toys.select_wait, "Blackjack-v1")
    assert len(study.to_json()["episodes"][0]["risk"]) == 1


def test_a_built_environment_is_used_as_it_is():
    env = gym.make("CartPole-v1", max_episode_steps=30)
    study = explain_seeds(env, lambda observation: int(observation[2] > 0), [0], budget=200)
    assert study.verified
    assert study.episodes[0].length == 30


def test_the_result_is_the_same_on_any_number_of_workers(monkeypatch):
    monkeypatch.setattr("whyrl.runners.workers.STARTUP_SECONDS", 0)
    episodes = whyrl.record("lunar-lander", seeds=range(9), max_steps=80, workers=2)
    serial, parallel, reseeded = (
        whyrl.explain(episodes, "lunar-lander", budget=330, workers=workers, random_state=seed).to_json()
        for workers, seed in ((1, 4), (2, 4), (2, 5))
    )
    assert serial == parallel
    assert not any("One core" in note for note in parallel["notes"])  # the workers did start
    assert parallel["episodes"] != reseeded["episodes"]
