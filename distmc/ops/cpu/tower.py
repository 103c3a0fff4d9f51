"""An embedding lookup and an MLP, fused into one autograd node with one kernel per direction.

Only each layer's input after dropout is saved: its signs and zeros determine the derivative of both
LeakyReLU and dropout. Layers are concatenated in flat arrays, so one compilation supports any
depth. Shape suffixes: C table rows; N batch rows; D inputs; H outputs; K weight rows plus a bias
row; T threads; L layers; P all parameters; A all activations.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import carray, prange
from torch import Tensor

from distmc.ops.cpu import gemm
from distmc.ops.cpu.activation import LEAKY_RELU, LEAKY_SLOPE, LINEAR, apply_activation
from distmc.ops.cpu.dense import CHUNK_ROWS, fits_kernel
from distmc.ops.cpu.gemm import TILE_ROWS, apply_affine, apply_affine_backward
from distmc.ops.cpu.launch import ZERO, choose_thread_count, get_thread_range, to_numpy
from distmc.ops.cpu.pointers import are_addressable, as_pointer, get_addresses
from distmc.ops.cpu.random import draw_keys, drop_rows
from distmc.ops.cpu.simd import VECTOR_SIZE, load_vector, store_vector
from distmc.runtime.jit import jitable, parallel_kernel


class TowerInputs(NamedTuple):
    id_N: Tensor
    table_CD: Tensor
    parameters: list[Tensor]  # each layer's weight, then its bias
    dropout_rate: float

    def fits_kernels(self) -> bool:
        weights = self.parameters[::2]
        return bool(weights) and all(map(fits_kernel, weights)) and are_addressable(self.parameters)


class _KernelState(NamedTuple):
    """The arguments common to the forward and backward kernels."""

    id_N: np.ndarray
    widths: np.ndarray  # the embedding width, then each layer's output width
    addresses: np.ndarray  # of each layer's weight and bias
    input_A: np.ndarray
    key_L: np.ndarray
    dropout_rate: float


class TowerPass:
    """The buffers for the forward and backward pass of one batch.

    With several towers, allocate all buffers before running any kernel: a kernel evicts the
    interpreter's code from CPU cache, which slows the Python code that follows it.
    """

    def __init__(self, tower: TowerInputs) -> None:
        ids, table, self._parameters, rate = tower  # kept alive, as the kernels hold raw addresses
        id_N, self._table_CD = to_numpy(ids).astype(np.uint64), to_numpy(table)
        if id_N.max(initial=0) >= len(self._table_CD):
            raise IndexError(f"ids must be from 0 to {len(table) - 1}, the table's last row")
        widths = [table.shape[1], *(bias_H.numel() for bias_H in self._parameters[1::2])]
        key_L = draw_keys(len(widths) - 1) if rate else np.zeros(len(widths) - 1, np.uint64)
        addresses = get_addresses(self._parameters)
        input_A = _allocate_aligned(len(id_N) * sum(widths[:-1]))
        self._state = id_N, np.array(widths), addresses, input_A, key_L, float(rate)
        self._widths, self.thread_count = widths, choose_thread_count(len(id_N) // CHUNK_ROWS)
        self.out_NH = _allocate_aligned(len(id_N), widths[-1])

    def run_forward(self) -> None:
        _forward(self._state, self.out_NH, self._table_CD, self.thread_count)

    def allocate_gradients(self) -> tuple[list[Tensor], tuple[np.ndarray, ...]]:
        """Return the table and parameter gradients, and the buffers that `run_backward` fills."""
        shapes = [(in_width + 1, width) for in_width, width in pairwise(self._widths)]
        grad_TP, scratch_TP = _allocate_aligned(2, self.thread_count, sum(k * h for k, h in shapes))
        grad_CD = _allocate_aligned(*self._table_CD.shape)
        grad_A = _allocate_aligned(len(self._state[3]))
        grads, offset = [grad_CD], 0
        for shape in shapes:
            grad_KH = _view_matrix(grad_TP[0], offset, *shape)
            grads += grad_KH[:-1], grad_KH[-1]
            offset += grad_KH.size
        return list(map(torch.from_numpy, grads)), (grad_CD, grad_TP, scratch_TP, grad_A)

    def run_backward(self, buffers: tuple[np.ndarray, ...], grad_NH: np.ndarray) -> None:
        _backward(self._state, *buffers, grad_NH)


class FusedTower(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tower: TowerInputs, *weights: Tensor) -> Tensor:
        ctx.tower = TowerPass(tower)
        ctx.tower.run_forward()
        return torch.from_numpy(ctx.tower.out_NH)

    @staticmethod
    def backward(ctx: Any, grad_NH: Tensor) -> tuple[Tensor | None, ...]:
        grads, buffers = ctx.tower.allocate_gradients()
        ctx.tower.run_backward(buffers, to_numpy(grad_NH))
        return None, *grads


def _allocate_aligned(*shape: int) -> np.ndarray:
    """Allocate through torch, which aligns to a cache line, unlike NumPy."""
    return torch.empty(shape, dtype=torch.float32).numpy()


@jitable
def _view_matrix(flat: np.ndarray, offset: int, row_count: int, width: int) -> np.ndarray:
    return flat[offset : offset + row_count * width].reshape(row_count, width)


@jitable
def _get_row_range(thread: int, thread_count: int, row_count: int) -> tuple[int, int]:
    tiles = get_thread_range(thread, thread_count, -(-row_count // TILE_ROWS))
    return tiles.start * TILE_ROWS, min(tiles.stop * TILE_ROWS, row_count)


@parallel_kernel
def _forward(state: tuple, out_NH: np.ndarray, table_CD: np.ndarray, thread_count: int) -> None:
    for thread in prange(thread_count):
        start, stop = _get_row_range(np.int64(thread), thread_count, len(out_NH))
        for first in range(start, stop, CHUNK_ROWS):
            end = min(first + CHUNK_ROWS, stop)
            _run_forward_rows(_KernelState(*state), first, end, out_NH, table_CD)


@jitable
def _run_forward_rows(
    state: _KernelState, first: int, end: int, out_NH: np.ndarray, table_CD: np.ndarray
) -> None:
    id_N, widths, addresses, input_A, key_L, rate = state
    x_ND, offset = _view_matrix(input_A, 0, len(id_N), widths[0])[first:end], 0
    for n in range(len(x_ND)):
        for d in range(0, widths[0], VECTOR_SIZE):
            store_vector(x_ND, n, d, load_vector(table_CD, id_N[first + n], d))
    for layer in range(len(key_L)):
        in_width, width, is_last = widths[layer], widths[layer + 1], layer == len(key_L) - 1
        weight_DH = carray(as_pointer(addresses[2 * layer]), (in_width, width))
        bias_1H = carray(as_pointer(addresses[2 * layer + 1]), (1, width))
        offset += len(id_N) * in_width
        y_NH = (out_NH if is_last else _view_matrix(input_A, offset, len(id_N), width))[first:end]
        if rate:
            drop_rows(x_ND, first, rate, key_L[layer])
        apply_affine(y_NH, x_ND, weight_DH, bias_1H)
        apply_activation(y_NH, LINEAR if is_last else LEAKY_RELU)
        x_ND = y_NH


@parallel_kernel
def _backward(
    state: tuple,
    grad_CD: np.ndarray,
    grad_TP: np.ndarray,
    scratch_TP: np.ndarray,
    grad_A: np.ndarray,
    grad_NH: np.ndarray,
) -> None:
    """Write the table gradient to `grad_CD` and the parameter gradients to `grad_TP[0]`."""
    for thread in prange(len(grad_TP)):
        t = np.int64(thread)
        start, stop = _get_row_range(t, len(grad_TP), len(grad_NH))
        _run_backward_rows(
            _KernelState(*state), start, stop, grad_TP[t], scratch_TP[t], grad_A, grad_NH
        )
    for thread in prange(len(grad_TP)):
        _reduce_gradients(np.int64(thread), grad_CD, grad_TP, grad_A, state[0])


@jitable
def _run_backward_rows(
    state: _KernelState,
    start: int,
    stop: int,
    grad_P: np.ndarray,
    scratch_P: np.ndarray,
    grad_A: np.ndarray,
    grad_NH: np.ndarray,
) -> None:
    """Backpropagate rows `start:stop` by layer, keeping each weight and gradient in CPU cache."""
    id_N, widths, addresses, input_A, key_L, rate = state
    parameter_offset, offset = len(grad_P), len(input_A)
    for layer in range(len(key_L) - 1, -1, -1):
        in_width, width = widths[layer], widths[layer + 1]
        parameter_offset -= (in_width + 1) * width
        offset -= len(id_N) * in_width
        grad_KH = _view_matrix(grad_P, parameter_offset, in_width + 1, width)
        weight_HD = _view_matrix(scratch_P, 0, width, in_width)
        input_ND = _view_matrix(input_A, offset, len(id_N), in_width)
        grad_ND = _view_matrix(grad_A, offset, len(id_N), in_width)
        gemm.fill_zeros(grad_KH)
        weight_DH = carray(as_pointer(addresses[2 * layer]), (in_width, width))
        gemm.transpose_matrix(weight_HD, weight_DH)
        for first in range(start, stop, CHUNK_ROWS):
            rows = slice(first, min(first + CHUNK_ROWS, stop))
            apply_affine_backward(grad_NH[rows], input_ND[rows], weight_HD, grad_ND[rows], grad_KH)
            if layer:
                _scale_by_derivative(grad_ND[rows], input_ND[rows], rate)
            elif rate:  # an embedding may be zero without having been dropped
                drop_rows(grad_ND[rows], first, rate, key_L[0])
        grad_NH = grad_ND


@jitable
def _scale_by_derivative(grad_ND: np.ndarray, input_ND: np.ndarray, rate: float) -> None:
    """Multiply `grad_ND` by the derivative of LeakyReLU and dropout, whose output is `input_ND`."""
    grad, inputs = grad_ND.reshape(grad_ND.size), input_ND.reshape(input_ND.size)
    scale = np.float32(1 / (1 - rate))
    for i in range(len(grad)):
        grad[i] *= scale if inputs[i] > ZERO else scale * LEAKY_SLOPE if inputs[i] < ZERO else ZERO


@jitable
def _reduce_gradients(
    thread: int, grad_CD: np.ndarray, grad_TP: np.ndarray, grad_A: np.ndarray, id_N: np.ndarray
) -> None:
    """Sum the partial gradients for the parameters and table rows assigned to `thread`."""
    thread_count, width = len(grad_TP), grad_CD.shape[1]
    columns = get_thread_range(thread, thread_count, grad_TP.shape[1])
    for partial in range(1, thread_count):
        for p in range(np.uint64(columns.start), np.uint64(columns.stop)):
            grad_TP[0, p] += grad_TP[partial, p]
    start, stop = _get_row_range(thread, thread_count, len(grad_CD))
    local_grad = grad_CD[start:stop].reshape((stop - start) * width)
    for i in range(len(local_grad)):
        local_grad[i] = ZERO
    grad_ND = _view_matrix(grad_A, 0, len(id_N), width)
    for n in range(len(id_N)):
        if start <= np.int64(id_N[n]) < stop:
            for d in range(0, width, VECTOR_SIZE):
                sums = load_vector(grad_CD, id_N[n], d) + load_vector(grad_ND, n, d)
                store_vector(grad_CD, id_N[n], d, sums)
