"""The network of AIRS (Yu et al., 2023, equations 4 and 6)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from whyrl.core.spaces import SpaceSpec
from whyrl.explainers.recurrent import ReturnNetwork, build_head


def compute_return(theta: Tensor, g: Tensor, bias: Tensor) -> Tensor:
    """Return f = Σ θ·g + bias (AIRS equation 4), for `theta` and `g` of shape (episodes, steps)."""
    return (theta * g).sum(1) + bias


def compute_stability_penalty(x: Tensor, theta: Tensor, g: Tensor) -> Tensor:
    """Return ‖∇f - θᵀJ‖ (AIRS equation 6), of shape (episodes,), where J is the Jacobian of g.

    Each θ depends only on its own step's x. So by the product rule, ∇f - θᵀJ at a step is g(x)∇θ(x).

    Args:
        x: The hidden states, of shape (episodes, steps, hidden size).
        theta: θ(x), of shape (episodes, steps).
        g: g(x), of the same shape.
    """
    (theta_gradient,) = torch.autograd.grad(theta.sum(), x, create_graph=True)
    return torch.linalg.vector_norm(g.unsqueeze(-1) * theta_gradient, dim=(1, 2))


class AIRSNetwork(ReturnNetwork):
    """The heads θ and g on the hidden states. `stability` is the weight λ of the penalty."""

    def __init__(
        self,
        observation_spec: SpaceSpec,
        hidden_size: int,
        layer_count: int,
        head_sizes: Sequence[int],
        stability: float,
    ) -> None:
        super().__init__(observation_spec, hidden_size, layer_count)
        self.theta = build_head(hidden_size, head_sizes)
        self.g = build_head(hidden_size, head_sizes)
        self.bias = nn.Parameter(torch.zeros(()))
        self.stability = stability

    def compute_terms(self, states: Tensor, step_mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return x, θ and g. g is divided by the mean length, which keeps the sum of order one."""
        x = self.compute_hidden_states(states)
        theta = self.theta(x).squeeze(-1)
        g = self.g(x).squeeze(-1) * step_mask / self.typical_length
        return x, theta, g

    def forward(self, states: Tensor, step_mask: Tensor) -> Tensor:
        _, theta, g = self.compute_terms(states, step_mask)
        return compute_return(theta, g, self.bias)

    def compute_loss(self, states: Tensor, step_mask: Tensor, returns: Tensor) -> Tensor:
        x, theta, g = self.compute_terms(states, step_mask)
        error = (compute_return(theta, g, self.bias) - returns).square().mean()
        if not self.stability:
            return error
        return error + self.stability * compute_stability_penalty(x, theta, g).mean()

    def score_steps(self, states: Tensor, step_mask: Tensor, returns: Tensor) -> Tensor:
        _, theta, _ = self.compute_terms(states, step_mask)
        return theta.abs()
