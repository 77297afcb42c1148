"""The array representation of observations and actions, and its conversion from and to Gymnasium spaces."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from whyrl.core.masks import create_slices, get_mask_indices

NUMERIC_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_MAX_SAMPLED_ACTIONS = 64
_MIN_IMAGE_SIDE = 8
_ENTRY_FIELDS = ("low", "high", "discrete")

type KeyPath = tuple[Any, ...]  # the Dict keys and Tuple indices that lead to a nested space


@dataclass(frozen=True, eq=False)
class SpaceSpec:
    """The description of one observation or one action as an array. An entry is one flattened element.

    Attributes:
        shape: The shape of the array. A Discrete space has (), and a Dict or Tuple space has (size,).
        low: Each entry's lower bound, of shape (size,). It may be infinite.
        high: Each entry's upper bound, of shape (size,). It may be infinite.
        discrete: Whether each entry is an integer, of shape (size,).
        names: Each entry's name, or None.
        labels: For a single discrete value, the name of each value that it can take, or None.
        members: For a team, each member's spec, in order. `core.team` describes the layout.
    """

    shape: tuple[int, ...]
    low: np.ndarray
    high: np.ndarray
    discrete: np.ndarray
    names: tuple[str, ...] | None = None
    labels: tuple[str, ...] | None = None
    members: Mapping[str, SpaceSpec] | None = None

    @classmethod
    def create(cls, space: spaces.Space) -> Self:
        """Return the spec of `space`. A Dict or Tuple becomes one vector of its numeric parts, in order."""
        leaves = list_numeric_leaves(space)
        bounds = [_get_bounds(leaf) for _, leaf in leaves]
        low, high, discrete = map(np.concatenate, zip(*bounds, strict=True))
        if isinstance(space, NUMERIC_SPACES):
            return cls(tuple(map(int, space.shape or ())), low, high, discrete)
        names = tuple(name for path, leaf in leaves for name in _create_entry_names(path, leaf))
        return cls((len(low),), low, high, discrete, names)

    @property
    def size(self) -> int:
        """The number of entries."""
        return len(self.low)

    @property
    def is_choice(self) -> bool:
        """Whether this is one discrete value, as in a Discrete space."""
        return self.shape == () and bool(self.discrete[0])

    @property
    def is_image(self) -> bool:
        """Whether the array has two or three axes, of which two have a length of at least 8."""
        return len(self.shape) in (2, 3) and sorted(self.shape)[-2] >= _MIN_IMAGE_SIDE

    @property
    def image_axes(self) -> list[int]:
        """The axes of an image's rows and columns. Of three axes, the shortest holds the channels."""
        if len(self.shape) == 2:
            return [0, 1]
        return [axis for axis in range(len(self.shape)) if axis != np.argmin(self.shape)]

    @property
    def choices(self) -> int:
        """The number of values that a single discrete value can take."""
        return int(self.high[0] - self.low[0]) + 1

    def get_member_slices(self, flag: int = 0) -> list[slice]:
        """Return the slice of each team member's entries.

        Args:
            flag: The number of entries to skip before each member: 1 in an observation, for the presence
                flag, and 0 in an action.
        """
        sizes = [flag + member.size for member in (self.members or {}).values()]
        return [slice(entries.start + flag, entries.stop) for entries in create_slices(sizes)]

    def select_member(self, actions: np.ndarray, member: int | None) -> np.ndarray:
        """Return one member's part of a team's actions.

        Args:
            actions: Shape (steps, size).
            member: The member's index. With None, or if this is not a team, `actions` is returned.

        Returns:
            Shape (steps, *the member's action shape).
        """
        if member is None or not self.members:
            return actions
        member_spec = list(self.members.values())[member]
        return actions[:, self.get_member_slices()[member]].reshape(-1, *member_spec.shape)

    def get_entry_name(self, entry: int, prefix: str = "obs") -> str:
        """Return the name of the entry at index `entry`, which is `prefix[entry]` if it has none."""
        if self.names:
            return self.names[entry]
        return f"{prefix}[{entry}]" if self.shape else prefix

    def format_action(self, action: Any) -> str:
        """Return `action`, a value of shape `shape`, as text for a report."""
        if self.members:
            members = zip(self.members.items(), self.get_member_slices(), strict=True)
            return "; ".join(
                f"{name}: {spec.format_action(np.reshape(action[entries], spec.shape))}"
                for (name, spec), entries in members
            )
        if self.is_choice:
            return self.labels[int(action - self.low[0])] if self.labels else f"action {int(action)}"
        values = enumerate(np.ravel(action))
        return ", ".join(f"{self.get_entry_name(entry, 'action')} {value:.3g}" for entry, value in values)

    def to_json(self) -> dict[str, Any]:
        """Return the fields for `from_json`. A bound that all entries share is stored once."""
        fields: dict[str, Any] = {"shape": self.shape, "names": self.names, "labels": self.labels}
        for key in _ENTRY_FIELDS:
            values = getattr(self, key)
            is_uniform = (values == values[0]).all()
            fields[key] = (values[:1] if is_uniform else values).tolist()
        if self.members:
            fields["members"] = {name: member.to_json() for name, member in self.members.items()}
        return fields

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Return the spec whose `to_json` gave `fields`."""
        shape = tuple(fields["shape"])
        size = math.prod(shape)
        members = {name: cls.from_json(member) for name, member in fields.get("members", {}).items()}
        return cls(
            shape=shape,
            low=np.broadcast_to(fields["low"], size),
            high=np.broadcast_to(fields["high"], size),
            discrete=np.broadcast_to(fields["discrete"], size),
            names=fields["names"] and tuple(fields["names"]),
            labels=fields["labels"] and tuple(fields["labels"]),
            members=members or None,
        )


def sample_actions(
    spec: SpaceSpec, recorded: np.ndarray, rng: np.random.Generator, every: bool = False
) -> np.ndarray:
    """Return a grid of candidate actions, or 64 random points of it if it has more than 64.

    A discrete entry takes each of its values. A continuous entry takes its bounds and their midpoint.

    Args:
        spec: The action's spec.
        recorded: Recorded actions, of shape (steps, *spec.shape). An infinite bound is replaced by their
            extreme value, widened by 1.
        rng: The generator for the random points.
        every: Whether to return the whole grid, whatever its size.

    Returns:
        Shape (candidates, *spec.shape), with the dtype of `recorded`.
    """
    max_count = math.inf if every else _MAX_SAMPLED_ACTIONS
    recorded_rows = recorded.reshape(len(recorded), -1)
    lows = np.where(np.isfinite(spec.low), spec.low, recorded_rows.min(axis=0) - 1.0)
    highs = np.where(np.isfinite(spec.high), spec.high, recorded_rows.max(axis=0) + 1.0)
    entry_values = []
    for low, high, is_discrete in zip(lows, highs, spec.discrete, strict=True):
        if is_discrete:
            value_count = int(min(high - low + 1, max_count))
            entry_values.append(np.unique(np.linspace(low, high, value_count).round()))
        else:
            entry_values.append(np.linspace(low, high, 3))
    if math.prod(map(len, entry_values)) <= max_count:
        rows = np.array(list(itertools.product(*entry_values)))
    else:
        rows = np.column_stack([rng.choice(values, _MAX_SAMPLED_ACTIONS) for values in entry_values])
    return rows.astype(recorded.dtype).reshape(-1, *spec.shape)


def iterate_leaf_spaces(space: spaces.Space, path: KeyPath = ()) -> Iterator[tuple[KeyPath, spaces.Space]]:
    """Yield the key path, after `path`, and the space of each part of `space` that is not a Dict or Tuple."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in _get_children(space):
            yield from iterate_leaf_spaces(child, (*path, key))
    else:
        yield path, space


def list_numeric_leaves(space: spaces.Space) -> list[tuple[KeyPath, spaces.Space]]:
    """Return the key path and the space of each numeric part of `space`, in order."""
    return [(path, leaf) for path, leaf in iterate_leaf_spaces(space) if isinstance(leaf, NUMERIC_SPACES)]


def create_encoder(space: spaces.Space) -> Callable[[Any], np.ndarray]:
    """Return a function that copies a value of `space` into the array that its `SpaceSpec` describes."""
    if isinstance(space, NUMERIC_SPACES):
        return np.array
    paths = [path for path, _ in list_numeric_leaves(space)]

    def flatten_leaf(value: Any, path: KeyPath) -> np.ndarray:
        for key in path:
            value = value[key]
        return np.ravel(value)

    return lambda value: np.concatenate([flatten_leaf(value, path) for path in paths], dtype=np.float64)


def has_text(space: spaces.Space) -> bool:
    """Return whether `space` has a non-numeric part, such as Text, which `create_encoder` omits."""
    return not all(isinstance(leaf, NUMERIC_SPACES) for _, leaf in iterate_leaf_spaces(space))


def decode_value(space: spaces.Space, row: np.ndarray, template: Any = None) -> Any:
    """Return the value of `space` that `row` holds. This inverts the function from `create_encoder`.

    Args:
        space: The space that `row` was encoded from.
        row: The numeric entries. For a Dict or Tuple, its shape is (size,).
        template: A value of `space` that supplies the non-numeric parts. Without it they are "".
    """
    if isinstance(space, spaces.Discrete):
        return int(row.item())
    if isinstance(space, NUMERIC_SPACES):
        return row.astype(space.dtype).reshape(space.shape)
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return "" if template is None else template
    values = {}
    start = 0
    for key, child in _get_children(space):
        stop = start + sum(math.prod(leaf.shape or ()) for _, leaf in list_numeric_leaves(child))
        values[key] = decode_value(child, row[start:stop], None if template is None else template[key])
        start = stop
    return values if isinstance(space, spaces.Dict) else tuple(values.values())


def is_legal(space: spaces.Space, action: Any, mask: np.ndarray) -> bool:
    """Return whether `mask`, in the layout of `core.masks`, allows `action`, a value of `space`."""
    if isinstance(space, spaces.Discrete):
        return bool(mask[action - space.start])
    return bool(mask[get_mask_indices(space, action)].all())


def _get_children(space: spaces.Dict | spaces.Tuple) -> Iterable[tuple[Any, spaces.Space]]:
    return space.items() if isinstance(space, spaces.Dict) else enumerate(space)


def _get_bounds(space: spaces.Space) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `low`, `high` and `discrete` of a numeric space, each of shape (size,)."""
    bounds: tuple[Any, Any]
    if isinstance(space, spaces.Box):
        bounds = (space.low, space.high)
    elif isinstance(space, spaces.Discrete):
        bounds = (space.start, space.start + space.n - 1)
    elif isinstance(space, spaces.MultiDiscrete):
        bounds = (space.start, space.start + space.nvec - 1)
    else:
        bounds = (np.zeros(space.shape or ()), np.ones(space.shape or ()))
    low, high = (np.ravel(bound).astype(float) for bound in bounds)
    return low, high, np.full(len(low), np.dtype(space.dtype).kind in "iub")


def _create_entry_names(path: KeyPath, space: spaces.Space) -> list[str]:
    keys = path if isinstance(path[0], str) else ("part", *path)
    stem = "_".join(map(str, keys))
    size = math.prod(space.shape or ())
    return [stem] if size == 1 else [f"{stem}_{entry}" for entry in range(size)]
