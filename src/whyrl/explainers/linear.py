"""The linear-regression baseline of AIRS (Yu et al., 2023)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from whyrl.core.spaces import SpaceSpec
from whyrl.explainers.recurrent import ReturnNetwork, build_head
from whyrl.explainers.return_model import ReturnModel


class LinearNetwork(ReturnNetwork):
    """The AIRS network with θ replaced by one weight for each of `max_length` time steps."""

    def __init__(
        self,
        observation_spec: SpaceSpec,
        hidden_size: int,
        layer_count: int,
        head_sizes: Sequence[int],
        max_length: int,
    ) -> None:
        super().__init__(observation_spec, hidden_size, layer_count)
        self.g = build_head(hidden_size, head_sizes)
        self.step_weights = nn.Parameter(torch.ones(max_length))

    def forward(self, states: Tensor, step_mask: Tensor) -> Tensor:
        weights = self._mask_weights(step_mask)
        g = self.g(self.compute_hidden_states(states)).squeeze(-1)
        return (weights * g).sum(1) / self.typical_length

    def score_steps(self, states: Tensor, step_mask: Tensor, returns: Tensor) -> Tensor:
        return self._mask_weights(step_mask).abs()

    def _mask_weights(self, step_mask: Tensor) -> Tensor:
        """Return (episodes, steps) weights, which are 0 on padding and past `max_length`."""
        padding = step_mask.shape[1] - len(self.step_weights)
        return nn.functional.pad(self.step_weights, (0, padding)) * step_mask


class Linear(ReturnModel):
    """A step's score is the absolute weight of its time index, which is the same in every episode."""

    def _create_network(self, observation_spec: SpaceSpec) -> ReturnNetwork:
        max_length = len(self.correlations_)  # one for each time step of the training episodes
        return LinearNetwork(observation_spec, self.hidden, self.layers, self.heads, max_length)
