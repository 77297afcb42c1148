"""Reads data from a pickle without executing it. No class or function that it names is imported."""

import pickle
from typing import Any

import numpy as np


class PickleStub:
    """The substitute for every class and function in a pickle. It only stores its inputs.

    Each subclass has the name of the class that it replaces, and that class's module as `origin`.

    Attributes:
        arguments: The positional arguments of the call.
        state: The argument of `__setstate__`. If it is a dict, its keys can be read as attributes.
        entries: The items of a dict subclass, such as OrderedDict.
    """

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.entries: dict[Any, Any] = {}

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self).setdefault("entries", {})[key] = value

    def __getattr__(self, name: str) -> Any:
        if isinstance(self.state, dict) and name in self.state:
            return self.state[name]
        raise AttributeError(f"no {name} is stored")


class InertUnpickler(pickle.Unpickler):
    """An unpickler that resolves every global name to a subclass of `PickleStub`."""

    def find_class(self, module: str, name: str) -> type:
        # A new subclass each time, so that a pickle that sets class attributes cannot modify PickleStub.
        return type(name, (PickleStub,), {"origin": module})

    def persistent_load(self, reference: Any) -> Any:
        return reference


def get_mapping(value: Any) -> dict[Any, Any] | None:
    """Return the entries of a dict or of the stub of an OrderedDict, and None for any other `value`."""
    if isinstance(value, PickleStub):
        return value.entries if type(value).__name__ == "OrderedDict" else None
    return value if isinstance(value, dict) else None


def read_dtype(value: PickleStub) -> np.dtype:
    """Return the dtype that the stub `value` was pickled from."""
    return np.dtype(value.state[1] + value.arguments[0])


def read_array(value: Any) -> np.ndarray:
    """Return `value`, which may be the stub of a NumPy array or scalar, as an array of its own dtype."""
    if not isinstance(value, PickleStub):
        return np.array([read_array(part) for part in value] if isinstance(value, list) else value)
    if type(value).__name__ == "scalar":
        dtype, data = value.arguments
        shape = ()
        order = "C"
    elif value.state is None:  # pickle protocol 5
        data, dtype, shape, order = value.arguments[:4]
    else:
        _, shape, dtype, is_fortran_order, data = value.state
        order = "F" if is_fortran_order else "C"
    return np.frombuffer(data, read_dtype(dtype)).reshape(shape, order=order)


def read_float_array(value: Any) -> np.ndarray:
    """Return a float64 copy of `value`, which is an array or the stub of a pickled array."""
    return read_array(value).astype(np.float64)
