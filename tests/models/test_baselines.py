import numpy as np
import pytest
from sklearn.linear_model import Ridge

import distmc
from distmc.graph.build import build_graph
from distmc.graph.timeline import DAY
from distmc.models.baselines import ease, popularity
from tests.support import STARS, make_encoded_table, train_small_model


def test_popularity_counts_ratings_and_trending_ignores_future_ratings():
    ratings = [(0, 0, 3, 1), (1, 0, 3, 2), (2, 0, 3, 9), (0, 1, 3, 3)]
    graph = build_graph(make_encoded_table(np.array(ratings) * [1, 1, 1, 14 * DAY]), 3, 2, STARS)
    assert popularity.compute_popularity(graph, np.array([0, 1, -1])).astype(int).tolist() == [
        3,
        1,
        0,
    ]
    actual = popularity.compute_trending_scores(
        graph, np.array([0, 1, 1, 1]), 14 * DAY * np.array([4, 4, 3, np.nan]), 14
    )
    expected = [np.exp(-3) + np.exp(-2), np.exp(-1), 0, np.exp(-6)]
    assert np.exp(actual) == pytest.approx(expected, abs=1e-11)


def test_ease_matches_per_item_ridge_regression():
    rated = np.random.default_rng(0).random((40, 8)) < 0.4
    graph = build_graph(
        make_encoded_table([(*pair, 3) for pair in np.argwhere(rated)]), 40, 8, STARS
    )
    scores = ease.score_all_items(ease.fit_weights(graph, 5), graph, np.arange(40))
    for item in range(8):
        others = np.delete(rated, item, axis=1).astype(float)
        expected = Ridge(5, fit_intercept=False).fit(others, rated[:, item]).predict(others)
        assert scores[:, item] == pytest.approx(expected, abs=1e-5)


def test_ease_rejects_too_many_items(ratings, monkeypatch):
    monkeypatch.setattr(ease, "MAX_ITEMS", 100)
    with pytest.raises(distmc.DistmcError, match="ease supports at most 100 items"):
        train_small_model(ratings, "ease")
