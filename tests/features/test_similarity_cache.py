"""Tests that the similarity cache changes no output, and that similarities match a reference."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from distmc.data.rating_scale import RatingScale
from distmc.features import similarity_cache
from distmc.features.neighbors import NODE_FEATURES
from distmc.features.node_statistics import (
    MAX_SCAN,
    SHRINKAGE,
    choose_fixed_point_scale,
    get_scan_key,
)
from distmc.features.similarity import OVERLAP_SHRINKAGE
from distmc.graph.timeline import DAY
from tests.sampling.test_featurized import ROUNDING, decode_features, make_requests, make_sampler
from tests.support import STARS

SIZE = (1300, 60)
SKEWED = RatingScale(STARS.levels, (10**6, 100, 10, 1, 1), STARS.levels)


def generate_ratings(has_timestamps=False, is_transposed=False):
    """Return ratings whose item degrees range from below MIN_DEGREE to above MAX_SCAN."""
    rng = np.random.default_rng(0)
    cells = rng.permutation(np.argwhere(rng.random(SIZE) < np.linspace(0.01, 1, SIZE[1])))
    times = DAY * rng.integers(0, 99, len(cells)) if has_timestamps else np.full(len(cells), np.nan)
    return np.c_[cells[:, :: -1 if is_transposed else 1], rng.integers(1, 6, len(cells)), times]


def sort_by_scan_key(nodes):
    return np.array(sorted(nodes, key=get_scan_key))


def fill_cache(sampler, ratings):
    sampler.extract_subgraphs(make_requests(ratings[: similarity_cache.MIN_BATCH_PAIRS]))
    for cache in sampler._similarity_cache.get_node_caches(0):
        cache.countdown_C[:] = 0
    return sampler


def extract_uncached_rows(sampler, pairs, training):
    sampler, step = replace(sampler), similarity_cache.MIN_BATCH_PAIRS - 1
    rows = [
        sampler.extract_subgraphs(pairs.slice(s, step), 0, training)
        for s in range(0, len(pairs), step)
    ]
    assert not any(len(cache.rank_N) for cache in sampler._similarity_cache.get_node_caches(0))
    return pa.concat_batches(rows)


@pytest.mark.parametrize("has_timestamps", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("table_bytes", [20_000, similarity_cache.MAX_TABLE_BYTES])
def test_rows_do_not_depend_on_the_cache(monkeypatch, has_timestamps, is_transposed, table_bytes):
    monkeypatch.setattr(similarity_cache, "MAX_TABLE_BYTES", table_bytes)
    monkeypatch.setattr(similarity_cache, "MAX_NODES", 300)
    ratings = generate_ratings(has_timestamps, is_transposed)
    graph_ratings, pairs = ratings[200:], make_requests(ratings[:1000])  # rated and unrated pairs
    sampler = make_sampler(graph_ratings, size=SIZE[:: -1 if is_transposed else 1], neighbours=24)
    expected = extract_uncached_rows(sampler, pairs, training=True)
    assert sampler.extract_subgraphs(pairs, 0, training=True).equals(expected)
    assert fill_cache(sampler, ratings).extract_subgraphs(pairs, 0, training=True).equals(expected)
    for cache in sampler._similarity_cache.get_node_caches(0):
        assert cache.is_filled_C.any()
        assert 0 < cache.sums_TS.nbytes <= table_bytes
        assert len(cache.moments_C2) <= 300


def test_rows_do_not_depend_on_threads_or_pickling():
    ratings = generate_ratings()
    sampler, pairs = make_sampler(ratings, size=SIZE, neighbours=24), make_requests(ratings[:3200])
    expected = extract_uncached_rows(sampler, pairs, training=False)
    batches = [pairs.slice(start, 400) for start in range(0, len(pairs), 400)]
    with ThreadPoolExecutor(8) as pool:
        assert pa.concat_batches(list(pool.map(sampler.extract_subgraphs, batches))).equals(
            expected
        )
    restored = pickle.loads(pickle.dumps(sampler, protocol=5))
    assert restored.extract_subgraphs(pairs).equals(expected)


@pytest.mark.parametrize("user_offset", [0, MAX_SCAN - 1, MAX_SCAN, MAX_SCAN + 1])
def test_cached_target_rating_does_not_leak_into_its_row(user_offset):
    ratings, item = generate_ratings(), SIZE[1] - 2
    user = sort_by_scan_key(ratings[ratings[:, 1] == item, 0].astype(int))[user_offset]
    others = ratings[(ratings[:, 0] != user) | (ratings[:, 1] != item)].tolist()
    rows = []
    for target in ([], [(user, item, 1, np.nan)], [(user, item, 5, np.nan)]):
        sampler = fill_cache(make_sampler(others + target, size=SIZE), ratings)
        rows.append(sampler.extract_subgraphs(make_requests([(user, item, 0, np.nan)])))
        item_cache = sampler._similarity_cache.get_node_caches(0)[1]
        assert item_cache.is_filled_C[item_cache.rank_N[item]]
    assert rows[0].equals(rows[1])
    assert rows[0].equals(rows[2])


@pytest.mark.parametrize("scale", [STARS, SKEWED], ids=["fixed point", "float32"])
@pytest.mark.parametrize("item", [1, 30, SIZE[1] - 1])
def test_similarities_match_dense_reference(scale, item):
    assert bool(choose_fixed_point_scale(scale.z_scores)) == (scale is STARS)
    ratings = generate_ratings()
    user = int(ratings[ratings[:, 1] == item, 0].min())
    sampler = fill_cache(replace(make_sampler(ratings, size=SIZE), scale=scale), ratings)
    (row,) = sampler.extract_subgraphs(make_requests([(user, item, 0, np.nan)])).to_pylist()
    actual = decode_features(row, "item_features", NODE_FEATURES)

    matrix = np.full(SIZE, np.nan)
    matrix[*ratings[:, :2].astype(int).T] = scale.z_scores[ratings[:, 2].astype(int) - 1]
    totals, degrees = np.nansum(matrix, 1), np.isfinite(matrix).sum(1)
    marked = sort_by_scan_key(np.setdiff1d(np.flatnonzero(np.isfinite(matrix[:, item])), user))[
        :MAX_SCAN
    ]
    marks = matrix[:, item] - (totals - matrix[:, item]) / (degrees - 1 + SHRINKAGE)
    marks -= marks[marked].sum() / (len(marked) + SHRINKAGE)
    for index, neighbor in enumerate(row["items"][1:], start=1):
        raters = np.setdiff1d(
            sort_by_scan_key(np.flatnonzero(np.isfinite(matrix[:, neighbor])))[:MAX_SCAN], user
        )
        errors = matrix[:, neighbor] - totals / (degrees + SHRINKAGE)
        errors -= (bias := errors[raters].sum() / (len(raters) + SHRINKAGE))
        common_errors, common_marks = (
            values[np.intersect1d(raters, marked)] for values in (errors, marks)
        )
        correlation = (
            common_errors
            @ common_marks
            / np.sqrt((common_errors @ common_errors + 1) * (common_marks @ common_marks + 1))
        )
        variance = (errors[raters] @ errors[raters] + SHRINKAGE) / (len(raters) + SHRINKAGE)
        for name, expected in {
            "bias": bias,
            "log variance": np.log(variance),
            "correlation": 4
            * correlation
            * len(common_errors)
            / (len(common_errors) + OVERLAP_SHRINKAGE),
            "cosine": 3 * len(common_errors) / np.sqrt((len(raters) + 1) * (len(marked) + 1)),
            "difference": 2
            * (common_marks - common_errors).sum()
            / (len(common_errors) + SHRINKAGE),
        }.items():
            clipped = np.clip(expected, -127 / 32, 127 / 32)
            assert actual[name][index] == pytest.approx(clipped, **ROUNDING), name
