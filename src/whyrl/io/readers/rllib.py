"""RLlib's offline data: the old API stack's JSON batches (json_writer.py), and the new one's Parquet columns
(offline_env_runner.py). Observations may be packed as base64 of an LZ4-compressed pickle."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from whyrl.core.errors import InputError, describe_exception
from whyrl.io.readers.cells import convert_cells
from whyrl.io.readers.options import ReadOptions
from whyrl.io.readers.pickled import load_data
from whyrl.io.readers.records import create_batch
from whyrl.io.readers.table import MAX_BYTES, Batch, Schema, StepTable

LIBRARY = "RLlib"
_PACKED_PREFIX = "BCJNG"  # the LZ4 frame signature in base64
_MAX_UNPACKED_BYTES = MAX_BYTES // 4
_COLUMN_ROLES = {
    "eps_id": "episode",
    "t": "step",
    "obs": "observation",
    "new_obs": "next_observation",
    "actions": "action",
    "rewards": "reward",
    "terminateds": "terminated",
    "truncateds": "truncated",
    "dones": "done",
}


def is_sample_batch(record: Mapping[str, Any]) -> bool:
    """Return whether `record`, one line of a JSON file, is a batch of the old API stack."""
    return record.get("type") in ("SampleBatch", "MultiAgentBatch") or _is_packed(record.get("obs"))


def read_sample_batch(record: Mapping[str, Any], location: str) -> Batch:
    """Return the steps in one line of a JSON file, which `location` names."""
    policies = record.get("policy_batches", {"": record})
    if len(policies) != 1:
        raise InputError(f"{location} has the steps of several policies. Write one policy's alone.")
    [(policy, fields)] = policies.items()
    arrays = {name: _unpack_cell(value, location) for name, value in fields.items() if name != "type"}
    if policy:
        arrays["@policy"] = policy
    return create_batch(arrays, f"{location}, step")._replace(library=LIBRARY)


def reject_msgpack_episodes(path: Path, schema: pa.Schema) -> None:
    """Raise InputError if the Parquet file at `path` has the `schema` of serialised episode objects."""
    if schema.names == ["item"] and schema.types[0] in (pa.binary(), pa.large_binary()):
        raise InputError(
            f"{path} holds RLlib's episode objects, serialised with msgpack. Record them as columns, with "
            "config.offline_data(output_write_episodes=False)."
        )


def build_schema(table: StepTable, options: ReadOptions) -> Schema | None:
    """Return the schema of `table` if it is RLlib's offline data, and otherwise None."""
    columns = table.columns
    if table.library != LIBRARY and not all(map(table.select_names, ("eps_id", "obs", "new_obs", "actions"))):
        return None
    for name in ("@policy", "module_id"):
        if name in columns and len(set(map(str, columns[name]))) > 1:
            raise InputError(f"{table.name} has the steps of several policies. Write one policy's alone.")
    for name in list(columns):
        if columns[name].dtype == object and len(columns[name]) and _is_packed(columns[name][0]):
            cells = [_unpack_cell(cell, table.name) for cell in columns.pop(name)]
            is_array = all(hasattr(cell, "shape") for cell in cells)
            columns |= (
                create_batch({name: cells}, table.name).columns if is_array else convert_cells(name, cells)
            )
    roles = {role: table.select_names(name) for name, role in _COLUMN_ROLES.items()}
    roles["stream"] = table.select_names("agent_index", "agent_id")
    roles["seed"] = table.select_names("seed")
    if "t" in columns and (columns["t"] == -1).any():  # RLlib's placeholder
        roles["step"] = []
    table.assumptions.append(
        "Observations and actions are as RLlib stored them, which may be after its preprocessing and before "
        "it rescales an action to the environment's bounds."
    )
    return Schema(LIBRARY, roles)


def _is_packed(cell: Any) -> bool:
    return isinstance(cell, str) and cell.startswith(_PACKED_PREFIX)


def _unpack_cell(cell: Any, location: str) -> Any:
    if not _is_packed(cell):
        return cell
    try:
        stream = pa.CompressedInputStream(pa.BufferReader(base64.b64decode(cell)), "lz4")
        data = io.BytesIO()
        while chunk := stream.read(2**16):
            data.write(chunk)
            if data.tell() > _MAX_UNPACKED_BYTES:
                raise InputError(f"A packed cell in {location} is past the limit of 1 GiB unpacked.")
        data.seek(0)
        return load_data(data, f"A packed cell in {location}")
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise any exception
        raise InputError(
            f"A packed cell in {location} is damaged ({describe_exception(error)}). Save it again."
        ) from error
