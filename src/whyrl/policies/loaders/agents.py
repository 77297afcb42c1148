"""Turns the parts that a loader read into an agent."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from whyrl.core.errors import InputError, describe_exception
from whyrl.policies.agent import Agent, create_unbound_error
from whyrl.policies.loaders.builder import PolicyBuilder
from whyrl.policies.loaders.checkpoint import Checkpoint, format_names
from whyrl.policies.loaders.inputs import InputEncoding
from whyrl.policies.loaders.options import CheckpointOptions
from whyrl.policies.loaders.stages import Affine, Clip, Stage, has_memory, make_bounds_affine, run_stages
from whyrl.policies.loaders.unused_tensors import check_unused_tensors
from whyrl.policies.network import Layer, NetworkAgent
from whyrl.policies.normalization import Normalizer
from whyrl.policies.signature import Signature, create_mismatch_error


@dataclass(eq=False, repr=False)
class CheckpointAgent(Agent):
    """A file of weights before its environment is known. `bind_spaces` runs `load_policy` on it."""

    checkpoint: Checkpoint
    options: CheckpointOptions
    load_policy: Callable[[PolicyBuilder], None]
    description: str
    stochastic: bool = False

    def act(self, observation: Any, memory: Any = None, mask: Any = None, rng: Any = None) -> tuple[Any, Any]:
        raise create_unbound_error()

    def bind_spaces(self, observations: spaces.Space, actions: spaces.Space) -> Agent:
        builder = PolicyBuilder(self.checkpoint, self.options, observations, actions, self.description)
        try:
            self.load_policy(builder)
        except InputError:
            raise
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            if self.options.config is None:
                raise
            raise InputError(
                f"{self.options.config.path} is not a valid configuration of a {self.description} "
                f"({describe_exception(error)}). Name another with `agent_config=PATH`, or pass "
                "`agent_config='none'`."
            ) from error
        return build_agent(builder, self.stochastic)


@dataclass(eq=False, repr=False)
class StagedAgent(Agent):
    """A policy that is more than a chain of dense layers. `head` picks the action from the stages' output."""

    encoding: InputEncoding
    stages: Sequence[Stage]
    head: NetworkAgent
    observations: Signature = field(init=False)

    def __post_init__(self) -> None:
        self.observations = Signature.create(self.encoding.space)
        self.description = self.head.description
        self.assumptions = self.head.assumptions
        self.reactive = self.head.reactive and not has_memory(self.stages)

    def bind_spaces(self, observations: spaces.Space, actions: spaces.Space) -> Self:
        self.observations.require_match(observations, "observations")
        agent = copy.copy(self)
        agent.head = self.head.bind_spaces(_make_vector_space(spaces.flatdim(actions)), actions)
        return agent

    def act(self, observation: Any, memory: Any = None, mask: Any = None, rng: Any = None) -> tuple[Any, Any]:
        outputs, states = run_stages(self.stages, self.encoding.encode(observation), memory)
        return self.head.act(outputs, None, mask, rng)[0], states if has_memory(self.stages) else None

    def action_values(self, observation: Any) -> np.ndarray | None:
        if has_memory(self.stages):
            return None
        return self.head.action_values(run_stages(self.stages, self.encoding.encode(observation), None)[0])


def build_agent(builder: PolicyBuilder, stochastic: bool) -> Agent:
    """Return a NetworkAgent if the policy is a plain chain of dense layers, and otherwise a StagedAgent.

    Args:
        builder: The policy's parts.
        stochastic: Whether actions are sampled from the policy's distribution.
    """
    observation_space = builder.observation_space
    statistics = builder.statistics
    unused_assumptions = check_unused_tensors(builder)
    _check_sizes(builder)
    stages, rescale = _simplify_output(builder)
    settings: dict[str, Any] = {
        "rescale": rescale,
        "uses_masks": True,
        "value_based": builder.score_kind == "q_values",
        "description": builder.description,
        "assumptions": (*_list_assumptions(builder), *unused_assumptions),
    }
    if builder.action_std is not None and not isinstance(stages[-1], Clip):
        std = np.broadcast_to(builder.action_std.ravel(), builder.action_size)
        scale = make_bounds_affine(*builder.get_action_bounds()).scale if rescale else 1
        settings["deviations"] = (std / scale).tolist()
    if _is_dense_chain(builder, stages, rescale):
        if statistics:
            shape = observation_space.shape
            moments = {"": (statistics.mean.reshape(shape), statistics.divisor.reshape(shape))}
            settings["normalizer"] = Normalizer(moments, statistics.limit)
        if any(isinstance(stage, Affine) for stage in builder.stages):  # the layers now depend on the bounds
            settings["action_bounds"] = [bound.tolist() for bound in builder.get_action_bounds()]
        layers: Any = stages
        return _make_network(layers, observation_space, builder, stochastic, settings)
    size = builder.action_size
    identity = Layer(np.eye(size, dtype=np.float32), np.zeros(size, np.float32))
    head = _make_network([identity], _make_vector_space(size), builder, stochastic, settings)
    normalization: list[Stage] = []
    if statistics:
        mean, divisor, limit, _ = statistics
        normalization = [lambda x: np.clip((x - mean) / divisor, -limit, limit).astype(np.float32)]
    return StagedAgent(builder.encoding, [*builder.input_stages, *normalization, *stages], head)


def _check_sizes(builder: PolicyBuilder) -> None:
    """Raise InputError unless the stages lead from the flattened observation to the flattened action."""
    input_size = builder.encoding.size
    statistics = builder.statistics
    if statistics and len(statistics.mean) != input_size:
        raise create_mismatch_error(
            f"its statistics are for {len(statistics.mean)} inputs, and there are {input_size}"
        )
    try:
        output_size = len(run_stages(builder.stages, np.zeros(input_size, np.float32), None)[0])
    except ValueError:
        output_size = None
    if output_size != builder.action_size:
        raise create_mismatch_error(
            f"its dense layers are {builder.checkpoint.describe_layers(builder.used_layers)}, and it must "
            f"lead from {input_size} inputs to {builder.action_size} outputs"
        )


def _simplify_output(builder: PolicyBuilder) -> tuple[list[Stage], bool]:
    """Return the stages without the clipping and scaling that a NetworkAgent does, and its `rescale`."""
    stages = list(builder.stages)
    if not builder.is_continuous:
        return stages, False
    low, high = builder.get_action_bounds()
    while isinstance(clip := stages[-1], Clip) and np.all((clip.low <= low) & (clip.high >= high)):
        stages.pop()
    affine = stages[-1] if isinstance(stages[-1], Affine) else Affine(1.0)
    *body, layer = stages[:-1] if affine is stages[-1] else stages
    if not isinstance(layer, Layer):
        return stages, False
    if layer.activation == "Identity":
        weight = (layer.weight.T * affine.scale).T
        return [*body, Layer(weight.astype(np.float32), affine(layer.bias).astype(np.float32))], False
    if layer.activation == "Tanh" and np.allclose(affine(-1), low) and np.allclose(affine(1), high):
        return [*body, layer], True
    return stages, False


def _is_dense_chain(builder: PolicyBuilder, stages: Sequence[Stage], rescale: bool) -> bool:
    """Return whether the policy has the form that NetworkAgent stores and retraining reproduces."""
    layers = [stage for stage in stages if isinstance(stage, Layer)]
    return (
        len(layers) == len(stages)
        and len({layer.activation for layer in layers[:-1]}) <= 1
        and (rescale or layers[-1].activation == "Identity")
        and builder.encoding.is_default
        and not builder.input_stages
        and (builder.statistics is None or isinstance(builder.observation_space, spaces.Box))
    )


def _list_assumptions(builder: PolicyBuilder) -> list[str]:
    if builder.is_continuous:
        decision = "Actions are deterministic, and clipped to the bounds of the action space."
    else:
        decision = "Actions are deterministic: the highest score, among the legal ones if there is a mask."
    return [
        f"Its dense layers are {format_names(builder.used_layers)}. No code in the file ran.",
        *builder.encoding.list_assumptions(),
        builder.statistics.description if builder.statistics else "Observations are not normalised.",
        *builder.assumptions,
        decision,
    ]


def _make_network(
    layers: list[Layer],
    input_space: spaces.Space,
    builder: PolicyBuilder,
    stochastic: bool,
    settings: dict[str, Any],
) -> NetworkAgent:
    network = NetworkAgent(
        layers, Signature.create(input_space), Signature.create(builder.action_space), **settings
    )
    if stochastic:
        if not network.deviations and builder.score_kind != "logits":
            raise InputError(
                "`stochastic=True` needs a categorical policy, or a Gaussian one with a fixed standard "
                f"deviation, and {builder.checkpoint.path} is not known to hold either. Leave it out."
            )
        network = network.to_stochastic()
    return network.bind_spaces(input_space, builder.action_space)


def _make_vector_space(size: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, (size,))
