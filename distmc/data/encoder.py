"""Reads, filters and splits ratings, and stores them with ids encoded as integer indices."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import ClassVar

import pyarrow as pa

from distmc.config import Config, ReadOptions
from distmc.data.encoding import EncodedRatings
from distmc.data.indexing import SplitWriter
from distmc.data.loading import SourceLoader
from distmc.data.partitions import USER, PartitionedDatabase, Partitioner, build_hash_sql, has_id
from distmc.data.splits import Splitter, filter_k_core
from distmc.errors import CorruptFileError, DistmcError
from distmc.io.column_inference import ROLES, ColumnSpec
from distmc.io.read_log import format_columns, log_ratings
from distmc.io.read_plan import FileLayout
from distmc.io.reader import ReadResult, open_reader
from distmc.io.sources import Source
from distmc.runtime.progress import Progress
from distmc.storage.directory import StorageDirectory, compute_key
from distmc.storage.exchange import Exchange, count_partitions, group_by_partition

_BY_PAIR = f"USING ({USER}, item)"
# Pairs that are in both tables of an entry are dropped from the first.
_OVERLAPS = [("valid", "train"), ("test", "train"), ("valid", "test")]
_OVERLAPS += [("test", "warm"), ("valid", "warm")]


@dataclass(frozen=True)
class WarmStartPairs:
    """The ratings in the graph of the `--from` model, which a warm-started run retains.

    Rows with `trained` set were training data of that model, so they must not be held out.
    """

    SCHEMA: ClassVar = pa.schema(
        dict.fromkeys(("user", "item"), pa.string())
        | dict.fromkeys(("rating", "time"), pa.float64())
        | {"trained": pa.bool_()}
    )

    key: str  # identifies the model's weights
    graph_key: str
    row_count: int
    iterate_pairs: Callable[[], Iterable[pa.RecordBatch]]


@dataclass(frozen=True)
class RatingsEncoder:
    """Converts `sources` to `EncodedRatings`, in the tasks of `exchange`."""

    exchange: Exchange
    sources: Mapping[str, Source]  # by split: `train`, and optionally `valid` and `test`
    config: Config
    progress: Progress
    should_split: bool  # hold out ratings from `train` if there is no `valid` source
    warm_start: WarmStartPairs | None  # added to `train`, except for the pairs in `sources`

    def encode_sources(self, root: StorageDirectory) -> EncodedRatings:
        """Read, filter, split and encode `sources`, or reuse a matching result under `root`.

        Raises `DistmcError` if a source is invalid, or has too few ratings for `config.data`.
        """
        sources, config, warm_start = self.sources, self.config, self.warm_start
        if config.data.new_users and len(sources) > 1:
            raise DistmcError("data.new_users requires an automatic split: no --valid or --test")
        fingerprints = {
            split: [*(layout.digest for layout in layouts), str(sources[split].library)]
            for split, layouts in self._layouts.items()
        }
        options = self.should_split, warm_start and warm_start.key, config.model.uses_text
        key = compute_key(fingerprints, config.data.model_dump(), config.seed, *options)
        if not warm_start and (cached := self._open_cached_ratings(root, key)):
            for split, columns in cached.columns.items():
                self.progress.log_message(format_columns(sources[split].name, **columns))
            return cached
        row_count = sum(sum(f.row_counts) for layouts in self._layouts.values() for f in layouts)
        count = count_partitions(row_count + (warm_start.row_count if warm_start else 0))
        with open_reader() if count == 1 else nullcontext() as parent:
            partitioner = Partitioner(self.exchange.fit_to_partitions(count), count, parent)
            return self._encode_partitions(PartitionedDatabase(partitioner), root, key)

    def _encode_partitions(
        self, database: PartitionedDatabase, root: StorageDirectory, key: str
    ) -> EncodedRatings:
        sources, config, warm_start = self.sources, self.config, self.warm_start
        results = self._read_sources(database)
        queries = self._drop_overlaps(database)
        train = f"SELECT *, NULL::BOOLEAN AS trained FROM ({queries['train']})"
        if warm_start:
            train, added_count = self._add_warm_start_ratings(database, queries)
            key = compute_key(key, warm_start.graph_key) if added_count else key
            if cached := self._open_cached_ratings(root, key):
                return cached
        ratings, held_out = self._split_ratings(database, train)
        for split in sources.keys() - {"train"}:
            ratings += f" UNION ALL BY NAME SELECT *, '{split}' AS split FROM ({queries[split]})"
        directory, splits = root / f"ratings-{key}", [*sources, *held_out]
        arguments = ratings, splits, held_out, config.seed, config.model.uses_text, directory
        fields = SplitWriter(database.partitioner, *arguments).write_tables(database)
        fields["columns"] = {name: result.describe_columns() for name, result in results.items()}
        fields["origin"] = {role: results["train"].files[0].get_dtype(role) for role in ROLES[:2]}
        fields["origin"]["library"] = sources["train"].library or "pyarrow"
        encoded = EncodedRatings(directory, key, held_out=held_out, **fields)
        encoded.write_manifest()
        return encoded

    @cached_property
    def _layouts(self) -> dict[str, list[FileLayout]]:
        layouts = {}
        for split, source in self.sources.items():
            is_shared = all(file.store for file in source.files)
            exchange = self.exchange if is_shared else replace(self.exchange, cluster=None)
            layouts[split] = [*exchange.map_tasks("hashing", FileLayout.from_file, source.files)]
        return layouts

    @property
    def _pair_hash(self) -> str:
        """The SQL of the column that `Splitter` requires, which is computed only once."""
        is_needed = self.should_split and "valid" not in self.sources
        return f"{build_hash_sql(self.config.seed, USER, 'item') if is_needed else 0} AS pair_hash"

    def _open_cached_ratings(self, root: StorageDirectory, key: str) -> EncodedRatings | None:
        try:
            return EncodedRatings.from_directory(root / f"ratings-{key}", self.exchange)
        except CorruptFileError as error:
            self.progress.log_message(f"{error}; reading the ratings again")
            return None

    def _read_sources(self, database: PartitionedDatabase) -> dict[str, ReadResult]:
        """Load each of `sources` into the table that is named after its split.

        The other sources are read with the columns, rating range and ids of `train` as defaults.
        """
        tables, policy = database.tables, self.config.data.strays
        spec, columns, results = self._build_column_spec(), f"*, {self._pair_hash}", {}
        if pairs := self.warm_start:
            with database.partitioner.open_reader() as reader:
                batches = pa.RecordBatchReader.from_batches(pairs.SCHEMA, pairs.iterate_pairs())
                reader.db.register("pairs", batches)
                chunks = database.partitioner.scatter_rows(reader, f"SELECT {columns} FROM pairs")
            tables["warm_start"] = group_by_partition(chunks)
            spec = replace(spec, is_id=partial(has_id, database.exchange, tables["warm_start"]))
        for split, source in self.sources.items():
            loader = SourceLoader(database.partitioner, spec, policy == "drop", columns)
            loaded = loader.load_files(source.files, self._layouts[split], self.progress)
            tables[split], results[split] = loaded
            log_ratings(source.name, results[split], policy, self.progress)
            is_id = partial(has_id, database.exchange, tables["train"])
            spec = replace(results["train"].spec, roles=ROLES, is_id=is_id)
        return results

    def _build_column_spec(self) -> ColumnSpec:
        options = self.config.data.read
        if not self.config.model.uses_text:
            return ColumnSpec(ROLES, options)
        if self.should_split or (options.text or "").isdecimal():
            return ColumnSpec((*ROLES, "text"), options)
        # A refit also trains on the validation and test files, which may have no review column.
        without_text = options.model_copy(update={"text": None})
        return ColumnSpec((*ROLES, "text"), without_text, ReadOptions(text=options.text))

    def _drop_overlaps(self, database: PartitionedDatabase) -> dict[str, str]:
        """Return a query for each of `sources`, without the pairs that would leak into it."""
        queries = {split: f"FROM {split}" for split in self.sources}
        names = {split: source.name for split, source in self.sources.items()}
        if self.warm_start:
            queries["warm"] = "FROM warm_start WHERE trained"
            names["warm"] = "the training data of --from"
        steps: list[tuple[str, str]] = []
        tables: list[str] = []
        for split, other in _OVERLAPS:
            if split in queries and other in queries:
                before = f"({queries[split]})"
                queries[split] = f"FROM {before} ANTI JOIN ({queries[other]}) {_BY_PAIR}"
                steps.append((f"--{split} {names[split]}", names[other]))
                tables += before, f"({queries[split]})"
        counts = database.count_rows(*tables) if steps else []
        for (option, other), count, kept in zip(steps, counts[::2], counts[1::2], strict=True):
            if not kept:
                raise DistmcError(f"{option}: every pair in it is in {other} too")
            if kept < count:
                self.progress.log_message(
                    f"{option}: dropped {count - kept:,} pairs also in {other}"
                )
        return queries

    def _add_warm_start_ratings(
        self, database: PartitionedDatabase, queries: Mapping[str, str]
    ) -> tuple[str, int]:
        """Return a query of `train` with the `warm_start` pairs of no source, and their count."""
        joins = " ".join(f"ANTI JOIN ({queries[split]}) {_BY_PAIR}" for split in self.sources)
        (count,) = database.count_rows(f"warm_start {joins}")
        if count and self.config.model.uses_text:
            raise DistmcError(
                f"--from: {self.sources['train'].name} lacks {count:,} ratings of that run, which "
                "does not store their reviews; this model requires them, so pass the full data"
            )
        if count:
            self.progress.log_message(f"--from: added {count:,} ratings of that run to the input")
        train = f"SELECT train.*, trained FROM train LEFT JOIN warm_start {_BY_PAIR}"
        return f"{train} UNION ALL BY NAME FROM warm_start {joins}", count

    def _split_ratings(self, database: PartitionedDatabase, train: str) -> tuple[str, list[str]]:
        """Return the filtered query `train` with a column `split`, and the held-out splits."""
        settings = self.config.data
        if settings.core > 1:
            train = filter_k_core(database, train, settings.core)
        ratings = f"SELECT *, 'train' AS split FROM ({train})"
        if not self.should_split or "valid" in self.sources:
            return ratings, []
        splitter = Splitter(database, ratings, self.config)
        has_test = settings.test and "test" not in self.sources
        held_out = splitter.hold_out_splits(["valid", "test"] if has_test else ["valid"])
        return splitter.ratings, held_out
