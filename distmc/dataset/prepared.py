"""A prepared dataset: encoded ratings, the graph of their training split, and its shards."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter

import pyarrow as pa
import pyarrow.compute as pc
from rich.filesize import decimal

from distmc.config import Config
from distmc.data.encoding import EncodedRatings
from distmc.data.rating_scale import RatingScale
from distmc.dataset import shard_store
from distmc.dataset.batch_sampler import DistributedBatchSampler, Shards
from distmc.dataset.history_masking import UserShards
from distmc.dataset.shard_store import ShardId, open_shards, scan_shards
from distmc.dataset.shards import Footprint, PairShards, SampledShards, SubgraphSampler
from distmc.errors import CorruptFileError
from distmc.features.node_statistics import MAX_SCAN
from distmc.graph.csr import Extent, Graph
from distmc.graph.store import StoredGraph, write_graph
from distmc.runtime.executor import Executor, map_parallel
from distmc.runtime.progress import Progress
from distmc.sampling.featurized import FeatureSubgraphSampler
from distmc.sampling.uniform import UniformSubgraphSampler
from distmc.storage.directory import StorageDirectory, compute_key, create_temporary_directory
from distmc.storage.exchange import Exchange
from distmc.storage.parts import MultipartTable


def create_sampler(
    config: Config, graph: Graph, scale: RatingScale, extent: Extent
) -> SubgraphSampler | None:
    """Return the subgraph sampler of `config.model`, or None if its input is not subgraphs."""
    if config.model.input_type == "described subgraphs":
        return FeatureSubgraphSampler(graph, scale, config.sampling, config.seed, extent)
    if config.model.input_type == "subgraphs":
        max_neighbors = config.sampling.neighbours
        return UniformSubgraphSampler(graph, len(scale), max_neighbors, config.seed, extent)
    return None


@dataclass(frozen=True)
class PreparedDataset:
    """Encoded ratings with their training graph and shards.

    Only URIs and settings are pickled; each process memory-maps the files itself.
    """

    root: StorageDirectory
    ratings: EncodedRatings
    config: Config
    write_through: frozenset[ShardId] = frozenset()  # shards to store when they are first read
    _loaded_graph: list[Graph] = field(default_factory=list, compare=False)  # shared by copies

    def __reduce__(self) -> tuple[type, tuple]:
        return PreparedDataset, (self.root, self.ratings, self.config)

    @property
    def stored_graph(self) -> StoredGraph:
        with suppress(CorruptFileError):
            return StoredGraph.from_ratings(self.ratings)
        return self._rebuild_graph()

    @property
    def graph(self) -> Graph:
        """The training graph, which is fetched on first use."""
        if not self._loaded_graph:
            try:
                self._loaded_graph.append(self.stored_graph.load_graph())
            except CorruptFileError:
                self._loaded_graph.append(self._rebuild_graph().load_graph())
        return self._loaded_graph[0]

    def _rebuild_graph(self) -> StoredGraph:
        with create_temporary_directory() as directory:
            return write_graph(self.ratings, Exchange(StorageDirectory(directory)))

    def with_config(self, config: Config) -> "PreparedDataset":
        return replace(self, config=config, write_through=frozenset())

    @property
    def key(self) -> str:
        """A hash of the ratings and of every setting that affects the trained model."""
        return compute_key(self.config.get_result_settings(), self.ratings.key)

    @property
    def has_subgraphs(self) -> bool:
        return "subgraphs" in self.config.model.input_type

    @property
    def shard_directory(self) -> StorageDirectory:
        return self.root / f"subgraphs-{compute_key(self._shard_provenance)}"

    def get_pairs(self, split: str, known: bool = True) -> pa.Table | MultipartTable:
        """Return the ratings of `split` whose user and item both have training ratings.

        With `known=False`, return the other ratings of `split`.
        """
        if split == "train" and known:
            return self.ratings.get_rows(split)
        rows = self.ratings.get_table(split)
        user, item = pc.field("user"), pc.field("item")
        is_known = (user >= 0) & (user < self.ratings.users)
        is_known &= (item >= 0) & (item < self.ratings.items)
        return rows.filter(is_known if known else ~is_known)

    def get_shards(self, split: str) -> Shards:
        """Return the examples of `split` in the model's input format, from storage if possible."""
        if self.config.model.input_type == "histories" and split == "train":
            return UserShards(self.ratings.users)
        if not self.has_subgraphs:
            return PairShards(self._get_scorable_pairs(split))
        directory = self.shard_directory
        if self.write_through:
            shards = scan_shards(directory, split, self._shards_by_split[split])
            return replace(shards, write_through=self.write_through)
        if stored := open_shards(directory):
            return replace(stored[split], source=lambda: self._shards_by_split[split])
        return self._shards_by_split[split]

    def count_training_examples(self) -> int:
        """Return the number of examples in one data pass, without sampling any."""
        if self.has_subgraphs:
            return self.ratings.sizes["train"]
        return sum(self.get_shards("train").sizes)

    def store_shards(
        self, progress: Progress, executor: Executor = map_parallel, all_shards: bool = False
    ) -> StorageDirectory:
        """Write the shards that training will read, within `sampling.budget_gib`.

        With `all_shards`, write every shard if all fit in the budget. Returns the directory that
        training reads.
        """
        if self.has_subgraphs and len(self.ratings.parts) > 1:
            # Fill the cached property in a task: sampling takes memory that grows with the graph.
            (vars(self)["_subgraph_footprint"],) = executor(
                attrgetter("_subgraph_footprint"), [self]
            )
        if (planned := self._plan_shards(progress, all_shards)) is None:
            return self.ratings.directory
        self._write_shards(planned, executor, progress)
        return self.shard_directory

    @contextmanager
    def store_during_training(self, progress: Progress) -> Iterator["PreparedDataset"]:
        """Like `store_shards`, but yield a dataset that writes each shard when it is first read.

        The remaining shards and the manifest are written on exit.
        """
        planned = self._plan_shards(progress, all_shards=False) or []
        data = replace(self, write_through=frozenset(planned))
        yield data if planned else self
        data._write_shards(planned, map_parallel, Progress())

    def _plan_shards(self, progress: Progress, all_shards: bool) -> list[ShardId] | None:
        """Return the shards to write: [] if all are stored, or None to sample on the fly."""
        if not self.has_subgraphs:
            return None
        if self.config.training.minutes and not all_shards:
            progress.log_message("Sampling on the fly, so that training.minutes includes it")
            return None
        splits, budget = self._shards_by_split, self.config.sampling.budget_gib
        choices = [self._list_shards(splits)] if all_shards else []
        choices.append(self._list_training_shards() + self._list_shards(splits.keys() - {"train"}))
        stored = open_shards(self.shard_directory)
        for requested in choices:
            if stored and all(stored[split].checksums[p][n] for split, p, n in requested):
                progress.log_message(f"Reusing the shards in {self.shard_directory}")
                return []
            count = sum(map(self._count_rows, requested))
            size = round(count * self._subgraph_footprint.stored)
            plan = f"{count:,} subgraphs, about {decimal(size)}"
            if size <= budget * 2**30:
                progress.log_message(f"Writing {plan}, to {self.shard_directory}")
                return requested
        progress.log_message(f"Sampling on the fly: {plan}, exceed sampling.budget_gib={budget:g}")
        return None

    def _write_shards(self, shards: list[ShardId], executor: Executor, progress: Progress) -> None:
        """Write those of `shards` that are not yet stored, then the manifest."""
        if not shards:
            return
        directory, splits = self.shard_directory, self._shards_by_split
        stored = {name: scan_shards(directory, name, source) for name, source in splits.items()}
        missing = [s for s in shards if not stored[s.split].checksums[s.pass_index][s.shard_index]]
        if stored_count := len(shards) - len(missing):
            progress.log_message(f"Resuming from {stored_count:,} of {len(shards):,} shards")
        done, total = 0, sum(map(self._count_rows, missing))
        progress.update_task("sampling", done, total)
        for shard, checksum in zip(missing, executor(self._write_shard, missing), strict=True):
            stored[shard.split].checksums[shard.pass_index][shard.shard_index] = checksum
            done += self._count_rows(shard)
            progress.update_task("sampling", done, total)
        shard_store.write_shard_manifest(directory, self._shard_provenance, stored.values())

    def _count_rows(self, shard: ShardId) -> int:
        return self._shards_by_split[shard.split].sizes[shard.shard_index]

    def _list_shards(self, splits: Iterable[str]) -> list[ShardId]:
        return [
            ShardId(split, pass_index, shard_index)
            for split in sorted(splits)
            for pass_index in range(self._shards_by_split[split].pass_count)
            for shard_index in range(len(self._shards_by_split[split].sizes))
        ]

    def _list_training_shards(self) -> list[ShardId]:
        shards, settings = self._shards_by_split["train"], self.config.training
        sampler = DistributedBatchSampler(shards, settings.batch_size, self.config.seed)
        steps = min(
            shards.pass_count * sampler.steps_per_pass,
            settings.epochs * sampler.count_epoch_steps(settings.epoch_examples),
        )
        return [ShardId("train", p, index) for index, p in sampler.iterate_reads(0, steps)]

    def _write_shard(self, shard: ShardId) -> str:
        source = self._shards_by_split[shard.split]
        subgraphs = source.read_shard(shard.shard_index, shard.pass_index)
        return shard_store.write_shard(self.shard_directory, shard, subgraphs)

    @cached_property
    def _shard_provenance(self) -> dict:
        config, ratings = self.config, self.ratings
        source = {"ratings": ratings.key, "levels": ratings.scale.levels, "seed": config.seed}
        settings = config.sampling.model_dump(exclude={"budget_gib"})
        # Version 0.1.0 sampled rows over MAX_SCAN by lowest index; only such graphs get a new key.
        is_featurized = config.model.input_type == "described subgraphs"
        if is_featurized and self.stored_graph.max_degree > MAX_SCAN:
            source["long rows"] = "hashed"
        return source | {"rows": config.model.input_type} | settings

    def _get_scorable_pairs(self, split: str) -> pa.Table:
        is_probabilistic = self.config.model.probabilistic
        return self.ratings.get_rows(split) if is_probabilistic else self.get_pairs(split)

    @cached_property
    def _subgraph_sampler(self) -> SubgraphSampler:
        sampler = create_sampler(self.config, self.graph, self.ratings.scale, self.graph.extent)
        assert sampler is not None
        return sampler

    @cached_property
    def _subgraph_footprint(self) -> Footprint:
        return Footprint.from_sampler(self._subgraph_sampler, self.get_pairs("train"))

    @cached_property
    def _shards_by_split(self) -> dict[str, SampledShards]:
        splits = (split for split in ("train", "valid", "test") if split in self.ratings.sizes)
        return {split: self._create_shards(split) for split in splits}

    def _create_shards(self, split: str) -> SampledShards:
        settings, pairs = self.config.sampling, self._get_scorable_pairs(split)
        training, get_sampler = split == "train", lambda: self._subgraph_sampler
        pass_count = min(settings.passes, -(-settings.enough // len(pairs))) if training else 1
        size = self._subgraph_footprint.in_memory
        return SampledShards(pairs, size, pass_count, get_sampler=get_sampler, training=training)
