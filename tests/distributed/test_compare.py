import pandas as pd
import pytest

import distmc
from distmc.evaluation.protocols import PROTOCOLS
from tests.reporting.browser import render_dom
from tests.support import read_directory, run_cli


def test_unknown_or_conflicting_protocols_are_rejected(tmp_path):
    cases = (["weak", "time"], "disagree on data.split"), (["x"], "no protocol")
    for protocols, message in cases:
        with pytest.raises(distmc.DistmcError, match=message):
            distmc.compare("demo", configs=["biases"], protocols=protocols, out=tmp_path)


def test_comparison_runs_as_ray_tasks_and_reuses_finished_runs(ratings, tmp_path):
    ratings.to_csv(tmp_path / "ratings.csv", index=False)
    sources, out = [tmp_path / "ratings.csv", "demo:2000"], tmp_path / "out"
    flags = ["--configs=biases,bpmf", "--seeds=2", "--epochs=2", "--protocols=strong"]
    result = run_cli("compare", *sources, *flags, "--out", out)
    assert result.returncode == 0, result.stderr
    assert "On demo-2000" in result.stdout
    results = pd.read_csv(out / "results.csv")
    errors = [prefix + name for prefix in ("", "new_users_") for name in ("rmse", "mae", "nmae")]
    assert list(results) == ["data", "config", "seed", *errors, "seconds"]
    assert len(results) == 8
    expected = distmc.train(
        sources[0], config="bpmf", seed=1, epochs=2, settings=PROTOCOLS["strong"], quiet=True
    )
    (row,) = results.query("data == 'ratings' and config == 'bpmf' and seed == 1").itertuples()
    assert row.rmse == pytest.approx(expected.metrics["test"]["rmse"], 1e-4)
    assert row.new_users_rmse == pytest.approx(expected.metrics["new_users"]["rmse"], 1e-4)

    runs = read_directory(out / "runs")
    options = {"out": out, "seeds": 2, "protocols": ["strong"], "quiet": True}
    rerun = distmc.compare(*sources, configs=["biases", "bpmf"], epochs=2, metric="mae", **options)
    assert read_directory(out / "runs") == runs
    for best, other in zip(rerun.summaries[::2], rerun.summaries[1::2], strict=True):
        difference = other.figures["mae"][0] - best.figures["mae"][0]
        assert other.gap.estimate == pytest.approx(difference, abs=1e-9)
    with pytest.raises(
        distmc.DistmcError, match="contains a run with different ratings or settings"
    ):
        distmc.compare(*sources, configs=["biases", "bpmf"], epochs=3, **options)
    with pytest.raises(distmc.DistmcError, match="biases, seed 0, which is not requested"):
        distmc.compare(*sources, configs=["bpmf"], epochs=2, **options)
    html = render_dom(out / "report.html")
    assert html.count("<svg") == 2
    assert "Friedman" in html
