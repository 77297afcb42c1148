"""A log's steps as numeric arrays in file order, before episode boundaries are known."""

from dataclasses import dataclass, field

import numpy as np

from whyrl.core.errors import InputError
from whyrl.io.readers.names import END_FLAGS, FLAGS
from whyrl.io.readers.options import format_column_option
from whyrl.io.readers.table import Schema, StepTable, get_natural_key
from whyrl.io.readers.timestamps import Timestamps, is_date_column, read_timestamps
from whyrl.io.readers.values import Vectors, collect_words, read_flags, read_scalars, read_vectors

_OBSERVATION_ROLES = ("observation", "next_observation", "final_observation")
_COMPARED_ENTRIES = 2**20  # at a time, which bounds the memory of a comparison
_TOLERANCE = 1e-6


@dataclass
class Steps:
    """The converted columns of a log. Each array has a row for each table row, unless noted."""

    table: StepTable  # the columns that are not converted here
    schema: Schema
    observations: Vectors  # a row for each step, or one more in each episode
    actions: Vectors
    has_action: np.ndarray
    rewards: np.ndarray | None = None
    next_observations: np.ndarray | None = None
    final_observations: np.ndarray | None = None  # valid in the last row of an episode
    masks: np.ndarray | None = None
    flags: dict[str, np.ndarray] = field(default_factory=dict)  # by role; for each row or for each episode
    step_numbers: np.ndarray | None = None
    timestamps: Timestamps | None = None
    timestamp_error: InputError | None = None  # reported only if the timestamps are needed

    def get_name(self, role: str) -> str:
        """Return the name of the first column that has `role`."""
        return self.schema.roles[role][0]

    def get_row_flags(self) -> dict[str, np.ndarray]:
        """Return, by role, the flags that have a value for each row."""
        return {role: flag for role, flag in self.flags.items() if len(flag) == self.table.row_count}

    def get_end_flags(self) -> np.ndarray:
        """Return, for each row, whether terminated, truncated or done is set."""
        is_end = np.zeros(self.table.row_count, bool)
        for role, flag in self.get_row_flags().items():
            if role in END_FLAGS:
                is_end |= flag
        return is_end

    def match_next_observations(self, rows: np.ndarray, later_rows: np.ndarray) -> np.ndarray:
        """Return, for each pair, whether the next observation of `rows` is the observation of `later_rows`.

        An empty next observation matches any observation.
        """
        assert self.next_observations is not None
        matches = np.empty(len(rows), bool)
        chunk_size = _COMPARED_ENTRIES // self.next_observations[0].size + 1
        for start in range(0, len(rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            expected = self.next_observations[rows[chunk]]
            actual = self.observations.array[later_rows[chunk]]
            is_equal = (expected == actual) | np.isnan(expected)
            if not is_equal.all() and expected.dtype == np.float32:  # one side may have been rounded first
                is_equal |= np.isclose(expected, actual, _TOLERANCE, 0)
            matches[chunk] = is_equal.reshape(len(expected), -1).all(axis=1)
        return matches


def read_steps(table: StepTable, schema: Schema) -> Steps:
    """Convert the columns that have a role in `schema`, except ids, seeds and success."""
    roles = schema.roles
    for role, names in roles.items():
        is_per_row = role not in ("observation", "seed", "success", *FLAGS)
        if is_per_row and len(table.columns[names[0]]) != table.row_count:
            raise create_length_error(table, names[0], len(table.columns[names[0]]))
    observations, successors = _read_observations(table, schema)
    keep_dtype = "action" in schema.role_spaces
    actions = read_vectors(table, roles["action"], keep_dtype=keep_dtype, entry_names=schema.entry_names)
    has_action = ~np.isnan(actions.array).reshape(table.row_count, -1).all(axis=1)
    steps = Steps(table, schema, observations, actions, has_action)
    steps.next_observations = successors.get("next_observation")
    steps.final_observations = successors.get("final_observation")
    if "reward" in roles:
        steps.rewards = read_scalars(table, roles["reward"][0])
    if "mask" in roles:
        steps.masks = read_vectors(table, roles["mask"]).array > 0
    steps.flags = {role: read_flags(table, roles[role][0], role) for role in FLAGS if role in roles}
    for role in steps.flags:
        table.columns.pop(roles[role][0], None)
    if "step" in roles and is_date_column(table.columns[roles["step"][0]]):
        roles["time"] = roles.pop("step")
    if "time" in roles:
        try:
            steps.timestamps = read_timestamps(table, roles["time"][0])
        except InputError as error:
            steps.timestamp_error = error
    if "step" in roles:
        steps.step_numbers = read_scalars(table, roles["step"][0])
    return steps


def create_length_error(table: StepTable, name: str, length: int) -> InputError:
    """Return the error for the column `name`, whose `length` does not fit the rows of `table`."""
    return InputError(
        f"In {table.name}, {name} has {length:,} entries for {table.row_count:,} steps. Save it again."
    )


def encode_keys(*keys: np.ndarray) -> np.ndarray:
    """Return, for each row, the rank of its combination of `keys`. Digits in text sort as numbers."""
    combined = np.zeros(len(keys[0]), np.int64)
    for key in keys:
        if key.dtype == object:
            cells = list(map(str, key.tolist()))
            ranks = {cell: rank for rank, cell in enumerate(sorted(set(cells), key=get_natural_key))}
            codes = np.array([ranks[cell] for cell in cells])
        else:
            codes = np.unique(key.reshape(len(key)), return_inverse=True)[1]
        if combined.any():
            codes = np.unique(combined * (codes.max() + 1) + codes, return_inverse=True)[1]
        combined = codes
    return combined


def _read_observations(table: StepTable, schema: Schema) -> tuple[Vectors, dict[str, np.ndarray]]:
    """Return the observations, and the next and final observations by role."""
    names = {role: schema.roles[role] for role in _OBSERVATION_ROLES if role in schema.roles}
    aligned = [columns for columns in names.values() if len(columns) == len(names["observation"])]
    # A word must have the same index in the observation and in the next observation.
    labels = [
        sorted(set().union(*(collect_words(table.columns[name]) for name in group)))
        for group in zip(*aligned, strict=True)
    ]
    keep_dtype = "observation" in schema.role_spaces
    vectors = {
        role: read_vectors(
            table, columns, keep_dtype=keep_dtype, shared_labels=labels, entry_names=schema.entry_names
        )
        for role, columns in names.items()
    }
    observations = vectors.pop("observation")
    array = observations.array
    if len(array) == table.row_count + 1:  # one run, and the observation after its last step
        return observations._replace(array=array[:-1]), {"next_observation": array[1:]}
    successors = {
        role: successor.array for role, successor in vectors.items() if not np.isnan(successor.array).all()
    }
    if len(array) != table.row_count:
        return observations, {}
    for role, successor in successors.items():
        if successor.shape != array.shape:
            raise InputError(
                f"In {table.name}, the observation has shape {array.shape[1:]} and the "
                f"{role.replace('_', ' ')} {successor.shape[1:]}. Name the matching columns with "
                f"{format_column_option(role, 'NAMES')}, or add {format_column_option(role, 'none')}."
            )
    return observations, successors
