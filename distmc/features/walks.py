"""Ranking features: a user's activity, an item's recent popularity, and the walks between them.

`co_raters.py` sums the walks. Only ratings before the cutoff are read, including for degrees.
Suffixes: G requests, C candidates, F features, N candidates by features, R raters.
"""

from typing import NamedTuple

import numpy as np

from distmc.features import co_raters, snapshot
from distmc.features.quantization import quantize_features
from distmc.features.snapshot import UNKNOWN_AGE, LatestRatings, Snapshot, list_latest_ratings
from distmc.features.time_decay import compute_decay
from distmc.graph.csr import Graph
from distmc.graph.lookup import count_edges_before, find_edge, get_edge_by_rank
from distmc.graph.timeline import DAY, HOUR
from distmc.runtime import simd
from distmc.runtime.jit import jitable_inline, jitable_no_alloc, kernel

TREND_SECONDS = (DAY, 4 * DAY, 14 * DAY, 60 * DAY, 365 * DAY)
RECENCY_RANKS = (1, 2, 4, 8, 16)  # the age of an item's nth latest rating is a feature
ACTIVITY_RATERS = 6  # the mean log degree of this many latest raters of an item is a feature

# Request features. _ITEM_AGE and the popularities describe the user's items when they were rated.
_HISTORY, _ITEM_DEGREE, _ACTIVITY, _IDLE, _TENURE, _ITEM_AGE = range(6)
_POPULARITY, _LAST_POPULARITY, _NORMALIZED_TIME, _DELAY, _REQUEST_WIDTH = range(6, 11)
# Candidate features.
_DEGREE, _MEAN, _AGE, _RARITY, _RATER_DEGREE, _TRENDS = range(_REQUEST_WIDTH, _REQUEST_WIDTH + 6)
_LATEST = _TRENDS + len(TREND_SECONDS)
FIRST_WALK = _LATEST + len(RECENCY_RANKS)
WALK_FEATURES = FIRST_WALK + co_raters.FEATURE_COUNT
_TREND_RATES = tuple(1 / seconds for seconds in TREND_SECONDS)


class WalkRequests(NamedTuple):
    user_G: np.ndarray
    cutoff_G: np.ndarray
    time_G: np.ndarray
    normalized_time_G: np.ndarray
    candidate_GC: np.ndarray


@kernel
def compute_walk_features(graph: Graph, values: np.ndarray, requests: WalkRequests) -> np.ndarray:
    """Return int8 features of shape (requests, candidates, WALK_FEATURES).

    `values` has the z-score of each rating level. The user's rating of the first candidate is
    hidden from the features of every candidate, as it would leak which candidate is the positive.
    """
    request_count, candidate_count = requests.candidate_GC.shape
    buffers = (
        co_raters.allocate_table(len(graph.by_user.indptr)),
        snapshot.allocate_ratings(co_raters.MAX_ITEMS),
        snapshot.allocate_ratings(co_raters.MAX_RATERS),
        np.zeros(_REQUEST_WIDTH),
        np.empty(candidate_count * WALK_FEATURES, np.float32),
    )
    output_GN = np.empty((request_count, candidate_count * WALK_FEATURES), np.int8)
    _featurize_requests(graph, values, requests, buffers, output_GN)
    return output_GN.reshape((request_count, candidate_count, WALK_FEATURES))


@jitable_no_alloc
def _featurize_requests(
    full_graph: Graph,
    values: np.ndarray,
    requests: WalkRequests,
    buffers: tuple[co_raters.CoRaterTable, LatestRatings, LatestRatings, np.ndarray, np.ndarray],
    output_GN: np.ndarray,
) -> None:
    user_G, cutoff_G, time_G, normalized_time_G, candidate_GC = requests
    table, history, raters, request_F, features_N = buffers
    by_user, by_item, _ = full_graph
    row_count, walk_count, previous = 1, 0, (-1, -1, 0.0)
    for g, user in enumerate(user_G):
        graph = snapshot.create_snapshot(full_graph, values, cutoff_G[g])
        hidden_edge = find_edge(by_user, user, candidate_GC[g, 0])
        if previous != (user, hidden_edge, graph.cutoff):
            co_raters.clear_table(table, row_count, walk_count, graph.cutoff != previous[2])
            previous = (user, hidden_edge, graph.cutoff)
            item_count, degree = list_latest_ratings(graph, by_user, user, hidden_edge, history)
            _featurize_user(graph, history, item_count, degree, request_F)
            result = co_raters.walk_to_co_raters(graph, user, history, item_count, table)
            row_count, walk_count, request_F[_ITEM_DEGREE] = result
        delay = time_G[g] - graph.now
        request_F[_NORMALIZED_TIME] = normalized_time_G[g]
        request_F[_DELAY] = _encode_age(delay) if delay >= 0 else 0
        for c, item in enumerate(candidate_GC[g]):
            next_item = candidate_GC[g, min(c + 1, candidate_GC.shape[1] - 1)]
            co_raters.prefetch_row_end(by_item, next_item)
            features_F = features_N[c * WALK_FEATURES :]
            for f in range(WALK_FEATURES):
                features_F[f] = request_F[f] if f < _REQUEST_WIDTH else 0
            target_edge = find_edge(by_item, item, user) if c == 0 else -1
            count, degree = list_latest_ratings(graph, by_item, item, target_edge, raters)
            if count:
                _featurize_candidate(graph, raters, count, degree, features_F)
                co_raters.sum_walks(graph, table, raters, count, features_F[FIRST_WALK:])
        quantize_features(features_N, output_GN[g])


@jitable_inline
def _featurize_user(
    graph: Snapshot, history: LatestRatings, item_count: int, degree: int, request_F: np.ndarray
) -> None:
    by_item, now = graph.by_item, graph.now
    request_F.fill(0)
    for k in range(item_count):
        item, age = history.neighbors[item_count - 1 - k], history.ages[item_count - 1 - k]
        request_F[_ACTIVITY] += compute_decay(age / (30 * DAY)) / 4
        if age < UNKNOWN_AGE:  # the item's age and recent popularity when the user rated it
            first_edge = get_edge_by_rank(by_item, by_item.indptr[item], 0)
            item_age = snapshot.compute_age(by_item.times, first_edge, now) - age
            degree_then = count_edges_before(by_item, item, now - age)
            degree_before = count_edges_before(by_item, item, now - age - 14 * DAY)
            popularity = np.log(1 + degree_then - degree_before)
            request_F[_ITEM_AGE] += _encode_age(item_age + DAY) / (item_count + 1)
            request_F[_POPULARITY] += popularity / (item_count + 1)
            request_F[_LAST_POPULARITY] += popularity / (1 + k) ** 2 / 2
    request_F[_HISTORY] = np.log1p(degree) / 2
    if item_count:
        request_F[_IDLE] = _encode_age(history.ages[item_count - 1])
        request_F[_TENURE] = _encode_age(history.ages[0])


@jitable_inline
def _featurize_candidate(
    graph: Snapshot, raters: LatestRatings, count: int, degree: int, features_F: np.ndarray
) -> None:
    """Write the candidate features of an item from its `degree` and its `count` latest `raters`."""
    if len(graph.by_item.times):
        _featurize_ages(raters.ages[:count], features_F)
    rater_count, activity, total = min(count, ACTIVITY_RATERS), 1.0, np.float32(0)
    for r in range(count - rater_count, count):
        activity *= count_edges_before(graph.by_user, raters.neighbors[r], graph.cutoff)
    for r in range(count):
        total += graph.values[raters.levels[r]]
    features_F[_DEGREE], features_F[_MEAN] = np.log(1 + degree) / 2, total / (count + 3)
    features_F[_RARITY] = 1 / np.sqrt(degree)
    features_F[_RATER_DEGREE] = np.log(activity) / rater_count - 1


@jitable_inline
def _featurize_ages(age_R: np.ndarray, features_F: np.ndarray) -> None:
    rates, trends = simd.pack_scalars(_TREND_RATES), simd.broadcast_scalar(0)
    for age in age_R:
        trends += compute_decay(rates * age)
    trends = simd.compute_log(1 + 10 * trends) * 0.5
    for n in range(len(TREND_SECONDS)):
        features_F[_TRENDS + n] = trends[n]
    for n, rank in enumerate(RECENCY_RANKS):
        if rank <= len(age_R) and age_R[-rank] < UNKNOWN_AGE:
            features_F[_LATEST + n] = 2 - _encode_age(age_R[-rank] + HOUR)
    features_F[_AGE] = _encode_age(age_R[0])


@jitable_inline
def _encode_age(seconds: float) -> float:
    """Return the scaled logarithm of the age `seconds`, which is 0 for one month.

    UNKNOWN_AGE is also encoded as 0, so that it adds no offset.
    """
    return np.log((seconds + 60) / (30 * DAY)) / 3 if abs(seconds) < UNKNOWN_AGE / 2 else 0.0
