"""Shards that are generated on demand: rated pairs, and the subgraphs sampled around them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa

from distmc.dataset.batch_sampler import compute_shard_sizes
from distmc.runtime.arrow import to_record_batch
from distmc.storage.parts import MultipartTable

ESTIMATE_ROWS = 256
PAIR_BYTES = 128  # memory per pair while its round is batched
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)


class SubgraphSampler(Protocol):
    def extract_subgraphs(
        self, pairs: pa.RecordBatch, pass_index: int = 0, training: bool = False
    ) -> pa.RecordBatch:
        """Return one subgraph row per row of `pairs`, independent of the other pairs."""


@dataclass
class PairShards:
    """Shards of consecutive rows of `pairs`."""

    pairs: pa.Table | MultipartTable
    bytes_per_row: float = PAIR_BYTES
    pass_count: int = 1

    def __post_init__(self) -> None:
        self.sizes = compute_shard_sizes(len(self.pairs), self.bytes_per_row)
        self._offsets = np.cumsum([0, *self.sizes])

    def read_shard(self, shard: int, data_pass: int) -> pa.RecordBatch:
        return to_record_batch(self.pairs.slice(self._offsets[shard], self.sizes[shard]))


@dataclass(kw_only=True)
class SampledShards(PairShards):
    """Samples subgraphs on read, cycling through `pass_count` passes as stored shards do."""

    get_sampler: Callable[[], SubgraphSampler]  # fetches the graph, so it is called on demand
    training: bool

    def read_shard(self, shard: int, data_pass: int) -> pa.RecordBatch:
        pairs, sampler = super().read_shard(shard, data_pass), self.get_sampler()
        return sampler.extract_subgraphs(pairs, data_pass % self.pass_count, self.training)


class Footprint(NamedTuple):
    """The mean size of a subgraph, in bytes."""

    in_memory: float
    stored: float

    @classmethod
    def from_sampler(cls, sampler: SubgraphSampler, shuffled_pairs: pa.Table) -> Self:
        """Estimate the mean subgraph size from the first ESTIMATE_ROWS of `shuffled_pairs`."""
        sample = sampler.extract_subgraphs(to_record_batch(shuffled_pairs.slice(0, ESTIMATE_ROWS)))
        return cls(sample.nbytes / len(sample), len(serialize_shard(sample)) / len(sample))


def serialize_shard(subgraphs: pa.RecordBatch) -> memoryview:
    """Encode `subgraphs` as a zstd-compressed Arrow IPC file."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, subgraphs.schema, options=_COMPRESSED) as writer:
        writer.write_batch(subgraphs)
    return memoryview(sink.getvalue())
