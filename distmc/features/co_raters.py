"""Weighted sums over the three-hop walks from a user to a candidate item.

A walk goes from the user to one of their items, to a *co-rater* of that item, to the candidate. Its
middle hop is an inner edge of the pair's subgraph. The first two hops are the same for all
candidates of a request, so they are computed once and summed per co-rater under several weightings.

Suffixes: F features, U users, P co-raters, R raters, W walks, V vector lanes.
"""

from typing import Any, NamedTuple

import numpy as np

from distmc.features import snapshot
from distmc.features.snapshot import UNROLL, LatestRatings, Snapshot, list_latest_ratings
from distmc.features.time_decay import compute_decay
from distmc.graph.csr import Adjacency
from distmc.graph.lookup import count_edges_before
from distmc.graph.timeline import DAY
from distmc.runtime import simd
from distmc.runtime.jit import jitable, jitable_inline
from distmc.runtime.simd import WIDTH

MAX_ITEMS = 48  # a user's latest items that are followed
MAX_RATERS = 192  # an item's latest raters that are followed
_MAX_CO_RATERS = MAX_ITEMS * MAX_RATERS

# Feature indices. The first eight are also summed per co-rater, as one SIMD vector,
# and differ in how they weight the item that the user and the co-rater have in common.
_COUNT, _COSINE, _RARE, _LAST, _RECENT, _COHORT, _AGREEMENT, _RATING = range(8)
_COSINE_NORMALIZED, _RARE_NORMALIZED, _SQUARES, _CUBES, _COVERAGE = range(8, 13)
_COSINE_DECAYED, _COHORT_DECAYED, _SEQUENTIAL, _SAME_SESSION = range(13, 17)
FEATURE_COUNT = _SAME_SESSION + 1


class CoRaterTable(NamedTuple):
    """Walk sums, with a row per co-rater of one request, or per user if the graph is small."""

    row_U: np.ndarray  # a co-rater's row, else 0 (a row of zeros); empty for a small graph
    user_P: np.ndarray
    sums_PV: np.ndarray
    age_P: np.ndarray  # age of the co-rater's rating of the user's latest common item
    scale_P: np.ndarray  # inverse square root of the co-rater's degree; 0 until first used
    row_W: np.ndarray  # the row that each two-hop walk reached
    raters: LatestRatings  # scratch buffers for the second hop


@jitable
def allocate_table(user_count: int) -> CoRaterTable:
    capacity = min(_MAX_CO_RATERS + 2, user_count)
    return CoRaterTable(
        np.zeros(user_count if user_count > capacity else 0, np.uint16),
        np.empty(capacity, np.uint32),
        np.zeros((capacity, WIDTH), np.float32),
        np.empty(capacity),
        np.zeros(capacity, np.float32),
        np.empty(_MAX_CO_RATERS + UNROLL, np.uint32),
        snapshot.allocate_ratings(MAX_RATERS),
    )


@jitable_inline
def clear_table(table: CoRaterTable, row_count: int, walk_count: int, new_cutoff: bool) -> None:
    """Zero the rows of `table` that the previous request wrote.

    A table with a row per user keeps `scale_P` unless `new_cutoff` is set.
    """
    if len(table.row_U):
        for row in range(1, row_count):
            table.row_U[table.user_P[row]], table.scale_P[row] = 0, 0
            _clear_sums(table, row)
        return
    if new_cutoff:
        table.scale_P.fill(0)
    if 2 * walk_count > len(table.sums_PV):
        for row in range(len(table.sums_PV)):
            _clear_sums(table, row)
    else:
        for row in table.row_W[:walk_count]:
            _clear_sums(table, row)


@jitable_inline
def walk_to_co_raters(
    graph: Snapshot, user: int, history: LatestRatings, item_count: int, table: CoRaterTable
) -> tuple[int, int, float]:
    """Sum the first two hops from the first `item_count` ratings of `history` into `table`.

    Returns the table's row count, the walk count, and a third of the rated items' mean log degree.
    """
    raters, item_degree = table.raters, 0.0
    has_times, row_count, walk_count = len(graph.by_item.times) > 0, 1, 0
    for k in range(item_count):
        row_R = table.row_W[walk_count:]  # contains user indices until they are mapped to rows
        output = LatestRatings(row_R, raters.levels, raters.ages)
        count, degree = list_latest_ratings(graph, graph.by_item, history.neighbors[k], -1, output)
        prefetch_row_end(graph.by_item, history.neighbors[min(k + 1, item_count - 1)])
        walk_count += count
        item_degree += np.log(degree) / 3 / item_count
        for r in range(count, count + UNROLL):
            row_R[np.uint64(r)] = user  # padding: walks back to the user are dropped below
        for r in range(count + UNROLL if len(table.row_U) else 0):
            co_rater = row_R[r]
            if table.row_U[co_rater] == 0:
                table.row_U[co_rater], table.user_P[row_count] = row_count, co_rater
                row_count += 1
            row_R[r] = table.row_U[co_rater]
        age, weight = history.ages[k], 1 / np.sqrt(degree)
        last = has_times * weight / (item_count - k)
        recent = has_times * weight * compute_decay(age / (30 * DAY))
        rated = weight * graph.values[history.levels[k]]
        terms = simd.pack_scalars((1, weight, weight * weight, last, recent, 0, 0, rated))
        cohort = simd.pack_scalars((0, 0, 0, 0, 0, weight * 7 * DAY))
        agreement = simd.pack_scalars((0, 0, 0, 0, 0, 0, rated))
        for block in range((count + UNROLL - 1) // UNROLL):
            r = block * UNROLL
            rows = row_R[r], row_R[r + 1], row_R[r + 2], row_R[r + 3]  # see `simd.add_to_row`
            for n in range(UNROLL):
                added = terms + agreement * graph.values[raters.levels[np.uint64(r + n)]]
                if has_times:
                    table.age_P[rows[n]] = rater_age = raters.ages[np.uint64(r + n)]
                    added += cohort / (7 * DAY + abs(rater_age - age))
                simd.add_to_row(table.sums_PV, rows[n], added)
    _clear_sums(table, _get_row(table, user))
    return row_count, walk_count, item_degree


@jitable_inline
def sum_walks(
    graph: Snapshot, table: CoRaterTable, raters: LatestRatings, count: int, walks_F: np.ndarray
) -> None:
    """Sum the rows of `table` over the first `count` of a candidate's `raters` (the third hop).

    Writes the resulting walk features to `walks_F`.
    """
    scaled = normalized = squares = cubes = reached = temporal = simd.broadcast_scalar(0)
    for r in range(count):
        row = _get_row(table, raters.neighbors[r])
        sums = simd.load_row(table.sums_PV, row)
        if table.scale_P[row] == 0:
            if sums[_COUNT] == 0:  # not a co-rater; degrees are computed lazily, as most are unused
                continue
            degree = count_edges_before(graph.by_user, raters.neighbors[r], graph.cutoff)
            table.scale_P[row] = 1 / np.sqrt(degree)
        term = sums * table.scale_P[row]
        scaled, normalized = scaled + term, normalized + term * table.scale_P[row]
        squares, cubes = squares + term * term, cubes + term * term * term
        reached += simd.select_nonzero_lanes(sums, 1)
        if len(graph.by_item.times):
            decayed, last = term * compute_decay(raters.ages[r] * (1 / (30 * DAY))), sums[_LAST]
            # Time between the co-rater's ratings of the latest common item and the candidate.
            interval = abs(table.age_P[row] - raters.ages[r])
            divisors = 1 + simd.pack_scalars((0, 0, 1 / (7 * DAY), 1 / 120)) * interval
            temporal += (
                simd.pack_scalars((decayed[_COSINE], decayed[_COHORT], last, last)) / divisors
            )
    if reached[_COUNT] == 0:
        return
    coverage = reached[_COUNT] / count
    others = normalized[_COSINE], normalized[_RARE], squares[_COSINE], cubes[_COUNT], coverage
    simd.store_slice(walks_F, 0, _apply_signed_log(scaled))
    simd.store_slice(walks_F, _COSINE_NORMALIZED, _apply_signed_log(simd.pack_scalars(others)))
    temporal = _apply_signed_log(temporal)
    for n in range(FEATURE_COUNT - _COSINE_DECAYED):
        walks_F[_COSINE_DECAYED + n] = temporal[n]


@jitable_inline
def prefetch_row_end(rows: Adjacency, node: int) -> None:
    """Prefetch the last MAX_RATERS ratings of `node` if `rows` has no timestamps.

    Without timestamps, the end of a row is treated as its latest ratings.
    """
    end = rows.indptr[node + 1]
    first = max(rows.indptr[node], end - MAX_RATERS)
    if len(rows.times) == 0:
        simd.prefetch_range(rows.neighbours, first, end)
        simd.prefetch_range(rows.levels, first, end)


@jitable_inline
def _clear_sums(table: CoRaterTable, row: int) -> None:
    simd.store_slice(table.sums_PV, np.int64(row) * WIDTH, simd.broadcast_scalar(0))


@jitable_inline
def _get_row(table: CoRaterTable, user: int) -> np.uint32:
    return np.uint32(table.row_U[user] if len(table.row_U) else np.uint32(user))


@jitable_inline
def _apply_signed_log(sums: Any) -> Any:
    return simd.copy_sign(simd.compute_log(1 + 100 * simd.copy_sign(sums, 1)) * (1 / 3), sums)
