"""Aggregates and ranks the runs of several configs on several data sets."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from distmc.evaluation import significance
from distmc.evaluation.significance import ErrorDifference, FriedmanResult, compute_mean_and_margin
from distmc.storage.directory import StorageDirectory

COMPARISON_FILE = "comparison.json"
METRICS = ("rmse", "mae", "nmae")  # valid values of `Comparison.metric`


class Result(NamedTuple):
    """The test results of one run."""

    data: str
    config: str
    seed: int
    figures: dict[str, float]  # test metrics, and the training time as `seconds`
    sums: dict[str, list[float]]  # `squared`, `absolute` and `count`, per user group


class ConfigSummary(NamedTuple):
    """The results of one config on one data set, aggregated over seeds."""

    data: str
    config: str
    figures: dict[str, tuple[float, float | None]]  # mean and margin of error, per metric
    gap: ErrorDifference | None  # relative to the best config, for which it is None

    @property
    def verdict(self) -> str:
        if self.gap is None:
            return "leads"
        return "within noise" if self.gap.contains_zero else "behind"


@dataclass(frozen=True)
class Comparison:
    """The result of `distmc.compare`.

    Attributes:
        metric: The test metric that orders the configs: "rmse", "mae" or "nmae".
        results: One entry per data set, config and seed.
    """

    metric: str
    results: Sequence[Result]

    @classmethod
    def load(cls, directory: StorageDirectory) -> "Comparison":
        """Read the comparison from comparison.json in `directory`."""
        fields = json.loads(directory.read_bytes(COMPARISON_FILE))
        return cls(fields["metric"], [Result(*result) for result in fields["results"]])

    def list_values(self, field: str) -> list[Any]:
        """Return the distinct values of a `Result` field, in order of first appearance."""
        return list(dict.fromkeys(getattr(result, field) for result in self.results))

    @cached_property
    def summaries(self) -> list[ConfigSummary]:
        """One entry per data set and config, grouped by data set and sorted by `metric`."""
        return [
            summary for data in self.list_values("data") for summary in self._rank_configs(data)
        ]

    @cached_property
    def ranking(self) -> FriedmanResult | None:
        """The Friedman test, with ranks in the order of `list_values("config")`.

        None if there are fewer than two data sets or fewer than two configs.
        """
        datasets, configs = self.list_values("data"), self.list_values("config")
        if len(datasets) < 2 or len(configs) < 2:
            return None
        means = {(s.data, s.config): s.figures[self.metric][0] for s in self.summaries}
        error_NK = np.array([[means[data, config] for config in configs] for data in datasets])
        return significance.run_friedman_nemenyi(error_NK)

    def describe_significance(self) -> list[str]:
        """Return one sentence per data set on the bootstrap test, and one on the Friedman test."""
        lines, datasets = [], self.list_values("data")
        for data in datasets:
            best, *rest = (summary for summary in self.summaries if summary.data == data)
            tied = [summary.config for summary in rest if summary.verdict == "within noise"]
            line = f"On {data}, {best.config} has the lowest {self.metric.upper()}"
            if tied:
                line += f", but its difference from {' and '.join(tied)} is within noise"
            lines.append(line + ", by a significant margin" * (bool(rest) and not tied) + ".")
        if ranking := self.ranking:
            verdict = "differ" if ranking.p_value < significance.ALPHA else "are within noise"
            lines.append(
                f"Over {len(datasets)} data sets the ranks {verdict} (Friedman, "
                f"p = {ranking.p_value:.2g}); two mean ranks must be "
                f"{ranking.critical_difference:.2f} apart to differ (Nemenyi)."
            )
        return lines

    def _rank_configs(self, data: str) -> list[ConfigSummary]:
        runs = {
            config: [r for r in self.results if (r.data, r.config) == (data, config)]
            for config in self.list_values("config")
        }
        metrics = {config: _aggregate_metrics(results) for config, results in runs.items()}
        best, *rest = sorted(runs, key=lambda config: metrics[config][self.metric][0])
        gaps = {c: self._compute_difference(runs[c], runs[best], len(rest)) for c in rest}
        return [ConfigSummary(data, c, metrics[c], gaps.get(c)) for c in (best, *rest)]

    def _compute_difference(
        self, runs: list[Result], best_runs: list[Result], test_count: int
    ) -> ErrorDifference:
        term, power = ("squared", 0.5) if self.metric == "rmse" else ("absolute", 1)
        sums = _sum_term(runs, term), _sum_term(best_runs, term), _sum_term(runs, "count")
        difference = significance.run_paired_bootstrap(*sums, power, test_count)
        if self.metric == "nmae" and (mae := runs[0].figures["mae"]):
            return ErrorDifference(*(x * runs[0].figures["nmae"] / mae for x in difference))
        return difference


def _aggregate_metrics(runs: list[Result]) -> dict[str, tuple[float, float | None]]:
    return {k: compute_mean_and_margin([run.figures[k] for run in runs]) for k in runs[0].figures}


def _sum_term(runs: list[Result], term: str) -> np.ndarray:
    return np.sum([run.sums[term] for run in runs], axis=0)
