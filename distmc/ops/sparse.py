"""Sparse-dense matmul (SpMM) and sampled dense-dense matmul (SDDMM) over a CSR pattern.

The backward pass of each op uses the other op. Shape suffixes: S groups (CSR rows), C rows of the
dense table, E nonzero entries.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distmc.ops.backend import register_kernels, uses_numba
from distmc.ops.edge_kernels import add_dots, add_rows
from distmc.ops.ragged import get_row_indices


@dataclass(frozen=True)
class CsrIndex:
    """A sparsity pattern: group s selects the table rows `row_E[indptr[s]:indptr[s + 1]]`.

    Entries from `indptr[-1]` on are padding, which `spmm` ignores and `sddmm` maps to zero.
    """

    indptr: Tensor
    row_E: Tensor  # int32

    @cached_property
    def group_E(self) -> Tensor:
        """The group of each entry, or `group_count` for padding."""
        if uses_numba(self.indptr):  # linear time, but does not support padding
            return torch.repeat_interleave(self.indptr.diff(), output_size=len(self.row_E)).int()
        return get_row_indices(self.indptr, len(self.row_E))

    @property
    def group_count(self) -> int:
        return len(self.indptr) - 1


def _run_spmm(table_CD: Tensor, weight_E: Tensor, csr: CsrIndex) -> Tensor:
    sums_SD = table_CD.new_zeros(csr.group_count, table_CD.shape[1])
    add_rows(sums_SD, csr.group_E, table_CD, csr.row_E, weight_E, csr.indptr)
    return sums_SD


def _run_sddmm(query_SD: Tensor, table_CD: Tensor, csr: CsrIndex) -> Tensor:
    dot_E = query_SD.new_zeros(len(csr.row_E))
    add_dots(dot_E, query_SD, csr.group_E, table_CD, csr.row_E, csr.indptr)
    return dot_E


def _run_spmm_backward(query_SD: Tensor, weight_E: Tensor, csr: CsrIndex, row_count: int) -> Tensor:
    sums_CD = query_SD.new_zeros(row_count, query_SD.shape[1])
    # One serial range, since different groups write to the same rows.
    serial_indptr = csr.indptr[:: max(csr.group_count, 1)]
    add_rows(sums_CD, csr.row_E, query_SD, csr.group_E, weight_E, serial_indptr)
    return sums_CD


class _Spmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table_CD: Tensor, weight_E: Tensor, csr: CsrIndex) -> Tensor:
        ctx.save_for_backward(table_CD, weight_E)
        ctx.csr = csr
        return _run_spmm(table_CD, weight_E, csr)

    @staticmethod
    def backward(ctx: Any, grad_SD: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (table_CD, weight_E), csr, needs_grad = ctx.saved_tensors, ctx.csr, ctx.needs_input_grad
        grad_SD = grad_SD.contiguous()
        grad_CD = (
            _run_spmm_backward(grad_SD, weight_E, csr, len(table_CD)) if needs_grad[0] else None
        )
        return grad_CD, _run_sddmm(grad_SD, table_CD, csr) if needs_grad[1] else None, None


class _Sddmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query_SD: Tensor, table_CD: Tensor, csr: CsrIndex) -> Tensor:
        ctx.save_for_backward(query_SD, table_CD)
        ctx.csr = csr
        return _run_sddmm(query_SD, table_CD, csr)

    @staticmethod
    def backward(ctx: Any, grad_E: Tensor) -> tuple[Tensor, Tensor, None]:
        (query_SD, table_CD), csr = ctx.saved_tensors, ctx.csr
        grad_SD = _run_spmm(table_CD, grad_E, csr)
        return grad_SD, _run_spmm_backward(query_SD, grad_E, csr, len(table_CD)), None


@register_kernels(numba=_Spmm.apply, triton=_Spmm.apply)
def spmm(table_CD: Tensor, weight_E: Tensor, csr: CsrIndex) -> Tensor:
    """Return, for each group of `csr`, the sum of its `table_CD` rows weighted by `weight_E`."""
    weighted_ED = table_CD.index_select(0, csr.row_E) * weight_E[:, None]
    sums_SD = table_CD.new_zeros(csr.group_count + 1, table_CD.shape[1])
    return sums_SD.index_add(0, csr.group_E, weighted_ED)[:-1]


@register_kernels(numba=_Sddmm.apply, triton=_Sddmm.apply)
def sddmm(query_SD: Tensor, table_CD: Tensor, csr: CsrIndex) -> Tensor:
    """Return, for each entry of `csr`, the dot product of its `query_SD` and `table_CD` rows."""
    query_ED = F.pad(query_SD, (0, 0, 0, 1)).index_select(0, csr.group_E)
    return (query_ED * table_CD.index_select(0, csr.row_E)).sum(1)
