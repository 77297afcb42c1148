"""Reads both formats of `torch.save` without torch. Nothing that the pickle names is imported or called."""

import math
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from whyrl.core.errors import InputError
from whyrl.io.files import require_unpacked_size
from whyrl.io.pickles import InertUnpickler, PickleStub
from whyrl.policies.loaders.torch_storage import STORAGE_DTYPES, create_storage_view, decode_bfloat16

MAX_UNPACKED_BYTES = 2**30
LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_DTYPES = STORAGE_DTYPES | {
    "BFloat16Storage": np.dtype("u2"),
    "ComplexFloatStorage": np.dtype("c8"),
    "ComplexDoubleStorage": np.dtype("c16"),
    "UntypedStorage": np.dtype("u1"),
    "uint16": np.dtype("u2"),
    "uint32": np.dtype("u4"),
    "uint64": np.dtype("u8"),
}


def read_torch_file(path: Path, file: IO[bytes]) -> Any:
    """Return the object that `torch.save` wrote.

    Args:
        path: The file to name in errors.
        file: Its content, or that of an entry in it.

    Returns:
        Nested dicts, lists and tuples. A tensor is an array, in float32 if it was a narrower float. An
        instance of any other class is a `PickleStub`.
    """
    is_zip = file.read(2) == b"PK"
    file.seek(0)
    content, storages = _read_zip_format(path, file) if is_zip else _read_legacy_format(path, file)
    return _StubConverter(path, storages).convert_value(content)


def make_pickled_code_error(path: Path) -> InputError:
    """Return the error for a file whose weights could be read only by running its pickle."""
    return InputError(
        f"The weights in {path} are damaged or contain code, which whyrl never runs. Save a state_dict."
    )


class _StorageUnpickler(InertUnpickler):
    """Records the type of each storage by its key, because the legacy format gives sizes in elements."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")
        self.storage_types: dict[str, str] = {}

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "module":  # the legacy format stores a module's class with its source code
            return reference[1]
        _, storage_class, key, *_ = reference
        self.storage_types[key] = storage_class.__name__
        return reference


def _load_pickle(path: Path, file: IO[bytes]) -> tuple[Any, dict[str, str]]:
    """Return the next pickled object in `file`, and the type of each storage that it refers to."""
    unpickler = _StorageUnpickler(file)
    try:
        return unpickler.load(), unpickler.storage_types
    except (pickle.UnpicklingError, AttributeError, TypeError) as error:  # a stub lacks its class's methods
        raise make_pickled_code_error(path) from error


def _read_zip_format(path: Path, file: IO[bytes]) -> tuple[Any, dict[str, bytes]]:
    with zipfile.ZipFile(file) as archive:
        require_unpacked_size(path, sum(entry.file_size for entry in archive.infolist()), MAX_UNPACKED_BYTES)
        entry_names = {name.partition("/")[2]: name for name in archive.namelist()}
        if "byteorder" in entry_names and archive.read(entry_names["byteorder"]) != b"little":
            raise InputError(f"{path} was saved on a big-endian machine. Save it on a little-endian one.")
        with archive.open(entry_names["data.pkl"]) as pickle_file:
            content, storage_types = _load_pickle(path, pickle_file)
        return content, {key: archive.read(entry_names[f"data/{key}"]) for key in storage_types}


def _read_legacy_format(path: Path, file: IO[bytes]) -> tuple[Any, dict[str, bytes]]:
    """Read the format from before torch 1.6: five pickles, then each storage after its element count."""
    if _load_pickle(path, file)[0] != LEGACY_MAGIC_NUMBER:
        raise make_pickled_code_error(path)
    _load_pickle(path, file)  # the format's version
    _load_pickle(path, file)  # the platform; storages are little-endian on all
    content, storage_types = _load_pickle(path, file)
    storage_keys, _ = _load_pickle(path, file)
    storages = {}
    for key in storage_keys:
        byte_count = int.from_bytes(file.read(8), "little") * _get_dtype(path, storage_types[key]).itemsize
        require_unpacked_size(path, byte_count, MAX_UNPACKED_BYTES)
        storages[key] = file.read(byte_count)
        if len(storages[key]) != byte_count:
            raise EOFError(f"storage {key} has {len(storages[key])} of {byte_count} bytes")
    return content, storages


def _get_dtype(path: Path, type_name: str) -> np.dtype:
    if type_name not in _DTYPES:
        raise _make_tensor_type_error(path, type_name)
    return _DTYPES[type_name]


def _make_tensor_type_error(path: Path, type_name: str) -> InputError:
    return InputError(
        f"{path} holds a tensor of a kind that whyrl does not read ({type_name}). Save dense float tensors."
    )


class _StubConverter:
    """Replaces the stubs of tensors by arrays, and those of built-in containers by the containers."""

    def __init__(self, path: Path, storages: Mapping[str, bytes]) -> None:
        self._path = path
        self._storages = storages
        self._byte_count = 0
        # By id, with the original to keep that id in use. A pickle can refer to one object many times.
        self._results: dict[int, tuple[Any, Any]] = {}

    def convert_value(self, value: Any) -> Any:
        if not isinstance(value, dict | list | tuple | PickleStub):
            return value
        if id(value) not in self._results:
            self._results[id(value)] = (value, value)  # the result for an object that contains itself
            self._results[id(value)] = (value, self._convert_object(value))
        return self._results[id(value)][1]

    def _convert_object(self, value: dict | list | tuple | PickleStub) -> Any:
        if isinstance(value, dict):
            return {key: self.convert_value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self.convert_value, value))
        origin: str = value.origin
        name = type(value).__name__
        if origin.partition(".")[0] == "torch" and name.startswith("_rebuild"):
            return self._rebuild_tensor(name, value.arguments)
        entries = vars(value).get("entries", {})
        if origin == "collections" and name in ("OrderedDict", "Counter"):
            return self.convert_value(dict(*value.arguments) | entries)
        if (origin, name) == ("_codecs", "encode"):  # bytes, in pickle protocol 2
            return value.arguments[0].encode("latin1")
        if (origin, name) == ("torch", "Size"):
            return value.arguments[0]
        if entries:  # a subclass of dict, whose methods can change what the entries mean
            raise make_pickled_code_error(self._path)
        value.arguments = self.convert_value(value.arguments)
        value.state = self.convert_value(value.state)
        return value

    def _rebuild_tensor(self, function_name: str, arguments: tuple[Any, ...]) -> np.ndarray:
        """Return the array that the function of that name in `torch._utils` would build as a tensor."""
        match function_name:
            case "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return self.convert_value(arguments[0])
            case "_rebuild_from_type_v2" if arguments[1].__name__ == "Tensor":  # a tensor with attributes
                return self._rebuild_tensor(arguments[0].__name__, arguments[2])
            case "_rebuild_tensor" | "_rebuild_tensor_v2" if not any(arguments[6:]):  # no lazy negation
                return self._read_array(arguments[0][1].__name__, *arguments[:4])
            case "_rebuild_tensor_v3" if not any(arguments[7:]):
                return self._read_array(arguments[6].__name__, *arguments[:4])
        raise _make_tensor_type_error(self._path, function_name)

    def _read_array(
        self, type_name: str, reference: tuple[Any, ...], offset: int, shape: Any, strides: Any
    ) -> np.ndarray:
        _, _, key, _, _, *view = reference
        if any(view):  # before torch 0.4, a storage could be a slice of another
            raise _make_tensor_type_error(self._path, "a view of a storage")
        dtype = _get_dtype(self._path, type_name)
        self._byte_count += math.prod(shape) * dtype.itemsize  # a stride of 0 repeats elements
        require_unpacked_size(self._path, self._byte_count, MAX_UNPACKED_BYTES)
        array = create_storage_view(self._storages[key], dtype, offset, shape, strides)
        if type_name == "BFloat16Storage":
            return decode_bfloat16(array)
        return array.astype(np.float32 if dtype == np.float16 else dtype)
