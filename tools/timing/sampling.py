"""Training subgraphs per second of the default sampler, excluding serialization."""

from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from distmc.config import load_config
from distmc.dataset.prepared import create_sampler
from distmc.pipeline.prepare import Inputs, prepare_dataset
from distmc.runtime.arrow import to_record_batch
from distmc.runtime.executor import get_thread_count, map_parallel
from distmc.runtime.progress import Progress
from distmc.storage.directory import StorageDirectory
from timing.harness import (
    Benchmark,
    create_temp_directory,
    measure_min_seconds,
    print_heading,
    print_row,
)

SHARD_PAIRS = 750
SHARDS_PER_CORE = 24
MAX_WARMUP_SHARDS = 128


def run_benchmark(bench: Benchmark) -> None:
    columns = (
        "One core, new sampler",
        "One core, warm cache",
        f"All cores ({get_thread_count()}), warm",
    )
    print_heading("The default sampler, subgraphs a second", "Split", *columns)
    for name in ("office", "ml-100k", "ml-1m"):
        print_row(f"`{name}`", *(f"{rate:,.0f}" for rate in _measure_rates(bench.get_split(name))))


def _measure_rates(split: Path) -> tuple[float, float, float]:
    config = load_config("mccl", {})
    with create_temp_directory() as root:
        inputs = Inputs(split / "train.csv", split / "valid.csv")
        data = prepare_dataset(inputs, config, StorageDirectory(root), Progress())
        pairs, shard_number = data.get_pairs("train"), 0
        warmup_sampler, sampler = (
            create_sampler(config, data.graph, data.ratings.scale, data.graph.extent)
            for _ in range(2)
        )
        assert warmup_sampler is not None and sampler is not None

        def get_shard(number: int) -> tuple[pa.RecordBatch, int]:
            pass_index, index = divmod(number, len(pairs) // SHARD_PAIRS)
            return to_record_batch(pairs.slice(index * SHARD_PAIRS, SHARD_PAIRS)), pass_index

        def sample_shard(shard: tuple[pa.RecordBatch, int]) -> int:
            return len(sampler.extract_subgraphs(*shard, training=True))

        def measure_rate(map_shards: Callable, shard_count: int) -> float:
            """Time shards that the sampler has not yet sampled in their pass."""
            nonlocal shard_number
            shards = [get_shard(shard_number + n) for n in range(shard_count)]
            shard_number += shard_count
            sizes = map_shards(sample_shard, shards)
            return shard_count * SHARD_PAIRS / measure_min_seconds(lambda: sum(sizes), 1)

        warmup_sampler.extract_subgraphs(*get_shard(0), training=True)
        cold_rate = measure_rate(map, SHARDS_PER_CORE)
        measure_rate(map_parallel, min(MAX_WARMUP_SHARDS, len(pairs) // (4 * SHARD_PAIRS)))
        warm_rate = measure_rate(map, SHARDS_PER_CORE)
        return (
            cold_rate,
            warm_rate,
            measure_rate(map_parallel, SHARDS_PER_CORE * get_thread_count()),
        )
