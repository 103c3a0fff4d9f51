"""Kernels that retrieve a user's candidate items by graph walks and by popularity.

Walks reach the items of the user's co-raters, as in `features/co_raters.py`. Suffixes: U users, C
candidates, I all items, S decay time constants.
"""

import numpy as np

from distmc.features.co_raters import MAX_ITEMS, MAX_RATERS
from distmc.features.time_decay import compute_decay
from distmc.graph.csr import Adjacency
from distmc.graph.lookup import count_edges_before
from distmc.graph.timeline import DAY
from distmc.runtime.jit import jitable, jitable_inline, kernel

MAX_CO_RATERS = 256  # the most similar co-raters, whose items are followed
MAX_CO_RATER_ITEMS = 64  # a co-rater's latest items that are followed
DECAY_SECONDS = (4 * DAY, 60 * DAY, np.inf)  # time constants of popularity


@kernel
def compute_popularity(by_item: Adjacency, cutoff: float, now: float) -> np.ndarray:
    """Return each item's rating count before `cutoff`, with one row per DECAY_SECONDS entry.

    Each rating is decayed by its age at `now`.
    """
    count_SI = np.zeros((len(DECAY_SECONDS), len(by_item.indptr) - 1), np.float32)
    for item in range(count_SI.shape[1]):
        degree = count_edges_before(by_item, item, cutoff)
        count_SI[:, item] = degree * 1e-6
        count_SI[-1, item], start = degree, by_item.indptr[item]
        for k in range(max(0, degree - MAX_RATERS), degree if len(by_item.times) else 0):
            age = max(0.0, now - by_item.times[start + by_item.order[start + k]])
            for s in range(len(DECAY_SECONDS) - 1):
                count_SI[s, item] += compute_decay(age / DECAY_SECONDS[s])
    return count_SI


@kernel
def generate_candidates(
    by_user: Adjacency,
    by_item: Adjacency,
    user_U: np.ndarray,
    cutoff: float,
    allowed_I: np.ndarray,
    prior_I: np.ndarray,
    backfill: np.ndarray,
    max_walk_items: int,
    count: int,
) -> np.ndarray:
    """Return `count` allowed, unrated items per user, padded with -1.

    Up to `max_walk_items` are the items with the highest walk weight times `prior_I`. The rest are
    taken from `backfill`, in order.
    """
    item_UC = np.full((len(user_U), count), -1, np.int32)
    similarity = np.zeros(len(by_user.indptr), np.float32)
    users = np.empty(MAX_ITEMS * MAX_RATERS + 1, np.int32)
    weight_I = np.zeros(len(allowed_I), np.float32)
    items = np.empty(MAX_CO_RATERS * MAX_CO_RATER_ITEMS + 1, np.int32)
    available_I = allowed_I.copy()
    for u, user in enumerate(user_U):
        rated = by_user.neighbours[by_user.indptr[user] : by_user.indptr[user + 1]]
        for item in rated:
            available_I[item] = False
        user_count = size = 0
        degree = count_edges_before(by_user, user, cutoff)
        for k in range(min(MAX_ITEMS, degree) if max_walk_items else 0):
            item = _get_neighbor(by_user, user, degree - 1 - k)
            weight = 1 + 4 / (1 + k) if len(by_user.times) else 1.0
            user_count = _propagate_weight(
                by_item, item, cutoff, MAX_RATERS, weight, similarity, users, user_count
            )
        for rater in users[:user_count]:
            similarity[rater] *= (rater != user) / np.sqrt(
                count_edges_before(by_user, rater, cutoff)
            )
        item_count = 0
        for rater in _select_top_nodes(users[:user_count], similarity, MAX_CO_RATERS):
            item_count = _propagate_weight(
                by_user,
                rater,
                cutoff,
                MAX_CO_RATER_ITEMS,
                similarity[rater],
                weight_I,
                items,
                item_count,
            )
        for item in items[:item_count]:
            weight_I[item] *= prior_I[item] * available_I[item]
        for source in (_select_top_nodes(items[:item_count], weight_I, max_walk_items), backfill):
            for item in source:
                if size == count:
                    break
                if available_I[item]:
                    item_UC[u, size], available_I[item], size = item, False, size + 1
        for rater in users[:user_count]:
            similarity[rater] = 0
        for item in items[:item_count]:
            weight_I[item] = 0
        for item in rated:
            available_I[item] = allowed_I[item]
        for item in item_UC[u, :size]:
            available_I[item] = True
    return item_UC


@jitable_inline
def _get_neighbor(rows: Adjacency, node: int, k: int) -> int:
    """Return the `k`th neighbor of `node` in chronological order."""
    start = rows.indptr[node]
    return rows.neighbours[start + (rows.order[start + k] if len(rows.order) else k)]


@jitable_inline
def _propagate_weight(
    rows: Adjacency,
    node: int,
    cutoff: float,
    limit: int,
    weight: float,
    sums: np.ndarray,
    visited: np.ndarray,
    count: int,
) -> int:
    """Add `weight / sqrt(degree)` to the `sums` of the latest `limit` neighbors of `node`.

    Appends the neighbors whose sum was 0 to `visited[:count]`, and returns the new `count`.
    """
    degree = count_edges_before(rows, node, cutoff)
    increment = weight / np.sqrt(max(degree, 1))
    for k in range(max(0, degree - limit), degree):
        neighbor = _get_neighbor(rows, node, k)
        visited[count] = neighbor
        count += sums[neighbor] == 0
        sums[neighbor] += increment
    return count


@jitable
def _select_top_nodes(nodes: np.ndarray, weights: np.ndarray, limit: int) -> np.ndarray:
    """Return up to `limit` of `nodes` with the highest positive `weights`, unordered."""
    values = weights[nodes]
    rank = len(values) - limit
    threshold = np.partition(values, rank)[rank] if len(values) > limit > 0 else 0
    return nodes[(values >= threshold) & (values > 0)][:limit]
