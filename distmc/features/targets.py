"""The visible ratings of a pair's user or item (a *target*), and their summary statistics.

A rating is *visible* if it precedes the target's cutoff and is not the pair's own. Ratings are
z-scores. A *residual* is a rating minus the mean rating of the neighbor that its edge leads to.

Suffixes: G pairs, V visible ratings, F features.
"""

from typing import NamedTuple

import numpy as np

from distmc.data.rating_scale import RELATION_BIN_COUNT
from distmc.features import node_statistics
from distmc.features.node_statistics import MAX_SCAN, SHRINKAGE, NodeTable
from distmc.features.similarity_cache import FillBuffers, NodeCache, allocate_fill_buffers
from distmc.graph.csr import Adjacency
from distmc.graph.lookup import count_visible_edges, find_edge, prefetch_row
from distmc.runtime import simd
from distmc.runtime.jit import jitable, jitable_inline, jitable_no_alloc

NODE_ONLY_FEATURES = ("log degree", "mean", "bias", "log variance")
TARGET_FEATURES = (
    *NODE_ONLY_FEATURES,
    *(f"fraction in bin {bin_index}" for bin_index in range(RELATION_BIN_COUNT)),
)
_LOG_DEGREE, _MEAN, _BIAS, _LOG_VARIANCE, _FREQUENCIES = range(len(NODE_ONLY_FEATURES) + 1)
_ONE_HOT = np.eye(RELATION_BIN_COUNT, simd.WIDTH, dtype=np.float32)


class TargetBatch(NamedTuple):
    """The users or the items of a batch of pairs."""

    table: NodeTable
    cache: NodeCache
    node_G: np.ndarray
    time_G: np.ndarray  # the request time, or NaN
    cutoff_G: np.ndarray
    state_G: np.ndarray  # state of the random stream that samples the neighbors


class TargetBuffers(NamedTuple):
    """Scratch buffers for one node type, reused for every pair of a batch."""

    edge_V: np.ndarray
    neighbor_V: np.ndarray
    residual_V: np.ndarray
    marks: np.ndarray  # per neighbor: the residual of its visible rating, or 0
    features_F: np.ndarray  # TARGET_FEATURES
    errors: np.ndarray  # errors of one neighbor that is not cached
    fill: FillBuffers


class Target(NamedTuple):
    """One element of a `TargetBatch`, whose visible ratings are in `buffers`."""

    table: NodeTable
    cache: NodeCache
    buffers: TargetBuffers
    node: int
    time: float
    cutoff: float
    state: np.uint64
    hidden_edge: int  # the pair's own rating, or -1
    visible_count: int
    bias: float  # the shrunk mean of the residuals


@jitable
def allocate_buffers(batch: TargetBatch, other: NodeTable) -> TargetBuffers:
    return TargetBuffers(
        np.empty(MAX_SCAN + 1, np.int64),
        np.empty(MAX_SCAN, np.uint32),
        np.empty(MAX_SCAN, np.float32),
        np.zeros(len(other.means), np.float32),
        np.empty(len(TARGET_FEATURES), np.float32),
        np.empty(MAX_SCAN, np.float32),
        allocate_fill_buffers(batch.table, batch.cache),
    )


@jitable_no_alloc
def load_target(batch: TargetBatch, other: TargetBatch, g: int, buffers: TargetBuffers) -> Target:
    """Return target `g` of `batch`, and write its visible ratings and features to `buffers`."""
    table, node, cutoff = batch.table, batch.node_G[g], batch.cutoff_G[g]
    rows, features_F, residual_V = table.rows, buffers.features_F, buffers.residual_V
    prefetch_row(rows, node)
    hidden_edge = find_edge(rows, node, other.node_G[g])
    count = _list_visible_edges(table, node, hidden_edge, cutoff, buffers.edge_V)
    value_sum, residual_sum, bin_counts = 0.0, 0.0, simd.broadcast_scalar(0)
    for v in range(count):
        edge = np.uint64(buffers.edge_V[v])
        buffers.neighbor_V[v], level = rows.neighbours[edge], rows.levels[edge]
        residual_V[v] = residual = node_statistics.compute_residual(table, other.table, edge)
        value_sum, residual_sum = value_sum + table.values[level], residual_sum + residual
        bin_counts += simd.load_row(_ONE_HOT, table.relation_bins[level])
    weight = count + SHRINKAGE
    bias, squares = residual_sum / weight, SHRINKAGE
    for v in range(count):
        squares += (residual_V[v] - bias) ** 2
    for v in range(count):
        buffers.marks[buffers.neighbor_V[v]] = node_statistics.encode_mark(residual_V[v])
    degree = count_visible_edges(rows, node, hidden_edge, cutoff) if cutoff > -np.inf else 0
    features_F[_LOG_DEGREE], features_F[_MEAN] = np.log(1 + degree) / 3, value_sum / weight
    features_F[_BIAS], features_F[_LOG_VARIANCE] = bias, np.log(squares / weight)
    for bin_index in range(RELATION_BIN_COUNT):
        features_F[_FREQUENCIES + bin_index] = 2 * bin_counts[bin_index] / (count + 1)
    time, state = batch.time_G[g], batch.state_G[g]
    return Target(table, batch.cache, buffers, node, time, cutoff, state, hidden_edge, count, bias)


@jitable_inline
def clear_marks(target: Target) -> None:
    for v in range(target.visible_count):
        target.buffers.marks[target.buffers.neighbor_V[v]] = 0


@jitable_inline
def _list_visible_edges(
    table: NodeTable, node: int, hidden_edge: int, cutoff: float, edges: np.ndarray
) -> int:
    """Write up to MAX_SCAN edges of `node` before `cutoff` to `edges`; return the count.

    `hidden_edge` is skipped, and the result is the same as in a graph without it.
    """
    rows, count = table.rows, np.uint64(0)
    start, end = rows.indptr[node], rows.indptr[node + 1]
    if cutoff == -np.inf:
        return 0
    other_count = end - start - (hidden_edge >= 0)
    if other_count > MAX_SCAN:
        visible_count = count_visible_edges(rows, node, hidden_edge, cutoff)
        if visible_count < other_count:
            return _sample_earliest_edges(rows, start, hidden_edge, visible_count, edges)
        return _list_scanned_edges(table, node, hidden_edge, edges)
    for edge in range(start, end):
        edges[count] = edge
        is_earlier = len(rows.times) == 0 or rows.times[np.uint64(edge)] < cutoff
        count += np.uint64((edge != hidden_edge) & is_earlier)
    return int(np.int64(count))


@jitable_inline
def _list_scanned_edges(table: NodeTable, node: int, hidden_edge: int, edges: np.ndarray) -> int:
    """Write the sampled edges of a row longer than MAX_SCAN to `edges`, in ascending order.

    If the sample contains `hidden_edge`, the row's substitute edge replaces it. Returns MAX_SCAN.
    """
    scan, count = node_statistics.get_scan(table, node), np.uint64(0)
    for k in range(MAX_SCAN):
        edges[count] = node_statistics.get_scanned_edge(table, scan, k)
        count += np.uint64(edges[count] != hidden_edge)
    if count < MAX_SCAN:
        substitute, k = scan.start + table.samples.substitute_L[scan.sample_index], MAX_SCAN - 1
        while k and edges[k - 1] > substitute:
            edges[k], k = edges[k - 1], k - 1
        edges[k] = substitute
    return MAX_SCAN


@jitable_inline
def _sample_earliest_edges(
    rows: Adjacency, start: int, hidden_edge: int, visible_count: int, edges: np.ndarray
) -> int:
    """Write up to MAX_SCAN of a row's `visible_count` earliest edges to `edges`; return the count.

    The row begins at `start`. The edges are evenly spaced in time order, and exclude `hidden_edge`.
    """
    count = min(visible_count, MAX_SCAN)
    for k in range(count):
        index = k * visible_count // count
        edge = start + rows.order[start + index]
        if hidden_edge >= 0 and (rows.times[edge], edge) >= (rows.times[hidden_edge], hidden_edge):
            edge = start + rows.order[start + index + 1]
        edges[k] = edge
    return count
