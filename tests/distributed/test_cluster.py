"""Tests on a Ray cluster with a head node, two worker nodes and an S3 store.

A run with injected failures must match a failure-free run.
"""

import json
import re
import shutil
import sys
import time
import urllib.error
import urllib.request
from collections import Counter
from contextlib import suppress
from pathlib import Path
from queue import Queue
from unittest.mock import patch

import pandas as pd
import psutil
import pytest

import distmc
from distmc.storage.directory import StorageDirectory
from tests.distributed.local import TASK_ROWS, read_until, wait_for_exit
from tests.store import SECRET, read_stored_files, remove_leases
from tests.support import (
    NOISELESS,
    REPOSITORY,
    SMALL,
    USES_RAY,
    assert_same_curves,
    find_running_processes,
    is_loopback,
    make_demo_frame,
    read_directory,
    run_cli,
    to_cli_options,
    train_small_model,
)

pytestmark = USES_RAY

SOURCE = "s3://bucket/ratings.csv"
CHECKPOINT_UPLOAD = r"PUT .*/checkpoints/.*safetensors"
SUBMIT = ("ray", "job", "submit", "--runtime-env=cluster/runtime-env.yaml")
# This path resolves differently in each process, like a local path on each node.
NODE_LOCAL = "/proc/self/cwd"
EPOCHS = 8
LONG_RUN = {"training.patience": 999, "recovery.checkpoint_seconds": 0.1}


def build_train_command(out, config="mccl-paper", settings=(), epochs=EPOCHS):
    options = to_cli_options(SMALL[config] | LONG_RUN | dict(settings))
    return ["train", SOURCE, f"--out={out}", f"--config={config}", f"--epochs={epochs}", *options]


@pytest.fixture(scope="module", autouse=True)
def source_file(s3, ratings):
    StorageDirectory("s3://bucket").write_bytes("ratings.csv", ratings.to_csv(index=False).encode())


@pytest.fixture(scope="module")
def job(shared_cluster, s3):
    """The failure-free run's log, S3 requests, listening addresses and workers' raylet pids."""
    s3.reset()
    # Use the installed package: a copy uploaded with the job would recompile its kernels.
    submit = [*SUBMIT, "--working-dir=examples"]
    command = ["python", "-m", "distmc", *build_train_command("s3://bucket/job"), "--workers=2"]
    client = shared_cluster.start_process(*submit, "--", *command, cwd=REPOSITORY)
    listening, raylets = set(), set()
    while client.poll() is None:
        pids = {process.pid for process in shared_cluster.find_processes()}
        listening |= {
            connection.laddr.ip
            for connection in psutil.net_connections("tcp")
            if connection.status == psutil.CONN_LISTEN and connection.pid in pids
        }
        with suppress(psutil.Error):
            raylets |= {worker.ppid() for worker in shared_cluster.find_workers()}
        time.sleep(2)
    log = wait_for_exit(client).partition("Running entrypoint")[2].partition("Next, try")[0]
    requests = Counter(s3.requests)
    return {"log": log, "requests": requests, "listening": listening, "raylets": raylets}


def test_submitted_job_trains_on_two_nodes_with_s3_input_and_output(
    job, shared_cluster, ratings, tmp_path
):
    assert "on 2 Ray Train workers" in job["log"]
    assert job["raylets"] == set(shared_cluster.metadata["raylets"])
    assert job["listening"]
    assert all(map(is_loopback, job["listening"])), job["listening"]
    assert f"epoch {EPOCHS} " in job["log"]
    assert not re.search(r"[\x1b\r]|Traceback|WARNING", job["log"])

    result = run_cli("predict", "s3://bucket/job", SOURCE, "--out", tmp_path / "p.csv")
    assert result.returncode == 0
    errors = pd.read_csv(tmp_path / "p.csv").prediction - ratings.rating
    assert errors.pow(2).mean() < 0.9 * ratings.rating.var()


def test_run_is_listed_by_the_train_api_of_the_dashboard(job, shared_cluster):
    client = shared_cluster.metadata["client"]
    headers = {"Authorization": f"Bearer {Path(client['RAY_AUTH_TOKEN_PATH']).read_text()}"}
    url = f"{client['RAY_API_SERVER_ADDRESS']}/api/train/v2/runs/v1"
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers)) as response:
        run = json.load(response)["train_runs"][-1]
    assert re.fullmatch("distmc-mccl-paper-[0-9a-f]{16}", run["name"])
    assert (run["status"], len(run["attempts"][0]["workers"])) == ("FINISHED", 2)


def test_each_epoch_is_reported_to_ray_train(job, shared_cluster):
    files = Path(shared_cluster.metadata["scratch"]).glob(
        "ray/session_2*/logs/**/annotations_*.log"
    )
    lines = [line for file in files for line in file.read_text().splitlines()]
    assert sum("valid_rmse" in line for line in lines) == EPOCHS


def test_each_node_downloads_the_graph_once_and_only_its_shards(job, shared_cluster):
    gets = {request: count for request, count in job["requests"].items() if request[:3] == "GET"}
    assert [n for request, n in gets.items() if "/by_user/part-" in request] == [3]
    assert [n for request, n in gets.items() if "/train/pass-" in request] == [1] * 64
    for node in ("node-1", "node-2"):
        assert 32 < len([*Path(shared_cluster.metadata["scratch"], node).glob("*/files/*")]) < 45


def test_secrets_are_not_stored_or_logged_and_api_requires_token(job, shared_cluster):
    token = Path(shared_cluster.metadata["client"]["RAY_AUTH_TOKEN_PATH"]).read_text()
    logs = Path(shared_cluster.metadata["scratch"]).glob("ray/session_2*/logs/**/*.*")
    stored_files = read_stored_files("s3://bucket/job").values()
    contents = [job["log"].encode(), *stored_files, *map(Path.read_bytes, logs)]
    assert len(contents) > 100
    assert not [text for text in contents if SECRET.encode() in text or token.encode() in text]
    dashboard_url = shared_cluster.metadata["client"]["RAY_API_SERVER_ADDRESS"]
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{dashboard_url}/api/jobs/")


@pytest.mark.slow
def test_driver_worker_and_s3_failures_do_not_change_the_result(job, cluster, bucket, s3):
    command = [*build_train_command(bucket), "--workers=2"]

    driver = cluster.start_distmc("prepare", *command[1:])
    s3.add_trigger(r"PUT .*shard-\d+", driver.kill, skip=20, midway=True)
    wait_for_exit(driver, -9)

    driver = cluster.start_distmc(*command)
    s3.add_trigger(CHECKPOINT_UPLOAD, driver.kill)  # right after the first checkpoint
    assert re.search(r"Resuming from [2-5]\d of 72 shards", wait_for_exit(driver, -9))
    assert not find_running_processes(cluster.find_workers(), timeout_seconds=20)

    remove_leases(bucket)
    driver = cluster.start_distmc(*command)
    s3.add_trigger(CHECKPOINT_UPLOAD, driver.terminate)
    log = wait_for_exit(driver, 143)
    assert "Resuming after" in log
    stopped = re.fullmatch("Stopped, with a checkpoint after (.*)", log.splitlines()[-1])
    assert not find_running_processes(cluster.find_processes("ray::RayTrain"), timeout_seconds=20)

    s3.fail_every = 10
    s3.add_trigger(
        CHECKPOINT_UPLOAD, lambda: [worker.kill() for worker in cluster.find_workers()], midway=True
    )
    log = wait_for_exit(cluster.start_distmc(*command))
    s3.fail_every = 0
    assert f"Resuming after {stopped[1]}" in log
    assert log.count("Restarting the workers") == 1
    assert "Traceback" not in log
    assert_same_curves(bucket, "s3://bucket/job", 1e-9)
    assert distmc.load(bucket).metrics == distmc.load("s3://bucket/job").metrics


@pytest.mark.slow
def test_run_scales_down_on_node_loss_and_up_when_a_node_joins(
    cluster, bucket, s3, ratings, tmp_path
):
    config, epochs = "deep-mmmf-paper", 24
    settings = NOISELESS[config] | {"training.learning_rate": 1e-5}
    command = build_train_command(bucket, config, settings, epochs)
    driver = cluster.start_distmc(*command, "--workers=2")
    raylet = psutil.Process(cluster.metadata["raylets"][0])
    s3.add_trigger(
        CHECKPOINT_UPLOAD, lambda: [p.kill() for p in [*raylet.children(True), raylet]], skip=1
    )
    read_until(driver, "Restarting the workers")
    assert "on 1 Ray Train worker," in read_until(driver, "Training")
    # Suspend the last worker at its first checkpoint, or it finishes before the new node joins.
    suspended = Queue()

    def suspend_worker():
        (last_worker,) = cluster.find_workers()
        last_worker.suspend()
        suspended.put(last_worker)

    s3.add_trigger(CHECKPOINT_UPLOAD, suspend_worker)
    read_until(driver, "Resuming after")
    last_worker = suspended.get(timeout=120)
    cluster.run_script("add")
    time.sleep(1)
    last_worker.resume()
    assert "on 2 Ray Train workers" in wait_for_exit(driver)
    train_small_model(ratings, config, settings | LONG_RUN, epochs=epochs, out=tmp_path)
    assert_same_curves(bucket, tmp_path, 1e-4)


def test_preparation_on_ray_data_writes_the_same_files_as_threads(
    cluster, bucket, s3, tmp_path, monkeypatch
):
    frame = make_demo_frame(21_000).sample(frac=1, random_state=0)
    source, write_source = f"{bucket}/a.parquet", StorageDirectory(bucket).write_bytes
    write_source("a.parquet", frame[:20_000].to_parquet(row_group_size=2000, index=False))
    frame[19_900:].to_csv(test := tmp_path / "test.csv", index=False)
    options = [f"--test={test}", "--config=mccl-paper", *to_cli_options(SMALL["mccl-paper"])]
    s3.reset()
    log = cluster.run_in_shared_driver("prepare", source, *options, f"--shards={bucket}/shards")
    assert "dropped 100 pairs" in log
    assert s3.count_requests(r"PUT .*distmc-staging") > 10

    monkeypatch.setattr("distmc.storage.exchange.PARTITION_ROWS", 8000)
    local = {"settings": SMALL["mccl-paper"], "out": tmp_path, "quiet": True}
    distmc.prepare(source, test=test, config="mccl-paper", **local)
    assert read_stored_files(f"{bucket}/shards") == read_directory(tmp_path / "shards")

    invalid = frame.assign(rating=[*frame.rating[:-1], 99])
    write_source("a.parquet", invalid.to_parquet(row_group_size=2000, index=False))
    log = cluster.run_in_shared_driver("prepare", source, f"--out={bucket}/b", expected_status=2)
    assert "row 21000: the rating 99 is outside the range" in log


@pytest.fixture(scope="module")
def blend_run(ratings, tmp_path_factory):
    """A blend's run directory, interrupted before its evaluation, with its source and settings."""
    directory = tmp_path_factory.mktemp("blend")
    ratings.to_csv(source := directory / "ratings.csv", index=False)
    settings = {"evaluation.ranking": True, "evaluation.ranking_users": 4}
    settings |= SMALL["best"] | {"evaluation.catalogue_users": 2}
    with (
        patch("distmc.pipeline.train.evaluate_model", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        train_small_model(source, "best", settings, epochs=1, out=directory / "run")
    return directory / "run", source, settings


def test_distributed_evaluation_matches_local_evaluation(cluster, blend_run, tmp_path, monkeypatch):
    run, source, settings = blend_run
    remote, local = (shutil.copytree(run, tmp_path / name) for name in ("remote", "local"))
    options = ["--config=best", "--epochs=1", f"--out={remote}", *to_cli_options(settings)]
    log = cluster.run_in_shared_driver("train", source, *options)
    evaluated = re.findall("Evaluating (.*) on the cluster", log)
    assert evaluated == ["mccl", "deep-mmmf", "bpmf", "blend", "trending"]
    assert "pickled a Graph" not in log
    monkeypatch.setattr("distmc.pipeline.dataset_predictor.TASK_ROWS", TASK_ROWS)
    train_small_model(source, "best", settings, epochs=1, out=local)
    for name in ("metrics.json", "details.json"):
        assert (remote / name).read_text() == (local / name).read_text()


def test_distributed_predict_writes_ordered_rows(cluster, blend_run, bucket, ratings, tmp_path):
    pairs = ratings[["user", "item"]].sample(1000, replace=True, random_state=0, ignore_index=True)
    pairs.iloc[::100, 0] = "unknown"
    pairs.to_parquet(tmp_path / "pairs.parquet")
    (model := distmc.load(blend_run[0])).save(f"{bucket}/model")
    model.save(tmp_path / "model")
    expected = model.predict(pairs, chances=True)

    def run_predict(run, out, **options):
        arguments = run, "pairs.parquet", f"--out={out}", "--chances"
        return cluster.run_in_shared_driver("predict", *arguments, cwd=tmp_path, **options)

    log = run_predict(f"{bucket}/model", f"{bucket}/out/")
    assert "pickled a Graph" not in log
    assert "1,000 predictions" in log
    assert "; 10 have an unknown user or item" in log
    parts = [f"part-{index:05}.parquet" for index in range(8)]
    assert StorageDirectory(f"{bucket}/out").list_names() == ["_SUCCESS", "_distmc.json", *parts]
    actual = pd.read_parquet(f"{bucket}/out/")
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, atol=1e-4)

    assert "Sending the model to the nodes" in run_predict(f"{NODE_LOCAL}/model", "out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out.parquet"), actual)
    log = run_predict("model", f"{NODE_LOCAL}/out/", expected_status=2)
    assert "other nodes of the cluster cannot access" in log


def test_distributed_recommend_uses_the_history(cluster, blend_run, ratings, tmp_path):
    model = distmc.load(blend_run[0]).member("deep-mmmf")
    model.save(tmp_path / "run")
    history = ratings.sample(100, random_state=0).assign(user=range(100))
    history.to_parquet(tmp_path / "history.parquet", index=False)
    options = ["--history=history.parquet", "--out=out/", "--top=2"]
    log = cluster.run_in_shared_driver("recommend", "run", *options, cwd=tmp_path)
    assert "over the cluster" in log
    actual = pd.read_parquet(tmp_path / "out")
    expected = model.recommend(None, 2, history=history).to_pandas()
    pd.testing.assert_frame_equal(
        actual.drop(columns="item"), expected.drop(columns="item"), atol=1e-4
    )
    # Tied items may be in either order, so check that each item has its reported score.
    rescored = model.predict(actual[["user", "item"]], history=history)
    assert rescored.score.to_numpy() == pytest.approx(actual.score.to_numpy(), abs=1e-3)
    assert not actual.duplicated(["user", "item"]).any()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--workers=8", "cannot schedule 8 workers of 1 CPU each: the capacity is 2"),
        ("--device=cuda", "no GPU was found"),
        (f"--out={NODE_LOCAL}/run", "other nodes of the cluster cannot access"),
    ],
)
def test_unsatisfiable_request_is_rejected(option, message, cluster, tmp_path):
    log = cluster.run_in_shared_driver("train", "demo:500", option, cwd=tmp_path, expected_status=2)
    assert message in log.splitlines()[-1]
    assert ("Ratings:" in log) == option.startswith("--out")


def test_wrong_token_is_rejected(cluster, tmp_path):
    driver = cluster.start_distmc(
        "train", "demo:500", cwd=tmp_path, env={"RAY_AUTH_TOKEN": "wrong"}
    )
    log = wait_for_exit(driver, 2)
    assert "cannot join the Ray cluster" in log.splitlines()[-1]
    assert "Ratings:" not in log


def test_waiting_for_a_busy_cluster_times_out(cluster, bucket):
    script = "import ray; ray.util.placement_group([{'CPU': 1}]).wait(60); print('held'); input()"
    blocking_job = cluster.start_process(sys.executable, "-uc", script, stdin=-1)
    read_until(blocking_job, "held")
    command = build_train_command(bucket, "deep-mmmf-paper", {"recovery.wait_seconds": 3})
    log = cluster.run_in_shared_driver(*command, "--workers=2", expected_status=2)
    blocking_job.communicate("\n")
    assert "Waiting for resources for 2 workers: 1 CPUs and 0 GPUs are free" in log
    assert "cannot schedule 2 workers of 1 CPU each" in log.splitlines()[-1]


def test_doctor_inspects_every_node_from_an_uploaded_checkout(cluster, bucket):
    command = ["--working-dir=.", "--", "python", "-m", "distmc", "doctor", bucket, "--json"]
    log = wait_for_exit(cluster.start_process(*SUBMIT, *command, cwd=REPOSITORY))
    report = json.loads(re.search(r'^\{"versions".*', log, re.MULTILINE)[0])
    assert sorted(node["resources"]["CPU"] for node in report["nodes"].values()) == [0, 1, 1]
    storage = [node["storage"] for node in report["nodes"].values()]
    assert storage == [{bucket: "can be written"}] * 3
