"""Logs that Gymnasium's vector environments produce, compared with the steps that really happened."""

import json
from functools import cache

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from log_helpers import RolloutRecorder, assert_same_episodes, get_lengths, get_report

import whyrl

MODES = {"next-step": AutoresetMode.NEXT_STEP, "same-step": AutoresetMode.SAME_STEP}
ENV_IDS = ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "sparse CartPole-v1", "sparse Taxi-v4"]


@cache
def collect_log(env_id, mode, env_count, step_count=150):
    """Return arrays of shape (steps, environments, ...), and each environment's true episodes."""
    streams = [[] for _ in range(env_count)]

    def create_env(stream):
        env = gym.make(env_id.removeprefix("sparse "), max_episode_steps=20)
        if env_id.startswith("sparse"):
            env = gym.wrappers.TransformReward(env, lambda reward: 0.0)
        return RolloutRecorder(env, stream)

    envs = SyncVectorEnv([lambda item=item: create_env(item) for item in streams], autoreset_mode=MODES[mode])
    envs.action_space.seed(0)
    observation, _ = envs.reset(seed=0)
    rows = []
    for _ in range(step_count):
        action = envs.action_space.sample()
        next_observation, reward, terminated, truncated, info = envs.step(action)
        finals = info.get("final_obs", [None] * env_count)
        final = [np.zeros_like(observation[0]) if item is None else item for item in finals]
        rows.append((observation, action, reward, next_observation, terminated, truncated, final))
        observation = next_observation
    names = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "final_obs")
    arrays = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    return arrays, [rollout for stream in streams for rollout in stream]


def drop_columns(arrays, *excluded):
    return {name: array for name, array in arrays.items() if name not in excluded}


def flatten_rows(arrays, has_env_ids=True):
    step_count, env_count = arrays["reward"].shape
    rows = {name: array.reshape(-1, *array.shape[2:]) for name, array in arrays.items()}
    return rows | ({"env_id": np.tile(np.arange(env_count), step_count)} if has_env_ids else {})


def assert_true_steps(episodes, rollouts, finals):
    def get_key(episode):
        steps = (episode.observations[:-1], episode.actions, episode.rewards, episode.terminated)
        return [np.ravel(item).astype(np.float32).tolist() for item in steps]

    ordered = sorted(episodes, key=lambda item: (get_key(item), item.observations[-1].tolist()))
    expected = sorted(rollouts, key=lambda item: (get_key(item), item.observations[-1].tolist()))
    assert_same_episodes(episodes.with_items(ordered), expected, finals=finals)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("env_id", ENV_IDS)
@pytest.mark.parametrize("has_next_obs", [True, False])
@pytest.mark.parametrize("env_count", [1, 3])
def test_a_log_gives_the_true_steps_or_asks_for_the_mode(env_id, mode, has_next_obs, env_count):
    arrays, rollouts = collect_log(env_id, mode, env_count)
    log = flatten_rows(drop_columns(arrays, "final_obs"))
    if not has_next_obs:
        del log["next_obs"]
    has_finals = has_next_obs and mode == "next-step"
    assert_true_steps(whyrl.read_episodes(log, autoreset=mode), rollouts, has_finals)
    try:
        assert_true_steps(whyrl.read_episodes(log), rollouts, has_finals)
    except whyrl.InputError as error:
        assert "`autoreset=" in str(error)
        assert env_id.startswith("sparse")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("env_id", ENV_IDS)
@pytest.mark.parametrize("env_count", [1, 3])
def test_a_log_with_only_end_flags_gives_the_true_steps_or_is_refused(env_id, mode, env_count):
    arrays, rollouts = collect_log(env_id, mode, env_count)
    log = flatten_rows(drop_columns(arrays, "final_obs", "next_obs"), has_env_ids=False)
    try:
        assert_true_steps(whyrl.read_episodes(log), rollouts, finals=False)
    except whyrl.InputError as error:
        assert env_count > 1 or env_id.startswith("sparse")
        assert "`autoreset=" in str(error) or "3 environments" in str(error)


def test_a_sparse_log_is_refused_unless_it_shows_manual_resets():
    def create_log(lengths):
        steps = np.concatenate([np.arange(length) for length in lengths])
        observations = np.random.default_rng(0).random((len(steps), 8))
        is_last = np.append(steps[1:] == 0, True)
        return {"obs": observations, "action": steps, "reward": is_last.astype(float), "done": is_last}

    with pytest.raises(whyrl.InputError, match="`autoreset='disabled'`"):
        whyrl.read_episodes(create_log([3, 5, 7]))
    assert get_lengths(create_log([7, 5, 7])) == [7, 5, 7]  # the first episode reached the time limit
    assert get_lengths(create_log([3, 5, 7]) | {"episode": np.repeat(range(3), [3, 5, 7])}) == [3, 5, 7]
    numbered = create_log([3, 5, 7]) | {"episode": np.repeat(range(3), [3, 5, 7])}
    shuffled = np.random.default_rng(0).permutation(15)
    numbered["step"] = numbered["action"]
    assert get_lengths({name: array[shuffled] for name, array in numbered.items()}) == [3, 5, 7]
    with pytest.raises(whyrl.InputError, match="`autoreset='next-step'`"):
        whyrl.read_episodes(create_log([6, 7, 7]) | {"episode": np.repeat(range(3), [6, 7, 7])})


def test_alternating_rows_without_an_environment_id_are_refused_unless_stated_to_be_one_stream():
    arrays, _ = collect_log("Pendulum-v1", "same-step", 3)
    log = flatten_rows(drop_columns(arrays, "final_obs", "next_obs"), has_env_ids=False)
    with pytest.raises(whyrl.InputError, match="alternate between 3 environments"):
        whyrl.read_episodes(log)
    assert sum(get_lengths(log, {"stream": "none"})) == len(log["reward"])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "layout", ["time_major", "env_major", "extra_observation", "json", "no_env_id", "ids"]
)
def test_every_layout_of_a_vector_log_gives_the_true_steps(tmp_path, layout, mode):
    arrays, rollouts = collect_log("CartPole-v1", mode, 3)
    source = arrays = drop_columns(arrays, "final_obs")
    if layout == "env_major":
        source = {name: array.swapaxes(0, 1) for name, array in arrays.items()}
    elif layout == "extra_observation":
        source = drop_columns(arrays, "next_obs")
        source["obs"] = np.concatenate([arrays["obs"], arrays["next_obs"][-1:]])
    elif layout == "json":
        lines = [
            json.dumps({name: array[step].tolist() for name, array in arrays.items()}) for step in range(150)
        ]
        (source := tmp_path / "steps.jsonl").write_text("\n".join(lines))
    elif layout == "no_env_id":
        source = flatten_rows(arrays, has_env_ids=False)
    elif layout == "ids":
        is_end = arrays["terminated"] | arrays["truncated"]
        ids = (np.cumsum(is_end, axis=0) - is_end) * 3 + np.arange(3)
        source = flatten_rows(drop_columns(arrays, "next_obs") | {"episode": ids}, has_env_ids=False)
    episodes = whyrl.read_episodes(source)
    assert_true_steps(episodes, rollouts, finals=mode == "next-step" and layout != "ids")


def test_a_reset_observation_is_never_taken_as_the_final_one():
    arrays, rollouts = collect_log("CartPole-v1", "same-step", 3)
    without = whyrl.read_episodes(flatten_rows(drop_columns(arrays, "final_obs")))
    assert not without.origin["final_observations"]
    assert "reset observation" in without.origin["notes"][0]
    assert all(abs(episode.observations[-1, 2]) > 0.1 for episode in without if episode.terminated)
    complete = whyrl.read_episodes(flatten_rows(arrays))
    assert_true_steps(complete, rollouts, finals=True)
    assert not complete.origin["notes"]


def test_three_episodes_of_dense_rewards_determine_next_step_mode():
    arrays, rollouts = collect_log("CartPole-v1", "next-step", 1, 50)
    log = flatten_rows(drop_columns(arrays, "final_obs"), has_env_ids=False)
    assert get_lengths(log) == [len(rollout.rewards) for rollout in rollouts]


@pytest.mark.parametrize("env_id", ENV_IDS)
@pytest.mark.parametrize("has_next_obs", [True, False])
def test_a_log_with_manual_resets_loses_no_step(env_id, has_next_obs):
    _, rollouts = collect_log(env_id, "same-step", 3)
    log = {
        "obs": np.concatenate([rollout.observations[:-1] for rollout in rollouts]),
        "next_obs": np.concatenate([rollout.observations[1:] for rollout in rollouts]),
        "action": np.concatenate([rollout.actions for rollout in rollouts]),
        "reward": np.concatenate([rollout.rewards for rollout in rollouts]),
        "done": np.concatenate([rollout.is_last for rollout in rollouts]),
    }
    if not has_next_obs:
        del log["next_obs"]
    episodes = whyrl.read_episodes(log)
    assert_same_episodes(episodes, rollouts, finals=has_next_obs, endings=False)
    assert "is a real step" in get_report(episodes)


def test_a_reset_row_that_keeps_the_old_id_is_the_final_observation():
    log = {"episode": [0, 0, 0, 1, 1, 1], "obs": [0.1, 0.2, 0.9, 0.1, 0.3, 0.8], "action": [0] * 6}
    episodes = whyrl.read_episodes(log | {"reward": [1, 1, 0] * 2, "done": [0, 1, 0] * 2})
    assert [(episode.length, episode.observations[-1, 0]) for episode in episodes] == [
        (2, np.float32(0.9)),
        (2, np.float32(0.8)),
    ]
    with pytest.raises(whyrl.InputError, match="done is set, and the episode goes on"):
        whyrl.read_episodes(log | {"reward": [1, 1, 1] * 2, "done": [0, 1, 0] * 2})


def test_the_option_resolves_an_ambiguous_log_and_is_refused_where_it_is_wrong(invoke, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"env_id": 0, "obs_0": rng.random(12), "action": 0, "reward": 0.0, "done": [0, 0, 0, 1] * 3}
    )
    frame.to_csv(tmp_path / "steps.csv", index=False)
    with pytest.raises(whyrl.InputError, match="row 6 follows the end of an episode, and could be"):
        whyrl.read_episodes(tmp_path / "steps.csv")
    assert "2 rows that follow" in invoke("check", "steps.csv", "--autoreset", "next-step").stdout
    assert get_lengths(frame, autoreset="next-step") == [4, 3, 3]
    assert get_lengths(frame, autoreset="disabled") == [4, 4, 4]
    with pytest.raises(whyrl.InputError, match=r"contradicts the log.* reward other than 0"):
        whyrl.read_episodes(frame.assign(reward=1.0), autoreset="next-step")
    with pytest.raises(whyrl.InputError, match="`autoreset='next-step'` does not apply"):
        whyrl.read_episodes(frame[:4], autoreset="next-step")
    with pytest.raises(whyrl.InputError, match="must be one of next-step"):
        whyrl.read_episodes(frame, autoreset="never")


def test_similar_episodes_of_equal_length_are_not_taken_for_environments():
    steps = np.tile(np.arange(5.0), (8, 1))
    arrays = {"obs": steps[..., None], "action": steps, "reward": steps + 1, "done": steps == 4}
    assert get_lengths(arrays) == [5] * 8
    arrays["done"] = steps > 2
    with pytest.raises(whyrl.InputError, match="padded"):
        whyrl.read_episodes(arrays)
    with pytest.raises(whyrl.InputError, match="done is set, and the episode goes on"):
        whyrl.read_episodes([{name: array[0] for name, array in arrays.items()}] * 8)
