"""`repair` by patching and by retraining, and the failure groups and monitor that go with it."""

import json
import shutil

import gymnasium as gym
import numpy as np
import pytest
import toys
from mining_theory import MiningModel
from stable_baselines3 import DQN, PPO, SAC

import whyrl
from whyrl.core.region import Region
from whyrl.policies.env_setup import EnvSetup, WrapperSpec
from whyrl.policies.network import Layer, NetworkAgent
from whyrl.policies.signature import Signature
from whyrl.repairs.sb3_adapter import SB3ModelAdapter
from whyrl.tasks.selfish_mining import ADOPT, OVERRIDE, SelfishMining

CORRIDOR_FLAGS = ("--env", "toys:CorridorEnv", "--fail", "not terminated", "--workers", 1)
AGENT_STEMS = ("agent", "retrained")


def test_fitted_region_recovers_the_planted_thresholds():
    states = np.random.default_rng(0).uniform(-1, 1, (4000, 5))
    inside = (states[:, 1] > 0.3) & (states[:, 4] < -0.2)
    region = Region.fit_separating(states[inside], states[~inside])
    assert sorted(term.feature for term in region.terms) == [1, 4]
    assert np.mean(region.contains(states) == inside) > 0.97
    assert Region.from_json(json.loads(json.dumps(region.to_json()))) == region
    assert [region.contains_state(state) for state in states[:50]] == region.contains(states[:50]).tolist()


def test_patch_is_found_and_other_commands_accept_it(invoke, tmp_path):
    original, patched = "toys:select_back_and_forth", "fix/agent"
    flags = ("--seeds", "0-29", "--steps", 100_000, "-o", "fix", "--json")
    result = json.loads(invoke("repair", original, *CORRIDOR_FLAGS, *flags).stdout)
    assert (result["method"], result["improved"], result["new"]["failure_rate"]) == ("patch", True, 0)
    assert all(rule.endswith('"right"') for rule in result["rules"])
    assert not {episode["seed"] for episode in result["episodes"]} & set(range(30))

    comparison = json.loads(invoke("compare", original, patched, *CORRIDOR_FLAGS, "--json").stdout)
    assert len(comparison["fixed"]) > 100
    assert (comparison["broken"], comparison["regressed"]) == ([], False)
    regression = invoke("compare", patched, original, *CORRIDOR_FLAGS, status=1)
    assert 'step 0: "right", now "stay"' in regression.stdout
    invoke("compare", patched, original, *CORRIDOR_FLAGS, "--max-drop", 20, "--max-failure-rise", 0.9)
    assert "overwrite" in invoke("repair", patched, *CORRIDOR_FLAGS, "-o", "fix", status=2).stderr

    # The patch file must not name code to run, so without the user's settings it needs --original.
    shutil.rmtree(tmp_path / "settings")
    assert "--original" in invoke("check", patched, *CORRIDOR_FLAGS, status=2).stderr
    assert ", 0 failed" in invoke("check", patched, *CORRIDOR_FLAGS, "--original", original).stdout


def test_planned_rules_make_an_honest_miner_selfish(monkeypatch):
    # The first iteration plans, and two more add single rules. The default number takes far longer.
    monkeypatch.setattr("whyrl.repairs.patching._ITERATION_COUNT", 3)

    def select_honest_action(state):
        return OVERRIDE if state[0] > state[1] else ADOPT

    options = {"env": "whyrl/SelfishMining-v0", "env_args": {"horizon": 200}, "workers": 1}
    episodes = whyrl.record(select_honest_action, seeds=range(30), **options)
    result = whyrl.repair(episodes, select_honest_action, steps=562_500, **options)
    model = MiningModel(SelfishMining())
    honest_revenue, optimal_revenue = 0.4, 0.5723
    assert model.compute_revenue(model.tabulate_policy(result.agent)) > (honest_revenue + optimal_revenue) / 2


def test_optimal_agent_is_returned_unchanged():
    episodes = whyrl.record(toys.select_forward, toys.CorridorEnv, range(20), workers=1)
    result = whyrl.repair(episodes, toys.select_forward, toys.CorridorEnv, steps=50_000, workers=1)
    assert (result.improved, result.rules) == (False, [])
    assert "Nothing helped" in str(result)
    rerun = whyrl.record(result.agent, toys.CorridorEnv, range(20), workers=1)
    assert rerun.returns.tolist() == episodes.returns.tolist()


def test_patch_file_contains_the_original_network(tmp_path):
    agent = whyrl.load_agent(PPO("MlpPolicy", "CartPole-v1", seed=3, device="cpu"))
    episodes = whyrl.record(agent, "CartPole-v1", range(20), workers=1)
    result = whyrl.repair(episodes, agent, "CartPole-v1", method="patch", steps=50_000, workers=1)
    assert result.improved
    result.save(tmp_path)
    expected = result.pairing.new[:20]
    rerun = whyrl.record(tmp_path / "agent", "CartPole-v1", [episode.seed for episode in expected], workers=1)
    assert rerun.returns.tolist() == expected.returns.tolist()


def test_retraining_writes_an_archive_that_stable_baselines_loads(tmp_path):
    source = tmp_path / "model.zip"
    PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu").save(source)
    source_bytes = source.read_bytes()
    options = {"env": "CartPole-v1", "max_steps": 100, "workers": 1}
    result = whyrl.repair(whyrl.record(source, seeds=range(20), **options), source, steps=20_000, **options)
    result.save(tmp_path)
    assert (result.method, result.improved) == ("retrain", True)
    assert source.read_bytes() == source_bytes
    assert 20_000 <= result.steps < 20_500
    episode = result.pairing.new[0]
    actions, _ = PPO.load(tmp_path / "retrained.zip").predict(episode.states, deterministic=True)
    assert np.array_equal(actions, episode.actions)


@pytest.mark.parametrize(
    ("create_source", "env"),
    [
        (lambda: DQN("MlpPolicy", "CartPole-v1", device="cpu"), "CartPole-v1"),
        (lambda: SAC("MlpPolicy", "Pendulum-v1", device="cpu"), "Pendulum-v1"),
        (lambda: PPO("MlpPolicy", "FrozenLake-v1", device="cpu"), "FrozenLake-v1"),
        (lambda: "selfish-mining", "whyrl/SelfishMining-v0"),
    ],
)
def test_sb3_conversion_preserves_the_policy(create_source, env):
    agent = whyrl.load_agent(create_source(), env)
    episodes = whyrl.record(agent, env, range(3), workers=1)
    adapter = SB3ModelAdapter(agent, gym.make(env), episodes)
    input_space = gym.spaces.Box(-9, 9, (adapter.input_size,))
    training_env = gym.wrappers.TransformObservation(gym.make(env), adapter.encode_observation, input_space)
    model = adapter.export_model(adapter.extract_weights(adapter.create_model(training_env)))
    np.testing.assert_allclose(
        whyrl.record(model, env, range(3), workers=1).returns, episodes.returns, rtol=1e-3
    )


def test_unsuccessful_repair_keeps_the_files_of_an_earlier_one(tmp_path):
    def run_repair(agent, env, **settings):
        episodes = whyrl.record(agent, env, range(20), max_steps=60, workers=1)
        return whyrl.repair(episodes, agent, env, workers=1, **settings)

    def read_agent_files():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir() if path.stem in AGENT_STEMS}

    unsuccessful = run_repair(toys.select_forward, toys.CorridorEnv, steps=5000)
    for _ in range(2):  # an unchanged agent does not count as an earlier repair
        unsuccessful.save(tmp_path)
        assert (unsuccessful.kept_files, list(read_agent_files())) == ([], ["agent"])
        assert "handed back unchanged" in str(unsuccessful)

    retrained = run_repair(build_network(), TargetEnv, method="retrain", steps=5000)
    retrained.save(tmp_path)
    expected_files = read_agent_files()
    assert set(expected_files) == {"agent", "retrained.zip"}
    unsuccessful.save(tmp_path)
    assert read_agent_files() == expected_files
    for result in (unsuccessful, whyrl.load_result(tmp_path)):
        assert result.to_json()["kept_files"] == ["agent", "retrained.zip"]
        assert f"Kept from an earlier run: {tmp_path / 'agent'}" in result.to_document().title

    patched = run_repair(toys.select_back_and_forth, toys.CorridorEnv, steps=50_000)
    patched.save(tmp_path)
    assert (patched.improved, patched.kept_files, list(read_agent_files())) == (True, [], ["agent"])
    assert read_agent_files()["agent"] != expected_files["agent"]
    assert "failures unknown" in patched.to_document().title


class TargetEnv(gym.Env):
    """The reward is highest for an action of 0.8. Observations and actions are float64."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.np_random.normal(size=2), {}

    def step(self, action):
        assert abs(action[0]) <= 1 + 1e-6
        self.step_count += 1
        return self.np_random.normal(size=2), -abs(action[0] - 0.8), False, self.step_count == 10, {}


def build_network(last_activation="Identity", **settings):
    rng = np.random.default_rng(0)
    layers = [
        Layer(rng.normal(size=(8, 2)).astype(np.float32), np.zeros(8, np.float32), "Tanh"),
        Layer(rng.normal(0, 0.1, (1, 8)).astype(np.float32), np.zeros(1, np.float32), last_activation),
    ]
    return NetworkAgent(layers, Signature("Box", (2,)), Signature("Box", (1,)), **settings)


def make_clipped_env():
    return gym.wrappers.ClipAction(TargetEnv())


def make_rescaled_env():
    return gym.wrappers.RescaleAction(TargetEnv(), np.float64(-1), np.float64(4))


@pytest.mark.parametrize("method", ["patch", "retrain"])
@pytest.mark.parametrize("make_env", [make_clipped_env, make_rescaled_env])
def test_repair_runs_under_action_wrappers(make_env, method, tmp_path):
    agent = build_network()
    episodes = whyrl.record(agent, make_env, range(20), workers=1)
    result = whyrl.repair(episodes, agent, make_env, method=method, steps=5000, workers=1)
    assert result.improved
    result.save(tmp_path)
    expected = result.pairing.new[:3]
    for name in ["agent", "retrained.zip"] if method == "retrain" else ["agent"]:
        rerun = whyrl.record(tmp_path / name, make_env, [episode.seed for episode in expected], workers=1)
        np.testing.assert_allclose(rerun.returns, expected.returns, rtol=1e-5)
    if method == "retrain":
        actions, _ = PPO.load(tmp_path / "retrained.zip").predict(expected[0].states, deterministic=True)
        np.testing.assert_allclose(actions, expected[0].actions, atol=1e-5)


@pytest.mark.parametrize("last_activation", ["Identity", "Tanh"])
def test_sb3_conversion_preserves_rescaled_actions(last_activation):
    agent = whyrl.load_agent(build_network(last_activation, rescale=True, output_limit=1), make_rescaled_env)
    episodes = whyrl.record(agent, make_rescaled_env, range(3), workers=1)
    adapter = SB3ModelAdapter(agent, make_rescaled_env(), episodes)
    model = adapter.export_model(adapter.extract_weights(adapter.create_model(make_rescaled_env())))
    actions, _ = model.predict(episodes[0].states, deterministic=True)
    np.testing.assert_allclose(actions, episodes[0].actions, atol=1e-5)


def test_a_network_that_stable_baselines_cannot_represent_is_patched():
    agent = build_network("Tanh")  # not rescaled to the bounds
    episodes = whyrl.record(agent, make_clipped_env, range(20), workers=1)
    with pytest.raises(whyrl.InputError, match=r"final Tanh.*method.*patch"):
        whyrl.repair(episodes, agent, make_clipped_env, method="retrain", workers=1)
    assert whyrl.repair(episodes, agent, make_clipped_env, steps=5000, workers=1).method == "patch"


@pytest.mark.parametrize("method", ["patch", "retrain"])
def test_a_repaired_agent_keeps_its_training_wrappers(method, tmp_path):
    agent = build_network().with_env_setup(EnvSetup((WrapperSpec("gymnasium.wrappers.ClipAction"),)))
    episodes = whyrl.record(agent, TargetEnv, range(20), workers=1)
    whyrl.repair(episodes, agent, TargetEnv, method=method, steps=5000, workers=1).save(tmp_path)
    for name in ["agent", "retrained.zip"] if method == "retrain" else ["agent"]:
        assert np.isinf(whyrl.record(tmp_path / name, TargetEnv, 0, workers=1).action.high).all()


def test_failure_groups_separate_two_kinds_of_failure():
    left, right, stay = range(3)

    def select_action(observation):
        return {0: stay, 1: left}.get(int(observation[0]), right)

    class CliffCorridorEnv(toys.CorridorEnv):
        """Moving left from position 1 ends the episode with a penalty."""

        def reset(self, **keywords):
            self.last_observation, info = super().reset(**keywords)
            return self.last_observation, info

        def step(self, action):
            has_fallen = self.last_observation[0] == 1 and action == left
            self.last_observation, reward, terminated, *rest = super().step(action)
            if has_fallen:
                return self.last_observation, -9.0, True, *rest
            return self.last_observation, reward, terminated, *rest

    options = {"env": CliffCorridorEnv, "workers": 1}
    episodes = whyrl.record(select_action, seeds=range(30), **options)
    study = whyrl.explain(episodes, select_action, fail="final_reward < 0", risk=False, budget=600, **options)
    start_positions_by_termination = {
        group.episodes[0].terminated: {episode.states[0, 0] for episode in group.episodes}
        for group in study.groups
    }
    assert start_positions_by_termination == {True: {1}, False: {0}}
    for group in study.groups:
        assert (group.ending.group_fraction, group.ending.other_fraction) == (1, 0)


def test_monitor_predicts_the_decisive_step_and_uses_the_fallback():
    def select_by_noise(observation):
        return int(observation[2] > 0)

    options = {"env": toys.PlantedStepEnv, "workers": 1}
    episodes = whyrl.record(select_by_noise, seeds=range(60), **options)
    study = whyrl.explain(episodes, select_by_noise, window=1, budget=1500, **options)
    env = whyrl.Monitor(toys.PlantedStepEnv(), study, fallback=lambda observation: 1)
    cue_importances = []
    other_importances = []
    final_rewards_after_fallback = []
    for seed in range(1000, 1100):
        observation, info = env.reset(seed=seed)
        terminated = False
        has_fallback_at_cue = False
        while not terminated:
            has_cue, is_hazard = observation[1], info["hazard"]
            (cue_importances if has_cue else other_importances).append(info["importance"])
            has_fallback_at_cue |= bool(has_cue and is_hazard)
            if seed < 1003:
                assert info["risk"] == pytest.approx(env.bet.risk([observation])[0], abs=1e-3)
            observation, reward, terminated, _, info = env.step(0)
            assert info["overruled"] == is_hazard
        if has_fallback_at_cue:
            final_rewards_after_fallback.append(reward)
    assert np.mean(cue_importances) > 5 * np.mean(other_importances)
    assert min(final_rewards_after_fallback) > 0
