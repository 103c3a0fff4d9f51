"""Connects to the Ray cluster at RAY_ADDRESS, or to a local cluster started on demand."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from distmc.distributed.local_cluster import start_local_cluster
from distmc.distributed.startup import init_ray
from distmc.errors import DistmcError

CONNECT_TIMEOUT_SECONDS, UNPACK_TIMEOUT_SECONDS = 10, 60


def has_cluster() -> bool:
    """Return whether RAY_ADDRESS is set, as it is inside a Ray job."""
    return bool(os.environ.get("RAY_ADDRESS"))


def is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextmanager
def connect(dashboard: bool = False) -> Iterator[bool]:
    """Connect to Ray for the block, and yield whether this call started a local cluster.

    An existing connection is reused. `dashboard` applies to a local cluster only. Raises
    `DistmcError` if the cluster at RAY_ADDRESS is unreachable or rejects the token.
    """
    if is_connected():
        yield False
        return
    address = os.environ.get("RAY_ADDRESS")
    with _join_cluster(address) if address else start_local_cluster(dashboard):
        yield not has_cluster()


@contextmanager
def _join_cluster(address: str) -> Iterator[None]:
    import ray

    working_directory = Path.cwd()
    try:
        _check_address(address)
        init_ray(address)
    except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
        message = f"cannot join the Ray cluster at RAY_ADDRESS={address}: {error}"
        raise DistmcError(message) from None
    try:
        _wait_for_colocated_nodes()
        os.chdir(working_directory)
        yield
    finally:
        ray.shutdown()


def _check_address(address: str) -> None:
    """Fail fast on an unusable `address`, which Ray would retry for over ten minutes."""
    if "://" in address:
        raise ValueError("expected the head node's host:port, not a URL; or use `ray job submit`")
    host, _, port = address.rpartition(":")
    if not host:  # `auto`
        return
    with socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT_SECONDS) as sock:
        sock.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")  # the connection preface of gRPC
        if sock.recv(1) in (b"H", b"<"):
            raise ValueError(
                f"port {port} is an HTTP server, such as the dashboard; "
                "the head node's port is usually 6379"
            )


def _wait_for_colocated_nodes() -> None:
    """Wait until every node on this host has unpacked the job's `working_dir`.

    Each of them replaces the directory that the driver is running in.
    """
    import ray

    hostname = socket.gethostname()
    ids = [n["NodeID"] for n in ray.nodes() if n["Alive"] and n["NodeManagerHostname"] == hostname]
    if len(ids) > 1 and ray.get_runtime_context().runtime_env.get("working_dir"):
        no_op = ray.remote(num_cpus=0, max_calls=1)(lambda: None)
        tasks = [no_op.options(label_selector={"ray.io/node-id": node}).remote() for node in ids]
        ray.wait(tasks, num_returns=len(tasks), timeout=UNPACK_TIMEOUT_SECONDS)
