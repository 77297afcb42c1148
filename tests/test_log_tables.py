"""Plain tables: each gives the right episodes, or an error that names the option that resolves it."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from log_helpers import get_lengths, get_report

import whyrl


def create_frame(lengths=(3, 4)):
    steps = np.concatenate([np.arange(length) for length in lengths])
    ids = np.repeat(np.arange(len(lengths)), lengths)
    return pd.DataFrame({"episode": ids, "obs_0": steps + ids / 8 + 0.5, "action": steps, "reward": 1.0})


@pytest.fixture
def read_csv(tmp_path):
    def read_text(text, **options):
        (tmp_path / "steps.csv").write_text(text)
        return whyrl.read_episodes(tmp_path / "steps.csv", **options)

    return read_text


@pytest.mark.parametrize("evidence", ["run", "seed", "step", "done", "next_obs_0", "files"])
def test_ids_that_restart_are_separate_episodes(tmp_path, evidence):
    frame = pd.concat([create_frame()] * 2, ignore_index=True)
    runs = np.repeat([1, 2], 7)
    is_last = frame.action == frame.episode + 2
    columns = {
        "run": runs,
        "seed": runs,
        "step": frame.action,
        "done": is_last,
        "next_obs_0": frame.obs_0 + 1,
    }
    source = tmp_path if evidence == "files" else frame.assign(**{evidence: columns[evidence]})
    for name in ("worker_a.csv", "worker_b.csv"):
        create_frame().to_csv(tmp_path / name, index=False)
    assert get_lengths(source) == [3, 4, 3, 4]


def test_an_id_that_returns_without_evidence_is_named():
    frame = pd.concat([create_frame()] * 2, ignore_index=True)
    with pytest.raises(whyrl.InputError, match=r"episode returns to 0.*`row_order="):
        whyrl.read_episodes(frame)
    assert get_lengths(frame, row_order="oldest-first") == [3, 4, 3, 4]
    assert get_lengths(frame, row_order="interleaved") == [6, 8]
    assert get_lengths(create_frame().sort_values("action", kind="stable")) == [3, 4]


@pytest.mark.parametrize("evidence", ["step", "timestamp", "date", "done", "next_obs_0"])
@pytest.mark.parametrize("direction", [1, -1])
def test_rows_are_read_oldest_first(evidence, direction):
    frame = create_frame()
    columns = {
        "step": frame.action,
        "timestamp": 100 + frame.index,
        "date": pd.date_range("2024-01-30", periods=7).astype(str),
        "done": frame.action == frame.episode + 2,
        "next_obs_0": frame.obs_0 + 1,
    }
    episodes = whyrl.read_episodes(frame.assign(**{evidence: columns[evidence]})[::direction])
    assert [episode.actions.tolist() for episode in episodes] == [[0, 1, 2], [0, 1, 2, 3]]
    assert ("newest first" in get_report(episodes)) == (direction == -1)


def test_a_reversed_table_without_evidence_is_named(invoke, tmp_path):
    create_frame()[::-1].to_csv(path := tmp_path / "steps.csv", index=False)
    with pytest.raises(whyrl.InputError, match="episode counts down"):
        whyrl.read_episodes(path)
    assert whyrl.read_episodes(path, row_order="newest-first")[0].actions.tolist() == [0, 1, 2]
    assert "newest first" in invoke("check", path, "--row-order", "newest-first").stdout


def test_derived_columns_are_not_entries_and_are_reported():
    episodes = whyrl.read_episodes(create_frame().assign(obs_1=0.5, state_value=9.5, action_prob=0.5))
    assert (episodes.observation.names, episodes.action.shape) == (("obs_0", "obs_1"), ())
    assert "state_value, action_prob" in get_report(episodes)
    with pytest.raises(whyrl.InputError, match="could be obs_0 or state_speed"):
        whyrl.read_episodes(create_frame().assign(state_speed=9.5))


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1,250", "0.5"], {}, [1250, 0.5]),
        (["1,250", "0,5"], {}, [1.25, 0.5]),
        (["1.250,5", "1.250"], {}, [1250.5, 1250]),
        (["1,250,000", "1,250"], {}, [1_250_000, 1250]),
        (["1 250", "10"], {}, [1250, 10]),
        (["1,250", "10"], {"decimal": "point"}, [1250, 10]),
        (["1,250", "10"], {"decimal": "comma"}, [1.25, 10]),
        (["1,250", "10"], {}, None),
        (["1,5", "2.5"], {}, None),
    ],
)
def test_a_separator_in_a_number_is_read_by_evidence(read_csv, cells, options, expected):
    text = "episode,obs,action,reward\n" + "".join(f'0,1,0,"{cell}"\n' for cell in cells)
    if expected:
        assert read_csv(text, **options)[0].rewards.tolist() == expected
    else:
        with pytest.raises(whyrl.InputError, match="`decimal='point'` or `decimal='comma'`"):
            read_csv(text)


@pytest.mark.parametrize("name", ["success", "Success", "IS_SUCCESS", "info.success"])
@pytest.mark.parametrize("words", [("Y", "N"), ("pass", "FAIL"), ("TRUE", "false"), ("1", "0")])
def test_success_defines_failure_in_any_spelling(read_csv, name, words):
    episodes = read_csv(f"episode,obs,action,{name}\n0,1,0,\n0,2,0,{words[0]}\n1,1,0,{words[1]}\n")
    assert [eval(episodes.failure, {"info": episode.info}) for episode in episodes] == [False, True]


def test_an_unknown_success_value_is_refused(read_csv):
    text = "episode,obs,action,success\n0,1,0,partly\n"
    with pytest.raises(whyrl.InputError, match="row 2: success is 'partly'"):
        read_csv(text)
    assert read_csv(text, columns={"success": "none"}).failure is None


@pytest.mark.parametrize("spelling", ["Left", "LEFT", "left.", "\N{FULLWIDTH LATIN SMALL LETTER L}eft"])
def test_spellings_of_one_word_are_one_action(read_csv, spelling):
    episodes = read_csv(f"episode,obs,action\n0,1,{spelling}\n0,2,right\n0,3,left\n")
    assert episodes.action.labels == ("left", "right")
    assert episodes[0].actions.tolist() == [0, 1, 0]
    assert repr(spelling) in get_report(episodes)


def test_case_distinguishes_single_letters_and_codes(read_csv):
    episodes = read_csv("episode,obs,action\n0,1,k\n0,2,K\n0,3,Bxc3\n0,4,bxc3\n")
    assert episodes.action.labels == ("Bxc3", "K", "bxc3", "k")


def test_a_row_of_totals_is_not_a_step(read_csv):
    with pytest.raises(whyrl.InputError, match="row 4 starts with 'Total'"):
        read_csv("date,obs,action,reward,done\n2025-03-10,1,0,1,0\n2025-03-11,2,1,1,1\nTotal,3,1,2,\n")


def test_large_integers_keep_their_digits(read_csv):
    episodes = read_csv(f"episode,seed,obs,action\n0,{2**64 - 1},16777217,16777219\n1,,16777216,0\n")
    assert [episode.seed for episode in episodes] == [2**64 - 1, None]
    assert (episodes[0].states.item(), episodes[0].actions.item()) == (16777217, 16777219)
    assert whyrl.read_episodes(create_frame())[0].observations.dtype == np.float32
    with pytest.raises(whyrl.InputError, match="lost its last digits"):
        whyrl.read_episodes(create_frame().assign(seed=1e18))


@given(st.lists(st.integers(3, 9), min_size=2, max_size=8))
def test_episodes_are_split_where_the_next_observation_stops_matching(lengths):
    frame = create_frame(lengths).drop(columns="episode")
    assert get_lengths(frame.assign(next_obs_0=frame.obs_0 + 1)) == lengths


def test_shuffled_transitions_are_refused():
    frame = create_frame([30, 30]).drop(columns="episode")
    with pytest.raises(whyrl.InputError, match="shuffled"):
        whyrl.read_episodes(frame.assign(next_obs_0=frame.obs_0 + 1).sample(frac=1, random_state=0))


def test_a_continuing_run_is_cut_by_length_or_period(invoke, tmp_path):
    frame = create_frame([15]).drop(columns="episode")
    frame["timestamp"] = pd.date_range("2024-01-01 09:36", periods=15, freq="288min")
    frame.to_csv(path := tmp_path / "steps.csv", index=False)
    message = invoke("check", path, status=2).stderr
    assert "--column episode=NAME" in message
    assert "--split 500 or --split 1d" in message
    assert "each multiple of 1d" in invoke("check", path, "--split", "1d").stdout
    assert get_lengths(path, split="1d") == [3, 5, 5, 2]
    first, second, _ = whyrl.read_episodes(path, split=6)
    assert (first.length, first.truncated, first.terminated) == (6, True, False)
    assert first.observations[-1] == second.observations[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": 2}, "`split=2` does not apply"),
        ({"split": "0"}, "positive step count"),
        ({"decimal": "comma"}, "`decimal='comma'` does not apply"),
        ({"row_order": "interleaved"}, "`row_order='interleaved'` does not apply"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(options, message):
    with pytest.raises(whyrl.InputError, match=message):
        whyrl.read_episodes(create_frame(), **options)
