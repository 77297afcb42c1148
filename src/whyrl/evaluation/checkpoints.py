"""Finished runs of a benchmark, kept on disk so that the same command resumes."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from whyrl.io.files import Format
from whyrl.runners.array_store import Arrays as Arrays
from whyrl.runners.array_store import ArrayStore

FORMAT = Format("whyrl-checkpoint", 1)


class Checkpoints:
    """Each file's name holds a hash of `inputs`, so the result of other inputs is never found.

    Args:
        directory: Where the files are kept. With None, every run is computed.
        inputs: Everything that the runs depend on, as arrays and JSON values.
    """

    def __init__(self, directory: Path | None, *inputs: Any) -> None:
        self._store = None if directory is None else ArrayStore(directory, FORMAT, "a checkpoint")
        digest = hashlib.sha256()
        for value in inputs:
            digest.update(value.tobytes() if isinstance(value, np.ndarray) else json.dumps(value).encode())
        self._input_hash = digest.hexdigest()[:20]

    def load_or_compute(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        """Return the arrays of the run `name`, calling `compute` and storing its result if there are none."""
        if self._store is None:
            return compute()
        entry_name = f"{name}-{self._input_hash}"
        if entry_name not in self._store:
            self._store.write(entry_name, compute())
        _, arrays = self._store.read(entry_name)
        return arrays
