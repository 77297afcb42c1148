import json

import gymnasium as gym
import numpy as np
import pytest
import toys

import whyrl

CARTPOLE = ("toys:select_balancing_action", "--env", "CartPole-v1", "--max-steps", 60, "--workers", 1)


def test_the_copy_is_scored_beside_the_baselines_and_runs_in_every_command(invoke, tmp_path):
    result = json.loads(
        invoke("distill", *CARTPOLE, "--seeds", "0-29", "--max-bones", 16, "-o", "out", "--json").stdout
    )
    names = [row["method"] for row in result["surrogates"]]
    assert names == ["BET", "BET as in the paper", "ID3", "CART", "KNN", "GBDT", "DAgger", "BOCMER"]
    assert result["agreement"] > 0.98
    assert (result["verdict"], result["agreement_on"]) == ("no_confirmed_loss", "actions")
    assert "returns 60" in result["headline"]
    assert result["returns"]["surrogate"]["value"] == result["returns"]["agent"]["value"] == 60
    assert all(moment["perturbation"]["confirmed"] for moment in result["error_prone"])
    episodes = whyrl.record(toys.select_balancing_action, "CartPole-v1", range(30), max_steps=60)
    for bone in result["bones"]:
        assert bone["episode"] not in result["test_episodes"]
        assert episodes[bone["episode"]].states[bone["step"]].tolist() == bone["state"]

    copy = ("out/agent", *CARTPOLE[1:], "--seeds", 3)
    assert json.loads(invoke("check", *copy, "--json").stdout)["mean_return"] == 60
    assert json.loads(invoke("explain", *copy, "--budget", 100, "--json").stdout)["verified"]
    assert "does not match" in invoke("check", "out/agent", "--env", "LunarLander-v3", status=2).stderr
    assert "overwrite the source" in invoke("distill", *copy, "-o", "out", status=2).stderr


def test_a_file_named_agent_is_not_replaced(invoke, tmp_path):
    (tmp_path / "agent").write_text("mine")
    assert "left alone" in invoke("distill", *CARTPOLE, "-o", ".", status=2).stderr


def test_from_logs_it_is_unverified():
    episodes = whyrl.record(toys.select_occasional_jump, toys.PlantedStepEnv, range(40))
    result = whyrl.distill(episodes, method="bet-paper")
    assert not result.bet.refine
    assert result.returns is None
    assert result.standings[1].agreement.value > 0.97
    assert "Unverified" in str(result)
    assert result.to_json()["verdict"] == "untested"
    assert result.to_document().title.startswith("The copy was not run")
    assert "DAgger and VIPER are left out" in str(result)
    assert {moment.perturbation.confirmed for moment in result.moments} == {None}


def test_viper_runs_where_the_agent_has_action_values():
    episodes = whyrl.record("lunar-lander", seeds=range(5), max_steps=40)
    standings = {row.method: row for row in whyrl.distill(episodes, "lunar-lander", max_bones=16).standings}
    assert len(standings) == 9
    assert standings["VIPER"].agreement.value > 0.5


def test_an_agent_with_memory_is_not_asked_about_other_states():
    class AlternatingAgent(whyrl.Agent):
        def act(self, observation, memory=None, mask=None, rng=None):
            return int(not memory), not memory

    episodes = whyrl.record(AlternatingAgent(), toys.PlantedStepEnv, range(5))
    result = whyrl.distill(episodes, AlternatingAgent(), toys.PlantedStepEnv, baselines=False)
    assert result.extra_labels == 0
    assert "recorded steps alone" in result.notes[0]


def test_the_copy_of_a_masked_agent_takes_only_legal_actions():
    class LastLegalActionAgent(whyrl.Agent):
        def act(self, observation, memory=None, mask=None, rng=None):
            return (int(np.flatnonzero(mask)[-1]) if observation[2] > 0 else 0), None

    episodes = whyrl.record(LastLegalActionAgent(), toys.MaskedEnv, range(10))
    # MaskedEnv raises on an illegal action.
    result = whyrl.distill(episodes, LastLegalActionAgent(), toys.MaskedEnv, baselines=False, max_bones=16)
    assert result.standings[0].agreement.value > 0.97


def test_masks_that_the_agent_ignores_are_dropped():
    def select_by_state_index(observation):
        return observation % 4

    episodes = whyrl.record(select_by_state_index, "Taxi", range(10), max_steps=10)
    assert whyrl.distill(episodes, select_by_state_index, "Taxi", baselines=False).bet.size_ >= 2
    assert whyrl.explain(episodes, select_by_state_index, "Taxi", budget=50).findings[0].risk_profile


def test_a_continuous_agent_is_copied_through_bins(tmp_path):
    def select_damping_torque(observation):
        return np.clip(-observation[2:], -2, 2)

    episodes = whyrl.record(select_damping_torque, "Pendulum-v1", range(10), max_steps=30)
    result = whyrl.distill(
        episodes, select_damping_torque, "Pendulum-v1", baselines=False, action_bins=12, max_bones=24
    )
    assert result.returns.surrogate.value == pytest.approx(result.returns.agent.value, rel=0.02)
    assert "12 bins" in str(result)
    result.save(tmp_path)
    (episode,) = whyrl.record(tmp_path / "agent", "Pendulum-v1", 0, max_steps=30)
    assert np.isin(episode.actions, result.bet.codebook_).all()


class TrackingEnv(gym.Env):
    """Each step pays `offset`, and 1 more for an action within `tolerance` of the observation."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, tolerance, offset=0, failure=None):
        self.tolerance = tolerance
        self.offset = offset
        self.failure = failure

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(-1, 1, 1)
        self.step_count = 0
        return self.target, {}

    def step(self, action):
        reward = self.offset + (1.0 if abs(action - self.target)[0] <= self.tolerance else 0.0)
        self.target = self.np_random.uniform(-1, 1, 1)
        self.step_count += 1
        return self.target, reward, False, self.step_count == 5, {}


@pytest.mark.parametrize(
    ("env_args", "expected_verdict", "expected_headline"),
    [
        ({"tolerance": 0.05}, "fails", "The copy fails: it returns"),
        ({"tolerance": 0.05, "offset": -2}, "fails", "The copy fails: it returns -"),
        ({"tolerance": 0.05, "offset": 100, "failure": "return < 504"}, "fails", "of its episodes fail"),
        ({"tolerance": 0.22}, "worse", "The copy is worse than the agent"),
        ({"tolerance": 0.6}, "no_confirmed_loss", "The copy returns 5"),
    ],
)
def test_the_headline_gives_the_return_and_not_the_agreement_on_bins(
    env_args, expected_verdict, expected_headline
):
    def make_env():
        return gym.wrappers.ClipAction(TrackingEnv(**env_args))

    episodes = whyrl.record(np.copy, make_env, range(30), workers=1)
    result = whyrl.distill(
        episodes, np.copy, make_env, baselines=False, action_bins=4, max_bones=16, workers=1
    )
    fields = result.to_json()
    text = str(result)
    assert fields["agreement"] > 0.9
    assert (fields["verdict"], fields["agreement_on"]) == (expected_verdict, "action_bins")
    assert expected_headline in result.to_document().title
    assert "action-bin agreement" in text
    assert "takes the agent's action" not in text + result.to_html()
    assert ("failures are unknown" in text) == ("failure" not in env_args)


def test_the_copy_keeps_the_agents_training_wrappers(samples, tmp_path):
    pytest.importorskip("mujoco")
    source = samples / "agents/zoo/ppo/Walker2d-v3_1"
    options = {"max_steps": 5, "workers": 1}
    episodes = whyrl.record(source, "Walker2d-v4", range(5), **options)
    result = whyrl.distill(episodes, source, "Walker2d-v4", baselines=False, max_bones=16, **options)
    result.save(tmp_path)
    expected = result.pairing.new[0]
    (episode,) = whyrl.record(tmp_path / "agent", "Walker2d-v4", expected.seed, **options)
    assert episode.states.shape == (5, 18)  # 17 features and the time
    assert episode.digest == expected.digest


def test_too_few_episodes_are_refused():
    with pytest.raises(whyrl.InputError, match="at least 3 episodes"):
        whyrl.distill(whyrl.record(toys.select_wait, toys.PlantedStepEnv, range(2)))


def test_a_hazard_is_both_easy_to_flip_and_costly():
    """The agent jumps on a noisy feature's sign at every step, and only the planted step matters."""
    recorded = whyrl.record(toys.select_occasional_jump, toys.PlantedStepEnv, range(400), workers=1)
    # Few episodes are near the boundary at the planted step: keep all of those, and 20 others.
    episodes = recorded.with_items(
        episode
        for episode in recorded
        if episode.seed < 20
        or abs(episode.states[toys.PlantedStepEnv.get_critical_step(episode.seed), 2]) < 0.05
    )
    study = whyrl.explain(episodes, toys.select_occasional_jump, toys.PlantedStepEnv, window=1, workers=1)
    hazard_count = 0
    for finding in study.findings:
        margins = np.abs(finding.episode.states[:, 2])
        step = toys.PlantedStepEnv.get_critical_step(finding.episode.seed)
        assert (finding.risk_profile.risk[margins > 0.2] < 0.02).all()
        assert (finding.risk_profile.risk[margins < 0.005] > 0.15).all()
        # A flip costs something only where it undoes the jump at the planted step.
        is_hazard = finding.risk_profile.risk[step] >= 0.1 and not finding.failed
        assert [hazard.step for hazard in finding.hazards] in ([], [step] if is_hazard else [])
        hazard_count += len(finding.hazards)
    assert hazard_count > 1
