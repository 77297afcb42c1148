"""NumPy archives of named arrays."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from whyrl.core.errors import InputError
from whyrl.io.files import require_unpacked_size
from whyrl.io.readers.names import get_role
from whyrl.io.readers.options import ReadOptions
from whyrl.io.readers.records import create_batch
from whyrl.io.readers.table import MAX_BYTES, Batch


def read_batches(path: Path, options: ReadOptions) -> Iterator[Batch]:
    """Yield one batch with the arrays of the archive at `path`."""
    with zipfile.ZipFile(path) as archive:
        require_unpacked_size(path, sum(entry.file_size for entry in archive.infolist()), MAX_BYTES)
    arrays = {}
    assumptions = []
    with np.load(path, allow_pickle=False) as file:
        for name in file.files:
            try:
                arrays[name] = file[name]
            except ValueError as error:
                if "allow_pickle" not in str(error):
                    raise
                role = get_role(name)
                if role and role not in options.columns:
                    raise InputError(
                        f"In {path}, {name} is a pickled object array, and loading it could run code. Save "
                        "it as one numeric array, episode after episode, with an episode column."
                    ) from error
                assumptions.append(f"Not read, because it is pickled: {name}.")
    yield create_batch(arrays, f"{path}, index")._replace(assumptions=assumptions)
