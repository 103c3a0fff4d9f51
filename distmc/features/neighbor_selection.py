"""Selects a target's neighbors: by distance in time, at random, and by score."""

import numpy as np

from distmc.features.targets import Target
from distmc.graph.lookup import count_edges_before, get_edge_by_rank
from distmc.runtime.jit import jitable_inline
from distmc.runtime.random import draw_uniform_float

MAX_NEAREST = 48  # ratings nearest in time, over which the time-decayed residuals are averaged


@jitable_inline
def list_nearest_edges(target: Target, edges: np.ndarray) -> int:
    """Write the visible edges of `target` nearest to `target.time` to `edges`; return the count.

    At most MAX_NEAREST edges are written, in order of distance.
    """
    rows, time, count = target.table.rows, target.time, 0
    if len(rows.times) == 0 or np.isnan(time):
        return 0
    start, end = rows.indptr[target.node], count_edges_before(rows, target.node, target.cutoff)
    after = min(count_edges_before(rows, target.node, time), end)
    before = after - 1
    while count < MAX_NEAREST and end > 0:
        earlier = get_edge_by_rank(rows, start, max(before, 0))
        later = get_edge_by_rank(rows, start, min(after, end - 1))
        backward = time - rows.times[earlier] if before >= 0 else np.inf
        forward = rows.times[later] - time if after < end else np.inf
        if min(backward, forward) == np.inf:
            break
        edges[count] = earlier if backward <= forward else later
        before, after = before - (backward <= forward), after + (backward > forward)
        count += edges[count] != target.hidden_edge
    return count


@jitable_inline
def draw_pool(target: Target, nearest: np.ndarray, pool: np.ndarray) -> int:
    """Fill `pool` with `nearest`, then other random visible edges of `target`; return the size."""
    edges, count = target.buffers.edge_V[: target.visible_count], len(nearest)
    for k in range(count):
        pool[k] = nearest[k]
    for k in range(len(edges)):
        if count == len(pool):
            break
        index = np.uint64(k + int(draw_uniform_float(target.state, k) * (len(edges) - k)))
        drawn, edges[index], duplicate_count = edges[index], edges[k], 0
        for n in range(len(nearest)):
            duplicate_count += nearest[n] == drawn
        pool[np.uint64(count)] = drawn
        count += duplicate_count == 0
    return count


@jitable_inline
def select_top_indices(values: np.ndarray, indices: np.ndarray) -> int:
    """Write the indices of the largest `values` to `indices`, and return their count.

    At most `len(indices)` are written. Ties are broken in favor of the lower index.
    """
    rejected, threshold, tie_count = -np.inf, -np.inf, 0
    if len(values) > len(indices):
        threshold = np.inf
        for value in values:  # quickselect without swaps: about 2 ln(n) values become pivots
            if (rejected < value) & (value < threshold):
                larger_count = 0
                for k in range(len(values)):
                    larger_count += values[k] > value
                if larger_count < len(indices):
                    threshold, tie_count = value, len(indices) - larger_count
                else:
                    rejected = value
    count = 0
    for k, value in enumerate(values):
        if count == len(indices):
            break
        is_tie = (value == threshold) & (tie_count > 0)
        indices[count] = k
        count, tie_count = count + ((value > threshold) | is_tie), tie_count - is_tie
    return count
