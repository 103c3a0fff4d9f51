"""Attention over the edges of a subgraph."""

import torch
from torch import Tensor

from distmc.ops.backend import register_kernels
from distmc.ops.cpu.attention import TIE_TOLERANCE, EdgeAttention
from distmc.ops.ragged import get_row_indices
from distmc.ops.subgraph_batch import Edges


def _run_triton_kernels(x_ND: Tensor, edges: Edges, hidden_2DH: Tensor, *weights: Tensor) -> Tensor:
    from distmc.ops.triton import attention  # Triton is optional

    proj_N2H = x_ND @ hidden_2DH.transpose(0, 1).flatten(1)
    return attention.EdgeAttention.apply(proj_N2H, *weights, edges, TIE_TOLERANCE)


@register_kernels(numba=EdgeAttention.apply, triton=_run_triton_kernels)
def compute_edge_attention(
    x_ND: Tensor, edges: Edges, hidden_2DH: Tensor, bias_H: Tensor, score_H: Tensor
) -> Tensor:
    r"""Score each edge with an MLP, and min-max normalize the scores within each subgraph.

    .. math:: s_{ui} = w \cdot \mathrm{relu}([x_u \| x_i] W + b), \quad
              a_{ui} = \frac{s_{ui} - \min s}{\max s - \min s}

    `hidden_2DH` is W, split into user and item halves so that it is applied per node, not per edge.
    There is no output bias, as normalization would cancel it. `bias_H` is b and `score_H` is w.
    Returns the attention weight of each edge.
    """
    as_user_NH = torch.addmm(bias_H, x_ND, hidden_2DH[0])
    proj_NH = torch.where(edges.is_item_N[:, None], x_ND @ hidden_2DH[1], as_user_NH)
    hidden_EH = proj_NH.index_select(0, edges.user_E) + proj_NH.index_select(0, edges.item_E)
    score_E = (hidden_EH.relu() * score_H).sum(1)
    # With an infinite initial value, only tied edges receive the gradient of amin and amax.
    graph_E = get_row_indices(edges.edge_offsets, len(score_E)).long()
    low_E, high_E = (
        score_E.new_full((edges.graph_count + 1,), initial)
        .scatter_reduce(0, graph_E, score_E, reduction)
        .index_select(0, graph_E)
        for reduction, initial in (("amin", torch.inf), ("amax", -torch.inf))
    )
    range_E = high_E - low_E
    is_tied_E = range_E < TIE_TOLERANCE
    return torch.where(is_tied_E, 1, (score_E - low_E) / range_E.clamp(min=TIE_TOLERANCE))
