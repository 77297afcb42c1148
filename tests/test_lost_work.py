"""No run loses its result, another run's result, or a credential."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from io import BytesIO

import faulty_envs
import numpy as np
import pytest
from cause_envs import LENGTH
from PIL import Image

import whyrl
from whyrl.core.redaction import format_arguments
from whyrl.io.output_directory import claim_output_directory

AGENT = "faulty_envs:select_zero"
FAST_OPTIONS = ("--seeds", 0, "--budget", 30, "--no-risk", "--workers", 1)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


@linux_only
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("exit", "raised SystemExit: 0"),
        ("hard_exit", "ended the process with status 0"),
        ("segfault", "crashed (Segmentation fault)"),
        ("hang", "hung for 2 s"),
    ],
)
def test_a_fault_in_the_main_process_exits_with_2_and_names_the_seed(run, fault, message):
    options = ("--env", "faulty_envs:FaultEnv", "--env-arg", f"fault={fault}", "--hang-timeout", 2)
    error = run("compare", AGENT, AGENT, *options, "--seeds", "0-9", "--workers", 1, status=2).stderr
    assert f"{message} at step 3 of seed 5" in error


def test_an_episode_longer_than_the_hang_timeout_has_not_hung(run):
    options = ("--env", "faulty_envs:SlowStepEnv", "--seeds", 0, "--hang-timeout", 2)
    result = json.loads(run("record", AGENT, *options, "-o", "log", "--json").stdout)
    assert [episode["length"] for episode in result["episodes"]] == [LENGTH]


def test_sys_exit_in_a_worker_names_the_seed():
    with pytest.raises(whyrl.InputError, match="SystemExit: 0 at step 3 of seed 5"):
        whyrl.record(AGENT, faulty_envs.FaultEnv, range(9), env_args={"fault": "exit"}, workers=2)


@linux_only
@pytest.mark.parametrize("abort_in", [None, "render", "__init__"])
def test_results_are_saved_before_rendering_and_survive_a_renderer_crash(run, tmp_path, abort_in):
    options = ("--env", "faulty_envs:RenderingEnv", "--env-arg", f"abort_in={abort_in}")
    run("explain", AGENT, *options, *FAST_OPTIONS, "-o", "out")
    assert (tmp_path / "saved_first").exists() == (abort_in != "__init__")
    (exhibit,) = whyrl.load_result(tmp_path / "out").to_document().sections[0].exhibits
    assert bool(exhibit["tracks"][0]["takes"][0]["frames"]) == (abort_in is None)


def test_two_runs_at_once_get_separate_directories(run, tmp_path):
    def explain_seed(seed):
        options = ("--env", "faulty_envs:WaitingEnv", "--env-arg", "process_count=2")
        return run("explain", AGENT, *options, *FAST_OPTIONS, "--seeds", seed)

    with ThreadPoolExecutor() as executor:
        list(executor.map(explain_seed, (1, 2)))
    results = [json.loads(path.read_text()) for path in tmp_path.glob("whyrl-results/*/results.json")]
    assert sorted(result["episodes"][0]["seed"] for result in results) == [1, 2]


def test_an_output_directory_is_locked_only_while_it_is_in_use(tmp_path):
    directory = tmp_path / "new/out"
    with (
        claim_output_directory(directory, "agent", ()),
        pytest.raises(whyrl.InputError, match="Another run"),
        claim_output_directory(directory, "agent", ()),
    ):
        pass
    assert list(tmp_path.iterdir()) == []


@linux_only
@pytest.mark.parametrize("command", ["explain", "record"])
def test_a_read_only_output_is_rejected_before_any_episode(invoke, tmp_path, command):
    options = ("--env", "faulty_envs:WaitingEnv", "--env-arg", "process_count=1")
    # Root can write to any ordinary directory.
    assert "Cannot write" in invoke(command, AGENT, *options, "-o", "/proc/sys/out", status=2).stderr
    assert list(tmp_path.glob("started-*")) == []


def test_credentials_reach_no_output(invoke, tmp_path):
    options = ["--env", "faulty_envs:CredentialEnv", "--env-arg", "api_key=0x5ec4e7"]
    options += ["--env-arg=url=redis://robot:hunter2@sim.example/0", "--reset-option", "token=opensesame"]
    outputs = [
        invoke("record", AGENT, *options, "--seeds", 0, "-o", "log.parquet"),
        invoke("explain", AGENT, *options, *FAST_OPTIONS, "-o", "out", "--json"),
        invoke("check", AGENT, *options, "--env-arg", "raises=True", status=2),
    ]
    episodes = whyrl.read_episodes(tmp_path / "log.parquet")
    texts = [output.stdout + output.stderr for output in outputs]
    texts += [repr((episodes.origin, episodes[0].info))]
    texts += [(tmp_path / "out" / name).read_text() for name in ("report.html", "results.json")]
    for text in texts:
        assert "redis://robot:[redacted]@sim.example/0" in text
        assert not any(secret in text for secret in ("hunter2", "0x5ec4e7", str(0x5EC4E7), "opensesame"))


def test_credentials_that_an_earlier_release_stored_are_redacted_on_reading(tmp_path):
    episodes = whyrl.record(AGENT, faulty_envs.MissedBrakeEnv, 0)
    origin = {**episodes.origin, "env_args": {"password": "'hunter2'", "wind": "3"}}
    whyrl.write_episodes(replace(episodes, origin=origin), tmp_path / "log")
    assert whyrl.read_episodes(tmp_path / "log").origin["env_args"] == {"password": "[redacted]", "wind": "3"}


@pytest.mark.parametrize(
    "arguments",
    [
        {"API_KEY": "hunter2"},
        {"accessToken": "hunter2"},
        {"aws_secret_access_key": "hunter2"},
        {"db_pass": "hunter2"},
        {"auth": ("robot", "hunter2")},
        {"config": {"server": {"password": "it's hunter2"}, "rate": 3}},
        {"headers": {"X-Api-Key": "hunter2"}},
        {"headers": [("Authorization", "Bearer hunter2")]},
        {"url": "https://sim.example/run?id=3&token=hunter2"},
        {"url": "postgres://robot:p@ss/hunter2@sim.example:5432/db"},
        {"dsn": "host=sim.example password=hunter2 port=5432"},
    ],
)
def test_credentials_are_recognized(arguments):
    assert "hunter2" not in str(format_arguments(arguments))


def test_ordinary_arguments_are_not_redacted():
    arguments = {"max_tokens": 100, "obs_key": "state", "key_color": "red", "use_auth": True, "monkey": 1}
    arguments |= {"url": "http://sim.example:8000/a", "config": {"keys": 3, "compass": 2, "bypass": 1}}
    assert format_arguments(arguments) == {name: repr(value) for name, value in arguments.items()}


def test_rendering_leaves_the_callers_environment_variables_unchanged():
    pytest.importorskip("highway_env")
    expected_variables = dict(os.environ)
    agent = whyrl.load_agent(lambda observation: 1)
    with whyrl.Simulator(agent, "highway-fast-v0", max_steps=2, workers=1) as simulator:
        frames = simulator.render_episode(simulator.record(0)[0], [1])
    assert np.asarray(Image.open(BytesIO(frames[1]))).std() > 10
    assert dict(os.environ) == expected_variables
