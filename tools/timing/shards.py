"""Single-thread rate of sampling, serializing and writing subgraphs, against SciPy's sampling."""

from pathlib import Path

import numpy as np

from distmc.config import load_config
from distmc.dataset.shard_store import open_shards
from distmc.pipeline.prepare import Inputs, prepare_dataset
from distmc.runtime.progress import Progress
from distmc.sampling.subgraph_format import decode_edges
from distmc.storage.directory import StorageDirectory
from timing.harness import (
    ROUND_COUNT,
    Benchmark,
    create_temp_directory,
    measure_min_seconds,
    print_heading,
    print_row,
)


def run_benchmark(bench: Benchmark) -> None:
    columns = ("Plain, per s", "distmc, per s", "Ratio", "Bytes an edge")
    print_heading("Shards, on one core", "Split", *columns)
    for name in ("office", "ml-100k", "ml-1m"):
        reference = bench.get_reference_rates(name)["extracted_per_s"]
        rate, size = max(_time_shard_writing(bench.get_split(name)) for _ in range(ROUND_COUNT))
        rates = f"{reference:,.0f}", f"{rate:,.0f}", f"{rate / reference:.1f}"
        print_row(f"`{name}`", *rates, f"{size:.2f}")


def _time_shard_writing(split: Path) -> tuple[float, float]:
    """Return the subgraphs written per second, and the bytes per edge."""
    config = load_config("mccl-paper", {"training.epochs": 1, "training.epoch_examples": 50_000})
    with create_temp_directory() as root:
        inputs = Inputs(split / "train.csv", split / "valid.csv")
        data = prepare_dataset(inputs, config, StorageDirectory(root), Progress())
        data.get_shards("train")  # builds the graph
        seconds = measure_min_seconds(lambda: data.store_shards(Progress(), map), 1)
        size = sum(path.stat().st_size for path in root.glob("subgraphs-*/*/*"))
        subgraph_count = edge_count = 0
        for shards in open_shards(data.shard_directory).values():
            for shard in np.flatnonzero(shards.checksums[0]):
                rows = shards.read_shard(shard, 0)
                offsets = np.zeros(len(rows), np.int64)
                subgraph_count += len(rows)
                edge_count += len(decode_edges(rows, offsets, offsets).level_E)
    return subgraph_count / seconds, size / edge_count
