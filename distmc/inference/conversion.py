"""Conversion of ids, timestamps and tables between the caller's types and the engine's."""

import math
from collections.abc import Mapping, Set
from contextlib import suppress
from datetime import UTC, date, datetime
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from distmc.errors import DistmcError
from distmc.io.dataframes import CONVERSION_ERRORS, format_id, to_array
from distmc.io.timestamps import FIRST_MILLISECOND, UNITS


class DataOrigin(NamedTuple):
    """The training data's data frame library, Arrow id types, and column headers by role."""

    library: str = "pyarrow"
    user: str = "string"
    item: str = "string"
    columns: Mapping[str, str] = {}


def convert_table(table: pa.Table, library: str) -> Any:
    """Convert `table` to a data frame of `library`, or return `table` if that is not installed."""
    if library == "pyarrow" or not find_spec(library):
        return table
    return table.to_pandas() if library == "pandas" else __import__("polars").from_arrow(table)


def get_nested_column(table: pa.Table, name: str) -> pa.ChunkedArray:
    """Return the column `name`, which may be a dotted path to a struct field (`user.id`)."""
    return (table if name in table.column_names else table.flatten())[name]


def to_id_array(data: Any) -> pa.Array | pa.ChunkedArray | None:
    """Convert one id or a collection of ids to an array. Return None for a table or a path.

    A string is always treated as an id.
    """
    if isinstance(data, str | int | np.integer):
        return to_array([data])
    if isinstance(data, pa.Array | pa.ChunkedArray) or len(getattr(data, "shape", ())) == 1:
        return to_array(data.tolist() if hasattr(data, "requires_grad") else data)  # a tensor
    if isinstance(data, list | tuple | range | Set):
        has_rows = isinstance(next(iter(data), None), Mapping | tuple | list)
        return None if has_rows else to_array(list(data))
    return None


def to_unique_strings(ids: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the distinct non-null `ids` as strings, in order of first occurrence."""
    distinct = ids.drop_null().unique()
    if not (pa.types.is_integer(distinct.type) or pa.types.is_string(distinct.type)):
        distinct = pa.array(map(format_id, distinct.to_pylist()), pa.string())
    return pa.chunked_array([distinct.cast(pa.string())])


def get_id_dtype(dtype: pa.DataType) -> str:
    """Return the Arrow type alias in which ids of `dtype` are returned to the caller."""
    dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    return str(dtype) if pa.types.is_integer(dtype) or pa.types.is_floating(dtype) else "string"


def cast_ids(ids: pa.Array | pa.ChunkedArray, dtype: str) -> pa.Array | pa.ChunkedArray:
    """Cast string `ids` to `dtype` if all of them round-trip, and else return them unchanged."""
    with suppress(*CONVERSION_ERRORS):
        typed = ids.cast(pa.type_for_alias(dtype))
        if dtype == "string" or typed.cast(ids.type).equals(ids):
            return typed
    return ids


def parse_timestamp(value: float | str | date | None) -> float:
    """Convert epoch time in any unit, a date or an ISO 8601 string to epoch seconds.

    Returns NaN for None, and raises DistmcError for any other value.
    """
    if value is None:
        return math.nan
    with suppress(ValueError, TypeError, OverflowError, StopIteration):
        with suppress(ValueError):
            parsed = datetime.fromisoformat(text := format_id(value))
            if not text.isdecimal() or len(text) == len("20241231"):
                return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
        seconds = float(value)  # type: ignore[arg-type]
        return next(seconds / u for u in UNITS if abs(seconds) < FIRST_MILLISECOND * u)
    raise DistmcError(f"the time {str(value)[:40]!r} is neither epoch time nor an ISO 8601 date")
