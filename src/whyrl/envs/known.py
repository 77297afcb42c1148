"""Names, failure rules and endings of widely used environments."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from whyrl.core.episode import Episode


class EndingDescription(NamedTuple):
    """How an episode ended, as predicates of a sentence whose subject is the episode."""

    kind: str  # the same for all episodes that ended this way, such as "crashed"
    text: str  # with this episode's details, such as "crashed at step 194"


#: Takes an episode and its observations by feature name, which lacks any that a wrapper renamed.
EndingDescriber = Callable[[Episode, Mapping[str, np.ndarray]], EndingDescription | None]


def describe_event(kind: str, episode: Episode) -> EndingDescription:
    """Describe an event at the last step of `episode`."""
    return EndingDescription(kind, f"{kind} at step {episode.length - 1}")


def _describe_termination(negative: str, positive: str | None = None) -> EndingDescriber:
    """Return a describer that uses `positive`, if given, where the final reward is above zero."""

    def describe_ending(episode: Episode, features: Mapping[str, np.ndarray]) -> EndingDescription | None:
        if not episode.terminated:
            return None
        return describe_event(positive if positive and episode.rewards[-1] > 0 else negative, episode)

    return describe_ending


def _describe_lander(episode: Episode, features: Mapping[str, np.ndarray]) -> EndingDescription | None:
    if episode.terminated:
        if episode.rewards[-1] > 0:
            return describe_event("came to rest", episode)
        is_outside = "x" in features and abs(features["x"][-1]) >= 1
        return describe_event("flew out of bounds" if is_outside else "crashed", episode)
    if not {"left_leg", "right_leg"} <= features.keys():
        return None
    # Box2D can report a contact left over from the previous episode at reset.
    contact_steps = np.flatnonzero((features["left_leg"][1:] == 1) | (features["right_leg"][1:] == 1))
    if not len(contact_steps):
        kind = "ran out of time without touching down"
        return EndingDescription(kind, kind)
    return EndingDescription(
        "touched down and never came to rest",
        f"touched down at step {contact_steps[0]} and never came to rest",
    )


def _describe_cart_pole(episode: Episode, features: Mapping[str, np.ndarray]) -> EndingDescription | None:
    if not episode.terminated or "position" not in features:
        return None
    is_outside = abs(features["position"][-1]) > 2.4
    return describe_event("left the track" if is_outside else "dropped the pole", episode)


def _describe_walker(episode: Episode, features: Mapping[str, np.ndarray]) -> EndingDescription | None:
    if not episode.terminated:
        return None
    return describe_event("fell" if episode.rewards[-1] <= -100 else "reached the end", episode)


class KnownEnv(NamedTuple):
    """Built-in metadata of an environment class.

    Attributes:
        feature_names: A name for each entry of the flattened observation.
        action_names: A name for each value of a discrete action.
        control_names: A name for each entry of a continuous action.
        failure: The default failure rule.
        describe_ending: Describes how an episode ended.
        keeps_state_on_reset: Whether state survives `reset`, so that every rollout needs a new instance.
    """

    feature_names: tuple[str, ...] = ()
    action_names: tuple[str, ...] = ()
    control_names: tuple[str, ...] = ()
    failure: str | None = None
    describe_ending: EndingDescriber | None = None
    keeps_state_on_reset: bool = False


_LEG_FEATURES = ("hip_angle", "hip_speed", "knee_angle", "knee_speed", "contact")
_MOUNTAIN_CAR = KnownEnv(
    ("position", "velocity"),
    ("push left", "coast", "push right"),
    ("force",),
    "not terminated",
    _describe_termination("reached the goal"),
)
_FALLING_ROBOT = KnownEnv(failure="terminated", describe_ending=_describe_termination("fell"))

#: By top-level package and class name.
KNOWN_ENVS = {
    "gymnasium.AcrobotEnv": KnownEnv(
        ("cos_1", "sin_1", "cos_2", "sin_2", "spin_1", "spin_2"),
        ("torque -1", "no torque", "torque +1"),
        failure="not terminated",
        describe_ending=_describe_termination("reached the target height"),
    ),
    "gymnasium.AntEnv": KnownEnv(
        failure="terminated", describe_ending=_describe_termination("left the healthy height range")
    ),
    "gymnasium.BipedalWalker": KnownEnv(
        (
            *("hull_angle", "hull_spin", "vx", "vy"),
            *(f"leg_{leg}_{name}" for leg in (1, 2) for name in _LEG_FEATURES),
            *(f"lidar_{index}" for index in range(10)),
        ),
        control_names=("leg_1_hip", "leg_1_knee", "leg_2_hip", "leg_2_knee"),
        failure="not terminated or final_reward <= -100",  # a fall pays -100
        describe_ending=_describe_walker,
        keeps_state_on_reset=True,  # its Box2D world
    ),
    "gymnasium.CartPoleEnv": KnownEnv(
        ("position", "velocity", "angle", "spin"),
        ("push left", "push right"),
        failure="terminated",
        describe_ending=_describe_cart_pole,
    ),
    "gymnasium.CliffWalkingEnv": KnownEnv(
        ("cell",),
        ("up", "right", "down", "left"),
        failure="not terminated",
        describe_ending=_describe_termination("reached the goal"),
    ),
    "gymnasium.Continuous_MountainCarEnv": _MOUNTAIN_CAR,
    "gymnasium.FrozenLakeEnv": KnownEnv(
        ("cell",),
        ("left", "down", "right", "up"),
        failure="final_reward <= 0",
        describe_ending=_describe_termination("fell into a hole", "reached the goal"),
    ),
    "gymnasium.HopperEnv": _FALLING_ROBOT,
    "gymnasium.HumanoidEnv": _FALLING_ROBOT,
    "gymnasium.InvertedDoublePendulumEnv": _FALLING_ROBOT,
    "gymnasium.InvertedPendulumEnv": _FALLING_ROBOT,
    "gymnasium.LunarLander": KnownEnv(
        ("x", "y", "vx", "vy", "angle", "spin", "left_leg", "right_leg"),
        ("do nothing", "fire left engine", "fire main engine", "fire right engine"),
        ("main engine", "side engines"),
        "not terminated or final_reward < 0",  # a crash pays -100, and coming to rest +100
        _describe_lander,
    ),
    "gymnasium.MountainCarEnv": _MOUNTAIN_CAR,
    "gymnasium.PendulumEnv": KnownEnv(("cos_angle", "sin_angle", "spin"), control_names=("torque",)),
    "gymnasium.TaxiEnv": KnownEnv(
        ("state",),
        ("south", "north", "east", "west", "pick up", "drop off"),
        failure="not terminated",
        describe_ending=_describe_termination("delivered the passenger"),
    ),
    "gymnasium.Walker2dEnv": _FALLING_ROBOT,
    "highway_env.AbstractEnv": KnownEnv(),
    "minigrid.MiniGridEnv": KnownEnv(
        action_names=("turn left", "turn right", "forward", "pick up", "drop", "toggle", "done"),
        failure="final_reward <= 0",
        describe_ending=_describe_termination("ended without reaching the goal", "reached the goal"),
    ),
}
# Their environments are all subclasses of one base. A subclass of Gymnasium's may change anything.
_BASE_CLASSES = ("highway_env.AbstractEnv", "minigrid.MiniGridEnv")


def get_env_family(env: gym.Env) -> str | None:
    """Return the key of `env` in KNOWN_ENVS, or None."""
    class_name, *base_names = (
        f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(env.unwrapped).__mro__
    )
    if class_name in KNOWN_ENVS:
        return class_name
    return next((name for name in base_names if name in _BASE_CLASSES), None)


def get_known_env(family: str | None) -> KnownEnv:
    """Return the entry for `family`, or an empty one."""
    return KNOWN_ENVS.get(family or "", KnownEnv())
