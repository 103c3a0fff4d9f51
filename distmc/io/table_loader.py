"""Load the files of a source into one DuckDB table, and map its rows to source lines."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path, PurePosixPath
from zipfile import BadZipFile

import duckdb
import pyarrow as pa
from duckdb import DuckDBPyConnection

from distmc.errors import DistmcError
from distmc.io import id_cleaning, timestamps, value_parsing
from distmc.io.column_inference import ROLES, ColumnSpec
from distmc.io.formats.archives import extract_archive
from distmc.io.formats.detection import open_table
from distmc.io.formats.table import EmptyError, Indices, Table, format_row
from distmc.io.formats.text import UNICODE
from distmc.io.sources import File

_TYPES = {"rating": "DOUBLE", "time": "DOUBLE"}
_IS_DATA = f"rating IS DISTINCT FROM {value_parsing.REPEATED_HEADER}"
_RATINGS_NAME = re.compile(r"(?i)rating|(?<!p)review|\.inter\b")


def has_ratings_name(name: str) -> bool:
    return bool(_RATINGS_NAME.search(PurePosixPath(name).name))


@dataclass(frozen=True)
class LoadedFile:
    """A file's table, its column indices by role, and its rows in the DuckDB table."""

    table: Table
    indices: Indices
    rows: range  # rowids in the DuckDB table
    conversions: tuple[str | None, ...]  # the SQL that converted its values

    @property
    def columns(self) -> dict[str, str]:
        return {role: " + ".join(map(self.table.get_label, i)) for role, i in self.indices.items()}

    @property
    def unused_indices(self) -> list[int]:
        return sorted(set(range(self.table.width)).difference(*self.indices.values()))

    @property
    def condition(self) -> str:
        return f"rowid >= {self.rows.start} AND rowid < {self.rows.stop}"

    def get_dtype(self, role: str) -> str:
        """Return the Arrow type name of the source column for `role`."""
        return self.table.get_column(*self.indices[role]).dtype


class TableLoader:
    """Loads `user, item, rating, time` and optionally `text` into the table `name`, in order."""

    def __init__(self, db: DuckDBPyConnection, name: str, spec: ColumnSpec, temp_dir: Path) -> None:
        self._db, self._name, self._temp_dir = db, name, temp_dir
        self._roles = list(dict.fromkeys((*ROLES, *spec.roles)))
        self.spec = spec  # updated with the header and selected columns of each loaded file
        self.files: list[LoadedFile] = []
        self.warnings: list[str] = []
        self.is_separable = True  # whether the rows of other files could change no value

    def load_files(self, files: Sequence[File]) -> None:
        """Create the table from `files`, and normalize its ids and timestamps.

        Raises `EmptyError` if all files are empty, and `DistmcError` for an invalid file or value.
        """
        columns = ", ".join(f'"{role}" {_TYPES.get(role, "VARCHAR")}' for role in self._roles)
        self._db.execute(f"""CREATE OR REPLACE TABLE unparsed_times (row BIGINT, text VARCHAR);
            CREATE OR REPLACE TABLE {self._name} ({columns})""")
        for _, group in groupby(files, key=lambda file: file.source):
            members = [m for file in group for m in extract_archive(file, self._temp_dir)]
            self.is_separable &= {m.name for m in members} <= {file.name for file in files}
            self._add_files(members)
        if not self.files:
            raise EmptyError(f"{files[0].name}: the file is empty")
        is_invalid = f"abs(rating) >= {value_parsing.MAX_RATING} AND {_IS_DATA}"
        if (row := self._aggregate_rows("min(rowid)", is_invalid)[0]) is not None:
            raise self._build_error(row, "rating")
        for role, column in (("user", '"user"'), ("item", "item")):
            if all(role not in f.indices or "int" in f.get_dtype(role) for f in self.files):
                continue
            characters = {char for file in self.files for char in file.table.float_characters}
            if id_cleaning.restore_integer_ids(self._db, self._name, column, characters, self.spec):
                self.is_separable = False
            if invalid := id_cleaning.find_invalid_id(self._db, self._name, column):
                raise self._build_error(invalid[0], role, invalid[1])
        if self._db.sql("FROM unparsed_times LIMIT 1").fetchall():
            order = self.spec.options.dates or self.spec.defaults.dates
            self.is_separable &= order is not None
            timestamps.parse_dates(self._db, self._name, order, self.locate_row)

    def locate_row(self, row: int) -> str:
        """Return the file name and line number of the rowid `row`, for an error message."""
        file = self._get_file(row)
        return f"{file.table.name}: {file.table.locate_row(row - file.rows.start, len(file.rows))}"

    def _add_files(self, files: list[File]) -> None:
        """Load `files`, skipping those that are not ratings.

        If some file names match `_RATINGS_NAME`, the other files are loaded only if they have the
        same header as one of those.
        """
        named = [file for file in files if has_ratings_name(file.name)]
        headers = []
        for file in named or files:
            with _wrap_read_errors(file.name), suppress(EmptyError):
                self._add_table(file, open_table(file, self.spec, self._db, self._temp_dir))
                headers.append(self.spec.header)
        for file in sorted(set(files) - set(named or files), key=lambda file: file.name):
            table = None
            with suppress(DistmcError), _wrap_read_errors(file.name):
                table = open_table(file, self.spec, self._db, self._temp_dir)
            if table and table.names and table.names in headers:
                with _wrap_read_errors(file.name):
                    self._add_table(file, table)
            else:
                self.warnings.append(f"skipped {file.name}: columns differ from {named[0].name}")

    def _add_table(self, file: File, table: Table) -> None:
        if table.names is None and len(self.spec.header or ()) == table.width:
            table = replace(table, names=self.spec.header)
        header, table = table.names, table.add_partitions(file.partitions)
        indices = self.spec.locate_columns(table)
        self.files.append(loaded := self._insert_rows(table, indices))
        defaults = self.spec.defaults.fill_columns(loaded.columns)
        self.spec = replace(self.spec, header=header, defaults=defaults)
        self.warnings += [f"{file.name}: {warning}" for warning in table.warnings]
        if table.encoding not in (None, *UNICODE) and not self.spec.options.encoding:
            self.warnings += [f"{file.name}: read as {table.encoding}; override with --encoding"]
        for role in ("user", "item") if table.may_escape_formulas else ():
            id_cleaning.unescape_formulas(self._db, self._name, f'"{role}"', loaded.condition)
        if "time" in indices:
            conversions = (*loaded.conversions, self._convert_times(loaded))
            self.files[-1] = replace(loaded, conversions=conversions)

    def _insert_rows(self, table: Table, indices: Indices) -> LoadedFile:
        start = self.files[-1].rows.stop if self.files else 0
        for scanned in table.iterate_scans(indices, self._temp_dir):
            columns = [self._build_sql(scanned, role, indices.get(role)) for role in self._roles]
            query = f"INSERT INTO {self._name} SELECT {', '.join(columns)} FROM {scanned.scan}"
            try:
                ((row_count,),) = self._db.execute(query).fetchall()
            except (duckdb.DataError, duckdb.ProgrammingError, duckdb.NotSupportedError) as error:
                last_error = error
            else:
                return LoadedFile(scanned, indices, range(start, start + row_count), (*columns,))
        raise last_error

    def _build_sql(self, table: Table, role: str, indices: list[int] | None) -> str:
        if indices is None:
            return "NULL"
        text, number, _ = table.get_column(*indices)
        if role == "time":
            return number or timestamps.build_time_sql(text)
        if role != "rating":
            return id_cleaning.build_id_sql(text, table.is_padded)
        if number and not self.spec.unrated:
            return number
        sample = [row[indices[0]] for row in table.sample]
        header = table.names[indices[0]] if table.names else None
        return value_parsing.build_rating_sql(text, sample, header, self.spec.unrated)

    def _convert_times(self, file: LoadedFile) -> str | None:
        """Convert the times of `file` to seconds, and return the SQL that did so, if any."""
        last_row, table, indices = file.rows.stop - 1, file.table, file.indices["time"]
        if table.may_be_truncated and indices == [table.width - len(table.partitions) - 1]:
            minima = f"min(time) FILTER (rowid = {last_row}), min(time) FILTER (rowid < {last_row})"
            last, earliest = self._aggregate_rows(minima, file.condition)
            if last and earliest and 3 * last < earliest >= value_parsing.FIRST_EPOCH:
                line = table.locate_row(len(file.rows) - 1, len(file.rows))
                raise DistmcError(f'{line}: the file is truncated within the time "{last:.0f}"')
        are_counters = self.spec.has_counter_time
        seconds = timestamps.convert_to_seconds(self._db, self._name, file.condition, are_counters)
        is_unparsed = f"NOT isfinite(time) AND {_IS_DATA}"
        if self._aggregate_rows("count(*)", f"{file.condition} AND {is_unparsed}")[0]:
            self._db.execute(f"""INSERT INTO unparsed_times SELECT row, text
                FROM (SELECT rowid AS row, rating, time FROM {self._name} WHERE {file.condition})
                POSITIONAL JOIN (SELECT {table.get_column(*indices).text} AS text FROM {table.scan})
                WHERE {is_unparsed}""")
        return seconds

    def _aggregate_rows(self, aggregates: str, where: str) -> tuple:
        return self._db.sql(f"FROM {self._name} SELECT {aggregates} WHERE {where}").fetchall()[0]

    def _get_file(self, row: int) -> LoadedFile:
        return self.files[bisect_right(self.files, row, key=lambda file: file.rows.start) - 1]

    def _build_error(self, row: int, role: str, reason: str = "") -> DistmcError:
        column = (file := self._get_file(row)).table.get_column(*file.indices[role]).text
        ((text,),) = self._db.sql(f"""SELECT trim(left({column}, 100)) FROM {file.table.scan}
            LIMIT 1 OFFSET {row - file.rows.start}""").fetchall()
        reason = reason or value_parsing.describe_invalid_rating(text)
        return DistmcError(f'{self.locate_row(row)}: the {role} "{format_row([text])}" {reason}')


@contextmanager
def _wrap_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except duckdb.OutOfMemoryException:
        raise
    except (DistmcError, OSError, BadZipFile, pa.ArrowException) as error:
        raise DistmcError(f"{name}: {error}") from None
    except RecursionError:
        raise DistmcError(f"{name}: the JSON is nested too deeply") from None
    except UnicodeError as error:
        raise DistmcError(f"{name}: {error}; specify the encoding with --encoding") from None
    except duckdb.Error as error:
        # Strip DuckDB's advice about its own options, which users cannot set.
        words = re.split(r"\n+(?:Possible |Try |\s+file = |LINE \d)", str(error))[0].split()
        raise DistmcError(f"{name} is truncated or corrupt: {' '.join(words)[:500]}") from None
