"""Formats whose libraries cannot write a data set here, and files that are not readable logs."""

import json
import pickle
import subprocess
import sys
import types

import h5py
import numpy as np
import pandas as pd
import pytest
from log_helpers import assert_same_episodes, collect_rollouts, concatenate_steps, create_box, get_lengths

import whyrl
from whyrl.io.readers import is_log, registry
from whyrl.io.readers.records import create_batch

ROLLOUTS = collect_rollouts(create_box(3), create_box(2))


@pytest.mark.parametrize("storage", ["list", "jsonl", "hdf5", "parquet", 2, 4, 5])
def test_each_record_is_one_episode_whatever_its_terminal_flag(tmp_path, storage):
    source = records = [concatenate_steps([rollout]) for rollout in ROLLOUTS]
    for record in records:
        del record["timeouts"]
    lists = [{name: array.tolist() for name, array in record.items()} for record in records]
    if storage == "jsonl":
        (source := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lists)))
    elif storage == "parquet":
        pd.DataFrame(lists).to_parquet(source := tmp_path / "log.parquet")
    elif storage == "hdf5":
        with h5py.File(source := tmp_path / "log.hdf5", "w") as file:
            for index, record in enumerate(records):
                file.create_group(f"episode_{index}").update(record)
    elif storage != "list":
        (source := tmp_path / "log.pkl").write_bytes(pickle.dumps(records, protocol=storage))
        assert is_log(source)
    assert_same_episodes(whyrl.read_episodes(source), ROLLOUTS, finals=False)


@pytest.mark.parametrize("layout", ["flat", "nested", "iterators"])
def test_the_last_rlds_step_is_the_final_observation(layout):
    episodes = []
    for rollout in ROLLOUTS:
        is_last = np.append(rollout.is_last & False, True)
        steps = {"observation": rollout.observations, "is_first": is_last[::-1], "is_last": is_last}
        steps["is_terminal"] = is_last & rollout.terminated
        steps["action"] = np.concatenate([rollout.actions, rollout.actions[:1] * 0])
        steps["reward"] = np.append(rollout.rewards, 0)
        episodes.append(steps)
    sources = {
        "flat": {name: np.concatenate([steps[name] for steps in episodes]) for name in episodes[0]},
        "nested": [{"steps": steps} for steps in episodes],
        "iterators": [
            {"steps": iter([dict(zip(steps, row, strict=True)) for row in zip(*steps.values(), strict=True)])}
            for steps in episodes
        ],
    }
    assert_same_episodes(whyrl.read_episodes(sources[layout]), ROLLOUTS)
    assert get_lengths(sources["flat"], {"done": "is_last"})[0] == len(ROLLOUTS[0].rewards) + 1


def test_d4rl_without_timeouts_asks_for_the_time_limit(tmp_path):
    with h5py.File(path := tmp_path / "log.hdf5", "w") as file:
        file.update(observations=np.ones((2300, 2)), actions=np.ones((2300, 1)), rewards=np.ones(2300))
        file["terminals"] = np.arange(2300) == 1299
    with pytest.raises(whyrl.InputError, match="no timeouts array"):
        whyrl.read_episodes(path)
    episodes = whyrl.read_episodes(path, split=1000)
    assert [(episode.length, episode.terminated) for episode in episodes] == [
        (1000, False),
        (300, True),
        (1000, False),
    ]


def test_lerobot_2_has_a_file_for_each_episode_and_a_done_flag_that_may_stay_set(tmp_path):
    (tmp_path / "meta").mkdir()
    (tmp_path / "data/chunk-000").mkdir(parents=True)
    (tmp_path / "meta/info.json").write_text(json.dumps({"codebase_version": "v2.1", "total_episodes": 8}))
    for index, rollout in enumerate(ROLLOUTS):
        frames = np.arange(len(rollout.rewards))
        columns = {"observation.state": list(rollout.observations[:-1]), "action": list(rollout.actions)}
        columns |= {"next.reward": rollout.rewards, "next.done": frames >= len(frames) - 2}
        frame = pd.DataFrame(columns).assign(episode_index=index, frame_index=frames)
        frame.to_parquet(tmp_path / f"data/chunk-000/episode_{index:06}.parquet")
    for source in (tmp_path, tmp_path / "data", tmp_path / "data/chunk-000"):
        assert_same_episodes(whyrl.read_episodes(source), ROLLOUTS, finals=False, endings=False)
    with pytest.raises(whyrl.InputError, match="LeRobot's format determines the episodes"):
        whyrl.read_episodes(tmp_path, split=2)


def test_lerobot_evaluation_pads_each_episode_with_a_copy_of_its_last_frame():
    frames = []
    for index, rollout in enumerate(ROLLOUTS):
        rows = np.append(np.arange(len(rollout.rewards)), len(rollout.rewards) - 1)
        columns = {"observation.state": list(rollout.observations), "action": list(rollout.actions[rows])}
        columns |= {"next.reward": rollout.rewards[rows], "next.done": rollout.is_last[rows]}
        frames.append(pd.DataFrame(columns).assign(episode_index=index, frame_index=rows))
    assert_same_episodes(whyrl.read_episodes(pd.concat(frames)), ROLLOUTS, endings=False)


def test_lerobot_with_only_videos_names_them(tmp_path):
    (tmp_path / "meta").mkdir()
    (tmp_path / "data").mkdir()
    features = {"observation.images.top": {"dtype": "video", "shape": [8, 8, 3]}}
    (tmp_path / "meta/info.json").write_text(json.dumps({"codebase_version": "v2.1", "features": features}))
    frame = pd.DataFrame({"action": [0.5, 1.5], "episode_index": 0, "frame_index": [0, 1]})
    frame.to_parquet(tmp_path / "data/episode_000000.parquet")
    with pytest.raises(whyrl.InputError, match=r"observation\.images\.top, and videos are not decoded"):
        whyrl.read_episodes(tmp_path)


def test_a_new_reader_is_one_module_and_one_registration(tmp_path, monkeypatch):
    def read_batches(path, options):
        yield create_batch(json.loads(path.read_text()), f"{path}, index")

    monkeypatch.setitem(
        sys.modules, "whyrl.io.readers.trace", types.SimpleNamespace(read_batches=read_batches)
    )
    monkeypatch.setitem(registry.READERS, "trace", registry.Reader((".trace",)))
    path = tmp_path / "run.trace"
    path.write_text(json.dumps({name: array.tolist() for name, array in concatenate_steps(ROLLOUTS).items()}))
    assert is_log(path)
    assert_same_episodes(whyrl.read_episodes(path), ROLLOUTS, finals=False)


WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["h5py", "minari", "torch"]))  # importing these now fails
import whyrl

for name in ["log.csv", "log.jsonl", "log.parquet", "log.npz"]:
    episodes = whyrl.read_episodes(name)
    whyrl.write_episodes(episodes, "episodes.parquet")
    print(whyrl.read_episodes("episodes.parquet").returns.tolist())
for function, *arguments in [
    (whyrl.read_episodes, "log.h5"),
    (whyrl.read_episodes, "data-v0"),
    (whyrl.write_episodes, episodes, "export-v0", "minari"),
]:
    try:
        function(*arguments)
    except whyrl.InputError as error:
        print(error)
"""


def test_only_hdf5_and_minari_need_an_extra(tmp_path):
    columns = {"episode": [0, 0, 1], "obs": [0.5, 1.5, 2.5], "action": [0, 1, 0], "reward": [1, 2, 4]}
    frame = pd.DataFrame(columns)
    frame.to_csv(tmp_path / "log.csv")
    frame.to_json(tmp_path / "log.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "log.parquet")
    np.savez(tmp_path / "log.npz", **columns)
    (tmp_path / "data-v0").mkdir()
    for name in ("log.h5", "data-v0/main_data.hdf5"):
        h5py.File(tmp_path / name, "w").close()
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_EXTRAS], cwd=tmp_path, text=True)
    *returns, hdf5_error, minari_error, export_error = output.splitlines()
    assert returns == ["[3.0, 4.0]"] * 4
    assert "[logs]" in hdf5_error
    assert "[logs]" in minari_error
    assert "[minari]" in export_error


def test_imitation_episodes_at_the_time_limit_are_not_terminated(samples):
    episodes = whyrl.read_episodes(samples / "logs/imitation_cartpole.npz")
    assert [episode.terminated for episode in episodes] == [episode.length < 500 for episode in episodes]


def write_keras_weights(path):
    with h5py.File(path, "w") as file:
        file["layers/dense/vars/0"] = np.zeros((4, 2))
        file.create_group("vars")


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
UNREADABLE_FILES = {
    "steps.parquet": (lambda path: path.write_bytes(POINTER), "Git LFS pointer"),
    "steps.csv": (lambda path: path.write_bytes(POINTER), "Git LFS pointer"),
    "steps.xlsx": (lambda path: path.write_bytes(b"PK\3\4"), "workbook"),
    "steps.pkl": (pd.DataFrame({"obs": [1], "action": [0]}).to_pickle, "pickle that holds pandas"),
    "model.weights.h5": (write_keras_weights, "Keras weights"),
    "run.parquet": (pd.DataFrame({"item": [b"\x8f\xa3id_"]}).to_parquet, "msgpack"),
    "train.tfrecord-00000-of-00001": (lambda path: path.write_bytes(b"\1"), "TFRecord"),
}


@pytest.mark.parametrize("name", UNREADABLE_FILES)
def test_a_refusal_names_the_true_cause(tmp_path, name):
    write_file, cause = UNREADABLE_FILES[name]
    write_file(tmp_path / name)
    with pytest.raises(whyrl.InputError, match=cause):
        whyrl.read_episodes(tmp_path / name)
    with pytest.raises(whyrl.InputError, match=cause):  # as the command line does
        assert is_log(tmp_path / name)
        whyrl.read_episodes(tmp_path / name)


def test_a_pickle_never_runs_and_an_agent_is_not_a_log(tmp_path):
    class CreatesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    (path := tmp_path / "log.pkl").write_bytes(pickle.dumps({"obs": CreatesFile(), "actions": [0]}))
    with pytest.raises(whyrl.InputError, match="would run code"):
        whyrl.read_episodes(path)
    assert not (tmp_path / "created").exists()
    path.write_bytes(pickle.dumps({"state_dict": {}, "action_space": 2, "obs_rms": np.zeros(3)}))
    assert not is_log(path)
