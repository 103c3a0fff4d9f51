"""Batch recommendation time, and serving latency and throughput, of models trained on the splits.

Each request to `distmc serve` is for one user's top 10, over a keep-alive connection. A request
with a history is for a new user with 20 ratings. Clients and server share the machine. Memory is
the server's resident set size ten seconds into the load test, and at its end.
"""

import http.client
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import cycle, islice, takewhile
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

import distmc
from timing.harness import (
    Benchmark,
    create_temp_directory,
    measure_min_seconds,
    print_heading,
    print_row,
    run_python,
)

RUNS = (("ml-1m", "deep-mmmf"), ("ml-1m", "mccl"), ("office", "mccl"))
REQUEST_COUNT, CLIENT_COUNT, LOAD_SECONDS, WARMUP_SECONDS = 1000, 32, 60, 10


def run_benchmark(bench: Benchmark) -> None:
    columns = ("Users", "Top 10 for all, Python", "As a command", "predict 10 pairs, as a command")
    print_heading("Recommending: seconds", "Data", "Preset", *columns)
    for name, config in RUNS:
        print_row(name, config, *_time_batch_inference(bench, name, bench.get_run(name, config)))
    columns = ("Median, ms", "p99", "With a history, p99", f"{CLIENT_COUNT} clients, requests/s")
    print_heading("Serving", "Data", "Preset", *columns, "Errors", "MiB")
    for name, config in RUNS:
        with _start_server(bench, bench.get_run(name, config)) as (port, process):
            print_row(name, config, *_run_load_test(bench.get_split(name), port, process))


def _time_batch_inference(bench: Benchmark, name: str, run: Path) -> list[str]:
    model = distmc.load(run, device=bench.device)
    with create_temp_directory() as directory:
        pd.read_csv(bench.get_split(name) / "pairs.csv", nrows=10).to_csv(directory / "pairs.csv")
        options = ("--out", directory / "out.csv", "--device", bench.device)
        seconds = (
            measure_min_seconds(model.recommend),
            run_python("-m", "distmc", "recommend", run, *options).seconds,
            run_python("-m", "distmc", "predict", run, directory / "pairs.csv", *options).seconds,
        )
    return [f"{len(model.engine.users):,}", *(f"{value:.2f}" for value in seconds)]


def _run_load_test(split: Path, port: int, server: psutil.Process) -> list[str]:
    rated = pd.read_csv(split / "valid.csv", dtype={"user": str, "item": str})
    known_users = [{"users": [user]} for user in rated.user[:REQUEST_COUNT]]
    records = rated[["user", "item", "rating"]].assign(user="new").to_dict("records")
    with_history = [
        {"users": ["new"], "history": records[i : i + 20]} for i in range(REQUEST_COUNT)
    ]
    sequential, history_times = (
        np.array(list(_time_requests(port, b))) for b in (known_users, with_history)
    )

    def run_client(first: int) -> list[float]:
        bodies = islice(cycle(known_users + with_history[: REQUEST_COUNT // 10]), 31 * first, None)
        return list(takewhile(lambda _: time.monotonic() < end, _time_requests(port, bodies)))

    end = time.monotonic() + LOAD_SECONDS
    with ThreadPoolExecutor(CLIENT_COUNT) as clients:
        results = clients.map(run_client, range(CLIENT_COUNT))
        time.sleep(WARMUP_SECONDS)
        initial_rss = server.memory_info().rss
        loaded = np.concatenate(list(results))
    errors = sum(np.isnan(times).sum() for times in (sequential, history_times, loaded))
    latencies = (
        np.median(sequential),
        *(np.quantile(times, 0.99) for times in (sequential, history_times)),
    )
    memory = f"{initial_rss >> 20} to {server.memory_info().rss >> 20}"
    return [
        *(f"{1000 * s:.1f}" for s in latencies),
        f"{len(loaded) / LOAD_SECONDS:,.0f}",
        errors,
        memory,
    ]


def _time_requests(port: int, bodies: Iterable[dict]) -> Iterator[float]:
    """Yield each request's latency in seconds, or NaN if its response lacks ten items."""
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        for body in bodies:
            started, headers = time.perf_counter(), {"Content-Type": "application/json"}
            connection.request("POST", "/recommend", json.dumps(body).encode(), headers)
            items = json.load(connection.getresponse()).get("recommendations", ())
            yield time.perf_counter() - started if len(items) == 10 else np.nan


@contextmanager
def _start_server(bench: Benchmark, run: Path) -> Iterator[tuple[int, psutil.Process]]:
    command = [sys.executable, "-m", "distmc", "serve", run, "--port=0", f"--device={bench.device}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = re.search(r":(\d+) ", server.stderr.readline())[1]
            yield int(port), psutil.Process(server.pid)
        finally:
            server.terminate()
