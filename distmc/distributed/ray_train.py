"""Runs the training loop under Ray Train, and restarts it when a worker is lost.

Ray Train's retries are disabled: they would also retry a NaN loss or a full disk, and would wait
indefinitely for a lost node. Each attempt is a new Ray Train run that resumes from distmc's
checkpoints, which are not reported to Ray Train: it accepts only those in its own run directory,
which every node would have to share.
"""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import ray
import ray.train.torch
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

from distmc.config import RecoverySettings
from distmc.dataset.batch_sampler import STREAM_COUNT
from distmc.distributed import event_queue, nodes
from distmc.distributed.ray_executor import RayExecutor, format_error
from distmc.distributed.rendezvous import RendezvousConfig
from distmc.distributed.resources import WorkerResources, sum_resource
from distmc.distributed.startup import override_environment
from distmc.errors import DistmcError
from distmc.runtime.device import should_use_gpu
from distmc.runtime.executor import Executor, map_parallel
from distmc.runtime.progress import Progress
from distmc.runtime.threads import set_thread_count
from distmc.storage.directory import create_temporary_directory
from distmc.training.job import Job
from distmc.training.loop import fit

# Ray Train collects one report per health check, so a longer interval would delay short epochs.
ENV_DEFAULTS = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5", "RAY_TRAIN_ENABLE_PRINT_PATCH": "0"}


def resolve_resources(workers: int | None, device: str, gpu_share: float = 1) -> WorkerResources:
    """Return the resources of `workers` workers, by default one per live GPU slot.

    Raises `DistmcError` if they exceed the cluster's maximum capacity.
    """
    gpu = gpu_share * should_use_gpu(device, sum_resource(nodes.get_max_resources(), "GPU"))
    slot_count = WorkerResources(1, gpu).count_slots(nodes.get_live_resources()) if gpu else 0
    requested = WorkerResources(workers or min(max(slot_count, 1), STREAM_COUNT), gpu)
    requested.require_capacity(nodes.get_max_resources())
    return requested


class RayTrainLauncher:
    """Runs jobs on the connected cluster. `is_local` means that distmc started it.

    If `elastic`, workers take all available CPUs, and a restart may use fewer workers.
    """

    samples_during_training = False  # all shards are sampled first, across the cluster
    require_shared_directory = staticmethod(nodes.require_shared_directory)

    def __init__(self, requested: WorkerResources, is_local: bool, elastic: bool = True) -> None:
        self._requested, self._is_local, self._elastic = requested, is_local, elastic
        self.worker_count = requested.worker_count

    def create_executor(self, recovery: RecoverySettings, progress: Progress) -> Executor:
        return map_parallel if self._is_local else RayExecutor(recovery, progress)

    def fit(self, job: Job, progress: Progress, should_stop: Callable[[], bool]) -> None:
        """Train `job`, allowing `recovery.retries` restarts since the last new checkpoint."""
        recovery, failure_count, allow_fewer = job.config.recovery, 0, False
        while not should_stop():
            workers = nodes.wait_for_resources(
                self._requested, recovery.wait_seconds, progress, should_stop, allow_fewer
            )
            workers = nodes.allocate_cpus(workers) if self._elastic else workers
            allow_fewer = self._elastic
            progress.log_message(f"Training {job.config.model.name} on {workers}")
            files = job.checkpoint_store.list_files()
            try:
                if self._run_attempt(job, workers, progress, should_stop):
                    return
            except (TrainingFailedError, ray.exceptions.RayActorError) as failure:
                cause = _find_root_cause(failure)
                if isinstance(cause, DistmcError | OSError):
                    raise cause from None
                if should_stop():  # the signal may have reached the workers too
                    return
                has_progressed = job.checkpoint_store.list_files() != files
                failure_count = 1 if has_progressed else failure_count + 1
                if failure_count > recovery.retries:
                    raise DistmcError(
                        f"the workers failed after {recovery.retries} retries (recovery.retries): "
                        f"{format_error(cause)}. Rerun the command to resume"
                    ) from failure
                progress.log_message(f"Restarting the workers: {format_error(cause)}")

    def _run_attempt(
        self, job: Job, workers: WorkerResources, progress: Progress, stop_fn: Callable[[], bool]
    ) -> bool:
        """Run Ray Train once, and return whether training finished.

        Stops early if `stop_fn` returns true, or if a slot for a lost worker becomes free.
        """
        queue, has_started, stopping = event_queue.create_event_queue(), False, False
        defaults = ENV_DEFAULTS | {"RAY_TRAIN_ENABLE_STATE_TRACKING": str(int(not self._is_local))}
        environment = {name: os.environ.get(name, value) for name, value in defaults.items()}
        with create_temporary_directory() as directory, override_environment(environment):
            future = _run_in_thread(self._create_trainer(job, workers, queue, directory).fit)
            try:
                while True:
                    is_done = wait([future], event_queue.UPDATE_INTERVAL_SECONDS).done
                    for method, arguments in ray.get(queue.drain_events.remote()):
                        getattr(progress, method)(*arguments)
                        has_started = True
                    if is_done:
                        future.result()
                        return not stopping
                    if stop_fn() or (has_started and self._can_add_workers(workers)):
                        stopping = True
                        queue.request_stop.remote()
                        if not has_started:  # no state to checkpoint yet
                            return False
            except SystemExit:  # the trial was pruned; release its slots for the next one
                queue.request_stop.remote()
                wait([future])
                raise

    def _can_add_workers(self, workers: WorkerResources) -> bool:
        is_reduced = workers.worker_count < self.worker_count
        return is_reduced and self._requested.count_slots(nodes.get_free_resources()) > 0

    def _create_trainer(
        self, job: Job, workers: WorkerResources, queue: Any, directory: Path
    ) -> TorchTrainer:
        rendezvous: Any = RendezvousConfig(str(directory / "store") if self._is_local else None)
        trainer = _Trainer(
            # The controller would unpickle a `train_loop_config`, and import torch to do so.
            lambda: _run_worker(job, queue, workers.cpu_count),
            torch_config=rendezvous,
            scaling_config=ScalingConfig(
                num_workers=workers.worker_count,
                use_gpu=bool(workers.gpu),
                resources_per_worker=workers.bundle,
            ),
            run_config=RunConfig(
                name=f"distmc-{job.config.model.name}-{job.data.key}",
                storage_path=str(directory),
                failure_config=FailureConfig(  # type: ignore[call-arg]
                    controller_failure_limit=0, max_preemption_failures=0
                ),
            ),
        )
        # The cleaner queries the dashboard, which a local cluster runs only during a sweep.
        if self._is_local and self._elastic:
            trainer.unused_callbacks += (PlacementGroupCleanerCallback,)
        return trainer


class _Trainer(TorchTrainer):
    """Omits `unused_callbacks`, each of which starts an actor that slowly imports Ray Data."""

    unused_callbacks: tuple[type, ...] = (DatasetsCallback,)

    def _create_default_callbacks(self) -> list[Any]:
        callbacks = super()._create_default_callbacks()  # type: ignore[misc]
        return [c for c in callbacks if not isinstance(c, self.unused_callbacks)]


def _run_in_thread(function: Callable[[], Any]) -> Future:
    """Call `function` in a daemon thread, which does not block process exit.

    Outside the main thread, Ray Train installs no signal handlers.
    """
    future: Future = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return future


def _find_root_cause(failure: Exception) -> Exception:
    """Return the exception that caused `failure`, preferring a `DistmcError` or `OSError`.

    An error on one rank makes the other ranks fail too.
    """
    errors = [*getattr(failure, "worker_failures", {}).values()]
    wrapper = getattr(failure, "controller_failure", failure)  # a RayTaskError if `on_start` fails
    errors.append(getattr(wrapper, "cause", None) or wrapper)
    return next((error for error in errors if isinstance(error, DistmcError | OSError)), errors[0])


def _run_worker(job: Job, queue: Any, cpu_count: int) -> None:
    progress, device = event_queue.RemoteProgress(queue), ray.train.torch.get_device()
    logging.getLogger("distmc").addHandler(progress)
    set_thread_count(cpu_count)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    fit(job, device, progress, event_queue.create_stop_check(queue), ray.train.report)
