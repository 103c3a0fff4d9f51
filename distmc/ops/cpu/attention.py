"""Numba kernels for `compute_edge_attention`."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from distmc.ops.cpu import simd
from distmc.ops.cpu.dense import run_dense_backward, run_dense_forward
from distmc.ops.cpu.launch import ONE, to_numpy
from distmc.ops.cpu.simd import VECTOR_SIZE, create_zeros, load_vector, store_vector
from distmc.ops.subgraph_batch import Edges
from distmc.runtime.jit import exact_kernel, parallel_kernel

# If a subgraph's score range is below this, all its edges get weight 1. Scores in a symmetric
# subgraph differ only by batch-dependent rounding error, which normalization would amplify.
TIE_TOLERANCE = 1e-4


def _split_node_types(edges: Edges) -> tuple[slice, slice]:
    """Return the slices of the user nodes and of the item nodes."""
    user_count = int(edges.node_offsets[edges.graph_count])
    return slice(0, user_count), slice(user_count, None)


class EdgeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x_ND: Tensor, edges: Edges, hidden_2DH: Tensor, bias_H: Tensor, score_H: Tensor
    ) -> Tensor:
        users, items = _split_node_types(edges)
        proj_NH = x_ND.new_empty(len(x_ND), len(bias_H))
        run_dense_forward(proj_NH[users], x_ND[users], hidden_2DH[0], bias_H)
        run_dense_forward(proj_NH[items], x_ND[items], hidden_2DH[1], torch.zeros_like(bias_H))
        score_E, attention_E = (x_ND.new_empty(len(edges.user_E)) for _ in range(2))
        structure = (edges.user_E, edges.item_E, edges.edge_offsets)
        _forward(*map(to_numpy, (*structure, proj_NH, score_H[None], score_E, attention_E)))
        ctx.save_for_backward(x_ND, hidden_2DH, proj_NH, score_H[None], score_E, attention_E)
        ctx.edges = edges
        return attention_E

    @staticmethod
    def backward(ctx: Any, grad_E: Tensor) -> tuple[Tensor | None, ...]:
        (x_ND, hidden_2DH, proj_NH, *saved), edges = ctx.saved_tensors, ctx.edges
        grad_NH = torch.empty_like(proj_NH)
        grad_GH = proj_NH.new_empty(edges.graph_count, proj_NH.shape[1])
        structure = (edges.user_E, edges.item_E, edges.edge_offsets, edges.node_offsets)
        _backward(*map(to_numpy, (*structure, proj_NH, *saved, grad_E, grad_NH, grad_GH)))
        grad_ND = x_ND.new_empty(x_ND.shape)
        (user_DH, grad_bias_H), (item_DH, _) = (
            run_dense_backward(grad_ND[n], grad_NH[n], proj_NH[n], x_ND[n], hidden_DH)
            for n, hidden_DH in zip(_split_node_types(edges), hidden_2DH, strict=True)
        )
        return grad_ND, None, torch.stack([user_DH, item_DH]), grad_bias_H, grad_GH.sum(0)


@parallel_kernel
def _forward(
    user_E: np.ndarray,
    item_E: np.ndarray,
    edge_offsets: np.ndarray,
    proj_NH: np.ndarray,
    score_1H: np.ndarray,
    score_E: np.ndarray,
    attention_E: np.ndarray,
) -> None:
    for g in prange(len(edge_offsets) - 1):
        low, high = np.float32(np.inf), np.float32(-np.inf)
        edge_range = range(np.uint64(edge_offsets[g]), np.uint64(edge_offsets[g + 1]))
        for e in edge_range:
            sums = create_zeros()
            for h in range(0, proj_NH.shape[1], VECTOR_SIZE):
                hidden = load_vector(proj_NH, user_E[e], h) + load_vector(proj_NH, item_E[e], h)
                sums += load_vector(score_1H, 0, h) * simd.select_positive_lanes(hidden, hidden)
            score = simd.sum_vector(sums)
            score_E[e], low, high = score, min(low, score), max(high, score)
        for e in edge_range:
            is_tied = high - low < TIE_TOLERANCE
            attention_E[e] = ONE if is_tied else (score_E[e] - low) / (high - low)


@parallel_kernel
def _backward(
    user_E: np.ndarray,
    item_E: np.ndarray,
    edge_offsets: np.ndarray,
    node_offsets: np.ndarray,
    proj_NH: np.ndarray,
    score_1H: np.ndarray,
    score_E: np.ndarray,
    attention_E: np.ndarray,
    grad_E: np.ndarray,
    grad_NH: np.ndarray,
    grad_GH: np.ndarray,
) -> None:
    graph_count, width = len(edge_offsets) - 1, proj_NH.shape[1]
    for g in prange(graph_count):
        start, stop = edge_offsets[g], edge_offsets[g + 1]
        grad_score = _normalize_backward(
            score_E[start:stop], attention_E[start:stop], grad_E[start:stop]
        )
        segments = (np.int64(g), np.int64(g) + graph_count)
        for segment in segments:
            for node in range(node_offsets[segment], node_offsets[segment + 1]):
                for h in range(0, width, VECTOR_SIZE):
                    store_vector(grad_NH, node, h, create_zeros())
        for e in range(np.uint64(start), np.uint64(stop)):
            user, item, grad = user_E[e], item_E[e], grad_score[np.uint32(e - start)]
            for h in range(0, width if grad else 0, VECTOR_SIZE):
                hidden = load_vector(proj_NH, user, h) + load_vector(proj_NH, item, h)
                grad_hidden = simd.select_positive_lanes(hidden, grad)
                store_vector(grad_NH, user, h, load_vector(grad_NH, user, h) + grad_hidden)
                store_vector(grad_NH, item, h, load_vector(grad_NH, item, h) + grad_hidden)
        # Apply the factors common to all edges of a node once per node.
        for h in range(0, width, VECTOR_SIZE):
            sums = create_zeros()
            for segment in segments:
                for node in range(node_offsets[segment], node_offsets[segment + 1]):
                    sums += load_vector(grad_NH, node, h) * load_vector(proj_NH, node, h)
                    grad_node = load_vector(grad_NH, node, h) * load_vector(score_1H, 0, h)
                    store_vector(grad_NH, node, h, grad_node)
            store_vector(grad_GH, g, h, sums)


@exact_kernel
def _normalize_backward(
    score_E: np.ndarray, attention_E: np.ndarray, grad_E: np.ndarray
) -> np.ndarray:
    """Return the score gradient of one subgraph. Tied extrema split it equally, as in PyTorch."""
    grad_score_E = np.zeros(len(score_E), np.float32)
    if len(score_E) == 0:
        return grad_score_E
    low, high = score_E.min(), score_E.max()
    if high - low < TIE_TOLERANCE:
        return grad_score_E
    grad_low, grad_high, low_count, high_count = 0.0, 0.0, 0, 0
    for e in range(len(score_E)):
        grad_low += grad_E[e] * (attention_E[e] - 1.0)
        grad_high -= grad_E[e] * np.float64(attention_E[e])
        low_count, high_count = low_count + (score_E[e] == low), high_count + (score_E[e] == high)
    grad_low, grad_high, scale = grad_low / low_count, grad_high / high_count, 1.0 / (high - low)
    for e in range(len(score_E)):
        grad_extremes = grad_low * (score_E[e] == low) + grad_high * (score_E[e] == high)
        grad_score_E[e] = (grad_E[e] + grad_extremes) * scale
    return grad_score_E
