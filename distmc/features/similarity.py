"""Similarity of a neighbor to the pair's opposite node, over the *raters* adjacent to both.

Long rows are summed in fixed point. Integer sums do not depend on their order, so one sum over all
raters can be cached, and the hidden rating subtracted from it exactly.

A *mark* is the residual of the opposite node's rating. Suffixes: S statistics, K neighbors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from distmc.features import similarity_cache
from distmc.features.node_statistics import (
    MAX_SCAN,
    MOMENT_SCALE,
    SHRINKAGE,
    NodeTable,
    compute_errors,
    compute_moments,
    compute_residual,
    encode_mark,
    get_scan,
    get_scan_key,
)
from distmc.features.similarity_cache import MIN_DEGREE, SUM_COUNT, get_rank, round_terms
from distmc.features.targets import Target
from distmc.graph.lookup import find_edge
from distmc.runtime import simd
from distmc.runtime.jit import jitable_inline
from distmc.runtime.simd import WIDTH

OVERLAP_SHRINKAGE = 25.0
_PREFETCHED_RATINGS = 32

# The rows of `statistics_SK`, which has one column per neighbor: sums of the neighbor's errors and
# the opposite node's marks over their common raters, then sums over all the neighbor's raters.
OVERLAP, _ERRORS, _MARKS, _PRODUCTS, _ERROR_SQUARES, _MARK_SQUARES = range(SUM_COUNT)
_COUNT, _TOTAL, _SQUARES = range(SUM_COUNT, SUM_COUNT + 3)
# The rows that `_derive_statistics` writes. BIAS and VARIANCE describe the neighbor's errors.
BIAS, VARIANCE, CORRELATION, COSINE, DIFFERENCE = range(_SQUARES + 1, _SQUARES + 6)
RESIDUAL = DIFFERENCE + 1  # the residual of the target's rating, minus the target's bias
STATISTIC_COUNT = RESIDUAL + 1


class Marks(NamedTuple):
    """The opposite node's visible ratings, and its row in the similarity cache."""

    residuals: np.ndarray  # by rater; 0 for an unmarked one
    scale: float  # fixed-point scale of the sums, or 0 to sum in float32
    first_entry: int  # start of the node's row in the cache's table
    entry_count: int
    # A cached sum covers the node's scanned ratings. If one of them is hidden, these are its mark
    # and the rater that replaces it in the scan; otherwise 0 and -1.
    hidden_mark: np.float32
    substitute: int


@jitable_inline
def compare_neighbors(
    target: Target, opposite: Target, edge_K: np.ndarray, statistics_SK: np.ndarray
) -> None:
    """Write the similarity of `opposite` to each neighbor along `edge_K` to `statistics_SK`.

    The row length of `statistics_SK` must be a multiple of WIDTH.
    """
    table, marks = target.table, _get_marks(opposite, target.table)
    for k in range(len(edge_K)):
        edge = np.uint64(edge_K[k])
        _prefetch_neighbor(opposite, marks, np.uint32(table.rows.neighbours[edge]))
        statistics_SK[RESIDUAL, k] = compute_residual(table, opposite.table, edge) - target.bias
    for k in range(len(edge_K)):
        _write_sums(target, opposite, marks, np.uint64(edge_K[k]), statistics_SK[:, k])
    _derive_statistics(opposite, statistics_SK, len(edge_K))


@jitable_inline
def _get_marks(opposite: Target, other: NodeTable) -> Marks:
    """Return the marks of `opposite`, whose neighbors are in `other`. May fill its cache row."""
    table, cache, buffers, node = opposite.table, opposite.cache, opposite.buffers, opposite.node
    scan, edge = get_scan(table, node), opposite.hidden_edge
    hidden_mark, substitute = np.float32(0), -1
    if edge >= 0 and get_scan_key(table.rows.neighbours[edge]) <= scan.last_key:
        hidden_mark = encode_mark(compute_residual(table, other, np.uint64(edge)))
        if scan.sample_index >= 0:
            offset = table.samples.substitute_L[scan.sample_index]
            substitute = table.rows.neighbours[scan.start + offset]
    # Sums over the ratings before a cutoff are never cached, so they need no fixed point.
    is_cacheable = opposite.cutoff == np.inf and opposite.visible_count >= MIN_DEGREE
    scale = table.fixed_point_scale if is_cacheable else 0.0
    row = similarity_cache.acquire_row(table, other, cache, node, buffers.fill) if scale else (0, 0)
    return Marks(buffers.marks, scale, row[0], row[1], hidden_mark, substitute)


@jitable_inline
def _prefetch_neighbor(opposite: Target, marks: Marks, neighbor: int) -> None:
    """Prefetch the cached sums of `neighbor`, or the start of its row if it has none."""
    rows, cache = opposite.table.rows, opposite.cache
    rank = get_rank(cache, neighbor)
    if 0 <= rank < marks.entry_count:
        simd.prefetch_element(cache.sums_TS, (marks.first_entry + rank) * SUM_COUNT)
        simd.prefetch_element(cache.sums_TS, (marks.first_entry + rank + 1) * SUM_COUNT - 1)
        return
    start = rows.indptr[neighbor]
    simd.prefetch_range(rows.neighbours, start, start + _PREFETCHED_RATINGS)
    if rank < 0:
        simd.prefetch_element(rows.levels, start)
    else:
        start = cache.error_indptr_C[rank]
        simd.prefetch_range(cache.error_E, start, start + _PREFETCHED_RATINGS)


@jitable_inline
def _write_sums(
    target: Target, opposite: Target, marks: Marks, edge: np.uint64, statistics_S: np.ndarray
) -> None:
    """Write the sums that compare `opposite` with the neighbor along `edge` to `statistics_S`.

    The rating of `edge` is excluded.
    """
    table, other, cache, node = target.table, opposite.table, opposite.cache, target.node
    neighbor, rating = np.uint32(table.rows.neighbours[edge]), table.values[table.rows.levels[edge]]
    rank = get_rank(cache, neighbor)
    if rank >= 0:
        c = np.uint16(rank)
        errors, last_key = cache.error_E[cache.error_indptr_C[c] :], np.int64(cache.last_key_C[c])
        total, squares = cache.moments_C2[c, 0], cache.moments_C2[c, 1]
    else:
        errors, last_key = target.buffers.errors, get_scan(other, neighbor).last_key
        total, squares = compute_errors(other, table, neighbor, errors)
    # The mean of `node` includes the pair's own rating, so this error must cancel exactly.
    is_scanned, node_error = get_scan_key(node) <= last_key, rating - table.means[node]
    node_total, node_squares = compute_moments(node_error)
    total, squares = total - is_scanned * node_total, squares - is_scanned * node_squares
    scan_count = min(other.rows.indptr[neighbor + 1] - other.rows.indptr[neighbor], MAX_SCAN)
    count = scan_count - is_scanned

    if not marks.scale or count < MIN_DEGREE:
        raters = get_scan(other, neighbor).neighbors
        sums = _sum_overlap(marks, raters, errors, _keep_floating_point)
    else:
        if 0 <= rank < marks.entry_count:
            entry = marks.first_entry + rank
            fixed = simd.load_slice(cache.sums_TS, entry * SUM_COUNT, SUM_COUNT)
            hidden_mark = marks.hidden_mark * np.float32(is_scanned)
            fixed -= round_terms(hidden_mark, node_error, marks.scale)
            if marks.substitute >= 0 and get_scan_key(marks.substitute) <= last_key:
                fixed += _round_substitute_terms(table, marks, neighbor)
        else:
            raters = get_scan(other, neighbor).neighbors
            fixed = _sum_overlap(marks, raters, errors, _round_to_fixed_point)
            similarity_cache.record_miss(cache, opposite.node, rank, scan_count)
        sums = simd.convert_to_floats(fixed) * (1 / marks.scale)
    for s in range(SUM_COUNT):
        statistics_S[s] = sums[s]
    statistics_S[_COUNT], statistics_S[_TOTAL] = count, total / MOMENT_SCALE
    statistics_S[_SQUARES] = squares / MOMENT_SCALE


@jitable_inline
def _derive_statistics(opposite: Target, statistics_SK: np.ndarray, neighbor_count: int) -> None:
    """Compute rows BIAS to DIFFERENCE of `statistics_SK` from its sums.

    The sums are first centered on the biases of the neighbor and of `opposite`.
    """
    for k in range(0, neighbor_count, WIDTH):
        overlap, count = _load_row(statistics_SK, OVERLAP, k), _load_row(statistics_SK, _COUNT, k)
        errors, mark_sum = _load_row(statistics_SK, _ERRORS, k), _load_row(statistics_SK, _MARKS, k)
        total = _load_row(statistics_SK, _TOTAL, k)
        bias, centered = total / (count + SHRINKAGE), mark_sum - opposite.bias * overlap
        squares = _load_row(statistics_SK, _SQUARES, k) + bias * (bias * count - 2 * total)
        error_squares = _load_row(statistics_SK, _ERROR_SQUARES, k)
        error_squares = error_squares + bias * (bias * overlap - 2 * errors)
        mark_squares = _load_row(statistics_SK, _MARK_SQUARES, k)
        mark_squares = mark_squares - opposite.bias * (centered + mark_sum)
        product = _load_row(statistics_SK, _PRODUCTS, k) - opposite.bias * errors - bias * centered
        correlation = product / simd.compute_sqrt((error_squares + 1) * (mark_squares + 1))
        derived = (
            bias,
            (squares + SHRINKAGE) / (count + SHRINKAGE),
            correlation * 4 * overlap / (overlap + OVERLAP_SHRINKAGE),
            3 * overlap / simd.compute_sqrt((count + 1) * (opposite.visible_count + 1)),
            2 * (centered - errors + bias * overlap) / (overlap + SHRINKAGE),
        )
        for s in range(len(derived)):
            simd.store_slice(statistics_SK[BIAS + s], k, derived[s])


@jitable_inline
def _load_row(statistics_SK: np.ndarray, row: int, k: int) -> Any:
    return simd.load_slice(statistics_SK[row], k, WIDTH)


@jitable_inline
def _sum_overlap(marks: Marks, raters: np.ndarray, errors: np.ndarray, convert: Callable) -> Any:
    """Return a vector of six sums over the `raters` that have a mark.

    The summed terms are 1, error, mark, error * mark, error ** 2 and mark ** 2. `convert` is
    applied to each term.
    """
    zeros = convert(marks, simd.broadcast_scalar(0))
    sums, start = (zeros, zeros, zeros, zeros, zeros, zeros), 0
    while start + WIDTH < len(raters):
        mark = simd.gather_vector(marks.residuals, raters, start)
        sums = _add_terms(marks, sums, mark, simd.load_slice(errors, start, WIDTH), convert)
        start += WIDTH
    remaining = len(raters) - start
    mark = simd.gather_prefix(marks.residuals, raters, start, remaining)
    sums = _add_terms(marks, sums, mark, simd.load_slice(errors, start, remaining), convert)
    return simd.sum_lanes((*sums, zeros, zeros))


@jitable_inline
def _add_terms(marks: Marks, sums: tuple, mark: Any, error: Any, convert: Callable) -> tuple:
    error = simd.select_nonzero_lanes(mark, error)
    return (
        sums[0] + convert(marks, simd.select_nonzero_lanes(mark, 1)),
        sums[1] + convert(marks, error),
        sums[2] + convert(marks, mark),
        sums[3] + convert(marks, error * mark),
        sums[4] + convert(marks, error * error),
        sums[5] + convert(marks, mark * mark),
    )


@jitable_inline
def _keep_floating_point(marks: Marks, terms: Any) -> Any:
    return terms


@jitable_inline
def _round_to_fixed_point(marks: Marks, terms: Any) -> Any:
    return simd.round_to_integers(terms * marks.scale)


@jitable_inline
def _round_substitute_terms(table: NodeTable, marks: Marks, neighbor: int) -> Any:
    edge = find_edge(table.rows, marks.substitute, neighbor)
    mark = marks.residuals[marks.substitute] * np.float32(edge >= 0)
    error = table.values[table.rows.levels[edge]] - table.means[marks.substitute]
    return round_terms(mark, error, marks.scale)
