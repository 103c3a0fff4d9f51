"""The public Python API, which the command line also calls.

A `Data` argument is a file, glob, directory or fsspec URL, `"demo"`, a pandas, Polars or Arrow
table, or a SciPy sparse matrix. `**read_options` override what is inferred from it: `user`, `item`,
`rating`, `time` and `text` name its columns, and `unrated`, `dates`, `encoding` and `sheet` control
parsing.

Each function imports its pipeline lazily, so that those that do not need torch start quickly.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from datetime import date
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distmc.config import DEFAULT_PRESET, load_read_options
from distmc.config.schema import CANDIDATE_COUNT, flatten_mapping
from distmc.errors import DistmcError
from distmc.evaluation.protocols import get_protocol_settings
from distmc.io.sources import Data
from distmc.pipeline.resolve_config import (
    load_warm_start,
    make_labels,
    open_progress,
    resolve_config,
)
from distmc.runtime.process import keep_freed_memory
from distmc.storage.directory import StorageDirectory, create_temporary_directory
from distmc.storage.filesystem import Location
from distmc.tuning.search_space import load_space

if TYPE_CHECKING:
    from distmc.evaluation.comparison import Comparison
    from distmc.inference.recommender import Recommender
    from distmc.pipeline.run_directory import RunDirectory


@keep_freed_memory()
def train(
    ratings: Data,
    *,
    valid: Data | None = None,
    test: Data | None = None,
    config: str | Path | None = None,
    start_from: "Location | Recommender | None" = None,
    allow_code: bool = False,
    settings: Mapping[str, Any] | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    out: Location | None = None,
    shards: Location | None = None,
    workers: int | None = None,
    device: str = "auto",
    refit: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    **read_options: str | int | None,
) -> "Recommender":
    """Train and evaluate a model, resuming an interrupted run in `out` if there is one.

    Args:
        ratings: The ratings to split and train on.
        valid: Validation ratings. If given, `ratings` is not split.
        test: Test ratings.
        config: A preset name, a YAML file or the import path of a PyG module. Defaults to the
            config of `start_from`, or else to `mccl`.
        start_from: A run directory, model directory or `Recommender` to warm-start from.
        allow_code: Allow importing the custom module of `start_from`.
        settings: Config overrides by dotted name, such as `{"model.width": 32}`.
        epochs: The maximum number of epochs; overrides `training.epochs`.
        minutes: A limit on the training time, which the members of a blend share equally.
        seed: Overrides `seed`, which determines the split, the samples and the initial weights.
        out: The run directory. Defaults to a temporary directory, which is deleted.
        shards: The directory in which shards are stored and reused. Defaults to `out`/shards.
        workers: The number of workers; more than one trains under Ray. Defaults to one per GPU.
        device: `"auto"`, `"cpu"` or `"cuda"`.
        refit: After evaluation, retrain on all ratings.
        overwrite: Replace an existing run in `out`.
        quiet: Suppress progress output.
        **read_options: Column names and parsing options; see the module docstring.

    Returns:
        The trained model.

    Raises:
        DistmcError: If the data or config is invalid, the loss diverges, or `out` contains a
            finished run and `overwrite` is false.
    """
    warm_start = load_warm_start(start_from, trusted=allow_code or config is not None)
    shortcuts = {"training.epochs": epochs, "training.minutes": minutes, "seed": seed}
    resolved = resolve_config(config, settings, read_options, shortcuts, warm_start)
    if minutes:
        resolved = resolved.replace_training(minutes=minutes / len(resolved.members))
    from distmc.pipeline import train as pipeline
    from distmc.pipeline.prepare import Inputs

    with _open_run_directory(out, overwrite) as run, open_progress(quiet) as progress:
        inputs = Inputs(ratings, valid, test, warm_start)
        root = _get_shard_root(run.directory, shards)
        return pipeline.train(inputs, resolved, run, root, workers, device, refit, progress)


def tune(
    ratings: Data,
    *,
    valid: Data | None = None,
    test: Data | None = None,
    config: str | Path = DEFAULT_PRESET,
    settings: Mapping[str, Any] | None = None,
    space: str | Path | Mapping[str, Any] | None = None,
    trials: int | None = None,
    minutes: float | None = None,
    metric: str | None = None,
    search: str | None = None,
    prune: bool | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    out: Location | None = None,
    shards: Location | None = None,
    workers: int | None = None,
    device: str = "auto",
    gpu_share: float = 1,
    refit: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    **read_options: str | int | None,
) -> "Recommender":
    """Run a hyperparameter sweep. Arguments that are not listed here are as in `train`.

    Args:
        settings: Config overrides by dotted name, which are excluded from the search.
        space: A search space name, YAML file or mapping. Defaults to the model's search space.
        trials: The maximum number of trials. Defaults to 16, unless a grid or `minutes` limits it.
        minutes: The time budget. The first trial always finishes.
        metric: The validation metric to optimize. Defaults to `training.monitor`.
        search: `"random"`, `"grid"` or `"optuna"`. Overrides the search space's algorithm.
        prune: Whether ASHA stops poor trials early. Overrides the search space's value.
        workers: The number of workers per trial. Defaults to 1.
        gpu_share: The fraction of a GPU that a single-worker trial reserves.

    Returns:
        The best trial's model.

    Raises:
        DistmcError: If the search space is invalid, no trial completes, or as in `train`.
    """
    monitor = metric and metric.lower().removesuffix("-ranking").replace("ndcg@10", "ndcg")
    shortcuts = {"training.epochs": epochs, "seed": seed, "training.monitor": monitor}
    resolved = resolve_config(config, settings, read_options, shortcuts)
    options = {k: v for k, v in {"search": search, "prune": prune}.items() if v is not None}
    search_space = load_space(space, resolved, dict(flatten_mapping(settings or {})), **options)
    from distmc.pipeline import tune as pipeline
    from distmc.pipeline.prepare import Inputs

    worker_count = 1 if workers is None else workers
    budget = pipeline.SweepBudget(trials, minutes, worker_count, device, gpu_share)
    with _open_run_directory(out, overwrite) as run, open_progress(quiet) as progress:
        inputs, root = Inputs(ratings, valid, test), _get_shard_root(run.directory, shards)
        return pipeline.tune(inputs, resolved, search_space, budget, run, root, refit, progress)


def compare(
    *ratings: Data,
    configs: Sequence[str | Path],
    out: Location,
    seeds: int = 3,
    metric: str = "rmse",
    protocols: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    epochs: int | None = None,
    device: str = "auto",
    overwrite: bool = False,
    quiet: bool = False,
    **read_options: str | int | None,
) -> "Comparison":
    """Train every config on every dataset with each seed, and run significance tests.

    Arguments that are not listed here are as in `train`.

    Args:
        *ratings: The datasets.
        configs: Preset names, YAML files or import paths.
        out: The output directory. Its finished runs are reused, so repeating a call resumes it.
        seeds: The number of seeds, each of which has its own split.
        metric: The test metric that ranks the configs: `"rmse"`, `"mae"` or `"nmae"`.
        protocols: Evaluation protocol names, such as `"5-core"`. `settings` take precedence.

    Returns:
        The metrics of every run, and the results of the significance tests.

    Raises:
        DistmcError: If `ratings` or `configs` is empty, `configs` or `protocols` is a string,
            `metric` is unknown, or as in `train`.
    """
    from distmc.evaluation.comparison import METRICS

    if isinstance(configs, str) or isinstance(protocols, str):
        raise DistmcError("configs and protocols must be lists, not strings")
    if not ratings or not configs or metric not in METRICS:
        raise DistmcError(f"expected ratings, configs and a metric in: {', '.join(METRICS)}")
    settings = get_protocol_settings(protocols) | dict(flatten_mapping(settings or {}))
    shortcuts = {"training.epochs": epochs}
    resolved = [resolve_config(c, settings, read_options, shortcuts) for c in configs]
    datasets = dict(zip(make_labels(ratings), ratings, strict=True))
    named = dict(zip(make_labels(configs), resolved, strict=True))
    from distmc.pipeline.compare import ComparisonPipeline

    with open_progress(quiet) as progress:
        pipeline = ComparisonPipeline(datasets, named, seeds, StorageDirectory(out), progress)
        return pipeline.compare_configs(metric, device, overwrite)


def prepare(
    ratings: Data,
    *,
    out: Location,
    valid: Data | None = None,
    test: Data | None = None,
    config: str | Path | None = None,
    start_from: "Location | Recommender | None" = None,
    allow_code: bool = False,
    settings: Mapping[str, Any] | None = None,
    seed: int | None = None,
    shards: Location | None = None,
    quiet: bool = False,
    **read_options: str | int | None,
) -> str:
    """Read and split `ratings`, and write the shards for `train` or `SubgraphDataset`.

    The arguments are as in `train`.

    Returns:
        The directory of the shards.

    Raises:
        DistmcError: If the data or config is invalid.
    """
    warm_start = load_warm_start(start_from, trusted=allow_code or config is not None)
    resolved = resolve_config(config, settings, read_options, {"seed": seed}, warm_start)
    from distmc.pipeline import prepare as pipeline

    with open_progress(quiet) as progress:
        inputs = pipeline.Inputs(ratings, valid, test, warm_start)
        root = _get_shard_root(out, shards)
        return str(pipeline.prepare_and_store(inputs, resolved, root, progress)[0])


def load(run: Location, *, device: str = "auto", allow_code: bool = False) -> "Recommender":
    """Load a trained model. No code is executed unless `allow_code` is set.

    Args:
        run: A run directory, or a directory written by `Recommender.save`.
        device: `"auto"`, `"cpu"` or `"cuda"`.
        allow_code: Allow importing the module of a custom model.

    Returns:
        The model, on `device`.

    Raises:
        DistmcError: If the model is missing or corrupt, or is custom and `allow_code` is false.
    """
    from distmc.inference.recommender import Recommender
    from distmc.runtime.device import select_device

    return Recommender.load(run, select_device(device), allow_code)


@keep_freed_memory()
def predict(
    run: Location,
    pairs: Data,
    *,
    out: Location | None = None,
    history: Data | None = None,
    alone: bool = False,
    chances: bool = False,
    device: str = "auto",
    allow_code: bool = False,
    quiet: bool = False,
    **read_options: Any,
) -> Any:
    """Load the model in `run` and predict the rating of each pair.

    `run`, `device` and `allow_code` are as in `load`, `history` and `alone` as in
    `Recommender.with_history`, and `pairs` and `chances` as in `Recommender.predict`.

    Args:
        out: A .csv, .parquet, .jsonl or .xlsx file to stream the predictions to, or a directory
            for part files: one that exists, or a string that ends in a slash.
        quiet: Suppress progress output.

    Returns:
        The predictions, or None if `out` is given.

    Raises:
        DistmcError: If the model cannot be loaded, an input is invalid, or `out` is an input file.
    """
    if out is None:
        model = load(run, device=device, allow_code=allow_code)
        model = model.with_history(history, alone=alone, **read_options)
        return model.predict(pairs, chances=chances, **read_options)
    from distmc.pipeline.batch_inference import BatchInferenceJob

    job = BatchInferenceJob(run, out, history, alone, read_options, device, allow_code, quiet)
    return job.predict(pairs, chances)


@keep_freed_memory()
def recommend(
    run: Location,
    users: Data | None = None,
    *,
    out: Location | None = None,
    top: int = 10,
    history: Data | None = None,
    alone: bool = False,
    at: float | str | date | None = None,
    allow: Data | None = None,
    block: Data | None = None,
    candidates: int = CANDIDATE_COUNT,
    device: str = "auto",
    allow_code: bool = False,
    quiet: bool = False,
    **read_options: Any,
) -> Any:
    """Load the model in `run` and recommend the `top` unrated items for each user.

    `run`, `device` and `allow_code` are as in `load`, `history` and `alone` as in
    `Recommender.with_history`, and the other arguments as in `Recommender.recommend`.

    Args:
        out: A file or directory to stream the recommendations to, as in `predict`.
        quiet: Suppress progress output.

    Returns:
        The recommendations, or None if `out` is given.

    Raises:
        DistmcError: If the model cannot be loaded, an input is invalid, or `out` is an input file.
    """
    from distmc.inference.conversion import parse_timestamp

    time = parse_timestamp(at)
    if out is None:
        model = load(run, device=device, allow_code=allow_code)
        model = model.with_history(history, alone=alone, **read_options)
        return model.recommend(
            users, top, at=at, allow=allow, block=block, candidates=candidates, **read_options
        )
    from distmc.pipeline.batch_inference import BatchInferenceJob

    job = BatchInferenceJob(run, out, history, alone, read_options, device, allow_code, quiet)
    return job.recommend(users, top, time, (allow, block), candidates)


@keep_freed_memory()
def serve(
    run: Location,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    history: Data | None = None,
    alone: bool = False,
    device: str = "auto",
    allow_code: bool = False,
    quiet: bool = False,
    **read_options: Any,
) -> None:
    """Serve the model in `run` over HTTP until interrupted. Other arguments are as in `predict`.

    Args:
        host: The address to bind. A non-loopback address requires `token`.
        port: The port to bind; 0 selects a free one.
        token: The bearer token that clients must send.

    Raises:
        DistmcError: If the `serve` extra is not installed, the address cannot be bound, a required
            `token` is missing or too short, or the model cannot be loaded.
    """
    from distmc.server import create_listener

    if not all(map(find_spec, ("fastapi", "uvicorn"))):
        raise DistmcError("serve requires FastAPI: pip install 'distmc[serve]'")
    with create_listener(host, port, token) as listener, open_progress(quiet) as progress:
        from distmc.inference.request_reader import RequestReader
        from distmc.server import app

        model = load(run, device=device, allow_code=allow_code)
        with RequestReader(model.engine, read_options, progress) as requests:
            requests.add_history(history, alone)
        app.run_server(replace(model, engine=requests.engine), listener, token, progress)


def inspect(ratings: Data, **read_options: str | int | None) -> dict[str, Any]:
    """Read `ratings` and summarize them without training.

    Returns:
        The detected format and columns, and the counts, rating levels, degrees and time span.

    Raises:
        DistmcError: If `ratings` cannot be read.
    """
    from distmc.pipeline import inspect as pipeline

    return pipeline.inspect(ratings, load_read_options(read_options))


def report(run: Location) -> str:
    """Regenerate report.html in the directory of a run, sweep or comparison.

    Returns:
        The URI of the report.

    Raises:
        DistmcError: If `run` contains no results.
    """
    from distmc.pipeline.report import write_report

    return str(write_report(StorageDirectory(run)))


def doctor(*uris: Location) -> dict[str, Any]:
    """Diagnose the environment, and check that every cluster node can write to each of `uris`.

    Returns:
        The package versions, devices, thread counts, storage checks and cluster nodes. The key
        `faults` lists the problems that would make a run fail.
    """
    from distmc.pipeline import doctor as pipeline

    return pipeline.doctor(uris)


@contextmanager
def _open_run_directory(out: Location | None, overwrite: bool) -> Iterator["RunDirectory"]:
    from distmc.pipeline.run_directory import RunDirectory

    with create_temporary_directory() if out is None else nullcontext(out) as uri:
        yield RunDirectory(uri, overwrite, persistent=out is not None)


def _get_shard_root(out: Location | StorageDirectory, shards: Location | None) -> StorageDirectory:
    return StorageDirectory(out) / "shards" if shards is None else StorageDirectory(shards)
