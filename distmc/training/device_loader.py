"""Gathers and pads the batches of a `DistributedBatchSampler` on the device.

A *segment* is one round of shards, collated as a single batch and uploaded with each step's example
indices. The steps' batches are gathered from the segment, dozens at a time, and padded to its
*bucket*: the capacities that fit the segment's largest batch on any worker. The bucket thus depends
only on the step, so a resumed run draws the same random numbers. Shape suffixes: S steps, B
examples per step.
"""

from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distmc.dataset.batch_sampler import DistributedBatchSampler, LocalBatch, RoundSlice
from distmc.models.batch import Batch
from distmc.runtime import collectives
from distmc.runtime.arrow import take_records
from distmc.runtime.executor import get_thread_count, open_pool, prefetch_results
from distmc.training.device_memory import DeviceMemory
from distmc.training.packing import PackedBatch, pack_batches

PREFETCH_SEGMENTS = 2
# Steps per segment when the examples are user histories. Each row expands to all of its user's
# ratings, so a whole round may be too large for one segment.
HISTORY_STEPS = 64
GATHER_ELEMENTS = 1 << 22  # elements per gather
MIN_CAPACITY = 16


def round_capacity(size: int) -> int:
    """Round `size` up to one of four capacities per power of two, which adds under 25% padding."""
    unit = max(1 << max(size.bit_length() - 3, 0), MIN_CAPACITY)
    return max(size + -size % unit, MIN_CAPACITY)


class _Examples(NamedTuple):
    batch: Batch  # on the device
    size_GK: np.ndarray  # from `Batch.get_example_sizes`


@dataclass(frozen=True)
class _Schedule:
    index_SB: Tensor  # -1 for padding
    global_size_S: Tensor


class _Segment(NamedTuple):
    cache_key: Hashable | None
    batch: Batch
    schedule: _Schedule
    global_sizes: list[int]
    # Maxima over the steps: the example count, then the length of each ragged dimension.
    max_sizes: list[int]
    steps: range  # the steps to run, relative to the segment


class DeviceLoader:
    """A `BatchSource` of padded batches, which a `StepRunner` takes."""

    def __init__(
        self,
        sampler: DistributedBatchSampler,
        collate: Callable[[LocalBatch], Batch],
        memory: DeviceMemory,
    ) -> None:
        self._sampler, self._collate, self._memory = sampler, collate, memory
        self._cache: dict[Hashable, Future[_Examples]] = {}

    def iterate_batches(self, start: int, stop: int) -> Iterator[PackedBatch]:
        with open_pool(get_thread_count()) as pool:
            segments = self._submit_segments(start, stop, pool)
            for segment in prefetch_results(segments, PREFETCH_SEGMENTS):
                key = segment.cache_key
                if key is not None and not self._memory.reserve_cache(key, segment.batch):
                    self._cache.pop(key, None)
                yield from self._gather_steps(segment)

    def _submit_segments(self, start: int, stop: int, pool: Executor) -> Iterator[Future[_Segment]]:
        sampler, pass_count = self._sampler, self._sampler.shards.pass_count
        for span in sampler.iterate_round_slices(start, stop):
            order = pool.submit(self._order_steps, span)
            if pass_count is None:
                rows = sampler.submit_read(span, pool)
                first = span.start - span.start % HISTORY_STEPS
                for step in range(first, span.stop, HISTORY_STEPS):
                    yield pool.submit(self._load_steps, span, order, rows, step)
                continue
            key = span.round_index, span.data_pass % pass_count
            if key not in self._cache:
                rows = sampler.submit_read(span, pool)
                self._cache[key] = pool.submit(lambda read: self._upload_rows(read.result()), rows)
            yield pool.submit(self._load_round, span, order, self._cache[key], key)

    def _order_steps(self, span: RoundSlice) -> tuple[np.ndarray, np.ndarray]:
        """Return this rank's row indices and the global batch size for each step of the round."""
        owner, row = self._sampler.order_round(span)
        step = np.arange(len(owner)) // self._sampler.batch_size
        is_local = owner == self._sampler.rank
        global_size_S = np.bincount(step)
        count_S = np.bincount(step[is_local], minlength=len(global_size_S))
        index_SB = np.full((len(global_size_S), count_S.max()), -1)
        index_SB[np.arange(count_S.max()) < count_S[:, None]] = row[is_local]
        return index_SB, global_size_S

    def _load_round(
        self, span: RoundSlice, order: Future, examples: Future, key: Hashable
    ) -> _Segment:
        steps = range(span.start, span.stop)
        index_SB, size_S = order.result()
        return self._build_segment(examples.result(), index_SB, size_S, steps, key)

    def _load_steps(self, span: RoundSlice, order: Future, rows: Future, first: int) -> _Segment:
        index_SB, size_S = (array[first : first + HISTORY_STEPS].copy() for array in order.result())
        mask_SB = index_SB >= 0
        examples = self._upload_rows(take_records(rows.result(), index_SB[mask_SB]))
        index_SB[mask_SB] = np.arange(mask_SB.sum())
        steps = range(max(span.start - first, 0), min(span.stop - first, HISTORY_STEPS))
        return self._build_segment(examples, index_SB, size_S, steps, None)

    def _upload_rows(self, rows: pa.RecordBatch) -> _Examples:
        batch = self._collate(LocalBatch(rows, 0, len(rows)))
        return _Examples(self._memory.upload_tensors(batch), batch.get_example_sizes().numpy())

    def _build_segment(
        self,
        examples: _Examples,
        index_SB: np.ndarray,
        global_size_S: np.ndarray,
        steps: range,
        cache_key: Hashable | None,
    ) -> _Segment:
        size_GK = np.pad(examples.size_GK, ((0, 1), (0, 0)))  # index -1 selects the zero row
        # Add 1 for the padding node that `Edges` requires.
        max_sizes = [index_SB.shape[1], *(size_GK[index_SB].sum(1).max(0) + 1).tolist()]
        arrays = index_SB, global_size_S.astype("f4")
        schedule = self._memory.upload_tensors(_Schedule(*map(torch.from_numpy, arrays)))
        global_sizes = global_size_S.tolist()
        return _Segment(cache_key, examples.batch, schedule, global_sizes, max_sizes, steps)

    def _gather_steps(self, segment: _Segment) -> Iterator[PackedBatch]:
        size, *capacities = map(round_capacity, collectives.find_maximum(segment.max_sizes))
        schedule, stride = segment.schedule, max(1, GATHER_ELEMENTS // (size + sum(capacities)))
        for first in segment.steps[::stride]:
            steps = slice(first, min(first + stride, segment.steps.stop))
            padding = (0, size - schedule.index_SB.shape[1])
            index_SB = torch.nn.functional.pad(schedule.index_SB[steps], padding, value=-1)
            batch = segment.batch.select_examples(index_SB.clamp(min=0), index_SB >= 0, capacities)
            offset = self._sampler.rank * size
            batch = replace(batch, offset=offset, total=schedule.global_size_S[steps])
            yield from pack_batches(batch, segment.global_sizes[steps], (size, *capacities))
