"""The wrappers and constructor arguments of an agent's training environment, as data."""

import importlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import gymnasium as gym

from whyrl.core.errors import InputError, describe_exception, needs_extra
from whyrl.core.redaction import find_secrets, format_arguments

#: Replaces a Python object, which is never constructed, and a secret, which is never stored.
UNREADABLE = "<unreadable>"

_ZOO_COPIES = "whyrl.policies.zoo_wrappers"
_GYMNASIUM = "gymnasium.wrappers"
_ZOO = ("rl_zoo3.", "utils.")  # the Zoo's package was `utils` before version 1.6.2
_GYM = ("gymnasium.wrappers.", "gym.wrappers.")
_MINIGRID = ("minigrid.wrappers.", "gym_minigrid.wrappers.")


class KnownWrapper(NamedTuple):
    """An entry of the allow-list.

    Attributes:
        prefixes: The packages under which a configuration may name it.
        module: The module that whyrl imports it from.
        class_name: Its name in `module`, if that is not the configured name.
        equivalents: Other class names that show it to be present.
    """

    prefixes: tuple[str, ...]
    module: str
    class_name: str = ""
    equivalents: tuple[str, ...] = ()


KNOWN_WRAPPERS = {
    "TimeFeatureWrapper": KnownWrapper((*_ZOO, "sb3_contrib."), _ZOO_COPIES),
    "HistoryWrapperObsDict": KnownWrapper(_ZOO, _ZOO_COPIES, "HistoryWrapper"),
    "DoneOnSuccessWrapper": KnownWrapper(_ZOO, _ZOO_COPIES, "TruncatedOnSuccessWrapper"),
    "YAMLCompatResizeObservation": KnownWrapper(_ZOO, _GYMNASIUM, "ResizeObservation"),
    "flatten_dict_observations": KnownWrapper(_ZOO, _GYMNASIUM, "FlattenObservation"),
    "GrayScaleObservation": KnownWrapper(_GYM, _GYMNASIUM, "GrayscaleObservation"),
    "ZeroBasedActions": KnownWrapper(("whyrl.",), _ZOO_COPIES),
    "AtariWrapper": KnownWrapper(
        ("stable_baselines3.",),
        "stable_baselines3.common.atari_wrappers",
        equivalents=("WarpFrame", "AtariPreprocessing"),
    ),
    **dict.fromkeys(
        (
            "ActionNoiseWrapper",
            "ActionSmoothingWrapper",
            "DelayedRewardWrapper",
            "FrameSkip",
            "HistoryWrapper",
            "MaskVelocityWrapper",
            "TruncatedOnSuccessWrapper",
        ),
        KnownWrapper(_ZOO, _ZOO_COPIES),
    ),
    **dict.fromkeys(
        (
            "ClipAction",
            "FilterObservation",
            "FlattenObservation",
            "GrayscaleObservation",
            "RescaleAction",
            "ResizeObservation",
            "TimeLimit",
        ),
        KnownWrapper(_GYM, _GYMNASIUM),
    ),
    **dict.fromkeys(
        (
            "FlatObsWrapper",
            "FullyObsWrapper",
            "ImgObsWrapper",
            "OneHotPartialObsWrapper",
            "RGBImgObsWrapper",
            "RGBImgPartialObsWrapper",
        ),
        KnownWrapper(_MINIGRID, "minigrid.wrappers"),
    ),
}


class WrapperSpec(NamedTuple):
    """A wrapper's dotted `path`, which is only compared with the allow-list, and its keyword arguments."""

    path: str
    arguments: Mapping[str, Any] = {}

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def known(self) -> KnownWrapper | None:
        entry = KNOWN_WRAPPERS.get(self.name)
        return entry if entry and self.path.startswith(entry.prefixes) else None

    def __str__(self) -> str:
        return f"{self.name}({_format_arguments(self.arguments)})" if self.arguments else self.name

    def is_present(self, env: gym.Env) -> bool:
        """Whether a wrapper around `env`, or one of its base classes, has this class name."""
        names = {self.name, *((self.known.class_name, *self.known.equivalents) if self.known else ())}
        return any(base.__name__ in names for layer in _list_layers(env) for base in type(layer).__mro__)


@dataclass(frozen=True)
class EnvSetup:
    """What must be added to a registered environment to obtain the one that an agent was trained in.

    Attributes:
        wrappers: From the innermost to the outermost.
        env_args: Keyword arguments of the environment's constructor.
        env_id: The id of the training environment, where it is known.
    """

    wrappers: tuple[WrapperSpec, ...] = ()
    env_args: Mapping[str, Any] = field(default_factory=dict)
    env_id: str | None = None
    # Filled in the main process and pickled with the agent, since a worker may lack the registration.
    _time_limits: dict[str, int | None] = field(default_factory=dict, compare=False, repr=False)

    def __bool__(self) -> bool:
        return bool(self.wrappers or self.env_args)

    def wrap(self, env: gym.Env) -> gym.Env:
        """Return `env` inside the wrappers that it lacks. Raises InputError if that cannot be done."""
        self._require_env_args(env)
        # TimeLimit is around nearly every environment, so its presence says nothing about its limit.
        is_present = [spec.name != "TimeLimit" and spec.is_present(env) for spec in self.wrappers]
        present_count = max((index + 1 for index, found in enumerate(is_present) if found), default=0)
        for spec in self.wrappers[:present_count]:
            if not spec.is_present(env):
                outer_name = self.wrappers[present_count - 1].name
                raise InputError(
                    f"The agent was trained with {spec} inside {outer_name}, and the environment has only "
                    f"{outer_name}. Build it with both wrappers or with neither."
                )
        for index in range(present_count, len(self.wrappers)):
            env = self._apply_wrapper(index, env)
        return env

    def get_default_env_args(self) -> dict[str, Any]:
        """Return the `env_args` whose values could be read."""
        return {name: value for name, value in self.env_args.items() if UNREADABLE not in repr(value)}

    def list_assumptions(self) -> list[str]:
        """Return one sentence for each way in which this setup changes the environment."""
        lines = []
        if self.wrappers:
            names = ", ".join(map(str, self.wrappers))
            lines.append(f"Training wrappers: {names}. Those that the environment lacks are added.")
        if self.env_args:
            lines.append(
                f"Training arguments: {_format_arguments(self.env_args)}. They are the defaults for an "
                "environment id; a factory or a built environment keeps its own."
            )
        for spec in self.wrappers:
            if spec.name == "AtariWrapper":
                lines.append(
                    "Unless its arguments say otherwise, AtariWrapper ends an episode at the first lost "
                    "life and clips rewards, so a return is not the game's score."
                )
            elif spec.name == "ZeroBasedActions":
                lines.append("Actions count from 0, as in training: Stable-Baselines3 ignores `start`.")
        return lines

    def to_json(self) -> dict[str, Any]:
        wrappers = [[spec.path, dict(spec.arguments)] for spec in self.wrappers]
        env_args = {
            name: UNREADABLE if find_secrets({name: value}) else value
            for name, value in self.env_args.items()
        }
        return {"wrappers": wrappers, "env_args": env_args, "env_id": self.env_id}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any] | None) -> Self:
        """Return the setup that `to_json` gave `fields` for, or an empty one for None."""
        if not fields:
            return cls()
        wrappers = tuple(WrapperSpec(path, arguments) for path, arguments in fields["wrappers"])
        return cls(wrappers, fields["env_args"], fields["env_id"])

    def _require_env_args(self, env: gym.Env) -> None:
        if (env_spec := env.unwrapped.spec) is None:
            return  # built without gym.make, so its arguments are not recorded
        for name, value in self.env_args.items():
            if name not in env_spec.kwargs and name != "max_episode_steps":
                raise InputError(
                    f"The agent was trained with {_format_arguments({name: value})}, and {env_spec.id} was "
                    f"built without {name}. Pass it in `env_args`, or set it in your factory."
                )

    def _apply_wrapper(self, index: int, env: gym.Env) -> gym.Env:
        spec = self.wrappers[index]
        if not spec.known or UNREADABLE in repr(spec.arguments):
            raise InputError(
                f"The agent was trained with the wrapper {spec.path}, which whyrl cannot rebuild. Pass "
                f"`env='module:factory'`, with a wrapper class named {spec.name} around the environment."
            )
        arguments = {
            name: tuple(value) if isinstance(value, list) else value for name, value in spec.arguments.items()
        }
        if spec.name == "TimeFeatureWrapper" and (time_limit := self._get_time_limit(index, env)):
            arguments["max_steps"] = time_limit  # the original also prefers the limit to its argument
        if spec.known.module.startswith("stable_baselines3."):
            with needs_extra("sb3", f"The agent's training wrapper {spec.name}"):
                importlib.import_module(spec.known.module)
        try:
            module = importlib.import_module(spec.known.module)
            return getattr(module, spec.known.class_name or spec.name)(env, **arguments)
        except Exception as error:
            raise InputError(
                f"The agent was trained with {spec}, and adding it to this environment raised "
                f"{describe_exception(error)}. Pass the environment that the agent was trained in."
            ) from error

    def _get_time_limit(self, index: int, env: gym.Env) -> int | None:
        """Return the training episode limit under wrapper `index`. `env` may have `max_steps` instead."""
        sources = [self.env_args, *(spec.arguments for spec in self.wrappers[:index])]
        if limits := [source["max_episode_steps"] for source in sources if source.get("max_episode_steps")]:
            return limits[-1]
        env_id = env.unwrapped.spec.id if env.unwrapped.spec else ""
        if env_id not in self._time_limits:
            env_spec = gym.registry.get(self.env_id or "") or gym.registry.get(env_id) or env.spec
            self._time_limits[env_id] = env_spec.max_episode_steps if env_spec else None
        return self._time_limits[env_id]


def _list_layers(env: gym.Env) -> Iterator[gym.Env]:
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def _format_arguments(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={text}" for name, text in format_arguments(arguments).items())
