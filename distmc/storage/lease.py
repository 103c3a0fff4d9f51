"""An exclusive lease on an object store directory, which expires if its owner terminates.

The owner creates the next generation's file with a conditional write, and rewrites it every
RENEWAL_SECONDS. A file unchanged for TIMEOUT_SECONDS has expired, so clock skew does not matter.
"""

import re
import threading
import time
import uuid
from contextlib import suppress
from typing import Self

from distmc.errors import DistmcError
from distmc.storage.directory import StorageDirectory

LEASE_PREFIX = ".distmc-lease-"
RENEWAL_SECONDS, TIMEOUT_SECONDS = 2.0, 12.0
_FILE_PATTERN = re.compile(rf"{re.escape(LEASE_PREFIX)}(\d+)")


class LeaseError(DistmcError):
    """Another process holds the lease."""


class Lease:
    """A context manager that locks `directory`. `conflict_message` is the text of `LeaseError`."""

    def __init__(self, directory: StorageDirectory, conflict_message: str) -> None:
        self._directory, self._message = directory, conflict_message
        self._generation, self._released = 0, threading.Event()
        self._renewal_thread = threading.Thread(target=self._renew_lease, daemon=True)

    def __enter__(self) -> Self:
        """Acquire the lease after any stale one expires; raise `LeaseError` if it is in use."""
        previous = self._list_generations()
        if previous and self._is_renewed(max(previous)):
            raise LeaseError(self._message)
        self._generation = max(previous, default=0) + 1
        if not self._directory.create_file(self._file_name, uuid.uuid4().bytes):
            raise LeaseError(self._message)
        for generation in previous:
            self._directory.remove_file(f"{LEASE_PREFIX}{generation}")
        self._renewal_thread.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._released.set()
        # After an error the store may be unreachable. Do not block on it: the lease will expire.
        self._renewal_thread.join(None if error_type is None else RENEWAL_SECONDS)

    def require_ownership(self) -> None:
        """Raise `LeaseError` if the lease expired and another process acquired it."""
        if max(self._list_generations(), default=0) > self._generation:
            raise LeaseError(self._message)

    @property
    def _file_name(self) -> str:
        return f"{LEASE_PREFIX}{self._generation}"

    def _list_generations(self) -> list[int]:
        matches = map(_FILE_PATTERN.fullmatch, self._directory.list_names())
        return [int(match[1]) for match in matches if match]

    def _is_renewed(self, generation: int) -> bool:
        name, deadline = f"{LEASE_PREFIX}{generation}", time.monotonic() + TIMEOUT_SECONDS
        with suppress(FileNotFoundError):
            content = self._directory.read_bytes(name)
            while time.monotonic() < deadline:
                time.sleep(RENEWAL_SECONDS / 4)
                if self._directory.read_bytes(name) != content:
                    return True
        return False

    def _renew_lease(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS):
            with suppress(DistmcError):  # the run's own requests report a failing store
                self._directory.write_bytes(self._file_name, uuid.uuid4().bytes)
        with suppress(DistmcError):
            self._directory.remove_file(self._file_name)
