"""Other programs' logs as episodes.

A file format's module turns a file into batches of named columns. A library's module declares what its
columns mean, and `roles` infers that for a plain table. `assembly` builds the episodes. `registry` lists
the modules, and says how to add one.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from whyrl.core.episode import Episodes
from whyrl.io.files import EPISODES_FILE
from whyrl.io.readers import formats
from whyrl.io.readers.formats import is_log as is_log
from whyrl.io.readers.options import ReadOptions


def read_episodes(
    source: Any,
    columns: Mapping[str, str] | None = None,
    *,
    split: int | str | None = None,
    autoreset: str | None = None,
    row_order: str | None = None,
    decimal: str | None = None,
) -> Episodes:
    """Read a log file, a directory of shards, a library's data set, or a file from `write_episodes`.

    Args:
        source: A path, a data frame, a dict of arrays, or a list of such dicts with one for each episode.
        columns: Column names by role, for those that are not recognised, as in
            {"observation": "x,y,sensor_*"}. The name "none" leaves a role without a column.
        split: Cuts one continuing run after this many steps, or by a period such as "30min" or "1d".
        autoreset: "next-step", "same-step" or "disabled": the mode of the vector environment that wrote
            the log, where the log does not determine it.
        row_order: "oldest-first", "newest-first" or "interleaved", where no column gives the order.
        decimal: "point" or "comma": a CSV file's decimal mark, where a number such as 1,250 is ambiguous.

    Returns:
        The episodes. `origin["reading"]` lists what was assumed.

    Raises:
        InputError: If the log is invalid or ambiguous, or if an option does not apply to it.
    """
    # These import Arrow, which `is_log` does not need.
    from whyrl.io import episode_store
    from whyrl.io.readers.assembly import build_episodes
    from whyrl.io.readers.records import read_object
    from whyrl.io.readers.table import StepTable

    options = ReadOptions(dict(columns or {}), split, autoreset, row_order, decimal)
    if not isinstance(source, str | os.PathLike):
        options.reject_options("the source is not a CSV file", "decimal")
        return build_episodes(StepTable.from_files("the data", [read_object(source)]), options)
    path = Path(source)
    episode_file = path / EPISODES_FILE if (path / EPISODES_FILE).is_file() else path
    if formats.detect_format(episode_file) == "parquet" and episode_store.is_episode_file(episode_file):
        # `columns` is allowed, because `compare` passes it to both an episode file and a log.
        reason = f"whyrl wrote {episode_file}, and it needs no interpretation"
        options.reject_options(reason, "split", "autoreset", "row_order", "decimal")
        return episode_store.read_episode_file(episode_file)
    return build_episodes(StepTable.from_files(str(path), formats.open_files(path, options)), options)
