"""`explain` and `distill` on PettingZoo teams."""

import json

import numpy as np
import pytest
import toys

import whyrl
from whyrl.analysis.finding import Verdict

pytest.importorskip("pettingzoo")


@pytest.mark.parametrize(("agent", "continuous"), [(toys.select_wait, False), (toys.select_idle, True)])
def test_the_planted_member_and_step_are_named(agent, continuous):
    options = {"env_args": {"continuous": continuous}, "workers": 1}
    episodes = whyrl.record(agent, toys.make_relay_env, range(6), **options)
    study = whyrl.explain(episodes, agent, toys.make_relay_env, risk=False, fail="False", **options)
    faults = [toys.get_relay_fault(episode.seed) for episode in episodes]
    is_named = [
        finding.member == member and step in range(*finding.critical)
        for finding, (member, step) in zip(study.findings, faults, strict=True)
    ]
    assert study.verified
    assert np.mean(is_named) >= 0.9


def test_the_verdict_says_what_that_member_should_have_done():
    study = whyrl.explain(
        whyrl.record(toys.select_wait, toys.make_relay_env, 4),
        toys.select_wait,
        toys.make_relay_env,
        window=1,
        budget=600,
    )
    assert study.findings[0].verdict is Verdict.BETTER_ACTION
    assert study.findings[0].cause_window == (8, 9)
    assert study.findings[0].blame["ann"] == study.findings[0].blame["cy"] == 0
    candidate = study.findings[0].diagnosis.confirmed_fix.candidate
    name, action = list(study.episodes.action.members.items())[candidate.member]
    assert (name, action.format_action(candidate.actions[0])) == ("bob", "jump")


def test_a_member_that_left_is_flagged_and_episodes_keep_their_members(tmp_path):
    whyrl.write_episodes(
        whyrl.record(toys.TEAM_POLICIES, toys.make_relay_env, range(3)), tmp_path / "team.parquet"
    )
    episodes = whyrl.read_episodes(tmp_path / "team.parquet")
    present = episodes[0].states[:, episodes.observation.names.index("cy_present")]
    assert present.tolist() == [1] * 15 + [0] * 15
    assert episodes.action.format_action(np.array([0, 1, 2])) == "ann: wait; bob: jump; cy: duck"
    assert episodes[0].masks[20].tolist() == [1, 1, 0, 1, 1, 0, 1, 0, 0]


def test_only_the_scored_members_rewards_count():
    (episode,) = whyrl.record(toys.select_wait, lambda: whyrl.Team(toys.make_relay_env(), scored=["bob"]), 0)
    assert episode.total_reward == -5


def test_each_member_has_its_own_memory():
    class AlternatingAgent(whyrl.Agent):
        def act(self, observation, memory=None, mask=None, rng=None):
            return (memory or 0) % 2, (memory or 0) + 1

    (episode,) = whyrl.record(AlternatingAgent(), toys.make_relay_env, 0)
    assert episode.actions[:4].tolist() == [[0] * 3, [1] * 3] * 2


def test_separate_policies_are_distilled_into_an_agent_that_plays_the_team(invoke):
    team = ("--env", "toys:make_relay_env", "--json")
    result = json.loads(
        invoke("distill", "toys:TEAM_POLICIES", *team, "--seeds", "0-39", "--no-baselines", "-o", "d").stdout
    )
    assert result["agreement"] > 0.98
    assert result["extra_labels"]
    original, copy = (
        json.loads(invoke("check", source, *team).stdout) for source in ("toys:TEAM_POLICIES", "d/agent")
    )
    assert original["episodes"] == copy["episodes"]


def test_risk_is_that_of_the_most_error_prone_member():
    episodes = whyrl.record(toys.select_occasional_jump, toys.make_relay_env, range(20))
    study = whyrl.explain(episodes, toys.select_occasional_jump, toys.make_relay_env, budget=100)
    margins = np.concatenate([np.abs(episode.states[:15, 3::4]).min(axis=1) for episode in episodes])
    risks = np.concatenate([finding.risk_profile.risk[:15] for finding in study.findings])
    assert risks[margins < 0.005].min() > 0.25
    assert not risks[margins > 0.2].any()
    for finding in study.findings:
        is_changed = finding.risk_profile.rivals != finding.episode.actions
        assert np.array_equal(is_changed.sum(axis=1), np.sign(finding.risk_profile.risk))
        assert not is_changed[15:, 2].any()  # this member has left


@pytest.mark.parametrize(
    ("agent", "env", "message"),
    [
        ({"ann": toys.select_wait}, toys.make_relay_env, "the members are"),
        (toys.TEAM_POLICIES, toys.PlantedStepEnv, "it is a team"),
    ],
)
def test_a_team_that_does_not_fit_is_refused(agent, env, message):
    with pytest.raises(whyrl.InputError, match=message):
        whyrl.record(agent, env, 0)
