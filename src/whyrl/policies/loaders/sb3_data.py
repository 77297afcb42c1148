"""The `data` entry of a Stable-Baselines3 archive: JSON fields, and pickles that are read inertly."""

import base64
import io
import json
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from whyrl.io.files import require_unpacked_size
from whyrl.io.pickles import InertUnpickler, PickleStub, get_mapping, read_array, read_dtype
from whyrl.policies.loaders.sb3_policy import UnsupportedPolicy

_MAX_DATA_BYTES = 2**30


def read_data(path: Path) -> dict[str, Any]:
    """Return the fields of the archive at `path`."""
    with zipfile.ZipFile(path) as archive:
        require_unpacked_size(path, archive.getinfo("data").file_size, _MAX_DATA_BYTES)
        return json.loads(archive.read("data"))


def read_pickled_field(field: Mapping[str, Any]) -> Any:
    """Return the stand-in for the pickle in `field`. Nothing that it names is imported or called."""
    return InertUnpickler(io.BytesIO(base64.b64decode(field[":serialized:"]))).load()


def read_space(field: Mapping[str, Any]) -> spaces.Space:
    """Return the space in `field`: from its printed attributes, or its pickle if those are incomplete."""
    kind = field[":type:"].rstrip("'>").rpartition(".")[2]
    is_abbreviated = any("..." in str(field.get(name)) for name in ("low", "high", "nvec", "start"))
    return _build_space(kind, read_pickled_field(field).state if kind == "Dict" or is_abbreviated else field)


def _build_space(kind: str, attributes: Mapping[str, Any]) -> spaces.Space:
    if kind == "Dict":
        parts = (get_mapping(attributes["spaces"]) or {}).items()
        return spaces.Dict([(key, _build_space(type(part).__name__, part.state)) for key, part in parts])
    if kind == "Discrete":
        count, start = (_parse_numbers(attributes.get(name, 0)).item() for name in ("n", "start"))
        return spaces.Discrete(int(count), start=int(start))
    shape = tuple(map(int, _parse_numbers(attributes.get("_shape", attributes.get("shape")))))
    if kind == "MultiBinary":
        return spaces.MultiBinary(shape)
    if kind == "MultiDiscrete":
        counts = _parse_numbers(attributes["nvec"]).astype(int).reshape(shape)
        starts = _parse_numbers(attributes.get("start", 0 * counts)).astype(int).reshape(shape)
        return spaces.MultiDiscrete(counts, start=starts)
    if kind != "Box":
        raise UnsupportedPolicy(f"it has a space of type {kind}")
    dtype = attributes["dtype"]
    is_uint8 = (read_dtype(dtype) if isinstance(dtype, PickleStub) else np.dtype(dtype)) == np.uint8
    box_dtype = np.uint8 if is_uint8 else np.float64  # only uint8 changes how observations are encoded
    low, high = (_parse_numbers(attributes[name]).astype(box_dtype) for name in ("low", "high"))
    return spaces.Box(low.reshape(shape), high.reshape(shape), dtype=box_dtype)


def _parse_numbers(value: Any) -> np.ndarray:
    """Attribute types vary between versions: 4 or "4", a list, a printed array or a pickled one."""
    if isinstance(value, str):
        words = re.findall(r"[^\s\[\](),]+", re.sub(r"np\.\w+", "", value))
        return np.array([{"True": 1, "False": 0}.get(word, word) for word in words], np.float64)
    return read_array(list(value) if isinstance(value, tuple) else value).astype(np.float64).ravel()
