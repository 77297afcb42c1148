"""RUDDER (Arjona-Medina et al., 2019): a step's importance is the change in the predicted return."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from whyrl.core.spaces import SpaceSpec
from whyrl.explainers.recurrent import ReturnNetwork, build_head
from whyrl.explainers.return_model import ReturnModel


class RUDDERNetwork(ReturnNetwork):
    """Predicts the episode's return at every step."""

    def __init__(
        self, observation_spec: SpaceSpec, hidden_size: int, layer_count: int, head_sizes: Sequence[int]
    ) -> None:
        super().__init__(observation_spec, hidden_size, layer_count)
        self.head = build_head(hidden_size, head_sizes)

    def forward(self, states: Tensor, step_mask: Tensor) -> Tensor:
        return (self._predict_per_step(states) * _mask_last_step(step_mask)).sum(1)

    def compute_loss(self, states: Tensor, step_mask: Tensor, returns: Tensor) -> Tensor:
        """Return the squared error at the last step plus its mean over all steps."""
        weights = _mask_last_step(step_mask) + step_mask / step_mask.sum(1, keepdim=True)
        return ((self._predict_per_step(states) - returns[:, None]).square() * weights).sum(1).mean()

    def score_steps(self, states: Tensor, step_mask: Tensor, returns: Tensor) -> Tensor:
        predictions = self._predict_per_step(states)
        is_last_step = _mask_last_step(step_mask) > 0
        next_predictions = torch.where(is_last_step, returns[:, None], predictions.roll(-1, 1))
        return (next_predictions - predictions).abs()

    def _predict_per_step(self, states: Tensor) -> Tensor:
        return self.head(self.compute_hidden_states(states)).squeeze(-1)


@dataclass(eq=False)
class RUDDER(ReturnModel):
    """A step's score is the absolute change in the predicted return from its state to the next one."""

    keep: float = 1.0

    def _create_network(self, observation_spec: SpaceSpec) -> ReturnNetwork:
        return RUDDERNetwork(observation_spec, self.hidden, self.layers, self.heads)


def _mask_last_step(step_mask: Tensor) -> Tensor:
    """Return a mask that is 1 only on each episode's last step."""
    return step_mask - torch.nn.functional.pad(step_mask[:, 1:], (0, 1))
