"""Reads the limits of the cluster's autoscaler from its config, which Ray does not publish."""

import os
from pathlib import Path
from typing import Any

import psutil
import yaml


def read_max_resources(session_name: str, max_node_count: int) -> list[dict[str, float]]:
    """Return the resources of each node that the autoscaler may add. Runs on the head node.

    Each node type counts up to its own limit, but at most `max_node_count` times.
    """
    config = _read_kuberay_config() or _read_monitor_config(session_name)
    resources = []
    for name, node_type in config.get("available_node_types", {}).items():
        default = 0 if name == config["head_node_type"] else max_node_count
        limits = node_type.get("max_workers", default), config.get("max_workers", max_node_count)
        resources += [node_type.get("resources", {})] * min(*limits, max_node_count)
    return resources


def _read_monitor_config(session_name: str) -> dict[str, Any]:
    """Return the file given to `ray start --autoscaling-config`, as by `ray up`, or else {}."""
    for process in psutil.process_iter(["cmdline"]):
        options = dict(argument.partition("=")[::2] for argument in process.info["cmdline"] or ())
        if session_name in options.get("--logs-dir", "") and "--autoscaling-config" in options:
            return yaml.safe_load(Path(options["--autoscaling-config"]).expanduser().read_text())
    return {}


def _read_kuberay_config() -> dict[str, Any]:
    """Return the config of KubeRay's autoscaler, or {} if there is none.

    It runs in a sidecar instead of the monitor, and reads the RayCluster with the head pod's role.
    """
    if "--no-monitor" not in os.environ.get("KUBERAY_GEN_RAY_START_CMD", ""):
        return {}
    from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer

    name, namespace = os.environ["RAY_CLUSTER_NAME"], os.environ["RAY_CLUSTER_NAMESPACE"]
    return AutoscalingConfigProducer(name, namespace)()
