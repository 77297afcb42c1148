"""From an observation to a network's input: flattening, and frozen observation statistics."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from whyrl.core.errors import InputError
from whyrl.policies.loaders.checkpoint import Checkpoint, format_names


@dataclass(frozen=True)
class InputEncoding:
    """How an observation becomes a vector.

    Attributes:
        space: The observation space.
        keys: The entries of a Dict observation that are read, in order. None reads them all.
        one_hot: Whether a discrete entry is one-hot. Otherwise it is its own value, and a nested Dict is
            read in sorted order.
    """

    space: spaces.Space
    keys: tuple[str, ...] | None = None
    one_hot: bool = True

    @property
    def size(self) -> int:
        if self.one_hot:
            return sum(spaces.flatdim(part) for part, _ in self._match_parts(self.space))
        return sum(int(np.prod(leaf.shape)) for leaf in self._list_leaves(self.space))

    @property
    def is_default(self) -> bool:
        """Whether the vector is that of `gymnasium.spaces.flatten`."""
        if isinstance(self.space, spaces.Dict):
            return self.one_hot and self.keys in (None, tuple(self.space))
        return self.one_hot or isinstance(self.space, spaces.Box)

    def encode(self, observation: Any) -> np.ndarray:
        if self.one_hot:
            parts = list(starmap(spaces.flatten, self._match_parts(observation)))
        else:
            parts = [np.ravel(leaf) for leaf in self._list_leaves(observation)]
        return np.concatenate(parts, dtype=np.float32)

    def list_assumptions(self) -> list[str]:
        lines = []
        if isinstance(self.space, spaces.Dict):
            lines.append(f"It reads the observation's entries {format_names(self.keys or self.space)}.")
        leaves = self._list_leaves(self.space)
        if any(isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete) for leaf in leaves):
            lines.append(f"Discrete observations reach it {'one-hot' if self.one_hot else 'as integers'}.")
        return lines

    def _match_parts(self, value: Any) -> list[tuple[Any, Any]]:
        """Return each space that is read, with its part of `value`."""
        space: Any = self.space
        return [(space, value)] if self.keys is None else [(space[key], value[key]) for key in self.keys]

    def _list_leaves(self, value: Any) -> list[Any]:
        """Return the non-composite parts of the space, or of an observation in it."""

        def list_children(space: spaces.Space, node: Any) -> list[Any]:
            if not isinstance(space, spaces.Dict | spaces.Tuple):
                return [node]
            keys: Any = sorted(space.keys()) if isinstance(space, spaces.Dict) else range(len(space))
            return [leaf for key in keys for leaf in list_children(space[key], node[key])]

        return [leaf for space, node in self._match_parts(value) for leaf in list_children(space, node)]


class Statistics(NamedTuple):
    """An input becomes `clip((x - mean) / divisor, -limit, limit)`, as `description` states."""

    mean: np.ndarray
    divisor: np.ndarray
    limit: float
    description: str


class NormalizerFormula(NamedTuple):
    """A library's observation normalizer.

    Attributes:
        divisor_text: The divisor in terms of `var` and `epsilon`, for the assumptions.
        compute_divisor: The same as a function of the variance and epsilon.
        epsilon: The library's default.
        limit: The library's default bound on a normalized input.
    """

    divisor_text: str
    compute_divisor: Callable[[np.ndarray, float], np.ndarray]
    epsilon: float
    limit: float = np.inf

    def make_statistics(self, mean: np.ndarray, variance: np.ndarray, source: str) -> Statistics:
        """Return the frozen normalizer. `source` names where `mean` and `variance` came from."""
        mean = np.ravel(mean).astype(np.float64)
        variance = np.ravel(variance).astype(np.float64)
        if mean.shape != variance.shape or not np.isfinite([mean, variance]).all() or (variance < 0).any():
            raise InputError(f"{source} must hold a finite mean and a non-negative variance of one shape.")
        divisor_text = self.divisor_text.replace("epsilon", f"{self.epsilon:g}")
        clipping = f", clipped to ±{self.limit:g}" if np.isfinite(self.limit) else ""
        description = f"Observations are normalised as (x - mean) / {divisor_text}{clipping}, from {source}."
        return Statistics(mean, self.compute_divisor(variance, self.epsilon), self.limit, description)

    def read_statistics(self, file: Checkpoint) -> Statistics:
        """Return the normalizer in a file given with `normalize`, whose `epsilon` and `clip` override."""
        arrays = {name.strip("_").removeprefix("running_"): array for name, array in file.tensors.items()}
        variance = arrays.get("var", arrays.get("variance"))
        if "mean" not in arrays or variance is None:
            raise InputError(
                f"`normalize` needs a file with the arrays mean and var, and {file.path} holds "
                f"{format_names(file.tensors)}."
            )
        formula = self._replace(
            epsilon=float(arrays.get("epsilon", self.epsilon)), limit=float(arrays.get("clip", self.limit))
        )
        return formula.make_statistics(arrays["mean"], variance, str(file.path))


#: Epsilon under the root, as in Gymnasium's NormalizeObservation, and added to the root.
EPSILON_IN_VARIANCE = NormalizerFormula("sqrt(var + epsilon)", lambda var, eps: np.sqrt(var + eps), 1e-8)
EPSILON_IN_STD = NormalizerFormula("(sqrt(var) + epsilon)", lambda var, eps: np.sqrt(var) + eps, 1e-8)
