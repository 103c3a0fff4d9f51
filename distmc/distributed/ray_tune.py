"""Runs a sweep under Ray Tune. Only `SweepState` is persisted, as Tune's own files are pickles."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import ray
from ray import tune
from ray._private import worker

from distmc.distributed import nodes
from distmc.distributed.asha import ResumableScheduler
from distmc.distributed.searcher import Sweep
from distmc.distributed.startup import override_environment
from distmc.distributed.trial import TrialContext, run_trial
from distmc.errors import ResourceError
from distmc.runtime.progress import Progress
from distmc.storage.directory import create_temporary_directory
from distmc.tuning.sweep_state import Status, Trial

MIN_IDLE_TIMEOUT_SECONDS = 120  # for an actor to start on a busy host
_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1000000",
    "RAY_AIR_NEW_OUTPUT": "0",
}


def get_dashboard_url() -> str | None:
    return f"http://{address}" if (address := worker.get_dashboard_url()) else None


def run_sweep(
    sweep: Sweep, context: TrialContext, should_stop: Callable[[], bool], progress: Progress
) -> None:
    """Run trials until the sweep finishes or `should_stop` returns true.

    Raises `ResourceError` on a failure that would affect every trial.
    """
    workers, recovery = context.workers, context.job.config.recovery
    nodes.wait_for_resources(workers, recovery.wait_seconds, progress, should_stop)
    if should_stop():
        return
    # Tune queues single-worker trials. Excess multi-worker trials would start and then time out.
    is_single = workers.worker_count == 1
    can_wait = is_single or nodes.can_scale_up(workers)
    capacity = nodes.get_max_resources() if can_wait else nodes.get_free_resources(delay_seconds=1)
    slot_count = workers.count_slots(capacity)
    concurrency = int(max(1, min(slot_count // workers.worker_count, sweep.max_trials)))
    all_workers = workers._replace(worker_count=concurrency * workers.worker_count)
    workers = workers._replace(cpu_count=nodes.allocate_cpus(all_workers).cpu_count)
    # A trial that only launches workers must reserve no CPU, or the trials could deadlock.
    bundle = workers.bundle if is_single else {"CPU": 0.0, "memory": 1 << 20}
    per_trial = f"{workers.format_bundle()} each" if is_single else workers
    progress.log_message(f"Running trials {concurrency} at a time, on {per_trial}")
    context = replace(context, workers=workers)
    controller = _SweepController(sweep, context, should_stop, progress)
    scheduler = ResumableScheduler(sweep.space, sweep.state) if sweep.space.prune else None
    trainable = tune.with_parameters(run_trial, refs=[ray.put(context)])
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # `SweepState` records trial errors
    environment = _TUNE_ENVIRONMENT | {"TUNE_MAX_PENDING_TRIALS_PG": str(concurrency)}
    with create_temporary_directory() as directory, override_environment(environment):
        tune.Tuner(
            tune.with_resources(trainable, tune.PlacementGroupFactory([bundle])),
            tune_config=tune.TuneConfig(
                search_alg=sweep,
                scheduler=scheduler,
                num_samples=-1,
                max_concurrent_trials=None if is_single else concurrency,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                storage_path=str(directory),
                verbose=0,
                stop=controller,
                failure_config=tune.FailureConfig(max_failures=recovery.retries),
                callbacks=[controller],
            ),
        ).fit()
    if controller.fatal_error:
        raise ResourceError(controller.fatal_error)
    for trial in sweep.state.trials:
        controller.record_stop(trial)


class _SweepController(tune.Callback, tune.Stopper):
    """Records Tune's events in `SweepState`, and ends the experiment when the sweep must stop."""

    def __init__(
        self, sweep: Sweep, context: TrialContext, stop_fn: Callable[[], bool], progress: Progress
    ) -> None:
        self._sweep, self._context, self._progress = sweep, context, progress
        self._should_stop, self._last_busy, self._is_done = stop_fn, time.monotonic(), False
        self.fatal_error = ""  # the message of an error that would affect every trial

    def __getstate__(self) -> dict:
        return {}  # Tune pickles this object, but its snapshots are never restored

    def on_trial_start(self, iteration: int, trials: list, trial: Any, **_: Any) -> None:
        self._get_record(trial).status = "running"

    def on_trial_result(
        self, iteration: int, trials: list, trial: Any, result: dict, **_: Any
    ) -> None:
        """Record a report of `run_trial`. Tune sets `done` if the scheduler stops the trial."""
        record, outcome = self._get_record(trial), result.get("outcome")
        if len(result.get("history", ())) >= max(len(record.history), 1):
            record.history, record.best_epoch = result["history"], result["best_epoch"]
        if outcome == "halted":
            self.fatal_error = result["note"]
        elif outcome == "stopped":
            self.record_stop(record)
        elif outcome or result["done"]:
            self._finish_trial(record, outcome or "pruned", result.get("note", ""))

    def on_trial_error(self, iteration: int, trials: list, trial: Any, **_: Any) -> None:
        note = "the trial's process died on every retry"
        self._finish_trial(self._get_record(trial), "crashed", note)

    def on_step_end(self, iteration: int, trials: list, **_: Any) -> None:
        """Forward stop requests, and time out if no trial is running.

        Tune itself would wait for resources indefinitely.
        """
        self._sweep.update_elapsed_time()
        is_busy = any(trial.status == trial.RUNNING for trial in trials)
        self._last_busy = time.monotonic() if is_busy else self._last_busy
        idle = time.monotonic() - self._last_busy
        if idle > max(self._context.job.config.recovery.wait_seconds, MIN_IDLE_TIMEOUT_SECONDS):
            self.fatal_error = f"no trial scheduled in {idle:.0f} s; rerun the command to resume"
        if not self._sweep.is_stopping and (self.fatal_error or self._should_stop()):
            self._sweep.is_stopping = True
            self._context.queue.request_stop.remote()
        self._is_done = not is_busy and (self._sweep.is_stopping or self._sweep.is_past_deadline())

    def __call__(self, trial_id: str, result: dict) -> bool:
        """Stop a trial at its final report."""
        return "outcome" in result

    def stop_all(self) -> bool:
        return self._is_done

    def record_stop(self, trial: Trial) -> None:
        """Requeue an unfinished `trial` if it has no epochs, or else prune it at the deadline."""
        if not (trial.is_finished or trial.history):
            trial.status = "waiting"
        elif not (trial.is_finished or self._sweep.is_stopping):
            self._finish_trial(trial, "pruned", "out of time")

    def _get_record(self, tune_trial: Any) -> Trial:
        return self._sweep.state.trials[tune_trial.config["number"]]

    def _finish_trial(self, trial: Trial, outcome: Status | Literal["crashed"], note: str) -> None:
        trial.note, trial.crashed = note, outcome == "crashed"
        trial.status = "failed" if outcome == "crashed" else outcome
        self._progress.log_message(self._sweep.state.format_trial(trial))
