"""Interrupted commands resume, stale results are never used, and failed workers are retried."""

import hashlib
import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import toys
from conftest import TESTS

import whyrl
from whyrl.core.branch import Branch
from whyrl.core.episode import Window
from whyrl.core.intervention import FixedActions
from whyrl.evaluation.checkpoints import Checkpoints
from whyrl.runners.cache import RolloutCache

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
ENV_OPTIONS = "--env toys:SlowEnv --env-arg marker=resets"
EXPLAIN_COMMAND = (
    f"explain toys:select_wait {ENV_OPTIONS} --seeds 0-4 --budget 400 --no-risk --workers 2 --json"
)
# A shell's background job ignores SIGINT until it is given a handler.
MAIN_SCRIPT = """
import signal, whyrl.__main__, whyrl.runners.cache
signal.signal(signal.SIGINT, signal.default_int_handler)
whyrl.runners.cache.WRITE_DELAY_SECONDS = 0
whyrl.__main__.main()
"""


def is_running(pid):
    status_path = Path(f"/proc/{pid}/stat")
    return status_path.exists() and status_path.read_text().split()[2] != "Z"


def read_reset_pids(directory):
    """Return the id of the process that ran each reset of `toys.SlowEnv`."""
    path = directory / "resets.log"
    return path.read_text().split() if path.exists() else []


def read_files(directory):
    return {path: path.read_bytes() for path in directory.iterdir()}


def start_command(directory, command):
    python_path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-c", MAIN_SCRIPT, *command.split()],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": python_path},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )


def run_command(directory, command):
    with start_command(directory, command) as process:
        return json.loads(process.stdout.read())


def interrupt_command(directory, command, reset_count, signal_number):
    """Send the signal after `reset_count` more resets, require the workers to exit, and return the status."""
    target_count = len(read_reset_pids(directory)) + reset_count
    with start_command(directory, command) as process:
        while len(read_reset_pids(directory)) < target_count and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal_number)
    deadline = time.monotonic() + 20
    while any(map(is_running, set(read_reset_pids(directory)))):
        assert time.monotonic() < deadline, "a worker outlived the command"
        time.sleep(0.05)
    return process.returncode


def test_a_kill_keeps_saved_results_and_the_same_command_resumes(tmp_path):
    expected = run_command(tmp_path, f"{EXPLAIN_COMMAND} -o out")
    full_count = len(read_reset_pids(tmp_path))
    saved_files = read_files(tmp_path / "out")
    rng = random.Random(0)
    for _ in range(int(os.environ.get("WHYRL_KILLS", 2))):
        interrupt_command(
            tmp_path, f"{EXPLAIN_COMMAND} -o out", rng.randrange(1, full_count // 5), signal.SIGKILL
        )
        assert all(path.read_bytes() == content for path, content in saved_files.items())
    assert interrupt_command(tmp_path, f"{EXPLAIN_COMMAND} -o again", full_count // 2, signal.SIGINT) == 130
    count_before_resuming = len(read_reset_pids(tmp_path))
    assert run_command(tmp_path, f"{EXPLAIN_COMMAND} -o again") == expected
    assert len(read_reset_pids(tmp_path)) - count_before_resuming < 0.75 * full_count
    assert not (tmp_path / "again/.journal").exists()


def test_a_journal_is_not_reused_after_a_file_that_the_agent_reads_has_changed(tmp_path):
    (tmp_path / "policy.py").write_text(
        "action = int(open('setting').read())\nact = lambda observation: action * int(observation[2] > 3.3)"
    )
    (tmp_path / "setting").write_text("0")
    command = f"record policy.py:act {ENV_OPTIONS} --seeds 0-299 --workers 1 -o log --json"
    interrupt_command(tmp_path, command, 200, signal.SIGINT)
    assert any((tmp_path / ".log.journal").iterdir())
    (tmp_path / "setting").write_text("2")
    run_command(tmp_path, command)
    episodes = whyrl.read_episodes(tmp_path / "log")
    assert any(episode.actions.any() for episode in episodes[:150])
    assert all((episode.actions == 2 * (episode.states[:, 2] > 3.3)).all() for episode in episodes)


@pytest.fixture
def open_journal(tmp_path, monkeypatch):
    """A function that opens the journal as a new command would. Every result is stored."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("whyrl.runners.cache.WRITE_DELAY_SECONDS", 0)
    monkeypatch.setattr("whyrl.runners.cache._MIN_JOB_SECONDS", 0)
    return lambda: closing(RolloutCache(tmp_path / ".journal"))


#: `VALUE` is replaced by an expression, which only the observations of seed 7 depend on.
MODULE_TEMPLATE = """
import os, pathlib, toys, helper

def read_computed():
    return int(open(os.path.join("da" + "ta", "value")).read())

DEFINITIONS

class Env(toys.PlantedStepEnv):
    def __init__(self):
        super().__init__()
        self.table = [INITIAL]

    def reset(self, *, seed=None, options=None):
        self.offset = VALUE if seed == 7 else 0
        return super().reset(seed=seed)

    def step(self, action):
        return super().step(action)[0] + self.offset, 0.0, self.t == 3, False, {}
"""


@pytest.mark.parametrize(
    ("definitions", "initial", "value", "changed_file"),
    [
        ("", "0", "helper.get_value()", "helper.py"),
        ("", "0", "__import__('late').VALUE", "late.py"),
        ("", "0", "int(open('data/value').read())", "data/value"),
        ("PATH = pathlib.Path('data') / 'value'", "0", "int(PATH.read_text())", "data/value"),
        ("LOADED = read_computed()", "0", "LOADED", "data/value"),
        ("class Config:\n    loaded = read_computed()", "0", "Config.loaded", "data/value"),
        ("def get_value(loaded=read_computed()):\n    return loaded", "0", "get_value()", "data/value"),
        ("", "read_computed()", "self.table[0]", "data/value"),
    ],
    ids=["import", "late import", "literal", "path", "global", "class attribute", "default", "constructor"],
)
def test_a_change_that_the_rerun_sample_misses_changes_the_identity(
    definitions, initial, value, changed_file, tmp_path, monkeypatch, open_journal
):
    source = MODULE_TEMPLATE.replace("DEFINITIONS", definitions).replace("INITIAL", initial)
    (tmp_path / "data").mkdir()
    files = {
        "changing.py": source.replace("VALUE", value),
        "helper.py": "def get_value():\n    return 1",
        "late.py": "VALUE = 1",
        "data/value": "1",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)

    def record_offset():
        """Record as a new process would. Return the amount that seed 7 adds to the cue feature."""
        try:
            with open_journal() as journal:
                agent = whyrl.load_agent(toys.select_wait)
                with whyrl.Simulator(agent, "changing:Env", workers=1, journal=journal) as simulator:
                    return simulator.record(range(10))[7].observations[-1, 1]
        finally:
            for module_name in ("changing", "helper", "late"):
                sys.modules.pop(module_name, None)

    assert record_offset() == 1
    stored_files = read_files(tmp_path / ".journal")
    assert record_offset() == 1
    assert read_files(tmp_path / ".journal") == stored_files  # nothing was recorded again
    (tmp_path / changed_file).write_text(files[changed_file] + "0")
    assert record_offset() == 10


def run_journaled(open_journal, agent, env=toys.PlantedStepEnv):
    """Record and branch with the journal, and return the episodes' digests and the branches' returns."""
    with open_journal() as journal, whyrl.Simulator(agent, env, workers=1, journal=journal) as simulator:
        episodes = simulator.record(range(4))
        jump = FixedActions(np.array([1]))
        results = simulator.run_branches([Branch(episode, Window(2, 3), jump) for episode in episodes])
    return [episode.digest for episode in episodes], [result.ending.total_reward for result in results]


def test_a_change_outside_the_identity_is_caught_by_the_rerun(open_journal, monkeypatch, caplog):
    agent = whyrl.load_agent(select_from_variable)
    monkeypatch.setenv("TEST_ACTION", "0")
    digests, _ = run_journaled(open_journal, agent)
    monkeypatch.setenv("TEST_ACTION", "2")
    new_digests, _ = run_journaled(open_journal, agent)
    assert not set(digests) & set(new_digests)
    assert "discarded" in caplog.text


def select_from_variable(observation):
    return int(os.environ["TEST_ACTION"])


def test_a_damaged_or_old_journal_is_replaced(open_journal, tmp_path, caplog):
    agent = whyrl.load_agent(toys.select_wait)
    (tmp_path / ".journal").write_bytes(b"SQLite format 3")
    expected = run_journaled(open_journal, agent)
    next((tmp_path / ".journal").iterdir()).write_bytes(b"truncated")
    assert run_journaled(open_journal, agent) == expected
    assert "damaged" in caplog.text
    assert run_journaled(open_journal, agent) == expected


def test_an_agent_that_cannot_be_pickled_runs_without_the_journal(open_journal, tmp_path, caplog):
    zeros = (0 for _ in range(10**6))
    actual = run_journaled(open_journal, whyrl.load_agent(lambda observation: next(zeros)))
    assert not (tmp_path / ".journal").exists()
    assert caplog.text.count("cannot resume") == 1
    assert actual == run_journaled(open_journal, whyrl.load_agent(toys.select_wait))


def test_a_version_1_checkpoint_is_found_only_under_its_inputs(tmp_path):
    input_hash = hashlib.sha256(b'{"runs": 2}' + np.arange(3).tobytes()).hexdigest()[:20]
    metadata = {"whyrl": json.dumps({"format": "whyrl-checkpoint", "version": 1})}
    safetensors.numpy.save_file({"score": np.ones(1)}, tmp_path / f"run-{input_hash}.safetensors", metadata)

    def load_score(run_count):
        checkpoints = Checkpoints(tmp_path, {"runs": run_count}, np.arange(3))
        return checkpoints.load_or_compute("run", lambda: {"score": np.zeros(1)})["score"].item()

    assert (load_score(2), load_score(3)) == (1, 0)


def test_a_full_disk_leaves_the_earlier_result_intact(tmp_path):
    import resource

    episodes = whyrl.record(toys.select_wait, toys.PlantedStepEnv, 0)
    study = whyrl.explain(episodes, toys.select_wait, toys.PlantedStepEnv, risk=False, budget=50)
    study.save(tmp_path)
    saved_files = read_files(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(whyrl.InputError, match="Cannot write"):
            study.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_files(tmp_path) == saved_files


def test_a_worker_that_dies_once_is_retried(tmp_path):
    env_args = {"fault": str(tmp_path / "died")}
    episodes = whyrl.record(toys.select_wait, toys.SlowEnv, range(12), env_args=env_args, workers=2)
    expected = whyrl.record(toys.select_wait, toys.PlantedStepEnv, range(12))
    assert (tmp_path / "died").exists()
    assert episodes.returns.tolist() == expected.returns.tolist()


@pytest.mark.parametrize(
    ("fault", "message"), [("crash", "crashed on seed 5"), ("hang", r"hung for \d+ s on seed 5")]
)
def test_a_worker_that_fails_again_is_reported_with_its_seed(monkeypatch, fault, message):
    monkeypatch.setattr("whyrl.runners.workers.PooledRunner._timeout_seconds", 4 if fault == "hang" else 60)
    with pytest.raises(whyrl.InputError, match=message):
        whyrl.record(toys.select_wait, toys.SlowEnv, range(12), env_args={"fault": fault}, workers=2)
