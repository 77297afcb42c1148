"""The attention baseline of AIRS (Yu et al., 2023)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from whyrl.core.spaces import SpaceSpec
from whyrl.explainers.recurrent import ReturnNetwork, build_head
from whyrl.explainers.return_model import ReturnModel


class AttentionNetwork(ReturnNetwork):
    """Predicts the return from an attention-weighted mean of the hidden states."""

    def __init__(
        self, observation_spec: SpaceSpec, hidden_size: int, layer_count: int, head_sizes: Sequence[int]
    ) -> None:
        super().__init__(observation_spec, hidden_size, layer_count)
        self.attention_head = build_head(hidden_size, head_sizes)
        self.return_head = build_head(hidden_size, head_sizes)

    def forward(self, states: Tensor, step_mask: Tensor) -> Tensor:
        hidden_states = self.compute_hidden_states(states)
        weights = self._compute_weights(hidden_states, step_mask)
        return self.return_head((weights.unsqueeze(-1) * hidden_states).sum(1)).squeeze(-1)

    def score_steps(self, states: Tensor, step_mask: Tensor, returns: Tensor) -> Tensor:
        return self._compute_weights(self.compute_hidden_states(states), step_mask)

    def _compute_weights(self, hidden_states: Tensor, step_mask: Tensor) -> Tensor:
        logits = self.attention_head(hidden_states).squeeze(-1)
        return logits.masked_fill(step_mask == 0, -torch.inf).softmax(1)


class Attention(ReturnModel):
    """A step's score is its attention weight in the return model."""

    def _create_network(self, observation_spec: SpaceSpec) -> ReturnNetwork:
        return AttentionNetwork(observation_spec, self.hidden, self.layers, self.heads)
