"""Time for the default presets to reach the reference implementations' best validation metric.

A reference time is extrapolated from the measured rate and the epochs needed, without startup or
validation. distmc's time is the best of three runs: for `mccl` from the start of the command, and
for `deep-mmmf` the sum of its epochs, validation included.
"""

import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from timing.harness import (
    ROUND_COUNT,
    Benchmark,
    compute_steady_mean,
    create_temp_directory,
    print_heading,
    print_row,
    read_history,
)


class Goal(NamedTuple):
    split: str
    preset: str
    metric: str
    value: float
    reference_epochs: int
    end_to_end: bool  # whether the time includes reading and sampling


GOALS = (
    Goal("office", "mccl", "rmse", 0.858, 4, end_to_end=True),
    Goal("ml-1m-weak", "deep-mmmf", "nmae", 0.417, 24, end_to_end=False),
)


def run_benchmark(bench: Benchmark) -> None:
    columns = ("Goal", "Plain", "distmc", "Ratio", "Whole command", "Waiting for data")
    print_heading("Time to the plain model's best", "Split", "Preset", *columns)
    for goal in GOALS:
        rates = bench.get_reference_rates(goal.split)
        ratings = (bench.get_split(goal.split) / "train.csv").read_bytes().count(b"\n") - 1
        reference = goal.reference_epochs * ratings / rates["trained_per_s"]
        reference += ratings / rates["extracted_per_s"] if goal.end_to_end else 0
        seconds, total, waiting = min(_time_training(bench, goal) for _ in range(ROUND_COUNT))
        times = f"{reference:.0f} s", f"{seconds:.1f} s", f"{reference / seconds:.1f}"
        print_row(
            f"`{goal.split}`",
            f"`{goal.preset}`",
            f"{goal.metric.upper()} {goal.value}",
            *times,
            f"{total:.0f} s",
            f"{waiting:.1%}",
        )


def _time_training(bench: Benchmark, goal: Goal) -> tuple[float, float, float]:
    """Return the seconds to `goal`, the total seconds, and the data wait fraction."""
    with create_temp_directory() as run:
        command = bench.build_train_command(
            *bench.get_inputs(goal.split), "--config", goal.preset, "--out", run
        )
        started = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, *map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        ) as child:
            end_times = [time.perf_counter() for line in child.stderr if line.startswith(b"epoch ")]
        total, epochs = time.perf_counter() - started, _count_epochs_to_goal(goal, run)
        train_seconds = sum(line["seconds"] for line in read_history(run)[:epochs])
        seconds = end_times[epochs - 1] - started if goal.end_to_end else train_seconds
        return seconds, total, compute_steady_mean(run, "waiting_share")


def _count_epochs_to_goal(goal: Goal, run: Path) -> int:
    for line in read_history(run):
        if line[f"valid_{goal.metric}"] <= goal.value:
            return int(line["epoch"])
    sys.exit(f"{goal.preset} never reached {goal.metric} {goal.value}")
