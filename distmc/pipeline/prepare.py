"""`distmc prepare`: reads, encodes and splits the input ratings, and stores their shards."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from distmc.config import Config
from distmc.data.encoder import RatingsEncoder
from distmc.data.encoding import EncodedRatings
from distmc.dataset.prepared import PreparedDataset
from distmc.distributed.cluster import connect, has_cluster, is_connected
from distmc.errors import CorruptFileError, DistmcError
from distmc.graph.store import StoredGraph, write_graph
from distmc.io.sources import Data, Source, fetch_source
from distmc.pipeline.warm_start import WarmStart
from distmc.runtime.executor import Executor, map_parallel
from distmc.runtime.progress import Progress
from distmc.runtime.signals import InterruptHandler
from distmc.storage.directory import MANIFEST, StorageDirectory, create_temporary_directory
from distmc.storage.exchange import Exchange, create_staging_directory

MAX_UNKNOWN_FRACTION = 0.9  # reject a --test file if this fraction of rows has an unknown id
MIN_CLUSTER_BYTES = 16 << 20  # smaller inputs are prepared before tasks would have started
MARKER_FILE = "marker"


@dataclass(frozen=True)
class Inputs:
    """The data sources of a run, and the model of `--from` if there is one."""

    ratings: Data
    valid: Data | None = None
    test: Data | None = None
    warm_start: WarmStart | None = None


def prepare_dataset(
    inputs: Inputs, config: Config, root: StorageDirectory, progress: Progress, split: bool = True
) -> PreparedDataset:
    """Read and encode `inputs`, store them under `root`, and return the dataset for `config`.

    If `split` is false, all inputs are training data. Raises `DistmcError` if an input is invalid.
    """
    provided = {"train": inputs.ratings, "valid": inputs.valid, "test": inputs.test}
    shared = root if has_cluster() and is_connected() else None
    with create_temporary_directory() as directory:
        sources = {
            k: fetch_source(v, directory, shared) for k, v in provided.items() if v is not None
        }
        if not split:
            files = tuple(replace(file, source=k) for k, s in sources.items() for file in s.files)
            sources = {"train": replace(sources["train"], files=files)}
        totals = accumulate(file.get_size() for source in sources.values() for file in source.files)
        is_large = shared and any(total >= MIN_CLUSTER_BYTES for total in totals)
        local = Exchange(StorageDirectory(directory), None, progress)
        with (
            _open_cluster_exchange(root, config, local)
            if is_large
            else nullcontext(local) as exchange
        ):
            previous_pairs = inputs.warm_start.pairs if inputs.warm_start else None
            encoder = RatingsEncoder(exchange, sources, config, progress, split, previous_pairs)
            ratings = encoder.encode_sources(root)
            _report_ratings(ratings, sources, progress)
            _report_late_times(_prepare_graph(ratings, exchange), progress)
    return PreparedDataset(root, ratings, config)


@contextmanager
def _open_cluster_exchange(
    root: StorageDirectory, config: Config, local: Exchange
) -> Iterator[Exchange]:
    """Yield an exchange through `root`, or `local` if `root` is read-only."""
    from distmc.distributed import nodes, ray_data

    with create_staging_directory(root) as directory:
        with suppress(DistmcError):  # read-only prepared data can still be reused
            directory.write_bytes(MARKER_FILE, b"")
        if directory.has_entry(MARKER_FILE):
            nodes.require_shared_directory(directory, MARKER_FILE, "--out and --shards")
            executor = ray_data.RayDataExecutor(config.recovery, local.progress)
            yield Exchange(directory, executor, local.progress)
        else:
            yield local


def _prepare_graph(ratings: EncodedRatings, exchange: Exchange) -> StoredGraph:
    """Return the stored graph of `ratings`; build it if it is missing or corrupt."""
    with suppress(CorruptFileError):
        (graph := StoredGraph.from_ratings(ratings)).verify_files(exchange)
        return graph
    return write_graph(ratings, exchange)


def _report_ratings(
    ratings: EncodedRatings, sources: Mapping[str, Source], progress: Progress
) -> None:
    """Log the sizes and the fraction of unknown ids of each split.

    Rejects a test file above `MAX_UNKNOWN_FRACTION`: its metrics would measure the bias fallback.
    """
    sizes = ", ".join(f"{size:,} {name}" for name, size in ratings.sizes.items())
    progress.log_message(
        f"Ratings: {sizes}; {ratings.users:,} users, {ratings.items:,} items, "
        f"{len(ratings.scale)} levels from {ratings.scale.low:g} to {ratings.scale.high:g}"
    )
    for split, fractions in ratings.compute_unknown_fractions().items():
        template = "{user:.1%} of the rows have an unknown user, and {item:.1%} an unknown item"
        summary = template.format_map(fractions)
        if split == "test" and split in sources and fractions["either"] >= MAX_UNKNOWN_FRACTION:
            role = max(("user", "item"), key=fractions.__getitem__)
            raise DistmcError(
                f"--{split} {sources[split].name}: {summary}, so it cannot evaluate the model; "
                f"check its columns, and that its ids are formatted like the training {role} "
                f"{ratings.get_ids(role)[0].as_py()!r}"
            )
        progress.log_message(f"In {split}, {summary}")


def _report_late_times(graph: StoredGraph, progress: Progress) -> None:
    if graph.late_count:
        progress.log_message(
            f"{graph.late_count:,} training ratings have outlier timestamps, after "
            f"{np.datetime64(int(graph.clock[-1]), 's')}; they are kept, but recommendations are "
            "made as of that time"
        )


def prepare_and_store(
    inputs: Inputs, config: Config, root: StorageDirectory, progress: Progress
) -> list[StorageDirectory]:
    """Store all shards of `inputs` under `root`; return a directory per `config.members` entry."""
    with InterruptHandler(), connect() if has_cluster() else nullcontext():
        data = prepare_dataset(inputs, config, root, progress)
        executor: Executor = map_parallel
        if has_cluster():
            from distmc.distributed import nodes, ray_executor

            nodes.require_shared_directory(data.ratings.directory, MANIFEST, "--out and --shards")
            executor = ray_executor.RayExecutor(config.recovery, progress)
        datasets = map(data.with_config, config.members.values())
        return [dataset.store_shards(progress, executor, all_shards=True) for dataset in datasets]
