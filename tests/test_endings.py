"""How an episode ended, and the names of its features and actions."""

import cause_envs as envs
import gymnasium as gym
import numpy as np
import pytest
import toys

import whyrl
from whyrl.analysis.endings import describe_ending
from whyrl.core.failure import FailureRule


def record_ending(policy, env, seed=0, **options):
    """Return the episodes, whether the one episode failed, and the text of its ending."""
    episodes = whyrl.record(policy, env, seed, workers=1, **options)
    rule = FailureRule(episodes.failure, episodes.observation)
    return episodes, rule(episodes[0].ending), describe_ending(episodes[0], episodes, rule).text


def test_landers_crash_rest_or_run_out_of_time():
    assert record_ending(envs.select_coast, "LunarLander-v3")[2].startswith("crashed at step")
    assert (
        record_ending(envs.select_coast, "LunarLander-v3", max_steps=9)[2]
        == "ran out of time without touching down"
    )
    assert record_ending("lunar-lander", None, 30)[2].startswith("came to rest")
    episodes, is_failed, text = record_ending("lunar-lander", None, 37)
    step = np.flatnonzero(episodes[0].observations[1:, 6:].any(axis=1))[0]
    assert (is_failed, text) == (True, f"touched down at step {step} and never came to rest")


def test_a_loop_is_found_beside_a_clock_and_not_in_steady_progress():
    def select_oscillating(observation):
        return int(observation[0] < 4)

    episodes, _, text = record_ending(select_oscillating, toys.CorridorEnv)
    first_step = int(3 - episodes[0].observations[0, 0])
    assert text == f"ran out of time in a loop, repeating 2 states from step {first_step}"
    assert "stuck in one state from step 0" in record_ending(lambda observation: 2, toys.CorridorEnv)[2]
    assert "loop" not in record_ending(toys.select_balancing_action, "CartPole-v1", max_steps=60)[2]


@pytest.mark.parametrize(("key", "text"), [("reward_fall", "fell"), ("distance_to_collision", "ended")])
def test_an_accident_in_the_info_is_the_default_failure(key, text):
    class ReportingEnv(envs.CourseEnv):
        failure = None

        def step(self, action):
            return *super().step(action)[:4], {key: 2.0}

    assert record_ending(envs.select_coast, ReportingEnv)[1:] == (
        text == "fell",
        f"{text} at step {envs.LENGTH - 1}",
    )


def test_mujoco_names_come_from_the_model_and_not_through_a_rescaling():
    pytest.importorskip("mujoco")

    def create_scaled_hopper():
        env = gym.make("Hopper-v5")
        return gym.wrappers.TransformObservation(env, lambda value: 2 * value, env.observation_space)

    def select_full_torque(observation):
        return np.ones(3)

    episodes, is_failed, text = record_ending(select_full_torque, "Hopper-v5")
    assert episodes.observation.names[:3] == ("rootz_position", "rooty_angle", "thigh_angle")
    assert episodes.observation.names[-1] == "foot_velocity"
    assert (episodes.action.names, is_failed, text[:4]) == (("thigh", "leg", "foot"), True, "fell")
    assert (
        record_ending(select_full_torque, create_scaled_hopper)[0].observation.get_entry_name(2) == "obs[2]"
    )


def test_the_walker_falls_and_replays():
    def select_gait(observation):
        return np.tanh(3 * observation[[4, 6, 9, 11]] * [-1, 1, -1, 1]).astype(np.float32)

    with whyrl.Simulator(
        whyrl.load_agent(select_gait), "BipedalWalker-v3", max_steps=150, workers=1
    ) as simulator:
        episodes = simulator.record(range(8))
        simulator.replay(episodes[::-1])
    contacts = [index for index, name in enumerate(episodes.observation.names) if name.endswith("contact")]
    assert np.unique(episodes[0].observations[:, contacts]).tolist() == [0, 1]
    assert record_ending(lambda observation: np.zeros(4), "BipedalWalker-v3")[2].startswith("fell")


def test_a_highway_crash_is_named():
    pytest.importorskip("highway_env")
    episodes, is_failed, text = record_ending(lambda observation: 3, "highway-fast-v0")
    assert (is_failed, text[:7], episodes.action.format_action(3)) == (True, "crashed", "faster")
    assert episodes.observation.names[5:7] == ("vehicle_1_presence", "vehicle_1_x")


def test_minigrid_names_the_cell_ahead():
    constants = pytest.importorskip("minigrid.core.constants")
    episodes, is_failed, text = record_ending(lambda observation: 2, "MiniGrid-Empty-5x5-v0")
    last = dict(zip(episodes.observation.names, episodes[0].observations[-1], strict=True))
    assert last["object_ahead_1"] == constants.OBJECT_TO_IDX["wall"]
    assert last["object_ahead_0_right_2"] == constants.OBJECT_TO_IDX["goal"]
    assert (is_failed, episodes.action.format_action(2)) == (True, "forward")
    assert text == "ran out of time in a loop, stuck in one state from step 2"
