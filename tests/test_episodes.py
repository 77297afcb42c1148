"""The episode store, the files of released formats, and failure rules."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import toys
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import whyrl
from whyrl.core.episode import Ending, Origin
from whyrl.core.failure import FailureRule
from whyrl.core.spaces import SpaceSpec, create_encoder

SPACES = st.sampled_from(
    [
        spaces.Discrete(4, start=-1),
        spaces.Box(-np.inf, np.inf, (3,), np.float32),
        spaces.Box(-1, 1, (1,), np.float64),
        spaces.Box(0, 255, (2, 2, 3), np.uint8),
        spaces.MultiDiscrete([2, 5]),
        spaces.MultiBinary(3),
        spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(0, 1, (2,))),
    ]
)


@given(SPACES, SPACES, st.lists(st.integers(1, 6), min_size=1, max_size=4), st.booleans(), st.text())
def test_saved_episodes_are_loaded_unchanged(
    tmp_path_factory, observation_space, action_space, lengths, has_masks, text
):
    rng = np.random.default_rng(lengths)

    def sample_rows(space, count):
        space.seed(count)
        return np.array([create_encoder(space)(space.sample()) for _ in range(count)])

    items = tuple(
        whyrl.Episode(
            id=index,
            seed=2**63 - 1 - index,
            observations=sample_rows(observation_space, step_count + 1),
            actions=sample_rows(action_space, step_count),
            rewards=rng.normal(size=step_count),
            terminated=index % 2 == 0,
            truncated=index % 2 == 1,
            info={text: text},
            masks=rng.random((step_count, 3)) < 0.5 if has_masks else None,
        )
        for index, step_count in enumerate(lengths)
    )
    observation = SpaceSpec.create(observation_space)
    saved = whyrl.Episodes(items, observation, SpaceSpec.create(action_space), "terminated", {"agent": text})
    path = tmp_path_factory.mktemp("episodes") / "file"
    whyrl.write_episodes(saved, path)
    loaded = whyrl.read_episodes(path)
    assert (loaded.failure, loaded.origin) == (saved.failure, saved.origin)
    assert loaded.observation.to_json() == saved.observation.to_json()
    assert loaded.action.to_json() == saved.action.to_json()
    for expected, actual in zip(saved, loaded, strict=True):
        for name, value in vars(expected).items():
            assert np.array_equal(value, getattr(actual, name))
            assert np.asarray(value).dtype == np.asarray(getattr(actual, name)).dtype


def test_origin_declares_the_keys_of_recordings_and_logs():
    recorded = whyrl.record(toys.select_wait, toys.PlantedStepEnv, 1)
    logged = whyrl.read_episodes({"episode": [0, 0], "obs": [0.5, 1.5], "action": [0, 1]})
    for episodes in (recorded, logged):
        assert type(episodes.origin) is dict
        assert set() < episodes.origin.keys() <= Origin.__optional_keys__


def test_damaged_and_newer_files_are_refused(tmp_path):
    path = tmp_path / "episodes"
    whyrl.write_episodes(whyrl.record(toys.select_wait, toys.PlantedStepEnv, range(20)), path)
    table = pq.read_table(path)
    content = path.read_bytes()
    for damaged in (content[:-20], content[:2000] + bytes(8) + content[2008:]):
        path.write_bytes(damaged)
        with pytest.raises(whyrl.InputError, match="truncated, damaged"):
            whyrl.read_episodes(path)
    header = json.loads(table.schema.metadata[b"whyrl"]) | {"version": 2}
    pq.write_table(table.replace_schema_metadata({"whyrl": json.dumps(header)}), path)
    with pytest.raises(whyrl.InputError, match=r"version 2.*Upgrade"):
        whyrl.read_episodes(path)


def test_files_in_each_released_format_still_open():
    """Never rewrite the files in `stored`: they represent the files that users already have."""
    stored = Path(__file__).parent / "stored"
    episodes = whyrl.read_episodes(stored / "episodes-1.parquet")
    assert [(episode.seed, episode.length) for episode in episodes] == [(0, 40), (1, 40)]
    assert episodes.action.labels == toys.PlantedStepEnv.action_names
    assert np.array_equal(
        episodes[1].observations, whyrl.record(toys.select_wait, toys.PlantedStepEnv, 1)[0].observations
    )
    airs = whyrl.AIRS.load(stored / "airs-1.safetensors")
    expected = json.loads((stored / "airs-1.json").read_text())
    np.testing.assert_allclose(airs.predict(episodes), expected, rtol=1e-4)
    agent = whyrl.load_agent(stored / "network-1.safetensors", "CartPole-v1")
    assert agent.action_values(np.array([1, 2, 3, 4])).tolist() == [-7, 7]
    for form in ("refined", "paper"):
        bet = whyrl.BET.load(stored / f"bet-{form}-1.safetensors")
        assert bet.predict([[0, 0, 1, 1], [0, 0, -1, -1]]).tolist() == [1, 0]
        assert sum(bone.share for bone in bet.bones_) == pytest.approx(1)
        assert bet.risk([[0, 0, 1, 1]]) < 0.1


ENDING = Ending(-5.0, 30, True, False, -100.0, np.array([0.5, -2.0]), {"cause": "return fire"})
OBSERVATION_SPEC = SpaceSpec.create(spaces.Dict(x=spaces.Box(-9, 9, ()), y=spaces.Box(-9, 9, ())))


@pytest.mark.parametrize(
    ("rule", "failed"),
    [
        ("return < 0", True),
        (" length < 30 or truncated", False),
        ("terminated and final_reward == -100", True),
        ("abs(y) > 1 and 0 < obs[0] < 1", True),
        ("info['cause'] == 'return fire'", True),
        ("'fuel' in info and info['fuel'] < 1", False),
    ],
)
def test_failure_rules(rule, failed):
    assert FailureRule(rule, OBSERVATION_SPEC)(ENDING) is failed


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("retrun < 0", "unknown name 'retrun'"),
        ("return <", "not a valid expression"),
        ("return", "not true or false"),
        ("info['fuel'] < 1", "last info holds cause"),
        ("obs[5] > 0", "cannot be evaluated"),
        ("open('file')", "unknown name 'open'"),
        ("obs.__class__", "may use only"),
        ("[x for x in obs]", "may use only"),
        ("9 ** 9 ** 9 > 0", "cannot be evaluated"),
        ("1 + " * 400 + "1", "longer than 1000"),
    ],
)
def test_bad_failure_rules_are_refused(rule, message):
    with pytest.raises(whyrl.InputError, match=message):
        FailureRule(rule, OBSERVATION_SPEC)(ENDING)


def test_a_stored_patch_and_result_still_open():
    stored = Path(__file__).parent / "stored"
    agent = whyrl.load_agent(stored / "patch-1.safetensors", "CartPole-v1")
    assert [agent.act(np.array(state))[0] for state in ([1, 2, 3, 4], [1, 2, 0.1, 4])] == [0, 1]
    result = whyrl.load_result(stored / "results-1")  # its HTML file is reduced to the embedded data
    assert result.to_frame()["critical.start"].tolist() == [toys.PlantedStepEnv.get_critical_step(0)]
    assert "What would have worked" in str(result)
    assert len(result.figures()) == 1
    assert "What would have worked" in result.to_html()
    result = whyrl.load_result(stored / "results-2")
    assert result.to_frame()["cause_window.start"].tolist() == [toys.PlantedStepEnv.get_critical_step(0)]
    assert "failed by a mistake" in str(result)
    assert result.figures()[0].axes[0].get_ylabel() == "failure\nprobability"
