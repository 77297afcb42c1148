"""Decides what each input of an exported model receives: an observation, the action mask or memory."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from whyrl.core.errors import InputError
from whyrl.policies.loaders.exported_graph import WRAPPER_HINT, Graph, Port, State
from whyrl.policies.signature import create_mismatch_error

type KeyPath = tuple[str | int, ...]

_LAYOUTS = {
    "unchanged": "unchanged",
    "channels_first": "with its channels moved to the first axis",
    "flat": "flattened in row-major order",
    "encoded": "as gymnasium.spaces.flatten encodes it (one-hot if discrete, entries in the space's order)",
}
_DIRECTION_WORDS = {"in", "ins", "input", "out", "outs", "output", "next", "new", "prev", "updated"}
_STATE_NAME = re.compile(r"hidden|cell|state|rnn|lstm|gru|mem|recurrent|carry|(\b|_)[hc][xsn]*(\b|_|\d)")
_GENERATED_NAME = re.compile(r"onnx::|(input|arg|argument)?s?[._\d]*$")


@dataclass(frozen=True)
class Encoder:
    """Converts one entry of an observation to the array that one input takes."""

    path: KeyPath  # the keys and indices that lead to the entry
    space: spaces.Space
    layout: str  # a key of _LAYOUTS
    shape: tuple[int, ...]  # of the input, with a batch size of 1
    dtype: np.dtype
    batch_size: int = 1  # a fixed batch is filled with copies
    has_time_axis: bool = False  # the input takes a sequence of any length
    columns: slice | None = None
    divisor: int = 1

    def encode(self, observation: Any) -> np.ndarray:
        for key in self.path:
            observation = observation[key]
        if self.layout == "encoded":
            observation = spaces.flatten(self.space, observation)
        array = np.asarray(observation, self.dtype)
        if self.layout == "channels_first":
            array = array.transpose(2, 0, 1)
        if self.columns:
            array = array[self.columns]
        if self.divisor != 1:
            array = array / self.divisor
        array = array.reshape(self.shape)
        return array if self.batch_size == 1 else array.repeat(self.batch_size, 0)

    def describe(self, name: str) -> str:
        entry = format_entry(self.path)
        if self.columns:
            entry += f"[{self.columns.start}:{self.columns.stop}]"
        conversion = _LAYOUTS[self.layout] if self.divisor == 1 else f"divided by {self.divisor}"
        if self.divisor != 1 and self.layout != "unchanged":
            conversion += f" and {_LAYOUTS[self.layout]}"
        return f"The input {name} receives {entry}, {conversion}."


def format_entry(path: KeyPath) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in path)


def list_entries(space: spaces.Space, path: KeyPath = ()) -> Iterator[tuple[KeyPath, spaces.Space]]:
    """Yield the path and space of each numeric leaf of `space`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, child in children:
            yield from list_entries(child, (*path, key))
    elif space.shape is not None:
        yield path, space


def is_flattenable(space: spaces.Space) -> bool:
    """Return whether `space` has only numeric leaves. MiniGrid's mission, for one, has no vector form."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return all(map(is_flattenable, space.values() if isinstance(space, spaces.Dict) else space))
    return space.shape is not None


def create_encoder(path: KeyPath, space: spaces.Space, port: Port) -> Encoder | None:
    """Return the encoder from `space` to `port`, or None if their shapes or types do not match."""
    layouts: list[tuple[str, tuple[int, ...]]] = []
    is_float = port.dtype.kind == "f"
    if not isinstance(space, spaces.Box | spaces.MultiBinary) and is_float and is_flattenable(space):
        layouts.append(("encoded", (int(spaces.flatdim(space)),)))
    if space.shape is not None and (is_float or np.dtype(space.dtype).kind != "f"):
        layouts.append(("unchanged", space.shape))
        if len(space.shape) == 3:
            layouts.append(("channels_first", (space.shape[2], *space.shape[:2])))
        if len(space.shape) > 1:
            layouts.append(("flat", (math.prod(space.shape),)))
    for layout, shape in layouts:
        split = len(port.shape) - len(shape)
        if split < 0:
            continue
        if not shape and is_float and port.shape[:1] not in ((), (1,), (None,)):
            continue  # a float vector holds features, and is no batch of indices
        leading = port.shape[:split]
        trailing = port.shape[split:]
        # A dynamic dimension is no evidence for a conversion, and a dynamic first dimension is the batch.
        wildcard = (None,) if layout == "unchanged" and leading else ()
        if all(size in (expected, *wildcard) for size, expected in zip(trailing, shape, strict=True)) and all(
            size in (1, None) for size in leading[1:]
        ):
            batch_size = (leading[0] or 1) if leading else 1
            return Encoder(
                path, space, layout, (1,) * split + shape, port.dtype, batch_size, None in leading[1:]
            )
    return None


def map_observations(ports: Mapping[str, Port], space: spaces.Space) -> dict[str, Encoder]:
    """Return an encoder for each input that takes the observation or one of its entries.

    Raises InputError if no input matches, or if names and shapes allow several mappings.
    """
    entries = dict(list_entries(space))
    encoders = _map_by_name(ports, entries) if isinstance(space, spaces.Dict) else {}
    free = {name: port for name, port in ports.items() if name not in encoders and not is_mask_name(name)}
    if isinstance(space, spaces.Tuple) and len(free) >= len(entries) > 1:
        encoders = _map_by_position(free, entries)
    if not encoders:
        matches = {
            name: encoder for name, port in free.items() if (encoder := create_encoder((), space, port))
        }
        if matches:
            # Any other match must turn out to be memory, or find_states refuses it.
            name = min(matches, key=lambda name: ("obs" not in name.lower(), _is_state_name(name)))
            return {name: matches[name]}
    used = {encoder.path for encoder in encoders.values()}
    encoders |= _map_by_shape(
        {name: port for name, port in free.items() if name not in encoders},
        {path: entry for path, entry in entries.items() if path not in used},
    )
    if not encoders:
        raise create_mismatch_error(
            f"its inputs are {_format_ports(ports)}, and observations are {_format_space(space)}"
        )
    return encoders


def is_mask_name(name: str) -> bool:
    return "mask" in name.lower()


def find_states(
    graph: Graph, inputs: Mapping[str, np.ndarray], results: Mapping[str, np.ndarray]
) -> dict[str, State]:
    """Pair each of the remaining `inputs` with the output that supplies its next value.

    `results` holds an example of each output, by name. Raises InputError for an input with no such output.
    """
    pairs: dict[str, str] = {}

    def list_candidates(name: str) -> list[str]:
        return [
            output
            for output, result in results.items()
            if (result.shape, result.dtype) == (inputs[name].shape, inputs[name].dtype)
            and output not in pairs.values()
        ]

    for name in inputs:
        matches = [output for output in list_candidates(name) if _get_stem(output) == _get_stem(name) != ""]
        if len(matches) == 1 and _get_stem(name) not in ("action", "actions"):
            pairs[name] = matches[0]
    # Without matching names, states are returned after the action, in the order in which they are passed.
    for name in reversed([name for name in inputs if name not in pairs]):
        matches = [
            output
            for output in list_candidates(name)
            if output != next(iter(results)) and name in graph.find_dependencies([graph.outputs[output]])
        ]
        if not matches or not (
            _is_state_name(name) or (_GENERATED_NAME.match(name) and inputs[name].size > 1)
        ):
            raise InputError(
                f"The model's input {name} {list(inputs[name].shape)} is no entry of the observation, and no "
                f"output supplies it as memory. If it is memory, name the pair X_in and X_out. {WRAPPER_HINT}"
            )
        pairs[name] = matches[-1]
    return {name: State(inputs[name], graph.outputs[pairs[name]]) for name in inputs}


def _map_by_name(ports: Mapping[str, Port], entries: Mapping[KeyPath, spaces.Space]) -> dict[str, Encoder]:
    encoders = {}
    for name, port in ports.items():
        # Exporters prefix keys with the argument's name, and the ONNX exporter can append ".1".
        words = _split_words(re.sub(r"\.\d+$", "", name))
        suffixes = {path: _split_words("_".join(map(str, path))) for path in entries}
        matches = [path for path, suffix in suffixes.items() if words[-len(suffix) :] == suffix]
        if not matches:
            continue
        path = max(matches, key=lambda path: len(suffixes[path]))
        encoder = create_encoder(path, entries[path], port)
        is_exact = words == suffixes[path]
        is_key = name.endswith(f".{path[-1]}") or words[0].startswith(("obs", "input"))
        if encoder and (is_exact or is_key):
            encoders[name] = encoder
        elif is_exact and len(ports) > 1:
            raise create_mismatch_error(
                f"its input {name} is {port}, and {format_entry(path)} is {entries[path]}"
            )
    return encoders


def _map_by_position(
    ports: Mapping[str, Port], entries: Mapping[KeyPath, spaces.Space]
) -> dict[str, Encoder]:
    encoders = {}
    for (name, port), (path, entry) in zip(ports.items(), entries.items(), strict=False):
        if (encoder := create_encoder(path, entry, port)) is None:
            return {}
        encoders[name] = encoder
    return encoders


def _map_by_shape(ports: Mapping[str, Port], entries: Mapping[KeyPath, spaces.Space]) -> dict[str, Encoder]:
    matches = [
        (name, encoder)
        for name, port in ports.items()
        for path, entry in entries.items()
        if (encoder := create_encoder(path, entry, port))
    ]
    if not len(matches) == len(dict(matches)) == len({encoder.path for _, encoder in matches}):
        options = ", ".join(f"{name} could take {format_entry(encoder.path)}" for name, encoder in matches)
        raise InputError(
            f"Names and shapes do not determine the model's inputs: {options}. "
            "Export it again with each input named after its key in the observation."
        )
    return dict(matches)


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _get_stem(name: str) -> str:
    """Return what the two names of a state share: `h` for h_in and h_out, or for h0 and hn."""
    words = _split_words(re.sub(r"^([hc])_?[0nx]$|\.\d+$", r"\1", name))
    return (
        ""
        if _GENERATED_NAME.match(name)
        else "_".join(word for word in words if word not in _DIRECTION_WORDS)
    )


def _is_state_name(name: str) -> bool:
    return bool(_STATE_NAME.search(name.lower()))


def _format_ports(ports: Mapping[str, Port]) -> str:
    return ", ".join(f"{name} {port}" for name, port in ports.items()) or "none"


def _format_space(space: spaces.Space) -> str:
    entries = (f"{type(entry).__name__}{list(entry.shape or ())}" for _, entry in list_entries(space))
    return ", ".join(entries)
