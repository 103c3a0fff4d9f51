"""Packs a padded batch into one byte buffer, so that one copy fills a CUDA graph's input."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from distmc.models.batch import Batch, list_tensors, map_tensors

ALIGNMENT = 16  # bytes; vectorized loads require aligned addresses


class PackedBatch(NamedTuple):
    data: Tensor  # uint8
    template: Batch  # on the `meta` device: the shape and dtype of each tensor in `data`
    bucket: Hashable  # the capacities, which determine `template`
    total: int  # the size of the global batch

    def unpack_tensors(self) -> Batch:
        """Return the batch, whose tensors are views of `data`."""
        sizes = [_align_size(tensor.nbytes) for tensor in list_tensors(self.template)]
        chunks = iter(self.data.split(sizes))
        return map_tensors(
            lambda t: next(chunks)[: t.nbytes].view(t.dtype).view(t.shape), self.template
        )


def pack_batches(stacked: Batch, global_sizes: list[int], bucket: Hashable) -> list[PackedBatch]:
    """Split `stacked`, whose tensors have a leading step dimension, into one buffer per step."""
    columns = []
    for tensor in list_tensors(stacked):
        byte_SK = tensor.contiguous().view(-1).view(torch.uint8).view(len(global_sizes), -1)
        padding = _align_size(byte_SK.shape[1]) - byte_SK.shape[1]
        columns.append(F.pad(byte_SK, (0, padding)) if padding else byte_SK)
    template = map_tensors(
        lambda t: torch.empty(t.shape[1:], dtype=t.dtype, device="meta"), stacked
    )
    rows = zip(torch.cat(columns, dim=1), global_sizes, strict=True)
    return [PackedBatch(data, template, bucket, size) for data, size in rows]


def _align_size(byte_count: int) -> int:
    return byte_count + -byte_count % ALIGNMENT
