"""Directories on any fsspec file system, with atomic writes, checksums and versioned manifests."""

import fcntl
import hashlib
import json
import posixpath
import re
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from distmc.errors import CorruptFileError, DistmcError
from distmc.storage import filesystem
from distmc.storage.filesystem import Location, call_with_retry, open_filesystem, wrap_write_errors
from distmc.storage.mmap import CHUNK_BYTES, PageReleasingFile, compute_checksum, map_file
from distmc.storage.node_cache import get_node_cache

FORMAT_VERSION = 5
MANIFEST = "manifest.json"


def compute_key(*inputs: Any) -> str:
    """Return a 16-digit hex cache key of the JSON-serializable `inputs` and `FORMAT_VERSION`."""
    text = json.dumps([FORMAT_VERSION, *inputs], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class ChecksummedFile(NamedTuple):
    """A file named `stem.checksum.suffix`, which can be verified without a manifest."""

    stem: str
    checksum: str
    suffix: str

    @property
    def name(self) -> str:
        return ".".join(self)


class StorageDirectory:
    """A local or remote directory. It has an absolute path and can be pickled for workers."""

    def __init__(self, uri: "Location | StorageDirectory | tuple[Any, str]") -> None:
        """Open `uri`, which may also be a file system and a path within it."""
        self.fs: fsspec.AbstractFileSystem
        self.path: str
        uri = (uri.fs, uri.path) if isinstance(uri, StorageDirectory) else uri
        self.fs, self.path = uri if isinstance(uri, tuple) else open_filesystem(uri)
        self.is_local = isinstance(self.fs, LocalFileSystem)

    def __getstate__(self) -> tuple[dict[str, Any], bool]:
        return vars(self), type(self.fs) in filesystem.reachable_types

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        vars(self).update(state[0])
        if state[1]:  # a new worker inherits the driver's retry timeout
            filesystem.reachable_types.add(type(self.fs))

    def __str__(self) -> str:
        return filesystem.format_uri(self.fs, self.path)

    def __truediv__(self, name: str) -> "StorageDirectory":
        child = StorageDirectory(self)
        child.path = self._join_path(name)
        return child

    def _join_path(self, name: str) -> str:
        return posixpath.join(self.path, name)

    def _call_with_retry(self, name: str, operation: Callable[[str], Any]) -> Any:
        return call_with_retry(self.fs, path := self._join_path(name), lambda: operation(path))

    def has_entry(self, name: str) -> bool:
        """Return whether the file or subdirectory `name` exists."""
        return filesystem.get_entry_type(self.fs, self._join_path(name)) is not None

    def list_names(self) -> list[str]:
        """Return the sorted entry names, or an empty list if the directory does not exist."""
        try:
            paths = self._call_with_retry("", lambda path: self.fs.ls(path, detail=False))
        except FileNotFoundError:
            return []
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths)

    def list_checksummed_files(self, suffix: str) -> list[ChecksummedFile]:
        """Return the files named `stem.checksum.suffix` for the given `suffix`, sorted by name."""
        pattern = re.compile(rf"(.+)\.([0-9a-f]{{8}})\.({suffix})")
        matches = map(pattern.fullmatch, self.list_names())
        return [ChecksummedFile(*match.groups()) for match in matches if match]

    def remove_file(self, name: str) -> None:
        """Remove the file `name` if it exists."""
        with suppress(FileNotFoundError):
            self._call_with_retry(name, self.fs.rm_file)

    def remove_recursively(self) -> None:
        """Remove this directory and its content, if it exists."""
        with suppress(FileNotFoundError):
            self._call_with_retry("", lambda path: self.fs.rm(path, recursive=True))

    def remove_temporary_files(self, prefix: str = "") -> None:
        """Remove unlocked temporary files from the subdirectories that match the glob `prefix`.

        A temporary file is unlocked only if its writer was killed. Remote directories have none.
        """
        paths = Path(self.path).glob(f"{prefix}.{'[0-9a-f]' * 32}.part") if self.is_local else ()
        for path in paths:
            with suppress(OSError), path.open("ab") as file:
                if _try_lock(file):
                    path.unlink()

    def remove_if_empty(self) -> None:
        """Remove this directory if it is local and has no entries."""
        if self.is_local:  # object stores have no empty directories
            with suppress(OSError):
                self.fs.rmdir(self.path)

    def read_bytes(self, name: str, checksum: str | None = None) -> bytes:
        """Return the content of the file `name`.

        If `checksum` is given, raises `CorruptFileError` for a missing file or a checksum mismatch.
        Otherwise, raises `FileNotFoundError` for a missing file.
        """
        if checksum is None:
            return self._call_with_retry(name, self.fs.cat_file)
        with suppress(FileNotFoundError):
            if compute_checksum(content := self.read_bytes(name)) == checksum:
                return content
        raise self.create_corruption_error(name)

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        return self._call_with_retry(
            name, lambda path: self.fs.cat_file(path, start=start, end=stop)
        )

    def map_bytes(
        self, name: str, checksum: str, refresh: bool = False, copy: bool = False
    ) -> pa.Buffer:
        """Memory-map a file. A remote file is downloaded once per node, into the node cache.

        Args:
            refresh: Download the file even if it is cached, to verify the remote copy.
            copy: Map a cached copy of a local file too.

        Raises:
            CorruptFileError: The file is missing or does not match `checksum`.
        """

        def is_valid(content: pa.Buffer) -> bool:
            return compute_checksum(content) == checksum

        def download_file(target: Path) -> None:
            try:
                self._call_with_retry(name, lambda path: self.fs.get_file(path, str(target)))
            except FileNotFoundError:
                raise self.create_corruption_error(name) from None

        key = f"{self / name} {checksum}"
        if self.is_local and not copy:
            with suppress(FileNotFoundError):
                if is_valid(content := map_file(Path(self._join_path(name)))):
                    return content
        elif content := get_node_cache().map_bytes(key, download_file, is_valid, refresh):
            return content
        raise self.create_corruption_error(name)

    def map_table(self, name: str, checksum: str, refresh: bool = False) -> pa.Table:
        """Memory-map the Arrow IPC file `name`. Arguments and exceptions are as in `map_bytes`."""
        return pa.ipc.open_file(self.map_bytes(name, checksum, refresh)).read_all()

    def load_table(self, name: str, checksum: str) -> pa.Table:
        """Like `map_table`, but read from a copy, in memory or in the node cache.

        A writer such as `cp` truncates the file in place, after which reading a mapping of it
        would kill the process with SIGBUS.
        """
        path = Path(self._join_path(name))
        if self.is_local and path.is_file() and path.stat().st_size <= CHUNK_BYTES:
            return pa.ipc.open_file(self.read_bytes(name, checksum)).read_all()
        return pa.ipc.open_file(self.map_bytes(name, checksum, copy=True)).read_all()

    def create_corruption_error(self, name: str) -> CorruptFileError:
        """Return the exception for a file `name` that is missing or fails its checksum."""
        return CorruptFileError(f"{self / name} is missing or corrupt")

    def write_bytes(self, name: str, content: bytes | memoryview) -> None:
        """Write `content` to the file `name` atomically. Raises `ResourceError` on failure."""
        if self.is_local:
            with self.write_atomically(name) as path:
                path.write_bytes(content)
        else:
            with wrap_write_errors(self / name):
                self._call_with_retry(name, lambda path: self.fs.pipe_file(path, bytes(content)))

    def create_file(self, name: str, content: bytes) -> bool:
        """Write `content` to `name` unless it exists; return whether the file now has `content`."""
        try:
            self._call_with_retry(name, lambda p: self.fs.pipe_file(p, content, mode="create"))
        except DistmcError:
            # The error for an existing object differs between object stores.
            if not self.has_entry(name):
                raise
            return self.read_bytes(name) == content
        return True

    def write_checksummed_file(
        self, stem: str, suffix: str, content: bytes | memoryview
    ) -> ChecksummedFile:
        """Write `content` to `stem.checksum.suffix`, and return the parts of that file name."""
        file = ChecksummedFile(stem, compute_checksum(content), suffix)
        self.write_bytes(file.name, content)
        return file

    @contextmanager
    def write_atomically(self, name: str) -> Iterator[Path]:
        """Yield a temporary local path, and move or upload it to `name` if the block succeeds."""
        with self._create_temporary_file(name) as path:
            yield path
            self._publish_file(path, name)

    def write_table(self, name: str, table: pa.Table | pa.RecordBatchReader) -> str:
        """Write `table` to `name` as uncompressed Arrow IPC, and return the file's checksum."""
        with self.write_atomically(name) as path:
            return _write_arrow(path, table)

    def write_checksummed_table(self, stem: str, table: pa.Table) -> ChecksummedFile:
        """Write `table` to `stem.checksum.arrow`, and return the parts of that file name."""
        with self._create_temporary_file(stem) as path:
            file = ChecksummedFile(stem, _write_arrow(path, table), "arrow")
            self._publish_file(path, file.name)
        return file

    @contextmanager
    def _create_temporary_file(self, name: str) -> Iterator[Path]:
        """Yield a locked local file for the content of `name`, and remove it on exit."""
        target = Path(self._join_path(name))
        staging = nullcontext(target.parent) if self.is_local else create_temporary_directory()
        with staging as parent, wrap_write_errors(target if self.is_local else parent):
            parent.mkdir(parents=True, exist_ok=True)
            with (path := parent / f".{uuid.uuid4().hex}.part").open("wb") as file:
                _try_lock(file)
                try:
                    yield path
                finally:
                    with suppress(OSError):
                        path.unlink()

    def _publish_file(self, source: Path, name: str) -> None:
        if self.is_local:
            source.replace(self._join_path(name))
        else:
            self._call_with_retry(name, lambda path: self.fs.put_file(str(source), path))

    def write_manifest(
        self, artifact_type: str, fields: dict, name: str = MANIFEST, version: int = FORMAT_VERSION
    ) -> None:
        """Write `fields` to `name` as JSON, with `artifact_type`, `version` and a checksum.

        Call this after writing the other files, because readers treat a directory without a
        manifest as incomplete.
        """
        manifest = {"kind": artifact_type, "format": version, **fields}
        manifest["checksum"] = compute_checksum(json.dumps(fields).encode())
        self.write_bytes(name, json.dumps(manifest, indent=1).encode())

    def read_manifest(
        self, artifact_type: str, name: str = MANIFEST, versions: Collection = (FORMAT_VERSION,)
    ) -> dict[str, Any] | None:
        """Return the `fields` passed to `write_manifest`.

        Returns None if the manifest is missing, corrupt or of another `artifact_type`. Raises
        `DistmcError` if its format version is not in `versions`.
        """
        try:
            fields = json.loads(self.read_bytes(name))
        except (FileNotFoundError, ValueError):
            return None
        if not isinstance(fields, dict) or fields.pop("kind", None) != artifact_type:
            return None
        if (version := fields.pop("format", None)) not in versions:
            raise DistmcError(
                f"{self} has format version {version}, but this distmc reads version "
                f"{max(versions)}: upgrade distmc, or recreate it with this release"
            )
        checksum = fields.pop("checksum", None)
        return fields if compute_checksum(json.dumps(fields).encode()) == checksum else None


def _write_arrow(path: Path, table: pa.Table | pa.RecordBatchReader) -> str:
    """Write `table` to `path` as an Arrow IPC file, and return the file's checksum."""
    with PageReleasingFile(path, "wb") as file, pa.ipc.new_file(file, table.schema) as writer:
        for batch in table.to_batches() if isinstance(table, pa.Table) else table:
            writer.write_batch(batch)
    return compute_checksum(map_file(path))


def _try_lock(file: IO[bytes]) -> bool:
    """Take an exclusive lock on `file`, held until it is closed or the process exits.

    Returns False if `file` is already locked or the file system does not support locks.
    """
    with suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield the path of a new local directory, and remove it recursively on exit."""
    with tempfile.TemporaryDirectory(prefix="distmc-") as directory:
        yield Path(directory)
