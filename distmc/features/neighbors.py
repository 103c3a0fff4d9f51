"""Featurizes the neighbors of a pair's user or item, the *target*.

For the user, a neighbor is another of their items. It is compared with the *opposite* node, the
pair's item, over the users who rated both. The item's case is symmetric. `targets.py` defines
visible ratings and residuals.

No feature depends on the pair's own rating, or on whether it exists: its edge is skipped, and the
two nodes' precomputed totals are not used.

Suffixes: K candidate neighbors (the pool), S their statistics, F features.
"""

from typing import NamedTuple

import numpy as np

from distmc.features import neighbor_selection, similarity
from distmc.features.node_statistics import SHRINKAGE, NodeTable, compute_residual
from distmc.features.quantization import quantize_features
from distmc.features.similarity import CORRELATION, COSINE, DIFFERENCE, OVERLAP, RESIDUAL, VARIANCE
from distmc.features.targets import NODE_ONLY_FEATURES, TARGET_FEATURES, Target
from distmc.features.time_decay import compute_decay, compute_proximity
from distmc.graph.lookup import count_visible_edges
from distmc.graph.timeline import DAY, HOUR
from distmc.runtime import simd
from distmc.runtime.jit import jitable, jitable_inline, jitable_no_alloc

DECAY_SECONDS = (60.0, HOUR, DAY, 30 * DAY, 365 * DAY)  # time constants of the decayed residuals

NODE_FEATURES = (
    *NODE_ONLY_FEATURES,
    *("rating", "residual"),
    *("correlation", "weighted residual", "log overlap", "cosine", "difference"),
    *("proximity", "later", "simultaneous", "inverse time rank"),
)
SUMMARY_FEATURES = (
    *TARGET_FEATURES,
    *(
        f"{name} by {weight}"
        for weight in ("correlation", "cubed correlation", "cosine")
        for name in ("estimate", "weight")
    ),
    *(f"{name} within {span:.0f} s" for span in DECAY_SECONDS for name in ("residual", "weight")),
    *("proximity", "fraction later"),
)
MEAN, BIAS = NODE_FEATURES.index("mean"), NODE_FEATURES.index("bias")
_PROXIMITY, _INVERSE_RANK = map(NODE_FEATURES.index, ("proximity", "inverse time rank"))
_ESTIMATES = SUMMARY_FEATURES.index("estimate by correlation")
_DECAYED = SUMMARY_FEATURES.index("residual within 60 s")
_RESIDUAL_DECAY_RATES = tuple(1 / span for span in DECAY_SECONDS)


class Workspace(NamedTuple):
    """Scratch buffers, reused for every target of a batch."""

    nearest: np.ndarray
    edge_K: np.ndarray
    statistics_SK: np.ndarray
    score_K: np.ndarray
    selected: np.ndarray
    summary_F: np.ndarray
    features: np.ndarray


class SubgraphNodes(NamedTuple):
    """The subgraphs' users or items, in arrays with capacity for full subgraphs."""

    offsets: np.ndarray
    indices: np.ndarray
    features: np.ndarray


@jitable
def allocate_nodes(pair_count: int, max_neighbors: int) -> SubgraphNodes:
    capacity = pair_count * (max_neighbors + 1)
    offsets, indices = np.zeros(pair_count + 1, np.int64), np.empty(capacity, np.int32)
    return SubgraphNodes(offsets, indices, np.empty(capacity * len(NODE_FEATURES), np.int8))


@jitable
def allocate_workspace(max_neighbors: int, min_pool_size: int) -> Workspace:
    pool_size = max(max_neighbors, min_pool_size)
    padded_size = -(-pool_size // simd.WIDTH) * simd.WIDTH
    return Workspace(
        np.empty(neighbor_selection.MAX_NEAREST, np.int64),
        np.empty(pool_size, np.int64),
        np.zeros((similarity.STATISTIC_COUNT, padded_size), np.float32),
        np.empty(pool_size, np.float32),
        np.empty((2, max_neighbors), np.int32),
        np.empty(len(SUMMARY_FEATURES), np.float32),
        np.empty((max_neighbors + 1) * len(NODE_FEATURES), np.float32),
    )


@jitable_no_alloc
def featurize_neighbors(
    target: Target, opposite: Target, workspace: Workspace, output: SubgraphNodes, g: int
) -> None:
    """Select and featurize the neighbors of `target`, and write `workspace.summary_F`.

    Writes the opposite node, then the selected neighbors in ascending order, to subgraph `g` of
    `output`. Up to half of the neighbors are the nearest in time. The rest are the most similar to
    the opposite node in a randomly sampled pool.
    """
    nearest, edge_K, statistics_SK, score_K, _, summary_F, _ = workspace
    selected, selected_nodes = workspace.selected[0], workspace.selected[1]
    for f in range(len(summary_F)):
        summary_F[f] = target.buffers.features_F[f] if f < len(TARGET_FEATURES) else 0
    nearest = nearest[: neighbor_selection.list_nearest_edges(target, nearest)]
    if len(nearest):
        _add_decayed_means(target, opposite.table, nearest, summary_F)
    nearest = nearest[: len(selected) // 2]
    pool_size = neighbor_selection.draw_pool(target, nearest, edge_K)
    similarity.compare_neighbors(target, opposite, edge_K[:pool_size], statistics_SK)
    for k in range(pool_size):
        score = abs(statistics_SK[CORRELATION, k]) + statistics_SK[COSINE, k] * np.float32(0.5)
        score_K[k] = np.float32(np.inf) if k < len(nearest) else score
    _add_knn_estimates(statistics_SK, pool_size, summary_F)

    count = neighbor_selection.select_top_indices(score_K[:pool_size], selected)
    start, end = output.offsets[g], output.offsets[g] + count + 1
    output.offsets[g + 1] = end
    nodes, width = output.indices[start:end], len(NODE_FEATURES)
    for n in range(count):
        selected_nodes[n] = target.table.rows.neighbours[edge_K[selected[n]]]
    nodes[0] = opposite.node
    for f in range(width):
        workspace.features[f] = opposite.buffers.features_F[f] if f < len(NODE_ONLY_FEATURES) else 0
    for n in range(count):
        index = 1
        for m in range(count):
            index += selected_nodes[m] < selected_nodes[n]
        nodes[index] = selected_nodes[n]
        k, features_F = selected[n], workspace.features[index * width :]
        _write_features(target, opposite.table, edge_K[k], statistics_SK[:, k], features_F)
        features_F[_INVERSE_RANK] = 2 / (1 + k) if k < len(nearest) else 0
    quantize_features(workspace.features, output.features[start * width : end * width])


@jitable_inline
def _add_decayed_means(
    target: Target, other: NodeTable, edges: np.ndarray, summary_F: np.ndarray
) -> None:
    """Write the mean residuals of `edges`, decayed by distance from `target.time`, to `summary_F`.

    Also writes the features "proximity" and "fraction later".
    """
    rows, time = target.table.rows, target.time
    rates = simd.pack_scalars(_RESIDUAL_DECAY_RATES)
    totals, weights = simd.broadcast_scalar(0), simd.broadcast_scalar(0)
    for position in edges:
        edge = np.uint64(position)
        decay = compute_decay(rates * abs(rows.times[edge] - time))
        totals += decay * (compute_residual(target.table, other, edge) - target.bias)
        weights += decay
    means, log_weights = 2 * totals / (weights + 2), simd.compute_log(1 + weights) * 0.5
    for n in range(len(DECAY_SECONDS)):
        summary_F[_DECAYED + 2 * n], summary_F[_DECAYED + 2 * n + 1] = means[n], log_weights[n]
    degree = count_visible_edges(rows, target.node, target.hidden_edge, target.cutoff)
    earlier = count_visible_edges(rows, target.node, target.hidden_edge, min(time, target.cutoff))
    summary_F[-2] = compute_proximity(rows.times[edges[0]] - time)
    summary_F[-1] = 1 - earlier / degree


@jitable_inline
def _write_features(
    target: Target, other: NodeTable, edge: int, statistics_S: np.ndarray, features_F: np.ndarray
) -> None:
    """Write the NODE_FEATURES of the neighbor along `edge`, except its inverse time rank."""
    table, time = target.table, target.time
    neighbor, rating = table.rows.neighbours[edge], table.values[table.rows.levels[edge]]
    degree = other.rows.indptr[neighbor + 1] - other.rows.indptr[neighbor]
    log_inputs = simd.pack_scalars((degree, statistics_S[VARIANCE], 1 + statistics_S[OVERLAP]))
    logs = simd.compute_log(log_inputs)
    delta = table.rows.times[edge] - time if len(table.rows.times) else np.nan
    features = (
        np.float32(logs[0] / 3),
        np.float32((other.totals[neighbor] - rating) / (degree - 1 + SHRINKAGE)),
        statistics_S[similarity.BIAS],
        logs[1],
        rating,
        statistics_S[RESIDUAL],
        statistics_S[CORRELATION],
        statistics_S[CORRELATION] * statistics_S[RESIDUAL],
        np.float32(logs[2] / 2),
        statistics_S[COSINE],
        statistics_S[DIFFERENCE],
    )
    for f in range(len(NODE_FEATURES)):
        features_F[f] = features[f] if f < _PROXIMITY else 0
    if np.isfinite(delta):
        features_F[_PROXIMITY] = compute_proximity(delta)
        features_F[_PROXIMITY + 1] = np.sign(delta)
        features_F[_PROXIMITY + 2] = delta == 0


@jitable_inline
def _add_knn_estimates(statistics_SK: np.ndarray, pool_size: int, summary_F: np.ndarray) -> None:
    """Write three similarity-weighted residual estimates and their log weights to `summary_F`."""
    totals = weights = simd.broadcast_scalar(0)
    for k in range(pool_size):
        correlation, cosine = statistics_SK[CORRELATION, k], statistics_SK[COSINE, k]
        weight = simd.pack_scalars((correlation, correlation**3, cosine**4))
        totals += weight * statistics_SK[RESIDUAL, k]
        weights += simd.copy_sign(weight, 1)
    means, log_weights = 3 * totals / (weights + 1), simd.compute_log(1 + weights) * 0.5
    for n in range(3):
        summary_F[_ESTIMATES + 2 * n] = means[n]
        summary_F[_ESTIMATES + 2 * n + 1] = log_weights[n]
