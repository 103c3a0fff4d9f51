"""Runs tasks over partitions, and moves rows between them through temporary files.

A task writes one file that has a block of rows for each partition, and a task of the next stage
reads its block of every file. The driver handles only the byte ranges.
"""

import math
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import psutil
import pyarrow as pa

from distmc.errors import DistmcError
from distmc.runtime.executor import Executor, get_thread_count, map_in_background
from distmc.runtime.progress import Progress
from distmc.storage.directory import StorageDirectory

PARTITION_ROWS = 1 << 20
MAX_BLOCKS = 64  # per PARTITION_ROWS rows, since each block is a request to the store
TASK_BYTES = 3 << 30  # of the machine's memory, per concurrent local task
CONCURRENT_READS = 16  # hides the latency of an object store
STALE_SECONDS = 2 * 86_400
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


class ByteRange(NamedTuple):
    file_name: str
    start: int
    stop: int


type Block = ByteRange | pa.Table


def count_partitions(row_count: int) -> int:
    """Return a partition count, whose square is the block count of a stage."""
    count = max(1, row_count / PARTITION_ROWS)
    return math.ceil(min(count, math.sqrt(MAX_BLOCKS * count)))


def group_by_partition(outputs: Iterable[Sequence[Block]]) -> list[list[Block]]:
    """Transpose results of `Exchange.write_blocks` into the blocks of each partition."""
    return [[*blocks] for blocks in zip(*outputs, strict=True)]


@dataclass(frozen=True)
class Exchange:
    """A `cluster`, or local threads if it is None, and a `directory` that all tasks can access.

    Without a `directory`, blocks stay in memory.
    """

    directory: StorageDirectory | None = None
    cluster: Executor | None = None
    progress: Progress = field(default_factory=Progress)

    def __reduce__(self) -> tuple[type, tuple]:
        return Exchange, (self.directory,)

    def fit_to_partitions(self, partition_count: int) -> "Exchange":
        """Return the exchange for `partition_count` partitions: one needs no files or cluster."""
        return self if partition_count > 1 else Exchange()

    def map_tasks[Task, Result](
        self, stage: str, function: Callable[[Task], Result], tasks: Sequence[Task]
    ) -> Iterator[Result]:
        """Yield `function(task)` for each of `tasks`, in order, with a progress bar for `stage`."""
        if len(tasks) == 1 and not self.cluster:
            yield function(tasks[0])  # in this thread, where a signal interrupts it
            return
        self.progress.update_task(stage, 0, len(tasks))
        for done_count, result in enumerate((self.cluster or _map_locally)(function, tasks), 1):
            self.progress.update_task(stage, done_count, len(tasks))
            yield result

    def run_tasks(self, stage: str, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
        """Like `map_tasks`, for tasks that are functions."""
        return [*self.map_tasks(stage, lambda task: task(), tasks)]

    def write_blocks(self, rows: pa.Table, partition_N: np.ndarray, count: int) -> list[Block]:
        """Return `count` blocks: the `rows` with each value of `partition_N`, in their order."""
        if count == 1:
            return self._write_tables([rows])
        rows = rows.combine_chunks().take(partition_N.astype(np.uint16).argsort(kind="stable"))
        offsets = [0, *np.bincount(partition_N, minlength=count).cumsum()]
        return self._write_tables([rows[start:stop] for start, stop in pairwise(offsets)])

    def write_block(self, rows: pa.Table) -> Block:
        return self._write_tables([rows])[0]

    def read_blocks(self, blocks: Iterable[Block]) -> pa.Table:
        return pa.concat_tables(self.iterate_blocks(blocks))

    def iterate_blocks(self, blocks: Iterable[Block]) -> Iterator[pa.Table]:
        if self.directory is None or self.directory.is_local:
            return map(self._read_block, blocks)
        return map_in_background(self._read_block, blocks, CONCURRENT_READS, CONCURRENT_READS)

    def remove_blocks(self, partitions: Iterable[Iterable[Block]]) -> None:
        """Remove every file that has a block of `partitions`."""
        if self.directory:
            names = {block.file_name for blocks in partitions for block in blocks}
            list(map_in_background(self.directory.remove_file, names, CONCURRENT_READS, len(names)))

    def _write_tables(self, tables: list[pa.Table]) -> list[Block]:
        if self.directory is None:
            return tables
        name, streams = uuid.uuid4().hex, [*map(_serialize_table, tables)]
        self.directory.write_bytes(name, b"".join(streams))
        offsets = accumulate(map(len, streams), initial=0)
        return [ByteRange(name, start, stop) for start, stop in pairwise(offsets)]

    def _read_block(self, block: Block) -> pa.Table:
        if self.directory is None:
            return block
        options = pa.ipc.IpcReadOptions(use_threads=False)
        return pa.ipc.open_stream(self.directory.read_range(*block), options=options).read_all()


@contextmanager
def create_staging_directory(parent: StorageDirectory) -> Iterator[StorageDirectory]:
    """Yield a new hidden directory in `parent`, and remove it on exit.

    Also removes those older than STALE_SECONDS, which a killed process left.
    """
    for name in parent.list_names():
        match = re.fullmatch(r"\.distmc-staging-(\d+)-[0-9a-f]{32}", name)
        if match and int(match[1]) < time.time() - STALE_SECONDS:
            with suppress(DistmcError):  # it may be another user's
                (parent / name).remove_recursively()
    directory = parent / f".distmc-staging-{time.time():.0f}-{uuid.uuid4().hex}"
    try:
        yield directory
    finally:
        with suppress(DistmcError):  # keep the error that caused the exit
            directory.remove_recursively()


def _map_locally[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task]
) -> Iterator[Result]:
    thread_count = min(get_thread_count(), max(1, psutil.virtual_memory().total // TASK_BYTES))
    return map_in_background(function, tasks, thread_count, 2 * thread_count)


def _serialize_table(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=_COMPRESSED) as writer:
        writer.write_table(table)
    return sink.getvalue()
