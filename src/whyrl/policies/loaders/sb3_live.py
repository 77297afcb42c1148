"""An agent from a model in memory that has Stable-Baselines3's `predict`."""

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from whyrl.core.errors import InputError
from whyrl.policies.agent import Agent
from whyrl.policies.env_setup import EnvSetup
from whyrl.policies.loaders.sb3_evidence import TrainingEvidence, to_batch
from whyrl.policies.loaders.sb3_policy import SB3Policy, UnsupportedPolicy, add_action_wrapper, get_family
from whyrl.policies.loaders.sb3_statistics import (
    NORMALIZE_HINT,
    Statistics,
    apply_choice,
    proceed_without_file,
    skip_normalization,
)
from whyrl.policies.normalization import Normalizer

_LIBRARIES = ("stable_baselines3.", "sb3_contrib.")


def has_predict(source: Any) -> bool:
    """Whether `source` has a `predict` method with a `deterministic` parameter."""
    return hasattr(source, "predict") and "deterministic" in inspect.signature(source.predict).parameters


class PredictAgent(Agent):
    """Any object with Stable-Baselines3's `predict`, which covers recurrent and custom policies."""

    def __init__(self, model: Any, statistics: Statistics) -> None:
        self.model = model
        self.normalizer = statistics.normalizer
        self._check_env = statistics.check
        self.description = f"model {type(model).__name__}"
        self.assumptions = ("It acts through predict(deterministic=True).", statistics.assumption)
        self._parameters = set(inspect.signature(model.predict).parameters)
        if any(base.__module__.startswith(_LIBRARIES) for base in type(model).__mro__):
            self.requires_masks = "action_masks" in self._parameters
            self.env_setup = add_action_wrapper(EnvSetup(), model.action_space)
            self.assumptions += tuple(self.env_setup.list_assumptions())

    def wrap_env(self, env: Any) -> Any:
        env = super().wrap_env(env)
        if self._check_env:
            self._check_env(env)
        return env

    def act(self, observation: Any, memory: Any = None, mask: Any = None, rng: Any = None) -> tuple[Any, Any]:
        offered = {"state": memory, "episode_start": np.array([memory is None]), "action_masks": mask}
        arguments = {name: value for name, value in offered.items() if name in self._parameters}
        return self.model.predict(self.normalizer.apply(observation), deterministic=True, **arguments)


def adapt_model(model: Any, normalize: str | Path | None = None) -> Agent:
    """Return the agent that acts as `model.predict(deterministic=True)`.

    Args:
        model: An object for which `has_predict` is true.
        normalize: A VecNormalize file, or "none". By default, those of the model's environment.
    """
    statistics = _select_statistics(model, normalize)
    if not (type(model).__module__.startswith(_LIBRARIES) and hasattr(model, "policy")):
        return PredictAgent(model, statistics)
    try:
        policy = SB3Policy(
            family=get_family(type(model.policy).__module__),
            settings=model.policy_kwargs,
            use_sde=model.use_sde,
            weights={
                name: tensor.cpu().float().numpy().copy()
                for name, tensor in model.policy.state_dict().items()
            },
            observation_space=model.observation_space,
            action_space=model.action_space,
        )
        agent = policy.to_agent(statistics.normalizer, (statistics.assumption,), EnvSetup())
    except UnsupportedPolicy:
        # The policy alone can be sent to workers; the model holds its environment and replay buffer.
        return PredictAgent(model.policy, statistics)
    return replace(agent, check_env=statistics.check)


def _select_statistics(model: Any, normalize: str | Path | None) -> Statistics:
    name = f"The {type(model).__name__} model"
    evidence = TrainingEvidence(
        last=to_batch(getattr(model, "_last_obs", None)),
        original=to_batch(getattr(model, "_last_original_obs", None)),
        observation_space=getattr(model, "observation_space", None),
        is_trained=bool(getattr(model, "num_timesteps", 0)),
        is_off_policy=hasattr(model, "replay_buffer"),
        is_last_current=not hasattr(model, "n_delta"),  # ARS
    )
    if normalize is not None:
        return apply_choice(name, evidence, normalize)
    if wrapper := model.get_vec_normalize_env() if hasattr(model, "get_vec_normalize_env") else None:
        return _read_wrapper(name, wrapper, evidence)
    if evidence.last and getattr(model, "env", None) is not None:  # `load` with an env clears `_last_obs`
        return skip_normalization("the model's environment has no VecNormalize")
    return proceed_without_file(name, evidence, evidence.infer_normalization())


def _read_wrapper(name: str, wrapper: Any, evidence: TrainingEvidence) -> Statistics:
    normalizer = Normalizer.create(wrapper)
    if not normalizer.moments:
        return skip_normalization("the model's VecNormalize normalises rewards only")
    running = wrapper.obs_rms.values() if isinstance(wrapper.obs_rms, dict) else [wrapper.obs_rms]
    # Training updates the statistics at every step, so these were created after it.
    is_new = all(moment.count < wrapper.num_envs + 1 for moment in running)
    if evidence.is_trained and not evidence.last and (is_new or evidence.infer_normalization() is False):
        raise InputError(
            f"{name} was loaded into a VecNormalize that it was not trained with. {NORMALIZE_HINT}"
        )
    return Statistics(
        normalizer, "Observations are normalised with the model's VecNormalize statistics, frozen."
    )
