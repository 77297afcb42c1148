import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

from whyrl.cli import main

TESTS = Path(__file__).parent
settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")
# Test files already run on every core. A test of worker processes asks for them with `workers`.
for variable in ("LOKY_MAX_CPU_COUNT", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ.setdefault(variable, "1")


@pytest.fixture(autouse=True)
def disable_snapshots(monkeypatch):
    """Forking pytest's large process is slower than replay. Tests of snapshots set their own threshold."""
    monkeypatch.setattr("whyrl.runners.simulator._MIN_SNAPSHOT_SECONDS", math.inf)


@pytest.fixture
def use_linear_log_method(monkeypatch):
    """Explain unverified episodes as the core does, in a test that is not about the learned method."""
    monkeypatch.setattr("whyrl.workflows.explain_logs.describe_missing_torch", lambda feature: "No PyTorch.")


@pytest.fixture(scope="session")
def samples():
    """The directory of files that other people saved. They are not part of the repository."""
    directory = Path(os.environ.get("WHYRL_SAMPLES", TESTS.parents[1] / "shared/samples"))
    if not directory.is_dir():
        pytest.skip("the public sample files are absent; set WHYRL_SAMPLES to their directory")
    return directory


@pytest.fixture
def run(tmp_path):
    """A function that runs the command line as a process in an empty directory, and requires `status`."""

    def run_process(*arguments, status=0):
        command = [sys.executable, "-m", "whyrl", *map(str, arguments)]
        variables = os.environ | {"PYTHONPATH": str(TESTS), "TQDM_DISABLE": "1"}
        variables["XDG_CONFIG_HOME"] = str(tmp_path / "settings")
        process = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert process.returncode == status, process.stderr
        assert "Traceback" not in process.stderr
        return process

    return run_process


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    """The same as `run`, in this process, which saves the imports."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))

    def invoke_command(*arguments, status=0):
        words = list(map(str, arguments))
        monkeypatch.setattr("sys.argv", ["whyrl", *words])
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return result

    return invoke_command


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def show(browser, tmp_path):
    """Open a result's report. An error in the console or a request fails the test."""
    problems, page = [], browser.new_page()
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on(
        "request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url)
    )

    def show_report(result, width=1200):
        page.set_viewport_size({"width": width, "height": 900})
        page.goto(result.save(tmp_path).as_uri())
        return page

    yield show_report
    page.close()
    assert problems == []
