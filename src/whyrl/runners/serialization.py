"""Converts episodes and branch results to JSON values and arrays, and back."""

import json
from dataclasses import fields
from typing import Any

import numpy as np

from whyrl.core.branch import BranchResult
from whyrl.core.episode import Ending, Episode
from whyrl.runners.array_store import Arrays

_RECORD_TYPES: dict[str, Any] = {"Ending": Ending, "Episode": Episode, "BranchResult": BranchResult}


def serialize_result(value: Any, arrays: Arrays) -> dict[str, Any]:
    """Return `value` as a JSON tree. Its arrays are added to `arrays`, and the tree holds their names."""
    if isinstance(value, np.ndarray):
        name = str(len(arrays))
        arrays[name] = value
        return {"array": name}
    if isinstance(value, Episode):
        return {
            "Episode": [serialize_result(getattr(value, field.name), arrays) for field in fields(Episode)]
        }
    if isinstance(value, Ending | BranchResult):
        return {type(value).__name__: [serialize_result(item, arrays) for item in value]}
    return {"value": value}


def deserialize_result(tree: dict[str, Any], arrays: Arrays) -> Any:
    """Return the value from which `serialize_result` made `tree` and `arrays`."""
    ((kind, content),) = tree.items()
    if kind in _RECORD_TYPES:
        return _RECORD_TYPES[kind](*(deserialize_result(child, arrays) for child in content))
    return arrays[content] if kind == "array" else content


def is_same_result(first: Episode | BranchResult, second: Episode | BranchResult) -> bool:
    """Return whether every field of two results is equal."""
    first_arrays: Arrays = {}
    second_arrays: Arrays = {}
    # As text, so that NaN in an info equals itself.
    if json.dumps(serialize_result(first, first_arrays)) != json.dumps(
        serialize_result(second, second_arrays)
    ):
        return False
    return all(
        array.dtype == second_arrays[name].dtype and np.array_equal(array, second_arrays[name])
        for name, array in first_arrays.items()
    )
