"""Measures the peak memory of each worker that trains `deep-mmmf` on two million items.

    python tools/benchmark_table_memory.py DIRECTORY

The figure is Linux's peak resident set size of the process, up to the last epoch's checkpoint.
"""

import argparse
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from timing.harness import (
    Benchmark,
    create_temp_directory,
    print_heading,
    print_row,
    read_history,
    run_python,
)

EPOCHS = 3
RATING_COUNT, CATALOG_SIZE = 12_000_000, 5_000_000  # two million of the items get a rating
SETTINGS = ("training.epoch_examples=25600", "training.batch_size=512", "training.min_passes=0")


def read_peak_gib(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return sum(map(int, re.findall(r"VmHWM:\s+(\d+)", status))) / 2**20


def measure_peaks(options: list[str], run: Path, workers: int) -> list[float]:
    command = [sys.executable, "-m", "distmc", "train", *options, f"--out={run}", "--device=cpu"]
    peaks: dict[int, float] = {}
    with psutil.Popen([*command, f"--workers={workers}"], stderr=subprocess.DEVNULL) as driver:
        while not (run / "history.jsonl").exists() or len(read_history(run)) < EPOCHS:
            if driver.poll() is not None:
                sys.exit(f"{' '.join(command)} failed")
            for process in [driver] if workers == 1 else driver.children(recursive=True):
                with suppress(psutil.Error, OSError):
                    if workers == 1 or "RayTrainWorker" in " ".join(process.cmdline()):
                        peaks[process.pid] = max(peaks.get(process.pid, 0), read_peak_gib(process))
            time.sleep(0.1)
        driver.terminate()
    return list(peaks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="where the generated ratings are kept")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    args = parser.parse_args()
    ratings = Benchmark(Path(), args.directory, "cpu", []).generate_ratings(
        RATING_COUNT, CATALOG_SIZE
    )
    options = [str(ratings), "--config=deep-mmmf", f"--epochs={EPOCHS}"]
    options += [f"--shards={args.directory / 'shards'}", *(f"--set={s}" for s in SETTINGS)]
    run_python("-m", "distmc", "prepare", *options)
    print_heading("`deep-mmmf` on two million items", "Workers", "Peak GiB of each")
    for workers in args.workers:
        with create_temp_directory(args.directory) as run:
            print_row(workers, ", ".join(f"{p:.2f}" for p in measure_peaks(options, run, workers)))


if __name__ == "__main__":
    main()
