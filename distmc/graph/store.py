"""The stored training graph: compressed ranges of CSR rows, which tasks build independently."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from distmc.data.encoding import FORMAT_VERSIONS, EncodedRatings
from distmc.graph import build, tables
from distmc.graph.assembly import GraphLayout
from distmc.graph.build import NODE_TYPES
from distmc.graph.csr import Adjacency, Graph
from distmc.graph.timeline import count_by_hour, drop_late_outliers, merge_hours
from distmc.runtime.arrow import get_column
from distmc.runtime.executor import map_in_background
from distmc.storage.directory import MANIFEST, StorageDirectory, compute_key
from distmc.storage.exchange import Block, Exchange, count_partitions, group_by_partition
from distmc.storage.parts import Part, verify_parts, write_part

ARTIFACT_TYPE = "distmc-graph"
SAMPLE_ROWS = 1 << 17  # of the shuffled ratings, to balance the ranges by edge count
DECODER_THREADS = 4


@dataclass(frozen=True)
class StoredGraph:
    """The graph of the split `train` of `ratings`. Only `load_graph` reads the edges."""

    ratings: EncodedRatings
    manifest: dict[str, Any]

    @classmethod
    def from_ratings(cls, ratings: EncodedRatings) -> Self:
        """Open the graph of `ratings`. Raises `CorruptFileError` if it has no valid manifest."""
        directory = _get_directory(ratings)
        if (manifest := directory.read_manifest(ARTIFACT_TYPE, versions=FORMAT_VERSIONS)) is None:
            raise directory.create_corruption_error(MANIFEST)
        return cls(ratings, manifest)

    @cached_property
    def clock(self) -> np.ndarray:
        return get_column(self._map_table("clock"), "time")

    @property
    def late_count(self) -> int:
        """The number of ratings whose timestamps are outliers after the end of `clock`."""
        return self.manifest.get("late_count", 0)

    @cached_property
    def max_degree(self) -> int:
        adjacencies = () if "max_degree" in self.manifest else self.load_graph().adjacencies
        return self.manifest.get("max_degree") or max(rows.degrees.max() for rows in adjacencies)

    def verify_files(self, exchange: Exchange) -> None:
        """Raise `CorruptFileError` if a file is missing or does not match its checksum."""
        for name in self.manifest["checksums"]:
            self._map_table(name)
        parts = [Part(*part) for role in NODE_TYPES for part in self.manifest.get(role, ())]
        verify_parts(
            _get_directory(self.ratings), parts, exchange.fit_to_partitions(len(parts) // 2)
        )

    def load_graph(self) -> Graph:
        """Return the graph; raise `CorruptFileError` if a file is missing or invalid."""
        ratings, directory = self.ratings, _get_directory(self.ratings)
        if "bounds" not in self.manifest:  # format 5 has one uncompressed table per field
            mapped = {name: self._map_table(name) for name in Graph._fields}
            return tables.from_tables(mapped, ratings.scale, directory)
        sizes = (ratings.users, ratings.items), ratings.sizes["train"], len(self.clock) > 0
        key = compute_key(ratings.key, self.manifest)
        graph = GraphLayout(*sizes).assemble_graph(self._iterate_rows, self.clock, key)
        return tables.validate_graph(graph, ratings.scale, directory)

    def _map_table(self, name: str) -> pa.Table:
        checksum = self.manifest["checksums"][name]
        return _get_directory(self.ratings).map_table(f"{name}.arrow", checksum)

    def _iterate_rows(self, role: str) -> Iterator[Adjacency]:
        def read_rows(task: tuple[list, tuple[int, int]]) -> Adjacency:
            entry, (start, stop) = task
            edges = Part(*entry).read_table(_get_directory(self.ratings))
            node_E, *columns = (get_column(edges, name) for name in edges.column_names)
            columns += [] if len(self.clock) else [np.empty(0), np.empty(0, np.int32)]
            return Adjacency(build.compute_indptr(node_E - start, stop - start), *columns)

        tasks = zip(self.manifest[role], pairwise(self.manifest["bounds"][role]), strict=True)
        return map_in_background(read_rows, tasks, DECODER_THREADS, DECODER_THREADS - 2)


def write_graph(ratings: EncodedRatings, exchange: Exchange) -> StoredGraph:
    """Build and store the graph of `ratings`, in the tasks of `exchange`."""
    row_count, directory = ratings.sizes["train"], _get_directory(ratings)
    count = count_partitions(row_count)
    exchange, sample = (
        exchange.fit_to_partitions(count),
        ratings.get_rows("train").slice(0, SAMPLE_ROWS),
    )
    bounds = {}
    for role, node_count in zip(NODE_TYPES, (ratings.users, ratings.items), strict=True):
        starts = np.sort(get_column(sample, role))[np.arange(count) * len(sample) // count]
        bounds[role] = sorted({0, *starts[1:].tolist(), node_count})
    spans = [*pairwise(n * row_count // count for n in range(count + 1))]
    scatter = partial(_scatter_edges, ratings, exchange, bounds)
    outputs, extremes = zip(*exchange.map_tasks("partitioning", scatter, spans), strict=True)
    ranges = [
        _RowRange(role, index, range(*nodes))
        for role in NODE_TYPES
        for index, nodes in enumerate(pairwise(bounds[role]))
    ]
    tasks = [*zip(ranges, blocks := group_by_partition(outputs), strict=True)]
    write_rows = partial(_write_rows, directory, exchange, len(set().union(*extremes)) > 1)
    fields: dict[str, Any] = {role: [] for role in NODE_TYPES} | {"bounds": bounds, "max_degree": 0}
    hours = count_by_hour(np.empty(0))
    results = exchange.map_tasks("building", write_rows, tasks)
    for rows, (part, max_degree, part_hours) in zip(ranges, results, strict=True):
        fields[rows.role].append(part)
        fields["max_degree"] = max(fields["max_degree"], max_degree)
        hours = merge_hours([hours, part_hours])
    exchange.remove_blocks(blocks)
    clock = drop_late_outliers(*hours)
    fields["late_count"] = int(hours[1][len(clock) :].sum())
    fields["checksums"] = {"clock": directory.write_table("clock.arrow", pa.table({"time": clock}))}
    directory.write_manifest(ARTIFACT_TYPE, fields, version=FORMAT_VERSIONS[-1])
    return StoredGraph(ratings, fields)


class _RowRange(NamedTuple):
    role: str
    part_index: int
    nodes: range


def _get_directory(ratings: EncodedRatings) -> StorageDirectory:
    return ratings.directory / "graph"


def _scatter_edges(
    ratings: EncodedRatings, exchange: Exchange, bounds: dict[str, list[int]], span: tuple[int, int]
) -> tuple[list[Block], set[float]]:
    """Return a block of edges for each row range, and the time range of the ratings in `span`."""
    rows, blocks = ratings.get_rows("train").slice(span[0], span[1] - span[0]), []
    for role, starts in bounds.items():
        range_E = np.searchsorted(starts, get_column(rows, role), "right") - 1
        edges = build.select_edges(rows, role, ratings.scale)
        blocks += exchange.write_blocks(edges, range_E, len(starts) - 1)
    return blocks, build.get_time_extremes(rows)


def _write_rows(
    directory: StorageDirectory,
    exchange: Exchange,
    has_timestamps: bool,
    task: tuple[_RowRange, list[Block]],
) -> tuple[Part, int, tuple[np.ndarray, np.ndarray]]:
    """Write a range of rows. Returns its part, its maximum degree and its ratings per hour."""
    (role, index, nodes), blocks = task
    rows = build.build_adjacency(exchange.read_blocks(blocks), nodes, has_timestamps)
    node_E = np.arange(nodes.start, nodes.stop, dtype=np.int32).repeat(rows.degrees)
    columns = {name: getattr(rows, name) for name in rows._fields[1 : 5 if has_timestamps else 3]}
    part = write_part(directory, f"by_{role}", index, pa.table({"node": node_E} | columns))
    times = rows.times if role == "user" else rows.times[:0]  # count each rating once
    return part, int(rows.degrees.max()), count_by_hour(times)
