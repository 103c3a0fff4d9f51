"""Read the live rows of Delta Lake and Iceberg tables, whose files also contain deleted rows."""

import re
from importlib.util import find_spec
from pathlib import Path

import pyarrow as pa
from fsspec import AbstractFileSystem

from distmc.errors import DistmcError
from distmc.io.formats.table import write_parquet
from distmc.storage.filesystem import call_with_retry, format_uri

DELTA, ICEBERG = "Delta Lake", "Iceberg"
METADATA_SUFFIX = ".metadata.json"
_MODULES_AND_EXTRAS = {DELTA: ("deltalake", "delta"), ICEBERG: ("pyiceberg", "iceberg")}


def copy_table(fs: AbstractFileSystem, path: str, format: str, temp_dir: Path) -> tuple[Path, str]:
    """Copy the live rows of the lake table at `path` to a Parquet file in `temp_dir`.

    Returns the file's path and the table's version id.
    """
    uri, (module, extra) = format_uri(fs, path), _MODULES_AND_EXTRAS[format]
    if not find_spec(module):
        raise DistmcError(f"{uri} is in {format} format: pip install 'distmc[{extra}]'")
    try:
        batches, version = (_scan_delta if format == DELTA else _scan_iceberg)(fs, path)
        return write_parquet(batches.schema, batches, temp_dir), version
    except Exception as error:  # neither library has a base class for its errors
        raise DistmcError(f"cannot read the {format} table {uri}: {error}") from None


def _scan_delta(fs: AbstractFileSystem, path: str) -> tuple[pa.RecordBatchReader, str]:
    from deltalake import DeltaTable

    table = DeltaTable(format_uri(fs, path))
    # A single partition makes the row order deterministic.
    batches = table.scan(session_config={"datafusion.execution.target_partitions": 1})
    return pa.RecordBatchReader.from_stream(batches), f"{table.metadata().id}-{table.version()}"


def _scan_iceberg(fs: AbstractFileSystem, path: str) -> tuple[pa.RecordBatchReader, str]:
    from pyiceberg.table import StaticTable

    if not path.endswith(METADATA_SUFFIX):
        files = call_with_retry(fs, path, lambda: fs.ls(f"{path}/metadata", detail=False))
        pattern = re.compile(rf".*/v?(\d+)[^/]*{METADATA_SUFFIX}")
        versions = {match[0]: int(match[1]) for match in map(pattern.fullmatch, files) if match}
        path, *others = (file for file in versions if versions[file] == max(versions.values()))
        if others:  # concurrent commits: only the catalog records which one succeeded
            raise DistmcError(f"ambiguous table version; pass {path} or {others[0]}")
    properties = {"py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}
    table = StaticTable.from_metadata(format_uri(fs, path), properties)
    return table.scan().to_arrow_batch_reader(), table.metadata_location
