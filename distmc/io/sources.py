"""Resolve a data source to a list of files."""

import hashlib
import os
import re
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem

from distmc.errors import DistmcError
from distmc.io import dataframes, public_datasets, synthetic
from distmc.io.formats.table import create_temp_path
from distmc.io.lakes import copy_table
from distmc.io.listing import list_files
from distmc.storage.directory import StorageDirectory
from distmc.storage.filesystem import (
    call_with_retry,
    format_uri,
    get_entry_type,
    open_filesystem,
    wrap_write_errors,
)

READ_BYTES = 4 << 20  # per request to an object store

Data = Any  # a path, glob, directory or URL; `demo[:N]` or a public dataset; a frame or a matrix


@dataclass(frozen=True)
class DataPath(os.PathLike):
    """A path, glob or URL, as distinct from a string id. Unlike `Path`, it preserves URLs."""

    location: str

    def __fspath__(self) -> str:
        return self.location


@dataclass(frozen=True)
class File:
    """A file of a source."""

    name: str  # display name for messages
    path: Path
    member: str | None = None  # archive member to read; None for all members
    source: str = ""  # groups files by source when several sources are concatenated
    format: str | None = None  # lake table format, if `path` is a copy of a lake table
    version: str | None = None  # lake table version
    store: StorageDirectory | None = None  # the file's location, if other nodes can read it

    @property
    def partitions(self) -> dict[str, str]:
        """Return the keys and values of the parent Hive partition directories."""
        directories = re.sub(r"^(.*/)?[^/=]*/", "", self.name.partition("?")[0])
        pairs = re.findall(r"([^/=]+)=(?:__HIVE_DEFAULT_PARTITION__|([^/]*))/", directories)
        values = {key: unquote(value) for key, value in pairs}
        if all(map(values.get, ("year", "month", "day"))):
            return {"date": "{year}-{month:0>2}-{day:0>2}".format_map(values)} | values
        return values

    def get_size(self) -> int:
        return self.read_stream(lambda stream: stream.seek(0, os.SEEK_END))

    def read_stream[Result](self, read: Callable[[IO[bytes]], Result]) -> Result:
        """Return `read(stream)`, for a seekable stream of the file; retry on transient errors."""

        def open_and_read() -> Result:
            stream = store.fs.open(store.path, block_size=READ_BYTES) if store else None
            with stream or self.path.open("rb") as content:
                return read(content)

        store = self.store
        return call_with_retry(store.fs, store.path, open_and_read) if store else open_and_read()

    def compute_digest(self) -> str:
        """Return the lake table version or the file's SHA-256, plus its partition values."""
        digest = self.version or self.read_stream(_compute_sha256)
        return digest + "".join(map(str, self.partitions.items()))

    def download_file(self, temp_dir: Path) -> "File":
        """Return the file with a local `path`, in `temp_dir` if it is remote."""
        if (store := self.store) is None or store.is_local:
            return self
        path = create_temp_path(temp_dir)
        call_with_retry(store.fs, store.path, partial(store.fs.get_file, store.path, str(path)))
        return replace(self, path=path, store=None)

    def upload_file(self, directory: StorageDirectory) -> "File":
        """Return the file in a store: a copy in `directory`, unless it already is in one."""
        if self.store:
            return self
        store = directory / uuid.uuid4().hex
        call_with_retry(store.fs, store.path, lambda: store.fs.put_file(str(self.path), store.path))
        return replace(self, path=Path(store.path), store=store)


@dataclass(frozen=True)
class Source:
    """The files of one `Data` argument."""

    name: str
    files: tuple[File, ...]
    library: str | None = None  # data frame library; None for files


def is_location(data: Data) -> bool:
    """Return whether `data` is a string or path, as opposed to in-memory data."""
    return isinstance(data, str | os.PathLike)


def fetch_source(data: Data, temp_dir: Path, shared: StorageDirectory | None = None) -> Source:
    """Return `data` as local files, writing remote and in-memory data to `temp_dir`.

    Files in the same type of object store as the directory `shared` are not downloaded.
    """
    with wrap_write_errors(temp_dir):
        return _fetch_source(data, temp_dir, shared)


def _fetch_source(data: Data, temp_dir: Path, shared: StorageDirectory | None) -> Source:
    if not is_location(data):
        name = "the data frame"
        pq.write_table(dataframes.to_arrow(data), path := create_temp_path(temp_dir))
    elif size := re.fullmatch(r"demo(?::(\d+))?", name := os.fspath(data)):
        if (rating_count := int(size[1] or synthetic.DEFAULT_RATINGS)) < synthetic.MIN_RATINGS:
            raise DistmcError(f"{name}: the demo requires at least {synthetic.MIN_RATINGS} ratings")
        synthetic.write_demo(path := create_temp_path(temp_dir), rating_count)
    elif name in public_datasets.DATASETS and not Path(name).exists():
        member = public_datasets.DATASETS[name].member
        return Source(name, (File(name, public_datasets.fetch_dataset(name), member),))
    else:
        return Source(name, tuple(_fetch_files(name, temp_dir, shared)))
    return Source(name, (File(name, path),), dataframes.get_library(data))


def _fetch_files(uri: str, temp_dir: Path, shared: StorageDirectory | None) -> Iterator[File]:
    fs, root = open_filesystem(uri)
    paths, format = list_files(fs, root)
    if not paths:
        exists = get_entry_type(fs, root)
        raise DistmcError(f"no data files in directory {uri}" if exists else f"no such file: {uri}")
    for path in paths:
        name = uri if path == root else format_uri(fs, path)
        if format:
            local, version = copy_table(fs, path, format, temp_dir)
            yield File(name, local, format=format, version=version)
        elif isinstance(fs, LocalFileSystem):
            yield File(name, Path(path))
        else:
            file = File(name, Path(path), store=StorageDirectory((fs, path)))
            yield file if shared and type(shared.fs) is type(fs) else file.download_file(temp_dir)


def _compute_sha256(stream: Any) -> str:
    return hashlib.file_digest(stream, "sha256").hexdigest()
