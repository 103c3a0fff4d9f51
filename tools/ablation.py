"""Validation RMSE of `mccl` with one component removed at a time. Test ratings are never read.

    python tools/ablation.py SPLIT_DIR [--only "No features,No time"] [--seed 1]

SPLIT_DIR holds train.csv and valid.csv. The runs share shards, which are stored there too.
"""

import argparse
from pathlib import Path

import pandas as pd

import distmc

ABLATIONS = {
    "Whole": {},
    "No contrastive term": {"model.contrast": 0},
    "Attention view alone": {"model.views": "denoising"},
    "Variational view alone": {"model.views": "vgae"},
    "No features": {"model.features": False},
    "One pass": {"sampling.passes": 1},
    "No posed requests": {"sampling.untimed": 0, "sampling.ahead": 0},
    "No time": {"data.read.time": "none"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", type=Path)
    parser.add_argument("--only", default=",".join(ABLATIONS), help="comma-separated labels")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    train, valid = args.split / "train.csv", args.split / "valid.csv"
    options = {"valid": valid, "shards": args.split / "shards", "seed": args.seed, "quiet": True}
    print("| Model | RMSE | RMSE, time dropped |\n| --- | --- | --- |")
    for name in args.only.split(","):
        model = distmc.train(train, settings=ABLATIONS[name], **options)
        errors = (
            model.predict(valid, time="none").to_pandas().prediction - pd.read_csv(valid).rating
        )
        untimed_rmse = (errors**2).mean() ** 0.5
        print(f"| {name} | {model.metrics['valid']['rmse']:.4f} | {untimed_rmse:.4f} |", flush=True)


if __name__ == "__main__":
    main()
