"""Detect a file's format from its content."""

from dataclasses import replace
from pathlib import Path

from duckdb import DuckDBPyConnection

from distmc.errors import DistmcError
from distmc.io.column_inference import ColumnSpec
from distmc.io.formats import columnar, delimited, json_records, netflix
from distmc.io.formats.archives import read_header_bytes
from distmc.io.formats.matrix import melt_matrix
from distmc.io.formats.table import Table
from distmc.io.formats.text import TextFile
from distmc.io.sources import File


def open_table(file: File, spec: ColumnSpec, db: DuckDBPyConnection, temp_dir: Path) -> Table:
    """Detect the format of `file` from its first bytes, and open it as a long-format table.

    Converted copies are written to `temp_dir`. Raises `DistmcError` for an unsupported format.
    """
    head = read_header_bytes(file.path)
    if head.startswith(b"PAR1"):
        table = columnar.open_parquet(file.path, db)
    elif head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        table = columnar.open_arrow(file.path, db, temp_dir)
    elif head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        from distmc.io.formats.excel import open_workbook

        table = open_workbook(file.path, spec)
    else:
        text = TextFile.from_path(file.path, spec.options.encoding, temp_dir)
        table = replace(_open_text_file(text, spec, temp_dir), encoding=text.encoding)
    return melt_matrix(replace(table, name=file.name, format=file.format or table.format), spec)


def _open_text_file(text: TextFile, spec: ColumnSpec, temp_dir: Path) -> Table:
    with text.open_stream() as content:
        start = content.read(4096)
    if start.lstrip().lower().startswith(("<!doctype", "<html", "<?xml")):
        raise DistmcError("the file is HTML or XML, not a table; its download may have failed")
    if start.startswith("version https://git-lfs"):
        raise DistmcError("the file is a Git LFS pointer; run `git lfs pull` to fetch the data")
    if json_records.START.match(start):
        return json_records.open_json(text, start, spec)
    if netflix.START.match(start) and len(spec.required_roles) > 1:
        table = delimited.open_delimited_file(netflix.convert_to_csv(text, start, temp_dir), spec)
        return replace(table, format="Netflix Prize blocks")
    return delimited.open_delimited_file(text, spec)
