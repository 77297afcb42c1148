"""The step loop, in which an agent acts in an environment."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from whyrl.core import heartbeat
from whyrl.core.branch import Branch
from whyrl.core.episode import Episode, Window
from whyrl.core.errors import InputError, describe_exception
from whyrl.core.intervention import Override, add_jitter, create_open_window
from whyrl.core.masks import flatten_mask, get_choice_counts
from whyrl.core.redaction import redact_text
from whyrl.core.seeding import Stream
from whyrl.core.spaces import create_encoder, decode_value
from whyrl.envs import reseeding
from whyrl.envs.env_metadata import build_space_specs
from whyrl.envs.factory import EnvFactory
from whyrl.policies.agent import Agent
from whyrl.runners.action_validation import create_action_validator

_IMMUTABLE_TYPES = (float, int, np.generic)  # a reward that is an array may be overwritten by the next step
_RESET_STEP = -1
#: (observation, info) -> the flat boolean mask of legal actions
MaskReader = Callable[[Any, Mapping[str, Any]], np.ndarray]


class RolloutSpec(NamedTuple):
    """How a rollout departs from simply running the agent.

    Attributes:
        prefix_actions: The actions of the first steps, which are taken without calling the agent.
        window: The steps at which `override` is called.
        override: Replaces the agent's action.
        noise: Entropy with which every generator is reseeded at `window.start`.
    """

    prefix_actions: Sequence[Any] = ()
    window: Window = Window(-1, -1)
    override: Override | None = None
    noise: tuple[int, ...] | None = None


def build_rollout_spec(branch: Branch, action_space: gym.Space) -> RolloutSpec:
    """Return what a rollout must do from the start of `branch.window` on."""
    window = branch.window
    seed = branch.episode.seed or 0
    override = None
    if branch.intervention:
        override = branch.intervention.create_override(action_space, seed, window)
    if not branch.noise:
        return RolloutSpec((), window, override)
    noise = (*branch.noise, seed)
    if not branch.jitter:
        return RolloutSpec((), window, override, noise)
    override = add_jitter(override, window.stop - window.start, action_space, branch.jitter, noise)
    return RolloutSpec((), create_open_window(window.start), override, noise)


class RolloutContext:
    """An environment and an agent that is bound to its spaces.

    Attributes:
        environment: The factory that created `env`.
        env: The live environment.
        agent: The agent.
        max_steps: The limit on an episode's length.
        observation: The shape and feature names of an observation.
        action: The shape and names of an action.
        encode_observation: Converts an observation to the array that an episode stores.
        encode_action: The same for an action.
        conform: Converts an agent's action to the action space's form, or raises InputError.
    """

    def __init__(self, environment: EnvFactory, env: gym.Env, agent: Agent, max_steps: int) -> None:
        self.environment = environment
        self.env = env
        self.agent = agent
        self.max_steps = max_steps
        self.observation, self.action = build_space_specs(env)
        self.encode_observation = create_encoder(env.observation_space)
        self.encode_action = int if self.action.is_choice else create_encoder(env.action_space)
        self.validate_action = create_action_validator(env.action_space)

    def decode_actions(self, actions: np.ndarray) -> list[Any]:
        """Return recorded `actions`, of shape (steps, ...), as the environment received them."""
        space = self.env.action_space
        if isinstance(space, spaces.Discrete):
            return actions.tolist()
        if isinstance(space, spaces.Box):  # keep the agent's dtype, which affects the arithmetic
            return list(actions.reshape(-1, *space.shape).copy())
        return [decode_value(space, row) for row in actions]


class Rollout:
    """An episode in progress. Creating one resets the environment.

    Args:
        context: The environment and the agent.
        seed: The reset seed, which also seeds the agent and the global generators.
        max_steps: Replaces `context.max_steps`.
        memory: The agent's initial memory.

    Attributes:
        seen: The latest observation, as the environment returned it.
        observations: Every observation so far, encoded. Likewise `actions`, `rewards` and `masks`.
    """

    def __init__(
        self, context: RolloutContext, seed: int, max_steps: int | None = None, memory: Any = None
    ) -> None:
        self.context = context
        self.seed = seed
        self.id: int | str = seed
        self.memory = memory
        self.agent_rng = np.random.default_rng((Stream.AGENT, seed))
        self.observations: list[np.ndarray] = []
        self.actions: list[Any] = []
        self.rewards: list[Any] = []
        self.masks: list[np.ndarray] = []
        self.terminated = False
        self.truncated = False
        self._max_steps = max_steps or context.max_steps
        self._spec = RolloutSpec()
        reseeding.seed_globals(seed)
        context.env.action_space.seed(seed)
        heartbeat.mark_start(seed, _RESET_STEP)
        try:
            self.observation, self.info = _reset_env(context.env, seed, context.environment.reset_options)
            self.observations.append(context.encode_observation(self.observation))
            self._read_mask = create_mask_reader(context.env, self.observation, self.info)
            if context.agent.requires_masks and not self._read_mask:
                raise InputError(
                    f"The agent was trained with action masks, and {context.environment.name} gives none. "
                    "Pass the environment with its action_masks() method, or with action_mask in its info."
                )
        except (Exception, SystemExit) as error:
            raise self._wrap_error(error, _RESET_STEP) from error
        finally:
            heartbeat.mark_stop()

    @property
    def ended(self) -> bool:
        return self.terminated or self.truncated or len(self.rewards) >= self._max_steps

    def get_mask(self) -> np.ndarray | None:
        """Return the actions that are legal now, or None if the environment has no masks."""
        return self._read_mask(self.observation, self.info) if self._read_mask else None

    def advance(self, spec: RolloutSpec, until: int | None = None) -> Rollout:
        """Follow `spec` up to but not including step `until`, or to the end. Return this rollout."""
        if self.ended:
            return self
        self._spec = spec
        stop_step = self._max_steps if until is None else min(until, self._max_steps)
        # The loop takes nearly all of the run time, so it reads only local variables.
        context = self.context
        prefix_actions, (window_start, window_stop), override, noise = spec
        prefix_length = len(prefix_actions)
        act = context.agent.act
        step_env = context.env.step
        read_mask = self._read_mask
        encode_observation = context.encode_observation
        encode_action = context.encode_action
        validate_action = context.validate_action
        observations = self.observations
        actions = self.actions
        rewards = self.rewards
        agent_rng = self.agent_rng
        observation = self.observation
        info = self.info
        memory = self.memory
        mask = None
        is_agent_running = False
        terminated = False
        truncated = False
        heartbeat.mark_start(self.seed, len(rewards))
        heartbeat_fields = heartbeat.fields
        try:
            for step in range(len(rewards), stop_step):
                heartbeat_fields[heartbeat.STEP] = step
                if step == window_start and noise:
                    memory = reseeding.reseed_generators(context.env, agent_rng, memory, noise)
                if read_mask:
                    mask = read_mask(observation, info)
                    self.masks.append(mask)
                if step < prefix_length:
                    action = prefix_actions[step]
                else:
                    is_agent_running = True
                    action, memory = act(observation, memory, mask, agent_rng)
                    action = validate_action(action)
                    is_agent_running = False
                    if override and window_start <= step < window_stop:
                        action = override(step - window_start, action, mask, observations[-1])
                actions.append(encode_action(action))
                observation, reward, terminated, truncated, info = step_env(action)
                observations.append(encode_observation(observation))
                rewards.append(reward if isinstance(reward, _IMMUTABLE_TYPES) else np.asarray(reward).item())
                if terminated or truncated:
                    break
        except (Exception, SystemExit) as error:
            raise self._wrap_error(error, len(rewards), is_agent_running) from error
        finally:
            heartbeat.mark_stop()
        self.observation = observation
        self.info = info
        self.memory = memory
        self.terminated = bool(terminated)
        self.truncated = bool(truncated)
        return self

    def step(self, action: Any) -> Rollout:
        """Take one step with `action`. Return this rollout."""
        step_count = len(self.rewards) + 1
        return self.advance(RolloutSpec([action] * step_count), step_count)

    def to_episode(self) -> Episode:
        """Return the steps so far. Raises InputError if they hold a NaN or an infinity."""
        step_count = len(self.rewards)
        try:
            episode = Episode(
                id=self.id,
                seed=self.seed,
                observations=np.array(self.observations).reshape(
                    step_count + 1, *self.context.observation.shape
                ),
                actions=np.array(self.actions),
                rewards=np.array(self.rewards, np.float64).reshape(step_count),
                terminated=self.terminated,
                truncated=self.truncated or not self.terminated,
                info=_select_scalars(self.info, self.context.environment.secrets),
                masks=np.array(self.masks) if self.masks else None,
            )
        except Exception as error:
            raise self._wrap_error(error, step_count - 1) from error
        arrays = (episode.observations, episode.actions, episode.rewards)
        if any(array.dtype.kind == "f" and not np.isfinite(array).all() for array in arrays):
            self._require_finite()
        return episode

    def _wrap_error(self, error: BaseException, step: int, is_agent: bool = False) -> InputError:
        """Return `error` as an InputError that names its source, seed and step."""
        self._require_finite()  # an earlier NaN is the more likely cause
        if isinstance(error, InputError):
            return type(error)(*error.args)
        source = self._format_error_source(is_agent)
        cause = describe_exception(error, self.context.environment.secrets)
        advice = "Check that it suits this environment" if is_agent else "Fix the environment"
        return InputError(f"{source} raised {cause} {self._format_error_location(step)}. {advice}.")

    def _require_finite(self) -> None:
        """Raise InputError for the earliest NaN or infinity among the observations, actions and rewards."""
        transitions = zip_longest(self.observations, self.actions, self.rewards, fillvalue=0)
        for step, transition in enumerate(transitions):
            for kind, value in zip(("observation", "action", "reward"), transition, strict=True):
                entries = np.ravel(value)
                if entries.dtype.kind == "f" and not np.isfinite(entries).all():
                    raise self._create_non_finite_error(kind, entries, step)

    def _create_non_finite_error(self, kind: str, entries: np.ndarray, step: int) -> InputError:
        index = np.flatnonzero(~np.isfinite(entries))[0]
        value = f"a NaN {kind}" if math.isnan(entries[index]) else f"an infinite {kind}"
        if kind == "observation" and len(entries) == self.context.observation.size:
            value += f" ({self.context.observation.get_entry_name(index)})"
        source = self._format_error_source(is_agent=kind == "action")
        return InputError(
            f"{source} gave {value} {self._format_error_location(step)}. "
            "Fix it, or wrap it so that it gives finite numbers."
        )

    def _format_error_source(self, is_agent: bool) -> str:
        return "The agent" if is_agent else f"The environment {self.context.environment.name}"

    def _format_error_location(self, step: int) -> str:
        if step == _RESET_STEP:
            return f"on reset with seed {self.seed}"
        location = f"at step {step} of seed {self.seed}"
        if self._spec.override and step >= self._spec.window.start:
            location += f", in a branch that took other legal actions from step {self._spec.window.start}"
        return location


def create_mask_reader(env: gym.Env, observation: Any, info: Mapping[str, Any]) -> MaskReader | None:
    """Return a function that reads the action mask, or None if `env` gives none.

    The mask comes from `action_masks()`, or from an `action_mask` in the reset's `info` or `observation`.
    """
    if not get_choice_counts(env.action_space):
        return None
    flatten = partial(flatten_mask, env.action_space)
    if env.has_wrapper_attr("action_masks"):
        get_masks = env.get_wrapper_attr("action_masks")
        return lambda observation, info: flatten(get_masks())
    if "action_mask" in info:
        return lambda observation, info: flatten(info["action_mask"])
    if isinstance(observation, dict) and "action_mask" in observation:
        return lambda observation, info: flatten(observation["action_mask"])
    return None


def _reset_env(env: gym.Env, seed: int, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    # An environment may mutate its options, or lack the parameter.
    result = env.reset(seed=seed, options=copy.deepcopy(dict(options))) if options else env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise InputError(
            "The environment's reset must return (observation, info). Update it to Gymnasium's API."
        )
    return result


def _select_scalars(info: Mapping[str, Any], secrets: Sequence[str]) -> dict[str, Any]:
    """Return the entries that are one number or string, including arrays and tensors of one element."""
    scalars: dict[str, Any] = {}
    for key, value in info.items():
        if hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1:
            value = value.item()
        if isinstance(value, str):
            scalars[str(key)] = redact_text(value, secrets) if secrets else value
        elif isinstance(value, bool | int | float):
            scalars[str(key)] = value
    return scalars
