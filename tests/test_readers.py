"""One set of CartPole episodes in every log format, and tables that must be refused."""

import base64
import json
import pickle
import zipfile

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import toys
from hypothesis import given
from hypothesis import strategies as st

import whyrl

FEATURES = [f"obs_{i}" for i in range(4)]


def select_noisy_action(observation):
    return int(observation[2] + np.random.normal(0, 0.1) > 0)


@pytest.fixture(scope="module")
def episodes():
    return whyrl.record(select_noisy_action, "CartPole-v1", range(12), max_steps=45)


def create_columns(episodes):
    def concatenate_arrays(get_array):
        return np.concatenate([get_array(episode) for episode in episodes])

    return {
        "episode": concatenate_arrays(lambda episode: np.full(episode.length, episode.id)),
        "step": concatenate_arrays(lambda episode: np.arange(episode.length)),
        "obs": concatenate_arrays(lambda episode: episode.observations[:-1]),
        "next_obs": concatenate_arrays(lambda episode: episode.observations[1:]),
        "action": concatenate_arrays(lambda episode: episode.actions),
        "reward": concatenate_arrays(lambda episode: episode.rewards),
        "terminated": concatenate_arrays(
            lambda episode: (np.arange(episode.length) == episode.length - 1) & episode.terminated
        ),
        "truncated": concatenate_arrays(
            lambda episode: (np.arange(episode.length) == episode.length - 1) & ~np.bool_(episode.terminated)
        ),
    }


def create_frame(episodes):
    columns = create_columns(episodes)
    columns.pop("next_obs")
    return pd.DataFrame(dict(zip(FEATURES, columns.pop("obs").T, strict=True)) | columns)


def assert_equal_episodes(actual, episodes, endings=True):
    assert len(actual) == len(episodes)
    for episode, expected in zip(actual, episodes, strict=True):
        assert np.array_equal(episode.states, expected.states)
        assert np.array_equal(episode.actions, expected.actions)
        assert np.array_equal(episode.rewards, expected.rewards)
        assert not endings or episode.terminated == expected.terminated
        assert not actual.origin["final_observations"] or np.array_equal(
            episode.observations, expected.observations
        )


def write_d4rl(episodes, path):
    columns = create_columns(episodes)
    names = {
        "observations": "obs",
        "actions": "action",
        "rewards": "reward",
        "terminals": "terminated",
        "timeouts": "truncated",
    }
    with h5py.File(path, "w") as file:
        for name, column in names.items():
            file[name] = columns[column]
        file["metadata/algorithm"], file["infos/qpos"] = "SAC", columns["obs"]


def write_imitation(episodes, path):
    columns = create_columns(episodes)
    lengths = [episode.length for episode in episodes]
    np.savez(
        path,
        obs=np.concatenate([episode.observations for episode in episodes]),
        acts=columns["action"],
        rews=columns["reward"],
        indices=np.cumsum(lengths)[:-1],
        terminal=[episode.terminated for episode in episodes],
        infos=np.array([{}] * sum(lengths)),
    )


def write_stable_baselines(episodes, path):
    columns = create_columns(episodes)
    starts = columns["step"] == 0
    np.savez(
        path,
        obs=columns["obs"],
        actions=columns["action"][:, None],
        rewards=columns["reward"],
        episode_starts=starts,
        episode_returns=episodes.returns,
    )


def pack_array(array):
    return base64.b64encode(pa.compress(pickle.dumps(array), "lz4", asbytes=True)).decode()


def write_rllib(episodes, path):
    """Shards that split episodes, with packed observations."""
    columns = create_columns(episodes)
    names = {"eps_id": "episode", "t": "step", "actions": "action", "rewards": "reward"}
    names |= {"terminateds": "terminated", "truncateds": "truncated"}
    path.mkdir()
    for shard, rows in enumerate(np.array_split(np.arange(len(columns["step"])), 11)):
        batch = {
            "type": "SampleBatch",
            "obs": pack_array(columns["obs"][rows]),
            "new_obs": pack_array(columns["next_obs"][rows]),
        }
        batch |= {name: columns[column][rows].tolist() for name, column in names.items()}
        (path / f"output-{shard}.json").write_text(json.dumps(batch) + "\n")


def create_vector_frame(episodes):
    return pd.DataFrame({name: column.tolist() for name, column in create_columns(episodes).items()})


def write_episode_lines(episodes, path):
    lines = (
        {
            "observations": episode.observations.tolist(),
            "actions": episode.actions.tolist(),
            "rewards": episode.rewards.tolist(),
            "terminated": episode.terminated,
        }
        for episode in episodes
    )
    path.write_text("\n".join(map(json.dumps, lines)))


WRITERS = {
    "steps.csv": lambda episodes, path: create_frame(episodes).to_csv(path),
    "steps.csv.gz": lambda episodes, path: create_frame(episodes).to_csv(path, index=False),
    "shuffled.tsv": lambda episodes, path: (
        create_frame(episodes).sample(frac=1, random_state=0).to_csv(path, sep="\t", index=False)
    ),
    "interleaved.csv": lambda episodes, path: (
        create_frame(episodes).sort_values("step").to_csv(path, index=False)
    ),
    "flags.csv": lambda episodes, path: (
        create_frame(episodes).drop(columns=["episode", "step"]).to_csv(path, index=False)
    ),
    "restarts.csv": lambda episodes, path: (
        create_frame(episodes).drop(columns=["episode", "terminated", "truncated"]).to_csv(path)
    ),
    "cells.csv": lambda episodes, path: create_vector_frame(episodes).to_csv(path, index=False),
    "german.CSV": lambda episodes, path: create_frame(episodes).to_csv(
        path, sep=";", decimal=",", index=False, encoding="utf-8-sig"
    ),
    "titled.csv": lambda episodes, path: path.write_text(
        "Run 7, as exported\n\n"
        + create_frame(episodes).to_csv(index=False).upper().replace("\n", "\r\n\r\n")
    ),
    "steps.parquet": lambda episodes, path: create_vector_frame(episodes).to_parquet(path),
    "steps.jsonl": lambda episodes, path: path.write_text(
        "\n".join(map(json.dumps, create_vector_frame(episodes).to_dict("records")))
    ),
    "episodes.jsonl": write_episode_lines,
    "d4rl.hdf5": write_d4rl,
    "imitation.npz": write_imitation,
    "expert.npz": write_stable_baselines,
    "rllib": write_rllib,
    "cartpole-v0": lambda episodes, path: whyrl.write_episodes(episodes, path, "minari"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_episodes(episodes, tmp_path, name):
    WRITERS[name](episodes, tmp_path / name)
    assert_equal_episodes(
        whyrl.read_episodes(tmp_path / name), episodes, endings=name not in ("expert.npz", "restarts.csv")
    )


def test_every_format_gives_the_same_explanation(episodes, tmp_path):
    sources = [episodes]
    for name in ("german.CSV", "imitation.npz"):
        WRITERS[name](episodes, tmp_path / name)
        sources.append(whyrl.read_episodes(tmp_path / name))
    first, *others = (
        [finding.explanation.importance.tolist() for finding in whyrl.explain(item, risk=False).findings]
        for item in sources
    )
    assert others == [first, first]


def test_python_objects_are_read(episodes):
    records = [
        {
            "observations": episode.observations,
            "actions": episode.actions,
            "rewards": episode.rewards,
            "terminated": episode.terminated,
        }
        for episode in episodes
    ]
    for source in (
        create_frame(episodes),
        create_columns(episodes),
        records,
        create_frame(episodes).to_dict("records"),
    ):
        assert_equal_episodes(whyrl.read_episodes(source), episodes)


def test_minari_itself_opens_an_export_and_whyrl_reads_what_minari_collects(episodes, tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    whyrl.write_episodes(episodes, tmp_path / "mine-v0", "minari")
    assert [len(item) for item in minari.load_dataset("mine-v0")] == [episode.length for episode in episodes]
    collector = minari.DataCollector(toys.gym.make("Blackjack-v1"), data_format="arrow")
    for seed in range(3):
        collector.reset(seed=seed)
        collector.step(0)
    with pytest.warns(UserWarning, match="is set to None|not provided"):
        collector.create_dataset("cards-v0")
    actual = whyrl.read_episodes(tmp_path / "cards-v0")
    expected = whyrl.record(toys.select_wait, "Blackjack-v1", range(3))
    assert_equal_episodes(actual, expected)
    assert [episode.seed for episode in actual] == [0, 1, 2]


@given(
    st.lists(st.integers(1, 6), min_size=2, max_size=6),
    st.integers(1, 12),
    st.sampled_from(",;\t"),
    st.integers(0, 99),
)
def test_any_shuffled_table_is_read_without_loss(tmp_path_factory, lengths, width, separator, seed):
    rng = np.random.default_rng(seed)
    path = tmp_path_factory.mktemp("table") / "steps.csv"
    states = rng.normal(size=(sum(lengths), width)).astype(np.float32)
    rewards = rng.normal(size=sum(lengths))
    frame = pd.DataFrame(states).add_prefix("state_").assign(action=states[:, 0] / 2, reward=rewards)
    frame = frame.assign(
        run=np.repeat([f"run{i}" for i in range(len(lengths))], lengths),
        t=np.concatenate([np.arange(n) for n in lengths]),
    )
    frame.sample(frac=1, random_state=seed).sample(frac=1, axis=1, random_state=seed).to_csv(
        path, sep=separator, decimal="," if separator == ";" else ".", index=False
    )
    actual = sorted(whyrl.read_episodes(path, {"episode": "run"}), key=lambda episode: episode.id)
    assert np.array_equal(np.concatenate([episode.states for episode in actual]), states)
    assert np.array_equal(np.concatenate([episode.rewards for episode in actual]), rewards)


def test_words_and_outcomes_are_kept(tmp_path):
    rows = [
        '1,0.5,left,0,"{}"',
        "1,0.7,right,1,\"{'is_success': True}\"",
        '2,0.1,left,0,"{""is_success"": false}"',
    ]
    (tmp_path / "steps.csv").write_text("\n".join(["Episode ID,height,Action,Reward,info", *rows]))
    actual = whyrl.read_episodes(tmp_path / "steps.csv")
    assert (actual.observation.names, actual.action.labels) == (("height",), ("left", "right"))
    assert [episode.info["is_success"] for episode in actual] == [True, False]
    assert "is_success" in actual.failure
    assert "That is a guess" in actual.origin["notes"][0]


HEADER = "episode,step,obs_0,obs_1,action,reward\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (HEADER, "has no steps"),
        (HEADER + "0,0,1,2,0,1\n0,1,1", "row 3 has 3 cells, and the header has 6"),
        (HEADER + "0,0,1,2,0,1\n\n0,1,1,nan,0,1\n", "row 4: obs_1 is empty, NaN or infinite"),
        (HEADER + "0,0,1,2,0,1\n0,1,1,2,0,\n", "row 3: reward is empty"),
        (HEADER + "0,0,1,2,0,1\n0,1,l,2,0,1\n0,2,1,2,0,1\n", "row 3: obs_0 is text"),
        (HEADER + "0,0,1,2,0,1\n0,1,1,2,0,1\n0,2,1,2,0,1\n0,4,1,2,0,1\n", "row 5: step goes from 2 to 4"),
        ('episode,obs,action\n0,"[1, 2]",0\n0,"[1]",0\n0,"[1, 2]",0\n', "row 3: obs is a vector of 1"),
        ("episode;obs;action\n0;1,5;0\n0;1.500;0\n", "may group thousands"),
        ("episode,obs,action\n0,12 kg,0\n0,13 kg,0\n", "row 2: obs is text .* no units"),
        ("episode,obs,action,reward\n0,1,0,(1.5)\n", "row 2: reward is text"),
        ("obs,action,reward\n1,0,1\n", "`columns={'episode': 'NAME'}`"),
        (
            "episode,obs,state,action\n0,1,2,0\n",
            "could be obs or state. Choose with `columns={'observation': 'NAME'}`",
        ),
        ("episode,obs,move\n0,1,2\n", "Name it with `columns={'action': 'NAME'}`"),
        ("episode,obs,action,done\n0,1,0,1\n0,1,0,0\n", "row 2: done is set, and the episode goes on"),
        ("#{}\nr,l,t\n1,2,3\n", "whyrl record"),
    ],
)
def test_a_bad_table_gets_its_cause_and_location(tmp_path, text, message):
    (tmp_path / "steps.csv").write_text(text)
    with pytest.raises(whyrl.InputError, match=message):
        whyrl.read_episodes(tmp_path / "steps.csv")


@pytest.mark.parametrize(
    "name", ["steps.parquet", "steps.jsonl", "d4rl.hdf5", "imitation.npz", "steps.csv.gz"]
)
def test_a_truncated_file_is_refused(episodes, tmp_path, name):
    WRITERS[name](episodes, path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(whyrl.InputError, match=r"truncated|cut short"):
        whyrl.read_episodes(path)


def test_sizes_past_the_limit_are_refused_before_unpacking(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("observations", (10**9, 8), "f", chunks=True)
    with zipfile.ZipFile(tmp_path / "huge.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("obs.npy", bytes(2000))
    monkeypatch.setattr("whyrl.io.readers.npz.MAX_BYTES", 1000)
    for name in ("huge.h5", "huge.npz"):
        with pytest.raises(whyrl.InputError, match="unpacks to"):
            whyrl.read_episodes(tmp_path / name)


def test_a_packed_pickle_is_never_run(tmp_path):
    class CreatesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "log.json").write_text(
        json.dumps({"obs": pack_array(CreatesFile()), "actions": [0], "rewards": [0], "dones": [1]})
    )
    with pytest.raises(whyrl.InputError):
        whyrl.read_episodes(tmp_path / "log.json")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "count", "steps"),
    [
        ("human_lunarlander.npz", 122, 22_231),
        ("imitation_cartpole.npz", 57, 26_964),
        ("coach_acrobot.csv", 30, 9_804),
        ("bonsai_cartpole_at_st.csv", 100, 5_000),
        ("rllib_cartpole_large.json", 21, 4_137),
    ],
)
def test_public_logs_give_their_known_episodes(samples, name, count, steps):
    actual = whyrl.read_episodes(samples / "logs" / name)
    assert (len(actual), sum(episode.length for episode in actual)) == (count, steps)


def test_the_human_landers_are_verified_one_by_one(invoke, samples):
    result = invoke("check", samples / "logs/human_lunarlander.npz", "--env", "LunarLander-v3", "--json")
    actual = json.loads(result.stdout)["episodes"]
    assert sum(episode["replays"] for episode in actual) == 115
