"""The command line, and the Python functions of the same names."""

import annotationlib
import ast
import dataclasses
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import click
import pytest
import toys

import whyrl
from whyrl.cli import main
from whyrl.cli.messages import replace_parameters_with_flags
from whyrl.core.seed_allocation import allocate_seeds
from whyrl.tasks import get_agent_path
from whyrl.workflows.agent_source import AgentLoadOptions
from whyrl.workflows.audit import AuditConfig
from whyrl.workflows.check import CheckConfig
from whyrl.workflows.compare import CompareConfig
from whyrl.workflows.distill import DistillConfig
from whyrl.workflows.explain import ExplainConfig
from whyrl.workflows.options import LoadOptions, SimulatorOptions
from whyrl.workflows.repair import RepairConfig

PLANTED = ("toys:select_wait", "--env", "toys:PlantedStepEnv", "--workers", 1)
CONFIG_TYPES = {
    "audit": AuditConfig,
    "bench": whyrl.Bench,
    "check": CheckConfig,
    "compare": CompareConfig,
    "demo": ExplainConfig,
    "distill": DistillConfig,
    "explain": ExplainConfig,
    "repair": RepairConfig,
}


def get_parameters(function):
    return inspect.signature(function, annotation_format=annotationlib.Format.STRING).parameters


@pytest.fixture(scope="module")
def planted_episodes():
    return whyrl.record(toys.select_wait, toys.PlantedStepEnv, range(3), workers=1)


def test_the_demo_explains_a_real_failure(invoke, tmp_path):
    output = invoke("demo", "--seeds", 37, "--budget", 400, "--workers", 1).stdout
    assert "Seed 37 failed by a mistake" in output
    assert "touched down at step 158" in output
    assert output.endswith("Report: whyrl-results/lunar-lander/report.html\n")
    (episode,) = whyrl.load_result(tmp_path / "whyrl-results/lunar-lander").to_json()["episodes"]
    assert episode["cause"] == "mistake"
    assert 0 < episode["point_of_no_return"]["step"] < episode["length"]


def test_the_public_dqn_lander_on_seed_17(invoke, samples):
    archive = samples / "agents/zoo/dqn/LunarLander-v2_1/LunarLander-v2.zip"
    options = ("--env", "LunarLander-v3", "--seeds", 17, "--budget", 900, "--no-risk", "--json")
    result = json.loads(invoke("explain", archive, *options).stdout)
    (episode,) = result["episodes"]
    assert result["verified"]
    assert episode["failed"]
    assert episode["point_of_no_return"]["step"] >= 159  # single changes are known to work until then
    assert episode["alternative"]["value"] > 2 * episode["own_actions"]["value"]


def test_json_is_one_object_whatever_the_environment_prints(run, tmp_path):
    source = ("toys:select_wait", "--env", "toys:FaultyEnv", "--env-arg", "fault=print")
    process = run("explain", *source, "--seeds", "3,1", "--window", 1, "--workers", 1, "--json", "-o", "out")
    result = json.loads(process.stdout)
    assert result == json.loads((tmp_path / "out/results.json").read_text())
    assert result["verified"]
    for index, (seed, episode) in enumerate(zip((3, 1), result["episodes"], strict=True)):
        step = toys.PlantedStepEnv.get_critical_step(seed)
        assert [episode[key] for key in ("id", "seed", "length", "failed")] == [index, seed, 40, True]
        assert episode["critical"] == {"start": step, "stop": step + 1}
        assert episode["importance"].index(max(episode["importance"])) == step


def test_recorded_episodes_are_checked_and_explained(invoke):
    live = json.loads(invoke("check", *PLANTED, "--fail", "return < 20", "--json").stdout)
    assert live["replays"]
    assert all(episode["failed"] == (episode["return"] < 20) for episode in live["episodes"])
    invoke("record", *PLANTED, "--fail", "return < 20", "-o", "saved")
    saved = json.loads(invoke("check", "saved", "--json").stdout)["episodes"]
    assert saved == [episode | {"replays": None} for episode in live["episodes"]]
    assert not json.loads(invoke("explain", "saved", "--method", "pca-linear", "--no-risk", "--json").stdout)[
        "verified"
    ]
    with_agent = invoke("explain", "saved", "--agent", *PLANTED, "--seeds", 4, "--budget", 100, "--json")
    assert json.loads(with_agent.stdout)["verified"]
    assert "source itself" in invoke("record", "saved", "-o", "saved", status=2).stderr


def test_an_endless_environment_stops_at_the_stated_limit(invoke):
    source = ("toys:select_wait", "--env", "toys:FaultyEnv", "--env-arg", "fault=endless", "--seeds", 0)
    result = json.loads(invoke("check", *source, "--json").stdout)
    assert result["episodes"][0]["length"] == 10_000
    assert "limit of 10000 steps" in result["notes"][0]
    result = json.loads(invoke("check", *source, "--max-steps", 70, "--json").stdout)
    assert result["episodes"][0]["length"] == 70


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ("missing.zip --env CartPole-v1", "missing.zip does not exist"),
        ("cut.zip --env CartPole-v1", "truncated"),
        ("cut --env LunarLander-v3", "truncated"),
        ("lunar-lander --env CartPole-v1", r"Box\(8\) observations"),
        ("lunar-lander --env LunarLander-v2", "--env LunarLander-v3"),
        ("toys:select_wait --env toys:FaultyEnv --env-arg fault=nan", r"NaN.*\(noise\) at step 4 of seed 0"),
        ("toys:select_wait --env toys:FaultyEnv --env-arg fault=raise", "fell off at step 3 of seed 0"),
        ("toys:select_wait --env toys:PlantedStepEnv --env-arg colour=red", "colour.*--env-arg"),
        ("toys:flies --env toys:PlantedStepEnv", "no attribute 'flies'"),
        ("toys:select_wait", "needs its environment.*--env"),
        ("lunar-lander --method magic", "--method must be one of effect"),
        ("lunar-lander --row-order interleaved", "--row-order goes with a log"),
        ("lunar-lander --seeds 0 --fail score<0", "unknown name 'score'"),
    ],
)
def test_bad_input_gives_one_line_and_changes_no_file(invoke, tmp_path, arguments, pattern):
    (tmp_path / "cut.zip").write_bytes(b"PK\x03\x04" + bytes(100))
    (tmp_path / "cut").write_bytes(get_agent_path("lunar-lander").read_bytes()[:5000])
    content = '{"format": "whyrl-results"}'
    results_path = tmp_path / "out/results.json"
    results_path.parent.mkdir()
    results_path.write_text(content)
    output = invoke("explain", *arguments.split(), "--workers", 1, "-o", "out", status=2)
    (message,) = output.stderr.splitlines()
    assert re.search(pattern, message)
    assert output.stdout == ""
    assert list(results_path.parent.iterdir()) == [results_path]
    assert results_path.read_text() == content


@pytest.mark.parametrize("seeds", ["9-3", "-1", "a", "0-99999999999", "0-99999999999999999999"])
def test_bad_seeds_are_rejected(invoke, seeds):
    assert "--seeds" in invoke("check", "lunar-lander", f"--seeds={seeds}", status=2).stderr


def test_files_that_whyrl_did_not_write_are_never_replaced(invoke, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    for command, output in [("explain", "."), ("record", "report.html"), ("explain", "report.html/inside")]:
        assert "report.html" in invoke(command, *PLANTED, "-o", output, status=2).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_second_run_gets_a_new_directory_unless_one_is_given(invoke, tmp_path):
    for output in ((), (), ("-o", "whyrl-results/toys-select_wait")):
        invoke("explain", *PLANTED, "--seeds", 0, "--no-risk", "--budget", 10, *output)
    names = sorted(path.name for path in (tmp_path / "whyrl-results").iterdir())
    assert names == ["toys-select_wait", "toys-select_wait-2"]


def test_importing_the_command_line_loads_no_large_library():
    code = "import sys, whyrl.cli; print(*{'scipy', 'torch', 'pyarrow', 'PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""


def test_the_core_commands_import_no_extra(tmp_path):
    source = "selfish-mining --seeds 0-2 --workers 1"
    command_lines = [
        "demo selfish-mining --seeds 2 --budget 100 --workers 1",
        f"check {source}",
        f"record {source} -o log",
        f"compare selfish-mining {source}",
        f"audit {source} --steps 1000",
        f"repair {source} --method patch --steps 1000",
    ]
    code = f"""
import sys
from whyrl.cli import main
for line in {command_lines!r}:
    assert not main(line.split(), standalone_mode=False), line
imported = {{'torch', 'captum', 'stable_baselines3', 'h5py', 'minari', 'onnx'}} & set(sys.modules)
assert not imported, imported
"""
    variables = os.environ | {"XDG_CONFIG_HOME": str(tmp_path)}
    command = [sys.executable, "-c", code]
    process = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("arguments", "module_name", "extra"),
    [
        ("distill", "torch", "torch"),
        ("explain --method airs", "torch", "torch"),
        ("bench --method mask", "stable_baselines3", "sb3"),
        ("bench --surrogates", "torch", "torch"),
        ("bench", "stable_baselines3", "sb3"),
        ("repair --method retrain", "stable_baselines3", "sb3"),
    ],
)
def test_a_missing_extra_is_named_before_the_source_is_opened(
    invoke, monkeypatch, arguments, module_name, extra
):
    monkeypatch.setitem(sys.modules, module_name, None)
    assert f"[{extra}]" in invoke(*arguments.split(), "missing.zip", status=2).stderr


def test_repair_does_not_change_its_default_method_for_a_missing_extra(invoke, monkeypatch):
    monkeypatch.setitem(sys.modules, "stable_baselines3", None)
    error = invoke("repair", "lunar-lander", "--seeds", "0-1", "--workers", 1, status=2).stderr
    assert "[sb3]" in error
    assert "--method patch" in error


def test_repair_warns_if_it_cannot_store_the_source_of_the_original(invoke, tmp_path):
    (tmp_path / "settings").write_text("a file in place of the configuration directory")
    output = invoke("repair", *PLANTED, "--seeds", "0-2", "--steps", 1000, "-o", "out")
    assert "--original" in output.stderr
    assert (tmp_path / "out/agent").exists()


def test_an_error_names_the_parameter_in_python_and_the_flag_on_the_command_line(
    invoke, tmp_path, planted_episodes
):
    with pytest.raises(whyrl.InputError, match=r"`env_args` needs the environment\. Set `env`"):
        whyrl.explain(planted_episodes, env_args={"length": 20})
    whyrl.write_episodes(planted_episodes, tmp_path / "log")
    error = invoke("explain", "log", "--env-arg", "length=20", status=2).stderr
    assert "--env-arg needs the environment. Set --env," in error


@pytest.mark.parametrize(
    ("python_text", "expected"),
    [
        ("`layers`", "--layers"),
        ("`frame_stack=4`", "--frame-stack 4"),
        ("`normalize='none'`", "--normalize none"),
        ("`normalize=PATH`", "--normalize PATH"),
        ("`fail='return < 0'`", "--fail 'return < 0'"),
        ("`columns={'reward': 'score', 'done': 'end'}`", "--column reward=score --column done=end"),
        ("`stochastic=True`", "--stochastic"),
        ("`risk=False`", "--no-risk"),
        ("`reset` and `whyrl check`", "`reset` and `whyrl check`"),
    ],
)
def test_parameters_are_converted_to_flags(python_text, expected):
    assert replace_parameters_with_flags(f"Use {python_text}.") == f"Use {expected}."


def test_no_error_outside_the_command_line_names_a_flag():
    flags = {flag for command in main.commands.values() for option in command.params for flag in option.opts}
    package_directory = Path(whyrl.__file__).parent
    locations = []
    for path in sorted(set(package_directory.rglob("*.py")) - set(package_directory.glob("cli/*.py"))):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("Error", "_error")):
                # "--{" starts a flag that is formatted from a parameter's name.
                words = re.findall(r"(?<![\w-])--?[a-z][\w-]*|--\{", ast.unparse(node))
                if set(words) & {*flags, "--{"}:
                    locations.append(f"{path.relative_to(package_directory)}:{node.lineno}")
    assert locations == []


def test_every_public_name_resolves_and_every_command_is_one():
    assert all(callable(getattr(whyrl, name)) for name in whyrl.__all__)
    assert set(main.commands) <= set(whyrl.__all__)


@pytest.mark.parametrize("name", CONFIG_TYPES)
def test_a_command_has_the_same_defaults_in_python_and_on_the_command_line(name):
    parameters = get_parameters(getattr(whyrl, name))
    command = main.commands[name]
    arguments = [
        "source" for option in command.params if isinstance(option, click.Argument) and option.required
    ]
    values = command.make_context(name, arguments).params
    for field in dataclasses.fields(CONFIG_TYPES[name]):
        assert parameters[field.name].default == field.default
        assert values.get(field.name, field.default) == field.default


def test_the_shared_options_are_those_of_the_simulator_and_the_loader():
    assert SimulatorOptions.__optional_keys__ == get_parameters(whyrl.Simulator).keys() - {"agent", "env"}
    assert LoadOptions.__optional_keys__ == get_parameters(AgentLoadOptions).keys()


@pytest.mark.parametrize(
    ("name", "keyword", "expected"),
    [
        ("audit", "step", "steps"),
        ("bench", "method", "methods"),
        ("check", "env_arg", "env_args"),
        ("compare", "maxdrop", "max_drop"),
        ("demo", "seed", "seeds"),
        ("distill", "max_bone", "max_bones"),
        ("explain", "budgte", "budget"),
        ("load_agent", "normalise", "normalize"),
        ("record", "n_workers", "workers"),
        ("repair", "restart", "restarts"),
    ],
)
def test_a_misspelt_keyword_is_named_before_any_argument_is_used(name, keyword, expected):
    arguments = ["missing.zip"] * (1 if name == "demo" else 2)
    with pytest.raises(whyrl.InputError, match=rf"{name}\(\).*'{keyword}'.*Did you mean '{expected}'"):
        getattr(whyrl, name)(*arguments, **{keyword: 1})


def test_an_unknown_keyword_without_a_close_match_lists_the_valid_ones():
    with pytest.raises(TypeError, match=r"'xyz'.*hang_timeout.*seeds"):
        whyrl.record("lunar-lander", xyz=1)


def test_episodes_of_another_type_are_rejected(planted_episodes):
    with pytest.raises(whyrl.InputError, match="`episodes` must be a non-empty Episodes, got list"):
        whyrl.check(list(planted_episodes))


def test_check_gives_the_same_result_in_python_and_on_the_command_line(invoke, planted_episodes):
    expected = json.loads(invoke("check", *PLANTED, "--seeds", "0-2", "--max-steps", 50, "--json").stdout)
    result = whyrl.check(planted_episodes, "toys:select_wait", "toys:PlantedStepEnv", max_steps=50, workers=1)
    assert result.to_json() == expected


def test_demo_gives_the_same_result_in_python_and_on_the_command_line(invoke):
    options = ("--seeds", 2, "--budget", 40, "--workers", 1, "--json")
    (expected,) = json.loads(invoke("demo", "selfish-mining", *options).stdout)["episodes"]
    (episode,) = whyrl.demo("selfish-mining", seeds=2, budget=40, workers=1).to_json()["episodes"]
    assert json.loads(json.dumps(episode)) == expected


def test_an_open_simulator_replaces_the_agent_and_the_environment(planted_episodes):
    with whyrl.Simulator(whyrl.load_agent(toys.select_wait), toys.PlantedStepEnv, workers=1) as simulator:
        assert whyrl.check(planted_episodes, simulator).replays == [True] * 3
        assert whyrl.check(planted_episodes, simulator, replay=False).replays is None
        with pytest.raises(whyrl.InputError, match="`max_steps` cannot change"):
            whyrl.check(planted_episodes, simulator, max_steps=5)


def test_allocated_seeds_skip_those_of_the_episodes(planted_episodes):
    assert allocate_seeds(planted_episodes[1:], 0, 3) == [0, 3, 4]
