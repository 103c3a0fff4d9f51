"""Throughput of the papers' models, against reference implementations in PyTorch and PyG.

The runs are interleaved, and each side reports its best of three. The references get precollated
batches. distmc's training rate is `examples_per_s` of a one-epoch run, so it includes reading and
collation. Its scoring rate is that of `model.predict` on raw ids, including sampling. On a GPU,
distmc multiplies in TF32 and the references do not.
"""

import pandas as pd

import distmc
from timing.harness import (
    ROUND_COUNT,
    Benchmark,
    create_temp_directory,
    measure_min_seconds,
    print_heading,
    print_row,
    read_history,
)

# By split: the preset, and distmc's examples per epoch on a CPU.
CASES = {
    "office": ("mccl-paper", 32_000),
    "ml-100k": ("mccl-paper", 16_000),
    "ml-1m": ("mccl-paper", 12_800),
    "ml-1m-weak": ("deep-mmmf-paper", 500_000),
}
GPU_FACTOR = 20


def run_benchmark(bench: Benchmark) -> None:
    columns = ("Plain, per s", "distmc, per s", "Ratio", "Waiting for data")
    print_heading("The papers' models", "Split", "Preset", "Task", *columns)
    for name, (preset, examples) in CASES.items():
        examples *= GPU_FACTOR if bench.device == "cuda" else 1
        rounds = []
        for round_index in range(ROUND_COUNT):
            bench.get_reference_rates(name, round_index + 1)
            rounds.append(_measure_rates(bench, name, preset, examples))
        (trained, waiting, _), scored = max(rounds), max(rates[2] for rates in rounds)
        for task, key, rate, wait in (
            ("training", "trained_per_s", trained, f"{waiting:.1%}"),
            ("scoring", "scored_per_s", scored, ""),
        ):
            if reference := bench.get_reference_rates(name).get(key):
                rates = f"{reference:,.0f}", f"{rate:,.0f}", f"{rate / reference:.1f}"
                print_row(f"`{name}`", f"`{preset}`", task, *rates, wait)


def _measure_rates(
    bench: Benchmark, name: str, preset: str, examples: int
) -> tuple[float, float, float]:
    split = bench.get_split(name)
    with create_temp_directory() as run:
        model = distmc.train(
            split / "train.csv",
            valid=pd.read_csv(split / "valid.csv").head(500),
            config=preset,
            epochs=1,
            settings={"training.epoch_examples": examples},
            out=run,
            workers=1,
            device=bench.device,
            quiet=True,
        )
        (epoch,), pairs = read_history(run), pd.read_csv(split / "pairs.csv").head(examples // 2)
        scored = len(pairs) / measure_min_seconds(lambda: model.predict(pairs), 2)
    return epoch["examples_per_s"], epoch["waiting_share"], scored
