"""Convert data frames, rows and SciPy sparse matrices to Arrow tables."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distmc.errors import DistmcError
from distmc.io.column_inference import ROLES
from distmc.io.column_names import match_names
from distmc.io.value_parsing import MISSING

LIBRARIES = ("pandas", "polars", "pyarrow")
CONVERSION_ERRORS = (TypeError, ValueError, OverflowError, pa.ArrowNotImplementedError)


def get_library(data: Any) -> str | None:
    """Return the name in `LIBRARIES` of the package that defines the type of `data`, or None."""
    packages = (base.__module__.partition(".")[0] for base in type(data).__mro__)
    return next((name for name in packages if name in LIBRARIES), None)


def to_arrow(frame: Any, roles: Sequence[str] = ROLES) -> pa.Table:
    """Convert `frame` to Arrow, or raise `DistmcError`; tuple rows are in `roles` order."""
    try:
        return pa.table({name: _to_parquet_array(v) for name, v in _get_columns(frame, roles)})
    except (*CONVERSION_ERRORS, AttributeError) as error:
        raise DistmcError(f"cannot read this {type(frame).__name__} as a table: {error}") from None


def _get_columns(frame: Any, roles: Sequence[str]) -> Iterable[tuple[str, Any]]:
    if hasattr(frame, "tocoo"):
        if not (matrix := frame.tocoo()).data.all():
            raise ValueError("it has explicit zeros; call eliminate_zeros() or pass a data frame")
        return zip(ROLES, (*matrix.coords, matrix.data), strict=False)
    if isinstance(frame, list | tuple | np.ndarray):
        rows = [_to_record(row, roles) for row in frame]
        names = dict.fromkeys(name for row in rows for name in row) or roles
        return ((name, [row.get(name) for row in rows]) for name in names)
    if get_library(frame) == "polars":
        return frame.to_dict().items()
    if not hasattr(frame, "items"):
        return zip((table := pa.table(frame)).column_names, table.columns, strict=True)
    # A pivot table may have MultiIndex columns, and stores its row ids in the index.
    names = [format_id([*filter(str, key)][-1] if isinstance(key, tuple) else key) for key in frame]
    if len(columns := dict(zip(names, dict(frame).values(), strict=False))) < len(names):
        raise ValueError(f"it has duplicate column names: {names[:20]}")
    may_be_matrix = len(names) > 2 and not match_names("user", names)
    if get_library(frame) == "pandas" and (may_be_matrix or any(frame.index.names)):
        for name, values in frame.index.to_frame(index=False).items():
            columns.setdefault(name or "index", values)
    return columns.items()


def _to_parquet_array(values: Any) -> pa.Array | pa.ChunkedArray:
    """Convert `values` to an Arrow array; return nulls if Parquet cannot store the type."""
    with suppress(*CONVERSION_ERRORS):
        pq.write_table(pa.table({"": (array := to_array(values))[:1]}), pa.MockOutputStream())
        return array
    return pa.nulls(len(values))


def _to_record(row: Any, roles: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(row, Mapping):
        return row
    if hasattr(row, "_asdict"):
        return row._asdict()
    if isinstance(row, str | bytes) or len(row) > len(roles):
        raise ValueError(f"a row must be a dict, or {', '.join(roles)} in that order")
    return dict(zip(roles, row, strict=False))


def format_id(value: Any) -> str:
    """Format the id `value` as a string; integral floats have no decimal point."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    is_integer = isinstance(value, float | np.floating) and value.is_integer()
    return str(int(value) if is_integer else value)


def to_array(values: Any) -> pa.Array | pa.ChunkedArray:
    """Convert `values` to an Arrow array, which has strings if no other type fits all values."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if get_library(values) == "polars":
        return values.to_arrow()
    values = list(values.values()) if isinstance(values, Mapping) else values
    with suppress(*CONVERSION_ERRORS):
        return pa.array(values, from_pandas=True)
    # Fall back to strings for mixed types and for integers that overflow int64.
    is_null = [not isinstance(value, str) and str(value) in MISSING for value in values]
    return pa.array([*map(format_id, values)], pa.string(), mask=np.array(is_null))
