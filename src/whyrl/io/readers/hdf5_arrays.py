"""Reads arrays from an HDF5 file, within the size limit and without following links to other files.

h5py is optional, so only this module imports it at run time, and only inside functions.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from whyrl.core.errors import InputError, needs_extra
from whyrl.io.files import require_unpacked_size
from whyrl.io.readers.table import MAX_BYTES

if TYPE_CHECKING:
    import h5py


def open_hdf5_file(path: Path) -> h5py.File:
    """Open the file at `path` for reading. Without h5py, raise InputError that names the extra."""
    with needs_extra("logs", f"The HDF5 reader for {path}"):
        import h5py
    return h5py.File(path)


def is_group(node: Any) -> bool:
    """Return whether `node`, an object in an HDF5 file or None, is a group."""
    return isinstance(node, Mapping)


def require_self_contained(file: h5py.File, path: Path) -> None:
    """Raise InputError if `file`, opened from `path`, would read another file."""
    import h5py

    links: list[tuple[str, Any]] = []
    file.visititems_links(lambda name, link: links.append((name, link)))
    for name, link in links:
        node = file[name] if isinstance(link, h5py.HardLink) else None
        has_external_data = isinstance(node, h5py.Dataset) and bool(node.external or node.is_virtual)
        if isinstance(link, h5py.ExternalLink) or has_external_data:
            raise InputError(f"{name} in {path} points into another file. Save the data in the file itself.")


def require_total_size(path: Path, nodes: Iterable[h5py.HLObject]) -> None:
    """Raise InputError if the arrays in `nodes`, of the file at `path`, are past the size limit."""
    byte_count = 0
    for node in nodes:
        arrays = [array for _, array in list_arrays(node)] if is_group(node) else [node]
        byte_count += sum(array.nbytes for array in arrays)
    require_unpacked_size(path, byte_count, MAX_BYTES)


def list_arrays(group: h5py.Group, prefix: str = "") -> Iterator[tuple[str, h5py.Dataset]]:
    """Yield each array under `group`, unread, with `prefix` and its dotted path."""
    import h5py

    for name, node in group.items():
        if is_group(node):
            yield from list_arrays(node, f"{prefix}{name}.")
        elif isinstance(node, h5py.Dataset):
            yield prefix + name, node


def read_array(array: h5py.Dataset) -> Any:
    """Return the contents of `array`, with byte strings decoded."""
    import h5py

    if h5py.check_string_dtype(array.dtype):
        return array.asstr(errors="replace")[()]
    return array[()]


def read_group(group: h5py.Group, excluded: Collection[str] = ()) -> dict[str, Any]:
    """Return the arrays under `group` by dotted path, except those under the `excluded` names."""
    return {
        name: read_array(array) for name, array in list_arrays(group) if name.split(".")[0] not in excluded
    }
