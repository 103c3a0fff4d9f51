"""A Ray cluster run by cluster/local.py: an authenticated head and two nodes of one CPU each."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import psutil

from tests.support import REPOSITORY, find_running_processes

# No test reads Ray's metrics or task events, and collecting them keeps an idle cluster busy.
NO_TELEMETRY = {
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
}
TASK_ROWS = 128  # of the commands of `run_in_shared_driver`


class LocalCluster:
    def __init__(self, state_directory):
        self._state_directory = state_directory
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        self.environment |= NO_TELEMETRY | {"RAY_ANNOTATIONS_ENABLED": "1"}
        # A job's `python` must resolve to this interpreter.
        self.environment["PATH"] = os.pathsep.join([sys.prefix + "/bin", os.environ["PATH"]])

    def run_script(self, *arguments):
        script = REPOSITORY / "cluster/local.py"
        command = [sys.executable, script, f"--state={self._state_directory}"]
        subprocess.run([*command, *arguments], env=self.environment, check=True)

    def start_nodes(self, failure_count):
        """Start the cluster, and record `failure_count`, the number of tests failed so far."""
        self.failure_count, self._clients, self._driver = failure_count, [], None
        self.run_script("start", "--nodes=2", "--port=0")

    def stop_nodes(self):
        for client in self._clients:
            if client.poll() is None:
                client.kill()
        processes = self.find_processes()
        self.run_script("stop")
        assert not find_running_processes(processes, timeout_seconds=5)

    @property
    def metadata(self):
        return json.loads((self._state_directory / "cluster.json").read_text())

    def start_process(self, *command, **options):
        env = self.environment | self.metadata["client"] | options.pop("env", {})
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self._clients.append(psutil.Popen([*map(str, command)], env=env, **pipes, **options))
        return self._clients[-1]

    def start_distmc(self, *arguments, **options):
        return self.start_process(sys.executable, "-m", "distmc", *arguments, **options)

    def run_in_shared_driver(self, *arguments, cwd=REPOSITORY, expected_status=0):
        """Run a distmc command in run_commands.py, assert its exit status and return its output."""
        if self._driver is None:
            script = REPOSITORY / "tests/distributed/run_commands.py"
            self._driver = self.start_process(sys.executable, "-u", script, TASK_ROWS, stdin=-1)
        print(json.dumps([*map(str, (cwd, *arguments))]), file=self._driver.stdin, flush=True)
        log = ""
        while (line := self._driver.stdout.readline()) and not line.startswith("exit status"):
            log += line
        assert line == f"exit status {expected_status}\n", log
        return log

    def find_processes(self, title=""):
        """Return the cluster's processes whose command line contains `title`."""
        matches = []
        for process in psutil.Process(self.metadata["pid"]).children(recursive=True):
            with suppress(psutil.Error):
                if title in " ".join(process.cmdline()):
                    matches.append(process)
        return matches

    def find_workers(self):
        """Return the Ray Train worker processes, oldest first."""
        return sorted(self.find_processes("ray::RayTrainWorker"), key=psutil.Process.create_time)


def wait_for_exit(process, expected_status=0):
    """Assert the exit status of `process`, and return its output."""
    log = process.communicate()[0]
    print(log)  # pytest truncates it in a failed assertion
    assert process.returncode == expected_status, log
    return log


def read_until(process, prefix):
    """Return the next output line that starts with `prefix`."""
    output = ""
    for line in process.stdout:
        if line.startswith(prefix):
            return line
        output += line
    raise AssertionError(output)
