"""Measures cold start, transfer, warm start and retrieval recall, and prints Markdown tables.

    python tools/new_ratings.py YARDSTICK_DIR [--part valid] [--work DIR]

Metrics are computed on the test split, or on the validation split with `--part valid`.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

import distmc
from timing.harness import Benchmark, print_heading, print_row

PRESETS = ("mccl", "deep-mmmf", "bpmf", "deep-mmmf-paper")
USER_COUNT, TOP_K = 200, 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("yardstick", type=Path)
    parser.add_argument("--part", choices=("valid", "test"), default="test")
    parser.add_argument("--work", type=Path, help="a directory that caches splits and runs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        bench = Benchmark(args.yardstick, args.work or Path(directory), "auto", [])
        for measure in (measure_cold_start, measure_transfer, measure_warm_start):
            measure(bench, args.part)
        measure_recall(bench)


def measure_cold_start(bench: Benchmark, split: str) -> None:
    """Hold out a fifth of the users from training and validation, and pass them as history."""
    print_heading("RMSE for new users of ml-100k", "Preset", "Trained on", "As history", "Unknown")
    train, valid, targets = (
        _read_split(bench, "ml-100k", name) for name in ("train", "valid", split)
    )
    new = train.user.drop_duplicates().sample(frac=0.2, random_state=0)
    targets, history = targets[targets.user.isin(new)], train[train.user.isin(new)]
    rest, valid = (frame[~frame.user.isin(new)] for frame in (train, valid))
    for config in PRESETS:
        without = _get_model(bench, f"without-{config}", rest, valid=valid, config=config)
        full_model = distmc.load(bench.get_run("ml-100k", config))
        models = full_model, without.with_history(history), without
        print_row(config, *(_evaluate_model(model, targets) for model in models))


def measure_transfer(bench: Benchmark, split: str) -> None:
    print_heading(
        "RMSE of mccl on another data set", "Scored on", "Trained there", "Elsewhere", "Biases"
    )
    for name, other in (("office", "ml-100k"), ("ml-100k", "office")):
        native, targets = distmc.load(bench.get_run(name, "mccl")), _read_split(bench, name, split)
        transferred = distmc.load(bench.get_run(other, "mccl"))
        transferred = transferred.with_history(_read_split(bench, name, "train"), alone=True)
        indices = (
            vocabulary.encode_ids(pa.array(targets[column]).cast(pa.string()))
            for column, vocabulary in (("user", native.engine.users), ("item", native.engine.items))
        )
        biases = native.engine.context.biases.predict(*indices)[0]
        errors = (_evaluate_model(model, targets) for model in (native, transferred))
        print_row(name, *errors, _format_rmse(biases, targets))


def measure_warm_start(bench: Benchmark, split: str) -> None:
    """Warm-start from the runs of `measure_cold_start`, which lack a fifth of the users."""
    print_heading(
        "RMSE on ml-100k after one epoch", "Preset", "From scratch", "With --from", "Whole run"
    )
    train, valid, targets = (
        _read_split(bench, "ml-100k", name) for name in ("train", "valid", split)
    )
    for config in PRESETS:
        options = {"valid": valid, "config": config, "epochs": 1, "quiet": True}
        warm = distmc.train(train, start_from=bench.work_directory / f"without-{config}", **options)
        models = distmc.train(train, **options), warm, distmc.load(bench.get_run("ml-100k", config))
        print_row(config, *(_evaluate_model(model, targets) for model in models))


def measure_recall(bench: Benchmark) -> None:
    print_heading("The exhaustive top 10 that mccl finds", "Data", "Items", "500 candidates", "100")
    for name in ("office", "ml-100k"):
        model, train = distmc.load(bench.get_run(name, "mccl")), _read_split(bench, name, "train")
        users = train.user.drop_duplicates().sample(USER_COUNT, random_state=0)
        exhaustive = model.recommend(users, TOP_K, candidates=(items := train.item.nunique()))
        approximate = (model.recommend(users, TOP_K, candidates=count) for count in (500, 100))
        recalls = (
            len(exhaustive.merge(f, on=["user", "item"])) / len(exhaustive) for f in approximate
        )
        print_row(name, f"{items:,}", *(f"{recall:.1%}" for recall in recalls))


def _read_split(bench: Benchmark, name: str, split: str) -> pd.DataFrame:
    return pd.read_csv(bench.get_split(name) / f"{split}.csv", dtype={"user": str, "item": str})


def _get_model(
    bench: Benchmark, name: str, ratings: pd.DataFrame, **options: object
) -> distmc.Recommender:
    if not (bench.work_directory / name / "metrics.json").exists():
        distmc.train(ratings, out=bench.work_directory / name, quiet=True, **options)
    return distmc.load(bench.work_directory / name)


def _evaluate_model(model: distmc.Recommender, rated: pd.DataFrame) -> str:
    return _format_rmse(model.predict(rated).prediction, rated)


def _format_rmse(prediction: np.ndarray, rated: pd.DataFrame) -> str:
    return f"{np.sqrt(np.mean((prediction - rated.rating) ** 2)):.4f}"


if __name__ == "__main__":
    main()
