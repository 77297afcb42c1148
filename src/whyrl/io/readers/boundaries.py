"""Finds where a log's episodes start."""

import numpy as np

from whyrl.core.errors import MAX_EPISODES, InputError
from whyrl.io.readers.options import ReadOptions, format_column_option
from whyrl.io.readers.ordering import sort_rows
from whyrl.io.readers.segments import Segments
from whyrl.io.readers.steps import Steps, encode_keys
from whyrl.io.readers.streams import find_streams
from whyrl.io.readers.table import FILE_COLUMN, RECORD_COLUMN

_ID_CHOICES = (
    f"Add {format_column_option('stream')} if a column tells the runs apart, `row_order='oldest-first'` if "
    "each block of rows is an episode, or `row_order='interleaved'` if all rows with one id are one episode."
)


def find_segments(steps: Steps, options: ReadOptions) -> Segments:
    """Return the episodes of `steps`, by their ids or else by flags, step numbers and next observations."""
    ids = _encode_ids(steps)
    streams = find_streams(steps, ids, options)
    groups = streams if ids is None else encode_keys(streams, ids, *_get_run_keys(steps))
    if ids is None and options.row_order == "interleaved":
        options.reject_options(f"{steps.table.name} has no episode ids to interleave", "row_order")
    order = np.arange(len(groups)) if steps.schema.library else sort_rows(steps, groups, options)
    positions = np.argsort(order, kind="stable")
    rows = order[np.argsort(groups[order], kind="stable")]
    is_start = np.append(True, np.diff(groups[rows]) != 0)
    if ids is None:
        is_start |= _find_marked_starts(steps, rows, is_start, options)
    else:
        rows, is_start = _find_id_starts(
            steps, rows, is_start, _get_stream_positions(order, streams), options
        )
    _check_step_numbers(steps, rows, is_start)
    _check_timestamps(steps, rows, is_start)
    require_episode_count(steps.table.name, int(is_start.sum()))
    return _create_segments(steps, rows, is_start, positions, streams, ids)


def require_episode_count(name: str, episode_count: int) -> None:
    """Raise InputError if `episode_count`, of the log `name`, exceeds the limit."""
    if episode_count > MAX_EPISODES:
        raise InputError(f"{name} has {episode_count:,} episodes, and the limit is {MAX_EPISODES:,}.")


def _encode_ids(steps: Steps) -> np.ndarray | None:
    if "episode" not in steps.schema.roles:
        return None
    name = steps.get_name("episode")
    column = steps.table.columns[name]
    if column.size != len(column):
        raise InputError(
            f"In {steps.table.name}, {name} has shape {column.shape}. Give one id for each step."
        )
    column = column.reshape(-1)
    steps.table.columns[name] = column
    is_empty = column != column
    if column.dtype == object:
        is_empty |= np.equal(column, np.array(None))
    if is_empty.any():
        raise InputError(
            f"{steps.table.locate_row(is_empty.argmax())}: {name} is empty. Fill it in, or remove the row."
        )
    return encode_keys(column)


def _get_run_keys(steps: Steps) -> list[np.ndarray]:
    """Return the columns that separate two episodes with the same id, besides the stream."""
    columns = steps.table.columns
    keys = []
    if "seed" in steps.schema.roles and not steps.schema.library:
        seeds = columns[steps.get_name("seed")]
        is_filled = seeds.dtype.kind in "iu" and seeds.shape == (steps.table.row_count,) and seeds.min() >= 0
        if is_filled:
            ids = columns[steps.get_name("episode")]
            is_inner_change = (seeds[1:] != seeds[:-1]) & (ids[1:] == ids[:-1])
            # A seed that is logged only on reset changes to a placeholder inside every episode.
            if not is_inner_change.any() or len(np.unique(seeds[1:][is_inner_change])) > 1 or seeds[-1] > 0:
                keys.append(seeds)
    if RECORD_COLUMN in columns and steps.step_numbers is None and not steps.schema.library:
        ids = columns[steps.get_name("episode")]
        records = columns[RECORD_COLUMN]
        if not ((ids[1:] != ids[:-1]) & (records[1:] == records[:-1])).any():
            keys.append(records)
    return keys


def _get_stream_positions(order: np.ndarray, streams: np.ndarray) -> np.ndarray:
    """Return a number for each row that grows by 1 from one row of a stream to the next."""
    positions = np.empty_like(order)
    positions[order[np.argsort(streams[order], kind="stable")]] = np.arange(len(order))
    return positions


def _find_breaks(steps: Steps, rows: np.ndarray, is_start: np.ndarray) -> np.ndarray | None:
    """Return where an observation is not the previous row's next observation.

    Return None if there are no next observations, or if most do not match and so mark nothing.
    """
    if steps.next_observations is None:
        return None
    is_break = np.append(False, ~steps.match_next_observations(rows[:-1], rows[1:])) & ~is_start
    return is_break if 2 * is_break.sum() <= (~is_start).sum() else None


def _get_previous_flags(flags: np.ndarray) -> np.ndarray:
    """Return, for each row, the flag of the previous row."""
    return np.append(False, flags[:-1])


def _find_changes(values: np.ndarray) -> np.ndarray:
    return np.append(False, values[1:] != values[:-1])


def _find_marked_starts(
    steps: Steps, rows: np.ndarray, is_stream_start: np.ndarray, options: ReadOptions
) -> np.ndarray:
    """Return the episode starts of a log that has no ids."""
    table = steps.table
    flags = steps.get_row_flags()
    is_start = is_stream_start.copy()
    markers = []
    if flags:
        follows_end = _get_previous_flags(steps.get_end_flags()[rows])
        if steps.has_action[rows[0]]:  # a row with no action holds the final observation of the last episode
            is_final_row = follows_end & ~steps.has_action[rows]
            follows_end = (follows_end & ~is_final_row) | _get_previous_flags(is_final_row)
        is_start |= follows_end | flags.get("start", np.zeros(len(rows), bool))[rows]
        if flags.keys() != {"terminated"} or flags["terminated"].any():
            markers.append(f"by the flags in {', '.join(map(steps.get_name, flags))}")
    if steps.step_numbers is not None:
        numbers = steps.step_numbers[rows]
        is_restart = np.append(False, np.diff(numbers) <= 0) & (numbers <= max(np.nanmin(numbers), 1))
        is_restart &= (numbers == np.nanmin(numbers)) | _find_changes(numbers)
        if (is_restart & ~is_start).any():
            is_start |= is_restart
            markers.append(f"where {steps.get_name('step')} restarts")
    is_break = _find_breaks(steps, rows, is_start)
    if is_break is not None and is_break.any() and steps.step_numbers is None:
        is_start |= is_break
        markers.append(f"where {steps.get_name('next_observation')} is not the next row's observation")
    elif is_break is None and steps.next_observations is not None and steps.step_numbers is None:
        if not steps.schema.library:
            raise InputError(
                f"In {table.name}, {steps.get_name('next_observation')} is mostly not the next row's "
                "observation, so the rows are shuffled or come from several environments. Name the order "
                f"with {format_column_option('episode')}, {format_column_option('step')} or "
                f"{format_column_option('stream')}. If the rows are in order, add "
                f"{format_column_option('next_observation', 'none')}."
            )
        _warn_unmatched_observations(steps)
    has_continuity = is_break is not None or steps.step_numbers is not None
    if (
        FILE_COLUMN in table.columns
        and not has_continuity
        and _has_one_episode_per_file(steps, rows, is_start)
    ):
        is_start |= _find_changes(table.columns[FILE_COLUMN][rows])
        markers.append("by the end of each file")
    if markers:
        table.assumptions.append(f"Episodes are marked {' and '.join(markers)}.")
    elif options.split is None:
        file_advice = ""
        if FILE_COLUMN in table.columns:
            file_advice = f" If each file is one, add {format_column_option('episode', FILE_COLUMN)}."
        raise InputError(
            f"Nothing in {table.name} marks its episodes. Name a column with "
            f"{format_column_option('episode')}, {format_column_option('done')} or "
            f"{format_column_option('start')}.{file_advice} If it is one continuing run, cut it by "
            "length or by period, as in `split=500` or `split='1d'`."
        )
    if flags.keys() == {"terminated"} and not has_continuity and options.split is None:
        table.notes.append(
            f"Only {steps.get_name('terminated')} marks episodes, so one that reached a time limit would be "
            "joined to the next. If the environment has a limit, give it with --split STEPS."
        )
    return is_start


def _has_one_episode_per_file(steps: Steps, rows: np.ndarray, is_start: np.ndarray) -> bool:
    table = steps.table
    is_file_start = _find_changes(table.columns[FILE_COLUMN][rows])
    if len(steps.observations.array) == table.row_count + is_file_start.sum() + 1:
        return True
    has_inner_start = (is_start & ~is_file_start)[1:].any()
    if not has_inner_start and (is_start[1:].any() or steps.get_end_flags().any()):
        return True
    if has_inner_start and (is_file_start & ~is_start).any():
        table.notes.append(
            "An episode that is unfinished at the end of a file continues in the next file. If the files "
            f"are separate runs, add --column stream={FILE_COLUMN}."
        )
    return False


def _find_id_starts(
    steps: Steps, rows: np.ndarray, is_start: np.ndarray, positions: np.ndarray, options: ReadOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows in step order, and the episode starts, of a log with ids."""
    table = steps.table
    name = steps.get_name("episode")
    is_resumed = np.append(False, np.diff(positions[rows]) != 1) & ~is_start
    follows_end = _get_previous_flags(steps.get_end_flags()[rows])
    if steps.step_numbers is None:
        is_reused = _find_reused_ids(steps, rows, is_start, is_resumed, options)
    else:
        numbers = steps.step_numbers[rows]
        by_step = np.lexsort((numbers, np.cumsum(is_start)))
        if not (np.append(False, np.diff(numbers[by_step]) == 0) & ~is_start).any():
            options.reject_options(f"{name} and {steps.get_name('step')} determine the order", "row_order")
            rows = rows[by_step]
            is_reused = np.zeros(len(rows), bool)
        else:  # a repeated row is not a restart, and is left for `_check_step_numbers`
            is_first_number = numbers == numbers[is_start][np.cumsum(is_start) - 1]
            is_reused = is_first_number & ~is_start & (_find_changes(numbers) | is_resumed | follows_end)
    is_start = is_start | is_reused
    if name == RECORD_COLUMN:
        table.assumptions.append("Each dict, line or group is one episode.")
    else:
        keys = ", ".join(key for key in (name, *steps.schema.roles.get("stream", ())) if key[0] != "@")
        restarts = ", whose values restart" if is_reused.any() else ""
        table.assumptions.append(f"Episodes are identified by {keys or 'their file'}{restarts}.")
    if steps.next_observations is not None:
        is_break = _find_breaks(steps, rows, is_start)
        if is_break is None or (is_break.any() and (steps.step_numbers is not None or steps.schema.library)):
            _warn_unmatched_observations(steps)
        elif is_break.any():
            raise InputError(
                f"{table.locate_row(rows[is_break.argmax()])}: the observation is not the previous step's "
                f"{steps.get_name('next_observation')}, so steps are missing or two episodes share an id. "
                f"Add {format_column_option('episode', 'none')} to start an episode there, or "
                f"{format_column_option('next_observation', 'none')}."
            )
    return rows, is_start


def _find_reused_ids(
    steps: Steps, rows: np.ndarray, is_start: np.ndarray, is_resumed: np.ndarray, options: ReadOptions
) -> np.ndarray:
    """Return where a new episode takes an earlier id. `is_resumed` is where an id returns after others."""
    table = steps.table
    is_end = steps.get_end_flags()[rows]
    follows_end = _get_previous_flags(is_end) & steps.has_action[rows]
    if FILE_COLUMN in table.columns and options.row_order != "interleaved":
        files = table.columns[FILE_COLUMN]
        is_file_change = _find_changes(files[rows]) & ~is_start
        first_ids = table.columns[steps.get_name("episode")][np.append(True, np.diff(files) != 0)]
        if (first_ids == first_ids[0]).all() and not (is_resumed & ~is_file_change).any():
            is_break = _find_breaks(steps, rows, is_start | is_file_change)
            if is_break is None:
                return is_file_change
        is_resumed = is_resumed | (is_file_change & (first_ids == first_ids[0]).all())
    if options.row_order == "interleaved" and not is_resumed.any():
        options.reject_options(f"each episode's rows in {table.name} are consecutive", "row_order")
    if options.row_order in ("oldest-first", "newest-first"):
        return is_resumed
    is_flagged = is_resumed & follows_end
    is_open = is_resumed & ~follows_end
    if options.row_order or steps.schema.library or not is_open.any():
        return is_flagged
    if _find_breaks(steps, rows, is_start | is_resumed) is not None:
        return is_flagged | (is_open & np.append(False, ~steps.match_next_observations(rows[:-1], rows[1:])))
    is_interleaved = 2 * is_resumed.sum() > (~is_start).sum()
    if not is_interleaved and is_flagged.any():
        return is_resumed
    has_all_ends = is_end[np.append(is_start[1:], True)].mean() > 0.5 and bool(
        steps.flags.keys() & {"done", "truncated"}
    )
    if is_interleaved or has_all_ends:
        table.assumptions.append("The rows of different episodes are interleaved.")
        return is_flagged
    row = rows[is_open].min()
    name = steps.get_name("episode")
    raise InputError(
        f"{table.locate_row(row)}: {name} returns to {table.columns[name][row]}, so either the ids restart "
        f"or that episode continues. {_ID_CHOICES}"
    )


def _warn_unmatched_observations(steps: Steps) -> None:
    steps.table.notes.append(
        f"Inside an episode, {steps.get_name('next_observation')} is not always the next step's observation. "
        "It is used only as each episode's final observation."
    )


def _check_step_numbers(steps: Steps, rows: np.ndarray, is_start: np.ndarray) -> None:
    if steps.step_numbers is None:
        return
    name = steps.get_name("step")
    numbers = steps.step_numbers[rows]
    steps.table.assumptions.append(f"Steps are in the order of {name}.")
    strides = np.diff(numbers)
    is_unnumbered_final_row = np.isnan(numbers[1:]) & np.append(is_start[2:], True)[: len(strides)]
    is_inner = ~is_start[1:] & ~is_unnumbered_final_row
    is_invalid = is_inner & ~(strides > 0)
    valid = strides[is_inner & ~is_invalid]
    if len(valid) and (valid == valid.round()).all():  # a time in seconds need not be evenly spaced
        is_invalid |= is_inner & (strides != np.quantile(valid, 0.5, method="lower"))
    if is_invalid.any():
        index = int(is_invalid.argmax())
        raise InputError(
            f"{steps.table.locate_row(rows[index + 1])}: {name} goes from {numbers[index]:.10g} to "
            f"{numbers[index + 1]:.10g} inside an episode, so steps are missing or repeated. If several "
            f"runs or environments share the file, add {format_column_option('stream')}. If {name} does "
            f"not count steps, add {format_column_option('step', 'none')}."
        )


def _check_timestamps(steps: Steps, rows: np.ndarray, is_start: np.ndarray) -> None:
    if steps.step_numbers is not None:
        return
    if steps.timestamp_error:
        steps.table.notes.append(f"Steps are in the order of the rows. {steps.timestamp_error}")
    if not steps.timestamps:
        return
    name = steps.timestamps.name
    goes_back = np.append(False, np.diff(steps.timestamps.microseconds[rows]) < 0) & ~is_start
    if not goes_back.any():
        steps.table.assumptions.append(f"Steps are in the order of {name}.")
        return
    problem = f"{steps.table.locate_row(rows[goes_back.argmax()])}: {name} goes back inside an episode."
    if steps.timestamps.is_absolute:
        raise InputError(
            f"{problem} Sort the rows, or add {format_column_option('time', 'none')} if they are in order."
        )
    steps.table.notes.append(
        f"{problem} Steps are in the order of the rows; to sort them, add --column step={name}."
    )


def _create_segments(
    steps: Steps,
    rows: np.ndarray,
    is_start: np.ndarray,
    positions: np.ndarray,
    streams: np.ndarray,
    ids: np.ndarray | None,
) -> Segments:
    """Sort the episodes by stream and time. `positions` has each row's index in chronological order."""
    first_rows = rows[is_start]
    episode_ids = np.zeros(len(first_rows), int) if ids is None else ids[first_rows]
    strides = np.diff(positions[rows])[~is_start[1:]]
    is_file_order = (strides > 0).all() and (np.diff(positions) > 0).all()
    ranks = positions[first_rows]
    if not is_file_order and ids is not None:
        # Ids that restart are ranked by their occurrence first.
        by_id = np.lexsort((ranks, episode_ids))
        occurrences = np.empty_like(by_id)
        occurrences[by_id] = np.arange(len(by_id)) - np.searchsorted(episode_ids[by_id], episode_ids[by_id])
        ranks = encode_keys(occurrences, episode_ids)
    sequence = np.lexsort((ranks, streams[first_rows]))
    lengths = np.diff(np.flatnonzero(np.append(is_start, True)))[sequence]
    rows = rows[np.argsort(np.argsort(sequence)[np.cumsum(is_start) - 1], kind="stable")]
    stops = np.cumsum(lengths)
    follows_previous = np.append(False, np.diff(streams[first_rows][sequence]) == 0)
    if ids is not None and steps.table.columns[steps.get_name("episode")].dtype != object:
        follows_previous[1:] &= np.diff(episode_ids[sequence]) > 0  # a restart of the ids is a new run
    is_contiguous = (strides == 1).all()
    if is_contiguous or not is_file_order:
        output_ranks = ranks[sequence]
    else:
        output_ranks = np.arange(len(sequence)) if ids is None else episode_ids[sequence]
    no_flags = np.zeros(len(stops), bool)
    return Segments(
        rows,
        stops - lengths,
        stops,
        rows[stops - 1],
        no_flags,
        no_flags.copy(),
        follows_previous,
        output_ranks,
    )
