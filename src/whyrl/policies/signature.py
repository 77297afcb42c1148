"""The properties of a space that decide whether an agent is compatible with an environment."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from whyrl.core.errors import InputError
from whyrl.core.masks import get_choice_counts


@dataclass(frozen=True)
class Signature:
    """A summary of a space.

    Attributes:
        kind: The space's class name.
        sizes: A Box's shape, the number of values of each discrete entry, or a Tuple's flattened sizes.
        keys: A Dict's keys.
        starts: The first value of each discrete entry, or () if unknown.
    """

    kind: str
    sizes: tuple[int, ...] = ()
    keys: tuple[str, ...] = ()
    starts: tuple[int, ...] = field(default=(), compare=False)

    @classmethod
    def create(cls, space: spaces.Space) -> Self:
        """Return the signature of `space`."""
        if isinstance(space, spaces.Dict):
            return cls("Dict", keys=tuple(space.keys()))
        if isinstance(space, spaces.Tuple):
            return cls("Tuple", tuple(spaces.flatdim(entry) for entry in space if entry.is_np_flattenable))
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            kind = "Discrete" if isinstance(space, spaces.Discrete) else "MultiDiscrete"
            return cls(kind, tuple(get_choice_counts(space)), starts=tuple(np.ravel(space.start).tolist()))
        kind = "Box" if isinstance(space, spaces.Box) else type(space).__name__
        return cls(kind, tuple(map(int, space.shape or ())))

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Return the signature with the stored `fields`. Version 1 files have no `starts`."""
        starts = tuple(fields.get("starts", ()))
        return cls(fields["kind"], tuple(fields["sizes"]), tuple(fields["keys"]), starts)

    def __str__(self) -> str:
        return f"{self.kind}({', '.join(map(str, self.keys or self.sizes))})"

    def require_match(self, space: spaces.Space, role: str) -> None:
        """Raise InputError unless `space` has this signature.

        Args:
            space: The environment's space.
            role: "observations" or "actions".
        """
        actual = Signature.create(space)
        if self == Signature("Tuple") and actual.kind == "Tuple":
            return  # version 1 files store no sizes for a Tuple
        if (self.kind, self.sizes, set(self.keys)) != (actual.kind, actual.sizes, set(actual.keys)):
            detail = f"it was built for {self} {role}, and the environment has {actual}"
            if role == "observations" and self.kind == actual.kind == "Box":
                frame_count, remainder = divmod(math.prod(self.sizes), math.prod(actual.sizes))
                if frame_count > 1 and remainder == 0:
                    detail += f" (if it was trained on stacked frames, add `frame_stack={frame_count}`)"
            raise create_mismatch_error(detail)
        if self.starts and self.starts != actual.starts:
            raise create_mismatch_error(
                f"its {role} start at {list(self.starts)}, and the environment's at {list(actual.starts)}"
            )


def create_mismatch_error(detail: str) -> InputError:
    """Return the error for an incompatible environment. `detail` is a clause that names the difference."""
    return InputError(
        f"The agent does not match the environment: {detail}. Pass the environment that it was trained in; "
        "for one with wrappers, use `env='module:factory'`."
    )
