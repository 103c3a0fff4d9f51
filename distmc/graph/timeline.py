"""The graph's timeline: the timestamp of the first rating in each hour that has ratings.

The last timestamp is the reference time for the age of every rating, so the timeline must exclude
outliers.
"""

from collections.abc import Sequence

import numpy as np

HOUR, DAY = 3600.0, 86400.0
MAX_OUTLIER_FRACTION = 0.01
OUTLIER_RATE_RATIO = 0.05  # relative to the mean rate between the 5th and 95th percentiles
MIN_OUTLIER_GAP = DAY

Hours = tuple[np.ndarray, np.ndarray]  # a timeline, and the rating count of each hour


def count_by_hour(times: np.ndarray) -> Hours:
    """Return the timeline of the finite `times`, and the count in each hour."""
    times = np.sort(times[np.isfinite(times)])
    return _sum_by_hour(times, np.ones(len(times), np.int64))


def merge_hours(parts: Sequence[Hours]) -> Hours:
    """Combine results of `count_by_hour`."""
    times, counts = map(np.concatenate, zip(*parts, strict=True))
    return _sum_by_hour(times[order := times.argsort()], counts[order])


def _sum_by_hour(sorted_times: np.ndarray, counts: np.ndarray) -> Hours:
    offsets = np.flatnonzero(np.diff(np.floor(sorted_times / HOUR), prepend=-np.inf) > 0)
    return sorted_times[offsets], np.add.reduceat(counts, offsets)


def drop_late_outliers(timeline: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Truncate `timeline` where the relative rating rate stays below OUTLIER_RATE_RATIO.

    `counts` are the ratings per hour. At most MAX_OUTLIER_FRACTION of the ratings, or one rating,
    are dropped.
    """
    if len(timeline) < 3:
        return timeline
    totals = counts.cumsum()
    low, high = totals.searchsorted(totals[-1] * np.array([0.05, 0.95]))
    high = min(high, len(timeline) - 2)
    rate = (totals[high] - totals[low]) / max(timeline[high] - timeline[low], HOUR)
    min_end = totals.searchsorted(totals[-1] - max(1, MAX_OUTLIER_FRACTION * totals[-1]))
    excess = totals - OUTLIER_RATE_RATIO * rate * (timeline - timeline[0])
    end = min_end + excess[min_end:].argmax()
    return timeline[: end + 1] if timeline[-1] - timeline[end] > MIN_OUTLIER_GAP else timeline
