"""A table stored as compressed Parquet parts, which tasks write independently."""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distmc.storage.directory import StorageDirectory
from distmc.storage.exchange import Exchange

ROW_GROUP_SIZE = 1 << 15


class Part(NamedTuple):
    """A manifest entry."""

    name: str
    checksum: str
    row_count: int

    def map_bytes(self, directory: StorageDirectory) -> pa.Buffer:
        """Map the part's file. Raises `CorruptFileError` if it is missing or invalid."""
        return directory.map_bytes(self.name, self.checksum)

    def read_table(self, directory: StorageDirectory) -> pa.Table:
        return pq.ParquetFile(self.map_bytes(directory)).read(use_threads=False)


def write_part(directory: StorageDirectory, name: str, index: int, rows: pa.Table) -> Part:
    """Write the numeric `rows` as part `index` of the table `name`."""
    sink = pa.BufferOutputStream()
    # Grouping the bytes of equal significance exposes the constant ones to the compressor.
    options = {"compression": "zstd", "column_encoding": "BYTE_STREAM_SPLIT"}
    pq.write_table(rows, sink, ROW_GROUP_SIZE, use_dictionary=False, **options)
    content = memoryview(sink.getvalue())
    file = directory.write_checksummed_file(f"{name}/part-{index:05d}", "parquet", content)
    return Part(file.name, file.checksum, len(rows))


def verify_parts(directory: StorageDirectory, parts: Sequence[Part], exchange: Exchange) -> None:
    """Raise `CorruptFileError` if one of `parts` is missing or does not match its checksum."""

    def verify_part(part: Part) -> None:
        directory.read_bytes(part.name, part.checksum)

    list(exchange.map_tasks("verifying", verify_part, parts))


class MultipartTable:
    """The concatenation of `parts`. Like a `pa.Table`, it has a length and can be sliced."""

    def __init__(self, directory: StorageDirectory, parts: Sequence[Part]) -> None:
        self._directory, self._parts = directory, parts
        self._map_part = cache(lambda part: part.map_bytes(directory))
        self.offsets = np.cumsum([0, *(part.row_count for part in parts)])

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def slice(self, offset: int, length: int) -> pa.Table:
        """Return 1 to `length` rows from `offset`, fetching only the parts that have them."""
        if len(self._parts) == 1:
            return self._single_part.slice(offset, length)
        tables, stop = [], offset + length
        overlaps = np.minimum(self.offsets[1:], stop) > np.maximum(self.offsets[:-1], offset)
        for index in np.flatnonzero(overlaps):
            part, start = self._parts[int(index)], self.offsets[index]
            rows = range(max(offset - start, 0), min(stop - start, part.row_count))
            groups = range(rows[0] // ROW_GROUP_SIZE, rows[-1] // ROW_GROUP_SIZE + 1)
            table = pq.ParquetFile(self._map_part(part)).read_row_groups(groups, use_threads=False)
            tables.append(table.slice(rows[0] % ROW_GROUP_SIZE, len(rows)))
        return pa.concat_tables(tables)

    @cached_property
    def _single_part(self) -> pa.Table:
        return self._parts[0].read_table(self._directory)
