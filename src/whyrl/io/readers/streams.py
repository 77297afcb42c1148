"""Separates the environments of a vector environment's log. Each environment's rows are one stream."""

import numpy as np

from whyrl.core.errors import InputError
from whyrl.io.readers.names import END_FLAGS
from whyrl.io.readers.options import ReadOptions, format_column_option
from whyrl.io.readers.steps import Steps, encode_keys
from whyrl.io.readers.table import RECORD_COLUMN, STREAM_COLUMN, StepTable

_MAX_INFERRED_STREAMS = 4096
_SAMPLE_ROWS = 256
_MIN_SMOOTHNESS_RATIO = 1.5
_MIN_COMPARED_ROWS = 64
_MAX_COMPARED_ENTRIES = 2**15


def flatten_environment_axis(table: StepTable, roles: dict[str, list[str]]) -> None:
    """Turn arrays of shape (steps, environments, ...), or the transpose, into a row for each step."""
    flag_names = [roles[role][0] for role in (*END_FLAGS, "start") if role in roles]
    if not flag_names:
        return
    _stack_step_records(table, roles, flag_names)
    shape = table.columns[flag_names[0]].shape[:2]
    observation = table.columns[roles["observation"][0]]
    if len(shape) < 2 or shape[1] == 1 or shape[0] != table.row_count or observation.ndim < 2:
        return
    is_end = _find_padded_flags(table.columns, roles)
    if is_end is not None and is_end[:, :-1].any():
        raise InputError(
            f"In {table.name}, {flag_names[0]} has shape {shape} and stays set after an episode ends, so the "
            "arrays seem padded. Save each episode without padding, as a list of dicts or with an id column."
        )
    time_axis = _infer_time_axis(table.columns, roles)
    if time_axis is None and shape[0] <= shape[1]:
        raise InputError(
            f"In {table.name}, {flag_names[0]} has shape {shape}, and either axis could be time. "
            "Save a row for each step, with an env_id column."
        )
    time_axis = time_axis or 0
    columns = {}
    for name, column in table.columns.items():
        if name in roles["observation"] and column.shape[time_axis] == shape[time_axis] + 1:
            columns[f"@next.{name}"] = np.delete(column, 0, time_axis)
            roles["next_observation"] = [f"@next.{key}" for key in roles["observation"]]
            column = np.delete(column, -1, time_axis)
        elif column.shape == shape[:1]:
            column = np.broadcast_to(column[:, None], shape)
        columns[name] = column
    columns[STREAM_COLUMN] = np.indices(shape)[1 - time_axis]
    columns = {
        name: column.reshape(-1, *column.shape[2:]) if column.shape[:2] == shape else column
        for name, column in columns.items()
    }
    table.replace_rows(columns, np.repeat(np.arange(shape[0]), shape[1]))
    roles["stream"] = [*roles.get("stream", ()), STREAM_COLUMN]
    table.assumptions.append(
        f"The arrays hold {shape[1 - time_axis]:,} environments, with {shape[time_axis]:,} steps along "
        f"axis {time_axis}."
    )


def find_streams(steps: Steps, ids: np.ndarray | None, options: ReadOptions) -> np.ndarray:
    """Return each row's stream index. `ids` has each row's encoded episode id."""
    table = steps.table
    if names := steps.schema.roles.get("stream"):
        return encode_keys(*(table.columns[name] for name in names))
    stride = 1 if steps.schema.library else _infer_stride(steps, ids)
    if stride > 1:
        table.assumptions.append(f"The rows alternate between {stride} environments.")
    elif ids is None and not steps.schema.library and "stream" not in options.columns:
        _reject_unlabelled_streams(steps)
    return np.arange(table.row_count) % stride


def _reject_unlabelled_streams(steps: Steps) -> None:
    """Raise InputError if only end flags mark episodes, and the observations cycle through environments."""
    table = steps.table
    observations = steps.observations.array
    has_order = steps.next_observations is not None or steps.step_numbers is not None
    end_rows = np.flatnonzero(steps.get_end_flags())
    if has_order or len(observations) != table.row_count or not len(end_rows):
        return
    episode_lengths = np.diff(end_rows, prepend=-1)
    if episode_lengths[0] > 1 and (episode_lengths == episode_lengths[0]).all():
        return  # similar episodes of one length are periodic too
    sample = observations[: _MAX_COMPARED_ENTRIES // observations[0].size]
    if len(sample) < _MIN_COMPARED_ROWS:
        return
    sample = np.nan_to_num(sample.reshape(len(sample), -1).astype(float))
    deviations = np.abs(sample - sample.mean(axis=0)).mean(axis=0)
    sample = sample[:, deviations > 0] / deviations[deviations > 0]

    def compute_distances(lag: int) -> np.ndarray:
        return np.abs(sample[lag:] - sample[:-lag]).mean(axis=0)

    # In one environment's log, some feature changes slowly from row to row.
    adjacent_distances = compute_distances(1)
    if not sample.size or (adjacent_distances < 0.5).any():
        return
    for stride in range(2, len(sample) // 8 + 1):
        if table.row_count % stride or len(np.unique(end_rows % stride)) < 2:
            continue
        if _MIN_SMOOTHNESS_RATIO * compute_distances(stride).mean() < adjacent_distances.mean():
            raise InputError(
                f"In {table.name}, an observation is closer to the one {stride} rows later than to the next "
                f"one, so the rows may alternate between {stride} environments. Log each row's environment "
                f"as env_id. If there is only one, add {format_column_option('stream', 'none')}."
            )


def _infer_stride(steps: Steps, ids: np.ndarray | None) -> int:
    """Return N if the rows cycle through N environments and no column says so, and otherwise 1."""
    row_count = steps.table.row_count
    if ids is not None:
        if (ids[1:] == ids[:-1]).any():
            return 1
        rows = np.argsort(ids, kind="stable")
        strides = np.diff(rows)[np.diff(ids[rows]) == 0]
        return int(strides[0]) if len(strides) and (strides == strides[0]).all() else 1
    if steps.next_observations is not None:
        rows = np.arange(min(_SAMPLE_ROWS, row_count // 2))
        if not len(rows) or steps.match_next_observations(rows + 1, rows).mean() > 0.9:  # newest first
            return 1
        for stride in range(1, min(_MAX_INFERRED_STREAMS, row_count // 2) + 1):
            if steps.match_next_observations(rows, rows + stride).mean() > 0.5:
                return stride
    elif steps.step_numbers is not None:
        stride = int((steps.step_numbers != steps.step_numbers[0]).argmax())
        if stride > 1 and row_count % stride == 0:
            grid = steps.step_numbers.reshape(-1, stride)
            if (grid[1] == grid[1, 0]).all() and (np.diff(grid, axis=0) > 0).mean() > 0.5:
                return stride
    return 1


def _stack_step_records(table: StepTable, roles: dict[str, list[str]], flag_names: list[str]) -> None:
    """Restore the environment axis if each record is one step of a vector environment, not an episode."""
    record_count = len(table.record_ids)
    if record_count < 2 or RECORD_COLUMN not in table.columns or table.row_count % record_count:
        return
    shape = (record_count, table.row_count // record_count)
    if any(len(column) != table.row_count for column in table.columns.values()):
        return
    grids = {name: column.reshape(*shape, *column.shape[1:]) for name, column in table.columns.items()}
    if (grids.pop(RECORD_COLUMN) != np.arange(record_count)[:, None]).any():
        return
    end_names = [name for name in flag_names if name not in roles.get("start", ())]
    has_inner_end = any((grids[name][:, :-1] == 1).any() for name in end_names)
    if has_inner_end and _infer_time_axis(grids, roles) == 0:
        table.replace_rows(grids, np.arange(record_count) * shape[1])


def _find_padded_flags(columns: dict[str, np.ndarray], roles: dict[str, list[str]]) -> np.ndarray | None:
    """Return the end flags if each index of axis 0 is one episode, whose flag stays set once it is set."""
    grids = [columns[roles[role][0]] == 1 for role in END_FLAGS if role in roles]
    if not grids or len({grid.shape for grid in grids}) > 1:
        return None
    is_end = np.any(grids, axis=0)
    stays_set = (is_end[:, 1:] >= is_end[:, :-1]).all()
    return (
        is_end
        if stays_set and is_end[:, -1].sum() > 1 and not is_end[:, 0].any() and is_end.shape[1] > 2
        else None
    )


def _infer_time_axis(columns: dict[str, np.ndarray], roles: dict[str, list[str]]) -> int | None:
    """Return the axis along which an observation leads to the next, or None if the data do not show it."""
    if _find_padded_flags(columns, roles) is not None:
        return 1  # episodes from similar initial states may differ less than consecutive steps do
    observation = columns[roles["observation"][0]]
    if observation.dtype == object or min(observation.shape[:2]) < 2:
        return None
    later = columns[roles["next_observation"][0]] if "next_observation" in roles else None
    if later is None or later.shape != observation.shape or later.dtype == object:
        later = observation
    observation, later = (array[:64, :64].astype(np.float32) for array in (observation, later))
    distances = [
        np.abs(observation[1:] - later[:-1]).mean(),
        np.abs(observation[:, 1:] - later[:, :-1]).mean(),
    ]
    axis = int(np.argmin(distances))
    return axis if distances[1 - axis] > _MIN_SMOOTHNESS_RATIO * distances[axis] else None
