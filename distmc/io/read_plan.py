"""Divides a source into units that tasks read independently, and merges their results.

The reader infers some rules from all rows of a source, such as the order of day and month.
`merge_results` therefore accepts units only if reading them together would give the same rows.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distmc.io.formats.archives import is_compressed
from distmc.io.formats.table import write_parquet
from distmc.io.limits import MAX_LEVELS
from distmc.io.outliers import find_rating_range
from distmc.io.reader import ReadResult
from distmc.io.sources import File
from distmc.io.table_loader import has_ratings_name

# These estimate the row count of a file that does not store it.
TEXT_BYTES_PER_ROW, COMPRESSED_BYTES_PER_ROW = 16, 6


class FileLayout(NamedTuple):
    digest: str
    row_counts: list[int]  # of each Parquet row group, or an estimate for the whole file

    @classmethod
    def from_file(cls, file: File) -> "FileLayout":
        return cls(file.compute_digest(), file.read_stream(_count_rows))


class FileSlice(NamedTuple):
    file: File
    row_groups: list[int] | None = None  # None for the whole file

    def fetch_file(self, temp_dir: Path) -> File:
        """Return a local file with the rows of this slice."""
        if self.row_groups is None:
            return self.file.download_file(temp_dir)
        path = self.file.read_stream(partial(self._copy_row_groups, temp_dir))
        return replace(self.file, path=path, store=None)

    def _copy_row_groups(self, temp_dir: Path, stream: IO[bytes]) -> Path:
        source = pq.ParquetFile(stream, coerce_int96_timestamp_unit="us")  # nanoseconds end in 2262
        batches = source.iter_batches(row_groups=self.row_groups, use_threads=False)
        return write_parquet(source.schema_arrow, batches, temp_dir)


Unit = list[FileSlice]


def plan_units(files: Sequence[File], layouts: Sequence[FileLayout], count: int) -> list[Unit]:
    """Divide `files` into at most `count` units of consecutive files and row groups."""
    by_name = {(file.source, has_ratings_name(file.name)) for file in files}
    if len(by_name) > len({file.source for file in files}):  # some files may have to be skipped
        return [[*map(FileSlice, files)]]
    groups = [(n, k) for n, layout in enumerate(layouts) for k in range(len(layout.row_counts))]
    sizes = np.array([layouts[n].row_counts[k] for n, k in groups])
    unit_indices = (sizes.cumsum() - (sizes + 1) // 2) * count // (sizes.sum() + 1)

    def iterate_slices(selected: np.ndarray) -> Iterator[FileSlice]:
        for n, members in groupby((groups[i] for i in selected), key=lambda group: group[0]):
            row_groups = [k for _, k in members]
            is_whole = len(row_groups) == len(layouts[n].row_counts)
            yield FileSlice(files[n], None if is_whole else row_groups)

    units = np.split(np.arange(len(groups)), np.flatnonzero(np.diff(unit_indices)) + 1)
    return [[*iterate_slices(unit)] for unit in units]


def merge_results(results: Sequence[ReadResult]) -> ReadResult | None:
    """Merge the `results` of the separable units of a source.

    Duplicates across units remain. Returns None if the source must be read as one unit.
    """
    loaded = [file for result in results for file in result.files]
    if not (
        len({repr((file.table.names, file.indices)) for file in loaded}) == 1
        and len({(f.table.name, f.conversions) for f in loaded})
        == len({f.table.name for f in loaded})
    ):
        return None
    values, counts = np.concatenate([result.histogram for result in results], axis=1)
    values, inverse = np.unique(values, return_inverse=True)
    has_outliers = find_rating_range(values, np.bincount(inverse, counts)) != (*values[[0, -1]],)
    if has_outliers or (len(values) > MAX_LEVELS and loaded[0].table.names is None):
        return None
    bounds = [bound for result in results for bound in result.spec.rating_range or ()]
    are_counters = {r.spec.has_counter_time for r in results if r.has_times} == {True}
    spec = results[0].spec
    return ReadResult(
        loaded,
        replace(spec, rating_range=(min(bounds), max(bounds)), has_counter_time=are_counters),
        [warning for result in results for warning in result.warnings],
        rating_count=sum(result.rating_count for result in results),
        duplicate_count=sum(result.duplicate_count for result in results),
        incomplete_count=sum(result.incomplete_count for result in results),
        has_alternative_ids=results[0].has_alternative_ids,
    )


def _count_rows(stream: IO[bytes]) -> list[int]:
    if (head := stream.read(16)).startswith(b"PAR1"):
        with suppress(pa.ArrowException, OSError):  # the reader reports a corrupt file
            metadata = pq.read_metadata(stream)
            return [metadata.row_group(k).num_rows for k in range(metadata.num_row_groups)] or [0]
    row_bytes = COMPRESSED_BYTES_PER_ROW if is_compressed(head) else TEXT_BYTES_PER_ROW
    return [stream.seek(0, os.SEEK_END) // row_bytes]
