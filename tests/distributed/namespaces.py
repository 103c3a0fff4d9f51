"""Simulates separate machines with Linux namespaces, which needs no privileges.

Each machine has its own address, host name, processes and disk. The network has no outside route.
"""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from distmc.distributed.local_cluster import LOCAL_CLUSTER_ENVIRONMENT
from tests.distributed.local import NO_TELEMETRY, read_until, wait_for_exit
from tests.store import FaultInjectingProxy
from tests.support import REPOSITORY

STORE_ADDRESS, STORE_PORT = "10.0.0.1", 9000
LOOPBACK_VARIABLES = (
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER",
    "GLOO_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME",
)
_PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
_SEND_LISTENER = f"""
import socket, sys
listener = socket.create_server(({STORE_ADDRESS!r}, {STORE_PORT}), backlog=128)
socket.send_fds(socket.socket(fileno=int(sys.argv[1])), [b"."], [listener.fileno()])
"""


class Namespace:
    """A set of namespaces, held by a process that exits when its standard input is closed."""

    def __init__(self, unshare_command, setup_script, environment):
        script = f"ip link set lo up; {setup_script}; echo ready; read line"
        command = [*unshare_command, "sh", "-ec", script]
        self._holder = psutil.Popen(command, stdin=subprocess.PIPE, **_PIPES)
        read_until(self._holder, "ready")
        self.pid = [self._holder, *self._holder.children(recursive=True)][-1].pid  # the shell
        self.environment, self._processes = environment, []

    @property
    def enter_command(self):
        return ["nsenter", f"--target={self.pid}", "--all", "--preserve-credentials"]

    def start_process(self, *command, **options):
        command = [*self.enter_command, "env", f"--chdir={REPOSITORY}", *map(str, command)]
        self._processes.append(psutil.Popen(command, env=self.environment, **_PIPES, **options))
        return self._processes[-1]

    def run_shell(self, script):
        return wait_for_exit(self.start_process("sh", "-ec", script))

    def start_ray(self, *options):
        command = ["ray start --disable-usage-stats --object-store-memory=100000000", *options]
        self.run_shell(f"{' '.join(command)} > ~/ray.log 2>&1 || {{ cat ~/ray.log; false; }}")

    def submit_job(self, *arguments):
        # Use the installed package: a copy uploaded with the job would recompile its kernels.
        submit = ["ray", "job", "submit", "--address=http://127.0.0.1:8265"]
        submit += ["--runtime-env=cluster/runtime-env.yaml", "--working-dir=examples"]
        return self.start_process(*submit, "--", "python", "-m", "distmc", *arguments)

    def close(self):
        """End the holder. The kernel then kills every process in its PID namespace."""
        self._holder.communicate()
        for process in self._processes:
            process.wait()


class Network(ExitStack):
    """A bridge that connects machines to each other and to the S3 server behind the proxy `s3`."""

    def __init__(self, s3):
        super().__init__()
        unshare = ["unshare", "--map-root-user", "--net"]
        bridge = "ip link add name bridge0 type bridge"
        if subprocess.run(" ".join([*unshare, bridge]), shell=True, capture_output=True).returncode:
            pytest.skip("cannot create network namespaces")
        script = f"{bridge}; ip addr add {STORE_ADDRESS}/24 dev bridge0; ip link set bridge0 up"
        self._switch = Namespace(unshare, script, os.environ)
        self.callback(self._switch.close)
        self._ports, self.store = [], self._start_proxy(s3.upstream_port)
        # Each machine mounts its own disk here. The path is short, to fit Ray's Unix socket paths.
        self._disk = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="n", dir="/tmp")))
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        environment = inherited | LOCAL_CLUSTER_ENVIRONMENT | NO_TELEMETRY
        self._environment = {k: v for k, v in environment.items() if k not in LOOPBACK_VARIABLES}
        self._environment |= dict.fromkeys(("HOME", "TMPDIR", "DISTMC_CACHE"), str(self._disk)) | {
            "AWS_ENDPOINT_URL": f"http://{STORE_ADDRESS}:{STORE_PORT}",
            "PATH": os.pathsep.join([sys.prefix + "/bin", os.environ["PATH"]]),
            "RAY_agent_register_timeout_ms": "120000",  # a node starts slowly on a loaded host
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }

    def _start_proxy(self, upstream_port):
        """Serve a socket of the bridge from this process, which can reach the S3 server."""
        receiver, sender = socket.socketpair()
        with receiver, sender:
            command = [sys.executable, "-c", _SEND_LISTENER, sender.fileno()]
            wait_for_exit(self._switch.start_process(*command, pass_fds=[sender.fileno()]))
            [descriptor] = socket.recv_fds(receiver, 1, 1)[1]
        proxy = self.enter_context(FaultInjectingProxy(upstream_port))
        proxy.socket.close()
        proxy.socket = socket.socket(fileno=descriptor)
        proxy.block_on_close = False
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        self.callback(proxy.shutdown)
        return proxy

    def add_machine(self, name, address):
        """Return a machine whose host name resolves to 127.0.1.1, as on Ubuntu."""
        unshare = [*self._switch.enter_command, "unshare", "--net", "--uts", "--mount", "--pid"]
        script = f"""hostname {name}
            mount -t tmpfs disk {self._disk}; mount -t tmpfs memory /dev/shm; cd {self._disk}
            printf '127.0.0.1 localhost\\n127.0.1.1 {name}\\n' > hosts
            mount --bind hosts /etc/hosts
            touch resolv.conf; mount --bind resolv.conf /etc/resolv.conf  # or lookups time out
            echo '{{}}' > ray_bootstrap_config.yaml"""
        machine = Namespace(
            [*unshare, "--kill-child", "--mount-proc"], script, {**self._environment}
        )
        self.callback(machine.close)
        self._ports.append(port := f"to-{name}")
        self._switch.run_shell(
            f"ip link add name {port} type veth peer name eth0 netns {machine.pid}; "
            f"ip link set {port} master bridge0 up"
        )
        machine.run_shell(
            f"ip addr add {address}/24 dev eth0; ip link set eth0 up; "
            f"ip route add default via {STORE_ADDRESS}"
        )
        return machine

    def partition_machines(self, seconds):
        """Silently drop all traffic between machines, and to the store, for `seconds`."""
        self._switch.run_shell("; ".join(f"ip link set {port} nomaster" for port in self._ports))
        time.sleep(seconds)
        self._switch.run_shell("; ".join(f"ip link set {p} master bridge0" for p in self._ports))
