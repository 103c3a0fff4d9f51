"""Tests of the walk sums against a dense reference, for both layouts of the co-rater table."""

import numpy as np
import pytest

from distmc.features import co_raters, walks
from distmc.features.quantization import FEATURE_STEP
from distmc.features.time_decay import compute_decay
from distmc.graph.timeline import DAY, HOUR
from tests.sampling.test_featurized import ROUNDING, make_requests, make_sampler
from tests.support import STARS

USERS, ITEMS = 500, 120


def generate_ratings(has_timestamps):
    """Return ratings in which some rows exceed `co_raters.MAX_ITEMS` and `co_raters.MAX_RATERS`."""
    rng = np.random.default_rng(0)
    cells = np.argwhere(
        rng.random((USERS, ITEMS)) < np.outer(rng.random(USERS), rng.random(ITEMS) + 0.5)
    )
    times = rng.permutation(len(cells)) * 200.0 if has_timestamps else np.full(len(cells), np.nan)
    return np.c_[cells, rng.integers(1, 6, len(cells)), times]


def compute_expected_walks(ratings, user, item, now):
    """Return one pair's walk features from the visible `ratings`, sorted by time."""
    has_timestamps, sums, common_age = np.isfinite(now), np.zeros((USERS, 8)), np.zeros(USERS)
    ratings = np.c_[
        ratings[:, :2], STARS.z_scores[ratings[:, 2].astype(int) - 1], now - ratings[:, 3]
    ]
    latest = ratings[ratings[:, 0] == user][-co_raters.MAX_ITEMS :]
    for k, (_, common_item, value, age) in reversed(list(enumerate(latest[::-1]))):
        raters = ratings[ratings[:, 1] == common_item]
        weight = len(raters) ** -0.5
        for co_rater, _, rater_value, rater_age in raters[-co_raters.MAX_RATERS :]:
            temporal = (
                1 / (1 + k),
                compute_decay(age / (30 * DAY)),
                1 / (1 + abs(rater_age - age) / (7 * DAY)),
            )
            terms = (
                1 / weight,
                1,
                weight,
                *(temporal if has_timestamps else (0, 0, 0)),
                value * rater_value,
                value,
            )
            sums[int(co_rater)] += weight * np.array(terms) * (co_rater != user)
            common_age[int(co_rater)] = rater_age
    raters = ratings[ratings[:, 1] == item][-co_raters.MAX_RATERS :]
    rater_indices, ages = raters[:, 0].astype(int), raters[:, 3]
    scale = np.bincount(ratings[:, 0].astype(int))[rater_indices] ** -0.5
    count, cosine, rare, _, _, cohort, _, _ = scaled = sums[rater_indices].T * scale
    decay, interval, last = (
        compute_decay(ages / (30 * DAY)),
        abs(common_age[rater_indices] - ages),
        sums[rater_indices, 3],
    )
    others = cosine * scale, rare * scale, cosine**2, count**3, (count > 0) / len(rater_indices)
    temporal = (
        cosine * decay,
        cohort * decay,
        last / (1 + interval / (7 * DAY)),
        last / (1 + interval / 120),
    )
    totals = np.nansum([*scaled, *others, *temporal], axis=1)
    return np.minimum(np.sign(totals) * np.log1p(100 * abs(totals)) / 3, 127 * FEATURE_STEP)


@pytest.mark.parametrize("has_timestamps", [False, True])
@pytest.mark.parametrize("user_count", [USERS, 2 * co_raters.MAX_ITEMS * co_raters.MAX_RATERS])
def test_walk_sums_match_dense_reference(has_timestamps, user_count):
    ratings = generate_ratings(has_timestamps)
    sampler = make_sampler(ratings, size=(user_count, ITEMS))
    pairs = np.random.default_rng(1).permutation(ratings[~(ratings[:, 3] < 20 * DAY)])[:12]
    rows = sampler.extract_subgraphs(make_requests(pairs))["walks"].to_pylist()
    ratings, timeline = ratings[np.argsort(ratings[:, 3], kind="stable")], sampler.graph.clock
    for (user, item, _, time), row in zip(pairs, rows, strict=True):
        is_hidden = (ratings[:, 3] >= time) | ((ratings[:, 0] == user) & (ratings[:, 1] == item))
        now = min(time, timeline[timeline < time][-1] + HOUR) if has_timestamps else np.nan
        expected = compute_expected_walks(ratings[~is_hidden], user, item, now)
        actual = FEATURE_STEP * np.array(row[walks.FIRST_WALK :])
        assert actual == pytest.approx(expected, **ROUNDING)
