"""The registry of bundled tasks. A task is an environment and an agent trained in it.

To add one, write its module in this package and add its entry to `TASKS`. A module is imported only when
its environment is made, so it may import an optional library.
"""

from pathlib import Path
from typing import NamedTuple

import gymnasium as gym


class Task(NamedTuple):
    """One entry of `TASKS`.

    Attributes:
        env: The Gymnasium id.
        demo_seeds: The reset seeds of `whyrl demo`. The agent fails on at least one.
        entry_point: "module:name" of the environment in this package, or None if Gymnasium provides it.
        max_steps: The time limit to register, or None if the environment has its own.
        demo_budget: The branches that `whyrl demo` may run, or None for the default.
        loader: "module:function" that returns the agent, or None if it is stored at `get_agent_path`.
    """

    env: str
    demo_seeds: range
    entry_point: str | None = None
    max_steps: int | None = None
    demo_budget: int | None = None
    loader: str | None = None


TASKS = {
    "lunar-lander": Task("LunarLander-v3", demo_seeds=range(30, 38)),
    "selfish-mining": Task(
        "whyrl/SelfishMining-v0", demo_seeds=range(10), entry_point="selfish_mining:SelfishMining"
    ),
    "lateral-chain": Task(
        "whyrl/LateralChain-v0",
        demo_seeds=range(30, 40),
        entry_point="lateral_movement:LateralChain",
        max_steps=100,
    ),
    "lateral-random": Task(
        "whyrl/LateralRandom-v0",
        demo_seeds=range(10),
        entry_point="lateral_movement:LateralRandom",
        max_steps=100,
    ),
    "graph-mutation": Task(
        "whyrl/GraphMutation-v0",
        demo_seeds=range(20, 30),
        entry_point="graph_mutation:GraphMutation",
        max_steps=500,
    ),
    "safe-driving": Task(
        "whyrl/SafeDriving-v0",
        demo_seeds=range(9, 10),
        entry_point="safe_driving:SafeDriving",
        max_steps=1000,
        demo_budget=200,
        loader="whyrl.tasks.safe_driving:load_expert",
    ),
    "flappy-bird": Task(
        "whyrl/FlappyBird-v0", demo_seeds=range(10), entry_point="flappy_bird:FlappyBird", max_steps=500
    ),
    "predator-prey": Task(
        "whyrl/PredatorPrey-v0",
        demo_seeds=range(10),
        entry_point="predator_prey:make_team",
        max_steps=25,
        demo_budget=1500,
    ),
    "smax-3m": Task(
        "whyrl/SMAX3m-v0",
        demo_seeds=range(10),
        entry_point="smax:make_marine_team",
        max_steps=100,
        demo_budget=3000,
    ),
    "smax-2s-vs-1sc": Task(
        "whyrl/SMAX2sVs1sc-v0",
        demo_seeds=range(20, 30),
        entry_point="smax:make_stalker_team",
        max_steps=100,
        demo_budget=1500,
    ),
}


def get_agent_path(task: str) -> Path:
    """Return the file of the bundled agent for `task`, a key of `TASKS`."""
    return Path(__file__).parent / "agents" / f"{task}.safetensors"


def register_environments() -> None:
    """Register the environments of `TASKS` with Gymnasium."""
    for task in TASKS.values():
        if task.entry_point:
            gym.register(task.env, f"whyrl.tasks.{task.entry_point}", max_episode_steps=task.max_steps)
