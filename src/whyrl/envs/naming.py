"""Feature and action names that depend on an environment's model or configuration."""

import logging
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from whyrl.core.optional import get_loaded_module
from whyrl.core.spaces import SpaceSpec, create_encoder
from whyrl.envs.known import KnownEnv, get_env_family, get_known_env
from whyrl.envs.reseeding import preserve_globals, seed_globals

_LOGGER = logging.getLogger(__name__)
_PROBE_SEEDS = (0, 1, 2)
_AXES = ("x", "y", "z")
_QUATERNION = ("quat_w", "quat_x", "quat_y", "quat_z")
_SPIN = ("spin_x", "spin_y", "spin_z")
# The suffixes of a joint's entries in qpos and in qvel, in the order of MuJoCo's mjtJoint.
_JOINT_SUFFIXES = (
    ((*_AXES, *_QUATERNION), ("vx", "vy", "vz", *_SPIN)),  # free
    (_QUATERNION, _SPIN),  # ball
    (("position",), ("velocity",)),  # slide
    (("angle",), ("velocity",)),  # hinge
)


def infer_names(env: gym.Env) -> KnownEnv:
    """Return the built-in entry for `env`, with the names that its configuration or MuJoCo model gives."""
    family = get_env_family(env)
    known = get_known_env(family)
    if family == "highway_env.AbstractEnv":
        return _add_highway_names(env.unwrapped, known)
    if family == "minigrid.MiniGridEnv":
        return known._replace(feature_names=_list_minigrid_features(env))
    mujoco = get_loaded_module("mujoco")
    model = getattr(env.unwrapped, "model", None)
    data = getattr(env.unwrapped, "data", None)
    if mujoco and isinstance(model, mujoco.MjModel) and isinstance(data, mujoco.MjData):
        with preserve_globals():
            return known._replace(
                feature_names=_match_mujoco_features(env), control_names=_list_actuator_names(model)
            )
    return known


def _add_highway_names(env: Any, known: KnownEnv) -> KnownEnv:
    observation = env.observation_type
    action = env.action_type
    if type(observation).__name__ == "KinematicObservation":
        vehicles = ["ego", *(f"vehicle_{index}" for index in range(1, observation.vehicles_count))]
        names = (f"{vehicle}_{feature}" for vehicle in vehicles for feature in observation.features)
        known = known._replace(feature_names=tuple(names))
    if type(action).__name__ == "DiscreteMetaAction":
        labels = (label.lower().replace("_", " ") for label in action.actions.values())
        return known._replace(action_names=tuple(labels))
    if type(action).__name__ == "ContinuousAction":
        controls = {"acceleration": action.longitudinal, "steering": action.lateral}
        return known._replace(control_names=tuple(name for name, is_used in controls.items() if is_used))
    return known


def _list_minigrid_features(env: gym.Env) -> tuple[str, ...]:
    """The view is indexed [column, row, channel]. The agent is in the middle of the last row, facing up."""
    size = env.get_wrapper_attr("agent_view_size")
    view_names = []
    for column, row in np.ndindex(size, size):
        offset = column - size // 2
        side = f"_{'left' if offset < 0 else 'right'}_{abs(offset)}" if offset else ""
        view_names += [f"{channel}_ahead_{size - 1 - row}{side}" for channel in ("object", "color", "state")]
    space = env.observation_space
    wrapper = env
    while isinstance(wrapper, gym.Wrapper):
        if type(wrapper).__name__ in ("FullyObsWrapper", "SymbolicObsWrapper"):  # these show the whole map
            return ()
        wrapper = wrapper.env
    if isinstance(space, spaces.Dict):
        return ("direction", *view_names) if list(space)[:2] == ["direction", "image"] else ()
    return tuple(view_names) if space.shape == (size, size, 3) else ()


def _list_actuator_names(model: Any) -> tuple[str, ...]:
    """An actuator with no name takes that of its joint."""
    names = []
    for index in range(model.nu):
        drives_joint = model.actuator_trntype[index] == 0  # mjTRN_JOINT
        joint_name = _get_joint_name(model, model.actuator_trnid[index, 0]) if drives_joint else ""
        names.append(model.actuator(index).name or joint_name or f"action[{index}]")
    return tuple(names)


def _get_joint_name(model: Any, index: int) -> str:
    name = model.joint(index).name.removesuffix("_joint")
    return name or model.body(model.jnt_bodyid[index]).name or f"joint_{index}"


def _match_mujoco_features(env: gym.Env) -> tuple[str, ...]:
    """Name each feature that equals exactly one entry of qpos, qvel or sensordata in every probe state.

    Matching by value needs no knowledge of how the environment or its wrappers build the observation.
    """
    base: Any = env.unwrapped
    if not isinstance(env.action_space, spaces.Box) or env.has_wrapper_attr("feature_names"):
        return ()
    encode = create_encoder(env.observation_space)
    action = np.clip(np.zeros_like(env.action_space.low), env.action_space.low, env.action_space.high)
    observations = []
    states = []
    for seed in _PROBE_SEEDS:
        seed_globals(seed)
        try:
            env.reset(seed=seed)
            observations.append(encode(env.step(action)[0]).ravel())
        except Exception as error:  # a rollout that meets the same error reports its message, seed and step
            _LOGGER.warning("The features are unnamed: a zero action raised %s.", type(error).__name__)
            return ()
        states.append(np.concatenate([base.data.qpos, base.data.qvel, base.data.sensordata]))
    state_names = _list_state_names(base.model)
    state_columns = np.transpose(states)
    spec = SpaceSpec.create(env.observation_space)
    if spec.is_image:
        return ()
    names = []
    for index, column in enumerate(np.transpose(observations)):
        matches = np.flatnonzero(np.isclose(column, state_columns, rtol=1e-6, atol=0).all(axis=1))
        is_unique = len(matches) == 1 and column.any() and state_names[matches[0]] not in names
        names.append(state_names[matches[0]] if is_unique else spec.get_entry_name(index))
    return tuple(names)


def _list_state_names(model: Any) -> list[str]:
    """Return a name for each entry of qpos, qvel and sensordata, in that order."""
    names = [
        f"{_get_joint_name(model, joint)}_{suffix}"
        for array_index in (0, 1)
        for joint in range(model.njnt)
        for suffix in _JOINT_SUFFIXES[model.jnt_type[joint]][array_index]
    ]
    for sensor, size in enumerate(model.sensor_dim):
        name = model.sensor(sensor).name or f"sensor_{sensor}"
        names += [name] if size == 1 else [f"{name}_{entry}" for entry in range(size)]
    return names
