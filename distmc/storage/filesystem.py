"""File system access that retries transient errors and raises `ResourceError` for the others."""

import errno
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec
import tenacity
from fsspec.implementations.local import LocalFileSystem

from distmc.errors import DistmcError, ResourceError, redact_secrets

Location = str | Path

RETRY_TIMEOUT_SECONDS = 300
# Applies until a store first responds: before that, a wrong address is likelier than an outage.
INITIAL_RETRY_TIMEOUT_SECONDS = 20

# s3fs maps the S3 error codes that it knows to these errnos, and any other code to EIO.
_TRANSIENT_ERRNOS = {"EBUSY", "EREMOTEIO", "ETIMEDOUT", "ECOMM"}
_TRANSIENT_CLASSES = {
    *("ConnectionError", "TimeoutError"),
    *("HTTPClientError", "ResponseParserError"),  # botocore
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("ChecksumError", "TransportError"),  # gcsfs and google-auth
    *("ServiceRequestError", "ServiceResponseError", "IncompleteReadError"),  # azure-core
}
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)

reachable_types: set[type] = set()  # file system classes that have responded at least once
_logger = logging.getLogger(__name__)


def open_filesystem(uri: Location) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the file system of `uri` and the path within it."""
    # The client would parse embedded credentials as the bucket name and echo them in errors.
    if re.match(r"(s3a?|gc?s)://[^/]*:.*@", str(uri)):
        raise DistmcError(f"cannot open {uri}: set the credentials in the environment instead")
    try:
        # Other nodes write to the same store, so cached listings would be stale.
        return fsspec.url_to_fs(str(uri), use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise DistmcError(f"cannot open {uri}: {error}") from None


def format_uri(fs: fsspec.AbstractFileSystem, path: str) -> str:
    return path if isinstance(fs, LocalFileSystem) else fs.unstrip_protocol(path)


def call_with_retry(fs: fsspec.AbstractFileSystem, path: str, operation: Callable[[], Any]) -> Any:
    """Call the idempotent `operation` on `path`, retrying transient errors of a remote `fs`.

    Raises `FileNotFoundError` if `path` does not exist, and a `DistmcError` for any other failure.
    """
    uri, fs_type = format_uri(fs, path), type(fs)
    is_remote = fs_type is not LocalFileSystem
    timeout = RETRY_TIMEOUT_SECONDS if fs_type in reachable_types else INITIAL_RETRY_TIMEOUT_SECONDS

    def log_retry(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            cause = _format_cause(state.outcome.exception())
            _logger.warning(redact_secrets(f"{uri}: {cause}; retrying for up to {timeout} s"))

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: is_remote and _is_transient(error)),
        wait=tenacity.wait_random_exponential(0.25, max=5),
        stop=tenacity.stop_after_delay(timeout),
        before_sleep=log_retry,
        reraise=True,
    )
    try:
        result = retrying(operation)
    except Exception as error:
        is_missing = isinstance(error, FileNotFoundError | NotADirectoryError)
        if (is_missing or _get_http_status(error) == 404) and not _is_transient(error):
            reachable_types.add(fs_type)
            raise FileNotFoundError(_format_cause(error)) from None
        raise _convert_error(uri, error) from None
    reachable_types.add(fs_type)
    return result


def get_entry_type(fs: fsspec.AbstractFileSystem, path: str) -> str | None:
    """Return "file", "directory", or None if `path` does not exist.

    Unlike `fs.exists`, this does not report a path as missing during an outage.
    """
    try:
        return call_with_retry(fs, path, lambda: fs.info(path))["type"]
    except FileNotFoundError:
        return None


@contextmanager
def wrap_write_errors(location: object) -> Iterator[None]:
    """Re-raise an `OSError`, which omits the path, as a `ResourceError` naming `location`."""
    try:
        yield
    except OSError as error:
        raise _convert_error(location, error) from None


def _get_http_status(error: BaseException | None) -> int | None:
    """Return the HTTP status of the response that caused `error`, if there was one."""
    if error is None:
        return None
    for name in ("status", "status_code", "code"):  # of aiohttp, azure-core and gcsfs
        if isinstance(status := getattr(error, name, None), int):
            return status
    if isinstance(response := getattr(error, "response", None), dict):  # of botocore
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return _get_http_status(error.__cause__)


def _is_transient(error: BaseException | None) -> bool:
    if error is None:
        return False
    status, errno_name = _get_http_status(error), errno.errorcode.get(getattr(error, "errno", 0))
    return (
        status in _TRANSIENT_STATUSES
        or errno_name in _TRANSIENT_ERRNOS
        # S3 returns status 409 to a conditional write that overlaps another write.
        or (errno_name == "EIO" and status in (None, 409))
        or any(base.__name__ in _TRANSIENT_CLASSES for base in type(error).__mro__)
        or _is_transient(error.__cause__)
    )


def _format_cause(error: BaseException | None) -> str:
    # The HTTP file system wraps transient errors in FileNotFoundError.
    if isinstance(error, FileNotFoundError) and _is_transient(error):
        return _format_cause(error.__cause__)
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    # azure-core appends the request id, the error code and the response body, one per line.
    return " ".join(text.partition("\nContent: ")[0].split())


def _convert_error(uri: object, error: Exception) -> DistmcError:
    if isinstance(error, DistmcError):
        return error
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return ResourceError(f"no space left for {uri}; free disk space and rerun to resume")
    cause = _format_cause(error)
    # For status 403, gcsfs raises a plain OSError.
    is_denied = _get_http_status(error) in (401, 403) or cause.startswith("Forbidden: ")
    if is_denied or isinstance(error, PermissionError):
        return ResourceError(f"access to {uri} was denied ({cause}); check the credentials")
    return ResourceError(f"cannot use {uri}: {cause}")
