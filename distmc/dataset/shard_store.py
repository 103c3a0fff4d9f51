"""Writes, lists and reads shard files and their manifest."""

import logging
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

import pyarrow as pa

from distmc.dataset.shards import SampledShards, serialize_shard
from distmc.errors import CorruptFileError, DistmcError
from distmc.storage.directory import ChecksummedFile, StorageDirectory
from distmc.storage.mmap import compute_checksum

ARTIFACT_TYPE, SUFFIX = "distmc-subgraphs", "arrow"

_log = logging.getLogger(__name__)


class ShardId(NamedTuple):
    split: str
    pass_index: int
    shard_index: int

    @property
    def stem(self) -> str:
        return f"pass-{self.pass_index}-shard-{self.shard_index:05d}"


@dataclass(frozen=True)
class StoredShards:
    directory: StorageDirectory
    split: str
    sizes: list[int]
    checksums: list[list[str | None]]  # [pass_index][shard_index]; None if the shard is not stored
    source: Callable[[], SampledShards] | None = None  # resamples missing and corrupt shards
    write_through: Container[ShardId] = ()  # shards to store when they are first sampled

    @property
    def pass_count(self) -> int:
        return len(self.checksums)

    def select_complete_passes(self) -> "StoredShards":
        """Return a copy with only the leading fully stored passes; raise `DistmcError` if none."""
        if not (complete := list(takewhile(all, self.checksums))):
            raise DistmcError(
                f"{self.directory} has no complete pass, only the shards that a run trained on; "
                "`distmc prepare` writes the rest, if they fit in sampling.budget_gib"
            )
        return replace(self, checksums=complete)

    def read_shard(self, shard: int, data_pass: int) -> pa.RecordBatch:
        """Read a shard, resampling it from `source` if it is missing or corrupt.

        Raises `CorruptFileError` if it is corrupt and `source` is None.
        """
        directory, pass_index = self.directory / self.split, data_pass % self.pass_count
        shard_id = ShardId(self.split, pass_index, shard)
        if (checksum := self.checksums[pass_index][shard]) is None:
            assert self.source is not None
            subgraphs = self.source().read_shard(shard, pass_index)
            if shard_id in self.write_through:
                self.checksums[pass_index][shard] = write_shard(self.directory, shard_id, subgraphs)
            return subgraphs
        file = ChecksummedFile(shard_id.stem, checksum, SUFFIX)
        try:
            content = directory.map_bytes(file.name, file.checksum)
        except CorruptFileError as error:
            if self.source is None:
                message = f"{error}; delete {self.directory}, and rerun `distmc prepare`"
                raise CorruptFileError(message) from None
            _log.warning(f"{error}; resampling the shard")
            subgraphs = self.source().read_shard(shard, pass_index)
            if compute_checksum(repaired := serialize_shard(subgraphs)) == file.checksum:
                with suppress(DistmcError):  # shared shards may be read-only
                    directory.write_bytes(file.name, repaired)
            return subgraphs
        options = pa.ipc.IpcReadOptions(use_threads=False)
        return pa.ipc.open_file(content, options=options).get_batch(0)


def write_shard(directory: StorageDirectory, shard: ShardId, subgraphs: pa.RecordBatch) -> str:
    """Write `subgraphs` to the file of `shard` under `directory`, and return its checksum."""
    content = serialize_shard(subgraphs)
    return (directory / shard.split).write_checksummed_file(shard.stem, SUFFIX, content).checksum


def scan_shards(directory: StorageDirectory, split: str, source: SampledShards) -> StoredShards:
    """Return the shards of `split` from the files in `directory`, without a manifest."""
    files = (directory / split).list_checksummed_files(SUFFIX)
    by_stem, sizes = {file.stem: file.checksum for file in files}, source.sizes
    checksums = [
        [by_stem.get(ShardId(split, pass_index, index).stem) for index in range(len(sizes))]
        for pass_index in range(source.pass_count)
    ]
    return StoredShards(directory, split, sizes, checksums, lambda: source)


def write_shard_manifest(
    directory: StorageDirectory, provenance: dict, splits: Iterable[StoredShards]
) -> None:
    """Write the manifest of `directory`, with `provenance` and the checksums of `splits`."""
    listing = {s.split: {"sizes": s.sizes, "checksums": s.checksums} for s in splits}
    directory.write_manifest(ARTIFACT_TYPE, {**provenance, "parts": listing})


def open_shards(directory: StorageDirectory) -> dict[str, StoredShards] | None:
    """Return the stored splits by name, or None if `directory` has no manifest."""
    if (manifest := directory.read_manifest(ARTIFACT_TYPE)) is None:
        return None
    return {name: StoredShards(directory, name, **info) for name, info in manifest["parts"].items()}
