"""Relational message passing."""

from typing import Any

import torch
from torch import Tensor

from distmc.ops.backend import get_backend
from distmc.ops.cpu.activation import TANH
from distmc.ops.cpu.relational_conv import FusedRelationalConv
from distmc.ops.dense import apply_dense
from distmc.ops.edge_kernels import add_dots, add_rows
from distmc.ops.subgraph_batch import Edges

MessageIndices = list[tuple[Tensor, Tensor]]


def apply_relational_conv(
    x_ND: Tensor,
    edges: Edges,
    weight_RDH: Tensor,
    root_DH: Tensor,
    bias_H: Tensor,
    attention_E: Tensor | None = None,
    targets_only: bool = False,
) -> Tensor:
    r"""Apply one R-GCN layer with weighted sum aggregation (Schlichtkrull et al., 2018).

    .. math:: h_i = \tanh\Big(b + x_i W_0 + \sum_r \sum_{j \in N_r(i)} a_{ij} x_j W_r\Big)

    Returns one row per node, or one per entry of `edges.targets` if `targets_only` is set.
    """
    backend = get_backend(x_ND)
    if backend == "numba" and not targets_only and edges.level_count * x_ND.shape[1] > len(bias_H):
        return FusedRelationalConv.apply(x_ND, weight_RDH, root_DH, bias_H, attention_E, edges)
    # With few receivers, narrow inputs or a GPU, aggregating per (node, level) first is faster.
    self_ND = x_ND.index_select(0, edges.targets) if targets_only else x_ND
    if backend == "numba":
        indices = edges.target_message_indices if targets_only else edges.message_indices
        sums_NK = _AggregateMessages.apply(x_ND, attention_E, indices, len(self_ND), edges)
    else:
        if backend == "triton":
            indices = edges.message_indices
            sums_NK = _AggregateMessages.apply(x_ND, attention_E, indices, len(x_ND), edges)
        else:
            sums_NK = _aggregate_with_torch(x_ND, attention_E, edges)
        sums_NK = sums_NK.index_select(0, edges.targets) if targets_only else sums_NK
    weight_KH = torch.cat([root_DH, weight_RDH.flatten(0, 1)])
    return apply_dense(torch.cat([self_ND, sums_NK], dim=1), weight_KH, bias_H, TANH)


def _aggregate_with_torch(x_ND: Tensor, attention_E: Tensor | None, edges: Edges) -> Tensor:
    sums_SD = x_ND.new_zeros(len(x_ND) * edges.level_count, x_ND.shape[1])
    for row_E, sender_E in edges.message_indices:
        messages_ED = x_ND.index_select(0, sender_E)
        if attention_E is not None:
            messages_ED = messages_ED * attention_E[:, None]
        sums_SD.index_add_(0, row_E, messages_ED)
    return sums_SD.view(len(x_ND), edges.level_count * x_ND.shape[1])


class _AggregateMessages(torch.autograd.Function):
    """Sums each receiver's messages per level, and concatenates the levels."""

    @staticmethod
    def forward(
        ctx: Any,
        x_ND: Tensor,
        attention_E: Tensor | None,
        indices: MessageIndices,
        receiver_count: int,
        edges: Edges,
    ) -> Tensor:
        sums_NK = x_ND.new_zeros(receiver_count, edges.level_count * x_ND.shape[1])
        sums_SD = sums_NK.view(-1, x_ND.shape[1])
        for row_E, sender_E in indices:
            add_rows(sums_SD, row_E, x_ND, sender_E, attention_E, edges.edge_offsets)
        ctx.save_for_backward(x_ND, attention_E)
        ctx.message_indices, ctx.edges = indices, edges
        return sums_NK

    @staticmethod
    def backward(ctx: Any, grad_NK: Tensor) -> tuple[Tensor | None, ...]:
        x_ND, attention_E = ctx.saved_tensors
        grad_SD = grad_NK.contiguous().view(-1, x_ND.shape[1])
        grad_ND = x_ND.new_zeros(x_ND.shape)
        grad_E = torch.zeros_like(attention_E) if ctx.needs_input_grad[1] else None
        for row_E, sender_E in ctx.message_indices:
            add_rows(grad_ND, sender_E, grad_SD, row_E, attention_E, ctx.edges.edge_offsets)
            if grad_E is not None:
                add_dots(grad_E, grad_SD, row_E, x_ND, sender_E, ctx.edges.edge_offsets)
        return grad_ND, grad_E, None, None, None
