"""The Typer commands. `distmc.train` and the rest are imported lazily, to keep `--help` fast."""

import json
from typing import Annotated, Any

from typer import Argument, Option, Typer

import distmc
from distmc.cli import options as groups
from distmc.cli import output
from distmc.cli.options import add_options
from distmc.errors import DistmcError, redact_secrets

Ratings = Annotated[
    str,
    Argument(help="A file, glob, directory, URL, public dataset (movielens-100k), or demo[:N]."),
]
Run = Annotated[str, Argument(help="A run directory or model directory.")]
OutPath = Annotated[
    str,
    Option(help="A .csv, .parquet, .jsonl or .xlsx file, or DIR/ for part files.", metavar="URI"),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]

app = Typer(
    help="Train a recommender from a table of ratings.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
@add_options(groups.RUN + groups.SINGLE_RUN + groups.TRAINING + groups.READING)
def train(ratings: Ratings, **options: Any) -> None:
    """Train a model, evaluate it, and save it in OUT."""
    options["out"] = _resolve_output_directory(ratings, options)
    _print_training_summary(distmc.train(ratings, **options), ratings, options)


@app.command()
@add_options(groups.RUN + groups.SINGLE_RUN + groups.TRAINING + groups.READING)
def prepare(ratings: Ratings, **options: Any) -> None:
    """Read and split the ratings, and write the shards that train reuses."""
    options["out"] = _resolve_output_directory(ratings, options)
    # These are accepted so that one command line works for both `prepare` and `train`.
    for name in ("workers", "epochs", "minutes", "device", "refit", "overwrite"):
        options.pop(name, None)
    print(redact_secrets(distmc.prepare(ratings, **options)))


@app.command()
@add_options(groups.RUN + groups.TRAINING + groups.SWEEP + groups.READING)
def tune(ratings: Ratings, **options: Any) -> None:
    """Run a hyperparameter sweep with early pruning, and save the best model in OUT."""
    options["out"] = _resolve_output_directory(ratings, options, "sweep")
    model = distmc.tune(ratings, **options)
    print(redact_secrets(output.format_sweep(model, options["out"])), end="")
    _print_training_summary(model, ratings, options)


@app.command()
@add_options(groups.COMPARISON + groups.TRAINING + groups.READING)
def compare(
    ratings: Annotated[list[str], Argument(help="Datasets, each as for train.")],
    configs: Annotated[str, Option(help="Presets, files or modules.", metavar="A,B,C")],
    out: Annotated[str, Option(help="Finished runs are reused.", metavar="URI")] = "runs/compare",
    **options: Any,
) -> None:
    """Train several configs on several datasets, and test the differences for significance."""
    if "protocols" in options:
        options["protocols"] = _split_names(options["protocols"])
    comparison = distmc.compare(*ratings, configs=_split_names(configs), out=out, **options)
    print(redact_secrets(output.format_comparison(comparison, out)))


@app.command()
@add_options(groups.INFERENCE + groups.READING)
def predict(
    run: Run,
    pairs: Annotated[str, Argument(help="A table of users, items and, if known, request times.")],
    out: OutPath,
    chances: Annotated[bool, Option("--chances", help="Add per-level probabilities.")] = False,
    **options: Any,
) -> None:
    """Predict the rating of each pair."""
    distmc.predict(run, pairs, out=out, chances=chances, **options)


@app.command()
@add_options(groups.RECOMMENDATION + groups.INFERENCE + groups.READING)
def recommend(run: Run, out: OutPath, **options: Any) -> None:
    """Recommend the top K unrated items for each user."""
    from distmc.io.sources import DataPath

    for name in options.keys() & {"users", "allow", "block"}:
        options[name] = DataPath(options[name])
    distmc.recommend(run, out=out, **options)


@app.command()
@add_options(groups.SERVER + groups.INFERENCE + groups.READING)
def serve(run: Run, **options: Any) -> None:
    """Serve predictions and recommendations over HTTP."""
    distmc.serve(run, **options)


@app.command()
@add_options(groups.READING)
def inspect(ratings: Ratings, as_json: AsJson = False, **read_options: Any) -> None:
    """Show the detected format and columns of RATINGS, and summary statistics."""
    summary = distmc.inspect(ratings, **read_options)
    print(json.dumps(summary) if as_json else output.format_inspection(summary))


@app.command()
def report(
    run: Annotated[str, Argument(help="The directory of a run, sweep or comparison.")],
) -> None:
    """Regenerate RUN/report.html from the run's other files."""
    print(redact_secrets(distmc.report(run)))


@app.command()
def doctor(
    uris: Annotated[list[str] | None, Argument(help="Directories or URLs to write to.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show versions, devices, threads and the cluster, and test writing to URIS from each node."""
    report = distmc.doctor(*uris or [])
    print(json.dumps(report) if as_json else output.format_diagnostics(report))
    if report["faults"]:
        raise DistmcError("\n".join(report["faults"]))


def _resolve_output_directory(ratings: str, options: dict[str, Any], *suffixes: str) -> str:
    """Return the value of `--out`, or else a default named after `ratings` and the model."""
    from distmc.pipeline.resolve_config import choose_run_directory

    config = options.get("config") or (None if options.get("start_from") else "mccl")
    settings = options["settings"]
    return options.get("out") or choose_run_directory(ratings, config, settings, *suffixes)


def _print_training_summary(model: "distmc.Recommender", ratings: str, options: dict) -> None:
    pairs = options.get("test") or options.get("valid") or ratings
    print(redact_secrets(output.format_training(model, options["out"], pairs)))


def _split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]
