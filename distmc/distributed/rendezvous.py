"""A Ray Train backend that initializes the `torch.distributed` process group.

The default rendezvous is an unauthenticated TCP store that listens on every interface. This backend
uses a file store on a local cluster, and otherwise binds the TCP store to rank 0's Ray address.

Ray Train's controller unpickles the backend, so only the functions that workers run import torch.
"""

import os
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import ray.train
from ray.train.backend import Backend, BackendConfig

from distmc.errors import ResourceError
from distmc.runtime.process import reduce_garbage_collection

COLLECTIVE_TIMEOUT_SECONDS, SHUTDOWN_TIMEOUT_SECONDS = 1800, 30

_tcp_stores: list[Any] = []  # keeps the TCP store alive in rank 0


@dataclass
class RendezvousConfig(BackendConfig):
    store_file: str | None = None  # a new path that all workers share; None selects a TCP store
    backend: str | None = None  # TorchTrainer sets NCCL if the workers have GPUs, or else gloo

    @property
    def backend_cls(self) -> type:
        return _Backend


class _Backend(Backend):
    share_cuda_visible_devices = True  # for NCCL's peer-to-peer transfers

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(_prepare_worker)  # in parallel, before rank 0 opens the store
        address = backend_config.store_file or worker_group.execute_single(0, _start_tcp_store)
        worker_group.execute(_init_process_group, backend_config.backend, address)

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        with suppress(ray.exceptions.GetTimeoutError):
            ray.get(worker_group.execute_async(_destroy_group), timeout=SHUTDOWN_TIMEOUT_SECONDS)


def _prepare_worker() -> None:
    """Import torch, check the worker's GPU, and select the network interface for gloo."""
    reduce_garbage_collection()
    import torch

    host = ray.util.get_node_ip_address()
    if ray.get_gpu_ids() and not torch.cuda.is_available():
        raise ResourceError(
            f"Ray counts GPUs on node {host}, but torch finds no CUDA device there; "
            "run `distmc doctor`, or set --device cpu"
        )
    # By default, gloo binds to the address of the host name, which is 127.0.1.1 on Ubuntu.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == host for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _start_tcp_store() -> tuple[str, int]:
    import torch.distributed as dist

    host = ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    port, fd = listener.getsockname()[1], listener.detach()
    store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=fd)
    _tcp_stores.append(store)
    return host, port


def _init_process_group(backend: str | None, address: str | tuple[str, int]) -> None:
    import torch.distributed as dist

    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    if sys.platform == "linux":
        # On busy cores, gloo's reader thread preempts the holder of the lock that it needs, and
        # spins for a full time slice. New threads inherit SCHED_BATCH, which never preempts.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    store = dist.FileStore(address, size) if isinstance(address, str) else dist.TCPStore(*address)
    timeout = timedelta(seconds=COLLECTIVE_TIMEOUT_SECONDS)
    store.set_timeout(timeout)  # `init_process_group` does so only for a store that it creates
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def _destroy_group() -> None:
    import torch.distributed as dist

    if dist.is_initialized() and dist.get_world_size() > 1:
        dist.destroy_process_group()
