"""Compares sweeps with and without pruning, and measures the overhead per trial.

    python tools/benchmark_tune.py YARDSTICK_DIR OUT_DIR

Finished sweeps in OUT_DIR are reused, except the one that measures overhead. Test data is not read.
"""

import argparse
import json
from pathlib import Path

import psutil

from timing.harness import run_python

CASES = (("office", "mccl", 16), ("ml-100k", "deep-mmmf", 32))
SHORT_TRIAL_COUNT = 200


def run_sweep(out: Path, split: Path, *options: object) -> dict:
    data = (split / "train.csv", "--valid", split / "valid.csv", "--device", "cpu")
    if "--overwrite" in options or not (out / "metrics.json").exists():
        run_python("-m", "distmc", "tune", *data, "--out", out, *options)
    return json.loads((out / "trials.json").read_text())


def list_epochs(state: dict) -> list[dict]:
    return [epoch for trial in state["trials"] for epoch in trial["history"]]


def find_best_rmse(trials: list[dict]) -> float:
    completed = [trial for trial in trials if trial["status"] == "completed"]
    values = (t["history"][t["best_epoch"] - 1]["valid_rmse"] for t in completed)
    return min(values, default=float("nan"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("yardstick", type=Path)
    parser.add_argument("directory", type=Path)
    args = parser.parse_args()
    print("| Split | Preset | Trials | Pruning | Epochs | Winner | Best but for trial 0 |")
    print("| --- " * 7 + "|")
    for name, preset, trials in CASES:
        if not (split := args.directory / name).exists():
            run_python("-B", args.yardstick / "splits.py", name, split)
        for label, flag in (("full", "--no-prune"), ("asha", "--prune")):
            options = ("--config", preset, "--trials", trials, flag)
            state = run_sweep(args.directory / f"{label}-{name}", split, *options)
            values = " | ".join(f"{find_best_rmse(state['trials'][skip:]):.4f}" for skip in (0, 1))
            epoch_count = len(list_epochs(state))
            print(f"| `{name}` | `{preset}` | {trials} | {flag} | {epoch_count} | {values} |")

    psutil.cpu_percent()
    options = ("--config", "deep-mmmf", "--epochs", 1, "--trials", SHORT_TRIAL_COUNT, "--overwrite")
    state = run_sweep(args.directory / "brief", args.directory / "ml-100k", *options)
    overhead = psutil.cpu_count() * state["seconds"] - sum(e["seconds"] for e in list_epochs(state))
    print(f"\nOverhead: {overhead / SHORT_TRIAL_COUNT:.2f} core-seconds a trial, start-up included")
    print(f"Cores busy: {psutil.cpu_percent():.0f}% of the whole command")


if __name__ == "__main__":
    main()
