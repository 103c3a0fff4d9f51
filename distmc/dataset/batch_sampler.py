"""Splits shards into global batches that do not depend on the number of workers.

Shard s belongs to stream s mod STREAM_COUNT, and stream t to rank t mod `world_size`. A *round* is
one shard from every stream. Its rows are shuffled within each shard and interleaved across the
streams, and its global batches are consecutive slices of that order. A rank loads its own shards
one round at a time and selects its rows of each batch, so all ranks take the same number of steps,
even with uneven shards or none. A *data pass* covers every round once.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from distmc.runtime.arrow import take_records
from distmc.runtime.executor import get_thread_count, open_pool, prefetch_results

STREAM_COUNT = 64  # also the maximum number of workers
ROUND_BYTES = 128 << 20
MIN_SHARD_ROWS = 32


class Shards(Protocol):
    """Examples in indexed shards, either stored or generated on demand."""

    @property
    def sizes(self) -> Sequence[int]: ...

    @property
    def pass_count(self) -> int | None:
        """The number of data passes after which `read_shard` repeats, or None if it never does."""

    def read_shard(self, shard: int, data_pass: int) -> pa.RecordBatch: ...


def compute_shard_sizes(row_count: int, bytes_per_row: float) -> list[int]:
    """Return near-equal shard sizes that sum to `row_count` and keep a round within ROUND_BYTES."""
    round_count = int(row_count * bytes_per_row // ROUND_BYTES) + 1
    shard_count = max(1, min(round_count * STREAM_COUNT, row_count // MIN_SHARD_ROWS))
    return np.diff(np.arange(shard_count + 1) * row_count // shard_count).tolist()


class LocalBatch(NamedTuple):
    """One rank's rows of a global batch."""

    rows: pa.RecordBatch
    offset: int  # row count on lower ranks
    global_size: int  # row count on all ranks


class RoundSlice(NamedTuple):
    """The steps `start:stop` of one round in one data pass."""

    data_pass: int
    round_index: int
    start: int
    stop: int


@dataclass(frozen=True)
class DistributedBatchSampler:
    """Yields one rank's batches. Step ranges `start:stop` are counted across data passes."""

    shards: Shards
    batch_size: int
    seed: int | None  # None keeps the stored order within each shard
    rank: int = 0
    world_size: int = 1

    @cached_property
    def steps_per_pass(self) -> int:
        return sum(map(self._count_steps, range(self._round_count)))

    def count_epoch_steps(self, max_examples: int) -> int:
        return min(self.steps_per_pass, -(-max_examples // self.batch_size))

    def iterate_reads(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yield the shard index and data pass of each read by this rank in `start:stop`."""
        for span in self.iterate_round_slices(start, stop):
            yield from ((s, span.data_pass) for s in self._get_read_shards(span.round_index))

    def count_examples(self, start: int, stop: int) -> int:
        """Count the examples of all ranks in the steps `start:stop`."""
        return sum(
            min(span.stop * self.batch_size, self._count_rows(span.round_index))
            - span.start * self.batch_size
            for span in self.iterate_round_slices(start, stop)
        )

    def iterate_batches(self, start: int, stop: int) -> Iterator[LocalBatch]:
        """Yield this rank's batches for the steps `start:stop`, prefetching one round."""
        with open_pool(get_thread_count()) as pool:
            rounds = (
                pool.submit(self._split_round, span, self.submit_read(span, pool))
                for span in self.iterate_round_slices(start, stop)
            )
            for batches in prefetch_results(rounds, 1):
                yield from batches

    def submit_read(self, span: RoundSlice, pool: Executor) -> Future[pa.RecordBatch]:
        """Submit the reads of this rank's shards in the round of `span`; return the future rows.

        `pool` must be FIFO, since the concatenation task blocks on the read tasks.
        """
        shards = self._get_read_shards(span.round_index)
        reads = [pool.submit(self.shards.read_shard, shard, span.data_pass) for shard in shards]
        return pool.submit(lambda: pa.concat_batches([read.result() for read in reads]))

    def order_round(self, span: RoundSlice) -> tuple[np.ndarray, np.ndarray]:
        """Return the rank and the row index of each example in the round of `span`, in batch order.

        The row index refers to the result of `submit_read`, and is valid only for this rank's
        examples.
        """
        sizes = np.array([self.shards.sizes[s] for s in self._get_round_shards(span.round_index)])
        is_valid = np.arange(sizes.max())[:, None] < sizes
        owner = np.broadcast_to(np.arange(len(sizes)) % self.world_size, is_valid.shape)[is_valid]
        row = np.empty(is_valid.shape, np.int64)
        offset = 0
        for shard in self._get_local_shards(span.round_index):
            size = self.shards.sizes[shard]
            order = self._get_permutation(size, span.data_pass, shard + 1)
            row[:size, shard % STREAM_COUNT] = offset + order
            offset += size
        return owner, row[is_valid]

    def _split_round(self, span: RoundSlice, read: Future[pa.RecordBatch]) -> Iterator[LocalBatch]:
        (owner, row), rows = self.order_round(span), read.result()

        def get_batch(step: int) -> LocalBatch:
            batch = slice(step * self.batch_size, (step + 1) * self.batch_size)
            owners = owner[batch]
            local = take_records(rows, row[batch][owners == self.rank])
            return LocalBatch(local, int((owners < self.rank).sum()), len(owners))

        return map(get_batch, range(span.start, span.stop))

    def iterate_round_slices(self, start: int, stop: int) -> Iterator[RoundSlice]:
        first_pass = start // max(self.steps_per_pass, 1)
        step = first_pass * self.steps_per_pass
        for data_pass in count(first_pass):
            for round_index in self._get_permutation(self._round_count, data_pass, 0).tolist():
                if step >= stop:
                    return
                step_count = self._count_steps(round_index)
                if step + step_count > start:
                    bounds = max(start - step, 0), min(stop - step, step_count)
                    yield RoundSlice(data_pass, round_index, *bounds)
                step += step_count

    def _get_permutation(self, size: int, data_pass: int, salt: int) -> np.ndarray:
        if self.seed is None:
            return np.arange(size)
        return np.random.default_rng([self.seed, data_pass, salt]).permutation(size)

    @property
    def _round_count(self) -> int:
        return -(-len(self.shards.sizes) // STREAM_COUNT)

    def _get_round_shards(self, round_index: int) -> range:
        start = round_index * STREAM_COUNT
        return range(len(self.shards.sizes))[start : start + STREAM_COUNT]

    def _get_local_shards(self, round_index: int) -> range:
        return self._get_round_shards(round_index)[self.rank :: self.world_size]

    def _get_read_shards(self, round_index: int) -> range:
        """Return this rank's shards in round `round_index`, or shard 0 if it has none.

        Shard 0 then provides the schema of this rank's empty batches.
        """
        return self._get_local_shards(round_index) or range(1)

    def _count_rows(self, round_index: int) -> int:
        return sum(self.shards.sizes[shard] for shard in self._get_round_shards(round_index))

    def _count_steps(self, round_index: int) -> int:
        return -(-self._count_rows(round_index) // self.batch_size)
