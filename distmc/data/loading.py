"""Reads a source, in parallel where possible, into partitions without duplicate pairs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from distmc.data.partitions import Partitioner, Partitions
from distmc.errors import DistmcError, ResourceError
from distmc.io.column_inference import ColumnSpec
from distmc.io.duplicates import drop_duplicates, iterate_repeated_hashes
from distmc.io.read_plan import FileLayout, FileSlice, Unit, merge_results, plan_units
from distmc.io.reader import ReadResult
from distmc.io.sources import File
from distmc.runtime.progress import Progress
from distmc.storage.exchange import Block, count_partitions, group_by_partition

UnitOutput = tuple[list[list[Block]], ReadResult]  # the blocks of each chunk, and the result


@dataclass(frozen=True)
class SourceLoader:
    partitioner: Partitioner
    spec: ColumnSpec
    drop_outliers: bool
    columns: str  # the SQL of the columns to keep

    def load_files(
        self, files: Sequence[File], layouts: Sequence[FileLayout], progress: Progress
    ) -> tuple[Partitions, ReadResult]:
        """Return the latest rating of each pair in `files`, and how they were read.

        Both are independent of the number of partitions, and so is any `DistmcError`.
        """
        exchange = self.partitioner.exchange
        if exchange.cluster and (directory := exchange.directory):
            files = [file.upload_file(directory) for file in files]
        unit_count = count_partitions(sum(sum(layout.row_counts) for layout in layouts))
        if len(units := plan_units(files, layouts, unit_count)) > 1:
            if loaded := self._load_units(units):
                return loaded
            progress.log_message(
                "Reading again in one task: the parts of the input are not independent"
            )
        all_files = [*map(FileSlice, files)]
        ((chunks, result),) = exchange.map_tasks("reading", self._read_unit, [all_files])
        partitions = group_by_partition(chunks)
        return self._compact_blocks(partitions)[0] if len(chunks) > 1 else partitions, result

    def _load_units(self, units: list[Unit]) -> tuple[Partitions, ReadResult] | None:
        """Read `units` independently. Returns None if they must be read as one unit."""
        exchange, chunks, results = self.partitioner.exchange, [], []
        for output in exchange.map_tasks("reading", partial(self._try_unit, len(units)), units):
            if output is None:
                break
            chunks += output[0]
            results.append(output[1])
        partitions = group_by_partition(chunks)
        if len(results) == len(units) and (result := merge_results(results)):
            partitions, count = self._compact_blocks(partitions)
            result = replace(
                result,
                rating_count=result.rating_count - count,
                duplicate_count=result.duplicate_count + count,
            )
            if not (result.has_many_duplicates and result.has_alternative_ids):
                return partitions, result
        exchange.remove_blocks(partitions)
        return None

    def _try_unit(self, task_count: int, unit: Unit) -> UnitOutput | None:
        """Return None for an invalid unit, whose error and row number depend on the other units."""
        try:
            chunks, result = self._read_unit(unit, task_count)
        except ResourceError:
            raise
        except (DistmcError, pa.ArrowException, OSError):
            return None
        return (chunks, result) if result.is_separable else None

    def _read_unit(self, unit: Unit, task_count: int = 1) -> UnitOutput:
        with self.partitioner.open_reader(task_count) as reader:
            files = [part.fetch_file(reader.directory) for part in unit]
            result = reader.read_ratings("ratings", files, self.spec, self.drop_outliers)
            chunks = self.partitioner.scatter_rows(reader, f"SELECT {self.columns} FROM ratings")
        loaded = [replace(file, table=file.table.drop_rows()) for file in result.files]
        spec = replace(result.spec, is_id=ColumnSpec.is_id)
        return chunks, replace(result, files=loaded, spec=spec)

    def _compact_blocks(self, partitions: Partitions) -> tuple[Partitions, int]:
        """Rewrite each partition as one block without duplicates; also return their count."""
        exchange = self.partitioner.exchange
        outputs = exchange.map_tasks("deduplicating", self._rewrite_partition, partitions)
        blocks, counts = zip(*outputs, strict=True)
        exchange.remove_blocks(partitions)
        return [[block] for block in blocks], sum(counts)

    def _rewrite_partition(self, blocks: list[Block]) -> tuple[Block, int]:
        exchange, count = self.partitioner.exchange, 0
        with self.partitioner.open_reader(self.partitioner.count) as reader:
            reader.db.register("blocks", rows := exchange.read_blocks(blocks).combine_chunks())
            if [*iterate_repeated_hashes(reader.db, "blocks", len(rows))]:
                reader.db.execute("CREATE TABLE ratings AS FROM blocks")
                count = drop_duplicates(reader.db, "ratings", len(rows))
                rows = reader.db.sql("FROM ratings").to_arrow_table()
        return exchange.write_block(rows), count
