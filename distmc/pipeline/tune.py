"""`distmc tune`: prepares the data once, runs the trials, and evaluates and saves the best one."""

import os
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from distmc.config import Config
from distmc.config.loading import override_config
from distmc.distributed.cluster import connect
from distmc.errors import DistmcError
from distmc.inference.recommender import Recommender
from distmc.pipeline import train
from distmc.pipeline.launcher import validate_workers
from distmc.pipeline.prepare import Inputs, prepare_dataset
from distmc.pipeline.report import REPORT_FILE
from distmc.pipeline.run_directory import (
    ARTIFACT_TYPE,
    BEST_CONFIG_FILE,
    PLAN_FILE,
    TENSORBOARD_DIR,
    RunDirectory,
)
from distmc.pipeline.sweep_writer import SweepWriter
from distmc.runtime.progress import Progress
from distmc.runtime.signals import InterruptHandler
from distmc.storage.directory import StorageDirectory
from distmc.training.budget import scale_to_workers
from distmc.training.job import Job
from distmc.tuning.search import validate_search_space
from distmc.tuning.search_space import SearchSpace
from distmc.tuning.sweep_state import SweepState


@dataclass(frozen=True)
class SweepBudget:
    """The limits of a sweep, and the resources of each of its trials."""

    max_trials: int | None
    minutes: float | None
    worker_count: int
    device: str
    gpu_share: float

    def __post_init__(self) -> None:
        for name, limit in (("--trials", self.max_trials), ("--minutes", self.minutes)):
            if limit is not None and not 0 < limit < float("inf"):
                raise DistmcError(f"{name} {limit}: must be a finite number above 0")
        if not 0.01 <= self.gpu_share <= 1 or (self.gpu_share < 1 and self.worker_count > 1):
            message = "must be between 0.01 and 1, and must be 1 if --workers is above 1"
            raise DistmcError(f"--gpu-share {self.gpu_share}: {message}")


def tune(
    inputs: Inputs,
    requested: Config,
    space: SearchSpace,
    budget: SweepBudget,
    run: RunDirectory,
    shards: StorageDirectory,
    refit: bool,
    progress: Progress,
) -> Recommender:
    """Start or resume the sweep in `run`, and return the best trial's model. See `distmc.tune`."""
    if not requested.model.uses_gradients:
        budget = replace(budget, worker_count=1, device="cpu")
    worker_count, device = budget.worker_count, budget.device
    validate_search_space(space, requested)
    validate_workers(worker_count, device)
    with InterruptHandler() as handler, connect(dashboard=True) as is_local:
        from distmc.distributed import ray_train, ray_tune, searcher, trial  # these import Ray

        resources = ray_train.resolve_resources(worker_count, device, budget.gpu_share)
        launcher = ray_train.RayTrainLauncher(resources._replace(gpu=bool(resources.gpu)), is_local)
        data = train.prepare_training_data(launcher, inputs, requested, shards, progress)
        identity = _get_sweep_identity(space, worker_count, run)
        # Every trial has one cycle, so that ASHA compares equal epochs.
        single_cycle = data.with_config(requested.replace_training(min_passes=0))
        scaled = scale_to_workers(single_cycle, worker_count)
        with run.open_run(requested, data.ratings.key, scaled, identity) as base:
            launcher.require_shared_directory(run.checkpoints, PLAN_FILE, "--out")
            executor = launcher.create_executor(requested.recovery, progress)
            data.store_shards(progress, executor, all_shards=True)
            fallback_errors = train.sum_fallback_errors(data, train.build_context(data))
            job = Job(data, run.checkpoints, None, fallback_errors)
            state = _load_or_create_state(run, requested, progress)
            sweep = searcher.Sweep(space, base, state, budget.max_trials, budget.minutes)
            context = trial.TrialContext(job.with_config(base), resources, is_local)
            _log_dashboards(run.live_directory, ray_tune.get_dashboard_url(), progress)

            @cache
            def get_key(number: int) -> str:
                config = override_config(base, state.trials[number].settings)
                return job.with_config(config).checkpoint_store.key

            with handler.defer_signals(), SweepWriter(state, run, get_key, progress) as writer:

                def should_stop() -> bool:
                    return handler.is_requested() or writer.has_failed()

                ray_tune.run_sweep(sweep, context, should_stop, progress)

            if (best_trial := state.best_trial) is None:
                raise DistmcError(f"no trial was completed; trial 0 failed: {state.trials[0].note}")
            config = override_config(base, best_trial.settings)
            pipeline = train.TrainingPipeline(run, launcher, handler, progress)
            load_unsplit = partial(prepare_dataset, inputs, config, shards, progress, split=False)
            best_data = data.with_config(config)
            result = pipeline.fit_and_evaluate(best_data, load_unsplit if refit else None, device)
            result.model.metrics["sweep"] = state.summarize_result(best_trial)

            def write_sweep_files(directory: StorageDirectory) -> None:
                writer.write_final_files(directory)
                directory.write_bytes(BEST_CONFIG_FILE, config.to_yaml().encode())

            run.write_result(result, write_sweep_files)
    return result.model


def _get_sweep_identity(space: SearchSpace, worker_count: int, run: RunDirectory) -> dict[str, Any]:
    """Return the values that must match for a sweep to resume. They are stored in plan.json.

    `grace` may change, since the rungs are rebuilt from the stored epochs. Version 0.1.0 stored it,
    so a stored value is repeated.
    """
    values = space.model_dump(mode="json", exclude={"grace"})
    plan = run.checkpoints.read_manifest(ARTIFACT_TYPE, PLAN_FILE)
    if plan and (grace := plan["identity"].get("the space's grace")):
        values["grace"] = grace
    return {f"the space's {name}": v for name, v in values.items()} | {"--workers": worker_count}


def _load_or_create_state(run: RunDirectory, config: Config, progress: Progress) -> SweepState:
    if (state := SweepState.load(run.checkpoints)) is None:
        return SweepState(config.model.name, config.training.monitor, config.training.epochs)
    progress.log_message(f"Resuming the sweep: {state.format_summary()}")
    return state


def _log_dashboards(directory: StorageDirectory, ray_url: str | None, progress: Progress) -> None:
    if ray_url:
        token_path = os.environ.get("RAY_AUTH_TOKEN_PATH")
        suffix = f" (its token is in {token_path})" if token_path else ""
        progress.log_message(f"Ray dashboard: {ray_url}{suffix}")
    progress.log_message(f"Report: {directory / REPORT_FILE}")
    progress.log_message(f"Curves: tensorboard --logdir {directory / TENSORBOARD_DIR}")
