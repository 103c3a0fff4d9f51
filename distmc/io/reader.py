"""Read ratings, pairs and id lists into DuckDB tables, out of core."""

import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from distmc.errors import DistmcError
from distmc.io.column_checks import find_alternative_ids, find_constant_columns
from distmc.io.column_inference import ColumnSpec, format_preview
from distmc.io.duplicates import drop_duplicates
from distmc.io.formats.table import EmptyError
from distmc.io.limits import MAX_LEVELS
from distmc.io.outliers import find_rating_range
from distmc.io.sources import Data, File, Source, fetch_source
from distmc.io.table_loader import LoadedFile, TableLoader
from distmc.io.value_parsing import FIRST_EPOCH, REPEATED_HEADER
from distmc.storage.directory import create_temporary_directory

MEMORY_LIMIT = "4GiB"  # above this, DuckDB spills to the temporary directory
MAX_DUPLICATE_FRACTION = 0.01  # duplicate fraction above which other id columns are tried
MAX_BINS = 1 << 16  # of a histogram that is returned, so that merging them takes bounded memory
_SESSION_SETTINGS = "SET enable_progress_bar = false"
_IS_BLANK = '"user" IS NULL AND item IS NULL AND rating IS NULL AND time IS NULL'
_IS_INCOMPLETE = '"user" IS NULL OR item IS NULL OR rating IS NULL'


@dataclass(frozen=True)
class ReadResult:
    """The loaded files of a source, with the warnings and row counts from reading them."""

    files: list[LoadedFile]
    spec: ColumnSpec  # for subsequent tables, such as the test ratings
    warnings: list[str]
    rating_count: int = 0
    duplicate_count: int = 0
    incomplete_count: int = 0
    outliers: str | None = None  # describes the outlier ratings; None if there are none
    # The remaining fields are for `merge_results`.
    histogram: tuple[np.ndarray, ...] = ()  # the distinct ratings, and their counts
    has_times: bool = False
    has_alternative_ids: bool = False  # whether an unused column may be the user or the item
    is_separable: bool = False  # whether the rows of other files could change no value

    @property
    def has_many_duplicates(self) -> bool:
        return self.duplicate_count > MAX_DUPLICATE_FRACTION * self.rating_count

    def describe_columns(self) -> dict[str, Any]:
        """Return the first file's `columns` (labels by role) and its `ignored` column labels."""
        labels = map(self.files[0].table.get_label, self.files[0].unused_indices)
        return {"columns": self.files[0].columns, "ignored": [*filter(None, labels)]}


class Reader:
    """Loads sources into tables of `db`, with temporary files in `directory`."""

    def __init__(self, db: duckdb.DuckDBPyConnection, directory: Path) -> None:
        self.db, self.directory = db, directory

    @contextmanager
    def open_child(self) -> Iterator["Reader"]:
        """Yield a reader with an empty catalog. This is 30 times faster than `open_reader`."""
        catalog = f"child_{uuid.uuid4().hex}"
        with self.db.cursor() as db:
            db.execute(f"ATTACH ':memory:' AS {catalog}; USE {catalog}; {_SESSION_SETTINGS}")
            yield Reader(db, self.directory)
            db.execute(f"USE memory; DETACH {catalog}")

    def fetch_source(self, data: Data) -> Source:
        """Return `data` as local files, which are valid until the reader is closed."""
        return fetch_source(data, self.directory)

    def fetch_row(self, query: str) -> tuple[Any, ...]:
        """Execute the SQL `query` and return the first row of its result."""
        return self.db.execute(query).fetchall()[0]

    def count_rows(self, table: str) -> int:
        """Return the row count of `table`, a FROM clause that may include a WHERE condition."""
        return self.fetch_row(f"SELECT count(*) FROM {table}")[0]

    def count_ratings(self, table: str, count: str = "count(*)") -> tuple[np.ndarray, ...]:
        """Return the sorted, distinct ratings of `table`, and the aggregate `count` of each."""
        query = f"SELECT rating, ({count})::BIGINT FROM {table} GROUP BY rating ORDER BY rating"
        return tuple(map(np.asarray, self.db.execute(query).fetchnumpy().values()))

    def read_ratings(
        self, table: str, files: Sequence[File], spec: ColumnSpec, drop_outliers: bool = False
    ) -> ReadResult:
        """Load the latest rating of each pair in `files` into `table`.

        Raises `EmptyError` if `files` contain no ratings.
        """
        result = self._load_ratings(table, files, spec, drop_outliers)
        if spec.rating_range is not None:  # validate columns only on the training data
            return result
        rejected, is_conclusive = find_constant_columns(self.db, table, result.files[0], spec)
        if rejected:
            spec = replace(spec, rejected={**spec.rejected, **rejected})
            return self.read_ratings(table, files, spec, drop_outliers)
        inferred = [role for role in ("user", "item") if getattr(spec.options, role) is None]
        for role in inferred if result.has_many_duplicates else ():
            self._compare_id_columns(files, spec, role, result)
        labels = (find_alternative_ids(result.files[0], role, True) for role in inferred)
        is_separable = result.is_separable and is_conclusive
        return replace(result, has_alternative_ids=any(map(any, labels)), is_separable=is_separable)

    def read_requests(self, table: str, files: Sequence[File], spec: ColumnSpec) -> ReadResult:
        """Load the `spec.roles` columns of `files` into `table`, preserving row order."""
        with self._load_files(table, files, spec) as loader:
            for file in (file for file in loader.files if file.table.is_grid):
                self._delete_rows(table, f"{file.condition} AND {_IS_BLANK}")
        return ReadResult(loader.files, loader.spec, loader.warnings)

    @contextmanager
    def _load_files(
        self, table: str, files: Sequence[File], spec: ColumnSpec
    ) -> Iterator[TableLoader]:
        """Load `files` into `table`, and yield the loader.

        Temporary copies of the files are kept until exit, so that the loader can look up line
        numbers.
        """
        with tempfile.TemporaryDirectory(dir=self.directory) as temp_dir:
            (loader := TableLoader(self.db, table, spec, Path(temp_dir))).load_files(files)
            yield loader

    def _load_ratings(
        self, table: str, files: Sequence[File], spec: ColumnSpec, drop_outliers: bool
    ) -> ReadResult:
        with self._load_files(table, files, spec) as loader:
            self._delete_rows(table, f"{_IS_BLANK} OR rating = {REPEATED_HEADER}")
            incomplete = self._delete_rows(table, _IS_INCOMPLETE)
            if not self.count_rows(table):
                cause = f": all {incomplete:,} rows have an empty id or rating" * bool(incomplete)
                raise EmptyError(f"{files[0].name} contains no ratings{cause}")
            histogram = self.count_ratings(table)
            bounds, outliers = self._check_rating_range(table, loader, histogram, drop_outliers)
        duplicates = drop_duplicates(self.db, table, row_count := self.count_rows(table))
        (latest,) = self.fetch_row(f"SELECT max(time) FROM {table}")
        has_counter_time = (has_times := latest is not None) and latest < FIRST_EPOCH
        spec = replace(loader.spec, rating_range=bounds, has_counter_time=has_counter_time)
        counts = (row_count - duplicates, duplicates, incomplete)
        result = ReadResult(loader.files, spec, loader.warnings, *counts, outliers)
        if loader.is_separable and not (outliers or spec.rejected or histogram[0].size > MAX_BINS):
            return replace(result, histogram=histogram, has_times=has_times, is_separable=True)
        return result

    def _compare_id_columns(
        self, files: Sequence[File], spec: ColumnSpec, role: str, result: ReadResult
    ) -> None:
        """Raise `DistmcError` if another column for `role` gives far fewer duplicate pairs."""
        first, has_many_repeats = result.files[0], 3 * result.duplicate_count > result.rating_count
        for label in find_alternative_ids(first, role, has_many_repeats):
            other, row_count = replace(spec, options=spec.options.fill_columns({role: label})), 0
            with suppress(DistmcError):
                self._load_ratings("other", files, other, False)
                query = f'SELECT count(*), count(DISTINCT "{role}") FROM other'
                row_count, id_count = self.fetch_row(query)
            self.db.execute("DROP TABLE other")
            gain = row_count - result.rating_count
            if gain > 0.75 * result.duplicate_count and id_count < 0.95 * row_count:  # not a row id
                raise DistmcError(
                    f"{first.table.name}: cannot infer whether the {role} is {first.columns[role]} "
                    f"or {label}, which has {gain:,} fewer duplicate pairs; pass --{role}. "
                    f"{format_preview(first.table)}"
                )

    def _check_rating_range(
        self, table: str, loader: TableLoader, histogram: tuple, drop_outliers: bool
    ) -> tuple[tuple[float, float], str | None]:
        """Return the rating range of `table` without outliers, and a message if there are any.

        With `drop_outliers`, the outliers are deleted.
        """
        (values, counts), first, spec = histogram, loader.files[0], loader.spec
        is_positional = first.table.names is None and spec.options.rating is None
        if is_positional and len(values) > MAX_LEVELS and not (values % 1).any():
            raise DistmcError(
                f"{first.table.name}: column {first.columns['rating']} has {len(values):,} "
                "distinct integers, so it may contain ids; pass --user, --item and --rating "
                f"as 1-based indices. {format_preview(first.table)}"
            )
        bounds = (*find_rating_range(values, counts), *(spec.rating_range or ()))
        low, high = min(bounds), max(bounds)
        if low <= values[0] and values[-1] <= high:
            return (low, high), None
        is_outlier = f"rating NOT BETWEEN {low!r}::DOUBLE AND {high!r}::DOUBLE"
        count, row, value = self.fetch_row(
            f"SELECT count(*), min(rowid), arg_min(rating, rowid) FROM {table} WHERE {is_outlier}"
        )
        if drop_outliers:
            self._delete_rows(table, is_outlier)
        return (low, high), (
            f"{loader.locate_row(row)}: the rating {value:.15g} is outside the range {low:g} to "
            f"{high:g}{f', as are {count - 1:,} more' * (count > 1)}; pass --unrated={value:.15g} "
            'if it means "not rated"'
        )

    def _delete_rows(self, table: str, condition: str) -> int:
        return self.fetch_row(f"DELETE FROM {table} WHERE {condition}")[0]


@contextmanager
def open_reader(task_count: int = 1) -> Iterator[Reader]:
    """Yield a `Reader` with a new DuckDB database and temporary directory.

    It gets an equal share of the cores with `task_count` - 1 concurrent readers. Raises
    `DistmcError` if DuckDB runs out of memory or disk space.
    """
    with create_temporary_directory() as directory, duckdb.connect() as db:
        db.execute(f"SET memory_limit = '{MEMORY_LIMIT}'; SET autoinstall_known_extensions = false")
        db.execute(f"SET threads = greatest(1, current_setting('threads') // {task_count})")
        db.execute("SET temp_directory = ?", [f"{directory}/spill"])
        db.execute(f"SET GLOBAL TimeZone = 'UTC'; {_SESSION_SETTINGS}")
        try:
            yield Reader(db, directory)
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            cause = f"out of memory or disk space in {directory.parent}"
            advice = "free disk space there, or set TMPDIR to a larger disk"
            raise DistmcError(f"{cause} ({str(error).splitlines()[0]}); {advice}") from None
