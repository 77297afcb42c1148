"""The bundled tasks on third-party simulators, and every task without the optional libraries."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest

import whyrl
from whyrl.core.branch import Branch
from whyrl.core.episode import Window
from whyrl.core.failure import FailureRule
from whyrl.core.intervention import FixedActions
from whyrl.tasks import TASKS


class Game(NamedTuple):
    module: str
    min_success_rate: float


GAMES = {
    "flappy-bird": Game("flappy_bird_gymnasium", 0.6),
    "predator-prey": Game("mpe2", 0.5),
    "smax-3m": Game("jaxmarl", 0.9),
    "smax-2s-vs-1sc": Game("jaxmarl", 0.9),
}

#: Blocks every optional library, and prints the error of each operation, or null, as JSON.
CORE_ONLY_SCRIPT = """
import importlib, json, sys

BLOCKED = '''captum flappy_bird_gymnasium h5py jax jaxmarl metadrive minari mpe2 onnx onnxruntime pettingzoo
    ray sb3_contrib stable_baselines3 torch'''.split()

class BlockingFinder:
    def find_spec(self, name, path, target=None):
        if name in BLOCKED:
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, BlockingFinder())
import whyrl
from whyrl.tasks import TASKS

def get_error(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except whyrl.InputError as error:
        return str(error)

errors = {task: get_error(whyrl.record, task, seeds=1, workers=1) for task in TASKS}
task = "selfish-mining"
episodes = whyrl.record(task, seeds=range(5), workers=1)
assert whyrl.explain(episodes[:1], task, budget=50, workers=1).verified
errors["audit"] = get_error(whyrl.audit, episodes, task, steps=1000, workers=1)
for method in ("patch", "retrain"):
    errors[method] = get_error(whyrl.repair, episodes, task, method=method, steps=1000, workers=1)
print(json.dumps(errors))
"""


@pytest.fixture(scope="module")
def errors_without_extras():
    return json.loads(subprocess.check_output([sys.executable, "-c", CORE_ONLY_SCRIPT], text=True))


@pytest.mark.parametrize("task", GAMES)
def test_agent_succeeds_and_env_replays_and_renders(task):
    pytest.importorskip(GAMES[task].module)
    with whyrl.Simulator(whyrl.load_agent(task), TASKS[task].env, workers=1) as simulator:
        episodes = simulator.record(range(100))
        rule = FailureRule(episodes.failure, episodes.observation)
        assert 1 - np.mean([rule(episode.ending) for episode in episodes]) >= GAMES[task].min_success_rate
        assert any(rule(episodes[seed].ending) for seed in TASKS[task].demo_seeds)
        branches = [
            Branch(episode, Window(5, 9), FixedActions(episode.actions[5:])) for episode in episodes[:5]
        ]
        assert not simulator.measure_effects(branches).any()
        assert len(set(simulator.render_episode(episodes[0], [0, 8]).values())) == 2
    assert episodes.observation.names
    assert "action" not in episodes.action.format_action(episodes[0].actions[0])


def test_stalkers_that_never_retreat_lose():
    pytest.importorskip("jaxmarl")
    move_east, attack = 1, 5

    class AlwaysAttackAgent(whyrl.Agent):
        def act(self, observation, memory=None, mask=None, rng=None):
            return (attack if mask[attack] else move_east), None

    episodes = whyrl.record(AlwaysAttackAgent(), "whyrl/SMAX2sVs1sc-v0", range(10), workers=1)
    assert not any(episode.info["won"] for episode in episodes)


def test_bundled_lander_solves_its_env():
    assert whyrl.record("lunar-lander", seeds=range(40), workers=1).returns.mean() >= 250
    assert gym.spec(TASKS["lunar-lander"].env).name == "LunarLander"


def test_only_third_party_tasks_and_retraining_need_an_extra(errors_without_extras):
    failed = {name for name, error in errors_without_extras.items() if error}
    assert failed == {*GAMES, "safe-driving", "retrain"}


@pytest.mark.parametrize(
    ("name", "extra", "no_deps_package"),
    [
        ("flappy-bird", "games", "flappy-bird-gymnasium==0.4.0"),
        ("predator-prey", "games", None),
        ("smax-3m", "smax", None),
        ("smax-2s-vs-1sc", "smax", None),
        ("safe-driving", "driving", "metadrive-simulator==0.4.3"),
        ("retrain", "sb3", None),
    ],
)
def test_missing_extra_error_gives_the_install_command(errors_without_extras, name, extra, no_deps_package):
    expected = f'pip install ".[{extra}]"'
    if no_deps_package:
        expected += f" && pip install --no-deps --ignore-requires-python {no_deps_package}"
    assert errors_without_extras[name].endswith(expected)


def test_stalkers_example_prints_behaviors_risks_and_a_perturbation(capsys):
    pytest.importorskip("jaxmarl")
    runpy.run_path(str(Path(__file__).parents[1] / "examples/stalkers.py"))
    output = capsys.readouterr().out
    assert re.search(r"attack enemy_0 \(\d+%\).*", output)
    assert len(re.findall(r"step \d+: .* \(risk", output)) == 4
    assert re.search(r"attack enemy_0 becomes (move \w+|stop); confirmed on the agent: True", output)
