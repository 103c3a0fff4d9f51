"""Time to read ratings, against DuckDB's conversion of the same clean CSV file to Parquet.

`read` is the first step of every command: parse, validate, and drop duplicate pairs. `inspect` also
counts degrees. Command times include Python's startup on both sides. Each is the best of five.
"""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import duckdb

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

RATINGS, ROUND_COUNT = 20_000_000, 5
OTHER_RATINGS = 1_000_000
_DATES = "* REPLACE (strftime(make_timestamp(timestamp::BIGINT * 1000000), '{}') AS timestamp)"
FORMATS = {  # the columns, and the options of DuckDB's COPY
    "CSV": ("*", "FORMAT csv"),
    "CSV, ISO dates": (_DATES.format("%Y-%m-%d %H:%M:%S"), "FORMAT csv"),
    "CSV, day-first dates": (_DATES.format("%d/%m/%Y %H:%M"), "FORMAT csv"),
    "CSV, gzip": ("*", "FORMAT csv, COMPRESSION gzip"),
    "JSON Lines": ("*", "FORMAT json"),
    "Parquet": ("*", "FORMAT parquet"),
}


def run_benchmark(bench: Benchmark) -> None:
    with create_temp_directory() as directory:
        clean = _convert_file(
            bench.generate_ratings(RATINGS), directory / "clean.csv", *FORMATS["CSV"]
        )
        convert = f"COPY (FROM read_csv('{clean}')) TO '{directory}/out.parquet'"
        baseline = f"import duckdb; duckdb.sql({convert!r})"
        print_heading(f"A CSV file of {RATINGS:,} ratings", "", "Seconds", "DuckDB alone", "Ratio")
        _compare_times(
            "read", lambda: _read_ratings(clean), lambda: duckdb.connect().execute(convert)
        )
        _compare_times(
            "inspect", lambda: distmc.inspect(clean), lambda: duckdb.connect().execute(convert)
        )
        _compare_times(
            "inspect, as a command",
            lambda: run_python("-m", "distmc", "inspect", clean),
            lambda: run_python("-c", baseline),
        )
        print_heading(f"Reading {OTHER_RATINGS:,} ratings", "Form", "Seconds")
        files = {
            label: _convert_file(
                bench.generate_ratings(OTHER_RATINGS), directory / str(index), *spec
            )
            for index, (label, spec) in enumerate(FORMATS.items())
        }
        files["CSV with a ragged row"] = Path(shutil.copy(files["CSV"], directory / "ragged"))
        with files["CSV with a ragged row"].open("a") as ragged:
            ragged.write(" \n")
        for label, path in files.items():
            print_row(label, f"{measure_min_seconds(partial(_read_ratings, path)):.2f}")


def _compare_times(
    name: str, function: Callable[[], object], reference: Callable[[], object]
) -> None:
    rounds = [
        (measure_min_seconds(function, 1), measure_min_seconds(reference, 1))
        for _ in range(ROUND_COUNT)
    ]
    seconds, baseline = map(min, zip(*rounds, strict=True))
    print_row(name, f"{seconds:.2f}", f"{baseline:.2f}", f"{seconds / baseline:.2f}")


def _convert_file(source: Path, path: Path, columns: str, options: str) -> Path:
    query = f"(SELECT * REPLACE (timestamp::BIGINT AS timestamp) FROM '{source}')"
    duckdb.connect().execute(f"COPY (SELECT {columns} FROM {query}) TO '{path}' ({options})")
    return path


def _read_ratings(path: Path) -> None:
    with open_reader() as reader:
        files = reader.fetch_source(path).files
        reader.read_ratings("ratings", files, ColumnSpec(ROLES, ReadOptions()))
