"""A bounded cache for `similarity.py`, covering the highest-degree users and items.

It holds the errors of those nodes, and a table of the sums that compare two nodes. Each opposite
node has a row in the table, which is filled once its cache misses have cost as much as filling the
row would. Threads share the cache without locks. Results are bit-identical with and without the
cache.

Suffixes: N nodes, C cached nodes in descending order of degree, E ratings, T table entries, S sums,
L levels, V vector lanes.
"""

from bisect import bisect_left
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from numba import types

from distmc.features.node_statistics import (
    MAX_SCAN,
    NodeTable,
    compute_errors,
    compute_residual,
    encode_mark,
    get_scan,
    get_scan_key,
    get_scanned_edge,
)
from distmc.runtime import simd
from distmc.runtime.intrinsics import define_intrinsic, select_branchless
from distmc.runtime.jit import jitable, jitable_inline, jitable_no_alloc, kernel
from distmc.runtime.simd import WIDTH

MIN_BATCH_PAIRS = 400  # a smaller batch, such as a served request, never builds the cache
RATINGS_PER_PAIR = 2000  # caching this many ratings is faster than sampling one pair
MIN_DEGREE = 32  # a shorter row is read faster than a table entry
MAX_NODES = 1 << 14  # up to 64 MiB of errors per node type
MAX_TABLE_BYTES = 128 << 20  # per node type
SUM_COUNT = 6

_BUILD_LOCK = Lock()  # global, since a lock attribute would make samplers unpicklable


class NodeCache(NamedTuple):
    rank_N: np.ndarray  # -1 for a node that is not cached; empty if none is
    error_indptr_C: np.ndarray
    error_E: np.ndarray
    moments_C2: np.ndarray
    last_key_C: np.ndarray  # last scan key of each node, plus one padding element
    entry_indptr_C: np.ndarray  # a row of the table covers a prefix of the cached nodes
    sums_TS: np.ndarray
    countdown_C: np.ndarray  # ratings left to read on cache misses until the row is filled
    is_filled_C: np.ndarray


class FillBuffers(NamedTuple):
    sums_CV: np.ndarray
    terms_LV: np.ndarray
    ranks: np.ndarray


class SimilarityCache:
    """The user and item caches, which are built lazily.

    They are built once batches of at least MIN_BATCH_PAIRS pairs have requested enough pairs to
    amortize the cost.
    """

    def __init__(self, users: NodeTable, items: NodeTable) -> None:
        self._tables = users, items
        rating_count = min(len(users.rows.levels), MAX_NODES * MAX_SCAN)
        self._pair_countdown = rating_count // RATINGS_PER_PAIR
        self._caches: tuple[NodeCache, NodeCache] | None = None

    def get_node_caches(self, pair_count: int) -> tuple[NodeCache, NodeCache]:
        """Record a batch of `pair_count` pairs; return the user cache and the item cache."""
        if self._caches is None and pair_count >= MIN_BATCH_PAIRS:
            with _BUILD_LOCK:
                self._pair_countdown -= pair_count
                if self._caches is None and self._pair_countdown <= 0:
                    users, items = self._tables
                    self._caches = _build_cache(users, items), _build_cache(items, users)
        return self._caches or (_EMPTY, _EMPTY)


def _allocate_cache(rank_N: np.ndarray, degree_C: np.ndarray) -> NodeCache:
    count = len(degree_C)
    error_indptr_C = np.append(0, np.minimum(degree_C, MAX_SCAN).cumsum())
    entry_indptr_C = np.append(0, _choose_row_lengths(degree_C).cumsum())
    return NodeCache(
        rank_N,
        error_indptr_C,
        np.empty(error_indptr_C[-1], np.float32),
        np.empty((count, 2), np.int64),
        np.zeros(count + 1, np.uint32),
        entry_indptr_C,
        np.empty((entry_indptr_C[-1], SUM_COUNT), np.int32),  # resident only once written
        np.zeros(count, np.int64),
        np.zeros(count, np.bool_),
    )


def _choose_row_lengths(degree_C: np.ndarray) -> np.ndarray:
    """Return the table's row lengths that maximize the time saved within MAX_TABLE_BYTES.

    Two nodes are compared with a frequency proportional to both degrees, and a comparison costs one
    scan of the neighbor's row.
    """
    saving_C = degree_C * np.minimum(degree_C, MAX_SCAN).astype(float)

    def compute_lengths(log_threshold: float) -> np.ndarray:
        return np.searchsorted(-saving_C, -(2.0**log_threshold) / degree_C)

    capacity, log_thresholds = MAX_TABLE_BYTES // (4 * SUM_COUNT), np.arange(0, 80, 1 / 16)
    index = bisect_left(log_thresholds, True, key=lambda t: compute_lengths(t).sum() <= capacity)
    return compute_lengths(log_thresholds[index])


_EMPTY = _allocate_cache(np.empty(0, np.int16), np.empty(0, np.int64))


def _build_cache(table: NodeTable, other: NodeTable) -> NodeCache:
    degree_N = table.rows.degrees
    node_C = np.flatnonzero(degree_N >= MIN_DEGREE)
    node_C = node_C[np.argsort(-degree_N[node_C])[:MAX_NODES]]
    cache = _allocate_cache(np.full(len(degree_N), -1, np.int16), degree_N[node_C])
    _init_nodes(table, other, node_C, cache)
    return cache


@kernel
def _init_nodes(table: NodeTable, other: NodeTable, node_C: np.ndarray, cache: NodeCache) -> None:
    for rank, node in enumerate(node_C):
        _init_node(table, other, node, rank, cache)


@jitable_no_alloc
def _init_node(table: NodeTable, other: NodeTable, node: int, c: int, cache: NodeCache) -> None:
    moments = compute_errors(table, other, node, cache.error_E[cache.error_indptr_C[c] :])
    cache.moments_C2[c, 0], cache.moments_C2[c, 1] = moments
    scan = get_scan(table, node)
    cache.rank_N[node], cache.last_key_C[c] = c, scan.last_key
    for rater in scan.neighbors:
        cache.countdown_C[c] += other.rows.indptr[rater + 1] - other.rows.indptr[rater]


@jitable
def allocate_fill_buffers(table: NodeTable, cache: NodeCache) -> FillBuffers:
    return FillBuffers(
        np.empty((len(cache.is_filled_C) + 1, WIDTH), np.int32),
        np.empty((len(table.values), WIDTH), np.int32),
        np.empty(MAX_SCAN, np.uint16),
    )


@jitable_inline
def get_rank(cache: NodeCache, node: int) -> int:
    """Return the index of `node` among the cached nodes, or -1 if it is not cached."""
    return cache.rank_N[np.uint32(node)] if len(cache.rank_N) else -1


@jitable_inline
def round_terms(mark: np.float32, error: np.float32, scale: float) -> Any:
    """Return one rater's terms of an entry's fixed-point sums; zeros if `mark` is 0."""
    terms = simd.pack_scalars((1, error, mark, error * mark, error * error, mark * mark))
    return simd.round_to_integers(simd.select_nonzero_lanes(mark, terms) * scale)


@jitable_inline
def acquire_row(
    table: NodeTable, other: NodeTable, cache: NodeCache, node: int, buffers: FillBuffers
) -> tuple[int, int]:
    """Return the first entry and the length of the row of `node`, or zeros if it is unfilled.

    Fills the row first if the node's `countdown_C` has reached 0.
    """
    rank = get_rank(cache, node)
    if rank < 0:
        return 0, 0
    if not cache.is_filled_C[rank]:
        if cache.countdown_C[rank] > 0:
            return 0, 0
        # A benign race: two threads may both fill the row, with the same values.
        _fill_row(table, other, cache, node, buffers)
        _emit_memory_fence()
        cache.is_filled_C[rank] = True
    _emit_memory_fence()
    return _get_row_range(cache, rank)


@jitable_inline
def _get_row_range(cache: NodeCache, rank: int) -> tuple[int, int]:
    """Return the first entry and the length of the table's row for the cached node `rank`."""
    first = cache.entry_indptr_C[rank]
    return first, cache.entry_indptr_C[rank + 1] - first


@jitable_inline
def record_miss(cache: NodeCache, node: int, neighbor_rank: int, rating_count: int) -> None:
    """Subtract `rating_count` from the countdown of `node`, if its row covers `neighbor_rank`.

    The update is not atomic; a lost update only delays filling the row.
    """
    rank = get_rank(cache, node)
    if rank >= 0 and 0 <= neighbor_rank < _get_row_range(cache, rank)[1]:
        cache.countdown_C[rank] -= rating_count


@jitable_no_alloc
def _fill_row(
    table: NodeTable, other: NodeTable, cache: NodeCache, node: int, buffers: FillBuffers
) -> None:
    """Compute the row of `node` in `cache.sums_TS`.

    The terms of each scanned rater of `node` are added to the sums of all the rater's neighbors.
    """
    sums_CV, terms_LV, ranks = buffers
    rows, scan = other.rows, get_scan(table, node)
    first, length = _get_row_range(cache, get_rank(cache, node))
    sums_CV[: length + 1].fill(0)  # the extra row receives terms that have no table entry
    for index, rater in enumerate(scan.neighbors):
        mark = encode_mark(compute_residual(table, other, get_scanned_edge(table, scan, index)))
        key = get_scan_key(rater)
        for level, value in enumerate(table.values):
            terms = round_terms(mark, value - other.means[rater], table.fixed_point_scale)
            simd.store_slice(terms_LV, level * WIDTH, terms)
        for start in range(rows.indptr[rater], rows.indptr[rater + 1], MAX_SCAN):
            count = min(rows.indptr[rater + 1] - start, MAX_SCAN)
            for k in range(count):
                rank = np.uint16(cache.rank_N[np.uint32(rows.neighbours[np.uint64(start + k)])])
                rank = np.uint16(np.minimum(rank, length))
                ranks[k] = select_branchless(key <= cache.last_key_C[rank], rank, length)
            _add_level_terms(sums_CV, ranks, terms_LV, rows.levels[start : start + count])
    for c in range(length):
        for s in range(SUM_COUNT):
            cache.sums_TS[np.uint64(first + c), s] = sums_CV[c, s]


@jitable_inline
def _add_level_terms(
    sums_CV: np.ndarray, ranks: np.ndarray, terms_LV: np.ndarray, levels: np.ndarray
) -> None:
    for block in range(len(levels) // 4):
        k = 4 * block
        targets = ranks[k], ranks[k + 1], ranks[k + 2], ranks[k + 3]  # see `simd.add_to_row`
        for n in range(4):
            simd.add_to_row(sums_CV, targets[n], simd.load_row(terms_LV, levels[k + n]))
    for k in range(len(levels) // 4 * 4, len(levels)):
        simd.add_to_row(sums_CV, ranks[k], simd.load_row(terms_LV, levels[k]))


@define_intrinsic(types.void())
def _emit_memory_fence(builder: Any) -> None:
    """Order accesses to a row's entries and its `is_filled_C` flag, for the compiler and CPU."""
    builder.fence("acq_rel")
