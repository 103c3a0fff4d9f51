import numpy as np
import pytest

from distmc.graph.timeline import DAY, HOUR, count_by_hour, drop_late_outliers

YEAR = 365 * DAY
RNG = np.random.default_rng(0)
STEADY = RNG.uniform(0, YEAR, 20_000)


def find_timeline_end(*times):
    return drop_late_outliers(*count_by_hour(np.concatenate(times)))[-1]


@pytest.mark.parametrize(
    "outliers",
    [
        [2 * YEAR],
        [YEAR + 3 * DAY],
        [2 * YEAR] * 150,
        [2 * YEAR, 80 * YEAR],
        np.linspace(1.02, 3, 150) * YEAR,
    ],
    ids=["one", "near", "a batch", "two", "scattered"],
)
def test_late_outliers_are_dropped_from_timeline(outliers):
    assert find_timeline_end(STEADY, outliers) == pytest.approx(STEADY.max(), abs=HOUR)


@pytest.mark.parametrize(
    "times",
    [
        STEADY,
        STEADY[:50],
        YEAR * RNG.power(4, 20_000),
        STEADY // (7 * DAY) * (7 * DAY),
        np.r_[STEADY, 2 * YEAR + STEADY[:500] / 100],
        np.array([0, YEAR]),
    ],
    ids=["steady", "sparse", "growing", "weekly", "resumed", "two times"],
)
def test_timeline_without_outliers_is_not_truncated(times):
    assert find_timeline_end(times) == pytest.approx(times.max(), abs=HOUR)
