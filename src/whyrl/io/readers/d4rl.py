"""D4RL's HDF5 data sets, as its `sequence_dataset` reads them: `terminals` or `timeouts` ends an episode."""

from collections.abc import Mapping

import numpy as np

from whyrl.core.errors import InputError
from whyrl.io.readers.names import get_column_role
from whyrl.io.readers.options import ReadOptions
from whyrl.io.readers.table import Schema, StepTable

LIBRARY = "D4RL"
ARRAY_ROLES = {
    "observations": "observation",
    "next_observations": "next_observation",
    "actions": "action",
    "rewards": "reward",
    "terminals": "terminated",
    "timeouts": "truncated",
}
_REQUIRED_ARRAYS = {"observations", "actions", "rewards", "terminals"}
_MAX_EPISODE_STEPS = 1000  # the time limit of D4RL's MuJoCo locomotion tasks


def has_d4rl_arrays(columns: Mapping[str, np.ndarray]) -> bool:
    """Return whether `columns` has D4RL's arrays, and no other column that would have a role."""
    if not columns.keys() >= _REQUIRED_ARRAYS or columns["rewards"].size != len(columns["rewards"]):
        return False
    other_names = columns.keys() - ARRAY_ROLES.keys()
    return "episode_terminals" not in other_names and not any(map(get_column_role, other_names))


def get_array_roles(table: StepTable) -> dict[str, list[str]]:
    """Return the column of each role, for those of D4RL's arrays that `table` has."""
    return {role: [name] for name, role in ARRAY_ROLES.items() if name in table.columns}


def build_schema(table: StepTable, options: ReadOptions) -> Schema | None:
    """Return the schema of `table` if it is a D4RL data set, and otherwise None."""
    if table.library != LIBRARY or options.autoreset or options.row_order:
        return None
    roles = get_array_roles(table)
    if not roles.keys() & {"truncated", "next_observation"} and options.split is None and not options.columns:
        # Without timeouts, D4RL takes the time limit from the environment, which the file does not name.
        ends = np.flatnonzero(table.columns["terminals"])
        if not len(ends) or np.diff(ends, prepend=-1, append=table.row_count - 1).max() > _MAX_EPISODE_STEPS:
            raise InputError(
                f"{table.name} has no timeouts array, so an episode that reached the time limit is not "
                f"marked. Give the environment's limit, as in `split={_MAX_EPISODE_STEPS}`."
            )
    return Schema(LIBRARY, roles, accepts_split=True)
