"""Networks that have convolutions or an LSTM before their dense layers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import spaces
from numpy.lib.stride_tricks import sliding_window_view

from whyrl.policies.activations import ACTIVATIONS
from whyrl.policies.agent import Agent, MaskBatch
from whyrl.policies.network import NetworkAgent
from whyrl.policies.signature import create_mismatch_error

WeightAndBias = tuple[np.ndarray, np.ndarray]
_NATURE_CNN_STRIDES = (4, 2, 1)


def is_image_space(space: spaces.Space) -> bool:
    """Return whether Stable-Baselines3 treats `space` as an image: three axes of uint8, from 0 to 255."""
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or space.dtype != np.uint8:
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


class ImageEncoder(NamedTuple):
    """Stable-Baselines3's NatureCNN. With no layers, it only scales and flattens an image.

    Attributes:
        shape: The image's shape in training.
        is_transposable: Whether an environment may provide the image with its channels last.
        scale: The divisor of pixel values.
        convolutions: Weights of shape (output_channels, input_channels, height, width), with their biases.
        dense_layers: The layers after the convolutions. Every layer is followed by ReLU.
    """

    shape: tuple[int, ...]
    is_transposable: bool
    scale: float
    convolutions: list[WeightAndBias]
    dense_layers: list[WeightAndBias]

    def __call__(self, image: np.ndarray) -> np.ndarray:
        features = image.astype(np.float32) / np.float32(self.scale)
        for (weight, bias), stride in zip(self.convolutions, _NATURE_CNN_STRIDES, strict=False):
            patches = sliding_window_view(features, weight.shape[2:], (1, 2))[:, ::stride, ::stride]
            convolved = np.tensordot(weight, patches, ((1, 2, 3), (0, 3, 4)))
            features = np.maximum(convolved + bias[:, None, None], 0)
        for weight, bias in self.dense_layers:
            features = np.maximum(weight @ features.ravel() + bias, 0)
        return features.ravel()


@dataclass(eq=False, repr=False)
class FeatureExtractorAgent(NetworkAgent):
    """Applies image encoders, then an LSTM, then the dense layers. Its memory is the LSTM's state.

    Attributes:
        image_encoders: By Dict key, or under "" for an observation that is one image.
        lstm_layers: For each layer, the weight over the concatenated input and hidden state, of shape
            (4 * hidden_size, input_size + hidden_size), and the bias.
    """

    image_encoders: Mapping[str, ImageEncoder] = field(default_factory=dict)
    lstm_layers: tuple[WeightAndBias, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lstm_layers:
            self.reactive = False

    def bind_spaces(self, observations: spaces.Space, actions: spaces.Space) -> Self:
        if "" not in self.image_encoders:  # `_create_encoder` checks an image's shape
            self.observations.require_match(observations, "observations")
        return self._create_bound_copy(observations, actions)

    def act(self, observation: Any, memory: Any = None, mask: Any = None, rng: Any = None) -> tuple[Any, Any]:
        sigmoid = ACTIVATIONS["Sigmoid"]
        features = self._encode(observation)
        states = []
        for index, (weight, bias) in enumerate(self.lstm_layers):
            hidden, cell = memory[index] if memory else np.zeros((2, len(bias) // 4), np.float32)
            gates = weight @ np.concatenate([features, hidden]) + bias
            input_gate, forget_gate, cell_gate, output_gate = gates.reshape(4, -1)
            cell = sigmoid(forget_gate) * cell + sigmoid(input_gate) * np.tanh(cell_gate)
            features = sigmoid(output_gate) * np.tanh(cell)
            states.append((features, cell))
        return self._select_action(self._apply_layers(features), mask, rng), states or None

    def act_batch(
        self, observations: Sequence[Any] | np.ndarray, masks: MaskBatch | None = None, rng: Any = None
    ) -> list[Any]:
        if self.lstm_layers:  # the batched pass has only the encoders and the dense layers
            return Agent.act_batch(self, observations, masks, rng)
        return super().act_batch(observations, masks, rng)

    def action_values(self, observation: Any) -> np.ndarray | None:
        return None if self.lstm_layers else super().action_values(observation)

    def to_stored(self) -> None:  # type: ignore[override]
        return None

    def _create_encoder(self, space: spaces.Space, key: str = "") -> Callable[[Any], np.ndarray]:
        encoder = self.image_encoders.get(key)
        if encoder is None:
            return super()._create_encoder(space, key)
        shape = space.shape or ()
        channels_first_shape = (*shape[2:], *shape[:2])
        has_other_shape = shape != encoder.shape
        is_transposed = encoder.is_transposable and has_other_shape and channels_first_shape == encoder.shape
        if not key and not is_transposed:
            self.observations.require_match(space, "observations")
        if has_other_shape and not is_transposed:
            raise create_mismatch_error(
                f"its image {key!r} has shape {encoder.shape}, and the environment's {shape}"
            )
        self.normalizer.require_shape(key, shape)

        def encode_image(value: Any) -> np.ndarray:
            image = self.normalizer.apply(np.asarray(value), key)
            return encoder(np.moveaxis(image, 2, 0) if is_transposed else image)

        return encode_image
