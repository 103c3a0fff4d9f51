"""Open the workbook sheet that contains the requested columns."""

import re
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import python_calamine as calamine
from xlsxwriter.utility import xl_cell_to_rowcol

from distmc.errors import DistmcError
from distmc.io import limits
from distmc.io.column_inference import ColumnSpec
from distmc.io.formats.header_detection import open_grid
from distmc.io.formats.matrix import melt_matrix
from distmc.io.formats.table import Row, Table

MAX_EXACT_NUMBER = 1e15  # spreadsheets round numbers to 15 significant digits


def open_workbook(path: Path, spec: ColumnSpec) -> Table:
    """Open the sheet of the workbook `path` that `spec` names, or the one that has its roles.

    Raises `DistmcError` if the workbook is invalid or too large, or unless exactly one sheet
    matches.
    """
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _check_workbook_size(archive)
    try:
        with path.open("rb") as content, calamine.CalamineWorkbook.from_filelike(content) as book:
            return _select_sheet(book, spec)
    except calamine.CalamineError as error:
        raise DistmcError(f"cannot read the workbook: {error}") from None


def _select_sheet(book: calamine.CalamineWorkbook, spec: ColumnSpec) -> Table:
    visible = (calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible)
    names = [sheet.name for sheet in book.sheets_metadata if (sheet.typ, sheet.visible) == visible]
    if (requested := spec.options.sheet) not in (None, *book.sheet_names):
        raise DistmcError(f"--sheet {requested}: expected one of {', '.join(book.sheet_names)}")
    tables, errors = {}, []
    for name in [requested] if requested else names:
        if (sheet := book.get_sheet_by_name(name, load_merged_cells=False)).start is None:
            continue
        fields = {"format": f"workbook, sheet {name}", "is_grid": True, "is_padded": True}
        try:
            table = melt_matrix(open_grid(partial(_iterate_rows, sheet), spec, **fields), spec)
            spec.locate_columns(table)
            tables[name] = table
        except DistmcError as error:
            errors.append((sheet.height, f"sheet {name}: {error}"))
    # Prefer sheets with a header, since free text may parse as a headerless table.
    tables = {name: table for name, table in tables.items() if table.names} or tables
    if len(tables) > 1:
        raise DistmcError(f"multiple sheets match ({', '.join(tables)}); select one with --sheet")
    if not tables:
        raise DistmcError(max(errors)[1] if errors else "the workbook is empty")
    return tables.popitem()[1]


def _check_workbook_size(archive: zipfile.ZipFile) -> None:
    """Raise `DistmcError` if `archive` is too large: Calamine loads sheets as dense arrays."""
    packed_size = sum(entry.compress_size for entry in archive.infolist())
    max_size = min(limits.WORKBOOK, limits.UNPACKED_ALLOWANCE + limits.UNPACKED_RATIO * packed_size)
    if sum(entry.file_size for entry in archive.infolist()) > max_size:
        raise DistmcError(f"decompressed size exceeds {max_size >> 20:,} MiB; export it as CSV")
    for name in (name for name in archive.namelist() if name.startswith("xl/worksheets/")):
        with archive.open(name) as sheet:
            last_cell = re.search(r'dimension ref="\w+:([A-Z]+\d+)"', sheet.read(4096).decode("l1"))
        row, column = xl_cell_to_rowcol(last_cell[1] if last_cell else "A1")
        if last_cell and (row + 1) * (column + 1) > limits.SHEET_CELLS:
            cause = f"sheet range ending at {last_cell[1]} exceeds the limit"
            raise DistmcError(f"{cause} of {limits.SHEET_CELLS:,} cells; export it as CSV")


def _iterate_rows(sheet: calamine.CalamineSheet) -> Iterator[Row]:
    rows: Iterator[list[Any]] = sheet.iter_rows(preserve_errors=True)
    for number, cells in enumerate(rows, 1):
        yield number, [cell if type(cell) is str else _format_cell(cell) for cell in cells]


def _format_cell(cell: Any) -> str:
    if type(cell) is float:
        if abs(cell) >= MAX_EXACT_NUMBER:
            return f"{cell:.14e}"  # exponent notation, so that id validation rejects it
        return str(int(cell)) if cell.is_integer() else str(cell)
    return cell.value if isinstance(cell, calamine.CellError) else str(cell)
