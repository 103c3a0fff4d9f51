"""Measures MCCL's scaling to two workers, and the cost of reading shards from an object store.

    python tools/benchmark_cluster.py YARDSTICK_DIR s3://bucket/folder

The cases are interleaved over ROUND_COUNT rounds. Each reports its best `examples_per_s` of epoch 2
of 3. The node cache starts empty, so that epoch downloads as many shards as it trains on.
"""

import argparse
import os
import tempfile
from pathlib import Path

from distmc.config import load_config
from timing.harness import ROUND_COUNT, compute_steady_mean, print_heading, print_row, run_python

EPOCHS = 3
ONE_WORKER = "One worker of one core"
SAME_LOCAL_BATCH, SAME_GLOBAL_BATCH = (f"Two workers, same {n} batch" for n in ("local", "global"))
PAPER = ["--config", "mccl-paper", "--set", "training.epoch_examples=2560"]


def measure_rate(data: list[object], shards: object, workers: int) -> float:
    with tempfile.TemporaryDirectory() as run:
        os.environ.update(DISTMC_CACHE=run, OMP_NUM_THREADS="1")
        options = ("--workers", workers, "--shards", shards, "--epochs", EPOCHS, "--out", run)
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, sorted(cores)[:workers])  # no spare core for the data loader
        run_python("-m", "distmc", "train", *data, "--device", "cpu", *options)
        os.sched_setaffinity(0, cores)
        return compute_steady_mean(Path(run), "examples_per_s")


def scale_batch(preset: str, factor: int) -> str:
    """Return an explicit batch size option, which the worker count does not scale."""
    return f"--set=training.batch_size={factor * load_config(preset).training.batch_size}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("yardstick", type=Path)
    parser.add_argument("store", help="a URL to write shards to")
    parser.add_argument("--split", default="ml-100k")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        split, local = Path(directory, "split"), Path(directory, "shards")
        run_python("-B", args.yardstick / "splits.py", args.split, split)
        data = [split / "train.csv", "--valid", split / "valid.csv"]
        default, paper = [*data, "--set", f"sampling.passes={EPOCHS}"], [*data, *PAPER]
        for shards in (local, args.store):
            run_python("-m", "distmc", "prepare", *default, "--shards", shards)
        cases = {}
        for preset, options in {"mccl": default, "mccl-paper": paper}.items():
            cases[preset, ONE_WORKER] = options, local, 1
            cases[preset, SAME_LOCAL_BATCH] = [*options, scale_batch(preset, 2)], local, 2
            cases[preset, SAME_GLOBAL_BATCH] = [*options, scale_batch(preset, 1)], local, 2
        cases["mccl", f"{ONE_WORKER}, shards on the store"] = default, args.store, 1
        rounds = [
            {name: measure_rate(*case) for name, case in cases.items()} for _ in range(ROUND_COUNT)
        ]
    best = {name: max(rates[name] for rates in rounds) for name in cases}
    print_heading("Two workers, and shards on a store", "Preset", "Case", "Examples/s", "Ratio")
    for (preset, case), rate in best.items():
        print_row(f"`{preset}`", case, f"{rate:,.0f}", f"{rate / best[preset, ONE_WORKER]:.2f}")


if __name__ == "__main__":
    main()
