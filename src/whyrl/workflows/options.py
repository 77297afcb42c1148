"""The keyword options that the public functions share, and their check at run time."""

import annotationlib
import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from whyrl.core.errors import InputError

if TYPE_CHECKING:
    from whyrl.runners.cache import RolloutCache


class SimulatorOptions(TypedDict, total=False):
    """How the environment is created and run.

    Attributes:
        env_args: Keyword arguments for the environment's constructor.
        reset_options: The `options` argument of every `reset` call.
        max_steps: The step limit of an episode. Default: the environment's limit, or 10,000.
        workers: The number of worker processes. Default: one per CPU core.
        ray: The address of a running Ray cluster to simulate on.
        hang_timeout: Seconds without progress after which a simulation counts as hung. 0 disables it.
        journal: A disk cache of finished rollouts, from which an interrupted run resumes.
    """

    env_args: Mapping[str, Any] | None
    reset_options: Mapping[str, Any] | None
    max_steps: int | None
    workers: int | None
    ray: str | None
    hang_timeout: int
    journal: RolloutCache | None


class LoadOptions(TypedDict, total=False):
    """What an agent's file does not determine.

    Attributes:
        normalize: The file of observation statistics (VecNormalize, or .npz for weights), or "none".
        activation: For a file of weights: the hidden activation, such as "tanh", or "HIDDEN,OUTPUT".
        layers: For a file of weights: the names or prefixes of the policy's layers, separated by commas.
        frame_stack: The number of recent observations that the agent takes as one input.
        stochastic: Whether to sample actions from the policy's distribution.
        original: For a patch whose file does not contain the patched agent: that agent.
        agent_config: The training configuration of an rsl_rl, rl_games or skrl checkpoint, or "none".
        action_output: For an exported model: the name or index of the output that holds the action.
        action_scale: For an exported model: "clip", "rescale" or "tanh", to map its output to a Box.
        lenient: Whether to ignore the options that do not apply to the agent. `compare` always does.
    """

    normalize: str | Path | None
    activation: str | None
    layers: str | None
    frame_stack: int | None
    stochastic: bool
    original: Any
    agent_config: str | Path | None
    action_output: str | None
    action_scale: str | None
    lenient: bool


class RunOptions(SimulatorOptions, LoadOptions, total=False):
    """The options of every function that loads an agent and simulates it."""


class UnknownKeywordError(InputError, TypeError):
    """A function was called with a keyword that it does not have."""


def require_known_keywords(function: Callable[..., Any], names: Iterable[str], options_type: Any) -> None:
    """Raise UnknownKeywordError, with the closest valid keyword, for a name that `options_type` lacks.

    Args:
        function: The public function that was called.
        names: The keys of its `**options`.
        options_type: The TypedDict that declares those keys.
    """
    for name in names:
        if name in options_type.__optional_keys__:
            continue
        signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
        valid_names = set(options_type.__optional_keys__)
        for parameter in signature.parameters.values():
            if parameter.kind is not parameter.VAR_KEYWORD:
                valid_names.add(parameter.name)
        message = f"{function.__name__}() got an unexpected keyword argument {name!r}."
        if matches := difflib.get_close_matches(name, valid_names, n=1):
            raise UnknownKeywordError(f"{message} Did you mean {matches[0]!r}?")
        raise UnknownKeywordError(f"{message} Its keywords are {', '.join(sorted(valid_names))}.")


def select_options(options: Mapping[str, Any], options_type: Any) -> Any:
    """Return the entries of `options` that the TypedDict `options_type` declares."""
    return {name: value for name, value in options.items() if name in options_type.__optional_keys__}
