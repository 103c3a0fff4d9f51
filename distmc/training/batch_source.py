"""The interface through which a trainer gets batches, and the sources that collate on the host."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from distmc.dataset.batch_sampler import DistributedBatchSampler, LocalBatch
from distmc.models.batch import Batch, map_tensors
from distmc.ops.backend import uses_numba
from distmc.runtime.executor import map_in_background, map_in_chunks
from distmc.training.device_memory import DeviceMemory

BATCHES_PER_CHUNK = 16


class BatchSource[Item](Protocol):
    def iterate_batches(self, start: int, stop: int) -> Iterator[Item]:
        """Yield this rank's batch, on its device, for each step from `start` to `stop`.

        Steps are counted across data passes. All ranks must call this method.
        """


@dataclass(frozen=True)
class HostLoader:
    """A `BatchSource` that collates ragged batches on the host and copies each to `device`."""

    sampler: DistributedBatchSampler
    collate: Callable[[LocalBatch], Batch]
    device: torch.device

    def iterate_batches(self, start: int, stop: int) -> Iterator[Batch]:
        local_batches = self.sampler.iterate_batches(start, stop)
        if uses_numba(torch.empty(0, device=self.device)):
            return map_in_chunks(self._load_batch, local_batches, BATCHES_PER_CHUNK)
        return map_in_background(self._load_batch, local_batches, thread_count=2, prefetch_count=4)

    def _load_batch(self, local_batch: LocalBatch) -> Batch:
        return self.collate(local_batch).to(self.device)


@dataclass(frozen=True)
class CachedLoader:
    """A `BatchSource` that caches the first batches of `source`, as far as they fit in `memory`."""

    source: BatchSource[Batch]
    memory: DeviceMemory
    _cache: list[Batch] = field(default_factory=list)

    def iterate_batches(self, start: int, stop: int) -> Iterator[Batch]:
        # Cache and yield shallow copies: a batch memoizes derived tensors, which `memory` does not
        # account for.
        cached = self._cache[start:stop]
        yield from (map_tensors(Tensor.detach, batch) for batch in cached)
        start += len(cached)
        for step, batch in enumerate(self.source.iterate_batches(start, stop), start):
            if step == len(self._cache) and self.memory.reserve_cache((id(self), step), batch):
                self._cache.append(map_tensors(Tensor.detach, batch))
            yield batch
