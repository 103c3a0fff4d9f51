"""Open Parquet and Arrow files."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
from duckdb import DuckDBPyConnection

from distmc.io.formats.table import SAMPLE_ROWS, Column, Row, Table, scan_parquet, write_parquet
from distmc.io.value_parsing import quote_identifier

_BITS = {"tinyint": 8, "smallint": 16, "integer": 32, "bigint": 64}
_INTEGER_DTYPES = {u + name: f"{u}int{bits}" for u in ("", "u") for name, bits in _BITS.items()}


def open_parquet(path: Path, db: DuckDBPyConnection) -> Table:
    """Open the Parquet file `path` in `db`. Top-level struct fields become separate columns."""
    relation = db.sql(f"FROM {(scan := scan_parquet(path))}")
    columns = dict(_flatten_fields(list(zip(relation.columns, relation.types, strict=True))))
    texts = ", ".join(f"coalesce({column.text}, '')" for column in columns.values())
    sample_size = SAMPLE_ROWS if len(columns) < 100 else 20

    def iterate_rows() -> Iterator[Row]:
        result = db.cursor().execute(f"SELECT {texts} FROM {scan}")
        return enumerate(chain.from_iterable(iter(lambda: result.fetchmany(100), [])), 1)

    return Table(
        format="Parquet",
        names=list(columns),
        sample=db.sql(f"SELECT {texts} FROM (FROM {scan} LIMIT {sample_size})").fetchall(),
        scan=scan,
        columns=dict(enumerate(columns.values())),
        iterate_rows=iterate_rows,
    )


def open_arrow(path: Path, db: DuckDBPyConnection, temp_dir: Path) -> Table:
    """Open the Arrow IPC file or stream `path`, through a Parquet copy in `temp_dir`."""
    with pa.memory_map(str(path)) as content:
        if content.read_at(6, 0) == b"ARROW1":
            file = pa.ipc.open_file(content)
            schema, batches = file.schema, map(file.get_batch, range(file.num_record_batches))
        else:
            schema = (batches := pa.ipc.open_stream(content)).schema
        return replace(open_parquet(write_parquet(schema, batches, temp_dir), db), format="Arrow")


def _flatten_fields(fields: list[tuple[str, Any]], *parent: str) -> Iterator[tuple[str, Column]]:
    for name, dtype in fields:
        if dtype.id == "struct" and not parent:
            yield from _flatten_fields(dtype.children, name)
        else:
            path = (*parent, name)
            yield ".".join(path), _build_column(".".join(map(quote_identifier, path)), dtype.id)


def _build_column(value: str, dtype: str) -> Column:
    text = f"{value}::VARCHAR"
    if dtype in _INTEGER_DTYPES:
        return Column(text, f"{value}::DOUBLE", _INTEGER_DTYPES[dtype])
    if dtype in ("float", "double", "decimal"):
        # A missing value makes pandas store integer ids as floats, so strip the ".0".
        text = rf"nullif(regexp_replace({text}, '\.0+$', ''), 'nan')"
        if max_exact := {"float": 2**24, "double": 2**53}.get(dtype):  # larger ids are rejected
            is_rounded = f"isfinite({value}) AND abs({value}) >= {max_exact}"
            text = f"CASE WHEN {is_rounded} THEN printf('%.5e', {value}) ELSE {text} END"
        number = f"nullif({value}, 'nan'::DOUBLE)" if dtype == "double" else None
        return Column(text, number, "string" if dtype == "decimal" else dtype)
    if dtype == "date" or dtype.startswith("timestamp"):
        return Column(text, f"epoch_us({value}::TIMESTAMP) / 1e6")
    text = f"coalesce(try(decode({value})), {text})" if dtype == "blob" else text
    return Column(f"nullif({text}, '')")
