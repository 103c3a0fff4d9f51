"""The files that hold the partitioned tensors of a checkpoint, each a range of their rows.

They are in the safetensors format of `torch.distributed.checkpoint` (DCP), which reshards them on
loading. `dcp.save` is not used: it pickles its plans through collectives, and has no checksums.
"""

import json
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from distmc.storage.directory import ChecksummedFile, StorageDirectory, create_temporary_directory
from distmc.storage.filesystem import wrap_write_errors
from distmc.training.partition import RowPartition

SUFFIX = "safetensors"
MAX_SHARD_ROWS = 1 << 16  # bounds the memory for serializing a file


class Shard(NamedTuple):
    """The rows `start:stop` of the partitioned tensors in one tensor group of a checkpoint."""

    group: str
    start: int
    stop: int
    checksum: str = ""

    def get_file(self, stem: str) -> ChecksummedFile:
        return ChecksummedFile(f"{stem}-{self.group}-{self.start}", self.checksum, SUFFIX)


def plan_shards(groups: list[str], partition: RowPartition) -> list[Shard]:
    """Return the shards that all ranks write for `groups`, without checksums."""
    return [
        Shard(group, start, min(start + MAX_SHARD_ROWS, rows.stop))
        for rows in partition.ranges
        for start in rows[::MAX_SHARD_ROWS]
        for group in groups
    ]


def write_shard(
    directory: StorageDirectory, stem: str, shard: Shard, tensors: dict[str, Tensor], rows: range
) -> str:
    """Write `shard` from `tensors`, which hold the table's `rows`, and return its checksum."""
    chunks = {n: t[shard.start - rows.start : shard.stop - rows.start] for n, t in tensors.items()}
    offsets = {n: {"saved_offsets": _get_offsets(t, shard.start)} for n, t in chunks.items()}
    content = safetensors.torch.save(chunks, {"DCP_SHARDING_INFO": json.dumps(offsets)})
    return directory.write_checksummed_file(shard.get_file(stem).stem, SUFFIX, content).checksum


def read_shard(
    directory: StorageDirectory, stem: str, shard: Shard, tensors: dict[str, Tensor], rows: range
) -> None:
    """Copy the part of `shard` within the table's `rows` into `tensors`, which hold those rows.

    Raises `CorruptFileError` if the file is needed, and is missing or corrupt.
    """
    if max(shard.start, rows.start) >= min(shard.stop, rows.stop):
        return
    name = shard.get_file(stem).name
    content = directory.read_bytes(name, shard.checksum)
    with create_temporary_directory() as staging:  # DCP reads safetensors only from local files
        with wrap_write_errors(staging):
            (staging / name).write_bytes(content)
        _load_rows(staging, tensors, rows.start)


def _load_rows(directory: Path, tensors: dict[str, Tensor], start: int) -> None:
    import torch.distributed.checkpoint as dcp  # a slow import that few runs need
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    class RowPlanner(dcp.DefaultLoadPlanner):
        """Treats each plain tensor as the chunk of a larger one that begins at row `start`."""

        metadata: Any

        def create_local_plan(self) -> dcp.LoadPlan:
            items = []
            for name, tensor in tensors.items():
                offsets = torch.Size(_get_offsets(tensor, start))
                chunk = dcp.ChunkStorageMetadata(offsets, tensor.shape)
                stored = self.metadata.state_dict_metadata[name]
                items += create_read_items_for_chunk_list(name, stored, [chunk])
            return dcp.LoadPlan(items)

        def lookup_tensor(self, index: Any) -> Tensor:
            return tensors[index.fqn]

    reader = dcp.HuggingFaceStorageReader(str(directory))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # due to `no_dist`
        dcp.load(tensors, storage_reader=reader, planner=RowPlanner(), no_dist=True)


def _get_offsets(tensor: Tensor, row: int) -> list[int]:
    return [row] + [0] * (tensor.dim() - 1)
