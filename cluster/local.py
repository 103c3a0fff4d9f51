"""Runs a multi-node Ray cluster on this machine, on loopback and with token authentication.

    eval "$(python cluster/local.py start --nodes 2)"   # sets RAY_ADDRESS and the token's path
    ray job submit --working-dir . -- python -m distmc doctor
    python cluster/local.py add                         # adds a node
    python cluster/local.py stop

The nodes inherit this shell's environment, so export storage credentials first. Unlike `ray stop`,
`stop` affects only this cluster.
"""

import argparse
import json
import os
import queue
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from distmc.distributed.local_cluster import (
    LOCAL_CLUSTER_ENVIRONMENT,
    create_proxy_home,
    kill_on_exit,
)

STARTUP_TIMEOUT_SECONDS = 120
CLIENT_VARIABLES = ("RAY_AUTH_MODE", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
RAY_CONFIG = {"health_check_period_ms": 500}  # detects a dead node in 3 s instead of 15 s


def start_cluster(args: argparse.Namespace) -> None:
    if find_supervisor(args.state):
        sys.exit(f"a cluster is already running in {args.state}")
    args.state.mkdir(0o700, parents=True, exist_ok=True)
    (args.state / "cluster.json").unlink(missing_ok=True)
    with (args.state / "log").open("w") as log:
        command = [sys.executable, __file__, *sys.argv[1:], "--serve"]
        process = psutil.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    for name, value in wait_for_nodes(args.state, process, args.nodes)["client"].items():
        print(f"export {name}={shlex.quote(value)}")


def request_node(args: argparse.Namespace) -> None:
    process = find_supervisor(args.state) or sys.exit(f"no cluster is running in {args.state}")
    node_count = len(read_metadata(args.state)["raylets"])
    process.send_signal(signal.SIGUSR1)
    wait_for_nodes(args.state, process, node_count + 1)


def stop_cluster(args: argparse.Namespace) -> None:
    if process := find_supervisor(args.state):
        with kill_on_exit([process]):
            process.terminate()
            psutil.wait_procs([process], timeout=20)


def read_metadata(state: Path) -> dict[str, Any]:
    path = state / "cluster.json"
    return json.loads(path.read_text()) if path.exists() else {}


def find_supervisor(state: Path) -> psutil.Process | None:
    """Return the running supervisor, if any. Comparing command lines guards against pid reuse."""
    try:
        process = psutil.Process((metadata := read_metadata(state))["pid"])
        is_alive = process.status() != psutil.STATUS_ZOMBIE
        return process if is_alive and process.cmdline() == metadata["command"] else None
    except (KeyError, psutil.Error):
        return None


def wait_for_nodes(state: Path, process: psutil.Process, node_count: int) -> dict[str, Any]:
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while not (metadata := read_metadata(state)) or len(metadata["raylets"]) < node_count:
        if process.status() == psutil.STATUS_ZOMBIE or time.monotonic() > deadline:
            process.terminate()
            sys.exit(f"the cluster failed to start; see {state / 'log'}")
        time.sleep(0.1)
    return metadata


def run_supervisor(args: argparse.Namespace) -> None:
    """Run the cluster until SIGTERM, adding a node on each SIGUSR1."""
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.put(number))
    token = args.state / "token"
    token.touch(0o600)
    token.write_text(secrets.token_hex(32))
    client = {name: LOCAL_CLUSTER_ENVIRONMENT[name] for name in CLIENT_VARIABLES}
    client["RAY_AUTH_TOKEN_PATH"] = str(token)
    temp_dir = Path(tempfile.mkdtemp(prefix="ray-"))  # short, to fit Ray's Unix socket paths
    for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN"):
        os.environ.pop(name, None)
    os.environ.update(LOCAL_CLUSTER_ENVIRONMENT | client | create_proxy_home(temp_dir / "home"))
    os.environ["RAY_TMPDIR"] = str(temp_dir)
    from ray.cluster_utils import Cluster  # Ray reads its settings at import time

    cluster, raylets = Cluster(shutdown_at_exit=False), []

    def add_node(name: str, **options: Any) -> int:
        os.environ["DISTMC_CACHE"] = str(temp_dir / name)  # simulates a disk per node
        node = cluster.add_node(dashboard_agent_listen_port=0, **options)
        return node.all_processes["raylet"][0].process.pid

    try:
        dashboard = {"dashboard_host": "127.0.0.1", "dashboard_port": args.port}
        add_node("head", num_cpus=0, include_dashboard=True, _system_config=RAY_CONFIG, **dashboard)
        client["RAY_ADDRESS"] = cluster.address
        client["RAY_API_SERVER_ADDRESS"] = f"http://{cluster.webui_url}"
        info = {"pid": os.getpid(), "command": psutil.Process().cmdline(), "scratch": str(temp_dir)}
        temporary_file = args.state / "cluster.json.tmp"
        for _ in range(args.nodes):
            signals.put(signal.SIGUSR1)
        while signals.get() == signal.SIGUSR1:
            raylets.append(add_node(f"node-{len(raylets) + 1}", num_cpus=args.cpus))
            temporary_file.write_text(json.dumps(info | {"client": client, "raylets": raylets}))
            temporary_file.replace(args.state / "cluster.json")
    finally:
        with kill_on_exit(psutil.Process().children()):
            token.unlink()
        shutil.rmtree(temp_dir, ignore_errors=True)


def main() -> None:
    commands = {"start": start_cluster, "add": request_node, "stop": stop_cluster}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=commands)
    parser.add_argument("--nodes", type=int, choices=range(1, 65), default=2, metavar="N")
    parser.add_argument("--cpus", type=int, default=1, help="CPUs per node; the head has none")
    parser.add_argument("--port", type=int, default=8265, help="dashboard port; 0 picks a free one")
    parser.add_argument(
        "--state",
        type=lambda name: Path(name).absolute(),
        default=str(Path.home() / ".distmc/cluster"),
        help="the directory for the token and the log",
    )
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    (run_supervisor if args.serve else commands[args.command])(args)


if __name__ == "__main__":
    main()
