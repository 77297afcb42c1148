"""Rejects an action of the wrong type or shape, which an environment might silently misread."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from whyrl.core.errors import InputError
from whyrl.policies.signature import create_mismatch_error

_MAX_ACTION_CHARACTERS = 80


def create_action_validator(space: spaces.Space) -> Callable[[Any], Any]:
    """Return a function that converts an action to the form of `space`, or raises InputError."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return lambda action: action
    shape = space.shape or ()
    size = math.prod(shape)

    def validate_array(action: Any) -> np.ndarray:
        try:
            array = np.asarray(action)
        except ValueError:
            raise _create_action_error(action, space) from None
        if array.dtype.kind not in "iufb" or array.size != size:
            raise _create_action_error(action, space)
        return array.reshape(shape)

    if not isinstance(space, spaces.Discrete):
        return validate_array
    choices = range(space.start, space.start + space.n)

    def validate_choice(action: Any) -> int:
        value = action if type(action) is int else validate_array(action).item()
        if value not in choices:
            raise _create_action_error(action, space)
        return int(value)

    return validate_choice


def _create_action_error(action: Any, space: spaces.Space) -> InputError:
    text = " ".join(repr(action).split())[:_MAX_ACTION_CHARACTERS]
    return create_mismatch_error(f"it returned {text}, which is not an action of {space}")
