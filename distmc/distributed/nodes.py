"""Queries the connected cluster for its total and free resources, and runs tasks on given nodes."""

import logging
import re
from collections.abc import Callable
from functools import cache, partial
from time import monotonic, sleep
from typing import Any

import ray
from ray._private.state import state
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distmc.config import RecoverySettings
from distmc.dataset.batch_sampler import STREAM_COUNT
from distmc.distributed.autoscaler import read_max_resources
from distmc.distributed.resources import NodeResources, WorkerResources, sum_resource
from distmc.errors import DistmcError, ResourceError
from distmc.runtime.progress import LOG_INTERVAL_SECONDS, Progress
from distmc.storage.directory import StorageDirectory

PLACEMENT_TIMEOUT_SECONDS = 2
HEAD_RESOURCE = "node:__internal_head__"
APPLE_GPU = re.compile(r"accelerator_type:M\d(-\w+)?")  # such as M1 or M4-Pro


def get_live_nodes() -> dict[str, dict[str, float]]:
    """Return the total resources of each live node, by node id.

    Ray counts an Apple GPU as "GPU", but it is not a CUDA device, so it is omitted.
    """
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return {k: r | {"GPU": 0} if any(map(APPLE_GPU.fullmatch, r)) else r for k, r in nodes.items()}


def get_live_resources() -> NodeResources:
    return [*get_live_nodes().values()]


def get_free_resources(delay_seconds: float = 0) -> NodeResources:
    """Return the free resources after `delay_seconds`. Ray reports a release with some latency."""
    sleep(delay_seconds)
    return [*state.available_resources_per_node().values()]


def get_max_resources() -> NodeResources:
    """Return the resources of the live nodes or of the autoscaler's limit, whichever is larger."""
    limit = _get_autoscaler_limit(ray.get_runtime_context().get_session_name())
    live = get_live_resources()
    return max(live, limit, key=lambda n: (sum_resource(n, "GPU"), sum_resource(n, "CPU")))


@cache
def _get_autoscaler_limit(session_name: str) -> NodeResources:
    """Return the resources of the head node and of every node that an autoscaler may add."""
    head_id, head = next((k, r) for k, r in get_live_nodes().items() if HEAD_RESOURCE in r)
    read_limit = partial(read_max_resources, session_name, STREAM_COUNT)
    if isinstance(limit := run_on_nodes(read_limit, [head_id])[head_id], Exception):
        logging.getLogger(__name__).warning(f"cannot read the autoscaler's config: {limit!r}")
        return []
    return [head, *limit]


def can_scale_up(workers: WorkerResources) -> bool:
    """Return whether an autoscaler can add slots for `workers`."""
    return workers.count_slots(get_max_resources()) > workers.count_slots(get_live_resources())


def wait_for_resources(
    requested: WorkerResources,
    timeout_seconds: float,
    progress: Progress,
    should_stop: Callable[[], bool] = lambda: False,
    allow_fewer: bool = False,
) -> WorkerResources:
    """Block until `requested`, capped at the cluster's capacity, can be scheduled, and return it.

    With `allow_fewer`, accept the slots that are free, unless an autoscaler can add more within
    `timeout_seconds`. Raises `ResourceError` after that time; Ray would wait indefinitely.
    """
    start_time, log_count = monotonic(), 0
    while True:
        count = max(1, min(requested.worker_count, requested.count_slots(get_max_resources())))
        workers = requested._replace(worker_count=count)
        if can_schedule(workers) or should_stop():
            return workers
        free, elapsed = get_free_resources(), monotonic() - start_time
        fewer = workers._replace(worker_count=min(count, workers.count_slots(free)))
        should_wait = not allow_fewer or (can_scale_up(fewer) and elapsed < timeout_seconds)
        if fewer.worker_count and not should_wait and can_schedule(fewer):
            return fewer
        status = f"{sum_resource(free, 'CPU')} CPUs and {sum_resource(free, 'GPU')} GPUs are free"
        if elapsed >= timeout_seconds:
            raise ResourceError(
                f"cannot schedule {count} workers of {workers.format_bundle()} each: {status} "
                f"after {elapsed:.0f} s. Rerun the command later, or raise recovery.wait_seconds"
            )
        if elapsed > log_count * LOG_INTERVAL_SECONDS:
            progress.log_message(f"Waiting for resources for {count} workers: {status}")
            log_count += 1


def allocate_cpus(workers: WorkerResources) -> WorkerResources:
    """Return `workers` with the largest `cpu_count` that the cluster's free CPUs allow."""
    workers = workers.maximize_cpus(get_live_resources())
    while workers.cpu_count > 1 and not can_schedule(workers):
        workers = workers._replace(cpu_count=workers.cpu_count * 3 // 4)
    return workers


def can_schedule(workers: WorkerResources) -> bool:
    """Return whether a temporary placement group for `workers` can be scheduled.

    The placement group also signals demand to an autoscaler.
    """
    group = placement_group([workers.bundle] * workers.worker_count)
    try:
        return group.wait(PLACEMENT_TIMEOUT_SECONDS)
    finally:
        remove_placement_group(group)


def run_on_nodes(function: Callable[[], Any], node_ids: list[str]) -> dict[str, Any]:
    """Call `function` on each node, and return its result or exception by node id."""
    task = ray.remote(num_cpus=0)(lambda: function())
    affinity = partial(NodeAffinitySchedulingStrategy, soft=False)
    refs = {node: task.options(scheduling_strategy=affinity(node)).remote() for node in node_ids}
    return {node: _get_result_or_error(ref) for node, ref in refs.items()}


def _get_result_or_error(ref: ray.ObjectRef) -> Any:
    try:
        return ray.get(ref)
    except ray.exceptions.RayError as error:
        return getattr(error, "cause", error)


def is_shared_directory(directory: StorageDirectory, name: str) -> bool:
    """Return False if `directory` is local and another node lacks its file `name`."""
    if not directory.is_local:
        return True
    if not sum_resource(get_live_resources(), "CPU") and sum_resource(get_max_resources(), "CPU"):
        # The autoscaler has not started a worker node yet.
        wait_for_resources(WorkerResources(1, 0), RecoverySettings().wait_seconds, Progress())
    driver = ray.get_runtime_context().get_node_id()
    others = [node for node, res in get_live_nodes().items() if node != driver and res.get("CPU")]
    return False not in run_on_nodes(partial(directory.has_entry, name), others).values()


def require_shared_directory(directory: StorageDirectory, name: str, option: str) -> None:
    """Raise `DistmcError`, naming the command-line flag `option`, unless `is_shared_directory`."""
    if not is_shared_directory(directory, name):
        raise DistmcError(
            f"other nodes of the cluster cannot access {directory}; "
            f"set {option} to a URL such as s3://bucket/run, or to a shared directory"
        )
