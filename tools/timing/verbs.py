"""Time of each command from the CLI, including startup, and from a warm Python process.

Training is one epoch of the default preset. `predict` gets up to 100,000 of the rated pairs.
"""

from pathlib import Path

import distmc
from distmc.config import ReadOptions
from distmc.io.column_inference import ROLES, ColumnSpec
from distmc.io.reader import open_reader
from timing.harness import (
    Benchmark,
    create_temp_directory,
    measure_min_seconds,
    print_heading,
    print_row,
    run_python,
)

SIZES = (10_000, 300_000)
PAIRS = 100_000


def run_benchmark(bench: Benchmark) -> None:
    commands = ("inspect", "prepare", "train", "predict")
    print_heading(
        "Verbs: seconds from the command line / from Python", "Data", "Ratings", *commands
    )
    files = {bench.generate_ratings(size): "generated" for size in SIZES}
    files |= {path: f"{path.parent.name}/{path.name}" for path in bench.extra_files}
    _time_commands(bench, next(iter(files)))
    for path, name in files.items():
        times = (f"{cli:.1f} / {api:.2f}" for cli, api in _time_commands(bench, path))
        print_row(name, f"{distmc.inspect(path)['ratings']:,}", *times)


def _time_commands(bench: Benchmark, ratings: Path) -> list[tuple[float, float]]:
    with create_temp_directory() as cli, create_temp_directory() as api:
        with open_reader() as reader:
            files = reader.fetch_source(ratings).files
            reader.read_ratings("rated", files, ColumnSpec(ROLES, ReadOptions()))
            pairs = cli / "pairs.parquet"
            reader.db.sql(f'SELECT "user", item, time FROM rated LIMIT {PAIRS}').to_parquet(
                str(pairs)
            )
        main, quiet = ("-m", "distmc"), {"quiet": True}
        device = {"device": bench.device} | quiet
        predict_options = "--out", cli / "p.csv", "--device", bench.device
        commands = [
            (*main, "inspect", ratings),
            (*main, "prepare", ratings, "--out", cli / "prepared"),
            bench.build_train_command(ratings, "--epochs", 1, "--out", cli / "run"),
            (*main, "predict", cli / "run", pairs, *predict_options),
        ]
        calls = [
            lambda: distmc.inspect(ratings),
            lambda: distmc.prepare(ratings, out=api / "prepared", **quiet),
            lambda: distmc.train(ratings, epochs=1, out=api / "run", workers=1, **device),
            lambda: distmc.predict(api / "run", pairs, out=api / "p.csv", **device),
        ]
        both = zip(commands, calls, strict=True)
        return [
            (run_python(*command).seconds, measure_min_seconds(call, 1)) for command, call in both
        ]
