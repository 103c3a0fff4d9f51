"""Launches the training loop, in this process or under Ray Train, and models' Ray tasks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import cpu_count
from typing import Protocol

import torch

from distmc.config import RecoverySettings
from distmc.dataset.batch_sampler import STREAM_COUNT
from distmc.distributed.cluster import connect, has_cluster, is_connected
from distmc.distributed.resources import WorkerResources, sum_resource
from distmc.errors import DistmcError
from distmc.runtime.device import select_device, should_use_gpu
from distmc.runtime.executor import Executor, map_parallel
from distmc.runtime.progress import Progress
from distmc.storage.directory import StorageDirectory
from distmc.training.job import Job
from distmc.training.loop import fit


class Launcher(Protocol):
    worker_count: int

    @property
    def samples_during_training(self) -> bool:
        """Whether shards are sampled concurrently with training, on idle CPU cores."""

    def require_shared_directory(self, directory: StorageDirectory, name: str, option: str) -> None:
        """Raise `DistmcError`, naming `option`, unless all workers see `name` in `directory`."""

    def create_executor(self, recovery: RecoverySettings, progress: Progress) -> Executor:
        """Return the executor that builds shards."""

    def fit(self, job: Job, progress: Progress, should_stop: Callable[[], bool]) -> None: ...


class InProcessLauncher:
    worker_count = 1

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @property
    def samples_during_training(self) -> bool:
        return self._device.type == "cuda"

    def require_shared_directory(self, directory: StorageDirectory, name: str, option: str) -> None:
        pass

    def create_executor(self, recovery: RecoverySettings, progress: Progress) -> Executor:
        return map_parallel

    def fit(self, job: Job, progress: Progress, should_stop: Callable[[], bool]) -> None:
        is_gpu = self._device.type == "cuda"
        label = torch.cuda.get_device_name() if is_gpu else f"{torch.get_num_threads()} CPU threads"
        progress.log_message(f"Training {job.config.model.name} on {label}")
        fit(job, self._device, progress, should_stop)


def create_cluster_executor(
    recovery: RecoverySettings, device: str, progress: Progress, has_timeout: bool = True
) -> tuple[Executor, str]:
    """Return an executor on the connected cluster, and its tasks' device: "cpu" or "cuda"."""
    from distmc.distributed import nodes, ray_executor

    gpu = should_use_gpu(device, sum_resource(nodes.get_max_resources(), "GPU"))
    return ray_executor.RayExecutor(recovery, progress, gpu, has_timeout), "cuda" if gpu else "cpu"


def validate_workers(count: int | None, device: str, is_parallel: bool = True) -> None:
    """Raise `DistmcError` if `count` workers cannot run on `device`, without starting Ray."""
    if count is not None and not 1 <= count <= STREAM_COUNT:
        raise DistmcError(f"--workers {count}: must be between 1 and {STREAM_COUNT}")
    if is_parallel and not (has_cluster() or is_connected()):
        node = {"CPU": cpu_count() or 1, "GPU": torch.cuda.device_count()}
        WorkerResources(count or 1, should_use_gpu(device, node["GPU"])).require_capacity([node])


@contextmanager
def open_launcher(worker_count: int | None, device: str, is_parallel: bool) -> Iterator[Launcher]:
    """Validate the requested resources and yield a launcher for them.

    Ray takes many seconds to start, so training runs in process if there is one worker and no
    cluster, or if the model does not support data parallelism (`is_parallel` is false).
    """
    validate_workers(worker_count, device, is_parallel)
    gpu_count = torch.cuda.device_count()
    is_single_worker = not has_cluster() and (
        (worker_count or (gpu_count if should_use_gpu(device, gpu_count) else 1)) == 1
    )
    if is_single_worker or not is_parallel:
        yield InProcessLauncher(select_device(device))
        return
    with connect() as is_local:
        from distmc.distributed import ray_train  # imports Ray, so it must follow `connect`

        resources = ray_train.resolve_resources(worker_count, device)
        yield ray_train.RayTrainLauncher(resources, is_local)
