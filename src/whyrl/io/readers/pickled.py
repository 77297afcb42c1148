"""Pickles of lists, dicts and NumPy arrays. Nothing that a pickle names is imported or called."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from whyrl.core.errors import InputError
from whyrl.io.files import require_unpacked_size
from whyrl.io.pickles import InertUnpickler, PickleStub, read_array
from whyrl.io.readers.options import ReadOptions
from whyrl.io.readers.records import read_object
from whyrl.io.readers.table import MAX_BYTES, Batch, create_object_array

_RECORD_CLASSES = ("Trajectory", "TrajectoryWithRew")  # imitation's dataclasses
_ARRAY_CONSTRUCTORS = ("_reconstruct", "_frombuffer", "scalar")


def read_batches(path: Path, options: ReadOptions) -> Iterator[Batch]:
    """Yield the steps in the pickle at `path`."""
    require_unpacked_size(path, path.stat().st_size, MAX_BYTES)
    with path.open("rb") as file:
        data = load_data(file, str(path))
        has_more = bool(file.read(1))
    if has_more or not isinstance(data, list | dict):
        raise InputError(
            f"{path} is a pickle, but not of one list or dict of named arrays. Load it in Python if you "
            "trust it, and pass the steps to whyrl.read_episodes."
        )
    assumptions = ["The pickle was read as plain data; none of its code ran."]
    for batch in read_object(data, f"{path}, "):
        yield batch._replace(assumptions=assumptions)


def load_data(file: IO[bytes], location: str) -> Any:
    """Return the plain data in the pickle `file`. `location` names it if it holds any other object."""
    restored: dict[int, Any] = {}  # by identity, so that shared references are not expanded

    def restore_value(value: Any) -> Any:
        if not isinstance(value, list | tuple | dict | PickleStub | type):
            return value
        if id(value) not in restored:
            restored[id(value)] = convert_value(value)
        return restored[id(value)]

    def convert_value(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(restore_value, value))
        if isinstance(value, dict):
            return {key: restore_value(child) for key, child in value.items()}
        kind = value if isinstance(value, type) else type(value)
        module, name = getattr(kind, "origin", ""), kind.__name__
        if module.startswith("imitation") and name in _RECORD_CLASSES:
            return restore_value(value.state)
        if module == "collections" and name in ("OrderedDict", "defaultdict"):
            return restore_value(value.entries)
        if (module, name) == ("_codecs", "encode"):  # bytes, in protocol 2
            return value.arguments[0].encode("latin-1")
        if module.startswith("numpy") and name in _ARRAY_CONSTRUCTORS:
            return _restore_array(value, restore_value)
        raise InputError(
            f"{location} is a pickle that holds {module}.{name}, and loading that would run code. whyrl "
            "reads only pickled lists, dicts and NumPy arrays. Load it in Python if you trust it, and pass "
            "the steps to whyrl.read_episodes, or save them as Parquet."
        )

    root = InertUnpickler(file).load()
    return restore_value(root)


def _restore_array(value: PickleStub, restore_value: Callable[[Any], Any]) -> Any:
    if type(value).__name__ == "scalar":
        value.arguments = (value.arguments[0], restore_value(value.arguments[1]))
        return read_array(value)[()]
    if value.state is None and value.arguments[3] == "K":  # protocol 5 stores permuted axes in memory order
        data, dtype, shape, _, axes = value.arguments
        value.arguments = (data, dtype, shape, "C")
        return read_array(value).transpose(axes)
    if value.state is not None:
        data = restore_value(value.state[-1])
        if isinstance(data, list):
            return create_object_array(data).reshape(value.state[1])
        value.state = (*value.state[:-1], data)
    return read_array(value)
