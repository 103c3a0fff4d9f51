"""Confidence intervals and significance tests for differences between models."""

from typing import NamedTuple

import numpy as np
import scipy  # loads `scipy.stats` lazily, which saves half a second at import

ALPHA = 0.05
RESAMPLE_COUNT = 4000


def compute_mean_and_margin(values: list[float]) -> tuple[float, float | None]:
    """Return the mean of `values` and the half-width of its t interval (None for one value)."""
    if len(values) < 2:
        return values[0], None
    margin = scipy.stats.t.ppf(1 - ALPHA / 2, len(values) - 1) * scipy.stats.sem(values)
    return float(np.mean(values)), float(margin)


class ErrorDifference(NamedTuple):
    """A point estimate and its confidence interval."""

    estimate: float
    low: float
    high: float

    @property
    def contains_zero(self) -> bool:
        return self.low <= 0 <= self.high


def run_paired_bootstrap(
    first_G: np.ndarray, second_G: np.ndarray, count_G: np.ndarray, power: float, test_count: int
) -> ErrorDifference:
    """Estimate the error difference of two models, with a bootstrap confidence interval.

    `first_G` and `second_G` are the models' error sums per group, and `count_G` the rating counts.
    A model's error is `(sum / count) ** power`, and the result is the first minus the second.
    Groups are the resampling unit, because one user's ratings are not independent. The interval is
    Bonferroni-corrected for `test_count` tests.
    """
    sums_G3 = np.stack([first_G, second_G, count_G], axis=1)[count_G > 0]
    size, rng = len(sums_G3), np.random.default_rng(0)
    weight_RG = rng.multinomial(size, np.full(size, 1 / size), RESAMPLE_COUNT)
    first, second, count = np.vstack([sums_G3.sum(0), weight_RG @ sums_G3]).T
    deltas, tail = (first / count) ** power - (second / count) ** power, ALPHA / 2 / test_count
    return ErrorDifference(float(deltas[0]), *np.quantile(deltas[1:], [tail, 1 - tail]).tolist())


class FriedmanResult(NamedTuple):
    """The result of the Friedman test and of its Nemenyi post-hoc test."""

    ranks: list[float]  # each model's mean rank over the data sets
    chi_square: float
    p_value: float
    critical_difference: float  # smallest significant difference between mean ranks (Nemenyi)


def run_friedman_nemenyi(error_NK: np.ndarray) -> FriedmanResult:
    """Test K models on N data sets (Demšar, 2006), with Friedman's statistic corrected for ties."""
    rank_NK, (dataset_count, model_count) = scipy.stats.rankdata(error_NK, axis=1), error_NK.shape
    centered_NK = rank_NK - (model_count + 1) / 2
    total = np.square(centered_NK).sum()
    chi_square = (model_count - 1) * np.square(centered_NK.sum(0)).sum() / total if total else 0.0
    q = scipy.stats.studentized_range.ppf(1 - ALPHA, model_count, np.inf) / np.sqrt(2)
    return FriedmanResult(
        rank_NK.mean(0).tolist(),
        float(chi_square),
        float(scipy.stats.chi2.sf(chi_square, model_count - 1)),
        float(q * np.sqrt(model_count * (model_count + 1) / (6 * dataset_count))),
    )
