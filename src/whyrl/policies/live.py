"""Adapts objects that are already in memory: models, torch modules and functions."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from whyrl.core.errors import InputError
from whyrl.core.optional import get_loaded_module
from whyrl.policies.agent import Agent
from whyrl.policies.loaders.sb3_live import adapt_model, has_predict
from whyrl.policies.torch_module import ModuleAgent


def adapt_agent(source: Any, normalize: str | Path | None = None) -> Agent:
    """Return `source` as an Agent.

    Args:
        source: An Agent, a model with Stable-Baselines3's `predict`, a torch module, an exported program,
            or a function from one observation to one action.
        normalize: For a model, its VecNormalize file or "none".
    """
    if isinstance(source, Agent):
        return source
    if isinstance(source, type):
        raise InputError(f"{source.__name__} is a class. Pass an instance of it as the agent.")
    if has_predict(source):
        return adapt_model(source, normalize)
    torch = get_loaded_module("torch")
    if torch and isinstance(source, torch.export.ExportedProgram):
        return ModuleAgent(source.module())
    if torch and isinstance(source, torch.nn.Module):
        return ModuleAgent(source)
    if callable(source):
        return FunctionAgent(source)
    raise InputError(
        f"An object of type {type(source).__name__} cannot act. Pass an agent file, a Stable-Baselines3 "
        "model, a torch module, a whyrl.Agent, or a function from one observation to one action."
    )


class FunctionAgent(Agent):
    """Calls `function`, which maps one observation to one action."""

    assumptions = ("It takes one observation and returns one action.",)

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function
        self.description = f"function {getattr(function, '__name__', type(function).__name__)}"

    def act(
        self, observation: Any, memory: Any = None, mask: Any = None, rng: Any = None
    ) -> tuple[Any, None]:
        return self.function(observation), None
