"""A relational convolution layer, fused into one kernel per direction and run block by block.

For each level of a block (see `edge_partition`), the aggregators are *packed* into two row ranges:
the sums of their neighbors' features, and their own features. One matmul transforms both. The
backward pass reverses the messages, so the two ranges swap. Packed rows exist only in scratch
buffers, which the next block overwrites.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from distmc.ops.cpu.activation import TANH, apply_activation, apply_activation_backward
from distmc.ops.cpu.edge_partition import EdgePartition
from distmc.ops.cpu.gemm import add_product, apply_affine, apply_affine_backward, compute_product
from distmc.ops.cpu.launch import ONE, choose_thread_count, get_thread_range, to_numpy
from distmc.ops.cpu.simd import VECTOR_SIZE, create_zeros, load_vector, store_vector, sum_vector
from distmc.ops.subgraph_batch import Edges
from distmc.runtime.jit import jitable_inline, jitable_no_alloc, parallel_kernel

_NO_ATTENTION = torch.empty(0)


class FusedRelationalConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x_ND: Tensor,
        weight_RDH: Tensor,
        root_DH: Tensor,
        bias_H: Tensor,
        attention_E: Tensor | None,
        edges: Edges,
    ) -> Tensor:
        out_NH = x_ND.new_empty(len(x_ND), len(bias_H))
        attention_E = _NO_ATTENTION if attention_E is None else attention_E
        layer = (x_ND, weight_RDH, root_DH, attention_E, out_NH)
        scratch = _allocate_scratch(edges.partition, *root_DH.shape)
        _forward(tuple(edges.partition), _to_arrays(*layer, bias_H[None]), _to_arrays(*scratch))
        ctx.save_for_backward(*layer)
        ctx.partition = edges.partition
        return out_NH

    @staticmethod
    def backward(ctx: Any, grad_out_NH: Tensor) -> tuple[Tensor | None, ...]:
        layer = x_ND, weight_RDH, root_DH, attention_E, out_NH = ctx.saved_tensors
        (in_width, width), needs_grad = root_DH.shape, ctx.needs_input_grad[4]
        scratch = _allocate_scratch(ctx.partition, in_width, width, in_width, width)
        thread_count = len(scratch[0])
        grads = grad_ND, grad_TRDH, grad_TKH, grad_E = (
            x_ND.new_empty(x_ND.shape),
            x_ND.new_zeros(thread_count, *weight_RDH.shape),
            x_ND.new_zeros(thread_count, in_width + 1, width),
            x_ND.new_zeros(len(attention_E) * needs_grad),
        )
        _backward(
            tuple(ctx.partition),
            _to_arrays(*layer, weight_RDH.mT, root_DH.T),
            _to_arrays(grad_out_NH, torch.empty_like(out_NH), *grads),
            _to_arrays(*scratch),
        )
        grad_KH = grad_TKH.sum(0)
        grad_attention_E = grad_E if needs_grad else None
        return grad_ND, grad_TRDH.sum(0), grad_KH[:-1], grad_KH[-1], grad_attention_E, None


def _to_arrays(*tensors: Tensor) -> tuple[np.ndarray, ...]:
    return tuple(map(to_numpy, tensors))


def _allocate_scratch(partition: EdgePartition, *widths: int) -> list[Tensor]:
    thread_count = choose_thread_count(len(partition.node_range_B22))
    row_count = 2 * partition.max_aggregator_count
    return [torch.empty(thread_count, row_count, width) for width in widths]


@parallel_kernel
def _forward(partition: tuple, layer: tuple, scratch: tuple) -> None:
    for thread in prange(len(scratch[0])):
        _convolve_blocks(EdgePartition(*partition), layer, scratch, np.int64(thread))


@parallel_kernel
def _backward(partition: tuple, layer: tuple, grads: tuple, scratch: tuple) -> None:
    for thread in prange(len(scratch[0])):
        _backpropagate_blocks(EdgePartition(*partition), layer, grads, scratch, np.int64(thread))


@jitable_no_alloc
def _convolve_blocks(partition: EdgePartition, layer: tuple, scratch: tuple, thread: int) -> None:
    x_ND, weight_RDH, root_DH, attention_E, out_NH, bias_1H = layer
    for block in get_thread_range(thread, len(scratch[0]), len(partition.node_range_B22)):
        for first, end in partition.node_range_B22[block]:
            apply_affine(out_NH[first:end], x_ND[first:end], root_DH, bias_1H)
        for level in range(len(weight_RDH)):
            first = partition.level_offsets_BR[block, level]
            count = partition.level_offsets_BR[block, level + 1] - first
            packed_SD, message_SH = scratch[0][thread][: 2 * count], scratch[1][thread][: 2 * count]
            _pack_rows(packed_SD[:count], packed_SD[count:], x_ND, attention_E, partition, first)
            compute_product(message_SH, packed_SD, weight_RDH[level])
            _unpack_rows(
                message_SH[:count], message_SH[count:], out_NH, attention_E, partition, first
            )
        for first, end in partition.node_range_B22[block]:
            apply_activation(out_NH[first:end], TANH)


@jitable_no_alloc
def _backpropagate_blocks(
    partition: EdgePartition, layer: tuple, grads: tuple, scratch: tuple, thread: int
) -> None:
    x_ND, weight_RDH, _, attention_E, out_NH, weight_RHD, root_HD = layer
    grad_out_NH, grad_NH, grad_ND, grad_TRDH, grad_TKH, grad_E = grads
    for block in get_thread_range(thread, len(scratch[0]), len(partition.node_range_B22)):
        for first, end in partition.node_range_B22[block]:
            rows_NH, rows_ND = grad_NH[first:end], grad_ND[first:end]
            apply_activation_backward(rows_NH, grad_out_NH[first:end], out_NH[first:end], TANH)
            apply_affine_backward(rows_NH, x_ND[first:end], root_HD, rows_ND, grad_TKH[thread])
        for level in range(len(weight_RDH)):
            first = partition.level_offsets_BR[block, level]
            count = partition.level_offsets_BR[block, level + 1] - first
            packed_SD, sent_SH = scratch[0][thread][: 2 * count], scratch[1][thread][:count]
            grad_SD, grad_SH = scratch[2][thread][: 2 * count], scratch[3][thread][: 2 * count]
            _pack_rows(packed_SD[:count], packed_SD[count:], x_ND, attention_E, partition, first)
            _pack_rows(grad_SH[count:], grad_SH[:count], grad_NH, attention_E, partition, first)
            add_product(grad_TRDH[thread, level], packed_SD.T, grad_SH)
            compute_product(grad_SD, grad_SH, weight_RHD[level])
            _unpack_rows(grad_SD[count:], grad_SD[:count], grad_ND, attention_E, partition, first)
            if len(grad_E):
                compute_product(sent_SH, packed_SD[count:], weight_RDH[level])
                _add_dots(grad_E, grad_SD[:count], x_ND, partition, first)
                _add_dots(grad_E, sent_SH, grad_NH, partition, first)


@jitable_inline
def _get_edge_range(partition: EdgePartition, aggregator: int) -> range:
    offsets = partition.neighbor_offsets_S
    return range(np.uint64(offsets[aggregator]), np.uint64(offsets[aggregator + 1]))


@jitable_inline
def _get_edge_weight(attention_E: np.ndarray, partition: EdgePartition, p: int) -> np.float32:
    return attention_E[partition.edge_P[p]] if len(attention_E) else ONE


@jitable_no_alloc
def _pack_rows(
    sums_SD: np.ndarray,
    self_SD: np.ndarray,
    x_ND: np.ndarray,
    attention_E: np.ndarray,
    partition: EdgePartition,
    first: int,
) -> None:
    for s in range(len(sums_SD)):
        for d in range(0, x_ND.shape[1], VECTOR_SIZE):
            sums = create_zeros()
            for p in _get_edge_range(partition, first + s):
                weight = _get_edge_weight(attention_E, partition, p)
                sums += weight * load_vector(x_ND, partition.neighbor_P[p], d)
            store_vector(sums_SD, s, d, sums)
            store_vector(self_SD, s, d, load_vector(x_ND, partition.node_S[first + s], d))


@jitable_no_alloc
def _unpack_rows(
    received_SD: np.ndarray,
    sent_SD: np.ndarray,
    into_ND: np.ndarray,
    attention_E: np.ndarray,
    partition: EdgePartition,
    first: int,
) -> None:
    for s in range(len(received_SD)):
        for d in range(0, into_ND.shape[1], VECTOR_SIZE):
            node, sent = partition.node_S[first + s], load_vector(sent_SD, s, d)
            sums = load_vector(into_ND, node, d) + load_vector(received_SD, s, d)
            store_vector(into_ND, node, d, sums)
            for p in _get_edge_range(partition, first + s):
                neighbor = partition.neighbor_P[p]
                previous = load_vector(into_ND, neighbor, d)
                weight = _get_edge_weight(attention_E, partition, p)
                store_vector(into_ND, neighbor, d, previous + weight * sent)


@jitable_no_alloc
def _add_dots(
    into_E: np.ndarray, left_SD: np.ndarray, x_ND: np.ndarray, partition: EdgePartition, first: int
) -> None:
    for s in range(len(left_SD)):
        for p in _get_edge_range(partition, first + s):
            dot = create_zeros()
            for d in range(0, x_ND.shape[1], VECTOR_SIZE):
                left = load_vector(left_SD, s, d)
                dot += left * load_vector(x_ND, partition.neighbor_P[p], d)
            into_E[partition.edge_P[p]] += sum_vector(dot)
