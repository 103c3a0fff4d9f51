"""`distmc doctor`: reports the versions, devices and storage access of every node."""

import os
import platform
import uuid
from collections.abc import Sequence
from functools import partial
from importlib import metadata
from typing import Any

import torch

from distmc.distributed.cluster import connect, has_cluster
from distmc.errors import DistmcError, redact_secrets
from distmc.runtime.executor import get_thread_count
from distmc.storage.directory import StorageDirectory
from distmc.storage.filesystem import Location
from distmc.storage.node_cache import get_node_cache

PACKAGES = ("distmc", "torch", "torch-geometric", "numba", "ray", "pyarrow", "duckdb", "fsspec")
EXTRAS = ("s3fs", "gcsfs")
WRITABLE = "can be written"


def doctor(uris: Sequence[Location]) -> dict[str, Any]:
    """Inspect this machine and any cluster. The result lists every error under `faults`."""
    report: dict[str, Any] = inspect_node([*map(str, uris)]) | {"nodes": {}}
    errors = [status for status in report["storage"].values() if status != WRITABLE]
    if has_cluster():
        try:
            report["nodes"] = _inspect_cluster(uris)
        except DistmcError as error:
            errors.append(str(error))
    for name, node in report["nodes"].items():
        errors += [f"node {name}: {message}" for message in _find_node_errors(node, report)]
    return report | {"faults": errors}


def inspect_node(uris: Sequence[str]) -> dict[str, Any]:
    """Describe the current machine, and test its write access to each of `uris`."""
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    cache, threads = get_node_cache(), {"cores": os.cpu_count(), "torch": torch.get_num_threads()}
    return {
        "versions": {"python": platform.python_version()} | _get_versions(),
        "devices": [f"CPU ({torch.backends.cpu.get_cpu_capability()})", *gpus],
        "threads": threads | {"sampling": get_thread_count()},
        "cache": f"{cache.directory}, up to {cache.max_bytes / 2**30:g} GiB",
        "storage": {redact_secrets(uri): _check_write_access(uri) for uri in uris},
    }


def _get_versions() -> dict[str, str]:
    installed = {(d.name or "").replace("_", "-"): d.version for d in metadata.distributions()}
    return {name: installed.get(name, "not installed") for name in PACKAGES + EXTRAS}


def _check_write_access(uri: str) -> str:
    """Write, list, read and remove a test file; return `WRITABLE` or an error message."""
    name, content = f".distmc-doctor-{uuid.uuid4().hex}", os.urandom(16)
    try:
        directory = StorageDirectory(uri)
        # Test the nearest existing ancestor, so that no directory is created.
        while directory.is_local and not os.path.lexists(directory.path):
            directory = StorageDirectory(os.path.dirname(directory.path))  # noqa: PTH120
        directory.write_bytes(name, content)
        try:
            is_intact = name in directory.list_names() and directory.read_bytes(name) == content
        finally:
            directory.remove_file(name)
    except (DistmcError, OSError) as error:
        return str(error)
    return WRITABLE if is_intact else redact_secrets(f"{uri}: the test file did not read back")


def _inspect_cluster(uris: Sequence[Location]) -> dict[str, dict[str, Any]]:
    with connect():
        from distmc.distributed import nodes  # imports Ray, so it must follow `connect`

        resources = nodes.get_live_nodes()
        results = nodes.run_on_nodes(partial(inspect_node, [*map(str, uris)]), list(resources))
    return {
        node[:8]: {"resources": {k: resources[node].get(k, 0) for k in ("CPU", "GPU", "memory")}}
        | (result if isinstance(result, dict) else {"error": redact_secrets(str(result))})
        for node, result in results.items()
    }


def _find_node_errors(node: dict[str, Any], local: dict[str, Any]) -> list[str]:
    if "error" in node:
        return [node["error"]]
    errors = [
        f"{name} is {version}, but {local['versions'][name]} on this machine"
        for name, version in node["versions"].items()
        # Ignore the local version tag: a head node without GPUs may have torch's CPU build.
        if name in PACKAGES
        and version.partition("+")[0] != local["versions"][name].partition("+")[0]
    ]
    ray_count, torch_count = int(node["resources"]["GPU"]), len(node["devices"]) - 1
    if ray_count > torch_count:
        errors.append(
            f"Ray counts {ray_count} GPUs, but torch {node['versions']['torch']} finds "
            f"{torch_count} CUDA devices; check the NVIDIA driver and LD_LIBRARY_PATH"
        )
    return errors + [status for status in node["storage"].values() if status != WRITABLE]
