"""Training state, stored as safetensors files named by job key, epoch, step and checksum.

Partitioned tensors are in separate files, which each rank writes for its own rows. The main file
lists them and is written last, so a checkpoint exists only once it is complete.
"""

import json
import logging
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from distmc.errors import CorruptFileError
from distmc.models.base import EpochRecord
from distmc.runtime import collectives
from distmc.storage.directory import FORMAT_VERSION, ChecksummedFile, StorageDirectory
from distmc.training import checkpoint_shards
from distmc.training.checkpoint_shards import SUFFIX, Shard
from distmc.training.partition import RowPartition

TENSOR_GROUPS = ("best", "latest", "memory")
_STEM = re.compile(r"[0-9a-f]{16}-epochs-\d+-steps-\d+")

_log = logging.getLogger(__name__)


@dataclass
class Checkpoint:
    history: list[EpochRecord] = field(default_factory=list)
    steps: int = 0  # completed in the current epoch
    seconds: float = 0.0  # elapsed in the current epoch
    best_epoch: int = 0
    best: dict[str, Tensor] = field(default_factory=dict)  # the weights after `best_epoch`
    latest: dict[str, Tensor] = field(default_factory=dict)
    memory: dict[str, Tensor] = field(default_factory=dict)  # optimizer or Gibbs sampler state

    def __str__(self) -> str:
        epoch_count = len(self.history)
        if self.steps:
            return f"step {self.steps:,} of epoch {epoch_count + 1}"
        return f"epoch {epoch_count}"

    def select_tensors(self, group: str, names: Collection[str]) -> dict[str, Tensor]:
        return {name: t for name, t in getattr(self, group).items() if name in names}

    def to_bytes(self, names: Collection[str] = (), shards: Collection[Shard] = ()) -> bytes:
        """Serialize the main file. Of the tensors `names`, it has no rows: `shards` hold them."""
        fields = dict(vars(self))
        tensors = {
            f"{group}/{name}": tensor[:0] if name in names else tensor
            for group in TENSOR_GROUPS
            for name, tensor in fields.pop(group).items()
        }
        if shards:
            fields |= {"sharded_names": sorted(names), "shards": list(shards)}
        tensors["notes"] = torch.frombuffer(
            bytearray(json.dumps(fields).encode()), dtype=torch.uint8
        )
        return safetensors.torch.save(tensors, {"distmc_format": str(FORMAT_VERSION)})

    @classmethod
    def from_bytes(cls, content: bytes) -> tuple["Checkpoint", list[str], list[Shard]]:
        """Return the checkpoint and the arguments of its `to_bytes`."""
        tensors = safetensors.torch.load(content)
        fields = json.loads(tensors.pop("notes").numpy().tobytes())
        names, shards = fields.pop("sharded_names", []), fields.pop("shards", [])
        state = cls(**fields)
        for path, tensor in tensors.items():
            group, name = path.split("/", 1)
            getattr(state, group)[name] = tensor
        return state, names, [Shard(*shard) for shard in shards]


class CheckpointStore(NamedTuple):
    """The checkpoints of one job: the latest, and its predecessor as a fallback for corruption."""

    directory: StorageDirectory
    key: str

    def list_files(self) -> list[ChecksummedFile]:
        """Return the main files of the job's checkpoints, oldest first."""
        return [file for file in self._list_all_files() if _STEM.fullmatch(file.stem)]

    def format_stem(self, state: Checkpoint) -> str:
        return f"{self.key}-epochs-{len(state.history):06d}-steps-{state.steps:09d}"

    def write_checkpoint(self, stem: str, content: bytes) -> None:
        """Write a main file, and remove the files of all older checkpoints but the last."""
        self.directory.write_checksummed_file(stem, SUFFIX, content)
        older = [file for file in self._list_all_files() if file.stem < stem]
        main_files = [file for file in older if _STEM.fullmatch(file.stem)]
        kept_prefixes = tuple(file.stem for file in main_files[-1:])
        shard_files = [
            f for f in older if f not in main_files and not f.stem.startswith(kept_prefixes)
        ]
        for file in main_files[:-1] + shard_files:
            self.directory.remove_file(file.name)

    def write_sharded_checkpoint(
        self, state: Checkpoint, partition: RowPartition, process_group: Any
    ) -> bool:
        """Write this rank's shards, and on rank 0 the main file. All ranks must call this.

        Returns False if another rank failed, in which case no main file is written.
        """
        stem, names, rows = self.format_stem(state), partition.tensor_names, partition.local_rows
        groups = [group for group in TENSOR_GROUPS if state.select_tensors(group, names)]
        shards = checkpoint_shards.plan_shards(groups, partition)
        checksums = [-1] * len(shards)
        try:
            for n, shard in enumerate(shards):
                if shard.start in rows:
                    tensors = state.select_tensors(shard.group, names)
                    checksum = checkpoint_shards.write_shard(
                        self.directory, stem, shard, tensors, rows
                    )
                    checksums[n] = int(checksum, 16)
        finally:  # the other ranks wait for this call
            checksums = collectives.find_maximum(checksums, process_group)
        if (is_complete := min(checksums) >= 0) and collectives.get_rank() == 0:
            shards = [
                s._replace(checksum=f"{c:08x}") for s, c in zip(shards, checksums, strict=True)
            ]
            self.write_checkpoint(stem, state.to_bytes(names, shards))
        return is_complete

    def load_latest_checkpoint(
        self, partition: RowPartition | None = None, groups: Collection[str] = TENSOR_GROUPS
    ) -> Checkpoint | None:
        """Return the newest checkpoint that is valid on all ranks, and delete newer corrupt ones.

        Loads only the tensor `groups`, and with a `partition`, only this rank's rows.
        """
        files = self.list_files()
        while True:
            state, file = None, files.pop() if files else None
            try:
                state = self._read_checkpoint(file, partition, groups) if file else None
            except CorruptFileError as error:
                _log.warning(f"{error}; falling back to the previous checkpoint, if there is one")
            checksum = int(file.checksum, 16) if file else -1
            is_corrupt, high, low = collectives.find_maximum([int(not state), checksum, -checksum])
            if high != -low:  # such as from a stale NFS listing
                raise RuntimeError(f"the ranks list different checkpoints in {self.directory}")
            if file is None or not is_corrupt:
                return state
            if collectives.get_rank() == 0:
                self.directory.remove_file(file.name)

    def _read_checkpoint(
        self, file: ChecksummedFile, partition: RowPartition | None, groups: Collection[str]
    ) -> Checkpoint:
        content = self.directory.read_bytes(file.name, file.checksum)
        state, names, shards = Checkpoint.from_bytes(content)
        for group in set(TENSOR_GROUPS).difference(groups):
            setattr(state, group, {})
        for group in groups:
            tensors = getattr(state, group)
            if shards:
                rows = partition.local_rows if partition else range(shards[-1].stop)
                empty = state.select_tensors(group, names)
                targets = {name: t.new_empty(len(rows), *t.shape[1:]) for name, t in empty.items()}
                for shard in (shard for shard in shards if shard.group == group):
                    checkpoint_shards.read_shard(self.directory, file.stem, shard, targets, rows)
                tensors |= targets
            elif partition:
                complete = state.select_tensors(group, partition.tensor_names)
                tensors |= {name: partition.take_local_rows(t) for name, t in complete.items()}
        return state

    def _list_all_files(self) -> list[ChecksummedFile]:
        return [file for file in list_checkpoints(self.directory) if file.stem.startswith(self.key)]


def list_checkpoints(directory: StorageDirectory) -> list[ChecksummedFile]:
    """Return the main files and the shards of all jobs' checkpoints."""
    pattern = rf"{_STEM.pattern}(-({'|'.join(TENSOR_GROUPS)})-\d+)?"
    return [
        file
        for file in directory.list_checksummed_files(SUFFIX)
        if re.fullmatch(pattern, file.stem)
    ]
