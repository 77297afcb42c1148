"""Replay is exact on stock and stateful environments, and diverging episodes are reported."""

import itertools
import random
import sys
import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from cause_envs import EVENT_STEP, CourseEnv, MissedBrakeEnv
from faulty_envs import select_zero

import whyrl
from whyrl.core.branch import Branch
from whyrl.core.episode import Window
from whyrl.core.intervention import FixedActions, RandomActions
from whyrl.core.seeding import Stream


def make_breakout():
    from stable_baselines3.common.atari_wrappers import AtariWrapper

    return AtariWrapper(gym.make("ale_py:BreakoutNoFrameskip-v4"))


def make_walker():
    """whyrl has no entry for a subclass, so it must detect the state that survives `reset`."""
    from gymnasium.envs.box2d import BipedalWalker

    return type("Walker", (BipedalWalker,), {})()


def select_gait(observation):
    return np.tanh(3 * observation[[4, 6, 9, 11]] * [-1, 1, -1, 1]).astype(np.float32)


def run_plain_loop(env, policy, seed, max_steps):
    observation, _ = env.reset(seed=seed)
    rewards = []
    done = False
    while not done and len(rewards) < max_steps:
        observation, reward, terminated, truncated, _ = env.step(policy(observation))
        rewards.append(reward)
        done = terminated or truncated
    return rewards


def assert_null_branches_have_no_effect(simulator, episodes):
    """Each follows a random branch, which could leave state behind."""
    branches = []
    for episode in episodes:
        window = Window(episode.length // 2, episode.length)
        branches += [Branch(episode, window, RandomActions(0, Stream.SEARCH)), Branch(episode, window)]
    assert not simulator.measure_effects(branches)[1::2].any()


@pytest.mark.parametrize(
    ("module", "make_env", "policy", "max_steps"),
    [
        ("Box2D", partial(gym.make, "BipedalWalker-v3"), select_gait, 150),
        ("Box2D", make_walker, select_gait, 150),
        ("ale_py", make_breakout, lambda observation: 1, 40),
        ("mujoco", partial(gym.make, "Hopper-v5"), lambda observation: -observation[2:5], 100),
        ("minigrid", partial(gym.make, "MiniGrid-Dynamic-Obstacles-6x6-v0"), lambda observation: 1, 20),
        ("highway_env", partial(gym.make, "highway-fast-v0"), lambda observation: 3, 4),
    ],
    ids=["BipedalWalker", "subclass", "Atari", "MuJoCo", "MiniGrid", "highway-env"],
)
def test_stock_environments_replay_as_new_instances_run(module, make_env, policy, max_steps):
    pytest.importorskip(module)
    with whyrl.Simulator(whyrl.load_agent(policy), make_env, max_steps=max_steps, workers=1) as simulator:
        episodes = simulator.record(range(3))
        for episode in episodes:
            assert episode.rewards.tolist() == run_plain_loop(make_env(), policy, episode.seed, max_steps)
        assert_null_branches_have_no_effect(simulator, episodes)
        assert simulator.check_replays(episodes) == [None] * 3


class LeakingEnv(CourseEnv):
    """Its reward counts every step of the instance, and `reset` does not clear the count."""

    noise_std = 1.0
    total_step_count = 0

    def apply(self, action):
        self.total_step_count += 1
        return float(self.total_step_count)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_seed_has_one_episode_whatever_ran_before_it(workers):
    episodes = whyrl.record(select_zero, LeakingEnv, range(9), workers=workers)
    assert episodes[8].digest == whyrl.record(select_zero, LeakingEnv, 8)[0].digest
    assert whyrl.explain(episodes, select_zero, LeakingEnv, fail="False", budget=60, risk=False).verified


def test_an_environment_that_ignores_its_seed_keeps_its_variety():
    class OwnGeneratorEnv(CourseEnv):
        def __init__(self):
            self.generator = np.random.default_rng(0)

        def apply(self, action):
            return self.generator.random()

    assert len(set(whyrl.record(select_zero, OwnGeneratorEnv, range(5), workers=1).returns)) == 5


@pytest.mark.parametrize("replay_count", [0, 3])
@pytest.mark.usefixtures("use_linear_log_method")
def test_one_diverging_episode_loses_only_its_own_experiments(replay_count):
    """Seed 1 repeats `replay_count` times after its recording, so it may diverge only during branching."""
    counter = itertools.repeat(0)

    class DriftingEnv(MissedBrakeEnv):
        def start(self):
            self.signal = max(0, next(counter) - replay_count) if self.np_random_seed == 1 else 0

    episodes = whyrl.record(select_zero, DriftingEnv, range(3), workers=1)
    counter = itertools.count(1)
    study = whyrl.explain(episodes, select_zero, DriftingEnv, risk=False, workers=1)
    assert [finding.verified for finding in study.findings] == [True, False, True]
    assert [finding.cause_window for finding in study.findings[::2]] == [(EVENT_STEP, EVENT_STEP + 1)] * 2
    assert "1 of 3 episodes do not replay" in str(study)


def test_a_diverging_reference_episode_costs_no_experiment():
    counter = itertools.count()

    class DriftingEnv(MissedBrakeEnv):
        noise_std = 0.1

        def start(self):
            self.signal = next(counter) * 1e-6 if self.np_random_seed % 4 == 1 else 0

    episodes = whyrl.record(select_zero, DriftingEnv, 0)
    (finding,) = whyrl.explain(episodes, select_zero, DriftingEnv, risk=False, workers=1).findings
    assert (finding.cause, finding.cause_window) == ("mistake", (EVENT_STEP, EVENT_STEP + 1))


@pytest.mark.usefixtures("use_linear_log_method")
def test_state_that_outlives_a_new_instance_is_not_verified():
    class SharedFlagEnv(CourseEnv):
        flag = False

        def apply(self, action):
            SharedFlagEnv.flag |= self.step_index == EVENT_STEP and action == 2
            self.is_safe = SharedFlagEnv.flag
            return float(self.is_safe and self.step_index == 35)

    episodes = whyrl.record(select_zero, SharedFlagEnv, 0)
    assert not whyrl.explain(episodes, select_zero, SharedFlagEnv, risk=False, workers=1).verified


class FileEnv(CourseEnv):
    """Reads a price at each step. The lines are long, so the buffer is refilled late in the episode."""

    def __init__(self, path, mode):
        self.file = path.open(mode, buffering=8192)

    def start(self):
        self.file.seek(0)

    def apply(self, action):
        return float(self.file.readline().strip() or 0) * (1 + action)

    def close(self):
        self.file.close()


class GlobalRandomEnv(CourseEnv):
    def apply(self, action):
        return random.gauss() + action


class ThreadEnv(CourseEnv):
    """Its last step pays only while its background thread runs, which it does not in a fork."""

    def __init__(self):
        self.stop = threading.Event()
        self.thread = threading.Thread(target=self.stop.wait, daemon=True)
        self.thread.start()

    def apply(self, action):
        return float(self.step_index == 35 and self.thread.is_alive())

    def close(self):
        self.stop.set()


@pytest.mark.skipif(sys.platform != "linux", reason="snapshots are forks")
@pytest.mark.parametrize("kind", ["r", "r+", "random", "thread"])
def test_snapshots_give_what_replay_gives(kind, tmp_path, monkeypatch):
    path = tmp_path / "prices"
    path.write_text("".join(f"{step:<1023}\n" for step in range(80)))
    make_env = {"random": GlobalRandomEnv, "thread": ThreadEnv}.get(kind, partial(FileEnv, path, kind))
    effects = []
    for threshold in (np.inf, 0):
        monkeypatch.setattr("whyrl.runners.simulator._MIN_SNAPSHOT_SECONDS", threshold)
        with whyrl.Simulator(whyrl.load_agent(select_zero), make_env, workers=1) as simulator:
            (episode,) = simulator.record(0)
            brake = FixedActions(np.array([1]))
            branches = [Branch(episode, Window(step, step + 1), brake) for step in (2, 2, 9, 15, 35)]
            effects.append(simulator.measure_effects(branches).tolist())
    assert effects[0] == effects[1]


def select_damping(observation):
    return np.array([-0.3 * float(observation[2])])


@pytest.mark.parametrize(
    "policy",
    [
        select_damping,
        lambda observation: select_damping(observation).astype(
            np.float32 if observation[1] > 0 else np.float64
        ),
    ],
    ids=["float64", "mixed"],
)
def test_actions_keep_the_agents_precision(policy):
    agent = whyrl.load_agent(policy)
    agent.reactive = True
    with whyrl.Simulator(agent, "Pendulum-v1", workers=1) as simulator:
        episodes = simulator.record(range(2))
        assert episodes[0].rewards.tolist() == run_plain_loop(gym.make("Pendulum-v1"), policy, 0, 200)
        assert_null_branches_have_no_effect(simulator, episodes)


@pytest.mark.parametrize(
    ("env", "options", "expected_length"),
    [
        ("Pendulum-v1", {"env_args": {"max_episode_steps": 50}}, 50),
        ("Pendulum-v1", {"env_args": {"max_episode_steps": 50}, "max_steps": 30}, 30),
        ("Pendulum-v1", {"max_steps": 300}, 300),
        (partial(gym.make, "Pendulum-v1"), {"max_steps": 300}, 200),
    ],
)
def test_the_stated_time_limit_is_the_real_one(env, options, expected_length):
    episodes = whyrl.record(select_damping, env, 0, **options)
    assert episodes[0].length == episodes.origin["max_steps"] == expected_length


def test_reused_reward_arrays_and_array_flags_are_read():
    class ArrayEnv(CourseEnv):
        failure = None
        buffer = np.zeros(1)

        def step(self, action):
            observation, _, terminated, truncated, _ = super().step(action)
            self.buffer[:] = self.step_index
            info = {"is_success": np.array(self.np_random_seed == 1), "vector": np.zeros(2)}
            return observation, self.buffer, terminated, truncated, info

    episodes = whyrl.record(select_zero, ArrayEnv, range(2))
    assert episodes[0].rewards[:3].tolist() == [1, 2, 3]
    assert [episode.info for episode in episodes] == [{"is_success": False}, {"is_success": True}]
    assert "is_success" in episodes.failure


def test_reset_options_reach_every_reset():
    options = {"reset_options": {"low": 0.1, "high": 0.1}}
    episodes = whyrl.record(select_zero, "CartPole-v1", 0, **options)
    assert episodes[0].observations[0] == pytest.approx([0.1] * 4)
    assert whyrl.explain(episodes, select_zero, "CartPole-v1", budget=30, risk=False, **options).verified


@pytest.mark.parametrize("command", [("check",), ("explain", "--budget", 60, "--no-risk")])
def test_without_a_rule_failure_is_unknown(invoke, command):
    text = invoke(*command, "test_replay:select_damping", "--env", "Pendulum-v1", "--seeds", "0-1").stdout
    assert "failures unknown" in text
    assert not any(line.rstrip().endswith(" no") or "did not fail" in line for line in text.splitlines())


def test_a_short_log_with_one_diverging_episode_keeps_the_other_experiments():
    recorded = whyrl.record(select_zero, MissedBrakeEnv, range(3))
    logs = [
        {
            "seed": episode.seed,
            "obs": episode.observations + (episode.seed == 1),
            "action": episode.actions,
            "reward": episode.rewards,
        }
        for episode in recorded
    ]
    episodes = whyrl.read_episodes(logs)
    study = whyrl.explain(episodes, select_zero, MissedBrakeEnv, fail="False", budget=60, risk=False)
    assert [finding.verified for finding in study.findings] == [True, False, True]
