"""NumPy versions of torch's activations, with their default settings, by class name."""

from collections.abc import Callable

import numpy as np

_ZERO = np.zeros((), np.float32)  # a Python 0 would be converted again on every call


def _compute_softplus(x: np.ndarray) -> np.ndarray:
    return np.logaddexp(x, _ZERO)


def _compute_sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _compute_elu(x: np.ndarray, alpha: float = 1.0) -> np.ndarray:
    return np.maximum(x, _ZERO) + alpha * np.expm1(np.minimum(x, _ZERO))


def _compute_gelu(x: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr

    return x * ndtr(x)


ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "ELU": _compute_elu,
    "GELU": _compute_gelu,
    "Identity": lambda x: x,
    "LeakyReLU": lambda x: np.maximum(x, 0.01 * x),
    "Mish": lambda x: x * np.tanh(_compute_softplus(x)),
    "ReLU": lambda x: np.maximum(x, _ZERO),
    "SELU": lambda x: 1.0507009873554805 * _compute_elu(x, 1.6732632423543772),
    "SiLU": lambda x: x * _compute_sigmoid(x),
    "Sigmoid": _compute_sigmoid,
    "Softplus": _compute_softplus,
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Tanh": np.tanh,
}
