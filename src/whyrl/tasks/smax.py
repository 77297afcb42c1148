"""Two StarCraft II battles as SMAX (part of JaxMARL) simulates them. This is not the game itself."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from PIL.ImageDraw import ImageDraw

from whyrl.core.errors import needs_extra, require_choice
from whyrl.envs.team import Team
from whyrl.tasks.base import BLACK, BLUE, FRAME_HEIGHT, FRAME_WIDTH, GRAY, ORANGE, render_diagram

with needs_extra("smax", "The SMAX battles"):
    import jax
    import jax.numpy as jnp
    from jaxmarl.environments.smax import HeuristicEnemySMAX, Scenario, map_name_to_scenario
    from pettingzoo import ParallelEnv

BATTLES = ("3m", "2s_vs_1sc")
MOVES = ("move north", "move east", "move south", "move west", "stop")
_OTHER_UNIT_FEATURES = ("health", "dx", "dy", "moved_x", "moved_y", "target", "cooldown")
_OWN_FEATURES = ("health", "x", "y", "cooldown")
# SMAX's unit types. The spine crawler replaces its hydralisk.
_STALKER_TYPE = 2
_CRAWLER_TYPE = 5
# The game's crawler deals 25 damage. 20 compensates for SMAX's lack of shield regeneration: as in the game,
# stalkers that stand and shoot lose, and stalkers that take turns under fire win.
_CRAWLER_STATS = {
    "velocities": 0,
    "attacks": 20,
    "attack_ranges": 7,
    "sight_ranges": 11,
    "health": 300,
    "weapon_cooldowns": 1.85,
}


class BattleDynamics(NamedTuple):
    """A battle as compiled pure functions, which training can vectorize.

    Both functions return (state, outputs). `outputs` holds "observations" (allies, features), "masks"
    (allies, actions), "alive" (units,), the team's "reward" and "done".

    Attributes:
        game: The JaxMARL environment.
        reset: Takes a random key.
        step: Takes a random key, a state and the actions, of shape (allies,).
    """

    game: Any
    reset: Callable[[Any], Any]
    step: Callable[[Any, Any, Any], Any]


@cache
def get_battle_dynamics(battle: str) -> BattleDynamics:
    """Return the dynamics of `battle`, one of BATTLES. They compile once in each process."""
    require_choice("battle", battle, BATTLES)
    game = HeuristicEnemySMAX(scenario=map_name_to_scenario("3m"))
    if battle == "2s_vs_1sc":
        unit_types = jnp.array([_STALKER_TYPE, _STALKER_TYPE, _CRAWLER_TYPE], jnp.uint8)
        stats = {
            f"unit_type_{name}": getattr(game, f"unit_type_{name}").at[_CRAWLER_TYPE].set(value)
            for name, value in _CRAWLER_STATS.items()
        }
        game = HeuristicEnemySMAX(scenario=Scenario(unit_types, 2, 1, False, False), **stats)

    # An observation has one block for each other unit and then the unit's own. Each block ends with flags
    # for the unit type, which is constant, so they are dropped.
    block_sizes = [len(_OTHER_UNIT_FEATURES)] * (len(game.all_agents) - 1) + [len(_OWN_FEATURES)]
    stride = len(game.unit_features)
    feature_indices = np.concatenate(
        [stride * block + np.arange(size) for block, size in enumerate(block_sizes)]
    )

    def collect_outputs(observations: Any, state: Any, reward: Any) -> Any:
        masks = game.get_avail_actions(state)
        return {
            "observations": jnp.stack([observations[name][feature_indices] for name in game.agents]),
            "masks": jnp.stack([masks[name] for name in game.agents]).astype(bool),
            "alive": state.state.unit_alive,
            "reward": reward,
            "done": state.state.done,
        }

    def reset_battle(key: Any) -> Any:
        observations, state = game.reset(key)
        return state, collect_outputs(observations, state, jnp.zeros(()))

    def step_battle(key: Any, state: Any, actions: Any) -> Any:
        actions_by_agent = dict(zip(game.agents, actions, strict=True))
        observations, state, rewards, _, _ = game.step_env(key, state, actions_by_agent)
        return state, collect_outputs(observations, state, rewards[game.agents[0]])

    return BattleDynamics(game, jax.jit(reset_battle), jax.jit(step_battle))


class Battle(ParallelEnv):
    """The allies against SMAX's scripted enemy. They share a reward of 1 for all damage, and 1 for a win.

    Args:
        battle: One of BATTLES.
        render_mode: "rgb_array" or None.
    """

    metadata = {"name": "smax", "render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012
    failure = "not info['won']"

    def __init__(self, battle: str = "3m", render_mode: str | None = None) -> None:
        self.dynamics = get_battle_dynamics(battle)
        self.render_mode = render_mode
        game = self.dynamics.game
        self.possible_agents = list(game.agents)
        self.np_random = np.random.default_rng()
        other_units = [*(f"mate_{index}" for index in range(game.num_allies - 1)), *game.enemy_agents]
        self.feature_names = [f"{unit}_{name}" for unit in other_units for name in _OTHER_UNIT_FEATURES]
        self.feature_names += _OWN_FEATURES
        self.action_names = [*MOVES, *(f"attack {enemy}" for enemy in game.enemy_agents)]
        # Rounding can make a movement feature slightly greater than 1.
        self._observation_space = spaces.Box(-1.001, 1.001, (len(self.feature_names),), np.float32)
        self._action_spaces = {name: spaces.Discrete(len(self.action_names)) for name in self.possible_agents}

    def observation_space(self, agent: str) -> spaces.Space:
        return self._observation_space

    def action_space(self, agent: str) -> spaces.Space:
        return self._action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self._state, outputs = self.dynamics.reset(self._draw_key())
        return self._split_by_agent(_convert_to_numpy(outputs))

    def step(self, actions: dict[str, int]) -> tuple[Any, Any, Any, Any, Any]:
        stop = MOVES.index("stop")
        joint_action = np.array([actions.get(name, stop) for name in self.possible_agents], np.int32)
        self._state, outputs = self.dynamics.step(self._draw_key(), self._state, joint_action)
        outputs = _convert_to_numpy(outputs)
        observations, infos = self._split_by_agent(outputs)

        allies_alive, enemies_alive = np.split(outputs["alive"], [len(self.possible_agents)])
        is_decided = not (allies_alive.any() and enemies_alive.any())
        is_alive = dict(zip(self.possible_agents, allies_alive, strict=True))
        terminations = {name: bool(is_decided or not is_alive[name]) for name in self.agents}
        truncations = {name: bool(outputs["done"] and not terminations[name]) for name in self.agents}
        rewards = dict.fromkeys(self.agents, float(outputs["reward"]) / len(self.agents))
        self.agents = [name for name in self.agents if not (terminations[name] or truncations[name])]
        return observations, rewards, terminations, truncations, infos

    def render(self) -> Any:
        return render_diagram(self._draw_state) if self.render_mode else None

    def _draw_key(self) -> np.ndarray:
        """Return a JAX random key drawn from `np_random`."""
        return self.np_random.integers(2**32, size=2, dtype=np.uint32)

    def _split_by_agent(self, outputs: dict[str, np.ndarray]) -> tuple[Any, Any]:
        """Return the observation and the info of each active agent."""
        allies_alive, enemies_alive = np.split(outputs["alive"], [len(self.possible_agents)])
        has_won = bool(allies_alive.any() and not enemies_alive.any())
        observations = {}
        infos = {}
        for name in self.agents:
            index = self.possible_agents.index(name)
            observations[name] = outputs["observations"][index]
            infos[name] = {"action_mask": outputs["masks"][index].astype(np.int8), "won": has_won}
        return observations, infos

    def _draw_state(self, canvas: ImageDraw) -> str:
        game = self.dynamics.game
        state = jax.device_get(self._state.state)
        scale = FRAME_WIDTH / game.map_width
        positions = (state.unit_positions - [0, game.map_height / 2]) * [scale, -scale] + [
            0,
            FRAME_HEIGHT / 2,
        ]
        health_fractions = state.unit_health / np.asarray(game.unit_type_health)[state.unit_types]
        for unit in np.flatnonzero(state.unit_alive):
            x, y = positions[unit]
            is_ally = unit < game.num_allies
            attack_index = int(state.prev_attack_actions[unit]) - len(MOVES)
            if attack_index >= 0:  # enemies index the allies in reverse order
                target = game.num_allies + attack_index if is_ally else game.num_allies - 1 - attack_index
                canvas.line([x, y, *positions[target]], GRAY, 2)
            canvas.circle((x, y), 9, BLUE if is_ally else ORANGE)
            canvas.text((x, y), str(unit if is_ally else unit - game.num_allies), BLACK, anchor="mm")
            canvas.line([x - 10, y - 14, x - 10 + 20 * health_fractions[unit], y - 14], BLACK, 3)
        return "Allies are blue and enemies orange; bars show health"


def _convert_to_numpy(outputs: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: np.asarray(value) for name, value in outputs.items()}


def make_marine_team(render_mode: str | None = None) -> Team:
    """Return the battle of three marines against three marines."""
    return Team(Battle("3m", render_mode))


def make_stalker_team(render_mode: str | None = None) -> Team:
    """Return the battle of two stalkers against one spine crawler."""
    return Team(Battle("2s_vs_1sc", render_mode))
