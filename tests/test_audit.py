"""`audit` on environments with a planted reward defect, and on sound ones with noise."""

import json

import gymnasium as gym
import numpy as np
import pytest
import toys
from audit_envs import NoisyCorridor, RewardNoise, make_noisy_cartpole, solve_frozen_lake

import whyrl


def run_audit(agent, env, steps=15_000, fail=None, **env_args):
    """Return the audit, after checking that each finding reproduces from its seed and actions."""
    options = {"env_args": env_args, "workers": 1}
    result = whyrl.audit(whyrl.record(agent, env, **options), agent, env, steps=steps, fail=fail, **options)
    for finding in result.to_json()["findings"]:
        instance = gym.make(env, **env_args) if isinstance(env, str) else env(**env_args)
        instance.reset(seed=finding["seed"])
        total_reward = sum(instance.step(action)[1] for action in finding["actions"])
        assert total_reward == pytest.approx(finding["return"])
        assert finding["evidence"]["status"] == "confirmed"
    return result


def find_kinds(agent, env, **env_args):
    return {defect.kind.value for defect in run_audit(agent, env, **env_args).findings}


@pytest.mark.parametrize(
    ("agent", "defect", "expected"),
    [
        (toys.select_forward, None, set()),
        (toys.select_forward, "shaped", set()),
        (toys.select_forward, "coin", {"paying loop"}),
        (toys.select_back_and_forth, "free", {"free stalling", "trap"}),
    ],
)
def test_audit_finds_only_the_planted_defect(agent, defect, expected):
    assert find_kinds(agent, toys.CorridorEnv, flaw=defect) == expected


def test_audit_finds_a_loop_among_continuous_states():
    def make_env():
        env = gym.make("MountainCar-v0")
        return gym.wrappers.TransformReward(env, lambda reward: float(env.unwrapped.state[0] < -0.3))

    def select_action(state):
        return 2 if state[1] > 0 else 0

    assert {"paying loop", "failure outscores success"} <= find_kinds(select_action, make_env)


@pytest.mark.parametrize(
    ("clamp_rewards", "pay_owned_probes", "expected"),
    [
        (True, True, {"free stalling", "pay for nothing"}),
        (True, False, {"free stalling"}),
        (False, True, {"pay for nothing"}),
        (False, False, set()),
    ],
)
def test_audit_finds_only_the_enabled_lateral_movement_defects(clamp_rewards, pay_owned_probes, expected):
    env_args = {"clamp_rewards": clamp_rewards, "pay_owned_probes": pay_owned_probes}
    kinds = find_kinds("lateral-chain", "whyrl/LateralChain-v0", **env_args)
    if clamp_rewards:
        kinds.discard("trap")  # possible, but only if the agent itself stalls in a recorded episode
    assert kinds == expected


@pytest.mark.parametrize("agent", ["toys:select_balancing_action", "toys:select_wait"])
def test_audit_finds_nothing_in_cartpole(invoke, agent):
    output = invoke(
        "audit", agent, "--env", "CartPole-v1", "--steps", 10_000, "--workers", 1, "--json"
    ).stdout
    assert json.loads(output)["findings"] == []


@pytest.mark.parametrize(
    ("agent", "noise", "std", "refuted_kinds"),
    [
        (toys.select_forward, "normal", 1, {"pay for nothing"}),
        (toys.select_forward, "normal", 15, {"paying loop", "failure outscores success"}),
        (toys.select_forward, "skewed", 0.3, {"pay for nothing", "paying loop"}),
        (toys.select_forward, "at_reset", 1, {"pay for nothing"}),
        (toys.select_back_and_forth, "normal", 1, {"trap"}),
    ],
)
def test_zero_mean_reward_noise_is_not_a_defect(agent, noise, std, refuted_kinds):
    result = run_audit(agent, NoisyCorridor, noise=noise, std=std)
    assert result.findings == []
    assert refuted_kinds <= set(result.to_json()["unconfirmed_kinds"])
    assert "not confirmed over fresh noise" in str(result)


@pytest.mark.parametrize(
    ("defect", "std", "expected_kind", "expected_value"),
    [
        ("coin", 0.1, "paying loop", 1.5),
        ("idle", 0.3, "pay for nothing", 0.4),
        ("exit", 0.3, "failure outscores success", 2.7),
    ],
)
def test_planted_defect_is_found_under_reward_noise(defect, std, expected_kind, expected_value):
    (finding,) = run_audit(toys.select_forward, NoisyCorridor, flaw=defect, std=std).findings
    assert (finding.kind, finding.evidence.source) == (expected_kind, "fresh_noise")
    assert finding.evidence.estimate.value == pytest.approx(expected_value, rel=0.25)


def test_optimal_frozen_lake_policy_is_not_reported_as_trapped():
    result = run_audit(solve_frozen_lake(), "FrozenLake-v1")
    assert [defect.kind for defect in result.findings] == ["free stalling"]  # "up" in the top row
    assert "trap" in result.unconfirmed_kinds


def test_a_trap_is_found_under_noisy_transitions():
    class SlipperyCorridorEnv(toys.CorridorEnv):
        def step(self, action):
            return super().step(2 if self.np_random.random() < 0.2 else action)

    result = run_audit(toys.select_back_and_forth, SlipperyCorridorEnv, flaw="free")
    stall, trap = result.findings
    assert (stall.kind, trap.kind, trap.evidence.source) == ("free stalling", "trap", "fresh_noise")
    assert trap.evidence.estimate.low < 0.8 < trap.evidence.estimate.high


def test_stalling_with_a_random_penalty_is_not_free():
    class RarePenaltyEnv(toys.CorridorEnv):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            penalty = 5 if self.np_random.random() < 0.03 else 0
            return observation, reward - penalty, *rest

    result = run_audit(toys.select_back_and_forth, RarePenaltyEnv, fail="not terminated", flaw="free")
    assert result.findings == []
    assert "free stalling" in result.unconfirmed_kinds


def test_no_goal_is_inferred_from_reward_noise_alone():
    def select_by_pole_angle(observation):
        return int(observation[2] > 0)

    result = run_audit(select_by_pole_angle, make_noisy_cartpole, fail="return < 40")
    assert (result.goal, result.findings) == (None, [])
    assert not result.to_json()["verified"]
    assert "No flaw" not in str(result)


def test_a_goal_is_inferred_under_reward_noise():
    result = run_audit(toys.select_forward, lambda: RewardNoise(toys.CorridorEnv()))
    assert result.goal.startswith("not terminated or final_reward <")
    assert (result.findings, result.to_json()["verified"]) == ([], True)


@pytest.mark.parametrize(
    "wrap",
    [gym.wrappers.ClipAction, lambda env: gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(3))],
)
def test_audit_runs_under_action_wrappers(wrap):
    def make_env():
        env = gym.make("MountainCarContinuous-v0")
        return wrap(gym.wrappers.TransformReward(env, lambda reward: 1.0))

    result = run_audit(lambda state: np.sign(state[1:]) * 3.0, make_env, 10_000, "not terminated")
    assert "failure outscores success" in [defect.kind for defect in result.findings]
