"""Seeded output of every command, frozen. After an intended change, rerun with WHYRL_UPDATE_REFERENCE=1."""

import json
import os
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from whyrl.cli import main

REFERENCE_DIRECTORY = Path(__file__).parent / "reference"
PLANTED = "toys:select_wait --env toys:PlantedStepEnv"
#: Command lines by name. `record` runs first, and writes the log that others read.
COMMANDS = {
    "check": "check lunar-lander --seeds 0-2",
    "record": "record selfish-mining --seeds 0-29 -o log.parquet",
    "explain": "explain lunar-lander --seeds 37 --budget 150 --no-risk",
    "explain-mining": "explain selfish-mining --seeds 0-3 --budget 900 --no-risk",
    "explain-continuous": (
        "explain toys:select_idle --env toys:SteeringEnv --seeds 0-1 --budget 400 --no-risk --fidelity"
    ),
    "explain-team": "explain toys:select_wait --env toys:make_relay_env --seeds 0-1 --budget 400 --no-risk",
    "explain-log": "explain log.parquet --method pca-linear --no-risk",
    "demo": "demo lateral-chain --seeds 30-33 --budget 300 --no-risk",
    "compare": "compare toys:select_wait toys:select_occasional_jump --env toys:PlantedStepEnv --seeds 0-39",
    "audit": "audit lateral-chain --seeds 0-4 --steps 15000",
    "repair": f"repair {PLANTED} --seeds 0-99 --method patch --steps 500000",
    "bench": "bench selfish-mining --seeds 0-9 --method effect --method trust --runs 2 --no-tune",
    "distill": "distill selfish-mining --seeds 0-29 --method bet-paper --no-baselines",
}


def flatten_fields(value, path=""):
    """Return each scalar by its path, but for timings."""
    if not isinstance(value, dict | list):
        return {path: value}
    fields = {}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if not str(key).endswith("seconds"):
            fields |= flatten_fields(item, f"{path}/{key}")
    return fields


def run_command(name):
    result = CliRunner().invoke(main, [*shlex.split(COMMANDS[name]), "--workers", "1", "--json"])
    assert result.exit_code in (0, 1), result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("name", COMMANDS)
def test_output_matches_the_reference(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    if "log.parquet" in COMMANDS[name]:
        run_command("record")
    output, path = run_command(name), REFERENCE_DIRECTORY / f"{name}.json"
    if os.environ.get("WHYRL_UPDATE_REFERENCE"):
        path.write_text(json.dumps(output, separators=(",", ":")) + "\n")
    assert flatten_fields(output) == {
        field: pytest.approx(value, rel=1e-4, abs=1e-6) if isinstance(value, float) else value
        for field, value in flatten_fields(json.loads(path.read_text())).items()
    }
