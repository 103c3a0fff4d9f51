"""Classification of the errors that real object store clients raise for a stub server's replies."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from distmc.errors import ResourceError
from distmc.storage import filesystem

PATH, RETRY_MESSAGE = "bucket/key", "retrying for up to"
OPERATIONS = {
    "info": lambda fs: fs.info(PATH),
    "read": lambda fs: fs.cat_file(PATH),
    "write": lambda fs: fs.pipe_file(PATH, b"content"),
}


class _ErrorHandler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self):
        with suppress(ConnectionResetError):  # a client may close after reading only the status
            super().handle()

    def send_configured_error(self):
        """Reply with `server.error`, a status and an error code. Status 0 drops the connection."""
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, code = self.server.error
        if not status:
            self.close_connection = True
            return
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
        if "/storage/v1/" in self.path:  # the JSON API of GCS
            body = json.dumps({"error": {"code": status, "message": code}})
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("x-ms-error-code", code)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body.encode())

    do_GET = do_HEAD = do_PUT = do_POST = send_configured_error


@pytest.fixture(scope="module")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), _ErrorHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module", params=["s3fs", "gcsfs", "adlfs"])
def fs(request, server):
    """A client of `server`, with its own retries disabled."""
    module, url = pytest.importorskip(request.param), f"http://127.0.0.1:{server.server_port}"
    options = {"skip_instance_cache": True, "use_listings_cache": False}
    if request.param == "s3fs":
        config = {"retries": {"max_attempts": 0}, "region_name": "us-east-1"}
        fs = module.S3FileSystem(anon=True, endpoint_url=url, config_kwargs=config, **options)
        fs.retries = 1
    elif request.param == "gcsfs":
        fs = module.core.GCSFileSystem(token="anon", endpoint_url=url, **options)
        request_once = type(fs)._request.__wrapped__
        fs._request = lambda *args, **kwargs: request_once(fs, *args, **kwargs)
    else:
        connection = f"AccountName=test;AccountKey=dGVzdA==;BlobEndpoint={url}/test"
        fs = module.AzureBlobFileSystem(connection_string=connection, **options)
        fs.service_client._config.retry_policy.total_retries = 0
    return fs


@pytest.fixture
def classify_error(fs, server, monkeypatch, caplog):
    """A function that returns how `call_with_retry` treats an operation that always fails."""
    monkeypatch.setattr(filesystem, "reachable_types", set())
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=lambda _: None))

    def classify_error(operation, status, code):
        server.error, results = (status, code), iter([OPERATIONS[operation], lambda _: None])
        try:
            filesystem.call_with_retry(fs, PATH, lambda: next(results)(fs))
        except FileNotFoundError:
            return "missing"
        except ResourceError as error:
            return "denied" if "check the credentials" in str(error) else "permanent"
        return "transient" if RETRY_MESSAGE in caplog.text else "ignored"

    return classify_error


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    ("status", "code", "expected"),
    [
        (0, "", "transient"),
        (400, "UnlistedCode", "permanent"),
        (401, "UnlistedCode", "denied"),
        (403, "UnlistedCode", "denied"),
        (404, "UnlistedCode", "missing"),
        *((status, "UnlistedCode", "transient") for status in (429, 500, 502, 503, 504)),
    ],
)
def test_error_is_classified_by_http_status(operation, status, code, expected, classify_error):
    assert classify_error(operation, status, code) == expected


@pytest.mark.parametrize("fs", ["s3fs"], indirect=True)
@pytest.mark.parametrize(
    ("status", "code", "expected"),
    [
        (400, "RequestTimeout", "transient"),
        (400, "ExpiredToken", "denied"),
        (409, "OperationAborted", "transient"),
        (409, "ConditionalRequestConflict", "transient"),
        (412, "PreconditionFailed", "permanent"),
    ],
)
def test_s3_error_code_overrides_http_status(status, code, expected, classify_error):
    assert classify_error("write", status, code) == expected
