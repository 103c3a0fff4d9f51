"""SQL over tables of ratings that are partitioned by user."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distmc.io.reader import Reader, open_reader
from distmc.runtime.arrow import get_column
from distmc.storage.exchange import Block, Exchange

BATCH_ROWS = 1 << 16
CHUNK_BYTES = 256 << 20  # more than a typical read task yields, and below Arrow's string limit
USER = '"user"'  # a reserved word in SQL

Partitions = list[list[Block]]


def build_hash_sql(seed: int, *columns: str) -> str:
    """Return SQL for a 64-bit hash of `seed` and `columns`, which is independent of row order."""
    text = f"concat('{seed}', chr(31), {', chr(31), '.join(columns)})"
    return f"(md5_number({text}) >> 64)::UBIGINT"  # `md5_number_lower`, three times as fast


@dataclass(frozen=True)
class Partitioner:
    """Assigns rows to `count` partitions, so that all rows of a user are in the same one."""

    exchange: Exchange
    count: int
    parent: Reader | None = None  # shared by the tasks, if they run in this process

    def open_reader(self, task_count: int = 1) -> AbstractContextManager[Reader]:
        return self.parent.open_child() if self.parent else open_reader(task_count)

    @contextmanager
    def stream_blocks(self, blocks: Iterable[Block]) -> Iterator[Reader]:
        """Yield a reader with the table `blocks`, which one query can scan out of core."""
        first = next(tables := self.exchange.iterate_blocks(blocks))
        batches = (batch for table in chain([first], tables) for batch in table.to_batches())
        with self.open_reader() as reader:
            reader.db.register("blocks", pa.RecordBatchReader.from_batches(first.schema, batches))
            yield reader

    def scatter_rows(self, reader: Reader, query: str, user: str = USER) -> list[list[Block]]:
        """Write the result of `query` in chunks; return each chunk's block for each partition."""
        partition = f"(hash({user}) % {self.count})::INT AS partition"
        batches = reader.db.sql(f"SELECT *, {partition} FROM ({query})").to_arrow_reader(BATCH_ROWS)
        chunks, pending, size = [], [], 0
        for batch in batches:
            pending.append(batch)
            if (size := size + batch.nbytes) >= CHUNK_BYTES:
                chunks.append(self._write_chunk(pa.Table.from_batches(pending)))
                pending, size = [], 0
        return [*chunks, self._write_chunk(pa.Table.from_batches(pending, batches.schema))]

    def _write_chunk(self, rows: pa.Table) -> list[Block]:
        partition_N = get_column(rows, "partition")
        return self.exchange.write_blocks(rows.drop_columns("partition"), partition_N, self.count)


@dataclass(frozen=True)
class PartitionedDatabase:
    """Runs a query or function on each partition of `tables`, in a DuckDB database of its own."""

    partitioner: Partitioner
    tables: dict[str, Partitions] = field(default_factory=dict)

    @property
    def exchange(self) -> Exchange:
        return self.partitioner.exchange

    def add_replicated_table(self, name: str, blocks: list[Block]) -> None:
        self.tables[name] = [blocks] * self.partitioner.count

    def remove_table(self, name: str) -> None:
        self.exchange.remove_blocks(self.tables.pop(name))

    def map_partitions[Result](
        self, stage: str, function: Callable[[Reader], Result]
    ) -> Iterator[Result]:
        """Yield `function(reader)` for each partition, whose tables are registered in `reader`."""
        count = self.partitioner.count
        tasks = [{name: table[p] for name, table in self.tables.items()} for p in range(count)]
        run_task = partial(_call_with_tables, self.partitioner, function)
        return self.exchange.map_tasks(stage, run_task, tasks)

    def run_query(self, stage: str, query: str) -> Iterator[pa.Table]:
        return self.map_partitions(stage, lambda reader: reader.db.sql(query).to_arrow_table())

    def count_rows(self, *tables: str) -> list[int]:
        """Return the row count of each of `tables`, which are FROM clauses."""
        counts = self.map_partitions("counting", lambda reader: [*map(reader.count_rows, tables)])
        return np.sum([*counts], axis=0).tolist()

    def find_lowest_keys(self, query: str, count: int) -> pa.Table:
        """Return the `count` lowest rows of `query`, which has the columns `priority, tie`."""
        results = self.run_query("splitting", f"FROM ({query}) ORDER BY ALL LIMIT {count}")
        lowest = next(results)
        for result in results:
            merged = pa.concat_tables([lowest, result])
            order = np.lexsort([get_column(merged, name) for name in ("tie", "priority")])
            lowest = merged.take(order[:count])
        return lowest


def has_id(exchange: Exchange, partitions: Partitions, raw_id: str) -> bool:
    """Return whether `raw_id` is a user or an item in `partitions`."""
    tables = exchange.iterate_blocks(block for blocks in partitions for block in blocks)
    return any(pc.index(t[role], raw_id).as_py() >= 0 for t in tables for role in ("user", "item"))


def _call_with_tables[Result](
    partitioner: Partitioner,
    function: Callable[[Reader], Result],
    tables: Mapping[str, list[Block]],
) -> Result:
    with partitioner.open_reader(partitioner.count) as reader:
        for name, blocks in tables.items():
            reader.db.register(name, partitioner.exchange.read_blocks(blocks))
        return function(reader)
