"""Error breakdowns for details.json, from which a run's report is plotted."""

import zlib
from typing import Any

import numpy as np
import pyarrow as pa

from distmc.data.rating_scale import KNOT_COUNT, RatingScale

BIN_COUNT, GROUP_COUNT = 10, 500


def compute_calibration(prediction_B: np.ndarray, rating_B: np.ndarray) -> dict[str, list[float]]:
    """Return the mean prediction and the mean rating in each decile of `prediction_B`."""
    bins = np.array_split(np.argsort(prediction_B), min(BIN_COUNT, len(rating_B)))
    columns = {"prediction": prediction_B, "rating": rating_B}
    return {name: [values[rows].mean() for rows in bins] for name, values in columns.items()}


def compute_confusion(scale: RatingScale, rating_B: np.ndarray, level_B: np.ndarray) -> dict:
    """Return the confusion matrix (ratings by predicted levels) and the values on its axes.

    A scale of more than `KNOT_COUNT` levels is grouped by relation bin, labeled by the bin's mean.
    """
    group_R, weight_R = np.arange(len(scale)), scale.frequencies
    if len(scale) > KNOT_COUNT:
        group_R = np.unique(scale.relation_bins, return_inverse=True)[1]
    counts = np.zeros((group_R[-1] + 1,) * 2, int)
    cells = group_R[scale.find_levels(rating_B)], group_R[scale.find_levels(level_B)]
    np.add.at(counts, cells, 1)
    levels = np.bincount(group_R, weight_R * scale.values) / np.bincount(group_R, weight_R)
    return {"levels": levels.tolist(), "confusion": counts.tolist()}


def compute_rmse_by_degree(degree_B: np.ndarray, errors: dict[str, np.ndarray]) -> list[dict]:
    """Return the RMSE of each model in `errors`, in up to `BIN_COUNT` bins of `degree_B`.

    The first bin is degree 0, and the others are log-spaced.
    """
    edges = np.unique([0, *np.geomspace(1, degree_B.max() + 1, BIN_COUNT)[:-1].round()]).astype(int)
    group_B = edges.searchsorted(degree_B, "right") - 1
    counts = np.bincount(group_B)
    squares = {name: np.bincount(group_B, error_B**2) for name, error_B in errors.items()}
    return [
        {"from": int(edges[group]), "ratings": int(counts[group])}
        | {name: np.sqrt(sums[group] / counts[group]) for name, sums in squares.items()}
        for group in np.flatnonzero(counts)
    ]


def sum_errors_by_user(
    ids: pa.ChunkedArray, user_B: np.ndarray, error_B: np.ndarray, level_error_B: np.ndarray
) -> dict[str, Any]:
    """Sum the squared `error_B`, the absolute `level_error_B` and the count per user group.

    The paired bootstrap resamples these `GROUP_COUNT` groups. A user's group is a hash of the raw
    id in `ids`, so it does not depend on the seed.
    """
    raw_ids = ids.take(pa.array(user_B, mask=user_B < 0)).to_pylist()
    group_B = np.array([zlib.crc32((raw_id or "").encode()) % GROUP_COUNT for raw_id in raw_ids])
    terms = {"squared": error_B**2, "absolute": np.abs(level_error_B), "count": None}
    return {name: np.bincount(group_B, x_B, GROUP_COUNT).tolist() for name, x_B in terms.items()}
