import numpy as np
import pytest
from sklearn.calibration import calibration_curve

from distmc.evaluation.ratings import compute_calibration_error


def test_calibration_error_matches_scikit_learn_curve_of_worst_level():
    rng = np.random.default_rng(0)
    calibrated = rng.dirichlet([1, 2, 3], 50_000)
    level = (rng.random((len(calibrated), 1)) > calibrated.cumsum(1)).sum(1)
    assert compute_calibration_error(calibrated, level) < 0.01

    overconfident = calibrated**2 / (calibrated**2).sum(1, keepdims=True)
    errors = []
    for r, probability in enumerate(overconfident.T):
        frequency, mean = calibration_curve(level == r, probability, n_bins=10)
        counts = np.histogram(probability, 10, (0, 1))[0]
        errors.append(counts @ np.abs(frequency - mean) / len(level))
    assert compute_calibration_error(overconfident, level) == pytest.approx(max(errors))
