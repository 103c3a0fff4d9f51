"""Define `Table`, the common representation of all formats: a DuckDB scan and a row sample."""

import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.parquet as pq

from distmc.errors import DistmcError, escape_unprintable
from distmc.io.value_parsing import is_time_column, quote_literal, quote_path

SAMPLE_ROWS = 1000
SAMPLE_BYTES = 1 << 20
ROWS_PER_BATCH = 1 << 16

Row = tuple[int, Sequence[str]]  # (1-based line or row number, cells)
Rows = Iterator[Row]
Indices = dict[str, list[int]]  # column indices by role; two for a date and a time of day


class EmptyError(DistmcError):
    """The input has no rows. Callers allow this for histories, id lists and partial sources."""


class Column(NamedTuple):
    """SQL expressions for a column as text (NULL if empty) and, if numeric, as a number."""

    text: str
    number: str | None = None
    dtype: str = "string"  # Arrow type name of a numeric column


@dataclass(frozen=True, kw_only=True)
class Table:
    """An opened file: its header, a row sample, and a SQL scan or iterator of all rows."""

    name: str = ""  # display name for messages
    format: str
    encoding: str | None = None
    names: list[str] | None  # None if there is no header
    sample: Sequence[Sequence[str]]
    scan: str | None = None  # SQL FROM clause; None if only `iterate_rows` can read the table
    columns: Mapping[int, Column] = field(default_factory=dict)  # by default, `c0`, `c1`, ...
    partitions: Mapping[int, str] = field(default_factory=dict)  # trailing constant columns
    iterate_rows: Callable[..., Iterator[Row]]  # slower than `scan`, but yields line numbers
    unit: str = "row"  # "row" or "line", for error locations
    is_grid: bool = False  # True if an all-empty row is not a record
    is_padded: bool = False  # cells may have surrounding whitespace
    float_characters: Sequence[str] = ".,+"  # those of ".,+" in the file; each costs an id scan
    may_escape_formulas: bool = False  # ids may have an apostrophe prefix, as in CSV output
    may_be_truncated: bool = False  # the last cell may be incomplete
    warnings: Sequence[str] = ()

    @property
    def width(self) -> int:
        return len(self.names) if self.names else min(map(len, self.sample))

    def get_label(self, index: int) -> str:
        """Return the name of column `index`, or its 1-based index if there is no header."""
        return self.names[index] if self.names else str(index + 1)

    def get_column(self, index: int, time_of_day_index: int | None = None) -> Column:
        """Return the SQL of column `index`, joined with column `time_of_day_index` if given."""
        if time_of_day_index is not None:
            date, time_of_day = self.get_column(index), self.get_column(time_of_day_index)
            return Column(f"concat_ws(' ', trim({date.text}), trim({time_of_day.text}))")
        if index in self.partitions:
            return Column(f"nullif({quote_literal(self.partitions[index])}, '')")
        return self.columns.get(index, Column(f"c{index}"))

    def add_partitions(self, values: Mapping[str, str]) -> Self:
        """Return the table with the partition `values` appended as constant columns.

        A table without a header gains only a date, and only if it has three columns.
        """
        if self.names is None:
            dates = {key: value for key, value in values.items() if is_time_column([value])}
            values = dates if self.width == 3 and len(dates) == 1 else {}
        values = {key: value for key, value in values.items() if key not in (self.names or ())}
        names, width = self.names and [*self.names, *values], self.width
        sample = [[*row[:width], *values.values()] for row in self.sample]
        partitions = dict(enumerate(values.values(), width))
        return replace(self, names=names, sample=sample, partitions=partitions)

    def drop_rows(self) -> Self:
        """Return a picklable table that only describes the columns."""
        return replace(self, sample=[[""] * self.width], scan=None, iterate_rows=lambda: iter(()))

    def locate_row(self, row: int, row_count: int) -> str:
        """Return the source location, such as "line 7", of the 0-based scanned `row`."""
        is_columnar = self.unit == "row" and self.columns
        number = row + 1 if is_columnar else next(islice(self.iterate_rows(), row, None))[0]
        return f"{self.unit} {number}"

    def iterate_scans(self, indices: Indices, temp_dir: Path) -> Iterator[Self]:
        """Yield versions of this table whose `scan` reads the columns `indices`, fastest first.

        The last one scans a Parquet copy in `temp_dir`, as a fallback.
        """
        if self.scan:
            yield self
        yield self.copy_rows(sorted(set().union(*indices.values()) - {*self.partitions}), temp_dir)

    def copy_rows(self, indices: Collection[int], temp_dir: Path) -> Self:
        """Copy the columns `indices` to Parquet in `temp_dir`; return a table that scans it."""
        rows, schema = self.iterate_rows(), pa.schema({f"c{i}": pa.string() for i in indices})
        arrays = iter(lambda: self._select_columns(islice(rows, ROWS_PER_BATCH), indices), [])
        path = write_parquet(schema, (pa.record_batch(batch, schema) for batch in arrays), temp_dir)
        return replace(self, scan=scan_parquet(path), columns={})

    def _select_columns(self, rows: Iterator[Row], indices: Collection[int]) -> list[pa.Array]:
        lines, selected, width, step = [], [], max(indices) + 1, len(indices)
        for line, cells in rows:
            if len(cells) < width:
                if any(map(str.strip, cells)):
                    cause = f"expected at least {width} columns, found {len(cells)}"
                    raise DistmcError(f"{self.unit} {line}: {cause} in {format_row(cells)}")
                cells = [""] * width
            lines.append(line)
            selected += [cells[index] or None for index in indices]
        try:
            return [pa.array(selected[i::step], pa.string()) for i in range(step) if selected]
        except UnicodeEncodeError as error:
            location = f"{self.unit} {lines[selected.index(error.object) // step]}"
            raise DistmcError(f"{location}: invalid byte sequence; pass --encoding") from None


def take_sample(rows: Iterator[Row]) -> list[Row]:
    """Return the first `rows`, up to `SAMPLE_ROWS` rows or about `SAMPLE_BYTES` characters."""
    sample, size = [], 0
    for row in islice(rows, SAMPLE_ROWS):
        sample.append(row)
        if (size := size + sum(map(len, row[1])) + len(row[1])) > SAMPLE_BYTES and len(sample) > 2:
            break
    return sample


def format_row(cells: Sequence[str]) -> str:
    """Format `cells` as one truncated, printable line for an error message."""
    return escape_unprintable(" | ".join(cell[:40] for cell in cells[:20])[:200])


def create_temp_path(temp_dir: Path) -> Path:
    """Return an unused file path in a new subdirectory of `temp_dir`."""
    return Path(tempfile.mkdtemp(dir=temp_dir), "content")


def write_parquet(schema: pa.Schema, batches: Iterable[pa.RecordBatch], temp_dir: Path) -> Path:
    """Write `batches` to an uncompressed temporary Parquet file, and return its path."""
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    with pq.ParquetWriter(path := create_temp_path(temp_dir), schema, **options) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return path


def scan_parquet(path: Path) -> str:
    """Return the DuckDB table function call that reads the Parquet file `path`."""
    return f"read_parquet({quote_path(path)}, hive_partitioning = false)"
