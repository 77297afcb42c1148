"""The steps of a policy's forward pass, in NumPy, on one flat observation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax

from whyrl.policies.activations import ACTIVATIONS
from whyrl.policies.network import Layer


@dataclass(frozen=True)
class Affine:
    scale: Any
    offset: Any = 0.0

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x * self.scale + self.offset


@dataclass(frozen=True)
class Clip:
    low: Any
    high: Any

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.clip(x, self.low, self.high)


@dataclass(frozen=True)
class Recurrent:
    """One layer of torch's LSTM or GRU, told apart by the number of gates."""

    input_weight: np.ndarray
    input_bias: np.ndarray
    hidden_weight: np.ndarray
    hidden_bias: np.ndarray

    def step(self, x: np.ndarray, state: Any) -> tuple[np.ndarray, Any]:
        """Return the output and the next state. `state` is None at the start of an episode."""
        sigmoid = ACTIVATIONS["Sigmoid"]
        size = self.hidden_weight.shape[1]
        hidden, cell = np.zeros((2, size), np.float32) if state is None else state
        from_input = (self.input_weight @ x + self.input_bias).reshape(-1, size)
        from_hidden = (self.hidden_weight @ hidden + self.hidden_bias).reshape(-1, size)
        gates = from_input + from_hidden
        if len(gates) == 4:
            input_gate, forget_gate, candidate, output_gate = gates
            cell = sigmoid(forget_gate) * cell + sigmoid(input_gate) * np.tanh(candidate)
            hidden = sigmoid(output_gate) * np.tanh(cell)
        else:
            reset_gate, update_gate = sigmoid(gates[:2])
            candidate = np.tanh(from_input[2] + reset_gate * from_hidden[2])
            hidden = (1 - update_gate) * candidate + update_gate * hidden
        return hidden, (hidden, cell)


@dataclass(frozen=True)
class SkipConnection:
    """Runs `stages`, then calls `combine` with their output and their input."""

    stages: Sequence[Stage]
    combine: Callable[[np.ndarray, np.ndarray], np.ndarray]

    def step(self, x: np.ndarray, state: Any) -> tuple[np.ndarray, Any]:
        output, state = run_stages(self.stages, x, state)
        return self.combine(output, x), state


type Stage = Layer | Recurrent | SkipConnection | Callable[[np.ndarray], np.ndarray]


def run_stages(stages: Sequence[Stage], x: np.ndarray, states: Any) -> tuple[np.ndarray, list[Any]]:
    """Return the last stage's output and each stage's next state. `states` is None after a reset."""
    next_states = []
    for stage, state in zip(stages, states or [None] * len(stages), strict=True):
        if isinstance(stage, Layer):
            x = ACTIVATIONS[stage.activation](stage.weight @ x + stage.bias)
        elif isinstance(stage, Recurrent | SkipConnection):
            x, state = stage.step(x, state)
        else:
            x = stage(x)
        next_states.append(state)
    return x, next_states


def has_memory(stages: Sequence[Stage]) -> bool:
    return any(
        isinstance(stage, Recurrent) or (isinstance(stage, SkipConnection) and has_memory(stage.stages))
        for stage in stages
    )


def make_bounds_affine(low: Any, high: Any) -> Affine:
    """Return the map from [-1, 1] to [low, high]."""
    return Affine((high - low) / 2, (high + low) / 2)


def standardize_features(x: np.ndarray) -> np.ndarray:
    """Return torch's LayerNorm of `x` at its default epsilon, without the learned scale and offset."""
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5)


def compute_expected_values(logits: np.ndarray, support: np.ndarray) -> np.ndarray:
    """Return C51's Q-values from logits of shape (actions * atoms,) and a support of shape (atoms,)."""
    return softmax(logits.reshape(-1, len(support)), axis=1) @ support
