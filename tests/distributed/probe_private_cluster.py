"""Starts the local cluster twice, with Ray already imported, and prints its properties as JSON."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import ray

from distmc.distributed.cluster import connect


def can_connect(address, **env):
    script = f"import ray; ray._raylet.GcsClient('{address}').get_all_node_info(timeout=5)"
    command = [sys.executable, "-c", script]
    return subprocess.run(command, env=os.environ | env, capture_output=True).returncode == 0


def inspect_cluster():
    address = ray.get_runtime_context().gcs_address
    children = psutil.Process().children()
    (head_env,) = [p.environ() for p in children if "/dashboard.py" in " ".join(p.cmdline())]
    read_home_file = ray.remote(lambda: (Path.home() / ".key").read_text())
    return {
        "address": address.partition(":")[0],
        "home_file_in_worker": ray.get(read_home_file.remote()),
        "skips_metadata_probe": Path(head_env["HOME"], "ray_bootstrap_config.yaml").exists(),
        "usage_stats": head_env["RAY_USAGE_STATS_ENABLED"],
        "connects_with_token": can_connect(address),
        "connects_without_token": can_connect(
            address, RAY_AUTH_MODE="disabled", RAY_py_gcs_connect_timeout_s="2"
        ),
    }


initial_environment = dict(os.environ)
for _ in range(2):
    with connect():
        print(json.dumps(inspect_cluster()))
changed = {name for name, _ in os.environ.items() ^ initial_environment.items()}
assert changed <= {"PYTHONBREAKPOINT"}, changed  # set by Ray itself
