"""Per-node statistics of the users or the items, which the neighbor features read.

A rating's *error* is its value minus the mean rating of the neighbor that its edge leads to.

Features read at most MAX_SCAN ratings of a row: those whose neighbors have the lowest *scan keys*.
The key is a hash of the node index, so the sample is unbiased, and two long rows sample the same
neighbors. Suffixes: L rows longer than MAX_SCAN, S their sampled ratings, concatenated.
"""

from typing import NamedTuple

import numpy as np

from distmc.data.rating_scale import RatingScale
from distmc.graph.csr import Adjacency, Graph, make_readonly
from distmc.graph.lookup import find_lower_bound
from distmc.runtime.jit import jitable, jitable_inline, kernel

MAX_SCAN = 1024
MAX_KEY = 2**32 - 1
SHRINKAGE = 4.0  # pseudo-count that shrinks a node's mean toward the global mean
MOMENT_SCALE = 2.0**30
MIN_FIXED_POINT_SCALE = 2.0**13


class RowSamples(NamedTuple):
    node_L: np.ndarray  # ascending
    offset_S: np.ndarray  # within the row, ascending
    neighbor_S: np.ndarray
    last_key_L: np.ndarray
    substitute_L: np.ndarray  # offset of the lowest unsampled key; replaces a hidden rating


class Scan(NamedTuple):
    """The ratings that the features read from one row."""

    neighbors: np.ndarray
    start: int  # index of the row's first edge
    sample_index: int  # in `RowSamples`, or -1 if the full row is read
    last_key: int  # an edge is read if its neighbor's scan key is at most this


class NodeTable(NamedTuple):
    rows: Adjacency
    samples: RowSamples
    totals: np.ndarray  # sum of each node's standardized ratings
    means: np.ndarray  # `totals / (degree + SHRINKAGE)`
    values: np.ndarray  # z-score of each rating level
    relation_bins: np.ndarray  # bin of each rating level
    fixed_point_scale: float  # scale of the similarity sums; 0 if they are in float32


def build_node_tables(graph: Graph, scale: RatingScale) -> list[NodeTable]:
    """Return the user table and the item table, each with an empty row for unknown ids."""
    values, bins = scale.z_scores, scale.relation_bins
    fixed_point_scale, tables = choose_fixed_point_scale(values), []
    for rows in map(Adjacency.add_oov_row, graph.adjacencies):
        totals = _sum_rows(rows, values)
        means = (totals / (rows.degrees + SHRINKAGE)).astype(np.float32)
        node_L = np.flatnonzero(rows.degrees > MAX_SCAN)
        samples = RowSamples(*map(make_readonly, (node_L, *_sample_rows(rows, node_L))))
        tables.append(NodeTable(rows, samples, totals, means, values, bins, fixed_point_scale))
    return tables


def choose_fixed_point_scale(values: np.ndarray) -> float:
    """Return the largest power-of-two scale at which no sum over `values` overflows int32.

    Returns 0 if that scale is below MIN_FIXED_POINT_SCALE.
    """
    largest_sum = (MAX_SCAN + 2) * float(np.ptp(values)) ** 2
    scale = 2 ** np.floor(np.log2(2**31 / max(largest_sum, MAX_SCAN + 2)))
    return float(scale) if scale >= MIN_FIXED_POINT_SCALE else 0.0


@jitable_inline
def get_scan_key(node: int) -> int:
    """Hash a node index by Fibonacci hashing, which is collision-free on 32 bits."""
    return int(np.int64(node)) * 0x9E3779B1 & MAX_KEY


@jitable_inline
def get_scan(table: NodeTable, node: int) -> Scan:
    """Return the `Scan` of `node`. It is not reference-counted, so callers need `_nrt=False`."""
    start, end, samples = table.rows.indptr[node], table.rows.indptr[node + 1], table.samples
    if end - start <= MAX_SCAN:
        return Scan(table.rows.neighbours[start:end], start, -1, MAX_KEY)
    sample_index = find_lower_bound(samples.node_L, 0, len(samples.node_L), node)
    neighbors = samples.neighbor_S[sample_index * MAX_SCAN : (sample_index + 1) * MAX_SCAN]
    return Scan(neighbors, start, sample_index, samples.last_key_L[sample_index])


@jitable_inline
def get_scanned_edge(table: NodeTable, scan: Scan, k: int) -> np.uint64:
    """Return the edge index of the `k`th rating of `scan`."""
    index = scan.sample_index
    offset = k if index < 0 else table.samples.offset_S[np.uint64(index * MAX_SCAN + k)]
    return np.uint64(scan.start + offset)


@jitable_inline
def compute_residual(table: NodeTable, other: NodeTable, edge: np.uint64) -> np.float32:
    """Return the rating of `edge` minus the shrunk mean of its neighbor's other ratings."""
    neighbor, value = np.uint32(table.rows.neighbours[edge]), table.values[table.rows.levels[edge]]
    other_count = other.rows.indptr[np.int64(neighbor) + 1] - other.rows.indptr[neighbor] - 1
    return np.float32(value - (other.totals[neighbor] - value) / (other_count + SHRINKAGE))


@jitable_inline
def encode_mark(residual: np.float32) -> np.float32:
    """Return `residual`, with 0 replaced by an epsilon, since a mark of 0 means no rating."""
    return residual if residual else np.float32(1e-9)


@jitable_inline
def compute_moments(error: np.float32) -> tuple[int, int]:
    """Return `error` and its square in fixed point, so that subtraction from sums is exact."""
    scaled = np.float64(error) * MOMENT_SCALE
    return int(scaled), int(scaled * error)


@jitable_inline
def compute_errors(
    table: NodeTable, other: NodeTable, node: int, output: np.ndarray
) -> tuple[int, int]:
    """Write the errors of the scanned ratings of `node` to `output`; return their moment sums."""
    rows, scan, total, squares = table.rows, get_scan(table, node), 0, 0
    for k in range(len(scan.neighbors)):
        edge = get_scanned_edge(table, scan, k)
        output[k] = table.values[rows.levels[edge]] - other.means[np.uint32(rows.neighbours[edge])]
        moments = compute_moments(output[k])
        total, squares = total + moments[0], squares + moments[1]
    return total, squares


@kernel
def _sample_rows(rows: Adjacency, node_L: np.ndarray) -> tuple[np.ndarray, ...]:
    """Sample MAX_SCAN ratings of each of `node_L`; return the other fields of `RowSamples`."""
    count = len(node_L)
    offset_S = np.empty(count * MAX_SCAN, np.int32)
    neighbor_S = np.empty(count * MAX_SCAN, np.int32)
    last_key_L, substitute_L = np.empty(count, np.int64), np.empty(count, np.int64)
    for index, node in enumerate(node_L):
        neighbors = rows.neighbours[rows.indptr[node] : rows.indptr[node + 1]]
        last_key, next_key = _find_last_keys(neighbors)
        last_key_L[index], s = last_key, index * MAX_SCAN
        for offset, neighbor in enumerate(neighbors):
            key = get_scan_key(neighbor)
            if key <= last_key:
                offset_S[s], neighbor_S[s] = offset, neighbor
                s += 1
            elif key == next_key:
                substitute_L[index] = offset
    return offset_S, neighbor_S, last_key_L, substitute_L


@jitable
def _find_last_keys(neighbors: np.ndarray) -> tuple[int, int]:
    """Return the scan keys of `neighbors` at sorted indices MAX_SCAN - 1 and MAX_SCAN."""
    keys, count = np.empty(len(neighbors), np.int64), 0
    # Sort only the keys under a threshold, which is raised until more than MAX_SCAN pass.
    threshold = MAX_KEY * MAX_SCAN // len(neighbors)
    while count <= MAX_SCAN:
        threshold += threshold // 8
        count = 0
        for neighbor in neighbors:
            keys[count] = get_scan_key(neighbor)
            count += keys[count] <= threshold
    sorted_keys = np.sort(keys[:count])
    return sorted_keys[MAX_SCAN - 1], sorted_keys[MAX_SCAN]


@kernel
def _sum_rows(rows: Adjacency, values: np.ndarray) -> np.ndarray:
    totals = np.zeros(len(rows.indptr) - 1)
    for node in range(len(totals)):
        total = 0.0
        for edge in range(np.uint64(rows.indptr[node]), np.uint64(rows.indptr[node + 1])):
            total += values[rows.levels[edge]]
        totals[node] = total
    return totals
