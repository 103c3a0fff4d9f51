"""The graph as of a request's cutoff: the latest ratings of its nodes, and their ages."""

from typing import NamedTuple

import numpy as np

from distmc.graph import lookup
from distmc.graph.csr import Adjacency, Graph
from distmc.graph.lookup import count_edges_before, get_edge_by_rank
from distmc.graph.timeline import HOUR
from distmc.runtime.jit import jitable, jitable_inline

UNKNOWN_AGE = 1e12  # the age of a rating without a timestamp
UNROLL = 4  # the unroll factor of loops over `LatestRatings`, which has this much padding


class Snapshot(NamedTuple):
    """The graph restricted to ratings before `cutoff`, with ages measured from `now`."""

    by_user: Adjacency
    by_item: Adjacency
    values: np.ndarray  # z-score of each rating level
    cutoff: float
    now: float


class LatestRatings(NamedTuple):
    """Buffers for a node's latest ratings, in chronological order."""

    neighbors: np.ndarray
    levels: np.ndarray
    ages: np.ndarray  # all UNKNOWN_AGE in a graph without timestamps


@jitable_inline
def create_snapshot(graph: Graph, values: np.ndarray, cutoff: float) -> Snapshot:
    """Return `graph` as of `cutoff`. The snapshot's `now` is NaN if no timestamp precedes `cutoff`.

    `now` is the end of the visible data, so that trends do not decay to zero for a late request.
    """
    hour_count = lookup.find_lower_bound(graph.clock, 0, len(graph.clock), cutoff)
    now = min(cutoff, graph.clock[hour_count - 1] + HOUR) if hour_count else np.nan
    return Snapshot(graph.by_user, graph.by_item, values, cutoff, now)


@jitable
def allocate_ratings(size: int) -> LatestRatings:
    size += UNROLL
    ages = np.full(size, UNKNOWN_AGE)
    return LatestRatings(np.zeros(size, np.uint32), np.zeros(size, np.uint8), ages)


@jitable_inline
def compute_age(times: np.ndarray, edge: int, now: float) -> float:
    """Return the age of `edge`, clamped to 0: added ratings may postdate the timeline."""
    return max(0.0, now - times[edge]) if len(times) and times[edge] > -np.inf else UNKNOWN_AGE


@jitable_inline
def list_latest_ratings(
    graph: Snapshot, rows: Adjacency, node: int, hidden_edge: int, output: LatestRatings
) -> tuple[int, int]:
    """Write the latest ratings of `node` before `graph.cutoff` to `output`, except `hidden_edge`.

    Returns the number written, and the number of such ratings that `node` has.
    """
    first, rank = rows.indptr[node], count_edges_before(rows, node, graph.cutoff)
    degree = rank - lookup.is_edge_before(rows, hidden_edge, graph.cutoff)
    count = min(degree, len(output.ages) - UNROLL)
    if hidden_edge < 0 and len(rows.times) == 0:  # a contiguous copy
        start = np.uint64(first + rank - count)
        for r in range(np.uint64(count)):
            output.neighbors[r] = rows.neighbours[start + r]
            output.levels[r] = rows.levels[start + r]
        return count, degree
    for index in range(count - 1, -1, -1):
        rank -= 1
        if np.int64(get_edge_by_rank(rows, first, rank)) == hidden_edge:
            rank -= 1
        slot, edge = np.uint64(index), get_edge_by_rank(rows, first, rank)
        output.neighbors[slot], output.levels[slot] = rows.neighbours[edge], rows.levels[edge]
        output.ages[slot] = compute_age(rows.times, edge, graph.now)
    return count, degree
