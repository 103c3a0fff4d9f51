"""Detect outlier ratings, such as a sentinel 999 or -1 that means "not rated"."""

import numpy as np

MIN_GAP_RATIO = 3  # minimum gap before an outlier, as a multiple of the scale's size
MAX_SINGLE_FRACTION = 1 / 3  # of the ratings, if all outliers have the same value
MAX_MIXED_FRACTION = 0.05  # of the ratings, if the outliers have several values
HIGH_SENTINELS = (9, 88, 98, 99, 255, 999, 9999)


def find_rating_range(values: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum of the sorted, distinct `values`, excluding outliers."""
    for end in range(max(2, len(values) - 3), len(values)):
        if values[end] > 1.5 * values[end - 1] and np.isin(values[end:], HIGH_SENTINELS).all():
            values, counts = values[:end], counts[:end]
            break
    if len(values) > 3 and values[-1] >= 3:
        is_zero_inflated = counts[0] == counts.max() > 10 * counts[1] < 10 * counts[-1]
        if values[0] <= -1 < 0 <= values[1] or (values[0] == 0 and is_zero_inflated):
            values, counts = values[1:], counts[1:]
    median = int(np.searchsorted(counts.cumsum(), (total := counts.sum()) / 2))
    low, high = _expand_range(values, median, median)
    outlier_count = total - counts[low : high + 1].sum()
    distinct_count = len(values) - high + low - 1
    # Two or three widely spaced levels, such as 0, 50 and 100, are a valid scale.
    are_rare = outlier_count <= max(MAX_MIXED_FRACTION * total, distinct_count) < total / 2
    is_sentinel = distinct_count == 1 and high - low > 1
    is_sentinel = is_sentinel and outlier_count <= MAX_SINGLE_FRACTION * total
    low, high = (low, high) if high > low and (are_rare or is_sentinel) else (0, -1)
    return float(values[low]), float(values[high])


def _expand_range(values: np.ndarray, low: int, high: int) -> tuple[int, int]:
    while True:
        size = max(abs(values[low]), abs(values[high]), values[high] - values[low])
        gap = max(MIN_GAP_RATIO * size, 10)  # at least 10, so that 1 and 10 share a scale
        new_low = int(values.searchsorted(values[low] - gap))
        new_high = int(values.searchsorted(values[high] + gap, "right")) - 1
        if (new_low, new_high) == (low, high):
            return low, high
        low, high = new_low, new_high
