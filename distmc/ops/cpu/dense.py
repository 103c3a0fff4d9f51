"""Numba kernels for `apply_dense`."""

from functools import lru_cache
from threading import get_ident
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from distmc.ops.backend import uses_numba
from distmc.ops.cpu import gemm
from distmc.ops.cpu.activation import LINEAR, apply_activation, apply_activation_backward
from distmc.ops.cpu.gemm import apply_affine, apply_affine_backward
from distmc.ops.cpu.launch import choose_thread_count, get_thread_range, to_numpy
from distmc.ops.cpu.random import DropoutMask, drop_rows
from distmc.ops.precision import is_bfloat16_enabled
from distmc.runtime.jit import parallel_kernel

CHUNK_ROWS = 66
# Weight element counts above which PyTorch is faster than the kernel: the first for float32, the
# second for bfloat16 (including the conversions).
MAX_WEIGHT_SIZES = (1 << 17, 1 << 15)

_NO_MASK = DropoutMask.from_rate(0)


def fits_kernel(weight_DH: Tensor) -> bool:
    return uses_numba(weight_DH) and weight_DH.numel() <= MAX_WEIGHT_SIZES[is_bfloat16_enabled()]


def run_dense_forward(
    out_NH: Tensor,
    x_ND: Tensor,
    weight_DH: Tensor,
    bias_H: Tensor,
    activation: int = LINEAR,
    mask: DropoutMask = _NO_MASK,
) -> Tensor:
    """Write the layer's output to `out_NH`, and return the input after dropout."""
    input_ND = x_ND.new_empty(x_ND.shape) if mask.rate else x_ND
    arrays = map(to_numpy, (out_NH, input_ND, x_ND, weight_DH))
    _forward(*arrays, to_numpy(bias_H)[None], activation, *mask)
    return input_ND


def run_dense_backward(
    grad_ND: Tensor,
    grad_NH: Tensor,
    out_NH: Tensor,
    input_ND: Tensor,
    weight_DH: Tensor,
    activation: int = LINEAR,
    mask: DropoutMask = _NO_MASK,
) -> tuple[Tensor, Tensor]:
    """Return the weight and bias gradients.

    Also writes the input gradient to `grad_ND`, unless `grad_ND` is empty.
    """
    thread_count = choose_thread_count(len(input_ND) // CHUNK_ROWS)
    in_width, width = weight_DH.shape
    grad_KH = input_ND.new_empty(in_width + 1, width)
    tensors = (grad_ND, grad_KH, grad_NH, out_NH, input_ND, weight_DH)
    scratch = _get_scratch(get_ident(), thread_count, in_width, width)
    _backward(*map(to_numpy, tensors), *scratch, activation, *mask)
    return grad_KH[:-1], grad_KH[-1]


@lru_cache(maxsize=32)
def _get_scratch(thread_id: int, thread_count: int, in_width: int, width: int) -> list[np.ndarray]:
    """Return the scratch buffers of caller `thread_id`, reused so that they stay in CPU cache."""
    shapes = ((in_width + 1, width), (CHUNK_ROWS, width), (width, in_width))
    return [torch.empty(thread_count, *shape).numpy() for shape in shapes]


class FusedDense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_ND: Tensor, weight_DH: Tensor, bias_H: Tensor, *options: Any) -> Tensor:
        out_NH = x_ND.new_empty(x_ND.shape[0], bias_H.shape[0])
        input_ND = run_dense_forward(out_NH, x_ND, weight_DH, bias_H, *options)
        ctx.save_for_backward(out_NH, input_ND, weight_DH)
        ctx.options = options
        return out_NH

    @staticmethod
    def backward(ctx: Any, grad_NH: Tensor) -> tuple[Tensor | None, ...]:
        (out_NH, input_ND, weight_DH), needs_grad = ctx.saved_tensors, ctx.needs_input_grad[0]
        grad_ND = input_ND.new_empty(input_ND.shape[0] * needs_grad, input_ND.shape[1])
        grads = run_dense_backward(grad_ND, grad_NH, out_NH, input_ND, weight_DH, *ctx.options)
        return grad_ND if needs_grad else None, *grads, None, None


@parallel_kernel
def _forward(
    out_NH: np.ndarray,
    input_ND: np.ndarray,
    x_ND: np.ndarray,
    weight_DH: np.ndarray,
    bias_1H: np.ndarray,
    activation: int,
    rate: float,
    key: np.uint64,
) -> None:
    for chunk in prange(-(-len(x_ND) // CHUNK_ROWS)):
        start = np.int64(chunk) * CHUNK_ROWS
        rows_ND, rows_NH = input_ND[start : start + CHUNK_ROWS], out_NH[start : start + CHUNK_ROWS]
        if rate:
            gemm.copy_matrix(rows_ND, x_ND[start : start + CHUNK_ROWS])
            drop_rows(rows_ND, start, rate, key)
        apply_affine(rows_NH, rows_ND, weight_DH, bias_1H)
        apply_activation(rows_NH, activation)


@parallel_kernel
def _backward(
    grad_ND: np.ndarray,
    grad_KH: np.ndarray,
    grad_out_NH: np.ndarray,
    out_NH: np.ndarray,
    input_ND: np.ndarray,
    weight_DH: np.ndarray,
    grad_TKH: np.ndarray,
    scratch_TNH: np.ndarray,
    scratch_THD: np.ndarray,
    activation: int,
    rate: float,
    key: np.uint64,
) -> None:
    thread_count, chunk_count = len(grad_TKH), -(-len(input_ND) // CHUNK_ROWS)
    for thread in prange(thread_count):
        t = np.int64(thread)
        gemm.fill_zeros(grad_TKH[t])
        gemm.transpose_matrix(scratch_THD[t], weight_DH)
        for chunk in get_thread_range(t, thread_count, chunk_count):
            start, stop = chunk * CHUNK_ROWS, min(chunk * CHUNK_ROWS + CHUNK_ROWS, len(input_ND))
            grad_NH, rows_ND = grad_out_NH[start:stop], grad_ND[start:stop]
            if activation != LINEAR:
                grad_NH = scratch_TNH[t][: stop - start]
                apply_activation_backward(
                    grad_NH, grad_out_NH[start:stop], out_NH[start:stop], activation
                )
            apply_affine_backward(
                grad_NH, input_ND[start:stop], scratch_THD[t], rows_ND, grad_TKH[t]
            )
            if rate:
                drop_rows(rows_ND, start, rate, key)
    for row in prange(len(grad_KH)):
        gemm.sum_partials(grad_KH, grad_TKH, np.int64(row))
