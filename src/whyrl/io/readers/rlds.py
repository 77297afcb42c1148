"""RLDS steps, as its rlds_types.py defines them.

A step holds an observation, the action taken in it and that action's reward. The step with `is_last` holds
the final observation, and its action and reward are not valid.
"""

import numpy as np

from whyrl.core.errors import InputError
from whyrl.io.readers.names import get_role
from whyrl.io.readers.options import ReadOptions, format_column_option
from whyrl.io.readers.records import RLDS_STEPS_KEY
from whyrl.io.readers.table import RECORD_COLUMN, Schema, StepTable, format_names
from whyrl.io.readers.values import is_mostly_numeric, read_flags

LIBRARY = "RLDS"


def build_schema(table: StepTable, options: ReadOptions) -> Schema | None:
    """Return the schema of `table` if it is a sequence of RLDS steps, and otherwise None."""
    columns = {name.removeprefix(f"{RLDS_STEPS_KEY}."): column for name, column in table.columns.items()}
    if not {"is_first", "is_last"} <= columns.keys():
        return None
    table.columns = columns
    has_next_observations = "next_observation" in map(get_role, columns)
    if "done" in options.columns or has_next_observations:
        return None
    parts = [
        name for name in columns if name.split(".")[0] == "observation" or name.startswith("observation_")
    ]
    numeric = [name for name in parts if is_mostly_numeric(columns[name])]
    observation = [name for name in numeric if columns[name].ndim <= 2] or numeric
    if not observation and "observation" not in options.columns:
        raise InputError(
            f"{table.name} has RLDS's is_first and is_last, and no observation. Name it with "
            f"{format_column_option('observation')}. If the row with is_last is a real step, add "
            f"{format_column_option('done', 'is_last')}."
        )
    omitted = [name for name in parts if name not in observation]
    if omitted and "observation" not in options.columns:
        table.notes.append(
            f"The observation leaves out {format_names(omitted)}. Change it with --column observation=NAMES."
        )
    is_last = read_flags(table, "is_last", "done")
    if not is_last[-1]:
        raise InputError(
            f"{table.locate_row(table.row_count - 1)} is the last row, and is_last is not set in it. "
            "Remove the incomplete episode."
        )
    if (
        "reward" in columns
        and columns["reward"].dtype != object
        and np.nan_to_num(columns["reward"][is_last]).any()
    ):
        table.notes.append(
            "Some rows with is_last have a reward, which RLDS defines as not valid, so it is not counted. "
            "If those rows are real steps, add --column done=is_last."
        )
    table.assumptions.append("The row with is_last holds the final observation, and is not a step.")
    roles = {
        "observation": observation,
        "action": [
            name
            for name in columns
            if name.split(".")[0] == "action" or name.removeprefix("action_").isdigit()
        ],
        "reward": table.select_names("reward"),
        "start": ["is_first"],
        "terminated": table.select_names("is_terminal"),
    }
    for role in ("seed", "success"):
        roles[role] = [name for name in columns if get_role(name.rpartition(".")[2]) == role][:1]
    # is_terminal may also be set one row early, so only is_last delimits episodes.
    columns[RECORD_COLUMN] = np.cumsum(is_last) - is_last
    id_names = [name for name in columns if get_role(name) == "episode"]
    ids = columns[id_names[0]][is_last].tolist() if id_names else range(is_last.sum())
    table.record_ids = list(ids)
    is_first = read_flags(table, "is_first", "start")
    if len(misplaced := np.flatnonzero(is_first != np.append(True, is_last[:-1]))):
        raise InputError(
            f"{table.locate_row(misplaced[0])}: is_first must be set in exactly the rows that follow "
            "is_last. Sort the rows by episode and step."
        )
    return Schema(LIBRARY, roles | {"episode": [RECORD_COLUMN]}, last_row_is_final=True)
