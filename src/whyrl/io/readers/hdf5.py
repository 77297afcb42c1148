"""HDF5 files, with an array for each column or with a group of arrays for each episode."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from whyrl.core.errors import InputError
from whyrl.io.readers import d4rl
from whyrl.io.readers.hdf5_arrays import (
    is_group,
    open_hdf5_file,
    read_group,
    require_self_contained,
    require_total_size,
)
from whyrl.io.readers.options import ReadOptions
from whyrl.io.readers.records import create_batch, has_many_steps
from whyrl.io.readers.registry import iterate_readers
from whyrl.io.readers.table import Batch, get_natural_key

if TYPE_CHECKING:
    import h5py


def read_batches(path: Path, options: ReadOptions) -> Iterator[Batch]:
    """Yield the steps in the HDF5 file at `path`."""
    reject_keras_file(path)
    with open_hdf5_file(path) as file:
        require_self_contained(file, path)
        for _, reader in iterate_readers("matches_hdf5_file"):
            if reader.matches_hdf5_file(file):
                yield from reader.read_hdf5_file(file, path, options)
                return
        require_total_size(path, [file])
        root = file["data"] if is_group(file.get("data")) else file
        names = sorted(root, key=get_natural_key)
        episode_names = [name for name in names if _is_episode_group(name, root[name])]
        if not episode_names:
            batch = create_batch(read_group(root, excluded=("metadata",)), f"{path}, index")
            yield batch._replace(library=d4rl.LIBRARY if d4rl.has_d4rl_arrays(batch.columns) else None)
            return
        other_names = sorted(set(names) - set(episode_names))
        assumptions = [f"Not used, because it is not an episode: {name}." for name in other_names[:20]]
        for name in episode_names:
            record = dict(root[name].attrs) | read_group(root[name], excluded=("metadata",))
            yield create_batch(record, f"{path}, {name}, step", name)._replace(assumptions=assumptions)


def reject_keras_file(path: Path) -> None:
    """Raise InputError if the HDF5 file at `path` holds a Keras model or its weights."""
    with open_hdf5_file(path) as file:
        has_keras_attributes = not {"keras_version", "layer_names", "model_config"}.isdisjoint(file.attrs)
        if has_keras_attributes or "model_weights" in file or ("vars" in file and "actions" not in file):
            raise InputError(
                f"{path} holds Keras weights, and no steps. Export the model to ONNX with "
                'model.export("policy.onnx", format="onnx"), or give a module:function that calls it.'
            )


def _is_episode_group(name: str, node: h5py.HLObject) -> bool:
    return is_group(node) and name not in ("next", "steps", "info", "infos") and has_many_steps(node)
