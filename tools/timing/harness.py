"""Helpers that time commands, prepare their data, and measure the reference implementations."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

ROUND_COUNT = 3
# Batches per timed pass of the reference implementation.
REFERENCE_STEPS = {"office": 40, "ml-100k": 5, "ml-1m": 4, "ml-1m-weak": 300}


class CommandResult(NamedTuple):
    stdout: str
    seconds: float
    peak_gib: float  # resident memory, including memory-mapped files


def run_python(*arguments: object, threads: int | None = None) -> CommandResult:
    """Run Python with `arguments`, and exit with its output if it fails."""
    command, start_time = [sys.executable, *map(str, arguments)], time.perf_counter()
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        child = subprocess.Popen(command, stdout=out, stderr=errors, env=environment)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start_time
        out.seek(0), errors.seek(0)
        if child.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{out.read()}{errors.read()}")
        return CommandResult(out.read(), seconds, usage.ru_maxrss / 2**20)


def measure_min_seconds(function: Callable[[], object], rounds: int = ROUND_COUNT) -> float:
    def measure_seconds() -> float:
        start_time = time.perf_counter()
        function()
        return time.perf_counter() - start_time

    return min(measure_seconds() for _ in range(rounds))


@contextmanager
def create_temp_directory(parent: Path | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=parent) as directory:
        yield Path(directory)


def read_history(run: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (run / "history.jsonl").read_text().splitlines()]


def compute_steady_mean(run: Path, metric: str) -> float:
    """Return the time-weighted mean of `metric`, without the first and last epochs if possible.

    The first epoch loads the kernels and also prefetches the second; the last prefetches nothing.
    """
    lines = read_history(run)[1:-1] or read_history(run)
    return statistics.fmean((line[metric] for line in lines), [line["seconds"] for line in lines])


def print_heading(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


@dataclass(frozen=True)
class Benchmark:
    yardstick: Path
    work_directory: Path
    device: str
    extra_files: list[Path]
    _reference_rates: dict[str, list[dict[str, float]]] = field(default_factory=dict)

    def get_split(self, name: str) -> Path:
        if not (directory := self.work_directory / name).exists():
            run_python("-B", self.yardstick / "splits.py", name, directory)
        return directory

    def get_inputs(self, name: str) -> tuple[object, ...]:
        return self.get_split(name) / "train.csv", "--valid", self.get_split(name) / "valid.csv"

    def get_run(self, name: str, config: str) -> Path:
        """Return the run directory of `config` on split `name`, training it on first use."""
        directory = self.work_directory / f"run-{name}-{config}"
        if not (directory / "metrics.json").exists():
            options = "--config", config, "--out", directory
            run_python(*self.build_train_command(*self.get_inputs(name), *options))
        return directory

    def generate_ratings(self, ratings: int, items: int | None = None) -> Path:
        path = self.work_directory / f"generated-{ratings}-{items or 'usual'}.parquet"
        if not path.exists():
            self.work_directory.mkdir(parents=True, exist_ok=True)
            call = f"write_demo({str(path.with_suffix('.part'))!r}, {ratings}, {items})"
            run_python("-c", f"from distmc.io.synthetic import write_demo; {call}")
            path.with_suffix(".part").rename(path)
        return path

    def get_reference_rates(self, name: str, runs: int = ROUND_COUNT) -> dict[str, float]:
        """Return the reference implementation's best rates on split `name` over `runs` runs."""
        results = self._reference_rates.setdefault(name, [])
        while len(results) < runs:
            script = "plain_mmmf.py" if name == "ml-1m-weak" else "plain_mccl.py"
            options = ("--steps", REFERENCE_STEPS[name], "--device", self.device)
            result = run_python("-B", self.yardstick / script, self.get_split(name), *options)
            results.append(json.loads(result.stdout.splitlines()[-1]))
        return {key: max(rates[key] for rates in results) for key in results[0]}

    def build_train_command(self, *arguments: object, **settings: object) -> tuple[object, ...]:
        """Return the arguments for `run_python`. In a setting's name, `__` stands for a dot."""
        overrides = (f"--set={name.replace('__', '.')}={value}" for name, value in settings.items())
        placement = ("--device", self.device, "--workers", 1)
        return "-m", "distmc", "train", *arguments, *placement, *overrides
