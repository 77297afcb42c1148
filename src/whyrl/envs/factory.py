"""Creates environments from an id, a reference, a callable or an instance, here or in a worker."""

import difflib
import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, get_env_id, load_env_creator, parse_env_id

from whyrl.core.errors import InputError, describe_exception
from whyrl.core.redaction import find_secrets
from whyrl.core.spaces import NUMERIC_SPACES, iterate_leaf_spaces
from whyrl.envs.team import as_gymnasium
from whyrl.policies.importing import import_module, import_reference, is_reference

EnvSource = str | gym.Env | Callable[..., gym.Env]
_GYMNASIUM_EXTRAS = {"mujoco": "mujoco", "phys2d": "jax", "tabular": "jax"}


@dataclass(frozen=True)
class EnvFactory:
    """Creates instances of one environment.

    Attributes:
        name: The environment's name in messages and results.
        build: Returns a Gymnasium or PettingZoo environment.
        is_instance: Whether `build` returns the user's own instance, which is never copied.
        reset_options: The `options` of every reset.
        secrets: Credentials among the arguments, which are removed from errors and infos.
        wrappers: Applied to each instance, in order.
    """

    name: str
    build: Callable[..., Any]
    is_instance: bool = False
    reset_options: Mapping[str, Any] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()
    wrappers: tuple[Callable[[gym.Env], gym.Env], ...] = ()

    @classmethod
    def resolve(
        cls,
        source: EnvSource,
        arguments: Mapping[str, Any],
        max_steps: int | None,
        reset_options: Mapping[str, Any],
        default_arguments: Mapping[str, Any] | None = None,
    ) -> Self:
        """Return the factory for `source`.

        Args:
            source: A Gymnasium id, a `module:name` reference, a callable or an instance.
            arguments: Keyword arguments for the environment.
            max_steps: Replaces the time limit of a registered environment.
            reset_options: The `options` of every reset.
            default_arguments: The arguments used in the agent's training. They apply only to an id.
        """
        secrets = (*find_secrets(arguments), *find_secrets(reset_options))
        environment = cls._resolve_source(source, arguments, max_steps, default_arguments or {})
        return replace(environment, reset_options=dict(reset_options), secrets=secrets)

    @classmethod
    def _resolve_source(
        cls,
        source: EnvSource,
        arguments: Mapping[str, Any],
        max_steps: int | None,
        default_arguments: Mapping[str, Any],
    ) -> Self:
        source = as_gymnasium(source)
        if isinstance(source, gym.Env):
            if arguments:
                raise InputError(
                    f"`env_args` ({', '.join(arguments)}) cannot change an environment that is already "
                    "built. Pass its id."
                )
            name = source.spec.id if source.spec else type(source.unwrapped).__name__
            return cls(name, lambda: source, is_instance=True)
        if callable(source):
            return cls(getattr(source, "__name__", "factory"), functools.partial(source, **arguments))
        if not isinstance(source, str):
            raise InputError(
                f"An object of type {type(source).__name__} is not an environment. Pass a Gymnasium id, "
                "one (not vectorised) Gymnasium or PettingZoo environment, or a function that makes one."
            )
        module, _, name = source.rpartition(":")
        if module:
            import_module(module)  # which may register the id after the colon
        if is_reference(source) and name not in gym.registry:
            return cls(source, functools.partial(import_reference(source), **arguments))
        spec = _find_spec(name)
        limit = {"max_episode_steps": max_steps} if max_steps else {}
        keywords: dict[str, Any] = {**default_arguments, **limit, **arguments}
        return cls(spec.id, functools.partial(gym.make, spec, **keywords))

    def enable_rendering(self) -> Self:
        """Return a factory that passes `render_mode="rgb_array"`. Its `make` fails if that is refused."""
        if self.is_instance:
            return self
        return replace(self, build=functools.partial(self.build, render_mode="rgb_array"))

    def make(self) -> gym.Env:
        """Return a wrapped instance. Raises InputError if creation fails or a space is not numeric."""
        try:
            env = as_gymnasium(self.build())
        except (Exception, SystemExit) as error:
            raise _wrap_creation_error(self.name, error, secrets=self.secrets) from error
        if not isinstance(env, gym.Env):
            raise InputError(
                f"{self.name} gave a {type(env).__name__}, not a gymnasium.Env. Return one, unvectorised."
            )
        if not all(isinstance(leaf, NUMERIC_SPACES) for _, leaf in iterate_leaf_spaces(env.action_space)):
            raise InputError(f"{self.name} has actions {env.action_space}. Wrap it so that they are numbers.")
        if not any(
            isinstance(leaf, NUMERIC_SPACES) for _, leaf in iterate_leaf_spaces(env.observation_space)
        ):
            raise InputError(
                f"{self.name} observes {env.observation_space}. Wrap it so that it gives numbers."
            )
        for wrap in self.wrappers:
            env = wrap(env)
        return env


def _find_spec(env_id: str) -> EnvSpec:
    """Return the registered spec with its class loaded, so that a worker needs no registration of its own."""
    spec = gym.registry.get(env_id) or _find_latest_version(env_id)
    try:
        creator: Any = spec.entry_point
        if isinstance(creator, str):
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                creator = load_env_creator(creator)
    except Exception as error:
        raise _wrap_creation_error(env_id, error, str(spec.entry_point)) from error
    return replace(spec, entry_point=creator, order_enforce=False, disable_env_checker=True)


def _find_latest_version(env_id: str) -> EnvSpec:
    try:
        namespace, name, version = parse_env_id(env_id)
    except gym.error.Error as error:
        raise InputError(f"{env_id!r} is not an environment id. Use one such as LunarLander-v3.") from error
    versions = [spec for spec in gym.registry.values() if (spec.namespace, spec.name) == (namespace, name)]
    if not versions:
        similar_ids = difflib.get_close_matches(env_id, gym.registry, n=1)
        suggestion = f"Did you mean {similar_ids[0]}? " if similar_ids else ""
        raise InputError(
            f"No environment {env_id} is registered. {suggestion}"
            f"If a package registers it, install that and use `env='package:{env_id}'`."
        )
    latest = max(versions, key=lambda spec: spec.version or 0)
    if version is None:
        return latest
    problem = "is retired" if version < (latest.version or 0) else "does not exist"
    raise InputError(f"{get_env_id(namespace, name, version)} {problem}. Use `env={latest.id!r}`.")


def _wrap_creation_error(
    name: str, error: BaseException, entry_point: str = "", secrets: tuple[str, ...] = ()
) -> InputError:
    if isinstance(error, InputError):
        return error
    if not isinstance(error, gym.error.DependencyNotInstalled | ImportError):
        return InputError(
            f"Creating {name} raised {describe_exception(error, secrets)}. Check `env` and `env_args`."
        )
    extras = [
        extra
        for package, extra in _GYMNASIUM_EXTRAS.items()
        if entry_point.startswith(f"gymnasium.envs.{package}")
    ]
    if extras:
        return InputError(
            f'{name} needs a package that is not installed. Run: pip install "gymnasium[{extras[0]}]"'
        )
    return InputError(
        f"{name} needs a package that is not installed ({describe_exception(error)}). Install it with pip."
    )
