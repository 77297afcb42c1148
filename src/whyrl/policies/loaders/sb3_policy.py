"""Turns the weights of a Stable-Baselines3 or sb3-contrib policy into a NetworkAgent."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from whyrl.core.masks import get_choice_counts
from whyrl.policies.activations import ACTIVATIONS
from whyrl.policies.env_setup import EnvSetup, WrapperSpec
from whyrl.policies.feature_extractors import (
    FeatureExtractorAgent,
    ImageEncoder,
    WeightAndBias,
    is_image_space,
)
from whyrl.policies.network import Layer, NetworkAgent
from whyrl.policies.normalization import Normalizer
from whyrl.policies.signature import Signature


class UnsupportedPolicy(Exception):
    """The policy computes something that its weights alone do not determine."""


class Family(NamedTuple):
    """The algorithms whose policies come from one module.

    Attributes:
        name: What `whyrl check` calls them.
        activation: The default of `activation_fn`.
        stacks: The modules between the features and the action, in order.
        is_squashed: Whether the action passes through tanh and spans its bounds.
        is_off_policy: Whether training uses a replay buffer.
    """

    name: str
    activation: str
    stacks: tuple[str, ...]
    is_squashed: bool = False
    is_off_policy: bool = False


_ACTOR_CRITIC = ("mlp_extractor.shared_net", "mlp_extractor.policy_net", "action_net")
_ACTOR = ("actor.latent_pi", "actor.mu")
FAMILIES = {
    "stable_baselines3.common.policies": Family("PPO/A2C", "Tanh", _ACTOR_CRITIC),
    "stable_baselines3.dqn.policies": Family("DQN", "ReLU", ("q_net.q_net",), is_off_policy=True),
    "stable_baselines3.sac.policies": Family("SAC", "ReLU", _ACTOR, True, True),
    "stable_baselines3.td3.policies": Family("TD3/DDPG", "ReLU", ("actor.mu",), True, True),
    "sb3_contrib.ars.policies": Family("ARS", "ReLU", ("action_net",)),
    "sb3_contrib.common.maskable.policies": Family("MaskablePPO", "Tanh", _ACTOR_CRITIC),
    "sb3_contrib.common.recurrent.policies": Family("RecurrentPPO", "Tanh", _ACTOR_CRITIC),
    "sb3_contrib.crossq.policies": Family("CrossQ", "ReLU", _ACTOR, True, True),
    "sb3_contrib.qrdqn.policies": Family(
        "QR-DQN", "ReLU", ("quantile_net.quantile_net",), is_off_policy=True
    ),
    "sb3_contrib.tqc.policies": Family("TQC", "ReLU", _ACTOR, True, True),
}
_PLAIN_EXTRACTORS = r"stable_baselines3\.common\.torch_layers\.((Flatten|Combined)Extractor|NatureCNN)'"
_EXTRACTOR_PREFIXES = ("pi_", "q_net.", "quantile_net.", "actor.", "")  # the policy's own comes first
_RENORM_TENSORS = {"ra_mean", "ra_var", "steps", "scale", "bias"}
_ZERO_BASED = WrapperSpec("whyrl.ZeroBasedActions")


def add_action_wrapper(env_setup: EnvSetup, action_space: spaces.Space) -> EnvSetup:
    """Return `env_setup`, with actions counted from 0 if the `action_space` of training has a `start`."""
    if not np.any(getattr(action_space, "start", 0)):
        return env_setup
    return replace(env_setup, wrappers=(*env_setup.wrappers, _ZERO_BASED))


def get_family(module: str) -> Family:
    """Return the family of the policy classes in `module`. Raises UnsupportedPolicy for any other."""
    if module not in FAMILIES:
        raise UnsupportedPolicy(f"its policy class comes from {module}")
    return FAMILIES[module]


@dataclass(frozen=True)
class SB3Policy:
    """The facts about a policy that an archive and a live model both give."""

    family: Family
    settings: Mapping[str, object]  # policy_kwargs, with classes as themselves or as their repr
    use_sde: bool
    weights: Mapping[str, np.ndarray]
    observation_space: spaces.Space
    action_space: spaces.Space

    def to_agent(
        self, normalizer: Normalizer, assumptions: tuple[str, ...], env_setup: EnvSetup
    ) -> NetworkAgent:
        """Return the agent that acts as `predict(deterministic=True)` does on normalised observations.

        Args:
            normalizer: The statistics of the training observations.
            assumptions: Sentences on how the policy and `normalizer` were found.
            env_setup: The wrappers and arguments of the training environment.
        """
        family = self.family
        action_space = self.action_space
        activation = self._get_activation()
        extractors: dict[str, Any] = {
            "image_encoders": self._read_image_encoders(),
            "lstm_layers": self._read_lstm(),
        }
        *hidden, (weight, bias) = self._read_dense_layers(*family.stacks)
        if family.name == "QR-DQN":  # the mean over quantiles is linear, so it folds into the last layer
            (action_count,) = get_choice_counts(action_space)
            weight = weight.reshape(-1, action_count, weight.shape[1]).mean(0)
            bias = bias.reshape(-1, action_count).mean(0)
        # ARSPolicy squashes by default. ARSLinearPolicy does not, and has neither layers nor a net_arch.
        is_ars_mlp = family.name == "ARS" and bool(hidden or "net_arch" in self.settings)
        is_rescaled = isinstance(action_space, spaces.Box) and (
            family.is_squashed or _is_true(self.settings.get("squash_output", is_ars_mlp))
        )
        has_tanh = is_rescaled and (family.is_squashed or self.use_sde or family.name == "ARS")
        output_limit = np.inf
        if family.stacks == _ACTOR and "actor.mu.0.weight" in self.weights:  # gSDE clips the mean
            output_limit = float(np.tanh(float(str(self.settings.get("clip_mean", 2.0)))))
        is_gaussian = "log_std" in self.weights and not self.use_sde
        is_maskable = family.name == "MaskablePPO"
        actions = Signature.create(action_space)
        create_agent: Any = NetworkAgent
        if any(extractors.values()):
            create_agent = partial(FeatureExtractorAgent, **extractors)
        return create_agent(
            [
                *(Layer(*pair, activation) for pair in hidden),
                Layer(weight, bias, "Tanh" if has_tanh else "Identity"),
            ],
            Signature.create(self.observation_space),
            replace(actions, starts=(0,) * len(actions.starts)),
            _get_bounds(action_space),
            rescale=is_rescaled,
            output_limit=output_limit,
            uses_masks=is_maskable,
            requires_masks=is_maskable,
            ignores_start=True,
            value_based="DQN" in family.name,
            deviations=np.exp(self.weights["log_std"]).tolist() if is_gaussian else None,
            normalizer=normalizer,
            description=f"Stable-Baselines3 {family.name} policy",
            assumptions=(*self._list_assumptions(hidden), *assumptions),
        ).with_env_setup(add_action_wrapper(env_setup, action_space))

    def _list_assumptions(self, hidden: list[WeightAndBias]) -> list[str]:
        sizes = " and ".join(str(len(bias)) for _, bias in hidden) or "none"
        is_stated = "activation_fn" in self.settings
        source = "stated by the model" if is_stated else f"the default for {self.family.name}"
        lines = [
            f"Hidden layers: {sizes}. Activation: {self._get_activation()}, {source}.",
            "Actions are deterministic, as with predict(deterministic=True).",
        ]
        if get_choice_counts(self.action_space) and self.family.name != "MaskablePPO":
            lines.append("It was trained without action masks, and ignores any.")
        return lines

    def _read_image_encoders(self) -> dict[str, ImageEncoder]:
        """Return the encoder of each image, by Dict key or under ""."""
        extractor = self.settings.get("features_extractor_class")
        if extractor is not None and not re.search(_PLAIN_EXTRACTORS, str(extractor)):
            raise UnsupportedPolicy(f"its features extractor is {extractor}")
        prefixes = (f"{prefix}features_extractor." for prefix in _EXTRACTOR_PREFIXES)
        prefix = next((prefix for prefix in prefixes if self._list_names(prefix)), "features_extractor.")
        unread_names = self._list_names(prefix)
        encoders = {}
        observations = self.observation_space
        for key, space in (
            observations.items() if isinstance(observations, spaces.Dict) else [("", observations)]
        ):
            stem = f"{prefix}extractors.{key}." if key else prefix
            convolutions, dense = (self._read_dense_layers(stem + part) for part in ("cnn", "linear"))
            unread_names -= self._list_names(f"{stem}cnn.") | self._list_names(f"{stem}linear.")
            is_image = is_image_space(space)
            if is_image or convolutions:
                scale = 255 if is_image and _is_true(self.settings.get("normalize_images", True)) else 1
                encoders[key] = ImageEncoder(space.shape or (), is_image, scale, convolutions, dense)
        if unread_names:
            raise UnsupportedPolicy(f"its features extractor holds {min(unread_names)}")
        return encoders

    def _read_lstm(self) -> tuple[WeightAndBias, ...]:
        names = self._list_names("lstm_actor.")
        parts = ("ih", "hh")
        stems = [[f"lstm_actor.{{}}_{part}_l{layer}" for part in parts] for layer in range(len(names) // 4)]
        if names != {stem.format(kind) for pair in stems for stem in pair for kind in ("weight", "bias")}:
            raise UnsupportedPolicy("its LSTM has settings of its own")
        return tuple(
            (
                np.hstack([self.weights[stem.format("weight")] for stem in pair]),
                self.weights[pair[0].format("bias")] + self.weights[pair[1].format("bias")],
            )
            for pair in stems
        )

    def _get_activation(self) -> str:
        if "activation_fn" not in self.settings:
            return self.family.activation
        stated = str(self.settings["activation_fn"])
        match = re.fullmatch(r"<class 'torch\.nn\.modules\.\w+\.(\w+)'>", stated)
        if not match or match[1] not in ACTIVATIONS:
            raise UnsupportedPolicy(f"its activation is {stated}")
        return match[1]

    def _list_names(self, prefix: str) -> set[str]:
        return {name for name in self.weights if name.startswith(prefix)}

    def _read_dense_layers(self, *stacks: str) -> list[WeightAndBias]:
        """Return the weight and bias of each layer of `stacks`, with CrossQ's normalisation folded in."""
        layers = []
        renorm = None
        for stack in stacks:
            for tensors in self._list_modules(stack):
                if tensors.keys() == _RENORM_TENSORS:
                    renorm = tensors
                    continue
                weight = tensors["weight"]
                bias = tensors.get("bias", np.zeros(len(weight), np.float32))
                layers.append(self._fold_renorm(renorm, weight, bias) if renorm else (weight, bias))
                renorm = None
        return layers

    def _list_modules(self, stack: str) -> list[dict[str, np.ndarray]]:
        """Return the tensors of each module of `stack`, which is one layer or a Sequential."""
        modules: dict[str, dict[str, np.ndarray]] = {}
        for name in self._list_names(f"{stack}."):
            module_name, _, tensor_name = name.rpartition(".")
            modules.setdefault(module_name, {})[tensor_name] = self.weights[name]
        ordered = [modules.pop(stack)] if stack in modules else []
        index = 0
        while tensors := modules.pop(f"{stack}.{index}", None):
            ordered.append(tensors)
            index += 1 if tensors.keys() == _RENORM_TENSORS else 2  # an activation follows each layer
        allowed = ({"weight"}, {"weight", "bias"}, _RENORM_TENSORS)
        if modules or any(tensors.keys() not in allowed for tensors in ordered):
            raise UnsupportedPolicy(f"{stack} holds more than plain linear layers")
        return ordered

    def _fold_renorm(
        self, renorm: Mapping[str, np.ndarray], weight: np.ndarray, bias: np.ndarray
    ) -> WeightAndBias:
        """In evaluation mode BatchRenorm is affine, so it merges with the layer after it."""
        epsilon = float(str(self.settings.get("batch_norm_eps", 0.001)))
        gain = renorm["scale"] / np.sqrt(renorm["ra_var"].astype(np.float64) + epsilon)
        offset = renorm["bias"] - gain * renorm["ra_mean"]
        return (weight * gain).astype(np.float32), (bias + weight @ offset).astype(np.float32)


def _get_bounds(space: spaces.Space) -> list[list[float]] | None:
    return (
        [space.low.ravel().tolist(), space.high.ravel().tolist()] if isinstance(space, spaces.Box) else None
    )


def _is_true(setting: object) -> bool:
    return str(setting) == "True"
