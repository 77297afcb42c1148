"""Converts a role's columns to one numeric array, or raises an error that names the cell."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from whyrl.core.errors import InputError
from whyrl.io.readers.names import get_column_role, get_role
from whyrl.io.readers.options import format_column_option
from whyrl.io.readers.table import MAX_EXACT_INTEGER, StepTable, has_inexact_integers

_MAX_LABELS = 256  # distinct words in a column of actions or states
_MAX_FLOAT32_INTEGER = 2**24
_NUMBER = "a number"
_TEXT = "text"
_BOOLEAN_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "pass", "passed", "success", "succeeded", "ok"), True),
    **dict.fromkeys(("false", "f", "no", "n", "fail", "failed", "failure"), False),
    **dict.fromkeys(("", "nan", "na", "n/a", "null", "none")),
}


class Vectors(NamedTuple):
    """The values of one role, such as the observation, in every row."""

    array: np.ndarray  # (rows, ...), NaN where a cell is empty
    names: tuple[str, ...] | None  # of the flattened entries
    labels: tuple[str, ...] | None  # of a column of words, which `array` indexes


def read_vectors(
    table: StepTable,
    names: list[str],
    *,
    keep_dtype: bool = False,
    shared_labels: Sequence[Sequence[str]] | None = None,
    entry_names: dict[str, list[str]] | None = None,
) -> Vectors:
    """Remove the columns in `names` from `table`, and return them side by side.

    Args:
        table: The log.
        names: The columns, each of shape (rows, ...).
        keep_dtype: Do not convert to float32, because the format declares the type.
        shared_labels: For each column, words that other columns of the same quantity hold.
        entry_names: By column name, the names of its entries, where the format stores them.
    """
    labels = shared_labels if shared_labels and len(shared_labels) == len(names) else [()] * len(names)
    converted = [_convert_column(table, name, words) for name, words in zip(names, labels, strict=True)]
    arrays = [array for array, _ in converted]
    for name in names:
        table.columns.pop(name, None)  # so that a long log is not in memory twice
    if len(set(map(len, arrays))) > 1:
        raise InputError(f"In {table.name}, the arrays {', '.join(names)} differ in length.")
    dtype = _select_dtype(table, names, arrays, keep_dtype)
    stored_names = entry_names or {}
    if len(arrays) == 1:
        array = arrays[0][:, 0] if arrays[0].shape[1:] == (1,) else arrays[0]
        single_name = None if array.ndim > 1 or get_role(names[0]) else (names[0],)
        entries = tuple(stored_names.get(names[0], ())) or single_name
        return Vectors(array.astype(dtype, copy=False), entries, converted[0][1])
    blocks = [array.reshape(len(array), -1) for array in arrays]
    entries = tuple(
        entry
        for name, block in zip(names, blocks, strict=True)
        for entry in stored_names.get(name) or _create_entry_names(name, block.shape[1])
    )
    return Vectors(np.concatenate(blocks, axis=1, dtype=dtype, casting="unsafe"), entries, None)


def read_scalars(table: StepTable, name: str) -> np.ndarray:
    """Remove the column `name` from `table`, and return it as one float64 for each row."""
    array, _ = _convert_column(table, name, None)
    del table.columns[name]
    if array.size != len(array):
        raise InputError(
            f"In {table.name}, {name} has shape {array.shape}. Give one number for each step, "
            "episode after episode."
        )
    return array.reshape(-1).astype(np.float64, copy=False)


def read_flags(table: StepTable, name: str, role: str) -> np.ndarray:
    """Return the column `name`, whose role is `role`, as booleans. An empty cell is false."""
    column = table.columns[name]
    if column.size != len(column):
        raise InputError(f"In {table.name}, {name} has shape {column.shape}. Give one flag for each step.")
    column = column.reshape(-1)
    if column.dtype != object and np.isin(np.nan_to_num(column), (0, 1)).all():
        return column == 1
    flags = np.zeros(len(column), bool)
    for row, cell in enumerate(column.tolist()):
        flags[row] = bool(parse_boolean(table, row, name, role, cell))
    return flags


def parse_boolean(table: StepTable, row: int, name: str, role: str, cell: Any) -> bool | None:
    """Return `cell` as a boolean, or None if it is empty. The other arguments locate it in messages."""
    if (word := str(cell).strip().lower()) in _BOOLEAN_WORDS:
        return _BOOLEAN_WORDS[word]
    with suppress(ValueError):
        if float(word) in (0, 1):
            return float(word) == 1
    raise InputError(
        f"{table.locate_row(row)}: {name} is {str(cell)[:40]!r}, which is not true or false (1/0, Y/N, "
        f"yes/no or pass/fail). If the column is not a flag, add {format_column_option(role, 'none')}."
    )


def collect_words(column: np.ndarray) -> set[str]:
    """Return the distinct strings in `column` that are not numbers."""
    if column.dtype != object:
        return set()
    strings = {cell for cell in column.ravel().tolist() if isinstance(cell, str)}
    return {cell for cell in strings if _classify_cell(cell) == _TEXT}


def is_mostly_numeric(column: np.ndarray) -> bool:
    """Return whether `column` holds numbers, so that one mistyped cell does not hide a feature."""
    if column.dtype != object:
        return column.dtype.kind in "biuf" and not np.isnan(column[:1000]).all()
    kinds = [_classify_cell(cell) for cell in column[:1000].tolist()]
    return kinds.count(_NUMBER) > kinds.count(_TEXT)


def _select_dtype(table: StepTable, names: list[str], arrays: list[np.ndarray], keep_dtype: bool) -> Any:
    if keep_dtype:
        dtypes = {array.dtype for array in arrays}
        return dtypes.pop() if len(dtypes) == 1 else np.result_type(np.float32, *dtypes)
    peaks = [max(-float(np.fmin.reduce(array, None)), float(np.fmax.reduce(array, None))) for array in arrays]
    are_integers = all(array.dtype.kind in "biu" for array in arrays)
    if are_integers and len(arrays) == 1 and arrays[0].ndim > 2 and arrays[0].min() >= 0 and peaks[0] < 256:
        return np.uint8  # an image
    for name, array, peak in zip(names, arrays, peaks, strict=True):
        if has_inexact_integers(array):
            if are_integers and max(peaks) < 2**63:
                return np.int64
            raise InputError(
                f"In {table.name}, {name} has integers up to {peak:.3g}, which cannot be stored exactly "
                "beside the other entries. Rescale it, or leave it out with `columns`."
            )
    is_large = [peak > _MAX_FLOAT32_INTEGER for peak in peaks]
    loses_digits = any(
        large and array.dtype != np.float32 for large, array in zip(is_large, arrays, strict=True)
    )
    return np.float64 if loses_digits else np.float32


def _create_entry_names(name: str, size: int) -> list[str]:
    """Return names that a failure rule can use, where that takes only a change of punctuation."""
    stem = re.sub(r"[./\[]", "_", name).rstrip("]") if get_column_role(name) else name
    return [stem] if size == 1 else [f"{stem}_{index}" for index in range(size)]


def _convert_column(
    table: StepTable, name: str, shared_labels: Sequence[str] | None
) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """Return the column as numbers, with its labels if it holds words. `shared_labels` None forbids words."""
    column = table.columns[name]
    if column.dtype.kind in "biuf":
        return column, None
    cells = (column if column.dtype == object else column.astype(str)).tolist()
    kinds = list(map(_classify_cell, cells))
    majority = max(counts := Counter(filter(None, kinds)), key=counts.__getitem__, default=_NUMBER)
    for row, kind in enumerate(kinds):
        if kind not in (None, majority):
            raise InputError(
                f"{table.locate_row(row)}: {name} is {kind} ({str(cells[row])[:40]!r}), "
                f"where other rows have {majority}. Fix that cell."
            )
    filled = [cell for cell, kind in zip(cells, kinds, strict=True) if kind]
    labels = None
    if majority == _TEXT:
        canonical = _merge_spellings(table, {*map(str, filled), *(shared_labels or ())})
        labels = tuple(sorted(set(canonical.values())))
        has_numbers = any(not label[:1].isalpha() for label in labels)
        if shared_labels is None or has_numbers or len(labels) > _MAX_LABELS:
            raise InputError(
                f"{table.locate_row(kinds.index(_TEXT))}: {name} is text ({str(filled[0])[:40]!r}). "
                "Save it as plain numbers, with no units and no grouping of thousands."
            )
        indices = {label: index for index, label in enumerate(labels)}
        filled = [indices[canonical[str(cell)]] for cell in filled]
    elif any(isinstance(cell, int) and abs(cell) > MAX_EXACT_INTEGER for cell in filled):
        raise InputError(f"In {table.name}, {name} has integers too large to store exactly. Rescale it.")
    try:
        values = np.array(filled, float)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"In {table.name}, {name} has a vector that is not all numbers ({error})."
        ) from error
    array = np.full((len(cells), *values.shape[1:]), np.nan)
    array[[kind is not None for kind in kinds]] = values
    return array, labels


def _merge_spellings(table: StepTable, words: Iterable[str]) -> dict[str, str]:
    """Return the label of each of `words`. Spellings of one word, such as Left and left, share a label."""
    labels: dict[str, str] = {}  # by normalised spelling
    canonical = {}
    for word in sorted(words, key=lambda word: (len(word), not word.islower(), word)):
        normalized = unicodedata.normalize("NFKC", word).rstrip(".\0")
        # Case is significant in a key such as Y, and in a code such as the chess move Bxc3.
        if len(normalized) > 1 and not any(map(str.isdigit, normalized)):
            normalized = normalized.casefold()
        canonical[word] = labels.setdefault(normalized, word)
        assumption = f"{word!r} is read as {canonical[word]!r}."
        if canonical[word] != word and assumption not in table.assumptions:
            table.assumptions.append(assumption)
    return canonical


def _classify_cell(cell: Any) -> str | None:
    if isinstance(cell, list | np.ndarray):
        return f"a vector of {len(cell)}"
    with suppress(ValueError, TypeError, OverflowError):
        return None if cell is None or np.isnan(float(cell)) else _NUMBER
    return _TEXT
