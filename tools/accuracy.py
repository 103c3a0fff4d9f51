"""Test metrics of a preset on the benchmark splits, computed by YARDSTICK_DIR's scorer.

    python tools/accuracy.py YARDSTICK_DIR WORK_DIR office,ml-100k --config best [--seed 1]

Prints a JSON line for each split and model; for a blend, for each member too. Runs are cached in
WORK_DIR. Two more splits are available: `office-untimed` has no timestamps, and `office-by-time`
is a chronological 80/10/10 split.
"""

import argparse
import importlib
import json
import sys
import time
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd

import distmc
from distmc.evaluation.ratings import compute_calibration_error
from distmc.inference.recommender import Recommender


def write_split(splits: ModuleType, name: str, seed: int, directory: Path) -> None:
    frames = splits.SPLITS["office" if name.startswith("office") else name](seed)
    if name == "office-untimed":
        frames = [frame.drop(columns="timestamp") for frame in frames]
    if name == "office-by-time":
        table = pd.concat(frames).sort_values("timestamp", kind="stable")
        first, second = (int(len(table) * fraction) for fraction in (0.8, 0.9))
        frames = [table[:first], table[first:second], table[second:]]
    splits.write_split(tuple(frames), directory, seed)


def compute_metrics(model: Recommender, scorer: ModuleType, split: Path, ranking: bool) -> dict:
    def score_file(name: str, **options: object) -> tuple[dict, pd.DataFrame]:
        predictions = model.predict(split / name, **options).to_pandas()
        predictions.to_csv(split / "predictions.csv", index=False)
        return scorer.score(split, split / "predictions.csv"), predictions

    metrics, predictions = score_file("pairs.csv", chances=model.config.model.probabilistic)
    if model.config.model.probabilistic:
        ratings = pd.read_csv(split / "test.csv").rating.to_numpy()
        levels = model.artifact.context.scale.find_levels(ratings)
        probabilities = np.array(predictions.filter(like="chance_"))
        metrics["ece"] = compute_calibration_error(probabilities, levels)
    if model.engine.uses_time:
        metrics["rmse, time dropped"] = score_file("pairs.csv", time="none")[0]["rmse"]
    if ranking and model.config.model.has_ranker:  # a blend uses its member's ranker
        metrics |= score_file("candidates.csv")[0]
    return {name: round(value, 4) for name, value in metrics.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("yardstick", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("splits", help="comma-separated split names")
    parser.add_argument("--config", default="mccl")
    parser.add_argument("--seed", type=int, default=0, help="seeds the split and the training")
    parser.add_argument("--ranking", action="store_true", help="score candidates.csv too")
    parser.add_argument("--train-only", action="store_true", help="do not read the test ratings")
    args = parser.parse_args()
    sys.path.insert(0, str(args.yardstick))
    sys.dont_write_bytecode = True
    splits, scorer = map(importlib.import_module, ("splits", "score"))
    for name in args.splits.split(","):
        split = args.work / f"{name}-{args.seed}"
        run, record = split / Path(args.config).stem, {"split": name, "seed": args.seed}
        if not split.exists():
            write_split(splits, name, args.seed, split)
        if not (run / "metrics.json").exists():
            options = {"config": args.config, "seed": args.seed, "out": run, "quiet": True}
            started = time.perf_counter()
            trained = distmc.train(split / "train.csv", valid=split / "valid.csv", **options)
            seconds = round(time.perf_counter() - started, 1)
            print(json.dumps(record | {"seconds": seconds} | trained.metrics), flush=True)
        if not args.train_only:
            full_model = distmc.load(run)
            names = full_model.metrics.get("members", ())
            members = {member: full_model.member(member) for member in names}
            for label, model in ({args.config: full_model} | members).items():
                metrics = compute_metrics(model, scorer, split, args.ranking)
                print(json.dumps(record | {"model": label} | metrics), flush=True)


if __name__ == "__main__":
    main()
