"""A feed-forward policy that runs in NumPy, and its file format."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import Env, spaces

from whyrl.core.errors import InputError
from whyrl.core.masks import get_choice_counts
from whyrl.io.files import Format, StoredWeights, write_weights
from whyrl.policies.activations import ACTIVATIONS
from whyrl.policies.agent import Agent, MaskBatch, create_unbound_error, list_masks
from whyrl.policies.env_setup import EnvSetup
from whyrl.policies.greedy import create_greedy_selector
from whyrl.policies.normalization import Normalizer
from whyrl.policies.signature import Signature, create_mismatch_error

FORMAT = Format("whyrl-network", 2)
_STORED_FIELDS = (
    "action_bounds",
    "rescale",
    "output_limit",
    "uses_masks",
    "requires_masks",
    "ignores_start",
    "exploration",
    "value_based",
    "deviations",
    "stochastic",
    "description",
    "assumptions",
)


class Layer(NamedTuple):
    """A dense layer.

    Attributes:
        weight: Of shape (output_size, input_size).
        bias: Of shape (output_size,).
        activation: A key of `ACTIVATIONS`.
    """

    weight: np.ndarray
    bias: np.ndarray
    activation: str = "Identity"


@dataclass(eq=False, repr=False)
class NetworkAgent(Agent):
    """Flattens an observation (discrete entries one-hot), applies dense layers, and selects an action.

    Attributes:
        layers: The layers, from input to output.
        observations: The observation space in training.
        actions: The action space in training.
        action_bounds: The flat lower and upper bounds of continuous actions in training, if known.
        rescale: Whether outputs in [-1, 1] are mapped to the action bounds. Otherwise they are clipped.
        output_limit: The absolute value at which outputs are clipped before rescaling.
        uses_masks: Whether actions that the environment's mask forbids are excluded.
        normalizer: The observation statistics.
        exploration: The probability of a uniformly random legal action, for a Discrete space.
        value_based: Whether the outputs are Q-values, and not logits.
        deviations: The standard deviation of each action of a Gaussian policy.
        stochastic: Whether actions are sampled from the logits or the Gaussian.
        ignores_start: Whether a discrete observation's value is its one-hot index, regardless of the
            space's `start`.
        check_env: Raises InputError if the environment contradicts an assumption of the loader.
    """

    layers: list[Layer]
    observations: Signature
    actions: Signature
    action_bounds: list[list[float]] | None = None
    rescale: bool = False
    output_limit: float = np.inf
    uses_masks: bool = True
    normalizer: Normalizer = field(default_factory=Normalizer)
    description: str = "neural network"
    assumptions: tuple[str, ...] = ()
    exploration: float = 0.0
    value_based: bool = False
    deviations: list[float] | None = None
    stochastic: bool = False
    requires_masks: bool = False
    ignores_start: bool = False
    env_setup: EnvSetup = field(default_factory=EnvSetup)
    check_env: Callable[[Env], None] | None = None
    _encode: Callable[[Any], np.ndarray] = field(init=False)
    _select_greedy_action: Callable[[np.ndarray], Any] = field(init=False)

    def __post_init__(self) -> None:
        self.reactive = not (self.exploration or self.stochastic)
        self._encode = _reject_observation
        self._operations = [
            (layer.weight.dot, layer.bias, ACTIVATIONS[layer.activation]) for layer in self.layers
        ]

    def wrap_env(self, env: Env) -> Env:
        env = super().wrap_env(env)
        if self.check_env:
            self.check_env(env)
        return env

    def bind_spaces(self, observations: spaces.Space, actions: spaces.Space) -> Self:
        self.observations.require_match(observations, "observations")
        input_size = self.layers[0].weight.shape[1]
        observation_size = spaces.flatdim(observations)
        if input_size != observation_size:
            raise create_mismatch_error(
                f"it takes {input_size} inputs, and the environment gives {observation_size}"
            )
        return self._create_bound_copy(observations, actions)

    def act(self, observation: Any, memory: Any = None, mask: Any = None, rng: Any = None) -> tuple[Any, Any]:
        return self._select_action(self._apply_layers(self._encode(observation)), mask, rng), None

    def act_batch(
        self, observations: Sequence[Any] | np.ndarray, masks: MaskBatch | None = None, rng: Any = None
    ) -> list[Any]:
        """Select the actions with one matrix product per layer. See `Agent.act_batch`.

        The outputs can differ from those of `act` in the last bits. The random draws are the same.
        """
        row_masks = list_masks(masks, len(observations))
        if not row_masks:
            return []
        features = np.stack([self._encode(observation) for observation in observations])
        for layer in self.layers:
            features = ACTIVATIONS[layer.activation](features @ layer.weight.T + layer.bias)
        return [
            self._select_action(outputs, mask, rng) for outputs, mask in zip(features, row_masks, strict=True)
        ]

    def action_values(self, observation: Any) -> np.ndarray | None:
        return self._apply_layers(self._encode(observation)) if self.actions.kind == "Discrete" else None

    def encode_observation(self, observation: Any) -> np.ndarray:
        """Return the first layer's input for `observation`, of shape (input_size,)."""
        return self._encode(observation)

    def fold_normalizer(self, observations: spaces.Space, actions: spaces.Space) -> Self:
        """Return a bound copy whose first layer includes the normalization, except for its clipping.

        Args:
            observations: The observation space.
            actions: The action space.
        """
        means = []
        stds = []
        for key in self.observations.keys or ("",):
            size = spaces.flatdim(observations[key] if key else observations)  # type: ignore[index]
            entry_mean, entry_std = self.normalizer.moments.get(key, (np.zeros(size), np.ones(size)))
            means.append(np.ravel(entry_mean))
            stds.append(np.ravel(entry_std))
        first_layer, *later_layers = self.layers
        weight = first_layer.weight / np.concatenate(stds)
        bias = first_layer.bias - weight @ np.concatenate(means)
        folded_layer = Layer(weight.astype(np.float32), bias.astype(np.float32), first_layer.activation)
        agent = replace(self, layers=[folded_layer, *later_layers], normalizer=Normalizer())
        return agent.bind_spaces(observations, actions)

    def to_stochastic(self) -> Self:
        """Return a copy that samples its actions, as the policy did in training."""
        if self.value_based or (self.actions.kind == "Box" and not self.deviations):
            raise InputError(
                f"`stochastic=True` needs a PPO or A2C policy without gSDE, and this is a {self.description}."
            )
        assumptions = [line for line in self.assumptions if "deterministic" not in line]
        assumptions.append("Actions are sampled, from a seeded stream.")
        return replace(self, stochastic=True, assumptions=tuple(assumptions))

    def save(self, path: Path) -> None:
        """Write the agent to `path` as safetensors. Every command accepts the file as a source."""
        write_weights(path, *self.to_stored())

    def to_stored(self) -> StoredWeights:
        arrays = self.normalizer.to_arrays()
        for index, layer in enumerate(self.layers):
            arrays[f"weight.{index}"] = layer.weight
            arrays[f"bias.{index}"] = layer.bias
        header = FORMAT.build_header(
            activations=[layer.activation for layer in self.layers],
            signatures=[asdict(self.observations), asdict(self.actions)],
            settings={name: getattr(self, name) for name in _STORED_FIELDS},
            env_setup=self.env_setup.to_json(),
        )
        return header, arrays

    @classmethod
    def restore(cls, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        """Return the agent for the `header` and `arrays` of a file of version 1 or 2."""
        layers = [
            Layer(arrays[f"weight.{index}"], arrays[f"bias.{index}"], activation)
            for index, activation in enumerate(header["activations"])
        ]
        observations, actions = map(Signature.from_json, header["signatures"])
        settings = dict(header["settings"])
        settings["assumptions"] = tuple(settings["assumptions"])
        settings["env_setup"] = EnvSetup.from_json(header.get("env_setup"))
        return cls(layers, observations, actions, normalizer=Normalizer.from_arrays(arrays), **settings)

    def _create_bound_copy(self, observations: spaces.Space, actions: spaces.Space) -> Self:
        self.actions.require_match(actions, "actions")
        if self.action_bounds and isinstance(actions, spaces.Box):
            env_bounds = [actions.low.ravel(), actions.high.ravel()]
            if not np.allclose(self.action_bounds, env_bounds, atol=1e-6):
                raise create_mismatch_error(
                    f"its actions span {self.action_bounds}, and the environment's {actions.low} to "
                    f"{actions.high}"
                )
        agent = copy.copy(self)
        agent._encode = self._create_encoder(observations)
        output_limit = self.output_limit if self.rescale else None
        agent._select_greedy_action = create_greedy_selector(actions, output_limit)
        return agent

    def _apply_layers(self, features: np.ndarray) -> np.ndarray:
        """Return the outputs for one encoded observation, of shape (output_size,)."""
        for multiply, bias, activation in self._operations:
            features = activation(multiply(features) + bias)
        return features

    def _select_action(self, outputs: np.ndarray, mask: Any, rng: Any) -> Any:
        # Every step consumes the same number of draws, so a branch's stream stays aligned with its episode's.
        if self.stochastic and rng is not None:
            outputs = (outputs + self._sample_noise(len(outputs), rng)).astype(np.float32)
        if self.exploration and rng is not None:
            exploration_draw, action_draw = rng.random(2)
            if exploration_draw < self.exploration:
                legal_indices = np.arange(len(outputs)) if mask is None else np.flatnonzero(mask)
                outputs = np.zeros_like(outputs)
                outputs[legal_indices[int(action_draw * len(legal_indices))]] = 1
        if mask is not None and self.uses_masks:
            if len(mask) == 2 * len(outputs):  # MultiBinary with one logit per bit: the score of 0 is 0
                outputs = np.column_stack([np.zeros_like(outputs), outputs]).ravel()
            outputs = np.where(mask, outputs, -np.inf)
        return self._select_greedy_action(outputs)

    def _sample_noise(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Return noise that, added to the outputs, makes the greedy action a sample of the policy."""
        scale = self.deviations or 1
        if self.actions.kind == "Box":
            return rng.normal(0, scale, size)
        if self.actions.kind == "MultiBinary" and not self.requires_masks:  # one logit per bit
            return rng.logistic(0, scale, size)
        return rng.gumbel(0, scale, size)

    def _create_encoder(self, space: spaces.Space, key: str = "") -> Callable[[Any], np.ndarray]:
        """Return the function from an observation, or its Dict entry `key`, to a float32 vector."""
        if isinstance(space, spaces.Dict) and not key:
            encoders = {name: self._create_encoder(space[name], name) for name in self.observations.keys}
            return lambda value: np.concatenate([encode(value[name]) for name, encode in encoders.items()])
        if self.ignores_start and np.any(getattr(space, "start", 0)):
            return partial(_encode_from_zero, space)
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.Tuple | spaces.Dict):
            if key in self.normalizer.moments:  # statistics of the flattened vector
                encode = self._create_encoder(spaces.flatten_space(space), key)
                return lambda value: encode(spaces.flatten(space, value))
            return lambda value: np.asarray(spaces.flatten(space, value), np.float32)
        if key not in self.normalizer.moments:
            return lambda value: np.asarray(value, np.float32).ravel()
        self.normalizer.require_shape(key, space.shape)
        return lambda value: self.normalizer.apply(value, key).ravel()


def _reject_observation(observation: Any) -> np.ndarray:
    raise create_unbound_error()


def _encode_from_zero(space: spaces.Space, value: Any) -> np.ndarray:
    """Return the one-hot encoding of `value` as if `space` started at 0."""
    counts = get_choice_counts(space)
    if not all(0 <= index < count for index, count in zip(np.ravel(value), counts, strict=True)):
        raise create_mismatch_error(
            f"it encodes {space} from 0, as Stable-Baselines3 does, and cannot take {value}"
        )
    return np.asarray(spaces.flatten(space, value + getattr(space, "start", 0)), np.float32)
