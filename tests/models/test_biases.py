import numpy as np
import pytest
from sklearn.linear_model import Ridge

from distmc.graph.build import build_graph
from distmc.models.biases import SHRINKAGE, Biases
from tests.support import STARS, make_encoded_table


def test_biases_match_ridge_regression():
    rng = np.random.default_rng(0)
    user, item = np.argwhere(rng.random((20, 15)) < 0.4).T
    rating = rng.integers(1, 6, len(user))
    graph = build_graph(make_encoded_table(np.c_[user, item, rating]), 20, 15, STARS)
    biases = Biases.fit(graph, STARS)
    design = np.c_[np.eye(20)[user], np.eye(15)[item]]
    ridge = Ridge(SHRINKAGE, fit_intercept=False).fit(design, rating - rating.mean())
    assert np.r_[biases.user, biases.item] == pytest.approx(ridge.coef_, abs=1e-4)
    prediction, _ = biases.predict(np.array([-1, 20]), np.array([3, -1]))
    assert prediction == pytest.approx(rating.mean() + np.array([biases.item[3], 0]))
