"""Training on the local Ray cluster that distmc starts."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support import (
    CUSTOM_MODEL,
    NOISELESS,
    REPOSITORY,
    SHORT_EPOCHS,
    SMALL,
    USES_RAY,
    assert_same_curves,
    find_running_processes,
    is_loopback,
    to_cli_options,
    train_small_model,
)

pytestmark = USES_RAY


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def start_python(ratings, home, tmp_path):
    """A function that starts Python in a directory with ratings.csv, with an empty `HOME`."""
    ratings.to_csv(tmp_path / "ratings.csv", index=False)
    environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    pipes["start_new_session"] = True
    started = []

    def start_python(*arguments):
        env = environment | {"HOME": str(home)}
        started.append(psutil.Popen([sys.executable, *arguments], cwd=tmp_path, env=env, **pipes))
        return started[-1]

    yield start_python
    for process in started:
        if process.poll() is None:
            for descendant in [*process.children(recursive=True), process]:
                descendant.kill()


def build_train_command(config, settings, workers=2):
    options = ["--config", config, "--workers", str(workers), "--epochs", "2", "--device", "cpu"]
    options += to_cli_options(settings)
    return ["-m", "distmc", "train", "ratings.csv", "--out", "run", *options]


def observe_process_tree(driver):
    """Poll until `driver` exits; return its processes, Ray Train workers and TCP addresses."""
    processes, workers, addresses = set(), set(), set()
    while driver.poll() is None:
        with suppress(psutil.Error):
            processes.update(current := [driver, *driver.children(recursive=True)])
            pids = {process.pid for process in current}
            addresses |= {
                (connection.raddr or connection.laddr).ip
                for connection in psutil.net_connections("tcp")
                if connection.pid in pids
                and (connection.raddr or connection.status == psutil.CONN_LISTEN)
            }
            workers |= {p for p in current if "RayTrainWorker" in " ".join(p.cmdline())}
        time.sleep(0.5)
    return processes, workers, addresses


def test_blend_on_local_cluster_matches_single_worker(ratings, start_python, home, tmp_path):
    settings = SMALL["best"] | {
        f"model.members.{member}.{name}": value
        for member in ("mccl", "deep-mmmf")
        for name, value in NOISELESS[member].items()
    }
    shutil.copytree(REPOSITORY / "examples", tmp_path / "examples")  # the workers import it
    settings["model.members.own"] = CUSTOM_MODEL
    settings |= {f"model.members.own.{name}": value for name, value in SHORT_EPOCHS.items()}
    driver = start_python(*build_train_command("best", settings))
    processes, workers, addresses = observe_process_tree(driver)
    log = driver.communicate()[1]
    assert driver.returncode == 0, log

    train_small_model(ratings, "best", settings, out=tmp_path / "single_worker")
    assert_same_curves(tmp_path / "run", tmp_path / "single_worker", 1e-4)
    assert log.count("on 2 Ray Train workers") == 3
    assert re.search(r"Training bpmf on \d+ CPU threads", log)
    assert log.count("epoch 2 ") == 4
    assert len(workers) == 3 * 2
    assert addresses
    assert all(map(is_loopback, addresses)), addresses
    leftovers = [path for path in home.glob("*/*") if path.name != "matplotlib"]  # its font cache
    assert not leftovers
    assert {path.name for path in home.iterdir()} <= {".cache", ".config"}
    assert not find_running_processes(processes, timeout_seconds=3)


def test_rendezvous_module_does_not_import_torch():
    script = "import sys, distmc.distributed.rendezvous; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_local_cluster_is_isolated_even_if_ray_was_imported_first(start_python, home):
    (home / ".key").write_text("content")
    output, log = start_python(Path(__file__).with_name("probe_private_cluster.py")).communicate()
    expected = {
        "address": "127.0.0.1",
        "home_file_in_worker": "content",
        "skips_metadata_probe": True,
        "usage_stats": "0",
        "connects_with_token": True,
        "connects_without_token": False,
    }
    assert [json.loads(line) for line in output.splitlines()] == [expected] * 2, log
    assert "Error" not in log


@pytest.mark.parametrize(
    "signal_number", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGTERM]
)
def test_signal_checkpoints_and_stops_ray_then_single_worker_resumes(
    signal_number, ratings, start_python, tmp_path, capsys
):
    config, epochs = "deep-mmmf-paper", 40
    settings = SMALL[config] | NOISELESS[config] | {"training.patience": epochs}
    driver = start_python(*build_train_command(config, settings), f"--epochs={epochs}")
    next(line for line in driver.stderr if line.startswith("epoch 1 "))
    processes = driver.children(recursive=True)
    os.killpg(driver.pid, signal_number)  # as a terminal or `timeout` does
    log = driver.communicate()[1]
    assert driver.returncode == 128 + signal_number, log
    stopped = re.fullmatch(r"Stopped, with a checkpoint after (.*)", log.splitlines()[-1])
    assert not find_running_processes(processes, timeout_seconds=3)

    options = {"epochs": epochs, "settings": settings}
    source = tmp_path / "ratings.csv"
    train_small_model(source, config, **options, out=tmp_path / "run", quiet=False)
    assert f"Resuming after {stopped[1]}" in capsys.readouterr().err
    train_small_model(ratings, config, **options, out=tmp_path / "single_worker")
    assert_same_curves(tmp_path / "run", tmp_path / "single_worker", 1e-3)
