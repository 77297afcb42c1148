"""Three predators in mpe2's `simple_tag`. The prey is scripted, and part of the environment."""

from typing import Any

import numpy as np

from whyrl.core.errors import needs_extra
from whyrl.envs.team import Team

with needs_extra("games", "predator-prey"):
    from mpe2 import simple_tag_v4
    from pettingzoo import ParallelEnv

_PREY = "agent_0"
#: The direction of each action.
_DIRECTIONS = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])
#: The entities whose relative positions a predator observes.
_ENTITIES = ("rock_0", "rock_1", "mate_0", "mate_1", "prey")
#: The prey avoids coordinates whose absolute value is above this.
_BOUNDARY = 0.9


class PredatorPrey(ParallelEnv):
    """The predators share a reward of 10 for each collision with the prey, over 25 steps."""

    metadata = {"name": "predator_prey", "render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    feature_names = (
        "vx",
        "vy",
        "x",
        "y",
        *(f"{entity}_d{axis}" for entity in _ENTITIES for axis in "xy"),
        "prey_vx",
        "prey_vy",
    )
    action_names = ("stay", "left", "right", "down", "up")
    failure = "return <= 0"

    def __init__(self, render_mode: str | None = None) -> None:
        self.env = simple_tag_v4.parallel_env(render_mode=render_mode, dynamic_rescaling=False)
        self.possible_agents = [name for name in self.env.possible_agents if name != _PREY]
        self.render_mode = render_mode
        self.np_random = np.random.default_rng()

    def observation_space(self, agent: str) -> Any:
        return self.env.observation_space(agent)

    def action_space(self, agent: str) -> Any:
        return self.env.action_space(agent)

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        return self._remove_prey(self.env.reset(seed=seed, options=options))

    def step(self, actions: dict[str, int]) -> Any:
        results = self.env.step(actions | {_PREY: self._select_prey_action()})
        observations, rewards, *rest = self._remove_prey(results)
        return observations, {name: reward / len(rewards) for name, reward in rewards.items()}, *rest

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _remove_prey(self, results: Any) -> Any:
        """Store the prey's observation, and return the dictionaries in `results` without the prey."""
        self._prey_observation = results[0][_PREY]
        self.agents = [name for name in self.env.agents if name != _PREY]
        return tuple({name: value for name, value in part.items() if name != _PREY} for part in results)

    def _select_prey_action(self) -> int:
        """Return a random action with probability 0.5, and otherwise flee from the nearest predator.

        The prey is faster than the predators, so it would almost never be caught if it always fled.
        """
        draw = int(self.np_random.integers(2 * len(_DIRECTIONS)))
        if draw < len(_DIRECTIONS):
            return draw
        velocity = self._prey_observation[:2]
        position = self._prey_observation[2:4]
        predator_offsets = self._prey_observation[8:14].reshape(3, 2)
        displacements = 0.3 * velocity + 0.15 * _DIRECTIONS
        nearest_distances = np.linalg.norm(predator_offsets - displacements[:, None], axis=2).min(axis=1)
        boundary_excess = np.maximum(np.abs(position + displacements) - _BOUNDARY, 0).sum(axis=1)
        return int(np.argmax(nearest_distances - 5 * boundary_excess))


def make_team(render_mode: str | None = None) -> Team:
    """Return the predators as one Gymnasium environment."""
    return Team(PredatorPrey(render_mode))
