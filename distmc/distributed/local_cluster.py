"""A single-node Ray cluster that runs for the duration of one command."""

import secrets
import signal
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from distmc.distributed.startup import init_ray, override_environment
from distmc.storage.directory import create_temporary_directory

LOOPBACK_INTERFACE = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))

# Ray reads these at import time, and its processes inherit them.
LOCAL_CLUSTER_ENVIRONMENT = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # invalid, so no socket is ever opened
    "RAY_GRAFANA_HOST": "DISABLED",
    "RAY_enable_metrics_collection": "0",  # nothing scrapes them
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds Ray to 127.0.0.1, on Linux too
    "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_worker_niceness": "0",  # or Ray's daemons preempt a worker and stall all ranks
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` uploads the entire working directory
}


@contextmanager
def start_local_cluster(dashboard: bool) -> Iterator[None]:
    """Run Ray on the loopback interface, with token authentication and no telemetry."""
    with create_temporary_directory() as home, override_environment(_create_environment(home)):
        import ray
        import torch
        from ray._private import ray_constants, worker
        from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

        # If the caller imported Ray earlier, it has already cached this constant and a token.
        enabled, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
        AuthenticationTokenLoader.instance().reset_cache()
        existing, daemons = set(psutil.Process().children()), set()
        try:
            with override_environment(create_proxy_home(home)), _block_sigterm():
                init_ray(
                    "local",
                    include_dashboard=dashboard,
                    num_gpus=torch.cuda.device_count(),  # Ray would also count non-CUDA GPUs
                    object_store_memory=128 << 20,  # datasets are passed as files
                )
            worker.global_worker.node.kill_log_monitor()  # it polls, for logs that are not shown
            daemons = set(psutil.Process().children()) - existing
            yield
        finally:
            # The daemons block SIGTERM, so Ray's own shutdown would wait a second for each.
            node, worker._global_node = worker._global_node, None
            with kill_on_exit(daemons):
                ray.shutdown()
            if node is not None:
                node.kill_all_processes(check_alive=False, wait=True)
            ray_constants.ENABLE_RAY_CLUSTER = enabled
            AuthenticationTokenLoader.instance().reset_cache()


def _create_environment(home: Path) -> dict[str, str]:
    """Write a new authentication token in `home`, and return the cluster's environment variables.

    The token is in a file so that logs can show its path without revealing it.
    """
    (path := home / ".distmc-token").touch(0o600)
    path.write_text(secrets.token_hex(32))
    return LOCAL_CLUSTER_ENVIRONMENT | {"RAY_AUTH_TOKEN": "", "RAY_AUTH_TOKEN_PATH": str(path)}


def create_proxy_home(directory: Path) -> dict[str, str]:
    """Mirror the user's home in `directory` with symlinks, and return the `HOME` override.

    Regardless of its settings, a Ray head queries three cloud providers' metadata services unless
    `~/ray_bootstrap_config.yaml` exists. The mirror provides it without modifying the real home.
    """
    directory.mkdir(exist_ok=True)
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    for entry in Path.home().glob("*"):
        with suppress(FileExistsError):
            (directory / entry.name).symlink_to(entry)
    return {"HOME": str(directory)}


@contextmanager
def _block_sigterm() -> Iterator[None]:
    """Block SIGTERM in the child processes started inside the block.

    `timeout`, systemd and Slurm signal every process of a job, but Ray must run until the
    checkpoint is saved. Ray already does the same for SIGINT.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextmanager
def kill_on_exit(parents: Iterable[psutil.Process]) -> Iterator[None]:
    """On exit, kill `parents` and their current descendants, as Ray's agents can outlive Ray."""
    processes = []
    for parent in parents:
        with suppress(psutil.Error):
            processes += [parent, *parent.children(recursive=True)]
    try:
        yield
    finally:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
