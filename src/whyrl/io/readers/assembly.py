"""Builds episodes from a table and its schema, and records every assumption for `whyrl check`."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from whyrl.core.episode import Episode, Episodes, Origin
from whyrl.core.errors import InputError
from whyrl.core.spaces import SpaceSpec
from whyrl.io.memmap import move_images_to_disk
from whyrl.io.readers.autoreset import apply_autoreset
from whyrl.io.readers.boundaries import find_segments
from whyrl.io.readers.endings import classify_endings, drop_actionless_rows, require_flags_at_ends
from whyrl.io.readers.infos import read_infos
from whyrl.io.readers.layouts import infer_layout
from whyrl.io.readers.options import ReadOptions, format_column_option
from whyrl.io.readers.schemas import resolve_schema
from whyrl.io.readers.seeds import read_seeds
from whyrl.io.readers.segments import Segments
from whyrl.io.readers.splitting import split_runs
from whyrl.io.readers.steps import Steps, create_length_error, read_steps
from whyrl.io.readers.table import RECORD_COLUMN, StepTable, format_names


def build_episodes(table: StepTable, options: ReadOptions) -> Episodes:
    """Return the episodes in `table`, whose columns are consumed."""
    schema = resolve_schema(table, options)
    steps = read_steps(table, schema)
    segments = find_segments(steps, options)
    _expand_episode_columns(steps, segments)
    drop_actionless_rows(steps, segments)
    require_flags_at_ends(steps, segments)
    if not schema.library:
        segments = apply_autoreset(steps, segments, options)
    if options.split is not None:
        segments = split_runs(steps, segments, options)
    segments = segments.select(np.argsort(segments.output_ranks, kind="stable"))

    step_rows = segments.get_step_rows()
    _require_finite(steps, "action", steps.actions.array, step_rows)
    if steps.rewards is not None:
        _require_finite(steps, "reward", steps.rewards, step_rows)
    terminated, truncated = classify_endings(steps, segments, options.split is not None)
    get_observations, observation_layout, has_finals = _prepare_observations(steps, segments)
    actions, action_layout = _prepare_actions(steps, step_rows)
    seeds = read_seeds(steps, segments)
    ids = _read_ids(steps, segments)
    key_names = {name for role in ("episode", "seed", "success") for name in schema.roles.get(role, ())}
    info_names = [name for name in table.columns if name not in key_names and not name.startswith("@")]
    if "success" in options.columns:
        schema.roles.setdefault("success", [])
    infos, failure = read_infos(steps, segments, info_names)
    masks = _prepare_masks(steps)
    _warn_single_step_episodes(steps, segments)

    items = []
    for index, (start, stop) in enumerate(
        zip(segments.starts.tolist(), segments.stops.tolist(), strict=True)
    ):
        rows = segments.rows[start + segments.action_offset : stop + segments.action_offset]
        episode = Episode(
            id=ids[index],
            seed=seeds[index],
            observations=get_observations(index).reshape(-1, *observation_layout.shape),
            actions=actions[rows].reshape(-1, *action_layout.shape),
            rewards=np.zeros(len(rows)) if steps.rewards is None else steps.rewards[rows],
            terminated=bool(terminated[index]),
            truncated=bool(truncated[index]),
            info=infos[index],
            masks=None if masks is None else masks[segments.rows[start:stop]],
        )
        items.append(move_images_to_disk(episode))
    origin = Origin(
        log=Path(table.name).name, reading=table.assumptions, notes=table.notes, final_observations=has_finals
    )
    if segments.next_is_reset.any():
        origin["autoreset"] = "same-step"
    origin.update(schema.origin)
    return Episodes(tuple(items), observation_layout, action_layout, failure, origin)


def _expand_episode_columns(steps: Steps, segments: Segments) -> None:
    """Give a row for each step to the flags and columns that have one entry for each episode."""
    table = steps.table
    file_ranks = np.argsort(np.argsort(segments.rows[segments.starts]))
    episode_indices = np.empty(table.row_count, np.int64)
    episode_indices[segments.rows] = np.repeat(file_ranks, segments.lengths)
    required = {name for role in ("seed", "success") for name in steps.schema.roles.get(role, ())}
    for name, column in table.columns.items():
        if len(column) == len(segments) != table.row_count and column.size == len(column):
            table.columns[name] = column[episode_indices]
        elif len(column) != table.row_count and name in required:
            raise create_length_error(table, name, len(column))
    for role, flag in steps.flags.items():
        if len(flag) == table.row_count:
            continue
        if len(flag) != len(segments):
            raise create_length_error(table, steps.get_name(role), len(flag))
        steps.flags[role] = np.zeros(table.row_count, bool)
        steps.flags[role][segments.last_rows] = flag[file_ranks]


def _prepare_observations(
    steps: Steps, segments: Segments
) -> tuple[Callable[[int], np.ndarray], SpaceSpec, bool]:
    """Return a function from an episode's index to its T + 1 observations, their layout, and whether every
    final observation is in the log."""
    table = steps.table
    array = steps.observations.array
    if len(array) == table.row_count:
        _require_finite(steps, "observation", array, segments.rows)
        finals, has_finals = _collect_final_observations(steps, segments)
        valid = [array, finals]

        def get_observations(index: int) -> np.ndarray:
            rows = segments.rows[segments.starts[index] : segments.stops[index]]
            return np.concatenate([array[rows], finals[index : index + 1]])
    else:
        first_rows = segments.rows[segments.starts]
        is_contiguous = (segments.last_rows - first_rows == segments.lengths - 1).all()
        if len(array) != table.row_count + len(segments) or not is_contiguous:
            raise create_length_error(table, steps.get_name("observation"), len(array))
        offsets = first_rows + np.argsort(np.argsort(first_rows))
        final_indices = np.sort(offsets + segments.lengths)
        _require_finite(steps, "observation", array, np.arange(len(array)), final_indices)
        table.assumptions.append("Each episode has one more observation than it has actions.")
        valid, has_finals = [array], True

        def get_observations(index: int) -> np.ndarray:
            return array[offsets[index] : offsets[index] + segments.stops[index] - segments.starts[index] + 1]

    space = steps.schema.role_spaces.get("observation")
    layout = infer_layout(steps.observations, valid) if space is None else SpaceSpec.create(space)
    return get_observations, layout, has_finals


def _collect_final_observations(steps: Steps, segments: Segments) -> tuple[np.ndarray, bool]:
    """Return each episode's final observation, or else its last, and whether all are final."""
    table = steps.table
    last_rows = segments.get_last_step_rows()
    finals = steps.observations.array[segments.rows[segments.stops - 1 + segments.has_final_row]]
    is_missing = ~segments.has_final_row
    sources = ["the row after its last step"] if segments.has_final_row.any() else []

    def fill_finals(source: np.ndarray, is_valid: np.ndarray, role: str) -> None:
        nonlocal finals
        if (selected := is_missing & is_valid).any():
            _require_finite(steps, role, source, last_rows[selected])
            finals = finals.astype(np.result_type(finals, source), copy=False)
            finals[selected] = source[last_rows[selected]]
            is_missing[selected] = False
            names = [name for name in steps.schema.roles.get(role, ()) if not name.startswith("@")]
            sources.append(format_names(names) or "the observation after its last step")

    if steps.final_observations is not None:
        is_filled = ~np.isnan(steps.final_observations[last_rows]).reshape(len(segments), -1).all(axis=1)
        has_ended = steps.get_end_flags()[last_rows] | (not steps.flags)
        fill_finals(steps.final_observations, is_filled & has_ended, "final_observation")
    if steps.next_observations is not None:
        fill_finals(steps.next_observations, ~segments.next_is_reset, "next_observation")
    if sources:
        table.assumptions.append(f"An episode's final observation is {', or else '.join(sources)}.")
    if is_missing.any():
        text = (
            f"{is_missing.sum():,} of {len(segments):,} episodes have no final observation, so the one "
            "before their last action is repeated."
        )
        if (is_missing & segments.next_is_reset).any():
            table.notes.append(
                f"{text} The log has the reset observation in its place, so a failure rule on the final "
                "observation cannot see the last step. Use terminated in the rule, or log info['final_obs']."
            )
        else:
            table.assumptions.append(text)
    return finals, not is_missing.any()


def _prepare_actions(steps: Steps, step_rows: np.ndarray) -> tuple[np.ndarray, SpaceSpec]:
    array = steps.actions.array
    schema = steps.schema
    if "action" in schema.role_spaces:
        return array, SpaceSpec.create(schema.role_spaces["action"])
    valid = [array[step_rows]]
    layout = infer_layout(steps.actions, valid, is_action=True, is_continuous=schema.continuous_actions)
    if not layout.discrete.all():
        return array, layout
    steps.table.assumptions.append("Actions are discrete, because every one is an integer or a word.")
    return np.nan_to_num(array).astype(np.int64), layout


def _prepare_masks(steps: Steps) -> np.ndarray | None:
    if steps.masks is not None and steps.masks.ndim != 2:
        raise InputError(
            f"In {steps.table.name}, {steps.get_name('mask')} is not a vector with a flag for each action. "
            f"Add {format_column_option('mask', 'none')}."
        )
    return steps.masks


def _read_ids(steps: Steps, segments: Segments) -> list[int | str]:
    """Return the logged ids if they are unique and of one type, and otherwise the episodes' indices."""
    ids: list[int | str] = []
    if "episode" in steps.schema.roles:
        name = steps.get_name("episode")
        values = steps.table.columns[name][segments.last_rows]
        for value in (values.astype(str) if values.dtype.kind == "M" else values).tolist():
            if name == RECORD_COLUMN:
                value = steps.table.record_ids[int(value)]
            is_integer = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
            ids.append(int(value) if is_integer else str(value))
    if len(set(ids)) == len(segments) and len(set(map(type, ids))) == 1:
        return ids
    if ids:
        steps.table.assumptions.append("The logged ids are not unique, so episodes are numbered from 0.")
    return list(range(len(segments)))


def _warn_single_step_episodes(steps: Steps, segments: Segments) -> None:
    single_count = int((segments.lengths == 1).sum())
    if len(segments) > 2 and 2 * single_count > len(segments):
        steps.table.notes.append(
            f"{single_count:,} of {len(segments):,} episodes have one step. If that is wrong, name the "
            "column that marks episodes with --column, or cut one continuing run with --split."
        )


def _require_finite(
    steps: Steps, role: str, values: np.ndarray, rows: np.ndarray, final_indices: np.ndarray | None = None
) -> None:
    """Raise InputError for NaN or infinity in `rows`. `final_indices` are entries that have no table row."""
    if values.dtype.kind != "f":
        return
    is_finite = np.isfinite(values).reshape(len(values), -1)
    if not len(invalid_rows := rows[~is_finite.all(axis=1)[rows]]):
        return
    row = int(invalid_rows.min())
    names = steps.schema.roles.get(role) or steps.schema.roles["observation"]
    name = names[int(is_finite[row].argmin())] if len(names) == is_finite.shape[1] else format_names(names)
    if final_indices is not None:
        row -= int(np.searchsorted(final_indices, row, side="right"))
    raise InputError(
        f"{steps.table.locate_row(row)}: {name} is empty, NaN or infinite. Give it a number, or remove that "
        "episode."
    )
