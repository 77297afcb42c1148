"""The input and output conventions of Unity ML-Agents (its TensorNames and UnityToGymWrapper)."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from whyrl.core.errors import InputError
from whyrl.policies.loaders.exported_graph import WRAPPER_HINT, Port
from whyrl.policies.loaders.exported_inputs import Encoder, create_encoder, list_entries, map_observations
from whyrl.policies.signature import create_mismatch_error


def is_unity_model(outputs: Collection[str]) -> bool:
    return "version_number" in outputs and "memory_size" in outputs


def get_unity_action_output(outputs: Collection[str], actions: spaces.Space) -> str:
    """Return the name of the action among `outputs`: the deterministic one, which older files lack."""
    if "continuous_actions" in outputs and "discrete_actions" in outputs:
        raise InputError(f"The ML-Agents model has both continuous and discrete actions. {WRAPPER_HINT}")
    kind = "continuous" if isinstance(actions, spaces.Box) else "discrete"
    for name in (f"deterministic_{kind}_actions", f"{kind}_actions"):
        if name in outputs:
            return name
    if "action" in outputs and not any(name.endswith("_actions") for name in outputs):
        return "action"
    raise create_mismatch_error(f"the ML-Agents model has no {kind} actions, and actions are {actions}")


def map_unity_observations(ports: Mapping[str, Port], space: spaces.Space) -> dict[str, Encoder]:
    """Return an encoder for each sensor among `ports`. `space` has an entry each, or is the wrapper's."""
    sensors = {name: port for name, port in ports.items() if "obs" in name}
    encoders = _map_wrapper_layout(sensors, space) or map_observations(sensors, space)
    # ML-Agents trains on pixels in [0, 1], which the wrapper's uint8_visual multiplies by 255.
    return {
        name: replace(encoder, divisor=255)
        if encoder.space.dtype == np.uint8 and len(encoder.space.shape or ()) == 3
        else encoder
        for name, encoder in encoders.items()
    }


def _map_wrapper_layout(sensors: Mapping[str, Port], space: spaces.Space) -> dict[str, Encoder]:
    """UnityToGymWrapper lists the images in order, and then all vector sensors concatenated."""
    images = [name for name, port in sensors.items() if len(port.shape) == 4]
    sizes = {name: port.shape[1] or 0 for name, port in sensors.items() if len(port.shape) == 2}
    entries = list(list_entries(space))
    if isinstance(space, spaces.Dict) or len(entries) != len(images) + bool(sizes):
        return {}
    encoders = {}
    for name, (path, entry) in zip(images, entries, strict=False):
        if (encoder := create_encoder(path, entry, sensors[name])) is None:
            return {}
        encoders[name] = encoder
    path, entry = entries[-1]
    if sizes and entry.shape != (sum(sizes.values()),):
        return {}
    start = 0
    for name, size in sizes.items():
        columns = slice(start, start + size) if size < math.prod(entry.shape or ()) else None
        encoders[name] = Encoder(path, entry, "unchanged", (1, size), sensors[name].dtype, columns=columns)
        start += size
    return encoders
