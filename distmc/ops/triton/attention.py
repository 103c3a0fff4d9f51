"""Triton kernels for `compute_edge_attention`: per-edge scores, then per-subgraph normalization."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from distmc.ops.subgraph_batch import Edges
from distmc.ops.triton.sparse import get_row_offsets, get_tile, launch_over_edges

CHUNK_SIZE = tl.constexpr(1024)  # edges per loop iteration within a subgraph
INFINITY = tl.constexpr(float("inf"))


class EdgeAttention(torch.autograd.Function):
    """The autograd function of the Triton attention kernels.

    `proj_N2H` holds each node's user projection, then its item projection, without bias.
    """

    @staticmethod
    def forward(
        ctx: Any, proj_N2H: Tensor, bias_H: Tensor, score_H: Tensor, edges: Edges, tolerance: float
    ) -> Tensor:
        edge_count, offsets = len(edges.user_E), edges.edge_offsets
        score_E, attention_E = proj_N2H.new_empty(edge_count), proj_N2H.new_zeros(edge_count)
        inputs = (edges.user_E, edges.item_E, offsets[-1:], proj_N2H, bias_H, score_H)
        launch_over_edges(_score_edges, edge_count, len(bias_H), score_E, *inputs)
        if edge_count:
            _normalize_scores[(edges.graph_count,)](attention_E, score_E, offsets, tolerance)
        ctx.save_for_backward(proj_N2H, bias_H, score_H, score_E, attention_E)
        ctx.edges, ctx.tolerance = edges, tolerance
        return attention_E

    @staticmethod
    def backward(ctx: Any, grad_E: Tensor) -> tuple[Tensor | None, ...]:
        (proj_N2H, bias_H, score_H, score_E, attention_E), edges = ctx.saved_tensors, ctx.edges
        edge_count, offsets = len(edges.user_E), edges.edge_offsets
        grad_score_E = torch.empty_like(score_E)
        if edge_count:
            _normalize_scores_backward[(edges.graph_count,)](
                grad_score_E, grad_E.contiguous(), attention_E, score_E, offsets, ctx.tolerance
            )
        grads = torch.zeros_like(proj_N2H), bias_H.new_zeros(2, len(bias_H))
        inputs = (edges.user_E, edges.item_E, offsets[-1:], proj_N2H, bias_H, score_H)
        launch_over_edges(
            _score_edges_backward, edge_count, len(bias_H), *grads, grad_score_E, *inputs
        )
        return grads[0], *grads[1], None, None


@triton.jit
def _load_hidden(
    user_E,
    item_E,
    proj_N2H,
    bias_H,
    edge,
    is_edge,
    mask,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Return the hidden layer after ReLU, and its user and item offsets in `proj_N2H`."""
    user = get_row_offsets(user_E, edge, is_edge, 2 * WIDTH, COLUMNS)
    item = get_row_offsets(item_E, edge, is_edge, 2 * WIDTH, COLUMNS) + WIDTH
    column = tl.arange(0, COLUMNS)
    hidden = tl.load(proj_N2H + user, mask, 0.0) + tl.load(proj_N2H + item, mask, 0.0)
    hidden += tl.load(bias_H + column, column < WIDTH, 0.0)[None, :]
    return tl.where(hidden < 0, 0.0, hidden), user, item


@triton.jit(do_not_specialize_on_alignment=["edge_count"])
def _score_edges(
    score_E,
    user_E,
    item_E,
    edge_count,
    proj_N2H,
    bias_H,
    score_H,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    edge, is_edge, mask = get_tile(edge_count, WIDTH, ROWS, COLUMNS)
    hidden, _, _ = _load_hidden(
        user_E, item_E, proj_N2H, bias_H, edge, is_edge, mask, WIDTH, COLUMNS
    )
    column = tl.arange(0, COLUMNS)
    weight = tl.load(score_H + column, column < WIDTH, 0.0)
    tl.store(score_E + edge, tl.sum(hidden * weight[None, :], 1), is_edge)


@triton.jit(do_not_specialize_on_alignment=["edge_count"])
def _score_edges_backward(
    grad_N2H,
    grad_2H,  # the gradients of `bias_H` and of `score_H`
    grad_score_E,
    user_E,
    item_E,
    edge_count,
    proj_N2H,
    bias_H,
    score_H,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    edge, is_edge, mask = get_tile(edge_count, WIDTH, ROWS, COLUMNS)
    hidden, user, item = _load_hidden(
        user_E, item_E, proj_N2H, bias_H, edge, is_edge, mask, WIDTH, COLUMNS
    )
    column = tl.arange(0, COLUMNS)
    weight = tl.load(score_H + column, column < WIDTH, 0.0)
    grad_score = tl.load(grad_score_E + edge, is_edge, 0.0)[:, None]
    grad_hidden = tl.where(hidden > 0, grad_score * weight[None, :], 0.0)
    tl.atomic_add(grad_N2H + user, grad_hidden, mask, sem="relaxed")
    tl.atomic_add(grad_N2H + item, grad_hidden, mask, sem="relaxed")
    tl.atomic_add(grad_2H + column, tl.sum(grad_hidden, 0), column < WIDTH, sem="relaxed")
    grad_weight = tl.sum(grad_score * hidden, 0)
    tl.atomic_add(grad_2H + WIDTH + column, grad_weight, column < WIDTH, sem="relaxed")


@triton.jit
def _find_score_range(score_E, edge_offsets):
    """Return the edge range of this program's subgraph, and its minimum and maximum score."""
    first = tl.load(edge_offsets + tl.program_id(0))
    end = tl.load(edge_offsets + tl.program_id(0) + 1)
    low = tl.full([CHUNK_SIZE], INFINITY, tl.float32)
    high = tl.full([CHUNK_SIZE], -INFINITY, tl.float32)
    for start in range(first, end, CHUNK_SIZE):
        edge = start + tl.arange(0, CHUNK_SIZE)
        low = tl.minimum(low, tl.load(score_E + edge, edge < end, INFINITY))
        high = tl.maximum(high, tl.load(score_E + edge, edge < end, -INFINITY))
    return first, end, tl.min(low), tl.max(high)


@triton.jit
def _normalize_scores(attention_E, score_E, edge_offsets, TOLERANCE: tl.constexpr):
    first, end, low, high = _find_score_range(score_E, edge_offsets)
    for start in range(first, end, CHUNK_SIZE):
        edge = start + tl.arange(0, CHUNK_SIZE)
        attention = (tl.load(score_E + edge, edge < end) - low) / tl.maximum(high - low, TOLERANCE)
        tl.store(attention_E + edge, tl.where(high - low < TOLERANCE, 1.0, attention), edge < end)


@triton.jit
def _normalize_scores_backward(
    grad_score_E, grad_E, attention_E, score_E, edge_offsets, TOLERANCE: tl.constexpr
):
    """Write `grad_score_E`. Tied extrema split their gradient equally, as in PyTorch."""
    first, end, low, high = _find_score_range(score_E, edge_offsets)
    grad_low, grad_high, low_count, high_count = 0.0, 0.0, 0.0, 0.0
    for start in range(first, end, CHUNK_SIZE):
        edge = start + tl.arange(0, CHUNK_SIZE)
        grad = tl.load(grad_E + edge, edge < end, 0.0)
        attention = tl.load(attention_E + edge, edge < end, 0.0)
        score = tl.load(score_E + edge, edge < end, INFINITY)
        grad_low += tl.sum(grad * (attention - 1))
        grad_high -= tl.sum(grad * attention)
        low_count += tl.sum((score == low).to(tl.float32))
        high_count += tl.sum((score == high).to(tl.float32))
    for start in range(first, end, CHUNK_SIZE):
        edge = start + tl.arange(0, CHUNK_SIZE)
        grad, score = tl.load(grad_E + edge, edge < end), tl.load(score_E + edge, edge < end)
        grad += tl.where(score == low, grad_low / low_count, 0.0)
        grad += tl.where(score == high, grad_high / high_count, 0.0)
        grad /= tl.maximum(high - low, TOLERANCE)
        tl.store(grad_score_E + edge, tl.where(high - low < TOLERANCE, 0.0, grad), edge < end)
