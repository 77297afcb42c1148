"""What TorchScript and torch.export files share: a zip archive of raw tensors beside a program."""

import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from whyrl.core.errors import InputError
from whyrl.io.files import require_unpacked_size
from whyrl.policies.loaders.exported_graph import Feed, Port
from whyrl.policies.loaders.torch_operations import require_size
from whyrl.policies.loaders.torch_pickle import MAX_UNPACKED_BYTES
from whyrl.policies.loaders.torch_storage import create_storage_view
from whyrl.policies.loaders.torch_tracer import Tensor, TorchGraph


class TorchArchive(ABC):
    """The entries of a file, in memory, so that an agent does not depend on the file afterwards."""

    description: str

    def __init__(self, entries: dict[str, bytes]) -> None:
        if entries.get("byteorder", b"little") != b"little":
            raise InputError("The model was saved on a big-endian machine. Save it on a little-endian one.")
        self.entries = entries

    @abstractmethod
    def list_signatures(
        self, observations: spaces.Space, actions: spaces.Space
    ) -> list[list[dict[str, Port]]]:
        """Return the possible inputs of the model, in groups. A group applies if all before it fail."""

    @abstractmethod
    def trace(self, feed: Feed) -> TorchGraph:
        """Return the graph of one call with the inputs in `feed`."""

    def read_tensor(
        self, entry: str, dtype: np.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
    ) -> np.ndarray:
        """Return a read-only view of the storage `entry`. `offset` and `strides` are in elements."""
        array = create_storage_view(self.entries[entry], dtype, offset, require_size(shape), strides)
        if dtype.kind == "f" and np.isnan(array).any():
            raise InputError("The model has NaN weights. Use an earlier checkpoint.")
        return array


def read_entries(path: Path) -> dict[str, bytes]:
    """Return the content of each entry of the archive `path`, by its name below the root directory."""
    with zipfile.ZipFile(path) as archive:
        require_unpacked_size(path, sum(entry.file_size for entry in archive.infolist()), MAX_UNPACKED_BYTES)
        names = (name for name in archive.namelist() if not name.endswith(".debug_pkl"))
        return {name.partition("/")[2]: archive.read(name) for name in names}


def list_leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the items of nested dicts, lists and tuples. A name joins their keys and indices with dots."""
    if isinstance(value, Mapping | list | tuple) and not isinstance(value, Port):
        keys = value if isinstance(value, Mapping) else getattr(value, "_fields", range(len(value)))
        children = value.values() if isinstance(value, Mapping) else value
        for key, child in zip(keys, children, strict=True):
            yield from list_leaves(child, f"{name}.{key}" if name else str(key))
    else:
        yield name or "0", value


def get_named_outputs(result: Any) -> dict[str, Tensor]:
    """Return the tensors in the `result` of a call, by the names that `list_leaves` gives them."""
    return {name: value for name, value in list_leaves(result) if isinstance(value, Tensor)}
