"""ECE, and RMSE, MAE and NMAE from sums that can be reduced across batches and workers."""

import math

import numpy as np
import torch
from torch import Tensor

from distmc.data.rating_scale import RatingScale

BIN_COUNT = 10
Values = Tensor | np.ndarray


def sum_errors(rating_B: Values, prediction_B: Values, level_value_B: Values) -> Tensor:
    """Return the sum of squared errors, the sum of absolute errors, and the rating count.

    The squared errors compare `prediction_B` with `rating_B`, and the absolute errors compare
    `level_value_B` with `rating_B`.
    """
    rating, prediction, level = (
        torch.asarray(values, dtype=torch.float64, copy=True)
        for values in (rating_B, prediction_B, level_value_B)
    )
    errors = ((prediction - rating).square(), (level - rating).abs(), torch.ones_like(rating))
    return torch.stack(errors).sum(1)


def compute_error_metrics(sums: Tensor, scale: RatingScale) -> dict[str, float]:
    """Return RMSE, MAE and NMAE from a result of `sum_errors`."""
    squared, absolute, count = sums.tolist()
    mae = absolute / count
    return {"rmse": math.sqrt(squared / count), "mae": mae, "nmae": mae / scale.random_guess_mae}


def compute_calibration_error(probability_BR: np.ndarray, level_B: np.ndarray) -> float:
    """Return the maximum over rating levels of the expected calibration error (ECE).

    A level's predicted probabilities are split into bins of equal width. Its ECE is the absolute
    difference between a bin's mean probability and the level's frequency in that bin, averaged
    over the ratings.
    """
    errors = []
    for level, probability_B in enumerate(probability_BR.T):
        bin_B = (probability_B * BIN_COUNT).astype(int).clip(0, BIN_COUNT - 1)
        errors.append(np.abs(np.bincount(bin_B, probability_B - (level_B == level))).sum())
    return float(max(errors)) / len(level_B)
