"""The inner-product decoder of a graph autoencoder."""

from typing import Any

import torch
from torch import Tensor

from distmc.ops.backend import register_kernels
from distmc.ops.edge_kernels import add_dots, add_rows
from distmc.ops.subgraph_batch import Edges


class _EdgeDot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z_ND: Tensor, edges: Edges) -> Tensor:
        dot_E = z_ND.new_zeros(len(edges.user_E))
        add_dots(dot_E, z_ND, edges.user_E, z_ND, edges.item_E, edges.edge_offsets)
        ctx.save_for_backward(z_ND)
        ctx.edges = edges
        return dot_E

    @staticmethod
    def backward(ctx: Any, grad_E: Tensor) -> tuple[Tensor, None]:
        (z_ND,), edges = ctx.saved_tensors, ctx.edges
        grad_ND = z_ND.new_zeros(z_ND.shape)
        for receiver_E, sender_E in edges.directions:
            add_rows(grad_ND, receiver_E, z_ND, sender_E, grad_E, edges.edge_offsets)
        return grad_ND, None


@register_kernels(numba=_EdgeDot.apply, triton=_EdgeDot.apply)
def compute_edge_dot(z_ND: Tensor, edges: Edges) -> Tensor:
    """Return the dot product of each edge's endpoint rows in `z_ND`; undefined for padding."""
    return (z_ND.index_select(0, edges.user_E) * z_ND.index_select(0, edges.item_E)).sum(1)
