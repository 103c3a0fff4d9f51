"""Replaces the ids of partitioned ratings with integer indices, and stores the shuffled splits."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from duckdb import DuckDBPyRelation

from distmc.data.encoding import UNKNOWN
from distmc.data.partitions import (
    BATCH_ROWS,
    USER,
    PartitionedDatabase,
    Partitioner,
    Partitions,
    build_hash_sql,
)
from distmc.data.rating_scale import RatingScale
from distmc.data.review_keywords import extract_keywords
from distmc.io.column_inference import ROLES
from distmc.io.reader import Reader
from distmc.runtime.arrow import get_column
from distmc.storage.directory import StorageDirectory
from distmc.storage.exchange import Block, group_by_partition
from distmc.storage.parts import Part, write_part


class _IdIndex(NamedTuple):
    trained_count: int
    checksum: str  # of the stored id table
    partitions: Partitions  # of `id, idx`


@dataclass(frozen=True)
class SplitWriter:
    """Writes the query `ratings`, which has the columns ROLES and `split`, to `directory`."""

    partitioner: Partitioner
    ratings: str
    splits: list[str]  # `train` first
    held_out: list[str]  # the splits other than `train` whose ids get indices
    seed: int
    uses_text: bool
    directory: StorageDirectory

    def write_tables(self, database: PartitionedDatabase) -> dict[str, Any]:
        """Write the id, split and keyword tables; return the fields of their `EncodedRatings`."""
        exchange, count = database.exchange, self.partitioner.count
        summaries = group_by_partition(database.map_partitions("indexing", self._summarize_rows))
        users, items, scale = exchange.run_tasks(
            "indexing",
            [
                partial(self._write_ids, "user", summaries[0]),
                partial(self._write_ids, "item", summaries[1]),
                partial(self._build_scale, summaries[2]),
            ],
        )
        exchange.remove_blocks(summaries)
        scale.require_levels()
        fields = {"scale": scale, "users": users.trained_count, "items": items.trained_count}
        checksums = {"users": users.checksum, "items": items.checksum}
        database.tables["users"] = users.partitions
        database.add_replicated_table("items", *items.partitions)
        if self.uses_text:
            reviews = [*database.map_partitions("encoding", self._encode_reviews)]
            (checksums["keywords"],) = exchange.map_tasks(
                "keywords", self._write_keywords, [reviews]
            )
        blocks = group_by_partition(database.map_partitions("encoding", self._encode_rows))
        for name in [*database.tables]:
            database.remove_table(name)
        tasks = [partial(self._write_train_part, k, blocks[k]) for k in range(count)]
        tasks += [
            partial(self._write_split, *task)
            for task in zip(self.splits[1:], blocks[count:], strict=True)
        ]
        files = exchange.run_tasks("shuffling", tasks)
        exchange.remove_blocks(blocks)
        sizes = {"train": sum(part.row_count for part in files[:count])}
        for split, file in zip(self.splits[1:], files[count:], strict=True):
            sizes[split], checksums[split] = file.row_count, file.checksum
        return fields | {"sizes": sizes, "checksums": checksums, "parts": files[:count]}

    def _summarize_rows(self, reader: Reader) -> list[Block]:
        """Return a partition's distinct users, distinct items and histogram of training ratings."""
        indexed = f"({self.ratings}) WHERE split IN {['train', *self.held_out]}"
        ids = "SELECT {} AS id, bool_or(split = 'train') AS trained FROM {} GROUP BY id".format
        ratings = f"SELECT rating, count(*) AS count FROM {indexed} AND split = 'train' GROUP BY 1"
        queries = ids(USER, indexed), ids("item", indexed), ratings
        tables = (reader.db.sql(query).to_arrow_table() for query in queries)
        return [*map(self.partitioner.exchange.write_block, tables)]

    def _build_scale(self, histograms: list[Block]) -> RatingScale:
        with self.partitioner.stream_blocks(histograms) as reader:
            return RatingScale.from_histogram(*reader.count_ratings("blocks", "sum(count)"))

    def _write_ids(self, role: str, summaries: list[Block]) -> _IdIndex:
        with self.partitioner.stream_blocks(summaries) as reader:
            reader.db.execute("""CREATE TABLE ids AS SELECT id, bool_or(trained) AS is_trained
                FROM blocks GROUP BY id ORDER BY is_trained DESC, id""")
            checksum = self._write_relation(f"{role}s", reader.db.sql("SELECT id FROM ids"))
            partitioner = self.partitioner if role == "user" else replace(self.partitioner, count=1)
            chunks = partitioner.scatter_rows(reader, "SELECT id, rowid::INT AS idx FROM ids", "id")
            trained_count = reader.count_rows("ids WHERE is_trained")
        return _IdIndex(trained_count, checksum, group_by_partition(chunks))

    def _build_encoding_sql(self, columns: str) -> str:
        return f"""SELECT coalesce(users.idx, {UNKNOWN}) AS "user",
                coalesce(items.idx, {UNKNOWN}) AS item, {columns}
            FROM ({self.ratings}) AS raw
            LEFT JOIN users ON raw."user" = users.id LEFT JOIN items ON raw.item = items.id"""

    def _encode_rows(self, reader: Reader) -> list[Block]:
        """Return a block for each range of the training split's shuffle key, and for each split."""
        count, key = self.partitioner.count, build_hash_sql(self.seed, "raw.item", f"raw.{USER}")
        columns = f"rating, time, {key} AS key, list_position({self.splits}, split) - 1 AS split"
        rows = reader.db.sql(self._build_encoding_sql(columns)).to_arrow_table()
        split_N, range_N = get_column(rows, "split"), (get_column(rows, "key") >> 32) * count >> 32
        block_N = np.where(split_N == 0, range_N.astype(np.int32), count - 1 + split_N)
        block_count = count + len(self.splits) - 1
        return self.partitioner.exchange.write_blocks(rows.drop("split"), block_N, block_count)

    def _write_train_part(self, index: int, blocks: list[Block]) -> Part:
        rows = self.partitioner.exchange.read_blocks(blocks).combine_chunks()
        shuffled = rows.select(ROLES).take(get_column(rows, "key").argsort())
        return write_part(self.directory, "train", index, shuffled)

    def _write_split(self, split: str, blocks: list[Block]) -> Part:
        with self.partitioner.stream_blocks(blocks) as reader:
            (row_count,) = reader.fetch_row("CREATE TABLE encoded AS FROM blocks")
            shuffled = reader.db.sql("SELECT * EXCLUDE (key) FROM encoded ORDER BY key")
            return Part(f"{split}.arrow", self._write_relation(split, shuffled), row_count)

    def _encode_reviews(self, reader: Reader) -> Block:
        query = f"{self._build_encoding_sql('text')} WHERE split = 'train' AND text IS NOT NULL"
        return self.partitioner.exchange.write_block(reader.db.sql(query).to_arrow_table())

    def _write_keywords(self, blocks: list[Block]) -> str:
        with self.partitioner.stream_blocks(blocks) as reader:
            reader.db.execute("CREATE TABLE reviews AS FROM blocks")
            return self._write_relation("keywords", extract_keywords(reader))

    def _write_relation(self, name: str, rows: DuckDBPyRelation) -> str:
        return self.directory.write_table(f"{name}.arrow", rows.to_arrow_reader(BATCH_ROWS))
