"""Stream result tables to a file, in the format selected by its suffix."""

import json
import posixpath
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import xlsxwriter

from distmc.errors import DistmcError
from distmc.io.id_cleaning import FORMULA_START, SIGNED_NUMBER
from distmc.storage.directory import StorageDirectory
from distmc.storage.filesystem import Location

MAX_XLSX_ROWS = 1_048_575  # Excel's row limit, excluding the header
XLSX_CELL_LENGTH = 32_767


class TableFile:
    """An output file. The constructor raises `DistmcError` for an unsupported suffix."""

    def __init__(self, uri: Location | StorageDirectory) -> None:
        self._uri, self._directory = uri, StorageDirectory(uri)
        self._directory.path, self._name = posixpath.split(self._directory.path)
        self._suffix = Path(self._name).suffix.lower()
        if self._suffix not in SUFFIXES:
            raise DistmcError(
                f"--out {uri}: the name must end in one of {', '.join(SUFFIXES)}, or in / for a "
                "directory"
            )

    def require_distinct_inputs(self, input_uris: Iterable[Location]) -> None:
        """Raise `DistmcError` if this file is one of `input_uris`."""
        if any(map(self._is_same_file, input_uris)):
            raise DistmcError(f"--out {self._uri} would replace an input file; choose another name")

    def _is_same_file(self, uri: Location) -> bool:
        other, target = StorageDirectory(uri), self._directory / self._name
        if other.is_local and target.is_local:  # handles links and case-insensitive file systems
            paths = Path(other.path), Path(target.path)
            return all(map(Path.exists, paths)) and Path.samefile(*paths)
        return str(other) == str(target)

    def write_batches(
        self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], max_rows: int
    ) -> None:
        """Write `batches` atomically. Raises `DistmcError` if `max_rows` exceeds xlsx's limit."""
        if self._suffix == ".xlsx" and max_rows > MAX_XLSX_ROWS:
            raise DistmcError(f"{max_rows:,} rows exceed the xlsx limit; write CSV or Parquet")
        with self._directory.write_atomically(self._name) as path:
            _WRITERS[self._suffix](pa.RecordBatchReader.from_batches(schema, batches), path)


def _write_csv(batches: pa.RecordBatchReader, path: Path) -> None:
    with pyarrow.csv.CSVWriter(str(path), batches.schema) as writer:
        for batch in batches:
            columns = [*map(_escape_formulas, batch.columns)]
            writer.write_batch(pa.record_batch(columns, batch.schema))


def _escape_formulas(column: pa.Array) -> pa.Array:
    """Prefix formula-like strings with an apostrophe, so spreadsheets do not evaluate them."""
    if not pa.types.is_string(column.type):
        return column
    is_formula = pc.match_substring_regex(column, FORMULA_START)
    if not is_formula.true_count:
        return column
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(column, SIGNED_NUMBER))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", column, ""), column)


def _write_parquet(batches: pa.RecordBatchReader, path: Path) -> None:
    with pyarrow.parquet.ParquetWriter(str(path), batches.schema) as writer:
        for batch in batches:
            writer.write_batch(batch)


def _write_json_lines(batches: pa.RecordBatchReader, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for batch in batches:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in batch.to_pylist())


def _write_xlsx(batches: pa.RecordBatchReader, path: Path) -> None:
    with xlsxwriter.Workbook(path, {"constant_memory": True}) as book:
        sheet = book.add_worksheet()
        # Write ids as strings, including those that resemble a formula or URL.
        sheet.add_write_handler(str, type(sheet).write_string)
        sheet.write_row(0, 0, batches.schema.names)
        rows = (row.values() for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, start=1):
            if sheet.write_row(number, 0, row):  # nonzero if a cell was truncated
                raise DistmcError(
                    f"row {number:,} has an id of over {XLSX_CELL_LENGTH:,} characters, which does "
                    "not fit in an xlsx cell; write CSV or Parquet"
                )


_WRITERS = {
    ".csv": _write_csv,
    ".parquet": _write_parquet,
    ".jsonl": _write_json_lines,
    ".xlsx": _write_xlsx,
}
SUFFIXES = tuple(_WRITERS)
