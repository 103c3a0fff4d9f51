"""`distmc train`: prepares the data, then fits, evaluates and saves a model."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distmc.config import Config
from distmc.config.loading import override_config
from distmc.data.vocabulary import Vocabulary
from distmc.dataset.prepared import PreparedDataset
from distmc.distributed.cluster import has_cluster
from distmc.errors import DistmcError
from distmc.graph.assembly import extend_graph
from distmc.inference.artifact import ModelArtifact
from distmc.inference.conversion import DataOrigin
from distmc.inference.recommender import Recommender
from distmc.models.blend import BLEND_WEIGHTS, fit_blend_weights
from distmc.models.context import InferenceContext
from distmc.models.scorer import BiasScorer
from distmc.pipeline.dataset_predictor import DatasetPredictor
from distmc.pipeline.evaluate import evaluate_model
from distmc.pipeline.launcher import InProcessLauncher, Launcher, open_launcher
from distmc.pipeline.prepare import Inputs, prepare_dataset
from distmc.pipeline.run_directory import PLAN_FILE, RunDirectory, RunResult
from distmc.pipeline.warm_start import WarmStart
from distmc.runtime.arrow import get_column, to_record_batch
from distmc.runtime.device import select_device
from distmc.runtime.progress import Progress
from distmc.runtime.signals import InterruptHandler
from distmc.storage.directory import MANIFEST, StorageDirectory
from distmc.training.budget import scale_to_workers
from distmc.training.checkpoint import Checkpoint
from distmc.training.history import History
from distmc.training.job import Job

Checkpoints = dict[str, Checkpoint]  # the final checkpoint of each member, by name


def train(
    inputs: Inputs,
    requested: Config,
    run: RunDirectory,
    shards: StorageDirectory,
    worker_count: int | None,
    device: str,
    refit: bool,
    progress: Progress,
) -> Recommender:
    """Start or resume the run in `run`, and return its model.

    `requested` is the config before scaling to `worker_count`. The other arguments and the
    exceptions are as in `distmc.train`.
    """
    parallel = any(member.model.uses_gradients for member in requested.members.values())
    with InterruptHandler() as handler, open_launcher(worker_count, device, parallel) as launcher:
        data = prepare_training_data(launcher, inputs, requested, shards, progress)
        scaled = scale_to_workers(data, launcher.worker_count)
        with run.open_run(requested, data.ratings.key, scaled) as config:
            launcher.require_shared_directory(run.checkpoints, PLAN_FILE, "--out")
            pipeline = TrainingPipeline(run, launcher, handler, progress, inputs.warm_start)
            load_unsplit = partial(prepare_dataset, inputs, config, shards, progress, split=False)
            data = data.with_config(config)
            result = pipeline.fit_and_evaluate(data, load_unsplit if refit else None, device)
            run.write_result(result)
    return result.model


def prepare_training_data(
    launcher: Launcher, inputs: Inputs, config: Config, shards: StorageDirectory, progress: Progress
) -> PreparedDataset:
    """Prepare `inputs` under `shards`, and return the dataset.

    Raises `DistmcError` if no validation pair has a known user and item, or if the workers of
    `launcher` cannot read `shards`.
    """
    data = prepare_dataset(inputs, config, shards, progress)
    if not len(data.get_pairs("valid")):
        raise DistmcError(
            "no validation rating has both a user and an item with training ratings, so validation "
            "cannot evaluate the model; check that the ids have the same format in both splits"
        )
    launcher.require_shared_directory(data.ratings.directory, MANIFEST, "--out and --shards")
    return data


@dataclass(frozen=True)
class TrainingPipeline:
    """The stages that `train`, `tune` and `compare` share once the data is prepared."""

    run: RunDirectory
    launcher: Launcher
    interrupt_handler: InterruptHandler
    progress: Progress
    warm_start: WarmStart | None = None

    def fit_and_evaluate(
        self, data: PreparedDataset, load_unsplit: Callable[[], PreparedDataset] | None, device: str
    ) -> RunResult:
        """Fit each of `data.config.members` that has no final checkpoint, and evaluate the model.

        If `load_unsplit` is provided, the model is then fitted again on the data that it returns.
        """
        config = data.config
        # On a cluster, the driver may have no GPU even though the workers do.
        local_device = select_device("cpu" if device == "cpu" else "auto")
        context, history, fitted = build_context(data), History(self.run.live_directory), {}
        for name, member in config.members.items():
            label = name if config.is_blend else None
            history, member_data = history._replace(member=label), data.with_config(member)
            errors = sum_fallback_errors(member_data, context)
            job = Job(member_data, self.run.checkpoints, history, errors)
            fitted[name] = self._fit_member(label, job, local_device)
            history = history.add_records(fitted[name].history)
        # An in-process run is not connected to the cluster, or is itself a task that holds a slot.
        is_distributed = has_cluster() and not isinstance(self.launcher, InProcessLauncher)
        create_predictor = partial(
            DatasetPredictor, data, context, device, is_distributed, self.progress
        )
        blend_weights = _fit_blend(fitted, data, create_predictor) if config.is_blend else None
        weights = _merge_weights(fitted, blend_weights)
        metrics = _summarize_selection(fitted, blend_weights)
        unknown_fractions = data.ratings.compute_unknown_fractions()
        metrics["data"] = {"sources": data.ratings.columns, "unknown": unknown_fractions}
        # The artifact references `metrics`, which is updated in place after the evaluation.
        artifact = _build_artifact(weights, context, data, metrics)
        self.run.save_unevaluated_model(artifact)
        evaluation, details = evaluate_model(create_predictor(config, weights))
        metrics |= evaluation
        if load_unsplit is not None:
            self.progress.log_message("Refitting on all ratings, up to the best epoch")
            data = load_unsplit()
            context, refitted = build_context(data), {}
            for name, member in config.members.items():
                label = name if config.is_blend else None
                member_data = data.with_config(_build_refit_config(member, fitted[name]))
                job = Job(member_data, self.run.checkpoints, None)
                refitted[name] = self._fit_member(label, job, local_device)
            weights = _merge_weights(refitted, blend_weights)
            artifact = _build_artifact(weights, context, data, metrics)
        return RunResult(Recommender.from_artifact(artifact, local_device), history, details)

    def _fit_member(self, member: str | None, job: Job, local_device: torch.device) -> Checkpoint:
        """Run `job` unless it has a final checkpoint, and return that checkpoint."""
        data, launcher, progress = job.data, self.launcher, self.progress
        if self.warm_start:
            weights = self.warm_start.get_initial_weights(member, data.ratings)
            job = replace(job, initial_weights=weights)
        if (checkpoint := job.load_result()) is not None:
            return checkpoint
        if not data.config.model.uses_gradients:
            device = local_device if data.config.gpu.fast_path else torch.device("cpu")
            launcher = InProcessLauncher(device)
        with ExitStack() as stack:
            if launcher.samples_during_training:
                job = replace(job, data=stack.enter_context(data.store_during_training(progress)))
            else:
                executor = launcher.create_executor(data.config.recovery, progress)
                data.store_shards(progress, executor)
            with self.interrupt_handler.defer_signals():
                launcher.fit(job, progress, self.interrupt_handler.is_requested)
        if (checkpoint := job.load_result()) is None:
            raise DistmcError(f"{job.checkpoints} has no final checkpoint; repeat the command")
        return checkpoint


def _build_refit_config(config: Config, checkpoint: Checkpoint) -> Config:
    """Return `config` with the epoch count and the penalty that `checkpoint` selected.

    A refit has no validation split to select them with.
    """
    if "penalty" in (record := checkpoint.history[0]):
        config = override_config(config, {"model.penalties": [record["penalty"]]})
    return config.replace_training(epochs=checkpoint.best_epoch, min_passes=0)


def build_context(data: PreparedDataset) -> InferenceContext:
    """Return an inference context with the training graph of `data` and biases fitted to it."""
    return InferenceContext.from_graph(data.graph, data.ratings.scale, data.graph.extent)


def sum_fallback_errors(data: PreparedDataset, context: InferenceContext) -> tuple[float, ...]:
    """Return the bias model's `sum_errors` on the validation pairs that have an unknown id."""
    if data.config.model.probabilistic:
        return (0.0, 0.0, 0.0)
    unknown = data.get_pairs("valid", known=False)
    predictions = BiasScorer(context).predict(to_record_batch(unknown))
    return tuple(predictions.compute_error_sums(unknown).tolist())


def _fit_blend(
    fitted: Checkpoints, data: PreparedDataset, create_predictor: Callable[..., DatasetPredictor]
) -> list[float]:
    """Return the member weights that minimize the blend's error on the validation split."""
    valid = to_record_batch(data.ratings.get_table("valid"))
    predictions = [
        create_predictor(member, fitted[name].best).predict(valid).prediction
        for name, member in data.config.members.items()
    ]
    return fit_blend_weights(np.stack(predictions, axis=1), get_column(valid, "rating")).tolist()


def _merge_weights(fitted: Checkpoints, blend_weights: list[float] | None) -> dict[str, Tensor]:
    if blend_weights is None:
        return next(iter(fitted.values())).best
    weights = {f"{name}/{k}": v for name, state in fitted.items() for k, v in state.best.items()}
    return weights | {BLEND_WEIGHTS: torch.tensor(blend_weights)}


def _summarize_selection(fitted: Checkpoints, blend_weights: list[float] | None) -> dict[str, Any]:
    """Return the best epochs and the blend weights, for metrics.json."""
    if blend_weights is None:
        return {"best_epoch": next(iter(fitted.values())).best_epoch}
    members = {
        name: {"weight": weight, "best_epoch": state.best_epoch}
        | {"valid_rmse": state.history[state.best_epoch - 1]["valid_rmse"]}
        for (name, state), weight in zip(fitted.items(), blend_weights, strict=True)
    }
    return {"members": members}


def _build_artifact(
    weights: dict[str, Tensor], context: InferenceContext, data: PreparedDataset, metrics: dict
) -> ModelArtifact:
    """Build the model's artifact from `weights` and the ratings of `data`.

    Unlike `context.graph`, the artifact's graph includes the ratings that distmc held out.
    """
    ratings, extent = data.ratings, context.training_extent
    users = Vocabulary(ratings.get_ids("user"), (0, ratings.users))
    items = Vocabulary(ratings.get_ids("item"), (0, ratings.items))
    empty = ratings.get_rows("train").slice(0, 1).schema.empty_table()
    rows = pa.concat_tables([*map(ratings.get_table, ratings.held_out)] or [empty])
    if ratings.held_out:
        graph = extend_graph(context.graph, rows, (len(users), len(items)), ratings.scale)
        context = InferenceContext.from_graph(graph, ratings.scale, extent)
    context = replace(context, held_out=rows.select(["user", "item"]))
    arrays = {name: tensor.contiguous().numpy() for name, tensor in weights.items()}
    columns = ratings.columns.get("train", {}).get("columns", {})
    origin = DataOrigin(**ratings.origin, columns=columns)
    return ModelArtifact(data.config, arrays, context, users, items, origin, metrics)
