"""Benchmarks distmc against the reference implementations, and prints Markdown tables.

    python tools/benchmark.py YARDSTICK_DIR [--only papers,kernels] [--device cuda] [--work DIR]

YARDSTICK_DIR holds splits.py, plain_mccl.py and plain_mmmf.py. Each benchmark is a module of
tools/timing/ that documents its method. `scale` takes 20 minutes and 20 GB of disk, and runs only
if `--only` names it. With `--device cuda`, only `gpu` runs by default.
"""

import argparse
import importlib
import tempfile
from pathlib import Path

from timing.harness import Benchmark

CPU_SUITES = ("papers", "shards", "sampling", "defaults", "kernels", "reading", "verbs", "serving")
# `scale` runs first, because a child process inherits its parent's peak RSS.
SUITES = ("scale", *CPU_SUITES, "gpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("yardstick", type=Path)
    parser.add_argument("--only", help=f"a comma-separated subset of {', '.join(SUITES)}")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument(
        "--work", type=Path, help="a directory that caches splits and generated data"
    )
    parser.add_argument("--data", type=Path, nargs="*", default=[], help="more files for `verbs`")
    args = parser.parse_args()
    default_suites = ("gpu",) if args.device == "cuda" else CPU_SUITES
    suites = args.only.split(",") if args.only else default_suites
    if unknown := set(suites) - set(SUITES):
        parser.error(f"--only: unknown benchmark {unknown.pop()!r}")
    with tempfile.TemporaryDirectory() as directory:
        bench = Benchmark(args.yardstick, args.work or Path(directory), args.device, args.data)
        for suite in sorted(suites, key=SUITES.index):
            importlib.import_module(f"timing.{suite}").run_benchmark(bench)


if __name__ == "__main__":
    main()
