"""Inline functions that look up the edges of a CSR row by neighbor or by timestamp."""

import numpy as np

from distmc.graph.csr import Adjacency
from distmc.runtime.intrinsics import select_branchless
from distmc.runtime.jit import jitable_inline
from distmc.runtime.simd import prefetch_range

MAX_PREFETCHED_RATINGS = 1024


@jitable_inline
def find_lower_bound(values: np.ndarray, low: int, high: int, value: float) -> int:
    """Return the first index in `low:high` at which the sorted `values` are at least `value`.

    Returns `high` if there is none.
    """
    length = high - low
    while length > 1:
        half = length >> 1
        low = select_branchless(values[np.uint64(low + half - 1)] < value, low + half, low)
        length -= half
    return low + (length > 0 and values[np.uint64(low)] < value)


@jitable_inline
def find_edge(rows: Adjacency, node: int, neighbor: int) -> int:
    """Return the index of the edge from `node` to `neighbor`, or -1 if there is none."""
    end = rows.indptr[node + 1]
    edge = find_lower_bound(rows.neighbours, rows.indptr[node], end, neighbor)
    return edge if edge < end and rows.neighbours[edge] == neighbor else -1


@jitable_inline
def prefetch_row(rows: Adjacency, node: int) -> None:
    start = rows.indptr[node]
    end = min(rows.indptr[node + 1], start + MAX_PREFETCHED_RATINGS)
    prefetch_range(rows.neighbours, start, end)
    prefetch_range(rows.levels, start, end)


@jitable_inline
def get_edge_by_rank(rows: Adjacency, start: int, rank: int) -> np.uint64:
    """Return the index of the `rank`th earliest edge in the row that begins at `start`."""
    return np.uint64(start + (rows.order[np.uint64(start + rank)] if len(rows.order) else rank))


@jitable_inline
def count_edges_before(rows: Adjacency, node: int, time: float) -> int:
    """Count the ratings of `node` before `time`, or all of them if the graph has no timestamps."""
    start = rows.indptr[np.uint64(node)]
    degree = rows.indptr[np.uint64(node + 1)] - start
    if len(rows.times) == 0 or time == np.inf or degree == 0:
        return degree
    if rows.times[get_edge_by_rank(rows, start, degree - 1)] < time:
        return degree
    low, length = 0, degree
    while length > 1:
        half = length >> 1
        low = select_branchless(
            rows.times[get_edge_by_rank(rows, start, low + half - 1)] < time, low + half, low
        )
        length -= half
    return low


@jitable_inline
def is_edge_before(rows: Adjacency, edge: int, time: float) -> bool:
    """Return whether `count_edges_before` includes `edge`, which is -1 for none."""
    return edge >= 0 and (len(rows.times) == 0 or rows.times[edge] < time)


@jitable_inline
def count_visible_edges(rows: Adjacency, node: int, hidden_edge: int, cutoff: float) -> int:
    """Count the ratings of `node` before `cutoff`, excluding `hidden_edge` (-1 for none)."""
    return count_edges_before(rows, node, cutoff) - is_edge_before(rows, hidden_edge, cutoff)
