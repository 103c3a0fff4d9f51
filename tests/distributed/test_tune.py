"""Sweeps on real Ray: the local cluster, and a head with two nodes and an S3 store."""

import io
import json
import re

import pandas as pd
import pytest
import yaml

import distmc
from distmc.storage.directory import StorageDirectory
from distmc.tuning.sweep_state import SweepState
from tests.distributed.local import read_until, wait_for_exit
from tests.store import read_stored_files, remove_leases
from tests.support import (
    REPOSITORY,
    SMALL,
    USES_RAY,
    read_curves,
    read_run_history,
    run_cli,
    to_cli_options,
    wait_until,
)

pytestmark = USES_RAY

LEARNING_RATE = "training.learning_rate"


def read_trials(run):
    return pd.read_csv(io.BytesIO(StorageDirectory(run).read_bytes("trials.csv")))


def test_sweep_runs_without_setup_and_best_trial_is_reproducible(ratings, tmp_path):
    ratings.to_csv(tmp_path / "ratings.csv", index=False)
    settings = {LEARNING_RATE: [1e30, 1e-7, 1e-6, 0.02], "model.dropout": [0]}
    space = {"search": "grid", "settings": settings}
    (tmp_path / "space.yaml").write_text(yaml.safe_dump(space, sort_keys=False))
    options = ["--space=space.yaml", "--epochs=4", "--metric=ndcg@10"]
    # The rerun has another thread count, and bfloat16 would amplify the rounding differences.
    options += to_cli_options(SMALL["mccl"] | {"training.precision": "float32"})
    result = run_cli("tune", "ratings.csv", *options, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert re.search(r"Ray dashboard: http://127\.0\.0\.1:\d+", result.stderr)
    assert "Traceback" not in result.stderr

    run = tmp_path / "runs/ratings-mccl-sweep"
    assert StorageDirectory(run).list_names() == [
        *("best.yaml", "config.yaml", "details.json", "history.jsonl", "metrics.json", "model"),
        *("report.html", "shards", "tensorboard", "trials.csv", "trials.json"),
    ]
    trials = read_trials(run)
    assert list(trials)[:6] == ["trial", "epochs", "status", "rmse", LEARNING_RATE, "model.dropout"]
    assert trials[LEARNING_RATE].tolist() == pytest.approx([0.005, 1e30, 1e-7, 1e-6, 0.02])
    assert trials.status.tolist()[:2] == ["completed", "failed"]
    assert "NaN" in trials.note[1]
    assert trials.epochs[trials.status == "pruned"].min() == 1
    sweep = json.loads((run / "metrics.json").read_text())["sweep"]
    assert sweep["best"] == pytest.approx(trials.ndcg[trials.status == "completed"].max())
    assert sweep["best"] == max(read_run_history(run, "valid_ndcg")) >= sweep["first"]

    rerun = distmc.train(ratings, config=run / "best.yaml", out=tmp_path / "rerun", quiet=True)
    expected_curve = read_curves(run)["valid_rmse"]
    assert read_curves(tmp_path / "rerun")["valid_rmse"] == pytest.approx(expected_curve, 2e-3)
    errors = (distmc.predict(run, ratings).prediction - rerun.predict(ratings).prediction).abs()
    assert errors.max(skipna=False) < 0.1
    assert errors.mean() < 0.008


def prepare_sweep(bucket, ratings, space, *options):
    """Upload `ratings`, and return the arguments of a `tune` command that reads them."""
    StorageDirectory(bucket).write_bytes("ratings.csv", ratings.to_csv(index=False).encode())
    settings = to_cli_options(SMALL["deep-mmmf-paper"] | {"training.patience": 99})
    data = [f"{bucket}/ratings.csv", f"--out={bucket}/run", f"--space={space}"]
    return ["tune", *data, "--config=deep-mmmf-paper", *settings, *options]


@pytest.mark.slow
def test_killed_sweep_resumes_as_a_submitted_job(cluster, bucket, ratings):
    command = prepare_sweep(bucket, ratings, "deep-mmmf-paper", "--epochs=20")
    run = StorageDirectory(bucket) / "run"

    def get_finished_trials():
        """Return False until at least six trials have finished."""
        state = SweepState.load(run / "checkpoints")
        finished = [trial for trial in (state.trials if state else []) if trial.is_finished]
        return len(finished) >= 6 and finished

    driver = cluster.start_distmc(*command, "--minutes=9")
    wait_until(get_finished_trials)
    driver.kill()
    wait_for_exit(driver, -9)
    before, started_count = get_finished_trials(), len(SweepState.load(run / "checkpoints").trials)
    checkpoint_keys = {
        name.split("-")[0] for name in (run / "checkpoints").list_names() if "-epochs-" in name
    }
    assert len(checkpoint_keys) <= 5 < started_count  # the best, running and just-finished trials

    remove_leases(run)
    log = wait_for_exit(cluster.start_distmc(*command, "--no-prune"), 2)
    assert "the space's prune was True, not False" in log

    submit = ["ray", "job", "submit", "--working-dir=examples", "--", "python", "-m", "distmc"]
    log = wait_for_exit(
        cluster.start_process(*submit, *command, f"--trials={started_count + 4}", cwd=REPOSITORY)
    )
    assert "Resuming the sweep" in log
    after = SweepState.load(run)
    assert [after.trials[trial.number] for trial in before] == before  # timings included
    assert len(after.trials) == started_count + 4
    assert {trial.status for trial in after.trials} == {"completed", "pruned"}
    assert not read_stored_files(run / "checkpoints")
    rmse = distmc.load(str(run)).metrics["valid"]["rmse"]
    assert rmse == pytest.approx(after.best_trial.get_metric("rmse"), rel=1e-5)
    assert len((run / "tensorboard").list_names()) == started_count + 4


@pytest.mark.slow
def test_pruned_two_worker_trial_releases_its_workers(cluster, bucket, ratings, tmp_path):
    (space := tmp_path / "space.yaml").write_text(
        f"{{search: grid, settings: {{{LEARNING_RATE}: [1e-9, 1e30]}}}}"
    )
    driver = cluster.start_distmc(
        *prepare_sweep(bucket, ratings, space, "--workers=2", "--epochs=10", "--metric=rmse")
    )
    assert "1 at a time, on 2 Ray Train workers" in read_until(driver, "Running")
    wait_until(lambda: len(cluster.find_workers()) == 2)
    wait_for_exit(driver)
    trials = read_trials(f"{bucket}/run")
    assert trials.status.tolist() == ["completed", "pruned", "failed"]
    assert trials.epochs.tolist() == [10, 1, 0]
    assert trials.note[2].startswith("the loss became NaN")  # the workers' own message


@pytest.mark.slow
def test_sweep_retries_a_killed_trial_and_meets_its_deadline(cluster, bucket, ratings, tmp_path):
    (space := tmp_path / "space.yaml").write_text("settings: {training.batch_size: [8]}")  # slow
    command = prepare_sweep(bucket, ratings, space, "--epochs=150", "--no-prune")
    command.remove("--set=training.batch_size=128")  # an explicit setting is not searched

    def load_state():
        return SweepState.load(StorageDirectory(bucket) / "run/checkpoints")

    driver = cluster.start_distmc(*command)
    wait_until(lambda: (state := load_state()) and sum(bool(t.history) for t in state.trials) == 2)
    for actor in cluster.find_processes("ray::ImplicitFunc"):
        actor.kill()
    wait_until(lambda: load_state().trials[0].is_finished)
    driver.terminate()
    assert "Traceback" not in wait_for_exit(driver, 143)
    # Set the time budget only now: a slow startup could exhaust it before the second trial.
    minutes = (load_state().seconds + 12) / 60
    assert "Traceback" not in wait_for_exit(cluster.start_distmc(*command, f"--minutes={minutes}"))
    first, *_, last = SweepState.load(StorageDirectory(bucket) / "run").trials
    assert [record["epoch"] for record in first.history] == [*range(1, len(first.history) + 1)]
    assert (first.status, last.status, last.note) == ("completed", "pruned", "out of time")
