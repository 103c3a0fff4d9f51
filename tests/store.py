"""Fixtures for a local S3 server (SeaweedFS) behind a fault-injecting proxy."""

import http.client
import os
import re
import shutil
import socket
import subprocess
import threading
import time
import uuid
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from distmc.storage.directory import StorageDirectory
from distmc.storage.lease import LEASE_PREFIX
from tests.support import REPOSITORY, wait_until

SECRET = "a-secret-that-must-not-leak"


class FaultInjectingProxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.upstream_port, self.lock = upstream_port, threading.Lock()
        self.reset()

    def reset(self):
        self.requests, self.failure_count, self._trigger = [], 0, None
        self.fail_every, self.outage_end = 0, 0

    def handle_error(self, *_):
        """Ignore errors, because tests kill clients in the middle of a request."""

    def add_trigger(self, pattern, action, skip=0, midway=False):
        """Call `action` once, after a request line such as `PUT /bucket/key` matches `pattern`.

        Ignores the first `skip` matches. With `midway`, forwards only half of the request body.
        """
        self._trigger = [re.compile(pattern), action, skip, midway]

    def start_outage(self, seconds):
        self.outage_end = time.monotonic() + seconds

    def count_requests(self, pattern):
        return sum(bool(re.search(pattern, request)) for request in self.requests)

    def inject_fault(self, request):
        """Return `(error status, fired trigger)`, each optional. Status 0 drops the connection."""
        with self.lock:
            self.requests.append(request)
            if time.monotonic() < self.outage_end:
                self.failure_count += 1
                return 0, None
            if self.fail_every and len(self.requests) % self.fail_every == 0:
                self.failure_count += 1
                return (503, 0, 500)[self.failure_count % 3], None
            trigger = self._trigger
            if trigger and trigger[0].search(request):
                trigger[2] -= 1
                if trigger[2] < 0:
                    self._trigger = None
                    return None, trigger
            return None, None


class _ProxyHandler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def forward_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        failure, trigger = self.server.inject_fault(f"{self.command} {self.path}")
        if failure is not None:
            self.close_connection = True
            return failure and self.send_reply(failure, [("Content-Length", "0")], b"")
        _, action, _, midway = trigger or (None, None, None, False)
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)) as store:
            store.request(self.command, self.path, body[: len(body) // (1 + midway)], headers)
            if midway:
                self.close_connection = True
                return action()
            response = store.getresponse()
            content = response.read()
        if action:
            action()
        headers = dict(response.getheaders())
        if headers.pop("Transfer-Encoding", None):
            headers["Content-Length"] = str(len(content))
        return self.send_reply(response.status, headers.items(), content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request

    def send_reply(self, status, headers, content):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)


def find_free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """Start the server, point the AWS environment variables at the proxy, and yield the proxy."""
    search_path = os.pathsep.join([str(REPOSITORY / ".tools/bin"), os.environ["PATH"]])
    if not (weed := shutil.which("weed", path=search_path)):
        pytest.skip("no SeaweedFS: `make tools` installs it")
    directory, patch = tmp_path_factory.mktemp("weed"), pytest.MonkeyPatch()
    services = ("s3", "master", "volume", "filer")
    names = [f"{service}.port{suffix}" for service in services for suffix in ("", ".grpc")]
    ports = dict(zip(names, find_free_ports(len(names)), strict=True))
    proxy = FaultInjectingProxy(ports["s3.port"])
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        patch.delenv(name)
    patch.setenv("AWS_ACCESS_KEY_ID", "test")
    patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}")
    command = [weed, "server", f"-dir={directory}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=100"]
    command += ["-s3.port.iceberg=0", *(f"-{name}={port}" for name, port in ports.items())]
    with (directory / "log").open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=directory)
    threading.Thread(target=proxy.serve_forever, daemon=True).start()

    def is_listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", proxy.upstream_port)):
            return True

    try:
        wait_until(is_listening, 60)
        StorageDirectory("s3://bucket").fs.mkdir("bucket")
        StorageDirectory("s3://bucket").write_bytes("ready", b"yes")
        yield proxy
    finally:
        server.kill()  # a graceful shutdown takes 30 s
        server.wait()
        proxy.shutdown()
        patch.undo()


@pytest.fixture
def bucket(s3):
    """A unique S3 URL for the test, with fault injection reset."""
    s3.reset()
    yield f"s3://bucket/{uuid.uuid4().hex}"
    s3.reset()


def read_stored_files(uri):
    """Return the content of every file under `uri`, by relative path."""
    directory = StorageDirectory(uri)
    paths = directory.fs.find(directory.path)
    names = [path.removeprefix(f"{directory.path}/") for path in paths]
    return {name: directory.read_bytes(name) for name in names}


def remove_leases(run):
    """Remove a killed process's leases, so that the next one need not wait for them to expire."""
    checkpoints = StorageDirectory(run) / "checkpoints"
    for name in checkpoints.list_names():
        if name.startswith(LEASE_PREFIX):
            checkpoints.remove_file(name)
