import numpy as np
import pytest
import scikit_posthocs
from scipy import stats

from distmc.evaluation.comparison import Comparison, Result
from distmc.evaluation.significance import (
    compute_mean_and_margin,
    run_friedman_nemenyi,
    run_paired_bootstrap,
)
from distmc.reporting import tables


def test_margin_matches_scipy_t_interval():
    values = [0.81, 0.83, 0.86]
    mean, margin = compute_mean_and_margin(values)
    assert (mean - margin, mean + margin) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )


def test_paired_bootstrap_matches_scipy():
    rng = np.random.default_rng(0)
    count = rng.integers(1, 30, 300)
    first = count * rng.gamma(8, 0.1, 300)
    second = first * rng.normal(0.99, 0.1, 300)

    def compute_difference(first, second, count):
        return (first.sum() / count.sum()) ** 0.5 - (second.sum() / count.sum()) ** 0.5

    sums = (first, second, count)
    expected = stats.bootstrap(sums, compute_difference, paired=True, method="percentile", rng=rng)
    actual = run_paired_bootstrap(*sums, power=0.5, test_count=1)
    assert actual == pytest.approx(
        (compute_difference(*sums), *expected.confidence_interval), abs=7e-4
    )
    assert run_paired_bootstrap(*sums, power=0.5, test_count=5).low < actual.low


def test_friedman_nemenyi_matches_scipy_and_scikit_posthocs():
    errors = (np.random.default_rng(0).normal(size=(12, 5)) + np.arange(5) / 2).round(1)
    actual = run_friedman_nemenyi(errors)
    assert actual[1:3] == pytest.approx(tuple(stats.friedmanchisquare(*errors.T)))
    is_significant = (
        np.abs(np.subtract.outer(actual.ranks, actual.ranks)) > actual.critical_difference
    )
    assert is_significant.any()
    assert (
        is_significant == (scikit_posthocs.posthoc_nemenyi_friedman(errors).to_numpy() < 0.05)
    ).all()


def test_critical_difference_matches_deep_mmmf_paper():
    """Table 3 of the paper has 14 models on 3 data sets, and rounds q to 3.354."""
    actual = run_friedman_nemenyi(np.arange(42.0).reshape(3, 14))
    assert actual.critical_difference == pytest.approx(11.456, abs=2e-3)


def test_comparison_reports_significance_and_escapes_names():
    rng = np.random.default_rng(0)
    squared = rng.gamma(8, 1, 200)
    sums = {"best": squared, "a_b|<i>": squared + np.resize([-1, 1.01], 200), "poor": squared + 2}
    results = []
    for name, errors in sums.items():
        metrics = {"rmse": (errors.sum() / 2000) ** 0.5}
        results.append(Result("d", name, 0, metrics, {"squared": errors, "count": [10] * 200}))
    comparison = Comparison("rmse", results)
    assert [s.verdict for s in comparison.summaries] == ["leads", "within noise", "behind"]
    assert comparison.describe_significance() == [
        "On d, best has the lowest RMSE, but its difference from a_b|<i> is within noise."
    ]
    assert r"| a\_b\|\<i\> |" in tables.format_markdown(comparison)
    assert r"d & a\_b|<i> &" in tables.format_latex(comparison)
