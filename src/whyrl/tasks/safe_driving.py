"""Safe driving in MetaDrive, headless, with the PPO expert that MetaDrive ships."""

import atexit
import logging
import os
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

# These must load before Panda3D. They would otherwise bind to its copy of FreeType and corrupt the heap.
import PIL.ImageFont  # noqa: F401
import pygame.freetype  # noqa: F401
from gymnasium import spaces

from whyrl.core.errors import InputError, needs_extra
from whyrl.policies.network import Layer, NetworkAgent
from whyrl.policies.signature import Signature
from whyrl.tasks.base import FRAME_HEIGHT, FRAME_WIDTH, TaskEnv

with needs_extra("driving", "safe-driving", "metadrive-simulator==0.4.3"):
    from metadrive.engine.base_engine import BaseEngine
    from metadrive.envs.safe_metadrive_env import SafeMetaDriveEnv

#: The scenario is the seed modulo this value, which maps whyrl's reserved seeds (multiples of a million)
#: outside the first 9,000 scenarios.
SCENARIO_COUNT = 70_001
_EGO_FEATURES = (
    "left_edge",
    "right_edge",
    "heading",
    "speed",
    "steering",
    "last_steering",
    "last_throttle",
    "yaw_rate",
    "lane_offset",
)
_WAYPOINT_FEATURES = ("ahead", "aside", "radius", "direction", "angle")
_NEIGHBOR_FEATURES = ("ahead", "aside", "speed_ahead", "speed_aside")
#: The indices of the features that MetaDrive has changed from x to 1 - x since the expert was trained.
_MIRRORED_FEATURES = [10, 15]


@cache
def _get_shared_env() -> Any:
    """Return the one MetaDrive environment of this process."""
    # The first reset would otherwise download 3D assets, which headless physics does not use.
    BaseEngine.try_pull_asset = staticmethod(lambda: None)
    env = SafeMetaDriveEnv(
        {
            "use_render": False,
            "horizon": 1000,
            "log_level": logging.ERROR,
            "num_scenarios": SCENARIO_COUNT,
            "force_destroy": True,  # objects that are reused between episodes keep state, which breaks replay
            "store_map": False,
            "vehicle_config": {"lidar": {"num_others": 4}},
        }
    )
    atexit.register(env.close)  # Panda3D crashes at exit if it is still open
    return env


class SafeDriving(TaskEnv):
    """MetaDrive allows one engine in a process, so only the instance that was reset last can step."""

    feature_names = (
        *_EGO_FEATURES,
        *(f"waypoint_{index}_{name}" for index in range(2) for name in _WAYPOINT_FEATURES),
        *(f"car_{index}_{name}" for index in range(4) for name in _NEIGHBOR_FEATURES),
        *(f"lidar_{ray}" for ray in range(240)),
    )
    action_names = ("steering", "throttle")
    failure = "not info['arrive_dest']"
    one_per_process = True
    _active_instance: SafeDriving | None = None

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = spaces.Box(0, 1, (len(self.feature_names),), np.float32)
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        SafeDriving._active_instance = self
        scenario = int(self.np_random.integers(SCENARIO_COUNT)) if seed is None else seed % SCENARIO_COUNT
        return _get_shared_env().reset(seed=scenario)[0].astype(np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if SafeDriving._active_instance is not self:
            raise InputError("MetaDrive allows one live environment in a process. Reset this one first.")
        observation, reward, terminated, truncated, info = _get_shared_env().step(action)
        outcome = {name: bool(info[name]) for name in ("arrive_dest", "out_of_road", "crash")}
        return (
            observation.astype(np.float32),
            float(reward),
            bool(terminated),
            bool(truncated),
            outcome | {"total_cost": float(info["total_cost"])},
        )

    def _render_frame(self) -> np.ndarray:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        return _get_shared_env().render(mode="topdown", window=False, screen_size=(FRAME_WIDTH, FRAME_HEIGHT))


def load_expert() -> NetworkAgent:
    """Return the mean action of MetaDrive's PPO expert, from the weights in MetaDrive's package."""
    with (files("metadrive") / "examples/ppo_expert/expert_weights.npz").open("rb") as file:
        arrays = np.load(file)
        names = ("fc_1", "fc_2", "fc_out")
        weights = [arrays[f"default_policy/{name}/kernel"].T.copy() for name in names]
        biases = [arrays[f"default_policy/{name}/bias"] for name in names]
    biases[0] = biases[0] + weights[0][:, _MIRRORED_FEATURES].sum(axis=1)
    weights[0][:, _MIRRORED_FEATURES] *= -1
    layers = [
        Layer(weights[0], biases[0], "Tanh"),
        Layer(weights[1], biases[1], "Tanh"),
        Layer(weights[2][:2], biases[2][:2]),  # the other outputs are log standard deviations
    ]
    return NetworkAgent(
        layers,
        Signature("Box", (weights[0].shape[1],)),
        Signature("Box", (2,)),
        description="MetaDrive's PPO expert",
    )
