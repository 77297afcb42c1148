"""Arrow columns and Python cells as arrays: nested fields, vectors in one cell, numbers written as text."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from whyrl.io.readers.table import (
    MAX_EXACT_INTEGER,
    create_empty_column,
    create_object_array,
    has_inexact_integers,
)

_EMPTY_WORDS = pa.array(["", "nan", "na", "n/a", "null", "none", "#n/a"])
_TRUE_WORDS = pa.array(["true", "yes"])
_FALSE_WORDS = pa.array(["false", "no"])
_VECTOR_SYNTAX = r"(np\.)?(array|tensor|float\d*|int\d*)\(|dtype=[\w.]+|[\[\](),;]"
_VECTOR = r"^[\[(]|^(array|tensor|np\.)|^[-\d.e]+([ ;,]+[-+\d.e]+)+$"
# Grouped thousands and an accounting negative such as (1.5) must not be read as vectors.
_FORMATTED_NUMBER = r"^-?[1-9]\d{0,2}([ ,.]\d{3})+([.,]\d+)?$|^\([\d.]+\)$"

type NamedArrays = Iterator[tuple[str, np.ndarray]]


def convert_table(table: pa.Table | pa.RecordBatch) -> dict[str, np.ndarray]:
    """Return the columns of `table`. The field b of a struct column a becomes the column a.b."""
    return dict(chain.from_iterable(map(_flatten_column, table.schema.names, table.columns, strict=True)))


def convert_rows(rows: Sequence[Mapping[Any, Any] | None], prefix: str = "") -> dict[str, np.ndarray]:
    """Return the columns of `rows`, which are dicts of cells. Each column's name starts with `prefix`."""
    columns: dict[str, np.ndarray] = {}
    for key in dict.fromkeys(chain.from_iterable(row or () for row in rows)):
        columns |= convert_cells(f"{prefix}{key}", [row.get(key) if row else None for row in rows])
    return columns


def convert_cells(name: str, cells: Sequence[Any]) -> dict[str, np.ndarray]:
    """Return the column `name` with these `cells`, or a column for each key if they are dicts."""
    with suppress(pa.ArrowException, OverflowError, TypeError):
        return dict(_flatten_column(name, pa.array(cells)))
    if all(isinstance(cell, Mapping | None) for cell in cells):
        return convert_rows(cells, f"{name}.")
    if any(hasattr(cell, "tolist") for cell in cells):
        return convert_cells(name, [cell.tolist() if hasattr(cell, "tolist") else cell for cell in cells])
    # Mixed types, or integers past int64, are parsed as a CSV file's text is.
    text = [cell if isinstance(cell, str | None) else json.dumps(cell, default=str) for cell in cells]
    return {name: _convert_array(pa.array(text, pa.string()))}


def _flatten_column(name: str, column: Any) -> NamedArrays:
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column, pa.FixedShapeTensorArray) and not column.null_count:
        yield name, column.to_numpy_ndarray()
        return
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_struct(column.type):
        for field, child in zip(column.type, column.flatten(), strict=True):
            yield from _flatten_column(f"{name}.{field.name}", child)
    else:
        yield name, _convert_array(column)


def _convert_array(column: pa.Array) -> np.ndarray:
    dtype = column.type
    if pa.types.is_null(dtype):
        return create_empty_column(len(column))
    if pa.types.is_string(dtype) or pa.types.is_large_string(dtype):
        return _parse_text(pc.utf8_trim_whitespace(column).fill_null(""))
    if isinstance(dtype, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return _stack_lists(column)
    if pa.types.is_decimal(dtype):
        return _parse_text(column.cast(pa.string()).fill_null(""))
    if column.null_count and pa.types.is_boolean(dtype):
        column = column.cast(pa.float64())
    if (
        column.null_count
        and pa.types.is_integer(dtype)
        and has_inexact_integers(column.drop_null().to_numpy())
    ):
        return create_object_array(column.to_pylist())
    values = column.to_numpy(zero_copy_only=False)
    return values / np.timedelta64(1, "s") if values.dtype.kind == "m" else values


def _stack_lists(column: pa.Array) -> np.ndarray:
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    sizes = np.unique(lengths[lengths > 0])
    if not len(sizes):
        return create_empty_column(len(column))
    if len(sizes) > 1 or (values := _convert_array(column.flatten())).dtype == object:
        return create_object_array(column.to_pylist())
    values = values.reshape(-1, sizes[0], *values.shape[1:])
    if lengths.all():
        return values
    padded = np.full((len(column), *values.shape[1:]), np.nan)
    padded[lengths > 0] = values
    return padded


def _parse_numbers(text: pa.Array) -> np.ndarray | None:
    # A failed cast still visits every cell, so the first cells select the type.
    for dtype in (pa.int64(), pa.float64()):
        with suppress(pa.ArrowInvalid):
            text[:16].cast(dtype)
            values = _convert_array(text.cast(dtype))
            is_large = dtype == pa.float64() and (np.abs(values) > MAX_EXACT_INTEGER).any()
            if is_large and pc.all(pc.match_substring_regex(text, r"^-?\d{1,40}$")).as_py():
                return create_object_array([cell and int(cell) for cell in text.to_pylist()])
            return values
    return None


def _parse_text(text: pa.Array) -> np.ndarray:
    if (values := _parse_numbers(text)) is not None:
        return values
    null = pa.scalar(None, text.type)
    lower = pc.replace_substring(pc.utf8_lower(text), "\N{MINUS SIGN}", "-")
    normalized = pc.if_else(pc.is_in(lower, _EMPTY_WORDS), null, pc.utf8_ltrim(lower, "+"))
    normalized = pc.if_else(pc.is_in(lower, _FALSE_WORDS), "0", normalized)
    normalized = pc.if_else(pc.is_in(lower, _TRUE_WORDS), "1", normalized)
    if (values := _parse_numbers(normalized)) is not None:
        return values
    if (
        pc.all(pc.match_substring_regex(normalized, _VECTOR)).as_py()
        and not pc.any(pc.match_substring_regex(normalized, _FORMATTED_NUMBER)).as_py()
    ):
        entries = pc.utf8_trim_whitespace(pc.replace_substring_regex(normalized, _VECTOR_SYNTAX, " "))
        return _stack_lists(pc.utf8_split_whitespace(entries))
    encoded = pc.if_else(pc.equal(text, ""), null, text).dictionary_encode()
    words = create_object_array([*encoded.dictionary.to_pylist(), None])  # each string is stored once
    return words[encoded.indices.fill_null(-1).to_numpy()]
