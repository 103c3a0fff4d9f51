"""Gathers ragged rows into fixed-capacity tensors without host synchronization.

Shape suffixes: S steps, B rows per step, E elements per step, U distinct values.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


def take_rows(values: Tensor, index: Tensor) -> Tensor:
    """Return `values[index]`, or zeros if `values` is empty (`index` is then all padding)."""
    return values[index] if len(values) else values.new_zeros(*index.shape, *values.shape[1:])


def mask_prefix(length: Tensor, capacity: int) -> Tensor:
    """Return a mask of `capacity` elements whose first `length` are true."""
    return torch.arange(capacity, device=length.device) < length


def get_row_indices(indptr: Tensor, element_count: int) -> Tensor:
    """Return each element's row under the CSR offsets `indptr`, or the row count for padding."""
    element_E = torch.arange(element_count, device=indptr.device)
    return torch.bucketize(element_E, indptr[1:], right=True, out_int32=True)


class RaggedIndex(NamedTuple):
    """Gather indices for the elements of each step's rows, concatenated and padded."""

    indptr: Tensor  # shape (S, B + 1); padding begins at the last offset
    source_SE: Tensor  # the index of each element in the source, or 0 for padding
    row_SE: Tensor  # the row of each element, or the last row for padding
    mask_SE: Tensor
    shift_SB: Tensor  # each row's offset in the step minus its offset in the source


def build_ragged_index(
    indptr: Tensor, index_SB: Tensor, mask_SB: Tensor, capacity: int
) -> RaggedIndex:
    """Select the rows `index_SB` of the CSR offsets `indptr`, padding each step to `capacity`.

    Rows where `mask_SB` is false are empty.
    """
    start_SB = indptr[index_SB]
    length_SB = (indptr[index_SB + mask_SB] - start_SB).long()
    new_indptr = F.pad(length_SB.cumsum(1), (1, 0))
    element_SE = torch.arange(capacity, device=indptr.device).repeat(len(index_SB), 1)
    row_SE = torch.searchsorted(new_indptr[:, 1:-1].contiguous(), element_SE, right=True)
    shift_SB, mask_SE = new_indptr[:, :-1] - start_SB, element_SE < new_indptr[:, -1:]
    source_SE = (element_SE - shift_SB.gather(1, row_SE)) * mask_SE
    return RaggedIndex(new_indptr, source_SE, row_SE, mask_SE, shift_SB)


def find_distinct_values(value_SE: Tensor, capacity: int, fill_value: int) -> tuple[Tensor, Tensor]:
    """Return the distinct values along the last dimension of `value_SE`, and the inverse indices.

    The distinct values are sorted, and padded to `capacity` with `fill_value`.
    """
    sorted_SE, order_SE = value_SE.sort()
    rank_SE = (sorted_SE.diff(prepend=sorted_SE[..., :1]) != 0).cumsum(-1)
    distinct_SU = value_SE.new_full((*value_SE.shape[:-1], capacity), fill_value)
    inverse_SE = torch.empty_like(order_SE).scatter_(-1, order_SE, rank_SE)
    return distinct_SU.scatter_(-1, rank_SE, sorted_SE), inverse_SE
