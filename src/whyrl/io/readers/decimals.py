"""Decimal commas and thousands separators in a CSV file's cells."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from whyrl.core.errors import InputError

_SIGN = r"[-+\x{2212}]?"
_SPACE = r"[ '\x{a0}\x{202f}\x{2009}\x{2019}]"  # these only ever group thousands
_MARKS = {"point": r"\.", "comma": ","}
_OTHER_MARK = {"point": "comma", "comma": "point"}


def _create_grouped_pattern(separator: str, mark: str) -> str:
    return rf"^{_SIGN}[1-9]\d{{0,2}}({separator}\d{{3}})+({mark}\d+)?$"


def _create_decimal_pattern(mark: str) -> str:
    return rf"^{_SIGN}\d*{mark}\d+([eE][-+]?\d+)?$"


_SEPARATED_NUMBER = "|".join(
    [
        _create_decimal_pattern(","),
        _create_grouped_pattern(f"(,|{_SPACE})", "[.,]"),
        rf"^{_SIGN}[1-9]\d{{0,2}}(\.\d{{3}})+(\.\d{{3}}|,\d+)$",
    ]
)


def has_separated_numbers(text: pa.Table) -> bool:
    """Return whether a cell of `text` is a number with a decimal comma or with grouped thousands."""
    return any(
        _find_cell(_match_cells(column, _SEPARATED_NUMBER)) >= 0
        for column in text.columns
        if _has_separator_characters(column)
    )


def infer_decimal_mark(blocks: Iterable[tuple[pa.Table, np.ndarray]], location: str) -> str:
    """Return "point" or "comma", from all `blocks` of cells and row numbers of the file at `location`."""
    evidence: dict[str, str] = {}  # a cell that only this decimal mark explains
    ambiguous: dict[str, str] = {}  # a cell such as 1,250, by the mark in it
    grouping_marks = set()  # decimal marks of cells such as 1.250,5
    for text, row_numbers in blocks:
        for name, column in zip(text.column_names, text.columns, strict=True):
            for mark, pattern in _MARKS.items():
                is_ambiguous = _match_cells(column, rf"^{_SIGN}[1-9]\d{{0,2}}{pattern}\d{{3}}$")
                other = _MARKS[_OTHER_MARK[mark]]
                is_grouped = pc.or_(
                    _match_cells(
                        column, rf"^{_SIGN}[1-9]\d{{0,2}}({other}\d{{3}})+({other}\d{{3}}|{pattern}\d+)$"
                    ),
                    _match_cells(column, rf"^{_SIGN}[1-9]\d{{0,2}}({_SPACE}\d{{3}})+{pattern}\d+$"),
                )
                is_decimal = pc.and_not(_match_cells(column, _create_decimal_pattern(pattern)), is_ambiguous)
                if _find_cell(is_grouped) >= 0:
                    grouping_marks.add(mark)
                for cells, matches in ((ambiguous, is_ambiguous), (evidence, pc.or_(is_decimal, is_grouped))):
                    if mark not in cells and (row := _find_cell(matches)) >= 0:
                        cells[mark] = f"{location} {row_numbers[row]} has {column[row].as_py()} in {name}"
    choice = "Add `decimal='point'` or `decimal='comma'`"
    # A point is so seldom a thousands separator that 1.250 beside 0,5 needs more evidence.
    point = evidence.get("point") or (None if "comma" in grouping_marks else ambiguous.get("point"))
    if "comma" in evidence and point:
        raise InputError(
            f"{evidence['comma']}, and {point}: one of the two marks may group thousands or separate a "
            f"vector's entries. {choice}, or put vectors in brackets."
        )
    if not evidence and "comma" in ambiguous:
        raise InputError(
            f"{ambiguous['comma']}: the comma may be a decimal mark or may group thousands. {choice}."
        )
    return "comma" if "comma" in evidence else "point"


def normalize_numbers(text: pa.Table, mark: str) -> pa.Table:
    """Return `text` with decimal points and no grouping. `mark` is its decimal mark: "point" or "comma"."""
    columns = []
    for column in text.columns:
        # If every cell has a space, the cells may be vectors.
        is_vector = pc.all(pc.match_substring(column, " ")).as_py()
        separator = _MARKS[_OTHER_MARK[mark]] if is_vector else f"(?:{_MARKS[_OTHER_MARK[mark]]}|{_SPACE})"
        is_grouped = _match_cells(column, _create_grouped_pattern(separator, _MARKS[mark]))
        if _find_cell(is_grouped) >= 0:
            column = pc.if_else(is_grouped, pc.replace_substring_regex(column, separator, ""), column)
        if mark == "comma":
            is_decimal = _match_cells(column, _create_decimal_pattern(","))
            column = pc.if_else(is_decimal, pc.replace_substring(column, ",", "."), column)
        columns.append(column)
    return pa.table(columns, names=text.column_names)


def _has_separator_characters(column: pa.ChunkedArray) -> bool:
    """Return False for a column of plain numbers, much faster than a regular expression would."""
    for chunk in column.chunks:
        characters = np.frombuffer(chunk.buffers()[2] or b"", np.uint8)
        has_separator = ((characters < ord("-")) | (characters > 127)).any()
        has_extra_points = (characters == ord(".")).sum() > len(chunk)
        if has_separator or has_extra_points:
            return True
    return False


def _match_cells(column: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(column, pattern)


def _find_cell(matches: pa.ChunkedArray) -> int:
    return pc.index(matches, True).as_py()
