"""Differential tests: a library writes a seeded data set, and whyrl reads back the same episodes."""

import importlib
import importlib.util
import json
import pickle
import subprocess
import sys
import types
import warnings
from collections import OrderedDict
from unittest.mock import Mock

import gymnasium as gym
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from log_helpers import (
    RandomEnv,
    Rollout,
    RolloutRecorder,
    assert_same_episodes,
    collect_rollouts,
    concatenate_steps,
    create_box,
    create_image_space,
    get_report,
)

import whyrl
from whyrl.io.readers.jpeg import apply_log_encoding
from whyrl.workflows.check import check
from whyrl.workflows.sources import open_replay_simulator

ARRAY_SPACES = {
    "discrete": (create_box(3), spaces.Discrete(3)),
    "continuous": (create_box(2, 3), create_box(2)),
    "single": (create_box(1), create_box(1)),
    "image": (create_image_space(12), spaces.MultiDiscrete([2, 5])),
}
NESTED_SPACES = {
    "unsorted_dict": (spaces.Dict(OrderedDict(z=create_box(2), a=spaces.Discrete(4))), spaces.Discrete(2)),
    "dict_action": (create_box(2), spaces.Dict(angle=create_box(1), distance=create_box(1))),
    "tuple": (
        spaces.Tuple([spaces.Discrete(5, start=2), spaces.MultiBinary(2)]),
        spaces.Discrete(3, start=-1),
    ),
    "float64": (spaces.Box(-1, 1, (2,), np.float64), spaces.Box(-1, 1, (2,), np.float64)),
}
PACKED_COLUMNS = {True: ["obs", "new_obs"], False: []}


@pytest.fixture(autouse=True)
def set_offline_variables(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def count_replays(episodes, create_env):
    with open_replay_simulator(episodes, None, create_env, workers=1) as simulator:
        return sum(check(episodes, simulator, None, replay=True).replays)


def collect_minari(env, name, seeds, **settings):
    minari = pytest.importorskip("minari")
    collector = minari.DataCollector(env, **settings)
    collector.action_space.seed(0)
    for seed in seeds:
        collector.reset(seed=seed)
        while not any(collector.step(collector.action_space.sample())[2:4]):
            pass
    with warnings.catch_warnings(action="ignore"):
        return collector.create_dataset(name)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("name", ARRAY_SPACES | NESTED_SPACES)
def test_minari_episodes_with_64_bit_seeds_all_replay(tmp_path, data_format, name):
    def create_env():
        return RandomEnv(*(ARRAY_SPACES | NESTED_SPACES)[name])

    seeds = [7, *np.random.default_rng(0).integers(2**60, 2**64, 11, np.uint64).tolist()]
    data_set = collect_minari(
        create_env(), "data-v0", seeds, data_format=data_format, record_infos=name == "single"
    )
    episodes = whyrl.read_episodes(tmp_path / "data-v0")
    assert [episode.seed for episode in episodes] == seeds
    assert episodes.returns.tolist() == [stored.rewards.sum() for stored in data_set]
    assert [episode.terminated for episode in episodes] == [stored.terminations[-1] for stored in data_set]
    assert count_replays(episodes, create_env) == 12
    if name == "single":
        assert all(episode.info["is_success"] == episode.terminated for episode in episodes)
    if name == "unsorted_dict":
        assert episodes.observation.names == ("z_0", "z_1", "a")


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_minari_jpeg_frames_equal_a_rerun_under_the_same_encoding(tmp_path, data_format, is_nested):
    def create_env():
        image = create_image_space()
        return RandomEnv(spaces.Dict(a=create_box(2), b=image) if is_nested else image, spaces.Discrete(2))

    collect_minari(create_env(), "data-v0", range(12), data_format=data_format)
    episodes = whyrl.read_episodes(tmp_path / "data-v0")
    reruns = whyrl.record(lambda observation: 0, create_env, range(12), workers=1)
    assert "JPEG" in get_report(episodes)
    for logged, rerun in zip(episodes, reruns, strict=True):
        assert not np.array_equal(logged.observations, rerun.observations)
        assert np.array_equal(logged.observations, apply_log_encoding(rerun, episodes.origin).observations)
    assert count_replays(episodes, create_env) == 12
    assert apply_log_encoding(reruns[0], reruns.origin) is reruns[0]


def test_an_export_has_no_invented_infos_and_replays(tmp_path):
    minari = pytest.importorskip("minari")

    def create_env():
        return RandomEnv(create_box(2), spaces.Discrete(2))

    recorded = whyrl.record(lambda observation: 0, create_env, range(12), workers=1)
    whyrl.write_episodes(recorded, tmp_path / "export-v0", "minari")
    for stored, episode in zip(minari.load_dataset("export-v0"), recorded, strict=True):
        assert stored.infos["is_success"].tolist() == [False] * episode.length + [episode.terminated]
    assert count_replays(whyrl.read_episodes(tmp_path / "export-v0"), create_env) == 12


def test_reading_imports_none_of_the_libraries(tmp_path):
    collect_minari(gym.make("CartPole-v1"), "data-v0", range(2))
    program = (
        f"import sys, whyrl; assert len(whyrl.read_episodes({str(tmp_path / 'data-v0')!r})) == 2;"
        "assert not {'minari', 'torchrl', 'lerobot', 'd3rlpy', 'ray', 'datasets'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.fixture
def d3rlpy_dataset(monkeypatch):
    """d3rlpy.dataset without the package's __init__, which needs the old gym. It only names gym's types."""
    if not (spec := importlib.util.find_spec("d3rlpy")):
        pytest.skip("needs d3rlpy")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "gym", gym)
        patch.setitem(sys.modules, "gym.spaces", spaces)  # or importing it would replace gymnasium.spaces
        patch.setitem(sys.modules, "d3rlpy", importlib.util.module_from_spec(spec))
        return importlib.import_module("d3rlpy.dataset")


@pytest.mark.parametrize("name", [*ARRAY_SPACES, "tuple"])
def test_d3rlpy_2_reads_back(d3rlpy_dataset, tmp_path, name):
    rollouts = collect_rollouts(*ARRAY_SPACES.get(name, (create_box(12), create_box(2))))
    arrays = concatenate_steps(rollouts)
    if name == "tuple":
        arrays["observations"] = np.split(arrays["observations"], 12, axis=1)
    with (tmp_path / "data.h5").open("w+b") as file:
        d3rlpy_dataset.MDPDataset(**arrays).dump(file)
    episodes = whyrl.read_episodes(tmp_path / "data.h5")
    assert_same_episodes(episodes, rollouts, finals=False)
    assert episodes.action.is_choice == (name == "discrete")


@pytest.mark.parametrize("name", ARRAY_SPACES)
def test_d3rlpy_1_gives_the_episodes_of_load_v1(d3rlpy_dataset, tmp_path, name):
    arrays = concatenate_steps(collect_rollouts(*ARRAY_SPACES[name]))
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["episode_terminals"] = (arrays.pop("timeouts") | arrays["terminals"]).astype(np.float32)
        file.update(arrays, discrete_action=name in ("discrete", "image"), version="1.0")
    with (tmp_path / "data.h5").open("rb") as file:
        loaded = d3rlpy_dataset.load_v1(file)
    expected = [
        Rollout(item.observations, item.actions, item.rewards.ravel(), item.terminated) for item in loaded
    ]
    assert_same_episodes(whyrl.read_episodes(tmp_path / "data.h5"), expected, finals=False)


@pytest.mark.parametrize("done_mode", [0, 1, 2])
def test_robomimic_gives_the_demos_of_its_sequence_dataset(tmp_path, done_mode):
    dataset = pytest.importorskip("robomimic.utils.dataset")
    rollouts = collect_rollouts(create_box(5), create_box(2), 12)
    with h5py.File(path := tmp_path / "low_dim.hdf5", "w") as file:
        for index, rollout in enumerate(rollouts):
            is_solved = np.arange(len(rollout.rewards)) >= 3
            demo = file.create_group(f"data/demo_{index}")
            demo.attrs.update(num_samples=len(is_solved), model_file="<mujoco/>")
            dones = [is_solved, rollout.is_last, is_solved | rollout.is_last][done_mode]
            demo.update(actions=rollout.actions, rewards=rollout.rewards, dones=dones.astype(int))
            demo["states"] = np.zeros((len(dones), 9))
            for group, rows in (("obs", rollout.observations[:-1]), ("next_obs", rollout.observations[1:])):
                demo.update({f"{group}/eef_pos": rows[:, :3], f"{group}/object": rows[:, 3:]})
                demo[f"{group}/agentview_image"] = np.zeros((len(rows), 8, 8, 3), np.uint8)
    reference = dataset.SequenceDataset(path, ["eef_pos", "object"], ["actions", "rewards"])
    expected = []
    for index in range(reference.n_demos):
        demo = reference.get_trajectory_at_index(index)
        rows, next_rows = (np.hstack(list(demo[group].values())) for group in ("obs", "next_obs"))
        expected.append(Rollout(np.vstack([rows, next_rows[-1:]]), demo["actions"], demo["rewards"], False))
    episodes = whyrl.read_episodes(path)
    assert_same_episodes(episodes, expected, endings=False)
    assert "agentview_image" in episodes.origin["notes"][0]
    assert whyrl.read_episodes(path, {"observation": "obs.agentview_image"}).observation.shape == (8, 8, 3)


@pytest.mark.parametrize("storage", ["directory", "pickle", "objects"])
@pytest.mark.parametrize("name", ARRAY_SPACES)
def test_imitation_reads_back_with_terminal_as_done(tmp_path, name, storage):
    pytest.importorskip("datasets")
    serialize = pytest.importorskip("imitation.data.serialize")
    trajectory_class = importlib.import_module("imitation.data.types").TrajectoryWithRew
    rollouts = collect_rollouts(*ARRAY_SPACES[name])
    trajectories = []
    for rollout in rollouts:
        last_info = {"TimeLimit.truncated": not rollout.terminated, "terminal_observation": np.zeros(2)}
        infos = np.array([*({} for _ in rollout.rewards[1:]), last_info])
        trajectories.append(
            trajectory_class(rollout.observations, rollout.actions, infos, True, rollout.rewards)
        )
    serialize.save(tmp_path / "demos", trajectories)
    (tmp_path / "demos.pkl").write_bytes(pickle.dumps(trajectories))
    sources = {"directory": tmp_path / "demos", "pickle": tmp_path / "demos.pkl", "objects": trajectories}
    assert_same_episodes(whyrl.read_episodes(sources[storage]), rollouts)


@pytest.mark.parametrize("has_state", [True, False])
def test_lerobot_3_reads_back(tmp_path, monkeypatch, has_state):
    lerobot = pytest.importorskip("lerobot.datasets.lerobot_dataset")
    # No video is written, and LeRobot's check of its codec needs an older PyAV.
    monkeypatch.setattr("lerobot.datasets.check_video_encoder_parameters_pyav", Mock())
    rollouts = collect_rollouts(create_box(2) if has_state else create_image_space(12), create_box(2))
    features = {
        "observation.images.top": {
            "dtype": "image",
            "shape": (12, 12, 3),
            "names": ["height", "width", "channels"],
        },
        "action": {"dtype": "float32", "shape": (2,), "names": {"motors": ["left.pos", "right.pos"]}},
        "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
        "next.success": {"dtype": "bool", "shape": (1,), "names": None},
    }
    if has_state:
        features["observation.state"] = {"dtype": "float32", "shape": (2,), "names": ["x", "y"]}
    writer = lerobot.LeRobotDataset.create(
        "local/test", 10, features, tmp_path / "data-set", use_videos=False
    )
    for rollout in rollouts:
        for step, observation in enumerate(rollout.observations[:-1]):
            frame = {"action": rollout.actions[step], "task": "test", "observation.images.top": observation}
            frame["next.reward"] = np.float32(rollout.rewards[step : step + 1])
            frame["next.success"] = np.array([rollout.terminated and step == 1])
            if has_state:
                frame |= {
                    "observation.state": observation,
                    "observation.images.top": np.zeros((12, 12, 3), "u1"),
                }
            writer.add_frame(frame)
        writer.save_episode()
    writer.finalize()
    episodes = whyrl.read_episodes(tmp_path / "data-set")
    assert_same_episodes(episodes, rollouts, finals=False, endings=False)
    assert [episode.info["success"] for episode in episodes] == [rollout.terminated for rollout in rollouts]
    assert episodes.action.names == ("action_left_pos", "action_right_pos")
    assert ("observation.images.top" in " ".join(episodes.origin["notes"])) == has_state


@pytest.mark.parametrize("env_count", [1, 3])
@pytest.mark.parametrize("storage", ["object", "h5", "memmap", "buffer"])
@pytest.mark.parametrize("name", ["discrete", "continuous", "tabular"])
def test_torchrl_reads_back(tmp_path, name, storage, env_count):
    envs = pytest.importorskip("torchrl.envs")
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    streams = [[] for _ in range(env_count)]
    env_spaces = ARRAY_SPACES.get(name, (spaces.Discrete(7), spaces.Discrete(3)))
    wrapped = [envs.GymWrapper(RolloutRecorder(RandomEnv(*env_spaces), stream)) for stream in streams]
    env = (
        wrapped[0]
        if env_count == 1
        else envs.SerialEnv(env_count, [lambda item=item: item for item in wrapped])
    )
    env = envs.TransformedEnv(env, envs.StepCounter())
    env.set_seed(0)
    env.reset()
    for stream in streams:
        stream.clear()
    source = data = env.rollout(25, break_when_any_done=False)
    if storage == "h5":
        data.to_h5(source := tmp_path / "data.h5").close()
    elif storage == "memmap":
        data.memmap(source := tmp_path / "data")
    elif storage == "buffer":
        buffer = ReplayBuffer(storage=LazyTensorStorage(300, ndim=data.ndim))
        buffer.extend(data)
        buffer.dumps(source := tmp_path / "buffer")
    assert_same_episodes(whyrl.read_episodes(source), [rollout for stream in streams for rollout in stream])


def test_torchrl_buffer_that_wrapped_around_is_read_oldest_first(tmp_path):
    envs = pytest.importorskip("torchrl.envs")
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    env = envs.GymWrapper(RandomEnv(create_box(3), create_box(1)))
    env.set_seed(0)
    data = env.rollout(30, break_when_any_done=False)
    buffer = ReplayBuffer(storage=LazyTensorStorage(20))
    for chunk in data.split(10):
        buffer.extend(chunk)
    buffer.dumps(tmp_path / "buffer")
    states = np.concatenate([episode.states for episode in whyrl.read_episodes(tmp_path / "buffer")])
    assert np.array_equal(states, data["observation"][10:].numpy())


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("name", ARRAY_SPACES)
def test_rllib_json_batches_read_back(tmp_path, name, is_packed):
    json_writer = pytest.importorskip("ray.rllib.offline.json_writer")
    from ray.rllib.policy.sample_batch import SampleBatch, concat_samples

    rollouts = collect_rollouts(*ARRAY_SPACES[name])
    batches = [
        SampleBatch(
            obs=rollout.observations[:-1],
            new_obs=rollout.observations[1:],
            actions=rollout.actions,
            rewards=rollout.rewards,
            terminateds=rollout.is_last & rollout.terminated,
            truncateds=rollout.is_last & (not rollout.terminated),
            eps_id=np.full(len(rollout.rewards), 2**60 - index),
            t=np.arange(len(rollout.rewards)),
        )
        for index, rollout in enumerate(rollouts)
    ]
    steps = concat_samples(batches)
    fragments = [steps[start : min(start + 4, len(steps))] for start in range(0, len(steps), 4)]
    lines = [json_writer._to_json(fragment, PACKED_COLUMNS[is_packed]) for fragment in fragments]
    (tmp_path / "output.json").write_text("\n".join(lines))
    episodes = whyrl.read_episodes(tmp_path / "output.json")
    assert_same_episodes(episodes, rollouts)
    assert episodes[1].id == 2**60 - 1
    two_policies = {"type": "MultiAgentBatch", "policy_batches": dict.fromkeys("ab", json.loads(lines[0]))}
    (tmp_path / "output.json").write_text(json.dumps(two_policies))
    with pytest.raises(whyrl.InputError, match="several policies"):
        whyrl.read_episodes(tmp_path / "output.json")


@pytest.mark.parametrize(("name", "is_packed"), [("discrete", False), ("single", False), ("image", True)])
def test_rllib_parquet_columns_read_back(tmp_path, name, is_packed):
    runner_module = pytest.importorskip("ray.rllib.offline.offline_env_runner")
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    rollouts = collect_rollouts(*ARRAY_SPACES[name])
    samples = [
        SingleAgentEpisode(
            observations=list(rollout.observations),
            actions=list(rollout.actions),
            rewards=list(rollout.rewards),
            terminated=rollout.terminated,
            truncated=not rollout.terminated,
            len_lookback_buffer=0,
        )
        for rollout in rollouts
    ]
    runner = types.SimpleNamespace(_samples=[], output_compress_columns=PACKED_COLUMNS[is_packed])
    runner_module.OfflineSingleAgentEnvRunner._map_episodes_to_data(runner, samples)
    pq.write_table(pa.Table.from_pylist(runner._samples), tmp_path / "run.parquet")
    assert_same_episodes(whyrl.read_episodes(tmp_path / "run.parquet"), rollouts)
