"""The discrete agents that the BET benchmarks share: three public archives and Gymnasium's heuristic."""

from pathlib import Path
from types import SimpleNamespace

from gymnasium.envs.box2d.lunar_lander import heuristic

import whyrl

_DISCRETE_LANDER = SimpleNamespace(unwrapped=SimpleNamespace(continuous=False))
#: name -> (run directory inside the zoo directory, or None for the heuristic; environment id)
TEACHERS = {
    "PPO lander": ("ppo/LunarLander-v2_1", "LunarLander-v3"),
    "heuristic lander": (None, "LunarLander-v3"),
    "PPO mountain car": ("ppo/MountainCar-v0_1", "MountainCar-v0"),
    "DQN lander": ("dqn/LunarLander-v2_1", "LunarLander-v3"),
}


def select_heuristic_action(state):
    return heuristic(_DISCRETE_LANDER, state)


def open_simulator(zoo_directory, name):
    """Return a simulator for `name`, a key of TEACHERS."""
    run_directory, env = TEACHERS[name]
    source = Path(zoo_directory) / run_directory if run_directory else select_heuristic_action
    return whyrl.Simulator(whyrl.load_agent(source), env)
