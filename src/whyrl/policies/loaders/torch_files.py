"""The named arrays in the object that `torch.save` wrote."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from whyrl.io.pickles import PickleStub, read_float_array
from whyrl.policies.loaders.torch_pickle import make_pickled_code_error, read_torch_file

OWN_CODE = "Load it in your own code, and pass the model to whyrl in Python or as module:name."


def read_tensors(path: Path, file: IO[bytes]) -> dict[str, np.ndarray]:
    """Return a state dict as float32 arrays.

    Args:
        path: The file to name in errors.
        file: What `torch.save` wrote. It must be a dictionary of tensors.
    """
    content = read_torch_file(path, file)
    if not isinstance(content, Mapping) or not all(isinstance(item, np.ndarray) for item in content.values()):
        raise make_pickled_code_error(path)
    return {name: array.astype(np.float32) for name, array in content.items()}


def iterate_arrays(path: Path, value: Any, name: str = "") -> Iterator[tuple[str, np.ndarray, bool]]:
    """Yield the dotted name of each array, the array, and whether it can be a weight.

    An array cannot be a weight if it is a list of numbers, an item of a list or an attribute of an object.

    Args:
        path: The file to name in errors.
        value: The result of `read_torch_file`, or a part of it.
        name: The dotted name of `value`.
    """
    if isinstance(value, np.ndarray):
        yield name, value, True
    elif isinstance(value, Mapping):
        if "param_groups" not in value:  # the key that marks an optimizer's state
            for key, child in value.items():
                yield from iterate_arrays(path, child, f"{name}.{key}".lstrip("."))
    elif isinstance(value, list | tuple):
        if value and all(isinstance(item, float) for item in value):
            yield name, np.array(value), False
            return
        for index, item in enumerate(value):
            for item_name, array, is_weight in iterate_arrays(path, item, f"{name}.{index}".lstrip(".")):
                yield item_name, array, is_weight and isinstance(item, Mapping)
    elif isinstance(value, PickleStub):
        yield from _iterate_object_arrays(path, value, name)


def _iterate_object_arrays(
    path: Path, value: PickleStub, name: str
) -> Iterator[tuple[str, np.ndarray, bool]]:
    class_name = type(value).__name__
    if class_name == "_reconstruct":  # a NumPy array
        _, _, dtype, _, data = value.state
        if isinstance(data, bytes) and _is_numeric_dtype(dtype):
            yield name, read_float_array(value), True
    elif class_name == "_frombuffer":  # a NumPy array, in pickle protocol 5
        if _is_numeric_dtype(value.arguments[1]):
            yield name, read_float_array(value), True
    elif isinstance(value.state, dict):
        if "_modules" in value.state:  # an nn.Module, whose forward method is code
            raise make_pickled_code_error(path)
        for attribute_name, array, _ in iterate_arrays(path, value.state, name):
            yield attribute_name, array, False


def _is_numeric_dtype(dtype: PickleStub) -> bool:
    return dtype.arguments[0][0] in "fiub"
