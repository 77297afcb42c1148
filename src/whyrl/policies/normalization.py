"""Frozen observation statistics."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from whyrl.core.errors import InputError
from whyrl.io.pickles import get_mapping, read_float_array


@dataclass(frozen=True)
class Normalizer:
    """Standardizes observations.

    Attributes:
        moments: The mean and the standard deviation, each of the observation's shape. The key is that of a
            Dict entry, or "" for the whole observation.
        clip: The absolute value at which standardized observations are clipped.
    """

    moments: Mapping[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    clip: float = np.inf

    @classmethod
    def create(cls, wrapper: Any) -> Self:
        """Return the current statistics of `wrapper`, a VecNormalize or the stub of a pickled one."""
        if not wrapper.norm_obs:
            return cls()
        statistics = get_mapping(wrapper.obs_rms) or {"": wrapper.obs_rms}
        moments = {
            key: (read_float_array(entry.mean), np.sqrt(read_float_array(entry.var) + wrapper.epsilon))
            for key, entry in statistics.items()
        }
        return cls(moments, float(wrapper.clip_obs))

    def apply(self, value: Any, key: str = "") -> Any:
        """Return the standardized `value`, an observation or its entry `key`, if it has statistics."""
        if isinstance(value, dict):
            return {name: self.apply(entry, name) for name, entry in value.items()}
        if key not in self.moments:
            return value
        mean, std = self.moments[key]
        return np.minimum(np.maximum((value - mean) / std, -self.clip), self.clip).astype(np.float32)

    def require_shape(self, key: str, shape: tuple[int, ...] | None) -> None:
        """Raise InputError if there are statistics for `key` and they do not have `shape`."""
        if key in self.moments and self.moments[key][0].shape != shape:
            raise InputError(
                f"The normalisation statistics have shape {self.moments[key][0].shape}, and "
                f"observations have {shape}. Name the right file with `normalize=PATH`, or pass "
                "`normalize='none'`."
            )

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that a network's file stores."""
        stacked = {f"moments.{key}": np.stack(pair) for key, pair in self.moments.items()}
        return {"clip": np.array(self.clip), **stacked}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Return the normalizer that `to_arrays` stored. Other entries of `arrays` are ignored."""
        stacked = {name: array for name, array in arrays.items() if name.startswith("moments.")}
        moments = {name.removeprefix("moments."): (pair[0], pair[1]) for name, pair in stacked.items()}
        return cls(moments, float(arrays["clip"]))
