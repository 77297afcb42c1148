"""A table with one axis per discrete observation entry: Q-values along a last axis, or the action itself."""

import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from whyrl.core.errors import InputError
from whyrl.policies.agent import Agent, create_unbound_error
from whyrl.policies.loaders.checkpoint import Checkpoint, format_names
from whyrl.policies.loaders.torch_files import OWN_CODE
from whyrl.policies.signature import create_mismatch_error

_TABLE_NAME = r"(?i)q_?(table|values?|\d|[ab])?|table|policy"
_LOG_COLUMN = r"(?i)obs|state|action|reward|done|termin|trunc"


@dataclass(eq=False, repr=False)
class QTableAgent(Agent):
    """Takes the legal action with the highest value in the observation's row."""

    table: np.ndarray
    name: str
    unused_names: Sequence[str] = ()
    description: str = "Q-table"
    assumptions: tuple[str, ...] = ()
    observation_start: np.ndarray | None = None
    action_start: int = 0
    reactive = True

    def bind_spaces(self, observations: spaces.Space, actions: spaces.Space) -> Self:
        axes = _list_axes(observations)
        if axes is None or not isinstance(actions, spaces.Discrete):
            raise InputError(
                f"{self.name} is an array of shape {self.table.shape}. As a Q-table it needs discrete "
                f"observations and a Discrete action, and the environment has {observations} and {actions}. "
                "Pass the environment with the wrapper that discretises it, as `env='module:factory'`."
            )
        sizes, starts = zip(*axes, strict=True)
        table = self.table
        action_count = int(actions.n)
        lines = [f"{self.name} has one axis per observation entry, and a last axis of action values."]
        if table.shape == sizes and np.isin(table - actions.start, range(action_count)).all():
            table = np.eye(action_count)[(table - actions.start).astype(int)]
            lines = [f"{self.name} holds the action for each observation."]
        elif table.shape != (*sizes, action_count):
            raise create_mismatch_error(
                f"{self.name} has shape {table.shape}, and a Q-table for it has {(*sizes, action_count)}: "
                "one axis per observation entry, then the actions"
            )
        tied_count = int(((table == table.max(axis=-1, keepdims=True)).sum(axis=-1) > 1).sum())
        lines.append(
            "It takes the legal action of the highest value, and the first of equal ones "
            f"({tied_count:,} of {table.size // action_count:,} rows have a tie)."
        )
        if any(starts):
            lines.append(f"Index 0 of the table is the lowest observation, {list(starts)}.")
        if self.unused_names:
            lines.append(f"These entries of the file are not used: {format_names(self.unused_names)}.")
        return replace(
            self,
            table=table,
            assumptions=self.assumptions or tuple(lines),
            observation_start=np.array(starts),
            action_start=int(actions.start),
        )

    def act(self, observation: Any, memory: Any = None, mask: Any = None, rng: Any = None) -> tuple[Any, Any]:
        values = self.action_values(observation)
        legal_actions = np.flatnonzero(mask) if mask is not None and np.any(mask) else np.arange(len(values))
        return self.action_start + int(legal_actions[values[legal_actions].argmax()]), None

    def action_values(self, observation: Any) -> np.ndarray:
        if self.observation_start is None:
            raise create_unbound_error()
        parts = observation if isinstance(observation, tuple) else [observation]
        index = np.concatenate([np.ravel(part) for part in parts]).astype(int) - self.observation_start
        return self.table[tuple(index)].copy()


def is_match(checkpoint: Checkpoint) -> bool:
    """Return whether the file has no layers, and is one array or has an array named like a table."""
    names = list(checkpoint.tensors)
    if any(name.rpartition(".")[2].startswith(("weight", "bias")) for name in names):
        return False
    return len(names) == 1 or any(re.fullmatch(_TABLE_NAME, name) for name in names)


def is_npz_agent(path: Path) -> bool:
    """Return whether an .npz file holds a table or a state dict, and not the columns of a log."""
    with zipfile.ZipFile(path) as archive:
        names = [entry.removesuffix(".npy") for entry in archive.namelist()]
    if any(name.endswith(".weight") for name in names):
        return True
    # A setting such as n_states or n_actions can be saved beside a table.
    if any(re.search(_LOG_COLUMN, name) and not re.match(r"n_|num_|\w+_(size|dim)$", name) for name in names):
        return False
    return len(names) == 1 or any(re.fullmatch(_TABLE_NAME, name) for name in names)


def load_table(checkpoint: Checkpoint, selected_names: Sequence[str]) -> QTableAgent:
    """Return the agent for a file's table. `selected_names` are the entries of `layers`."""
    path = checkpoint.path
    tensors = checkpoint.tensors
    names = list(selected_names) or [
        name for name in tensors if len(tensors) == 1 or re.fullmatch(_TABLE_NAME, name)
    ]
    if len(names) != 1 or names[0] not in tensors:
        raise InputError(
            f"{path} holds the arrays {format_names(tensors)}. Name the table with `layers=NAME`."
        )
    table = tensors[names[0]]
    if table.dtype.kind not in "fiub" or table.ndim == 0:
        raise InputError(
            f"{path} holds {table.dtype} of shape {table.shape}, and no table of numbers. {OWN_CODE}"
        )
    if np.isnan(table).any():
        raise InputError(f"The table in {path} has NaN values. Use -inf for an action that is never taken.")
    unused_names = [name for name in tensors if name != names[0]]
    return QTableAgent(
        table.astype(np.float64), f"The array {names[0]}".strip() + f" in {path.name}", unused_names
    )


def _list_axes(space: spaces.Space, is_nested: bool = False) -> list[tuple[int, int]] | None:
    """Return the size and lowest value of each observation entry, or None if one is not discrete."""
    if isinstance(space, spaces.Discrete):
        return [(int(space.n), int(space.start))]
    if isinstance(space, spaces.MultiDiscrete):
        return list(zip(space.nvec.ravel().tolist(), space.start.ravel().tolist(), strict=True))
    if isinstance(space, spaces.MultiBinary):
        return [(2, 0)] * spaces.flatdim(space)
    if isinstance(space, spaces.Tuple) and not is_nested:
        parts = [_list_axes(part, is_nested=True) for part in space]
        return None if None in parts else [axis for part in parts for axis in part or ()]
    return None
