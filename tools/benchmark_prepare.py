"""Measures preparation on a cluster: its speed by node count, and the driver's peak memory.

    python tools/benchmark_prepare.py WORK_DIRECTORY

The cluster is `cluster/local.py`, with each node pinned to one core. Each case runs once.
"""

import argparse
import json
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from distmc.distributed.startup import override_environment
from timing.harness import Benchmark, create_temp_directory, print_heading, print_row, run_python

LOCAL_CLUSTER = Path(__file__).parents[1] / "cluster/local.py"
COMMANDS = {
    "prepare": ["--config=deep-mmmf"],
    "train": ["--config=deep-mmmf", "--epochs=1", "--set=training.epoch_examples=25600"],
}


@contextmanager
def start_cluster(node_count: int, state: Path) -> Iterator[None]:
    script = LOCAL_CLUSTER, f"--state={state}"
    exports = run_python(*script, "start", f"--nodes={node_count}", "--port=0").stdout
    try:
        raylets = json.loads((state / "cluster.json").read_text())["raylets"]
        for pid, core in zip(raylets, sorted(os.sched_getaffinity(0)), strict=False):
            for process in (raylet := psutil.Process(pid), *raylet.children(recursive=True)):
                for thread in process.threads():
                    os.sched_setaffinity(thread.id, [core])
        variables = (word.split("=", 1) for word in shlex.split(exports) if "=" in word)
        with override_environment(dict(variables)):
            yield
    finally:
        run_python(*script, "stop")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path, help="keeps the generated ratings")
    parser.add_argument("--millions", type=int, nargs="+", default=[5, 50])
    parser.add_argument("--nodes", type=int, nargs="+", default=[2, 1])
    args = parser.parse_args()
    bench = Benchmark(Path(), args.work_directory, "cpu", [])
    columns = "Nodes", "Ratings", "Command", "Seconds", "Driver GiB", "Bytes per rating"
    print_heading("Preparation on a cluster", *columns)
    for node_count in args.nodes:
        with create_temp_directory() as state, start_cluster(node_count, state):
            for size in (millions * 10**6 for millions in args.millions):
                with create_temp_directory(args.work_directory) as run:
                    inputs = bench.generate_ratings(size), "--out", run
                    for command in [*COMMANDS][: 1 + (node_count == max(args.nodes))]:
                        result = run_python("-m", "distmc", command, *inputs, *COMMANDS[command])
                        stored = sum(f.stat().st_size for f in (run / "shards").rglob("*.*"))
                        costs = f"{result.seconds:.0f}", f"{result.peak_gib:.2f}"
                        print_row(node_count, f"{size:,}", command, *costs, f"{stored / size:.1f}")


if __name__ == "__main__":
    main()
