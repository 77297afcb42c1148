"""The recurrent encoder that AIRS and its neural baselines share (Yu et al., 2023, section 4.3).

The names of buffers and submodules are keys in saved AIRS files, and must not change.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from whyrl.core.spaces import SpaceSpec
from whyrl.core.thumbnails import get_model_shape

_MAX_CATEGORIES = 1000  # a discrete entry with more values is treated as numeric
_MAX_EMBEDDING_SIZE = 8


class StateEncoder(nn.Module):
    """Standardises the numeric entries of a state, and embeds the categorical ones.

    Attributes:
        numeric: The indices of the numeric entries, whose statistics are `mean` and `deviation`.
        categorical: The indices of the categorical entries, whose bounds are `lowest` and `highest`.
        offsets: The first row of each categorical entry in the embedding table.
        size: The number of output features.
    """

    numeric: Tensor
    categorical: Tensor
    lowest: Tensor
    highest: Tensor
    offsets: Tensor
    mean: Tensor
    deviation: Tensor

    def __init__(self, observation_spec: SpaceSpec) -> None:
        super().__init__()
        value_counts = observation_spec.high - observation_spec.low + 1
        # A binary entry needs no embedding, and one for each cell of a grid would be too large.
        is_vector = len(observation_spec.shape) <= 1
        is_embedded = observation_spec.discrete & (value_counts > 2) & (value_counts <= _MAX_CATEGORIES)
        is_embedded &= is_vector
        category_counts = value_counts[is_embedded].astype(np.int64)
        numeric_count = int((~is_embedded).sum())
        buffers = {
            "numeric": np.flatnonzero(~is_embedded),
            "categorical": np.flatnonzero(is_embedded),
            "lowest": observation_spec.low[is_embedded].astype(np.int64),
            "highest": observation_spec.high[is_embedded].astype(np.int64),
            "offsets": np.cumsum(category_counts) - category_counts,
            "mean": np.zeros(numeric_count, np.float32),
            "deviation": np.ones(numeric_count, np.float32),
        }
        for name, array in buffers.items():
            self.register_buffer(name, torch.from_numpy(array))
        embedding_size = int(min(_MAX_EMBEDDING_SIZE, category_counts.max(initial=1)))
        self.embedding = nn.Embedding(max(1, int(category_counts.sum())), embedding_size)
        self.size = numeric_count + embedding_size * len(category_counts)

    def fit_statistics(self, states: Tensor) -> None:
        """Set `mean` and `deviation` from training `states` of shape (steps, entries)."""
        values = states[:, self.numeric]
        self.mean = values.mean(0)
        std = (values - self.mean).square().mean(0).sqrt()
        self.deviation = torch.where(std > 0, std, 1.0)

    def forward(self, states: Tensor) -> Tensor:
        standardized = (states[..., self.numeric] - self.mean) / self.deviation
        if not len(self.categorical):
            return standardized
        categories = states[..., self.categorical].long().clamp(self.lowest, self.highest) - self.lowest
        return torch.cat([standardized, self.embedding(categories + self.offsets).flatten(-2)], dim=-1)


class ImageEncoder(nn.Module):
    """Two strided convolutions over a flattened thumbnail of `shape` (channels, height, width)."""

    mean: Tensor
    deviation: Tensor
    size = 32

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape
        self.register_buffer("mean", torch.zeros(math.prod(shape)))
        self.register_buffer("deviation", torch.ones(()))
        self.convolutions = nn.Sequential(
            nn.Conv2d(shape[0], 8, kernel_size=3, stride=2),
            nn.LeakyReLU(0.1),
            nn.Conv2d(8, 8, kernel_size=3, stride=2),
            nn.LeakyReLU(0.1),
            nn.Flatten(),
        )
        self.dense = nn.Linear(self.convolutions(torch.zeros(1, *shape)).numel(), self.size)

    def fit_statistics(self, states: Tensor) -> None:
        """Set `mean` and `deviation` from training `states` of shape (steps, pixels)."""
        self.mean = states.mean(0)
        self.deviation = (states - self.mean).std().clamp(1e-6)

    def forward(self, states: Tensor) -> Tensor:
        images = ((states - self.mean) / self.deviation).reshape(-1, *self.shape)
        return self.dense(self.convolutions(images)).reshape(*states.shape[:-1], self.size)


class ReturnNetwork(nn.Module):
    """Predicts an episode's standardised return. Subclasses add the layers after the LSTM, and `forward`.

    In every method, `states` has shape (episodes, steps, entries) and is padded at the end. `step_mask` has
    shape (episodes, steps), and is 1 on real steps and 0 on padding. `returns` has shape (episodes,).

    Attributes:
        typical_length: The mean length of the training episodes.
    """

    typical_length: Tensor

    def __init__(self, observation_spec: SpaceSpec, hidden_size: int, layer_count: int) -> None:
        super().__init__()
        self.encoder: ImageEncoder | StateEncoder
        if observation_spec.is_image:
            self.encoder = ImageEncoder(get_model_shape(observation_spec))
        else:
            self.encoder = StateEncoder(observation_spec)
        self.recurrent = nn.LSTM(self.encoder.size, hidden_size, layer_count, batch_first=True)
        self.register_buffer("typical_length", torch.ones(()))

    def compute_hidden_states(self, states: Tensor) -> Tensor:
        """Return the paper's X = H(S), of shape (episodes, steps, hidden size)."""
        return self.recurrent(self.encoder(states))[0]

    def compute_loss(self, states: Tensor, step_mask: Tensor, returns: Tensor) -> Tensor:
        """Return the training loss, by default the mean squared error."""
        return (self(states, step_mask) - returns).square().mean()

    @abstractmethod
    def score_steps(self, states: Tensor, step_mask: Tensor, returns: Tensor) -> Tensor:
        """Return the importance of each step, of shape (episodes, steps)."""


def build_head(input_size: int, hidden_sizes: Sequence[int]) -> nn.Sequential:
    """Return a multilayer perceptron with one output."""
    layers: list[nn.Module] = []
    for size in hidden_sizes:
        layers += [nn.Linear(input_size, size), nn.LeakyReLU(0.1)]
        input_size = size
    return nn.Sequential(*layers, nn.Linear(input_size, 1))
