"""A size-bounded LRU disk cache of remote and generated files, shared within a node."""

import fcntl
import hashlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO

import filelock
import pyarrow as pa

from distmc.errors import DistmcError
from distmc.storage.filesystem import wrap_write_errors
from distmc.storage.mmap import compute_checksum, map_file

DEFAULT_GIB = 8
# Eviction lists every file, so it runs only after downloads total 1/64 of the size limit.
EVICTIONS_PER_FILL = 64


class FileCache:
    """An LRU cache of files in `directory`, whose total size is limited to about `max_bytes`."""

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self.directory, self.max_bytes = directory, max_bytes
        self._files_directory = directory / "files"
        self._bytes_until_eviction = 0

    def map_bytes(
        self,
        key: str,
        download: Callable[[Path], None],
        is_valid: Callable[[pa.Buffer], bool],
        refresh: bool = False,
    ) -> pa.Buffer | None:
        """Memory-map the file cached under `key`.

        Calls `download` on a cache miss, if the cached copy fails `is_valid`, or with `refresh`.
        Returns None if the downloaded file fails `is_valid`.
        """
        return self._map_entry(_hash_key(key), download, is_valid, refresh)

    def _map_entry(
        self,
        name: str,
        download: Callable[[Path], None],
        is_valid: Callable[[pa.Buffer], bool],
        refresh: bool = False,
    ) -> pa.Buffer | None:
        path = self._files_directory / name
        with wrap_write_errors(self.directory):
            self._create_directories()
            with filelock.FileLock(self.directory / f"lock-{name[:2]}"):  # one download per node
                with suppress(FileNotFoundError):
                    os.utime(path)
                    if not refresh and is_valid(content := map_file(path)):
                        return content
                return self._add_file(path, download, is_valid)

    def map_generated_file(self, key: str, write: Callable[[Path], None]) -> pa.Buffer:
        """Memory-map the file cached under `key`, which `write` creates on a cache miss.

        The file may exceed `max_bytes`: it is evicted only after the result is garbage-collected.
        """

        def write_with_checksum(path: Path) -> None:
            write(path)
            with path.open("ab") as file:
                file.write(compute_checksum(map_file(path)).encode())

        def is_valid(content: pa.Buffer) -> bool:
            return compute_checksum(content[:-8]).encode() == content[-8:].to_pybytes()

        # `write` may download files, so this name must not share a lock with their hex names.
        name = f"g{_hash_key(key)}"
        with wrap_write_errors(self.directory):
            self._create_directories()
            pin = self._get_pin_path(name).open("ab")
        fcntl.flock(pin, fcntl.LOCK_SH)
        if (content := self._map_entry(name, write_with_checksum, is_valid)) is None:
            raise DistmcError(f"a file in {self.directory} changed; change DISTMC_CACHE")
        weakref.finalize(content, self._unpin_file, pin)
        return content

    def _get_pin_path(self, name: str) -> Path:
        return self.directory / f"pin-{name[:2]}"  # a bounded number of files, like the locks

    def _unpin_file(self, pin: IO[bytes]) -> None:
        pin.close()
        with suppress(OSError):
            self._evict_files()

    def _is_pinned(self, name: str) -> bool:
        with suppress(FileNotFoundError), self._get_pin_path(name).open("r+b") as pin:
            try:
                fcntl.flock(pin, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def _add_file(
        self, path: Path, download: Callable[[Path], None], is_valid: Callable[[pa.Buffer], bool]
    ) -> pa.Buffer | None:
        # One temporary file per lock, so a killed process's file is reused by the next download.
        temporary = self.directory / f"download-{path.name[:2]}"
        try:
            temporary.unlink(missing_ok=True)
            download(temporary)
            if not is_valid(content := map_file(temporary)):
                return None
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
        self._bytes_until_eviction -= content.size
        if self._bytes_until_eviction < 0:
            self._evict_files()
        return content

    def _create_directories(self) -> None:
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        if self.directory.lstat().st_uid != os.getuid():
            raise DistmcError(f"{self.directory} belongs to another user; change DISTMC_CACHE")
        self._files_directory.mkdir(0o700, exist_ok=True)

    def _evict_files(self) -> None:
        """Remove the least recently used files. Existing mappings of them stay valid."""
        files = []
        for path in self._files_directory.iterdir():
            with suppress(FileNotFoundError):
                if not self._is_pinned(path.name):
                    files.append(((stat := path.stat()).st_mtime_ns, stat.st_size, path))
        total_bytes = sum(size for _, size, _ in files)
        limit = min(self.max_bytes, (total_bytes + shutil.disk_usage(self.directory).free) // 2)
        for _, size, path in sorted(files):
            if total_bytes <= limit:
                break
            path.unlink(missing_ok=True)
            total_bytes -= size
        self._bytes_until_eviction = limit // EVICTIONS_PER_FILL


def _hash_key(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def get_node_cache() -> FileCache:
    """Return the cache that DISTMC_CACHE and DISTMC_CACHE_GIB configure."""
    parent = os.environ.get("DISTMC_CACHE") or tempfile.gettempdir()
    return _open_cache(parent, os.environ.get("DISTMC_CACHE_GIB") or str(DEFAULT_GIB))


@cache
def _open_cache(parent: str, gib: str) -> FileCache:
    try:
        max_bytes = int(float(gib) * 2**30)
    except (ValueError, OverflowError):
        raise DistmcError(f"DISTMC_CACHE_GIB={gib} is not a number") from None
    return FileCache(Path(parent, f"distmc-cache-{os.getuid()}"), max_bytes)
