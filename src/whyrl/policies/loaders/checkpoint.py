"""The named arrays of a file of weights, whichever container holds them."""

import re
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors

from whyrl.core.errors import InputError
from whyrl.io.files import require_unpacked_size, wrap_read_errors
from whyrl.policies.loaders.file_loader import read_header
from whyrl.policies.loaders.torch_files import iterate_arrays
from whyrl.policies.loaders.torch_pickle import (
    LEGACY_MAGIC_NUMBER,
    MAX_UNPACKED_BYTES,
    make_pickled_code_error,
    read_torch_file,
)
from whyrl.policies.loaders.torch_storage import decode_bfloat16

_MAX_LISTED_NAMES = 12
_NUMPY_SIGNATURE = b"\x93NUMPY"
_TORCH_LEGACY_MAGIC = LEGACY_MAGIC_NUMBER.to_bytes(10, "little")


@dataclass(frozen=True)
class Checkpoint:
    """A file's arrays.

    Attributes:
        path: The file.
        tensors: Each array that can be a weight, by dotted name. A file of one array names it "".
        other_arrays: The rest, such as lists of numbers. They can still be observation statistics.
        top_level_keys: The keys of the saved dictionary, including those that hold no array.
        is_ordered: Whether `tensors` is in the order of definition. Otherwise it is sorted by name.
    """

    path: Path
    tensors: Mapping[str, np.ndarray]
    other_arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    top_level_keys: frozenset[str] = frozenset()
    is_ordered: bool = True

    def has_match(self, pattern: str) -> bool:
        """Return whether the regular expression matches the start of a tensor's name."""
        return any(re.match(pattern, name) for name in self.tensors)

    def list_dense_layers(self, pattern: str = ".*") -> list[str]:
        """Return the names of the dense layers that match the regular expression in full, in order."""
        return [
            layer
            for name, array in self.tensors.items()
            if array.ndim == 2
            and (name == "weight" or name.endswith(".weight"))
            and re.fullmatch(pattern, layer := get_parent(name))
        ]

    def get_input_size(self, layer: str) -> int:
        return self.tensors[join_name(layer, "weight")].shape[1]

    def get_output_size(self, layer: str) -> int:
        return self.tensors[join_name(layer, "weight")].shape[0]

    def describe_layers(self, layers: Iterable[str]) -> str:
        """Return the names and sizes of dense layers, for a message."""
        return format_names(
            f"{layer} ({self.get_input_size(layer)} to {self.get_output_size(layer)})" for layer in layers
        )


def get_parent(name: str) -> str:
    """Return the module that holds a tensor or a layer: "actor" for "actor.0", and "" at the top level."""
    return name.rpartition(".")[0]


def join_name(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name


def format_names(names: Iterable[str]) -> str:
    """Return a comma-separated list, shortened to fit in a message."""
    items = list(names)
    omitted_count = len(items) - _MAX_LISTED_NAMES
    listed = ", ".join(items[:_MAX_LISTED_NAMES]) or "none"
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed


def detect_container(path: Path) -> str | None:
    """Return "safetensors", "torch", "npy" or "npz" by the file's content, or None for any other file."""
    header = read_header(path, 32)
    if header.startswith(_NUMPY_SIGNATURE):
        return "npy"
    if header.startswith(b"\x80") and _TORCH_LEGACY_MAGIC in header:
        return "torch"
    if header.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            entries = archive.namelist()
        if any(entry.partition("/")[2] == "data.pkl" for entry in entries):
            return "torch"
        return "npz" if all(entry.endswith(".npy") for entry in entries) else None
    json_size = int.from_bytes(header[:8], "little")
    return "safetensors" if header[8:9] == b"{" and json_size < 2**32 else None


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a torch, safetensors, .npy or .npz file. Raises InputError if it is damaged or holds code."""
    with wrap_read_errors(path, "a file of weights"):
        match detect_container(path):
            case "torch":
                return _read_torch(path)
            case "safetensors":
                return _read_safetensors(path)
            case "npy" | "npz":
                return _read_numpy(path)
    raise InputError(f"{path} is not a torch, safetensors, .npy or .npz file.")


def _read_torch(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        content = read_torch_file(path, file)
    tensors: dict[str, np.ndarray] = {}
    other_arrays: dict[str, np.ndarray] = {}
    for name, array, is_weight in iterate_arrays(path, content):
        (tensors if is_weight else other_arrays)[_remove_compile_prefix(name)] = array
    if not tensors and not isinstance(content, Mapping | list | tuple):
        raise make_pickled_code_error(path)
    keys = frozenset(map(str, content)) if isinstance(content, Mapping) else frozenset()
    return Checkpoint(path, tensors, other_arrays, keys)


def _read_safetensors(path: Path) -> Checkpoint:
    with safetensors.safe_open(path, framework="numpy") as file:
        names = sorted(file.keys(), key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))
        bfloat16_names = {name for name in names if file.get_slice(name).get_dtype() == "BF16"}
        arrays = {name: file.get_tensor(name) for name in names if name not in bfloat16_names}
    if bfloat16_names:  # NumPy has no such dtype
        for name, entry in safetensors.deserialize(path.read_bytes()):
            if name in bfloat16_names:
                arrays[name] = decode_bfloat16(np.frombuffer(entry["data"], "<u2").reshape(entry["shape"]))
    tensors = {_remove_compile_prefix(name): arrays[name] for name in names}
    return Checkpoint(path, tensors, is_ordered=False)


def _read_numpy(path: Path) -> Checkpoint:
    try:
        content = np.load(path, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return Checkpoint(path, {"": content})
        with content:
            unpacked_size = sum(entry.file_size for entry in content.zip.infolist())
            require_unpacked_size(path, unpacked_size, MAX_UNPACKED_BYTES)
            return Checkpoint(path, dict(content))
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise InputError(
            f"{path} holds pickled Python objects, which whyrl never runs. "
            "Save a Q-table as a numeric array with one axis per observation entry, then one of actions."
        ) from error


def _remove_compile_prefix(name: str) -> str:
    return name.replace("_orig_mod.", "")  # torch.compile wraps a module under this name
