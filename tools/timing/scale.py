"""Scaling of the CLI to 100 million synthetic power-law ratings. Each case runs once.

There are 20 ratings per user and, from 10 million ratings up, 10 users per item. `mccl` runs three
epochs. `deep-mmmf` runs one pass over all users, or ten passes on one million ratings.
The validation and test splits have 20,000 ratings each.
"""

import json
from pathlib import Path

from timing.harness import (
    Benchmark,
    CommandResult,
    compute_steady_mean,
    create_temp_directory,
    print_heading,
    print_row,
    run_python,
)

SIZES = (10**6, 10**7, 10**8)
HELD_OUT = "--set=data.max_held_out=20000"


def run_benchmark(bench: Benchmark) -> None:
    columns = ("Command", "Seconds", "GiB", "Examples/s", "Of the rate on a million")
    print_heading("Scale", "Ratings", *columns)
    base_rates: dict[str, float] = {}
    for size in SIZES:
        data = bench.generate_ratings(size)
        with create_temp_directory(bench.work_directory) as shards:
            inputs = (data, HELD_OUT, "--shards", shards)
            result = run_python("-m", "distmc", "prepare", *inputs, "--config", "deep-mmmf")
            print_row(f"{size:,}", "Parquet to CSR graph", *_format_cost(result), "", "")
            for preset, (result, rate) in _train_presets(bench, inputs, size).items():
                ratio = rate / base_rates.setdefault(preset, rate)
                rates = f"{rate:,.0f}", f"{ratio:.0%}"
                print_row("", f"`train`, `{preset}`", *_format_cost(result), *rates)
    columns = ("Ratings", "Users", "Items", "ms a step", "MB exchanged a step", "GiB")
    print_heading("`deep-mmmf` by users and by items", *columns)
    for ratings, items in ((2 * 10**6, 50_000), (2 * 10**7, 50_000), (10**7, 5_000_000)):
        data = bench.generate_ratings(ratings, items)
        summary = json.loads(run_python("-m", "distmc", "inspect", data, "--json").stdout)
        with create_temp_directory(bench.work_directory) as run:
            options = ("--config", "deep-mmmf", "--epochs", 3, "--out", run)
            result = run_python(
                *bench.build_train_command(data, *options, training__epoch_examples=25_600)
            )
            seconds = min(line["seconds_per_step"] for line in _measure_steps(data, run, 1))
            sent = min(line["bytes_per_step"] for line in _measure_steps(data, run, 2))
        counts = (f"{summary[name]:,}" for name in ("ratings", "users", "items"))
        print_row(*counts, f"{1e3 * seconds:.1f}", f"{sent / 1e6:.2f}", f"{result.peak_gib:.1f}")


def _format_cost(result: CommandResult) -> tuple[str, str]:
    return f"{result.seconds:.0f}", f"{result.peak_gib:.1f}"


def _train_presets(
    bench: Benchmark, inputs: tuple[object, ...], size: int
) -> dict[str, tuple[CommandResult, float]]:
    with create_temp_directory(bench.work_directory) as run:
        subgraphs = run_python(*bench.build_train_command(*inputs, "--epochs", 3, "--out", run))
        results = {"mccl": (subgraphs, compute_steady_mean(run, "examples_per_s"))}
    with create_temp_directory(bench.work_directory) as run:
        options = ("--config", "deep-mmmf", "--epochs", max(1, SIZES[1] // size), "--out", run)
        histories = run_python(
            *bench.build_train_command(*inputs, *options, training__epoch_examples=10**9)
        )
        return results | {"deep-mmmf": (histories, compute_steady_mean(run, "examples_per_s"))}


def _measure_steps(data: Path, run: Path, workers: int) -> list[dict[str, float]]:
    script = Path(__file__).with_name("exchange.py")
    output = run_python(script, data, "deep-mmmf", workers, run / "shards").stdout
    return [json.loads(line) for line in output.splitlines()]
