"""Concatenates ranges of CSR rows into one buffer, holding only one range in memory at a time."""

import io
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, pairwise
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from distmc.data.rating_scale import RatingScale
from distmc.graph.build import NODE_TYPES, select_edges, sort_edges
from distmc.graph.csr import Adjacency, Graph, make_readonly
from distmc.graph.timeline import count_by_hour, drop_late_outliers, merge_hours
from distmc.graph.update import merge_rows
from distmc.runtime.arrow import get_column
from distmc.storage.directory import create_temporary_directory
from distmc.storage.filesystem import wrap_write_errors
from distmc.storage.mmap import map_file, release_pages
from distmc.storage.node_cache import get_node_cache

RANGE_EDGES = 1 << 21
MAX_IN_MEMORY_BYTES = 128 << 20
_DTYPES = tuple(map(np.dtype, (np.int64, np.int32, np.uint8, np.float64, np.int32)))

RowSource = Callable[[str], Iterable[Adjacency]]  # the consecutive row ranges of a role


class GraphLayout(NamedTuple):
    """The arrays of both adjacencies, stored consecutively."""

    node_counts: tuple[int, int]
    edge_count: int
    has_timestamps: bool

    def assemble_graph(self, rows: RowSource, clock: np.ndarray, key: str | None = None) -> Graph:
        """Return the graph of `rows`. A large graph is a memory-mapped file.

        The processes of a node share the file of a `key`, and call `rows` only if there is none.
        """

        def write_file(path: Path) -> None:
            with wrap_write_errors(path.parent), path.open("wb") as file:
                self._write_rows(file, rows)

        if self._offsets[-1] <= MAX_IN_MEMORY_BYTES:
            self._write_rows(memory := io.BytesIO(), rows)
            content = memory.getbuffer().toreadonly()
        elif key:
            content = get_node_cache().map_generated_file(key, write_file)
        else:
            with create_temporary_directory() as directory:
                write_file(directory / "graph")
                content = map_file(directory / "graph")
        shapes = zip(2 * _DTYPES, self._lengths, self._offsets, strict=False)
        arrays = [np.frombuffer(content, *shape) for shape in shapes]
        return Graph(Adjacency(*arrays[:5]), Adjacency(*arrays[5:]), make_readonly(clock))

    @property
    def _lengths(self) -> list[int]:
        edges = [self.edge_count] * 2 + [self.edge_count * self.has_timestamps] * 2
        return [length for count in self.node_counts for length in (count + 1, *edges)]

    @property
    def _offsets(self) -> list[int]:
        sizes = (n * dtype.itemsize for n, dtype in zip(self._lengths, 2 * _DTYPES, strict=True))
        return [*accumulate((size + -size % 64 for size in sizes), initial=0)]

    def _write_rows(self, file: IO[bytes], source: RowSource) -> None:
        file.seek(self._offsets[-1])
        file.write(b"\0")  # the gaps read as zeros, which includes the first entry of `indptr`
        for role, cursors in zip(NODE_TYPES, (self._offsets[:5], self._offsets[5:10]), strict=True):
            cursors[0], edge_count = cursors[0] + _DTYPES[0].itemsize, 0
            for rows in source(role):
                for k, array in enumerate((rows.indptr[1:] + edge_count, *rows[1:])):
                    file.seek(cursors[k])
                    cursors[k] += file.write(array.data)
                edge_count += rows.indptr[-1]


def iterate_node_ranges(rows: Adjacency) -> Iterator[range]:
    """Yield node ranges of about RANGE_EDGES edges, and release the mapped pages after each."""
    starts = rows.indptr.searchsorted(np.arange(RANGE_EDGES, rows.indptr[-1], RANGE_EDGES))
    for start, stop in pairwise(sorted({0, *starts.tolist(), rows.node_count})):
        yield range(start, stop)
        if len(starts):
            release_pages()


def extend_graph(
    graph: Graph, ratings: pa.Table, node_counts: tuple[int, int], scale: RatingScale
) -> Graph:
    """Return the graph that has the ratings of `graph` and the other, encoded `ratings`."""
    has_timestamps = len(graph.clock) > 0

    def iterate_rows(role: str) -> Iterator[Adjacency]:
        old, node_count = graph.adjacencies[index := NODE_TYPES.index(role)], node_counts[index]
        node_E, *edges = sort_edges(select_edges(ratings, role, scale), 0)
        for nodes in iterate_node_ranges(old):
            stop = node_count if nodes.stop == old.node_count else nodes.stop
            added = slice(*node_E.searchsorted([nodes.start, stop]))
            columns = node_E[added] - nodes.start, *(column[added] for column in edges)
            yield merge_rows(old.slice_rows(nodes), stop - nodes.start, has_timestamps, columns)

    times = (graph.by_user.slice_rows(nodes).times for nodes in iterate_node_ranges(graph.by_user))
    added_hours = count_by_hour(get_column(ratings, "time") if has_timestamps else np.empty(0))
    clock = drop_late_outliers(*merge_hours([*map(count_by_hour, times), added_hours]))
    edge_count = len(graph.by_user.levels) + len(ratings)
    return GraphLayout(node_counts, edge_count, has_timestamps).assemble_graph(iterate_rows, clock)
