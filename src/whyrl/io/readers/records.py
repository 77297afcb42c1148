"""Records: dicts of named arrays, from Python and from the file formats that store named arrays."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from whyrl.core.errors import InputError
from whyrl.io.readers.cells import NamedArrays, convert_cells, convert_rows, convert_table
from whyrl.io.readers.names import END_FLAGS, get_column_role, get_role
from whyrl.io.readers.table import Batch, create_object_array

RLDS_STEPS_KEY = "steps"


def read_object(source: Any, prefix: str = "") -> Iterator[Batch]:
    """Yield the batches of `source`: a data frame, a record, or a list of records or of steps.

    `prefix` starts each location in messages.
    """
    if isinstance(source, Mapping):
        yield create_batch(source, f"{prefix}index")
    elif isinstance(source, Sequence):
        yield from _read_list(source, prefix)
    else:
        yield _read_frame(source, prefix)


def read_arrow_rows(rows: pa.RecordBatch, location: str, first_number: int) -> Iterator[Batch]:
    """Yield `rows` as one batch, or as a record each if a row holds many steps.

    In messages, the first row is `location` and `first_number`.
    """
    columns = convert_table(rows)
    numbers = range(first_number, first_number + len(rows))
    if not _has_record_rows(columns):
        yield Batch(columns, location, numbers)
        return
    for index, number in enumerate(numbers):
        record = {name: column[index] for name, column in columns.items()}
        yield create_batch(record, f"{location} {number}, step", number - 1)


def has_many_steps(record: Mapping[Any, Any]) -> bool:
    """Return whether `record` has a sequence of rewards or flags, or an action for each observation."""
    if isinstance(steps := record.get(RLDS_STEPS_KEY), Iterable) and not isinstance(steps, str):
        return getattr(steps, "ndim", 1) > 0 and not _get_roles(record) & {"action", "observation"}
    if isinstance(record.get("next"), Mapping):  # TorchRL nests the reward and the flags
        record = record["next"]
    sizes = {get_role(str(name)): _get_length(value) for name, value in record.items()}
    if "reward" in sizes or sizes.get("done") or sizes.get("terminated"):
        return any(sizes.get(role) for role in ("reward", "done", "terminated"))
    if not sizes.get("action") or sizes.get("observation", -1) - sizes["action"] not in (0, 1):
        return False
    return any(get_role(str(name)) == "observation" and np.ndim(value) > 1 for name, value in record.items())


def _get_roles(record: Iterable[Any]) -> set[str | None]:
    return {get_role(str(name)) for name in record}


def create_batch(record: Mapping[Any, Any], location: str, record_id: int | str | None = None) -> Batch:
    """Return the steps in `record`. A scalar applies to every step, and a scalar end flag to the last.

    `location` precedes a step's index in messages. `record_id` identifies one record among many.
    """
    arrays: dict[str, np.ndarray] = {}
    for key, value in record.items():
        arrays.update(_flatten_value(str(key), value))
    lengths = {get_column_role(name): len(array) for name, array in arrays.items() if array.ndim}
    step_count = lengths.get("action") or lengths.get("reward") or _get_longest_length(arrays)
    if not step_count and record_id is not None:
        raise InputError(f"{location} 0 is missing: that episode has no steps. Remove it.")
    columns = {}
    for name, array in arrays.items():
        if array.ndim == 0 and get_role(name) in END_FLAGS and array.dtype != object:
            array = np.where(np.arange(step_count) == step_count - 1, array, False)
        elif array.ndim == 0:
            array = np.broadcast_to(array, step_count)
        elif len(array) == step_count + 1 and name.startswith("info"):
            array = array[1:]  # the first info is from reset
        columns[name] = array
    return Batch(columns, location, range(step_count), record_id)


def _get_longest_length(arrays: dict[str, np.ndarray]) -> int:
    return max((len(array) for array in arrays.values() if array.ndim), default=0)


def _get_length(value: Any) -> int:
    is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return len(value) if is_sequence else 0


def _has_record_rows(columns: dict[str, np.ndarray]) -> bool:
    if not columns or not len(next(iter(columns.values()))):
        return False
    first_row = {name: column[0] for name, column in columns.items()}
    if any(name.startswith(f"{RLDS_STEPS_KEY}.") for name in columns):
        return True
    # A reward in a list of one entry is a single step's, unless the lists differ in length.
    is_single_step = any(
        get_role(name) == "reward" and cells.shape[1:] == (1,) for name, cells in columns.items()
    )
    return not is_single_step and has_many_steps(first_row)


def _read_list(source: Sequence[Any], prefix: str) -> Iterator[Batch]:
    records = [
        {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        if dataclasses.is_dataclass(item)
        else item
        for item in source
    ]
    for index, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise InputError(
                f"{prefix}item {index} of the list has type {type(record).__name__}, so its values have no "
                "names. Pass a list of dicts, with one for each episode or one for each step."
            )
    if all(map(has_many_steps, records)):
        for index, record in enumerate(records):
            yield create_batch(record, f"{prefix}episode {index}, step", index)
    else:
        yield Batch(convert_rows(records), f"{prefix}row", range(len(records)))


def _read_frame(frame: Any, prefix: str) -> Batch:
    try:
        table = pa.table(frame)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        if not hasattr(frame, "columns") or not hasattr(frame, "to_dict"):
            raise InputError(
                f"source must be a path, a data frame, a dict of arrays or a list of such dicts, "
                f"got {type(frame).__name__}."
            ) from error
        # Arrow has no type for cells that hold matrices or mixed types.
        return Batch(convert_rows(frame.to_dict("records")), f"{prefix}row", range(len(frame)))
    return Batch(convert_table(table), f"{prefix}row", range(len(table)))


def _flatten_value(name: str, value: Any) -> NamedArrays:
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from _flatten_value(f"{name}.{key}", child)
    elif isinstance(value, tuple) and all(isinstance(child, np.ndarray) for child in value):
        yield from _flatten_value(name, dict(enumerate(value)))
    elif hasattr(value, "detach"):  # a torch tensor
        yield name, value.detach().cpu().numpy()
    elif isinstance(value, list) and not (value and all(hasattr(cell, "shape") for cell in value)):
        yield from convert_cells(name, value).items()
    elif name == RLDS_STEPS_KEY and isinstance(value, Iterable) and not isinstance(value, np.ndarray | str):
        yield from convert_cells(name, list(value)).items()  # a tf.data iterator
    elif value is not None:
        try:
            array = np.asarray(value)
        except ValueError:  # ragged, which is an error only if the column is used
            array = create_object_array(list(value))
        if array.dtype.names:
            yield from _flatten_value(name, {key: array[key] for key in array.dtype.names})
        elif array.ndim == 1 and array.dtype.kind in "OU":
            yield from convert_cells(name, array.tolist()).items()
        else:
            yield name, array.astype(str).astype(object) if array.dtype.kind in "SU" else array
