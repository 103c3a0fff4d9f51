"""Adds ratings to a graph without modifying the original."""

import numpy as np

from distmc.graph.csr import Adjacency, Graph, make_readonly
from distmc.graph.timeline import count_by_hour
from distmc.runtime.arrow import pack_pairs
from distmc.runtime.jit import jitable_inline, kernel

# The timeline advances only if the new ratings reach this fraction of the graph's edges, or this
# ratio of its mean rating rate. Otherwise one session would increase all other ratings' ages.
MIN_NEW_FRACTION, MIN_RATE_RATIO = 0.01, 0.25


def add_ratings(
    graph: Graph,
    node_counts: tuple[int, int],
    user_N: np.ndarray,
    item_N: np.ndarray,
    level_N: np.ndarray,
    time_N: np.ndarray,
) -> Graph:
    """Return `graph` with the given ratings added, and `node_counts` users and items.

    The pairs of `user_N` and `item_N` must be distinct; each replaces any existing rating of that
    pair. NaN in `time_N` is a missing timestamp.
    """
    has_times = len(graph.clock) > 0
    time_N, adjacencies = np.where(np.isnan(time_N), -np.inf, time_N), []
    for rows, node_count, node_N, neighbor_N in zip(
        graph.adjacencies, node_counts, (user_N, item_N), (item_N, user_N), strict=True
    ):
        order = np.argsort(pack_pairs(node_N, neighbor_N))
        edges = (node_N[order], neighbor_N[order], level_N[order], time_N[order])
        adjacencies.append(merge_rows(rows, node_count, has_times, edges))
    timeline = _extend_timeline(graph, time_N) if has_times else graph.clock
    return Graph(adjacencies[0], adjacencies[1], timeline)


def merge_rows(
    old: Adjacency, node_count: int, has_times: bool, edges: tuple[np.ndarray, ...]
) -> Adjacency:
    """Merge `edges`, as `(node, neighbor, level, time)` sorted by node and neighbor, into `old`."""
    return Adjacency(*map(make_readonly, _merge_rows(old, node_count, has_times, edges)))


def _extend_timeline(graph: Graph, time_N: np.ndarray) -> np.ndarray:
    timeline, edge_count = graph.clock, len(graph.by_user.levels)
    later = np.sort(time_N[time_N > timeline[-1]])
    expected = edge_count * (later - timeline[-1]) / max(timeline[-1] - timeline[0], 1)
    counts = np.arange(1, len(later) + 1)
    min_counts = np.minimum(MIN_RATE_RATIO * expected, MIN_NEW_FRACTION * edge_count)
    end = later[counts >= min_counts].max(initial=timeline[-1])
    return make_readonly(count_by_hour(np.concatenate([timeline, time_N[time_N <= end]]))[0])


@kernel
def _merge_rows(
    old: Adjacency, node_count: int, has_times: bool, edges: tuple[np.ndarray, ...]
) -> tuple[np.ndarray, ...]:
    node_N, neighbor_N, level_N, time_N = edges
    capacity, last = len(old.levels) + len(node_N), len(old.indptr) - 1
    indptr = np.zeros(node_count + 1, np.int64)
    neighbors, levels = np.empty(capacity, np.int32), np.empty(capacity, np.uint8)
    times, order = np.empty(capacity * has_times), np.empty(capacity * has_times, np.int32)
    n = write = 0
    for node in range(node_count):
        read, end = old.indptr[min(node, last)], old.indptr[min(node + 1, last)]
        is_modified = n < len(node_N) and node_N[n] == node
        while n < len(node_N) and node_N[n] == node:
            if read < end and old.neighbours[read] < neighbor_N[n]:
                neighbors[write], levels[write] = old.neighbours[read], old.levels[read]
                if has_times:
                    times[write] = old.times[read]
                read += 1
            else:
                neighbors[write], levels[write] = neighbor_N[n], level_N[n]
                if has_times:
                    times[write] = time_N[n]
                read, n = read + (read < end and old.neighbours[read] == neighbor_N[n]), n + 1
            write += 1
        _copy_values(neighbors[write:], old.neighbours[read:end])
        _copy_values(levels[write:], old.levels[read:end])
        if has_times:
            _copy_values(times[write:], old.times[read:end])
            _copy_values(order[write:], old.order[read:end])
        indptr[node + 1] = write = write + end - read
        if has_times and is_modified:
            for k, offset in enumerate(np.argsort(times[indptr[node] : write], kind="mergesort")):
                order[indptr[node] + k] = offset
    return indptr, neighbors[:write], levels[:write], times[:write], order[:write]


@jitable_inline
def _copy_values(output: np.ndarray, values: np.ndarray) -> None:
    for k in range(len(values)):
        output[k] = values[k]
