"""Tests of the subgraph features against dense references, and for target leakage."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distmc.config import SamplingSettings
from distmc.features import neighbors, walks
from distmc.features.neighbors import NODE_FEATURES, SUMMARY_FEATURES
from distmc.features.node_statistics import SHRINKAGE
from distmc.features.quantization import FEATURE_STEP
from distmc.graph.build import build_graph
from distmc.graph.timeline import DAY
from distmc.runtime.arrow import get_matrix_column
from distmc.sampling import featurized
from distmc.sampling.featurized import FeatureSubgraphSampler
from tests.support import STARS, make_encoded_table

USERS, ITEMS = 14, 12
ROUNDING = {"abs": 0.51 * FEATURE_STEP}
seeds = st.integers(0, 10_000)


def generate_ratings(seed, has_timestamps=True):
    """Return (user, item, rating, time) rows with tied and about 10% missing timestamps."""
    rng = np.random.default_rng(seed)
    cells = rng.permutation(np.argwhere(rng.random((USERS, ITEMS)) < 0.45))
    times = np.where(
        rng.random(len(cells)) < 0.9 * has_timestamps, DAY * rng.integers(0, 30, len(cells)), np.nan
    )
    return np.c_[cells, rng.integers(1, 6, len(cells)), times]


def make_sampler(ratings, timeline=None, size=(USERS, ITEMS), **settings):
    ratings = make_encoded_table(ratings)
    graph = build_graph(
        ratings, *size, STARS, has_timestamps=ratings["time"].null_count < len(ratings)
    )
    graph = graph if timeline is None else graph._replace(clock=timeline)
    return FeatureSubgraphSampler(
        graph,
        STARS,
        SamplingSettings(**settings),
        0,
        graph.extent._replace(time_quantiles=[0, 25 * DAY]),
    )


def make_requests(rows):
    return make_encoded_table(rows).drop_columns("rating").to_batches()[0]


def to_dense_matrix(ratings):
    matrix = np.full((USERS, ITEMS), np.nan)
    user, item, rating = ratings[:, :3].astype(int).T
    matrix[user, item] = STARS.z_scores[rating - 1]
    return matrix


def decode_features(row, column, names):
    values = FEATURE_STEP * np.reshape(row[column], (-1, len(names)))
    return dict(zip(names, values.T, strict=True))


@given(seeds, st.booleans(), st.booleans(), st.sampled_from([2, 100]))
def test_target_rating_does_not_leak_into_its_row(seed, has_timestamps, training, limit):
    (user, item, rating, time), *others = generate_ratings(seed, has_timestamps)
    timeline = make_sampler(others).graph.clock
    variants = ([], [(user, item, rating, time)], [(user, item, rating % 5 + 1, time + 3 * DAY)])
    rows = [
        make_sampler(
            others + target, timeline, neighbours=limit, considered=limit + 1
        ).extract_subgraphs(make_requests([(user, item, 0, time)]), seed, training)
        for target in variants
    ]
    assert rows[0].equals(rows[1])
    assert rows[0].equals(rows[2])


@given(seeds)
def test_target_rating_does_not_leak_into_features_of_negatives(seed):
    (user, item, _, _), *others = ratings = generate_ratings(seed, has_timestamps=False)
    candidates = np.array(
        [[item, *np.flatnonzero(np.isnan(to_dense_matrix(ratings)[int(user)]))]], "i4"
    )

    def compute_features(ratings):
        arguments = np.array([user], np.int32), np.array([np.inf]), np.array([np.nan]), np.zeros(1)
        requests = walks.WalkRequests(*arguments, candidates)
        return walks.compute_walk_features(
            make_sampler(ratings)._oov_graph, STARS.z_scores, requests
        )

    assert (compute_features(ratings) == compute_features(others)).all()


@given(seeds, st.integers(1, 29))
def test_walk_features_ignore_ratings_after_cutoff(seed, day):
    ratings = generate_ratings(seed)
    pairs = make_requests(
        [(u, i, 0, day * DAY) for u in range(-1, USERS) for i in range(-1, ITEMS)]
    )
    earlier = ratings[~(ratings[:, 3] >= day * DAY)]
    if np.isfinite(earlier[:, 3]).any():
        actual = [make_sampler(r).extract_subgraphs(pairs)["walks"] for r in (ratings, earlier)]
        assert actual[0].equals(actual[1])


@given(seeds)
def test_walk_counts_match_matrix_products(seed):
    ratings, cutoff = generate_ratings(seed), 20 * DAY
    rated = np.isfinite(to_dense_matrix(ratings[~(ratings[:, 3] >= cutoff)])).astype(float)
    pairs = np.argwhere(rated == 0)
    rows = make_sampler(ratings).extract_subgraphs(
        make_requests([(u, i, 0, cutoff) for u, i in pairs])
    )
    actual = FEATURE_STEP * get_matrix_column(rows, "walks")[:, walks.FIRST_WALK :]
    by_user, by_item = (np.maximum(rated.sum(axis), 1) ** -0.5 for axis in (1, 0))
    for feature, item_weight in enumerate([1, by_item, by_item**2]):
        expected = (rated * item_weight @ rated.T * by_user @ rated)[*pairs.T]
        assert actual[:, feature] == pytest.approx(np.log1p(100 * expected) / 3, **ROUNDING)


@given(seeds)
def test_node_features_match_dense_reference(seed):
    ratings = generate_ratings(seed)
    user, item = ratings[0, :2].astype(int)
    (row,) = make_sampler(ratings).extract_subgraphs(make_requests(ratings[:1])).to_pylist()
    summaries = decode_features({"both": row["context"][:-2]}, "both", SUMMARY_FEATURES)
    matrix = to_dense_matrix(ratings[1:])
    for axis, (oriented, node, opposite, node_type) in enumerate(
        [(matrix, user, item, "item"), (matrix.T, item, user, "user")]
    ):
        adjacent = np.flatnonzero(np.isfinite(oriented[node]))
        assert row[f"{node_type}s"] == [opposite, *adjacent]
        others = np.delete(oriented, node, axis=0)
        rated, raters = np.isfinite(others), np.isfinite(others[:, opposite])
        means = np.nansum(others, 0) / (rated.sum(0) + SHRINKAGE)
        weight = len(adjacent) + SHRINKAGE
        bias = (oriented[node] - means)[adjacent].sum() / weight
        expected = {"log degree": np.log1p(len(adjacent)) / 3, "bias": bias}
        for name, value in (expected | {"mean": oriented[node, adjacent].sum() / weight}).items():
            assert summaries[name][axis] == pytest.approx(value, **ROUNDING), name

        overlap = raters @ rated.astype(int)
        actual = decode_features(row, f"{node_type}_features", NODE_FEATURES)
        for name, values in {
            "log degree": np.log1p(rated.sum(0)) / 3,
            "mean": means,
            "rating": oriented[node],
            "residual": oriented[node] - means - bias,
            "log overlap": np.log1p(overlap) / 2,
            "cosine": 3 * overlap / np.sqrt((rated.sum(0) + 1) * (raters.sum() + 1)),
        }.items():
            assert actual[name][1:] == pytest.approx(values[adjacent], **ROUNDING), name


def test_sampler_selects_nearest_in_time_and_most_similar_neighbors():
    # User 0 rated items 1 to 9, a day apart. Item 0 correlates with item 2, and negatively with 3.
    ratings = [(0, item, 3, item * DAY) for item in range(1, 10)]
    for user, rating in enumerate([1, 5] * 5, start=1):
        ratings += [(user, 0, rating, 0), (user, 2, rating, 0), (user, 3, 6 - rating, 0)]
    pairs = make_requests([(0, 0, 0, 7.6 * DAY)])
    (row,) = make_sampler(ratings, neighbours=4).extract_subgraphs(pairs).to_pylist()
    assert row["items"] == [0, 2, 3, 7, 8]
    actual = decode_features(row, "item_features", NODE_FEATURES)
    assert np.sign(actual["correlation"][1:]).tolist() == [1, -1, 0, 0]
    assert actual["later"][1:].tolist() == [-1, -1, -1, 1]


def test_time_augmentation_matches_configured_fractions():
    ratings = generate_ratings(0)
    ratings = [*ratings[ratings[:, 3] < 15 * DAY].tolist(), (0, ITEMS, 3, 99 * DAY)]
    sampler = make_sampler(ratings, size=(USERS, ITEMS + 1), untimed=0.3, ahead=0.2)
    pairs = make_requests([(0, 0, 0, 20 * DAY)])
    rows = [
        sampler.extract_subgraphs(pairs, pass_index, training=True).to_pylist()[0]
        for pass_index in range(1000)
    ]
    missing_time_fraction = np.mean([row["context"][-2] == 0 for row in rows])
    future_fraction = np.mean([ITEMS not in row["items"] for row in rows])
    assert (missing_time_fraction, future_fraction) == pytest.approx(
        (0.3, 0.2 + featurized.COLD_START_FRACTION), abs=0.04
    )


def test_high_degree_nodes_have_bounded_subgraphs_and_correct_features():
    size, time = 100_000, 75_000  # user 0 rated every item, and every user rated item 0
    indices = np.arange(1, size)
    user, item = np.r_[0, indices, 0 * indices], np.r_[0, 0 * indices, indices]
    # Indexed by the other node. The first MAX_SCAN ratings of each long row are unrepresentative.
    stars = np.where(np.arange(size) < size // 4, 1, 3 + np.arange(size) % 3)
    ratings = np.c_[user, item, stars[user + item], user + item]
    sampler = make_sampler(ratings, size=(size, size), neighbours=10)
    (row,) = sampler.extract_subgraphs(make_requests([(0, 0, 0, time)])).to_pylist()
    assert len(row["users"]) == len(row["items"]) == 11

    z_scores = STARS.z_scores[stars - 1]
    summaries = decode_features({"both": row["context"][:-2]}, "both", SUMMARY_FEATURES)
    assert summaries["log degree"] == pytest.approx(np.log(size) / 3, **ROUNDING)
    assert summaries["fraction later"] == pytest.approx(1 - time / size, **ROUNDING)
    assert summaries["mean"] == pytest.approx(z_scores.mean(), abs=0.15)  # of a sample
    for node_type in ("user", "item"):
        adjacent = np.array(row[f"{node_type}s"][1:])
        assert set(adjacent) > set(range(time - 2, time + 3))
        actual = decode_features(row, f"{node_type}_features", NODE_FEATURES)
        for name, expected in {
            "log degree": 0,
            "rating": z_scores[adjacent],
            "later": np.sign(adjacent - time),
            "simultaneous": (adjacent == time).astype(float),
        }.items():
            assert actual[name][1:] == pytest.approx(expected, **ROUNDING), name


@pytest.mark.parametrize("cutoff_rank", [None, 6000, 700])
def test_long_row_sample_is_unbiased_over_visible_ratings(cutoff_rank):
    # Users with low indices rate 5 and late; those with high indices rate 1 and early.
    user = np.arange(8000)
    ratings = np.c_[user, 0 * user, 5 - 4 * (user >= 4000), DAY * (8000 - user)]
    cutoff = DAY * (cutoff_rank or np.inf)
    visible = STARS.z_scores[ratings[ratings[:, 3] < cutoff, 2].astype(int) - 1]
    rows = []
    for graph_ratings in (ratings, np.delete(ratings, 7900, 0)):
        sampler, time = make_sampler(graph_ratings, size=(8000, 1)), np.array([np.nan])
        times = featurized._build_times(time)._replace(item_cutoff_G=np.array([cutoff]))
        rows.append(sampler._build_columns(*np.int32([[7900], [0]]), np.uint64([0]), times))
    assert rows[0] == rows[1]
    mean = FEATURE_STEP * rows[0]["context"][0][len(SUMMARY_FEATURES) + neighbors.MEAN].as_py()
    assert mean == pytest.approx(visible.mean(), abs=0.05)
