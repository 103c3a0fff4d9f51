"""The trainable that runs one trial of a sweep in a Ray Tune actor."""

import os
import time
from dataclasses import dataclass, field
from typing import Any

import ray
import torch
from ray import tune

from distmc.config.loading import override_config
from distmc.distributed.asha import summarize_history
from distmc.distributed.event_queue import create_event_queue, create_stop_check
from distmc.distributed.ray_executor import format_error, get_cached_object
from distmc.distributed.ray_train import RayTrainLauncher
from distmc.distributed.resources import WorkerResources
from distmc.errors import DistmcError, DivergedError, ResourceError
from distmc.runtime.progress import Progress
from distmc.runtime.threads import set_thread_count
from distmc.training.job import Job
from distmc.training.loop import fit

SHUTDOWN_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class TrialContext:
    """State shared by all trials. Each actor deserializes it, and memory-maps the data, once."""

    job: Job  # each trial overrides its config
    workers: WorkerResources  # of one trial
    is_local: bool
    queue: Any = field(default_factory=create_event_queue)


def run_trial(arguments: dict[str, Any], refs: list[ray.ObjectRef]) -> dict[str, Any]:
    """Train with the `settings` in `arguments` until its `deadline`, reporting each epoch.

    `refs` holds the `TrialContext`. The result's `outcome` is completed, stopped (by request or
    deadline), failed (diverged), halted (`ResourceError`) or crashed (any other exception).
    Tune ends a pruned trial by raising `SystemExit` from `tune.report`.
    """
    # Tune's default of 2 s is too short for a pruned trial to stop its workers or end an upload.
    os.environ["TUNE_FUNCTION_THREAD_TIMEOUT_S"] = str(SHUTDOWN_TIMEOUT_SECONDS)
    context: TrialContext = get_cached_object(refs[0])
    is_stop_requested, deadline = create_stop_check(context.queue), arguments["deadline"]

    def should_stop() -> bool:
        return is_stop_requested() or time.time() > deadline

    if should_stop():
        return {"outcome": "stopped"}
    workers, reporter = context.workers, _TuneReporter(context.job.config.training.monitor)
    try:
        job = context.job.with_config(override_config(context.job.config, arguments["settings"]))
        if workers.worker_count > 1:
            launcher = RayTrainLauncher(workers, context.is_local, elastic=False)
            launcher.fit(job, reporter, should_stop)
        else:
            set_thread_count(workers.cpu_count)
            fit(job, torch.device("cuda" if workers.gpu else "cpu"), reporter, should_stop)
        state = job.load_result()
    except ResourceError as error:
        return {"outcome": "halted", "note": str(error)}
    except Exception as error:
        outcome = "failed" if isinstance(error, DivergedError) else "crashed"
        note = str(error) if isinstance(error, DistmcError) else format_error(error)
        return {"outcome": outcome, "note": note}
    if state is None:
        return {"outcome": "stopped"}
    return {"history": state.history, "best_epoch": state.best_epoch, "outcome": "completed"}


@dataclass
class _TuneReporter(Progress):
    metric: str

    def report_epoch(self, history: list[dict[str, float]], best_epoch: int) -> None:
        result = {"history": list(history), "best_epoch": best_epoch}
        tune.report(result | summarize_history(history, self.metric))
